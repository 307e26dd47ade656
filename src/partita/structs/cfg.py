"""The parse trees of a sentence under a weighted context-free grammar in Chomsky normal form."""

from collections.abc import Sequence
from functools import cache

from torch import Tensor

from partita import checks
from partita.devices import waits_once
from partita.distribution import StructuredDistribution
from partita.engine import ONE, Builder, Formula, Index, Problem, Program, as_index
from partita.semirings import Semiring
from partita.structs import compact


class Sentence:
    """What the recurrences of all grammars share. `chart` scores labelled spans, so that each has a marginal."""

    def __init__(self, p: Builder, has_chart: bool) -> None:
        self.p, self._has_chart = p, has_chart
        self._chart = p.input("chart", "N", "N", "labels")
        terms, self._roots = p.input("terms", "N", "T"), p.input("roots", "NT")
        (size, self.preterminals), (self.nonterminals,) = terms.shape, self._roots.shape
        self.length = p.integer("lengths", 1, size + 1)
        self.word = p.table(self.length, self.preterminals)
        self.inside = p.table(self.length, self.length, self.nonterminals)

        i, tag = p.axis(self.length), p.axis(self.preterminals)
        self.word[i, tag] = terms[i, tag] * self.span(i, i, self.nonterminals + tag)

    def span(self, first: Index, last: Index, label: Index) -> Formula:
        return self._chart[first, last, label] if self._has_chart else ONE

    def build(self, parts_per_word: int) -> Program:
        tree, root = self.p.axis(self.length > 1), self.p.axis(self.nonterminals)  # one word has no tree
        total = (self.inside[0, self.length - 1, root] * self._roots[root]).sum(tree, root)
        return self.p.build(total, degree=parts_per_word * self.length)


@cache
def recurrence(has_chart: bool = True) -> Program:
    """CKY. A rule with a preterminal child is applied once to each word, and not again for each span."""
    p = Builder("cfg")
    sentence = Sentence(p, has_chart)
    rules = p.input("rules", "NT", "S", "S")
    length, word, inside, span = sentence.length, sentence.word, sentence.inside, sentence.span
    count, tags = sentence.nonterminals, sentence.preterminals
    tag, next_tag, left, right, parent = map(p.axis, (tags, tags, count, count, count))

    # What a word makes, as `parent`, together with a neighbour that is yet to be found.
    before_tag = p.table(length, tags, count)
    before_phrase, after_phrase = p.table(length, count, count), p.table(length, count, count)
    with p.when(length > 1):
        i = p.axis(length - 1)
        rule = rules[parent, count + tag, count + next_tag]
        before_tag[i, next_tag, parent] = (word[i, tag] * rule).sum(tag)
        two_words = (before_tag[i, next_tag, parent] * word[i + 1, next_tag]).sum(next_tag)
        inside[i, i + 1, parent] = two_words * span(i, i + 1, parent)
    with p.when(length > 2):
        i, j = p.axis(length - 2), p.axis(2, length)
        before_phrase[i, right, parent] = (word[i, tag] * rules[parent, count + tag, right]).sum(tag)
        after_phrase[j, left, parent] = (word[j, tag] * rules[parent, left, count + tag]).sum(tag)

    pairs, ways = p.table(length, length, count, count), p.table(length, length, 3, count)

    def close(width: Index, has_pairs: bool) -> None:
        i = p.axis(length - width)
        j, k, way = i + width, p.axis(1, width - 1), p.axis(2 + has_pairs)
        left, right, parent = map(p.axis, (count, count, count))
        ways[width, i, 0, parent] = (before_phrase[i, right, parent] * inside[i + 1, j, right]).sum(right)
        ways[width, i, 1, parent] = (after_phrase[j, left, parent] * inside[i, j - 1, left]).sum(left)
        if has_pairs:
            pairs[width, i, left, right] = (inside[i, i + k, left] * inside[i + k + 1, j, right]).sum(k)
            phrases = pairs[width, i, left, right] * rules[parent, left, right]
            ways[width, i, 2, parent] = phrases.sum(left, right)
        inside[i, j, parent] = ways[width, i, way, parent].sum(way) * span(i, j, parent)

    close(as_index(2), has_pairs=False)
    for width in p.steps(3, length):
        close(width, has_pairs=True)
    return sentence.build(parts_per_word=4)


_PROGRAM = recurrence()


class Grammar(StructuredDistribution):
    """A distribution over parse trees whose program begins as `Sentence` does."""

    def __init__(
        self, program: Program, scores: Sequence[Tensor], batch: Sequence[int], lengths: checks.Lengths
    ) -> None:
        terms, roots, *_ = scores
        size, symbols = terms.shape[-2], roots.shape[-1] + terms.shape[-1]
        self.lengths = checks.lengths(lengths, batch, size)
        chart = terms.new_zeros(symbols).expand(size, size, symbols)
        super().__init__(
            Problem(program, batch, [chart, *scores], [self.lengths]), padded=lengths is not None
        )

    @waits_once
    def to_event(self, spans: Tensor) -> Tensor:
        """The 0/1 structure of rows `(first, last, symbol)`. Rows that begin with -1 are skipped."""
        return compact.span_marks(spans, self.event_shape, self._dtype, self._device)

    def _compact(self, structure: Tensor) -> Tensor:
        return compact.span_rows(structure)

    def _evaluate(self, semiring: Semiring) -> Tensor:
        """The chart is held as zeros, which only a semiring of logs would take for one."""
        problem, program = self._problem, self._without_chart()
        return Problem(program, problem.batch, problem.scores, problem.integers).evaluate(semiring)

    def _without_chart(self) -> Program:
        raise NotImplementedError


def unpacked(log_potentials: Sequence[Tensor], *names: str) -> list[Tensor]:
    """A grammar's tensors, with the first and the last checked: `terms` and `roots`."""
    if not isinstance(log_potentials, tuple | list) or len(log_potentials) != len(names):
        is_sequence = isinstance(log_potentials, tuple | list)
        came = f"{len(log_potentials)} items" if is_sequence else type(log_potentials).__name__
        raise ValueError(f"log_potentials must be a tuple ({', '.join(names)}), got {came}")
    terms = checks.scores("terms", log_potentials[0], "N", "T")
    roots = checks.scores("roots", log_potentials[-1], "NT")
    checks.not_empty("terms", terms, -2, "word")
    checks.not_empty("terms", terms, -1, "preterminal")
    checks.not_empty("roots", roots, -1, "nonterminal")
    return [terms, *log_potentials[1:-1], roots]


class SpanCFG(Grammar):
    """The trees over N words with NT nonterminals and T preterminals, in O(N^3 NT^2 + N^2 NT^3 + N NT S^2) time.

    `log_potentials` is `(terms, rules, roots)`. `terms[..., word, preterminal]` is (..., N, T), and `roots` is (NT,).
    `rules[parent, left, right]` is (NT, S, S), where the S symbols are the nonterminals and then the preterminals.
    `rules` and `roots` may have batch dimensions too. `lengths` counts words; a single word has no tree.

    Parts are labelled spans `[..., first, last, symbol]`, (..., N, N, S), with the preterminals on the diagonal. The
    compact form is (..., 2N-1, 3), a row `(first, last, symbol)` for each span, in the order of `TreeCRF`.

    >>> import torch
    >>> rules = torch.zeros(1, 2, 2)
    >>> rules[0, 1, 0] = 1.0  # a word, and then a phrase
    >>> SpanCFG((torch.zeros(3, 1), rules, torch.zeros(1))).decode().tolist()
    [[0, 2, 0], [0, 0, 1], [1, 2, 0], [1, 1, 1], [2, 2, 1]]
    """

    def __init__(self, log_potentials: Sequence[Tensor], lengths: checks.Lengths = None) -> None:
        terms, rules, roots = unpacked(log_potentials, "terms", "rules", "roots")
        symbols = roots.shape[-1] + terms.shape[-1]
        rules = checks.scores("rules", rules, roots.shape[-1], symbols, symbols)
        batch = checks.batch_shape(terms=terms.shape[:-2], rules=rules.shape[:-3], roots=roots.shape[:-1])
        terms, rules, roots = checks.alike(terms=terms, rules=rules, roots=roots)
        self.log_potentials = terms, rules, roots
        super().__init__(_PROGRAM, [terms, roots, rules], batch, lengths)

    def _without_chart(self) -> Program:
        return recurrence(has_chart=False)
