"""Layers with parameters."""

from partita.nn.crf import CRF
from partita.nn.semantic_loss import SemanticLoss
from partita.nn.tagging import Allowed, bio, bioes

__all__ = ["CRF", "Allowed", "SemanticLoss", "bio", "bioes"]
