"""Region graphs: the ways in which a circuit splits its variables, apart from what its layers compute."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from partita import checks
from partita.algorithms.chow_liu import chow_liu as _chow_liu_parents
from partita.algorithms.pairing import paired
from partita.vtree import Array, Vtree

Key = TypeVar("Key", bound=Hashable)
Region = int | Sequence[Sequence[int]]
Patch = tuple[range, range]


class RegionGraph:
    """A region is a leaf over one `variable`, or has -1 there and is a sum over one or more splits.

    Region r owns the splits from `split_start[r]` to just before `split_start[r + 1]`, and split s owns
    `children` in the same way by `child_start`. Children come before their parents, so the root is last.

    >>> graph = RegionGraph.from_list([0, 1, 2, [[0, 1]], [[3, 2]]])
    >>> graph.splits(4), graph.is_structured
    ([[3, 2]], True)
    """

    def __init__(
        self, variable: ArrayLike, split_start: ArrayLike, child_start: ArrayLike, children: ArrayLike
    ) -> None:
        self.variable, self.split_start = _vector("variable", variable), _vector("split_start", split_start)
        self.child_start, self.children = _vector("child_start", child_start), _vector("children", children)
        self.is_leaf = self.variable >= 0
        self.num_vars = len(np.unique(self.variable[self.is_leaf]))
        self._check_arrays()
        self._check_scopes()

    @classmethod
    def from_list(cls, regions: Sequence[Region]) -> RegionGraph:
        """Each entry is a leaf's variable, or a list of splits, each a list of earlier entries' positions."""
        variable = [region if isinstance(region, int | np.integer) else -1 for region in regions]
        owned = [() if isinstance(region, int | np.integer) else region for region in regions]
        try:
            splits = [split for own in owned for split in own]
            children = [child for split in splits for child in split]
        except TypeError as error:
            raise ValueError(f"regions must be integers or lists of lists, got {regions!r:.80}") from error
        return cls(variable, [0, *accumulate(map(len, owned))], [0, *accumulate(map(len, splits))], children)

    def to_list(self) -> list[Region]:
        children, starts = self.children.tolist(), self.split_start.tolist()
        splits = [children[start:stop] for start, stop in pairwise(self.child_start.tolist())]
        return [
            v if v >= 0 else splits[starts[r] : starts[r + 1]] for r, v in enumerate(self.variable.tolist())
        ]

    def splits(self, region: int) -> list[list[int]]:
        bounds = self.child_start[self.split_start[region] : self.split_start[region + 1] + 1]
        return [self.children[start:stop].tolist() for start, stop in pairwise(bounds)]

    @property
    def is_structured(self) -> bool:
        """Whether each scope is split once, which makes the graph a tree with one leaf per variable."""
        return self.why_not_structured is None

    @property
    def why_not_structured(self) -> str | None:
        region = int(np.diff(self.split_start).argmax())
        splits = self.splits(region)
        return f"region {region} is split in {len(splits)} ways, {splits!r:.80}" if len(splits) > 1 else None

    def binarized(self) -> RegionGraph:
        """The graph in which each split into more than two has become a balanced tree of new regions."""
        if np.diff(self.child_start).max(initial=0) <= 2:
            return self
        regions: list[Region] = []
        position: list[int] = []

        def join(left: int, right: int) -> int:
            regions.append([[left, right]])
            return len(regions) - 1

        for region in self.to_list():
            if not isinstance(region, int):
                region = [paired([position[child] for child in split], join) for split in region]
            position.append(len(regions))
            regions.append(region)
        return RegionGraph.from_list(regions)

    def __len__(self) -> int:
        return len(self.variable)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RegionGraph) and self.to_list() == other.to_list()

    def __hash__(self) -> int:
        return hash(self.children.tobytes())

    def __repr__(self) -> str:
        return f"RegionGraph(num_vars={self.num_vars}, regions={len(self)}, structured={self.is_structured})"

    def _check_arrays(self) -> None:
        if not self.num_vars or self.variable.max() != self.num_vars - 1 or self.variable.min() < -1:
            raise ValueError(f"the leaves must hold the variables from 0 up, got {np.unique(self.variable)}")
        splits, arity = np.diff(self.split_start), np.diff(self.child_start)
        if len(splits) != len(self) or (splits < 0).any() or ((splits == 0) != self.is_leaf).any():
            raise ValueError("split_start must give each leaf no split, and each other region at least one")
        ends = [starts[[0, -1]].tolist() for starts in (self.split_start, self.child_start) if len(starts)]
        if ends != [[0, len(arity)], [0, len(self.children)]] or (arity < 1).any():
            raise ValueError("child_start must give each split at least one child")
        parents = np.arange(len(self)).repeat(splits).repeat(arity)
        if (late := (self.children < 0) | (self.children >= parents)).any():
            raise ValueError(
                f"the children of region {parents[late][0]} must be earlier regions, got {self.children[late][0]}"
            )
        if len(unused := np.flatnonzero(np.bincount(self.children, minlength=len(self))[:-1] == 0)):
            raise ValueError(f"every region but the last must be a child, and region {unused[0]} is not")

    def _check_scopes(self) -> None:
        """A scope stands as the sum of its variables' random keys, in which a repeated one counts twice."""
        keys = np.random.default_rng(0).integers(1 << 62, size=self.num_vars).tolist()
        scopes: list[int] = []
        for position, region in enumerate(self.to_list()):
            if isinstance(region, int):
                scopes.append(keys[region])
                continue
            covered = {sum(scopes[child] for child in split) for split in region}
            if len(covered) > 1:
                raise ValueError(
                    f"the splits of region {position} must cover the same variables (smoothness)"
                )
            scopes.append(covered.pop())
        if scopes[-1] != sum(keys):
            raise ValueError("the children of each split must share no variable (decomposability)")


def chain(num_vars: int) -> RegionGraph:
    """A tensor train, or matrix product state: each region adds the next variable to all before it."""
    last = checks.positive("num_vars", num_vars) - 1
    return _grow((0, last), lambda s: s[0] if s[0] == s[1] else [[(0, s[1] - 1), (s[1], s[1])]])


def balanced(num_vars: int) -> RegionGraph:
    """Halves of halves, in the variables' own order."""
    return _grow(
        range(checks.positive("num_vars", num_vars)), lambda s: s[0] if len(s) == 1 else [_halves(s)]
    )


def random_tree(num_vars: int, seed: int = 0, repetitions: int = 1) -> RegionGraph:
    """A balanced tree over shuffled variables, or a sum over several that each have their own leaves."""
    everything = range(checks.positive("num_vars", num_vars))
    generator = np.random.default_rng(checks.between("seed", seed, 0))
    orders = [generator.permutation(num_vars) for _ in range(checks.positive("repetitions", repetitions))]

    def expand(key: tuple[int, range]) -> int | list[list[tuple[int, range]]]:
        tree, span = key
        if len(span) == 1:
            return int(orders[tree][span[0]])
        trees = range(repetitions) if span == everything else [tree]
        return [[(each, half) for half in _halves(span)] for each in trees]

    return _grow((0, everything), expand)


def quad_tree(height: int, width: int, arity: int = 2) -> RegionGraph:
    """Pixels in rows. A patch is halved across its longer side, or with `arity=4` across both at once."""
    if arity not in (2, 4):
        raise ValueError(f"arity must be 2 or 4, got {arity!r}")

    def expand(patch: Patch) -> int | list[list[Patch]]:
        rows, columns = patch
        if len(rows) == len(columns) == 1:
            return rows[0] * width + columns[0]
        return [_cuts(patch)[0] if arity == 2 else [(r, c) for r in _halves(rows) for c in _halves(columns)]]

    return _grow(_image(height, width), expand)


def quad_graph(height: int, width: int) -> RegionGraph:
    """A patch is a sum over its horizontal and vertical halves, which share its four quarters."""

    def expand(key: tuple[Patch, int | None]) -> int | list[list[tuple[Patch, int | None]]]:
        (rows, columns), uncut = key
        if len(rows) == len(columns) == 1:
            return rows[0] * width + columns[0]
        across, down = [(r, columns) for r in _halves(rows)], [(rows, c) for c in _halves(columns)]
        if uncut is None and len(across) == len(down):
            return [[(half, 1) for half in across], [(half, 0) for half in down]]
        return [[(part, None) for part in (down if uncut == 1 or len(across) == 1 else across)]]

    root: tuple[Patch, int | None] = _image(height, width), None
    return _grow(root, expand)


def multi_split(height: int, width: int, levels: int = 1) -> RegionGraph:
    """A sum over a horizontal and a vertical split that share nothing, `levels` deep, and then quad-trees.

    It is not structured, but can be unitary. Each pixel has up to `2 ** levels` leaves.
    """
    checks.between("levels", levels, 0, 12)

    def expand(key: tuple[Patch, tuple[int, ...]]) -> int | list[list[tuple[Patch, tuple[int, ...]]]]:
        (rows, columns), choices = key
        if len(rows) == len(columns) == 1:
            return rows[0] * width + columns[0]
        cuts = _cuts(key[0])[: 2 if len(choices) < levels else 1]
        return [[(half, (*choices, choice)) for half in cut] for choice, cut in enumerate(cuts)]

    root: tuple[Patch, tuple[int, ...]] = _image(height, width), ()
    return _grow(root, expand)


def chow_liu(data: Any, bins: int | None = None) -> RegionGraph:
    """A hidden Chow-Liu tree: each column of (rows, variables) data hangs from a hidden variable of its own,
    and those are joined as the columns depend most on each other."""
    parents = _chow_liu_parents(data, bins).tolist()
    below: list[list[tuple[int, bool]]] = [[(variable, False)] for variable in range(len(parents))]
    for variable, parent in enumerate(parents):
        if parent >= 0:
            below[parent].append((variable, True))
    return _grow((parents.index(-1), True), lambda key: [below[key[0]]] if key[1] else key[0])


def from_vtree(vtree: Vtree) -> RegionGraph:
    """Region i is the vtree's node i, and variable v is the vtree's v + 1."""
    if not isinstance(vtree, Vtree):
        raise ValueError(f"vtree must be a Vtree, got {type(vtree).__name__}")
    nodes = zip(vtree.left.tolist(), vtree.right.tolist(), vtree.variable.tolist(), strict=True)
    return RegionGraph.from_list([v - 1 if left < 0 else [[left, right]] for left, right, v in nodes])


def _grow(root: Key, expand: Callable[[Key], int | list[list[Key]]]) -> RegionGraph:
    """The graph with one region per key, where `expand` gives a leaf's variable or a region's splits."""
    regions: list[Region] = []
    position: dict[Key, int] = {}
    stack: list[tuple[Key, list[list[Key]] | None]] = [(root, None)]
    while stack:
        key, splits = stack.pop()
        if key in position:
            continue
        if splits is not None:
            regions.append([[position[child] for child in split] for split in splits])
        elif isinstance(parts := expand(key), int | np.integer):
            regions.append(parts)
        else:
            stack += [(key, parts), *((child, None) for split in parts[::-1] for child in split[::-1])]
            continue
        position[key] = len(regions) - 1
    return RegionGraph.from_list(regions if len(regions) > 1 else [0, [[0]]])  # a lone leaf gets its mixture


def _halves(span: range) -> list[range]:
    middle = (len(span) + 1) // 2
    return [span[:middle], span[middle:]] if len(span) > 1 else [span]


def _cuts(patch: Patch) -> list[list[Patch]]:
    """The ways to halve a patch, across its longer side first."""
    rows, columns = patch
    cuts = [[(half, columns) for half in _halves(rows)], [(rows, half) for half in _halves(columns)]]
    return [cut for cut in (cuts if len(rows) >= len(columns) else cuts[::-1]) if len(cut) == 2]


def _image(height: int, width: int) -> Patch:
    return range(checks.positive("height", height)), range(checks.positive("width", width))


def _vector(name: str, values: ArrayLike) -> Array:
    array: Array = checks.integers(name, values).numpy(force=True).copy()
    if array.ndim != 1:
        raise ValueError(f"{name} must be a vector, got shape {array.shape}")
    array.flags.writeable = False
    return array
