"""Batches, padding, memory layouts and bad arguments."""

from math import inf, nan

import numpy as np
import pytest
import torch

from suite.oracle import QUERIES, Model, close

ITEM_FIRST = [query for name, query in QUERIES.items() if name != "kmax"] + [lambda d: d.argmax]


class Shapes(Model):
    @pytest.mark.parametrize("batch", [(), (1,), (2, 3), (0,), (2, 0)])
    def test_any_batch_shape(self, batch):
        scores = self.scores(batch)
        lengths = torch.randint(2, self.size + 1, batch)
        d = self.build([score.requires_grad_() for score in scores], lengths)
        rank = len(batch)
        flat = self.build([s.reshape(lengths.numel(), *s.shape[rank:]) for s in scores], lengths.flatten())
        assert (d.batch_shape, d.event_shape) == (batch, self.event_shape(self.size))
        for query in [
            *ITEM_FIRST,
            lambda d: d.log_prob(d.argmax),
            lambda d: d.kl(d),
            lambda d: d.expectation(d.argmax),
        ]:
            expected = query(flat)
            close(query(d), expected.reshape(batch + expected.shape[1:]))
        assert d.sample((2, 3)).shape == (2, 3, *batch, *d.event_shape)
        assert d.sample((0,)).shape == (0, *batch, *d.event_shape)
        assert d.log_prob(d.sample(5)).shape == (5, *batch)
        assert (d.topk(2).shape, d.kmax(2).shape) == ((2, *batch, *d.event_shape), (2, *batch))
        assert np.size(d.exact_count()) == lengths.numel()
        decoded = d.decode()
        assert (decoded[0] if isinstance(decoded, tuple) else decoded).shape[:rank] == batch
        assert torch.autograd.grad(d.log_partition.sum(), scores)[0].shape == scores[0].shape

    def test_size_one(self):
        scores = self.scores((2,), size=1)
        d, structures = self.build(scores, None), list(self.structures(1))
        totals = [
            sum(score[1][entry] for score, entries in zip(scores, s.parts, strict=True) for entry in entries)
            for s in structures
        ]
        close(d.log_partition[1], torch.tensor(totals, dtype=torch.float64).logsumexp(0))
        assert d.count[1] == len(structures)
        assert d.sample().shape == d.marginals.shape == d.argmax.shape
        close(d.to_event(d.decode()), d.argmax)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
    @pytest.mark.parametrize("junk", [nan, inf, -inf, 1e30])
    def test_padding_may_hold_anything(self, dtype, junk):
        self.needs_lengths()
        lengths = [3, 2, 3, 1]
        clean = self.scores(dtype=dtype)
        scores = [score.clone() for score in clean]
        for i, oracle in enumerate(self.oracles(clean, lengths)):
            for score, live in zip(scores, oracle.live, strict=True):
                score[i][~live] = junk
        dirty, plain = (
            self.build([s.requires_grad_() for s in tensors], lengths) for tensors in (scores, clean)
        )
        for query in [
            *ITEM_FIRST,
            lambda d: d.kmax(3),
            lambda d: d.kl(plain),
            lambda d: d.log_prob(plain.argmax),
        ]:
            close(query(dirty), query(plain), 0)
        for query in (lambda d: d.log_partition, lambda d: d.entropy, lambda d: d.marginals.square()):
            pairs = ((dirty, scores), (plain, clean))
            close(*(torch.autograd.grad(query(d).sum(), leaves, retain_graph=True) for d, leaves in pairs), 0)

    def test_an_item_does_not_depend_on_its_batch_mates(self):
        scores = self.scores(dtype=torch.float32)
        scores[0][1] *= 1e6
        together = self.build(scores, self.lengths)
        for i, length in enumerate(self.lengths):
            alone = self.build([score[i] for score in scores], length)
            for query in ITEM_FIRST:
                close(query(together)[i], query(alone), 1e-7)

    def test_memory_layouts(self):
        scores = self.scores()
        expected = self.build(scores, self.lengths)
        layouts = [
            lambda s: s.permute(*reversed(range(s.dim()))).contiguous().permute(*reversed(range(s.dim()))),
            lambda s: torch.stack([s, s + 1], -1)[..., 0],
            lambda s: torch.cat([s, s], -1)[..., : s.shape[-1]],
            lambda s: torch.complex(s, -s).conj().imag,
        ]
        for layout in layouts:
            d = self.build([layout(score) for score in scores], torch.tensor([self.lengths] * 2).T[:, 0])
            for query in ITEM_FIRST:
                close(query(d), query(expected))
        self.check([score[:1, ..., :1].expand_as(score) for score in scores])

    def test_lengths_in_any_form(self):
        scores = self.scores()
        expected = self.build(scores, list(self.lengths)).log_partition
        for lengths in (np.array(self.lengths), torch.tensor(self.lengths, dtype=torch.int32), self.lengths):
            close(self.build(scores, lengths).log_partition, expected)

    @pytest.mark.parametrize(
        "lengths",
        [
            [4, 4, 4, 5],
            [4, 4, 4, -1],
            [4, 4, 4],
            [[4] * 4] * 2,
            [4.0, 4, 4, 4],
            [True] * 4,
            "4444",
            [4, None],
        ],
    )
    def test_bad_lengths(self, lengths):
        self.needs_lengths()
        with pytest.raises(ValueError, match="lengths"):
            self.build(self.scores(), lengths)

    def test_lengths_are_checked_wherever_they_come_from(self):
        self.needs_lengths()
        scores, lengths = self.scores(), torch.tensor(self.lengths)
        d, whole = self.build(scores, lengths), self.build(scores, None)
        expected = self.build(scores, self.lengths).log_partition
        lengths += 1
        close(d.log_partition, expected)
        with pytest.raises(ValueError, match="other must have the same lengths"):
            whole.kl(d)
        with pytest.raises(ValueError, match="lengths must lie between"):
            torch.vmap(lambda n, *s: self.build(s, n).log_partition)(lengths, *scores)
        with pytest.raises(ValueError, match="other must have the same lengths"):
            torch.vmap(lambda n, *s: self.build(s, None).kl(self.build(s, n)))(lengths - 1, *scores)

    def test_bad_arguments(self):
        scores = self.scores()
        with pytest.raises(ValueError, match="floating-point"):
            self.build([score.long() for score in scores], None)
        d = self.build(scores, None)
        for query, message in (
            (lambda: d.topk(0), "k must be"),
            (lambda: d.kmax(1.5), "k must be"),
            (lambda: d.sample((-1,)), "sample_shape"),
            (lambda: d.log_prob(d.argmax[..., :-1]), "value must have shape"),
            (lambda: d.log_prob(d.argmax[:3]), "value has the batch shape"),
            (lambda: d.expectation(1.0), "values must be a tensor"),
            (lambda: d.kl(self.build(self.scores(size=3), None)), "other must have"),
            (lambda: d.kl(scores[0]), "other must be"),
            (lambda: d.evaluate(max), "semiring must be"),
            (lambda: d.expand((3,)), "batch_shape"),
            (lambda: d.sample((10**11,)), r"needs about [\d,.]+ GiB"),
        ):
            with pytest.raises(ValueError, match=message):
                query()
