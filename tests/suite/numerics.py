"""Forbidden parts, finite masks, NaN and extreme scales."""

from math import inf, nan

import pytest
import torch

import partita
from suite.oracle import QUERIES, Model, close

DTYPES = [torch.float32, torch.float64]


class Numerics(Model):
    def masked(self, fill, dtype=torch.float64, share=0.2):
        """Scores with some at `fill`, none of them in each item's first structure."""
        scores = self.scores(dtype=dtype)
        for i, oracle in enumerate(self.oracles(scores)):
            for score, uses in zip(scores, oracle.uses, strict=True):
                score[i][(torch.rand(uses[0].shape) < share) & (uses[0] == 0)] = fill
        return scores

    def unavoidable(self, fill, dtype):
        """Scores in which every structure has parts near `fill`, as many as any other has."""
        scores, shifted = self.scores(), 1 if self.has_lengths else 2
        return [(score + fill * (i < shifted)).to(dtype) for i, score in enumerate(scores)]

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("share", [0.1, 0.3, 0.6])
    def test_forbidden_parts(self, dtype, share):
        scores = self.masked(-inf, dtype, share)
        self.check(scores)
        d = self.build([score.requires_grad_() for score in scores], self.lengths)
        assert (d.log_prob(d.sample((30,))) > -inf).all()
        other = self.build([score * 0.5 for score in scores], self.lengths)
        values = (d.log_partition, d.entropy, d.kl(other), d.log_prob(d.argmax), d.marginals.square(), d.max)
        for value in values:
            for score, gradient in zip(
                scores, torch.autograd.grad(value.sum(), scores, retain_graph=True), strict=True
            ):
                assert gradient.isfinite().all()
                assert not gradient[score == -inf].any()

    def test_kl_is_infinite_when_the_other_forbids_even_an_unlikely_structure(self):
        forbidding = self.masked(-inf, share=0.4)
        unlikely = [score.clamp(min=-1e4).requires_grad_() for score in forbidding]
        pairs = list(zip(self.oracles(unlikely), self.oracles(forbidding), strict=True))
        p, q = self.build(unlikely, self.lengths), self.build(forbidding, self.lengths)
        assert inf in p.kl(q)
        close(p.kl(q), torch.stack([a.kl(b) for a, b in pairs]))
        close(q.kl(p), torch.stack([b.kl(a) for a, b in pairs]))
        assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(p.kl(q).sum(), unlikely))

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("fill", [-1e4, -1e9, "min"])
    def test_finite_masks_that_can_be_avoided(self, dtype, fill):
        scores = self.masked(torch.finfo(dtype).min if fill == "min" else fill, dtype)
        self.check(scores, queries=["log_partition", "marginals", "max", "entropy"])
        assert self.build(scores, self.lengths).count[0] == len(list(self.structures(self.size)))

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("fill", [-1e4, -2e5, -1e9, 1e6])
    def test_finite_masks_that_cannot_be_avoided(self, dtype, fill):
        self.check(self.unavoidable(fill, dtype), tolerance=1e-5)

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("fill", [-1e18, -1e30, "min"])
    def test_a_huge_mask_that_cannot_be_avoided_leaves_the_other_scores_their_say(self, dtype, fill):
        fill, hidden = torch.finfo(dtype).min if fill == "min" else fill, self.masked(-inf, share=0.3)
        for i in range(len(self.lengths)):
            for step in range(20):  # mask a part of some structures that are left, until none is
                which = 0 if self.has_lengths else step % 2
                oracle = self.oracles(hidden)[i]
                if not (uses := oracle.uses[which][oracle.allowed].sum(0)).any():
                    continue
                hidden[which][i][uses == uses.max()] = -inf
        tame, scores = ([s.to(dtype).double().clamp(min=x).to(dtype) for s in hidden] for x in (-1e4, fill))
        expected, d = self.build([s.double() for s in tame], self.lengths), self.build(scores, self.lengths)
        assert expected.max[0] < -9e3
        for query in (
            lambda d: d.marginals,
            lambda d: d.entropy,
            lambda d: d.argmax,
            lambda d: d.log_prob(expected.topk(1)),
            lambda d: d.log_prob(expected.argmax),
        ):
            close(query(d).double(), query(expected), 1e-5)
        halved = [
            self.build([torch.where(s <= -1e4, s, s / 2) for s in x], self.lengths) for x in (scores, tame)
        ]
        close(d.kl(halved[0]).double(), expected.kl(halved[1]), 1e-5)
        masks = (expected.max / -1e4).round()
        close(d.log_partition, torch.where(masks > 0, masks * fill, expected.log_partition).to(dtype), 1e-5)

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("scale", [10, 100, 1e3, 1e6])
    def test_any_scale(self, dtype, scale):
        scores = self.scores(dtype=dtype, scale=scale)
        self.check(scores, tolerance=1e-5)
        d = self.build(scores, self.lengths)
        assert (d.marginals >= 0).all()
        assert (d.entropy >= 0).all()
        best = d.log_prob(d.argmax)
        assert (best <= 0).all()
        close(best[0].double(), self.oracles(scores)[0].log_probs.max(), 1e-5)

    def test_kl_keeps_its_digits_at_a_large_scale(self):
        first = self.unavoidable(1e6, torch.float64)
        second = [score + 1e-2 * torch.randn_like(score) for score in first]
        expected = torch.stack(
            [a.kl(b) for a, b in zip(self.oracles(first), self.oracles(second), strict=True)]
        )
        close(self.build(first, self.lengths).kl(self.build(second, self.lengths)), expected, 1e-8)

    @pytest.mark.parametrize("dtype", DTYPES)
    def test_an_impossible_item(self, dtype):
        scores = self.scores(dtype=dtype)
        healthy = self.build([score.clone() for score in scores], self.lengths)
        for score in scores:
            score[0] = -inf
        self.check(scores)
        d = self.build([score.requires_grad_() for score in scores], self.lengths)
        assert d.log_prob(healthy.argmax)[0] == -inf
        assert (d.kl(healthy)[0], healthy.kl(d)[0]) == (0, inf)
        for value in (d.log_partition, d.entropy, d.log_prob(healthy.argmax), d.max, d.kl(healthy)):
            for gradient in torch.autograd.grad(value.sum(), scores, retain_graph=True):
                assert not gradient[0].any()
                assert gradient.isfinite().all()
        for query in (lambda: d.argmax, d.decode, d.sample, lambda: d.topk(2)):
            with pytest.raises(partita.ImpossibleError, match="item 0"):
                query()

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("poison", [nan, inf])
    def test_nan_spoils_only_its_own_item(self, dtype, poison):
        clean = self.scores(dtype=dtype)
        healthy = self.build(clean, self.lengths)
        queries = [*QUERIES.values(), lambda d: d.argmax, lambda d: d.kl(healthy), lambda d: healthy.kl(d)]
        for position, live in enumerate(self.oracles(clean)[0].live):
            scores = [score.clone() for score in clean]
            scores[position][0][tuple(live.nonzero()[-1])] = poison
            d = self.build(scores, self.lengths)
            for query in queries:
                actual, expected = (
                    query(x).T if query is QUERIES["kmax"] else query(x) for x in (d, healthy)
                )
                assert actual[0].isnan().all()
                close(actual[1:], expected[1:], 1e-6)
            assert d.sample()[0].isnan().all()
            with pytest.raises(ValueError, match="NaN"):
                d.decode()
