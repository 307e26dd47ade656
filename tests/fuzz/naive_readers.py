"""What a file means, by the plainest reading of docs/files.md. These share no code with Partita's readers.

They check little, and raise anything on nonsense: they are given only files that Partita has accepted.
"""

import itertools
import math
import re
from fractions import Fraction
from functools import cache

_HEADER = r"(^p\s+w?cnf|nnf|psdd|sdd|vtree|jpc)((\s+[0-9]{1,18})*)$"
_IGNORED = r'(?si)("[^"\n]*")|//[^\n]*|/\*.*?(\*/|\Z)|(?<=[;{}])\s*property\s+(?![\s,}])([^";\n]|"[^"]*")*;'
_VARIABLE = r"(?i)variable\b([^{}]*)\{\s*type\s+discrete\s*\[([^]]*)\]\s*\{((?:\"[^\"]*\"|[^}])*)"


def number(word):
    assert re.fullmatch(r"[-+]?(inf(inity)?|[0-9.]+(e[-+]?[0-9]+)?)", word, re.IGNORECASE), word
    return float(word)


def document(text):
    """The header's word and numbers, and the fields of each later line that is no comment."""
    lines, kind, sizes = [line.strip() for line in text.split("\n") if line.strip()], None, []
    for at, line in reversed(
        [*enumerate(itertools.takewhile(lambda line: not _is_data(line.split()), lines))]
    ):
        if not re.match(r"c|C\s", line) and (header := re.search(_HEADER, line.lower())):
            kind, sizes, lines = header[1].split()[-1], [*map(int, header[2].split())], lines[at + 1 :]
            break
    rows = [line.lower().split() for line in lines if line[0] != "c"]
    rows = [row for row in rows if row[0] != "c" or (kind == "jpc" and _is_data(row[1:2] * 2))]
    rows = rows if kind else [*itertools.dropwhile(lambda row: not _is_data(row), rows)]
    return kind, sizes, rows


def _is_data(row):
    return re.match(r"([abd-zABD-Z] )?[-+]?[0-9]+ ([-+]?[0-9]+ |$)", " ".join(row) + " ")


def circuit(kind, rows):
    """A literal, or `any` or `all` with a tuple of circuits."""
    if kind is None:
        return _d4(rows)
    nodes, node = {}, (all, ())
    for at, (letter, *fields) in enumerate(rows):
        if letter == "l":
            node = int(fields[-1])
        elif letter == "d":
            parts = [nodes[int(name)] for name in fields[3:]]
            node = any, tuple((all, pair) for pair in zip(parts[::2], parts[1::2], strict=True))
        else:
            children = fields[2 if letter == "o" else 1 :]
            node = any if letter in "of" else all, tuple(nodes[int(name)] for name in children)
        nodes[at if kind == "nnf" else int(fields[0])] = node
    return node


def _d4(rows):
    letters = {int(row[1]): row[0] for row in rows if row[0].isalpha()}
    arcs = [[*map(int, row)] for row in rows if not row[0].isalpha()]

    @cache
    def node(name):
        children = tuple((all, (node(arc[1]), *arc[2:-1])) for arc in arcs if arc[0] == name)
        return any if letters[name] in "of" else all, children

    return node(1)


def vtree(rows):
    """A variable, or a pair of vtrees."""
    nodes = {}
    for letter, name, *fields in rows:
        root = nodes[int(name)] = (
            int(*fields) if letter == "l" else tuple(nodes[int(each)] for each in fields)
        )
    return root


def clauses(rows):
    found = [[]]
    for row in itertools.takewhile(lambda row: not row[0].startswith("%"), rows):
        for literal in map(int, row if row[0] != "w" else []):
            found[-1].append(literal) if literal else found.append([])
    return found if found[-1] else found[:-1]


def weights(text, kind):
    """Of the literals that have one, and of the others."""

    def lines(start):
        return [rest.split() for rest in re.findall(rf"(?mi)^ *{start} +([-+.\d].*)", text)]

    def weight(word):
        top, _, bottom = word.partition("/")
        return float(Fraction(number(top)) / Fraction(number(bottom or "1")))

    for words in lines("c +weights"):
        return {(at // 2 + 1) * (-1) ** at: weight(word) for at, word in enumerate(words)}, 1
    given = {int(words[0]): weight(words[1]) for words in lines("(?:w|c +p +weight)")}
    if kind == "cnf" and lines("w") and min(given) > 0:
        return {
            sign * v: 1 if w == -1 else w if sign > 0 else 1 - w for v, w in given.items() for sign in (1, -1)
        }, 0.5
    return given, 1


def log_weight(rows, x):
    """Of an assignment, in a .psdd or .jpc file."""
    logs = {}
    for letter, name, _, *fields in rows:
        if letter == "p":
            log = sum(logs[int(child)] for child in fields[1:])
        elif letter in "ds":
            size = 3 if letter == "d" else 2
            terms = [fields[at : at + size] for at in range(1, len(fields), size)]
            log = log_sum([number(last) + sum(logs[int(each)] for each in first) for *first, last in terms])
        else:
            log = _log_input(letter, int(fields[0]), fields[1:], x[abs(int(fields[0])) - 1])
        logs[int(name)] = log
    return log


def _log_input(letter, literal, fields, state):
    if letter in "li":
        return 0 if state == (int(*fields) if fields else literal > 0) else -math.inf
    if letter == "c":
        return number(fields[state]) if state < len(fields) else -math.inf
    misses, hit = (int(fields[0]) if letter == "b" else 1) - state, number(fields[-1])
    if misses < 0 or (misses and not hit):
        return -math.inf
    log = math.log(math.comb(misses + state, state))
    return log + (state and state * hit) + (misses and misses * math.log(-math.expm1(hit)))


def log_sum(logs):
    top = max(logs)
    return top + math.log(sum(math.exp(log - top) for log in logs)) if top > -math.inf else top


def bif(text):
    """Each variable's states, and each table as its variables and a dictionary from their states."""
    for _ in range(2):  # a comment may stand before a property
        text = re.sub(_IGNORED, lambda match: match[1] or " ", text)
    states, tables = {}, []
    for name, count, listed in re.findall(_VARIABLE, text):
        states[name.strip().strip('"')] = _names(listed, int(count))
    for family, body in re.findall(r"(?i)probability\s*\(([^{}]*)\)\s*\{([^{}]*)\}", text):
        child, *parents = _names(family, math.inf)
        every, table = [*itertools.product(*map(states.get, parents))], {}
        for key, words in re.findall(r"(?i)(table|default|\([^;]*\))([^;]*);", body):
            values = [number(word) for word in words.replace(",", " ").split()]
            if key.lower() == "table":
                rows = {row: values[at :: len(every)] for at, row in enumerate(every)}
            else:
                rows = dict.fromkeys([_names(key[1:-1], len(parents))] if key[0] == "(" else every, values)
            given = {
                (*row, state): p for row in rows for state, p in zip(states[child], rows[row], strict=True)
            }
            table = given | table if key.lower() == "default" else table | given
        tables.append(([*parents, child], table))
    return states, tables


def _names(text, most):
    names = tuple(name.strip('"') for name in re.findall(r'"[^"]*"|[^\s,|"]+', text))
    return tuple(name.strip().strip('"') for name in text.split(",")) if len(names) > most else names


def uai(text):
    words = iter(
        re.sub("#.*", "", re.split(r"(?mi)^ *(?:markov|bayes)(?=\s*[\d#])", text, maxsplit=1)[1]).split()
    )

    def listed(kind):
        return [kind(next(words)) for _ in range(int(next(words)))]

    states = dict(enumerate(map(range, listed(int))))
    scopes = [listed(int) for _ in range(int(next(words)))]
    keys = [itertools.product(*map(states.get, scope)) for scope in scopes]
    tables = [dict(zip(own, listed(number), strict=True)) for own in keys]
    assert not [*words]
    return states, [*zip(scopes, tables, strict=True)]


def evidence(text):
    """The lists of rows that the numbers can be read as, with a count of rows and without."""
    numbers, readings = [int(word) for word in re.sub("#.*", "", text).split()], []
    for count, rest in ((1, numbers), (numbers[0], numbers[1:])):
        rows = []
        while rest and 2 * rest[0] < len(rest):
            own, rest = rest[1 : 1 + 2 * rest[0]], rest[1 + 2 * rest[0] :]
            rows.append(dict(zip(own[::2], own[1::2], strict=True)))
        readings += [rows] * (len(rows) == count and not rest)
    return readings
