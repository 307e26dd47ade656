"""The product of a formula with a squared circuit: a Gram matrix of the units for each decision.

A decision's matrix sums `units(x) units(x)^H` over its models x. Its elements share no model, so theirs add up.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from math import inf, nan
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from partita import checks, memory
from partita.circuits.born import BornCircuit
from partita.compose.decisions import LEAF_CELLS, Decisions
from partita.compose.squared_sampler import Sampler
from partita.compose.tree import Tree
from partita.dense.born import fused, gram
from partita.dense.born.gram import Gram
from partita.dense.born.program import Node, Program, Role, Term, cell_size, records
from partita.dense.exact import finite, log_of, log_sums
from partita.dense.fused import on_cpu
from partita.dense.plan import NONE, Array
from partita.dense.precision import widened
from partita.dense.recomputed import with_higher_derivatives
from partita.dense.routes import Routes, Rows, Traffic
from partita.errors import ImpossibleError

_ENTRY_BYTES = 160  # about what an entry of an element's matrix takes, with its temporaries
_CHUNK_BYTES = 1 << 28


class _Squares(NamedTuple):
    """The circuit's normalized parameters, in double precision and in the layout of `Tree`."""

    tables: Tensor
    matrices: Tensor
    log_shares: Tensor

    @property
    def shares(self) -> Tensor:
        return (self.log_shares - self.log_shares.max()).detach().exp()


class _Grams(NamedTuple):
    """The leaves' and then each layer's. The last cell is the root."""

    cells: list[Gram]
    elements: list[Gram]


class SquaredProduct:
    """As `MonotonicProduct`."""

    def __init__(self, circuit: BornCircuit, tree: Tree, decisions: Decisions) -> None:
        self._circuit, self._tree, self._decisions = circuit, tree, decisions
        self._row_bytes = _ENTRY_BYTES * len(decisions.elements) * tree.units ** (2 + tree.kronecker)
        base, offsets = LEAF_CELLS * tree.vtree.num_vars, decisions.offsets
        owner = np.arange(len(decisions.home)).repeat(np.diff(offsets))
        layers = list(pairwise(decisions.layers.tolist()))
        owned = [slice(offsets[start], offsets[stop]) for start, stop in layers]
        made = [np.arange(base), *(base + np.arange(*layer) for layer in layers)]
        self._cells = Routes(made, [side for own in owned for side in decisions.elements[own].T])
        regions = tree.place[decisions.home[owner]]
        self._matrices = Routes([np.arange(tree.vtree.num_vars - 1)], [regions[own] for own in owned])
        self._program, self._roles = _program(tree, decisions, regions)
        self._layers = [(Rows(owner[own] - a), b - a) for own, (a, b) in zip(owned, layers, strict=True)]

    def log_mass(self, stacks: Sequence[Tensor], allowed: Tensor) -> Tensor:
        squares = self._squares(stacks)
        if on_cpu(allowed, *squares) and self._program.fits_cache:
            root = self._root_by_kernel(squares, allowed)
            if not self._is_in_doubt(squares, root).any():
                logs = log_sums(self._unchecked_logs(squares, root))
                return with_higher_derivatives(logs, partial(self._by_layers, allowed), *squares)
        return self._by_layers(allowed, *squares)

    def sample(
        self, stacks: Sequence[Tensor], allowed: Tensor, copies: int, generator: torch.Generator | None
    ) -> Tensor:
        squares = self._squares(stacks)
        grams = self._grams(squares, allowed)
        logs = self._logs(squares, allowed, grams.cells[-1])
        if logs.isnan().any():
            return logs.new_full((copies, *allowed.shape[:2]), nan)
        if len(rows := (logs == -inf).all(1).nonzero()):
            raise ImpossibleError(f"item {int(rows[0])} has no structure of positive probability")
        cells, elements = (Gram(*map(torch.cat, zip(*blocks, strict=True))) for blocks in grams)
        sampler = Sampler(self._tree, self._decisions, *squares[:2], cells.matrices, elements, generator)
        return sampler.sample(logs, allowed, copies)

    def _squares(self, stacks: Sequence[Tensor]) -> _Squares:
        network, log_shares = self._circuit._derived.get(stacks, self._circuit._normalized)
        tables = self._tree.tables([widened(stack).mT for stack in network.tables], 0)
        matrices = self._tree.matrices([widened(stack) for stack in network.weights], tables, 0, 1)
        return _Squares(tables, matrices, log_shares)

    def _grams(self, squares: _Squares, allowed: Tensor) -> _Grams:
        work = f"the product of {len(self._decisions.elements):,} elements with {len(allowed):,} rows"
        memory.require(len(allowed) * self._row_bytes, work, allowed.device)
        grams = _Grams([_leaves(squares.tables, allowed)], [])
        cells, weights = Traffic(self._cells), Traffic(self._matrices)
        weights.put((squares.matrices,))
        for owner, decisions in self._layers:
            cells.put(grams.cells[-1])
            elements = gram.layer(self._tree.kronecker, weights.take()[0], [[cells.take(), cells.take()]])
            grams.elements.append(elements)
            grams.cells.append(_summed(elements, owner.on(allowed.device), decisions))
        return grams

    def _by_layers(self, allowed: Tensor, *tensors: Tensor) -> Tensor:
        squares, device = _Squares(*tensors), allowed.device
        if squares.matrices.requires_grad:  # every chunk is then kept for the backward pass
            memory.require(len(allowed) * self._row_bytes, f"the gradient of {len(allowed):,} rows", device)
        chunks = allowed.split(max(1, _CHUNK_BYTES // self._row_bytes))
        logs = [self._logs(squares, rows, self._grams(squares, rows).cells[-1]) for rows in chunks]
        return log_sums(torch.cat(logs))

    def _root_by_kernel(self, squares: _Squares, allowed: Tensor) -> Gram:
        own, (vectors, log_scales) = self._program, _vectors(squares.tables, allowed)
        cut = fused.Cut(own, self._roles, vectors.transpose(0, 1), log_scales.T, 0.0)
        roots = cut.roots(fused.packed(own, []), fused.flat_weights(own, [squares.matrices]))
        return Gram(*[each.transpose(0, 1) for each in roots])

    def _logs(self, squares: _Squares, allowed: Tensor, root: Gram) -> Tensor:
        """The log-probability, (rows, squares), that each square of the root gives to the formula."""
        is_lost = self._is_in_doubt(squares, root)
        if not checks.is_eager(is_lost) or is_lost.any():  # 0 is exact if it stays when nothing can cancel
            sizes = _Squares(*(each.detach().abs() for each in squares))
            mass = self._diagonals(self._grams(sizes, allowed).cells[-1])[0]
            is_lost = is_lost & (mass * squares.shares > 0).any(1)
        message = "the amplitudes cancel, and leave a probability too near 0 to tell from rounding"
        log_scale = checks.unless(is_lost, root.log_scale, message)
        return self._unchecked_logs(squares, root._replace(log_scale=log_scale))

    def _unchecked_logs(self, squares: _Squares, root: Gram) -> Tensor:
        return log_of(self._diagonals(root)[0].clamp(min=0)) + root.log_scale.T + squares.log_shares

    def _is_in_doubt(self, squares: _Squares, root: Gram) -> Tensor:
        mass, most = (each.detach() * squares.shares for each in self._diagonals(root))
        return (most - mass).sum(1) > gram.allowed_gap(self._circuit.plan, self._circuit._dtype) * mass.sum(1)

    def _diagonals(self, root: Gram) -> list[Tensor]:
        """Its own, and the upper bound."""
        return [each[0].diagonal(0, -2, -1).real[:, : self._circuit.squares] for each in root[:2]]


def _program(tree: Tree, decisions: Decisions, regions: Array) -> tuple[Program, Array]:
    """The cells as a kernel takes them, and their roles. The one with either value sums the other two."""
    size, units, offsets = tree.vtree.num_vars, tree.units, decisions.offsets
    columns, ones = units ** (1 + tree.kronecker), LEAF_CELLS * size + len(decisions.home)
    cell = np.arange(ones + 1)
    is_decision = cell >= LEAF_CELLS * size
    is_vector = ~is_decision & (cell % LEAF_CELLS < 2)
    counts = np.concatenate([np.tile([0, 0, 2], size), np.diff(offsets), [0]])
    ends, stride = counts.cumsum(), np.where(is_decision, columns, units)
    nodes = Node(units, cell * cell_size(units), 0, ends - counts, ends, stride, NONE, NONE, NONE)
    identity = (size - 1) * units * columns
    values = Term(cell[is_vector], ones, 1 if tree.kronecker else units, units, identity)
    primes, subs = decisions.elements.T
    elements = Term(primes, subs, units, columns, regions * units * columns)
    roles = np.where(is_vector, is_vector.cumsum() - 1, np.where(cell < ones, Role.MIXED, Role.HIDDEN))
    terms = np.concatenate([records(values), records(elements)])
    return Program(tree.kronecker, records(nodes), terms, cell[:-1]), roles[None]


def _vectors(tables: Tensor, allowed: Tensor) -> tuple[Tensor, Tensor]:
    """Each variable's units where it is false and where it is true, and the logs of their scales in each row."""
    sizes = tables.detach().abs().amax(2, keepdim=True)
    vectors = (tables / sizes.masked_fill(sizes == 0, 1)).flatten(0, 1)[:, None].expand(-1, len(allowed), -1)
    return vectors, torch.where(allowed.permute(1, 2, 0), sizes.log(), -inf).flatten(0, 1)


def _leaves(tables: Tensor, allowed: Tensor) -> Gram:
    """For each variable, the cells in which it is false, true, and either."""
    variables, values = len(tables), gram.of_vectors(*_vectors(tables, allowed), 0.0)
    either = _summed(values, torch.arange(2 * variables, device=tables.device) // 2, variables)
    pairs = zip(values, either, strict=True)
    return Gram(*(torch.cat([a.unflatten(0, (variables, 2)), b[:, None]], 1).flatten(0, 1) for a, b in pairs))


def _summed(terms: Gram, owner: Tensor, count: int) -> Gram:
    """`count` sums, each on the scale of the largest of the terms that it owns."""
    scales = terms.log_scale
    top = scales.new_full((count, scales.shape[1]), -inf)
    top = top.scatter_reduce(0, owner[:, None].expand_as(scales), scales, "amax")
    shares = (scales - finite(top)[owner]).exp()[..., None, None]
    matrices, upper = (m.new_zeros(count, *m.shape[1:]).index_add(0, owner, m * shares) for m in terms[:2])
    return Gram(matrices, upper, top)
