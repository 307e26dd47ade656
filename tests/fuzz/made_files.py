"""Small, valid files in each format. Each function gives the text."""

import itertools
import math
import re

from formulas import RandomCircuit


def c2d(rng):
    circuit = RandomCircuit(rng.random(), rng.randint(1, 5), structured=False)
    rows = [
        ["L", rest] if kind == "L" else [kind, *[0] * (kind == "O"), len(rest), *rest]
        for kind, rest in circuit.nodes
    ]
    return _text([["nnf", len(rows), rng.randint(0, 30), circuit.num_vars + rng.randint(0, 1)], *rows])


def d4(rng):
    nodes, arcs = [], []

    def node(variables):
        kind = rng.choice("ooa" if variables else "ttf")
        nodes.append([kind, name := len(nodes) + 1, 0])
        if kind == "a":
            arcs.extend([name, node(part), 0] for part in (variables[::2], variables[1::2]))
        for sign in (1, -1) * (kind == "o"):
            stop = rng.randint(1, 2)
            arcs.append([name, node(variables[stop:]), *(sign * each for each in variables[:stop]), 0])
        return name

    node(rng.sample(range(1, 6), rng.randint(0, 4)))
    return _text(nodes + rng.sample(arcs, len(arcs)))


def sdd(rng):
    rows, names = [], iter(rng.sample(range(200), 200))

    def add(kind, *fields):
        rows.append([kind, name := next(names), *fields])
        return name

    def node(variables):
        if len(variables) < 2:
            return add("L", 0, rng.choice([-1, 1]) * variables[0]) if variables else add(rng.choice("TTF"))
        pairs = [(add("L", 0, sign * variables[0]), node(variables[rng.randint(1, 2) :])) for sign in (1, -1)]
        return add("D", 1, 2, *pairs[0], *pairs[1])

    node(rng.sample(range(1, 6), rng.randint(0, 5)))
    return _text([["sdd", len(rows)], *rows])


def vtree(rng):
    count = rng.randint(1, 6)
    names, variables = rng.sample(range(20), 2 * count - 1), rng.sample(range(1, count + 1), count)
    rows, roots = [["L", *leaf] for leaf in zip(names, variables, strict=False)], names[:count]
    for name in names[count:]:
        rows.append(["I", name, *(roots.pop(rng.randrange(len(roots))) for _ in range(2))])
        roots.append(name)
    return _text([["vtree", len(rows)], *rows])


def cnf(rng):
    count = rng.randint(1, 5)
    literals = [sign * variable for variable in range(1, count + 1) for sign in (1, -1)]
    clauses = [[*rng.choices(literals, k=rng.randint(1, 3)), 0] for _ in range(rng.randint(0, 5))]
    weights = [(literal, rng.choice([0.25, "1/3", "1e-2", 1, 0])) for literal in literals]
    some = weights[: 2 * rng.randint(1, count)]
    kind, extra = rng.choice(
        [
            ("cnf", []),
            ("cnf", [["c p weight", *pair, 0] for pair in some]),
            ("wcnf", [["w", *pair] for pair in some]),
            ("cnf", [["w", literal, rng.choice([weight, -1])] for literal, weight in some[::2]]),
            ("cnf", [["c weights", *(weight for _, weight in weights)]]),
            ("cnf", [[rng.choice(["c p show", "c ind"]), *(literal for literal, _ in some[::2]), 0]]),
        ]
    )
    return _text([["p", kind, count, len(clauses)], *rng.choice([clauses + extra, extra + clauses])])


def psdd(rng):
    rows = []

    def node(variables):
        if len(variables) > 1:
            terms = [(node(variables[:1]), node(variables[1:]), log) for log in _logs(rng, rng.randint(1, 2))]
            return _add(rows, "D", len(terms), *itertools.chain(*terms))
        if rng.random() < 0.5:
            return _add(rows, "T", variables[0], _logs(rng, 2)[0])
        return _add(rows, "L", rng.choice([-1, 1]) * variables[0])

    node(_shuffled(rng))
    return _text([["psdd", len(rows)], *rows])


def jpc(rng):
    rows = []

    def node(variables, may_sum):
        if may_sum and rng.random() < 0.5:
            terms = [(node(variables, False), log) for log in _logs(rng, 2)]
            return _add(rows, "S", 2, *itertools.chain(*terms))
        if len(variables) > 1:
            return _add(rows, "P", 2, node(variables[:1], True), node(variables[1:], True))
        fields = {"L": [], "I": [rng.randint(0, 2)], "C": _logs(rng, 3), "B": [2, _logs(rng, 2)[0]]}
        return _add(rows, kind := rng.choice([*fields]), variables[0], *fields[kind])

    node(_shuffled(rng), True)
    return _text([["jpc", len(rows)], *rows])


def bif(rng):
    quote, comma, bar = rng.choice([("", ", ", " | "), ('"', " ", " ")])
    names = rng.sample(["a", "b", "rain", "x_1"], rng.randint(1, 4))
    states = {name: rng.sample(["no", "yes", "1", "<5"], rng.choice([1, 2, 2, 3])) for name in names}
    notes = ["", "", "", "// a { note\n", "/* b; */", 'property "x = 1; 2";']

    def listed(words):
        return comma.join(f"{quote}{word}{quote}" for word in words)

    blocks = []
    for number, (name, own) in enumerate(states.items()):
        kind = f"type discrete [ {len(own)} ] {{ {listed(own)} }};"
        blocks.append(f"variable {listed([name])} {{\n  {kind} {rng.choice(notes)}\n}}\n")
        parents = rng.sample(names[:number], rng.randint(0, min(number, 2)))
        rows = {
            f"({listed(row)})": _chances(rng, len(own))
            for row in itertools.product(*map(states.get, parents))
        }
        if not parents or rng.random() < 0.3:
            rows = {"table": itertools.chain(*zip(*rows.values(), strict=True))}
        elif rng.random() < 0.3:
            rows["default"] = rows.pop(rng.choice([*rows]))
        body = "".join(
            f"  {key} {comma.join(map(str, rows[key]))};\n" for key in rng.sample([*rows], len(rows))
        )
        blocks.append(
            f"probability ( {listed([name])}{bar * bool(parents)}{listed(parents)} ) {{\n{body}}}\n"
        )
    return "network n {\n}\n" + "".join(rng.sample(blocks, len(blocks)))


def uai(rng):
    sizes, kind = rng.choices([1, 2, 2, 3], k=rng.randint(1, 4)), rng.choice(["BAYES", "MARKOV"])
    scopes = [
        [*rng.sample(range(child), rng.randint(0, min(child, 2))), child] for child in range(len(sizes))
    ]
    tables = [
        [
            chance
            for _ in range(math.prod(sizes[v] for v in parents))
            for chance in _chances(rng, sizes[child])
        ]
        for *parents, child in scopes
    ]
    lists = [[len(each), *each, *["# a note"] * (rng.random() < 0.1)] for each in scopes + tables]
    return _text([[kind], [len(sizes)], sizes, [len(scopes)], *lists])


def evid(rng):
    pairs = [[(v, rng.randint(0, 2)) for v in rng.sample(range(5), rng.randint(0, 3))] for _ in range(3)]
    rows = [[len(row), *itertools.chain(*row)] for row in pairs[: rng.randint(1, 3)]]
    return _text(rows[:1] if rng.random() < 0.5 else [[len(rows)], *rows])


def as_saved(rng, text):
    """The same file as another person or program might have it."""
    changes = [
        lambda: text.replace("\n", rng.choice(["\r\n", "\r", " \n\n  "])),
        lambda: re.sub(" ", lambda _: rng.choice([" ", "\t", "  "]), text),
        lambda: "\ufeff" + text,
        text.rstrip,
        text.upper,
    ]
    return rng.choice(changes)() if rng.random() < 0.4 else text


def _text(rows):
    return "".join(" ".join(map(str, row)) + "\n" for row in rows)


def _add(rows, kind, *fields):
    rows.append([kind, len(rows), 0, *fields])
    return len(rows) - 1


def _shuffled(rng):
    count = rng.randint(1, 3)
    return rng.sample(range(1, count + 1), count)


def _chances(rng, count):
    cuts = [0, *sorted(rng.choices(range(9), k=count - 1)), 8]
    return [(high - low) / 8 for low, high in itertools.pairwise(cuts)]


def _logs(rng, count):
    return [math.log(chance) if chance else -math.inf for chance in _chances(rng, count)]
