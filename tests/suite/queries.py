"""Each query gives what enumeration gives."""

from math import inf

import pytest
import torch
from torch.distributions import kl_divergence

import partita
from partita.semirings import LogSemiring, MaxSemiring, Semiring, StdSemiring
from suite.oracle import QUERIES, Model, close


class SumAndSquare(Semiring):
    """A user's semiring with vector elements: the count, sum and sum of squares of the structures' scores."""

    zero, one = (0.0, 0.0, 0.0), (1.0, 0.0, 0.0)

    def convert(self, scores):
        return torch.stack([torch.ones_like(scores), scores, scores**2], -1)

    def times(self, a, b):
        (n, s, q), (m, t, r) = a.unbind(-1), b.unbind(-1)
        return torch.stack([n * m, n * t + m * s, n * r + m * q + 2 * s * t], -1)

    def sum(self, terms, dim):
        return terms.sum(dim)


class Queries(Model):
    def visible(self, oracles):
        return [(i, oracle) for i, oracle in enumerate(oracles) if self.lengths[i] >= self.shortest_visible]

    @pytest.mark.interpreted
    def test_each_operation_on_one_short_item(self):
        scores, others = ([score[0] for score in self.scores(dtype=torch.float32)] for _ in range(2))
        length = self.lengths[2]
        oracle, other = (self.oracles([score[None] for score in s], [length])[0] for s in (scores, others))
        d = self.build(scores, length)
        for name, query in QUERIES.items():
            close(query(d).double(), query(oracle), 1e-5, name)
        close(d.kl(self.build(others, length)).double(), oracle.kl(other), 1e-5)
        drawn = d.sample()
        assert oracle.find(d.argmax[None]) == oracle.totals.argmax()
        close(d.log_prob(drawn).double(), oracle.log_probs[oracle.find(drawn[None])[0]], 1e-5)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
    def test_queries(self, dtype):
        scores = self.scores(dtype=dtype)
        self.check(scores)
        d = self.build(scores, self.lengths)
        results = (
            d.partition,
            d.marginals,
            d.max,
            d.mode,
            d.entropy,
            d.kl(d),
            d.sample(),
            d.log_prob(d.argmax),
        )
        assert {result.dtype for result in results} == {dtype}

    def test_argmax_and_decode(self):
        scores = self.scores()
        d = self.build(scores, self.lengths)
        decoded = d.decode()
        decoded = decoded if isinstance(decoded, tuple) else (decoded,)
        close(d.to_event(d.decode()), d.argmax)
        for i, oracle in self.visible(self.oracles(scores)):
            best = oracle.totals.argmax()
            close(d.argmax[i], oracle.events[best])
            expected = oracle.structures[best].compact
            for rows, wanted in zip(decoded, expected if len(decoded) > 1 else [expected], strict=True):
                assert rows[i, : len(wanted)].tolist() == list(wanted)
                assert (rows[i, len(wanted) :] == -1).all()

    @pytest.mark.parametrize("ties", [False, True])
    def test_topk_lists_distinct_structures_in_order(self, ties):
        scores = [score.round() if ties else score for score in self.scores()]
        d = self.build(scores, self.lengths)
        top = d.topk(20)
        for i, oracle in self.visible(self.oracles(scores)):
            found = min(20, len(oracle.structures))
            numbers = oracle.find(top[:found, i])
            assert len(set(numbers.tolist())) == found
            close(oracle.totals[numbers], oracle.kmax(found))
            close(d.kmax(20)[:, i], oracle.kmax(20))
            assert not top[found:, i].any()

    def test_log_prob(self):
        scores = self.scores()
        for i, oracle in self.visible(self.oracles(scores)):
            d = self.build([score[i] for score in scores], self.lengths[i])
            close(d.log_prob(oracle.events), oracle.log_probs)

    def test_log_prob_of_partial_labels_and_of_no_structure(self):
        self.needs_lengths()  # in the others, a 0 is a value and not the lack of a part
        scores = self.scores(())
        (oracle,) = self.oracles([score[None] for score in scores], [self.size])
        d = self.build(scores, None)
        marks = oracle.events[[0, 3, -1]].amax(0)
        admitted = (oracle.events <= marks).flatten(1).all(1)
        close(d.log_prob(marks.bool()), oracle.log_probs[admitted].logsumexp(0))
        broken = oracle.events[0].clone()
        broken[tuple(broken.nonzero()[0])] = 0
        assert d.log_prob(broken) == -inf
        with pytest.raises(ValueError, match="only 0 and 1"):
            d.log_prob(d.marginals)

    def test_samples_follow_the_distribution(self):
        scores, draws = self.scores(), 4000
        samples = self.build(scores, self.lengths).sample((draws,))
        for i, oracle in self.visible(self.oracles(scores)):
            seen = oracle.find(samples[:, i]).bincount(minlength=len(oracle.probs))
            spread = (draws * oracle.probs * (1 - oracle.probs)).sqrt()
            assert ((seen - draws * oracle.probs).abs() <= 4.5 * spread + 2).all()

    def test_identical_items_are_sampled_independently(self):
        samples = self.build(self.scores((), scale=0.1), None).expand((64,)).sample()
        assert len(samples.unique(dim=0)) > 8

    def test_kl_and_cross_entropy(self):
        first, second = self.scores(), self.scores()
        p, q = self.build(first, self.lengths), self.build(second, self.lengths)
        pairs = list(zip(self.oracles(first), self.oracles(second), strict=True))
        close(p.kl(q), torch.stack([a.kl(b) for a, b in pairs]))
        close(kl_divergence(p, q), p.kl(q))
        close(p.perplexity().log(), p.cross_entropy(p))
        close(p.cross_entropy(q), torch.stack([-a.mean(b.log_probs) for a, b in pairs]))
        close(p.kl(self.build(second, None)), p.kl(q))
        assert not p.kl(p).any()

    def test_expectation(self):
        scores = self.scores()
        d = self.build(scores, self.lengths)
        values = torch.randn_like(d.marginals)
        expected = [
            o.mean((o.events * v).flatten(1).sum(1))
            for o, v in zip(self.oracles(scores), values, strict=True)
        ]
        close(d.expectation(values.masked_fill(d.marginals == 0, torch.nan)), torch.stack(expected))

    def test_exact_count(self):
        scores = self.scores()
        assert self.build(scores, self.lengths).exact_count() == [
            len(o.structures) for o in self.oracles(scores)
        ]

    def test_semirings(self):
        scores = [score.requires_grad_() for score in self.scores()]
        d = self.build(scores, self.lengths)
        close(d.evaluate(LogSemiring), d.log_partition)
        close(d.evaluate(MaxSemiring()), d.max)
        close(
            *(
                torch.autograd.grad(z.sum(), scores, retain_graph=True)
                for z in (d.evaluate(LogSemiring), d.log_partition)
            )
        )
        moments = [torch.stack([(o.totals**power).sum() for power in range(3)]) for o in self.oracles(scores)]
        close(d.evaluate(SumAndSquare), torch.stack(moments))
        weights = self.build([score.exp() for score in scores], self.lengths)
        with partita.use_backend("portable"):  # which compiles nothing
            total = weights.evaluate(StdSemiring)
        close(total, d.log_partition.exp())
