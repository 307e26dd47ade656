"""Small random circuits, written as files, with their models found by truth table."""

import itertools
import math
import random

import partita


def read_text(folder, text, name="model.nnf", **options):
    (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return partita.read(folder / name, **options)


def models_of(clauses, num_vars):
    assignments = itertools.product((0, 1), repeat=num_vars)
    return [x for x in assignments if all(any(x[abs(lit) - 1] == (lit > 0) for lit in c) for c in clauses)]


def random_clauses(seed, num_vars, count):
    rng = random.Random(seed)
    return [
        [rng.choice((-1, 1)) * rng.randint(1, num_vars) for _ in range(rng.randint(2, 4))]
        for _ in range(count)
    ]


class RandomCircuit:
    """A deterministic, decomposable circuit that is far from smooth, with shared gates and some constants.

    With a vtree every AND splits as it does. Without one, each AND splits its variables afresh.
    """

    def __init__(self, seed, num_vars, structured):
        self.rng, self.num_vars, self.nodes, self.made = random.Random(seed), num_vars, [], {}
        order = self.rng.sample(range(1, num_vars + 1), num_vars)
        self.shape, self.vtree = self._shape(order), None
        if structured:
            rows = []
            self._rows(self.shape, rows)
            self.vtree = partita.Vtree(*zip(*rows, strict=True))
        self._add("A", [self._over(self.shape)])
        self.models = [x for x in itertools.product((0, 1), repeat=num_vars) if self.proofs(x)]

    def read(self, folder):
        lines = [
            f"L {rest}"
            if kind == "L"
            else f"{kind} {'0 ' * (kind == 'O')}{len(rest)} {' '.join(map(str, rest))}"
            for kind, rest in self.nodes
        ]
        return read_text(
            folder, "\n".join([f"nnf {len(lines)} 0 {self.num_vars}", *lines, ""]), vtree=self.vtree
        )

    def _shape(self, order):
        if len(order) == 1:
            return order[0]
        cut = self.rng.randrange(1, len(order))
        return self._shape(order[:cut]), self._shape(order[cut:])

    def _rows(self, shape, rows):
        rows.append(
            (-1, -1, shape) if isinstance(shape, int) else (*(self._rows(side, rows) for side in shape), 0)
        )
        return len(rows) - 1

    def _variables(self, shape):
        return [shape] if isinstance(shape, int) else self._variables(shape[0]) + self._variables(shape[1])

    def _add(self, kind, rest):
        self.nodes.append((kind, rest))
        return len(self.nodes) - 1

    def _over(self, shape):
        rng = self.rng
        if shape in self.made and rng.random() < 0.3:
            return self.made[shape]
        if isinstance(shape, int):
            return self._add("A", []) if rng.random() < 0.3 else self._add("L", rng.choice((-1, 1)) * shape)
        if self.vtree is None:
            variables = self._variables(shape)
            shape = self._shape(rng.sample(variables, len(variables)))
        if rng.random() < 0.2:
            return self._over(rng.choice(shape))
        deciding = rng.choice(self._variables(shape[0]))
        terms = [
            self._add("A", [self._forcing(shape[0], sign * deciding), self._over(shape[1])])
            for sign in (1, -1)
        ]
        terms += [self._add("A", [self._over(shape[0]), self._add("O", [])])] * (rng.random() < 0.2)
        self.made[shape] = self._add("O", terms)
        return self.made[shape]

    def _forcing(self, shape, literal):
        if isinstance(shape, int) or self.rng.random() < 0.3:
            return self._add("L", literal)
        sides = [
            self._forcing(side, literal) if abs(literal) in self._variables(side) else self._over(side)
            for side in shape
        ]
        return self._add("A", sides)

    def proofs(self, x):
        values = []
        for kind, rest in self.nodes:
            combine = math.prod if kind == "A" else sum
            values.append(
                x[abs(rest) - 1] == (rest > 0) if kind == "L" else combine(values[child] for child in rest)
            )
        return values[-1]
