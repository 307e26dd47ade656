"""A context-free grammar whose table of rules is a sum of outer products."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import Tensor

from partita import checks
from partita.engine import Builder, Index, Problem, Program, as_index
from partita.semirings import LogSemiring, Semiring, StdSemiring
from partita.semirings.base import instance
from partita.structs import rank_space
from partita.structs.cfg import Grammar, Sentence, SpanCFG, unpacked
from partita.structs.summed_rules import summed_rules

_ADD_UP = LogSemiring, StdSemiring  # their sum over a rule's components is the rule's own weight


@cache
def recurrence(has_chart: bool = True) -> Program:
    """CKY in which two children meet in a component, so no sum runs over more than one symbol."""
    p = Builder("low_rank_cfg")
    sentence = Sentence(p, has_chart)
    heads = p.input("heads", "NT", "R")
    lefts, rights = p.input("lefts", "R", "S"), p.input("rights", "R", "S")
    length, word, inside, span = sentence.length, sentence.word, sentence.inside, sentence.span
    rank, count = lefts.shape[0], sentence.nonterminals
    tag, phrase, component = map(p.axis, (sentence.preterminals, count, rank))
    as_left, as_right, joined = (p.table(length, length, rank) for _ in range(3))

    def close(width: Index) -> None:
        i, k, component, phrase = map(p.axis, (length - width, width, rank, count))
        j = i + width
        joined[i, j, component] = (as_left[i, i + k, component] * as_right[i + k + 1, j, component]).sum(k)
        parents = (joined[i, j, component] * heads[phrase, component]).sum(component)
        inside[i, j, phrase] = parents * span(i, j, phrase)

    with p.when(length > 1):
        i, j = p.axis(length - 1), p.axis(1, length)
        as_left[i, i, component] = (word[i, tag] * lefts[component, count + tag]).sum(tag)
        as_right[j, j, component] = (word[j, tag] * rights[component, count + tag]).sum(tag)
        close(as_index(1))
    for width in p.steps(1, length - 1):
        i, j = p.axis(length - width - 1), p.axis(width + 1, length)
        first, second = inside[i, i + width, phrase], inside[j - width, j, phrase]
        as_left[i, i + width, component] = (first * lefts[component, phrase]).sum(phrase)
        as_right[j - width, j, component] = (second * rights[component, phrase]).sum(phrase)
        close(width + 1)
    return sentence.build(parts_per_word=6)


_PROGRAM = recurrence()


class LowRankCFG(Grammar):
    """`SpanCFG` with rules of rank R, in O(N^3 R + N^2 R NT + N R T) time, for thousands of symbols.

    `log_potentials` is `(terms, heads, lefts, rights, roots)`, with `heads` of shape (NT, R) and `lefts` and `rights`
    of shape (R, S). A rule scores the log of the sum over components r of
    `exp(heads[parent, r] + lefts[r, left] + rights[r, right])`.

    Each query gives what `SpanCFG` gives for those rules. `log_partition`, `marginals`, `expectation`, `sample` and
    `log_prob` never form them. The others ask `summed()`, and raise `TooLargeError` if its table does not fit.

    >>> import torch
    >>> heads, children = torch.tensor([[0.0, 1.0]]), torch.zeros(2, 2)
    >>> LowRankCFG((torch.zeros(2, 1), heads, children, children, torch.zeros(1))).decode().tolist()
    [[0, 1, 0], [0, 0, 1], [1, 1, 1]]
    """

    def __init__(self, log_potentials: Sequence[Tensor], lengths: checks.Lengths = None) -> None:
        names = "terms", "heads", "lefts", "rights", "roots"
        terms, heads, lefts, rights, roots = unpacked(log_potentials, *names)
        heads = checks.scores("heads", heads, roots.shape[-1], "R")
        checks.not_empty("heads", heads, -1, "component")
        rank, symbols = heads.shape[-1], roots.shape[-1] + terms.shape[-1]
        lefts = checks.scores("lefts", lefts, rank, symbols)
        rights = checks.scores("rights", rights, rank, symbols)
        tables = {"terms": terms, "heads": heads, "lefts": lefts, "rights": rights}
        batches = {name: table.shape[:-2] for name, table in tables.items()}
        batch = checks.batch_shape(**batches, roots=roots.shape[:-1])
        terms, *factors, roots = checks.alike(**tables, roots=roots)
        self.log_potentials = terms, *factors, roots
        super().__init__(_PROGRAM, [terms, roots, *factors], batch, lengths)

    def summed(self) -> SpanCFG:
        """The same distribution with its table of rules formed, in float64."""
        terms, heads, lefts, rights, roots = self.log_potentials
        scores = terms.expand(*self.batch_shape, -1, -1), summed_rules(heads, lefts, rights), roots
        return SpanCFG(scores, self.lengths if self._padded else None)

    @property
    def log_partition(self) -> Tensor:
        return self._kept("log_partition", lambda: self._cheapest().log_partition()).to(dtype=self._dtype)

    @property
    def max_marginals(self) -> Tensor:
        return self._kept("max_marginals", lambda: self.summed().max_marginals.to(self._dtype))

    @property
    def entropy(self) -> Tensor:  # type: ignore[override]
        return self._kept("entropy", lambda: self.summed().entropy.to(self._dtype))

    @property
    def count(self) -> Tensor:
        return self._kept("count", lambda: self.summed().count)

    def exact_count(self) -> Any:
        return self.summed().exact_count()

    def kmax(self, k: int) -> Tensor:
        return self.summed().kmax(k).to(self._dtype)

    def topk(self, k: int) -> Tensor:
        return self.summed().topk(k).to(self._dtype)

    def kl(self, other: Grammar) -> Tensor:
        """`other` is a `SpanCFG`, or a `LowRankCFG` of any rank."""
        return self.summed().kl(_with_rules(other)).to(self._dtype)

    def cross_entropy(self, other: Grammar) -> Tensor:
        return self.summed().cross_entropy(_with_rules(other)).to(self._dtype)

    def evaluate(self, semiring: Semiring | type[Semiring], second: Grammar | Tensor | None = None) -> Tensor:
        if type(instance(semiring)) in _ADD_UP and second is None:
            return super().evaluate(semiring)
        value = self.summed().evaluate(semiring, _with_rules(second))
        return value.to(self._dtype) if value.is_floating_point() else value

    def marginals_in(self, semiring: Semiring | type[Semiring]) -> Tensor:
        if type(instance(semiring)) in _ADD_UP:
            return super().marginals_in(semiring)
        return self.summed().marginals_in(semiring).to(self._dtype)

    def _cheapest(self) -> Problem:
        """A problem with the same log Z. It names no nonterminal, so many spans can share the work on those."""
        terms, heads, lefts, rights, roots = self.log_potentials
        if not (terms.is_cpu and self.lengths.is_cpu and checks.is_eager(*self.log_potentials, self.lengths)):
            return self._problem
        lengths = self.lengths.expand(self.batch_shape).numpy()
        grammars = max(table.shape[:-2].numel() for table in (heads, lefts, rights))
        if not rank_space.saves_work((lengths * (lengths - 1)).sum() // 2, heads, grammars):
            return self._problem
        if (reduced := rank_space.in_rank_space(heads, lefts, rights, roots)) is None:
            return self._problem
        return LowRankCFG((terms.expand(*self.batch_shape, -1, -1), *reduced), self.lengths)._problem

    def _without_chart(self) -> Program:
        return recurrence(has_chart=False)


def _with_rules(other: Any) -> Any:
    return other.summed() if isinstance(other, LowRankCFG) else other
