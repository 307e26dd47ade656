"""Layers with parameters."""

from partita.nn.crf import CRF
from partita.nn.tagging import Allowed, bio, bioes

__all__ = ["CRF", "Allowed", "bio", "bioes"]
