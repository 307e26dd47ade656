"""Tells Dynamo to keep the engine's entry as one node. It imports Dynamo, so only traced code imports it."""

import torch

from partita.engine import autograd

run = torch.compiler.allow_in_graph(autograd.run)
