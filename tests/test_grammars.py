import itertools
from math import inf, nan

import pytest
import torch
from suite import Structure, Suite
from suite.oracle import QUERIES, close

import partita
from partita import LowRankCFG, SentCFG, SpanCFG
from partita.engine.cpu import launch

NT, T = 2, 2


def trees(first, last, count, tags):
    """Each tree as its spans in the compact order, and its rules."""
    if first == last:
        yield from (([(first, last, count + tag)], []) for tag in range(tags))
    for split, parent in itertools.product(range(first, last), range(count)):
        halves = trees(first, split, count, tags), trees(split + 1, last, count, tags)
        for (left, left_rules), (right, right_rules) in itertools.product(*halves):
            rule = parent, left[0][2], right[0][2]
            yield [(first, last, parent), *left, *right], [rule, *left_rules, *right_rules]


def at_least_two(lengths):
    """One word has no tree, so the suite's shortest items get two."""
    if isinstance(lengths, list | tuple):
        return [at_least_two(length) for length in lengths]
    return lengths if lengths is None or isinstance(lengths, bool | str) else lengths + (lengths == 1)


@pytest.mark.few_kernels
class TestSpanCFG(Suite):
    def shapes(self, size):
        return [(max(size, 2), T), (NT, NT + T, NT + T), (NT,)]

    def event_shape(self, size):
        return (size, size, NT + T)

    def build(self, scores, lengths):
        return SpanCFG(scores, at_least_two(lengths))

    def structures(self, length):
        for spans, rules in trees(0, max(length, 2) - 1, NT, T):
            terms = [(first, symbol - NT) for first, last, symbol in spans if first == last]
            yield Structure([terms, rules, [spans[0][2]]], [list(span) for span in spans], spans)


def inside(terms, rules, roots):
    """CKY as in a textbook, for one sentence."""
    size, count = len(terms), len(roots)
    chart = {(i, i): torch.cat([terms.new_zeros(count), terms[i].exp()]) for i in range(size)}
    for width in range(1, size):
        for i in range(size - width):
            pairs = sum(torch.outer(chart[i, k], chart[k + 1, i + width]) for k in range(i, i + width))
            chart[i, i + width] = torch.cat([(rules.exp() * pairs).sum((1, 2)), torch.zeros_like(terms[0])])
    return (chart[0, size - 1][:count] @ roots.exp()).log()


def grammar(count, tags, size=6, batch=(3,), rules_batch=()):
    shapes = (*batch, size, tags), (*rules_batch, count, count + tags, count + tags), (count,)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(("count", "tags", "size"), [(1, 1, 5), (17, 35, 7), (33, 3, 12)])
@pytest.mark.parametrize("rules_batch", [(), (3,)])
def test_grammars_wider_than_the_lanes(count, tags, size, rules_batch):
    terms, rules, roots = scores = grammar(count, tags, size, rules_batch=rules_batch)
    lengths, weights = [size, 2, size - 2], torch.randn(3).double()
    each = rules.expand(3, -1, -1, -1)
    expected = torch.stack([inside(terms[i, :n], each[i], roots) for i, n in enumerate(lengths)])
    gradients = torch.autograd.grad(expected @ weights, scores)
    for dtype, tolerance in ((torch.float64, 1e-9), (torch.float32, 1e-5)):
        value = SentCFG([score.to(dtype) for score in scores], lengths).partition.double()
        close([value, torch.autograd.grad(value @ weights, scores)], [expected, gradients], tolerance)


def test_a_sentence_with_more_spans_of_one_width_than_a_block_holds():
    scores = grammar(2, 3, size=53, batch=())
    with partita.use_backend("portable"):
        expected = SentCFG(scores).marginals
    close(SentCFG(scores).marginals, expected)


def low_rank(count=2, tags=3, rank=4):
    shapes = (2, 5, tags), (count, rank), (2, rank, count + tags), (rank, count + tags), (count,)
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


def with_summed_rules(scores, lengths):
    terms, heads, lefts, rights, roots = scores
    components = heads[:, :, None, None] + lefts[..., None, :, :, None] + rights[:, None, :]
    return SpanCFG((terms, components.logsumexp(-3), roots), lengths)


class TestLowRankAnswersAreAboutTrees:
    """Its CPU kernels are run by test_lockstep.py and by the example in the docs."""

    lengths = (5, 2)

    @pytest.fixture(autouse=True)
    def _compile_nothing(self):
        with partita.use_backend("portable"):
            yield

    @pytest.mark.parametrize(("scale", "mask"), [(1, None), (1, -inf), (1, -1e9), (1000, -inf)])
    def test_queries(self, scale, mask):
        scores, others = [scale * score for score in low_rank()], low_rank(rank=2)
        if mask:
            scores[1][0, :2] = scores[2][:, 2:, 3] = scores[3][:, 4] = mask
        low, full = LowRankCFG(scores, self.lengths), with_summed_rules(scores, self.lengths)
        best = full.topk(3)
        for query in (*QUERIES.values(), lambda d: d.log_prob(best), lambda d: d.exact_count()):
            close(query(low), query(full), 1e-7)
        close(low.log_prob(low.topk(3)), full.log_prob(best), 1e-7)
        close(low.to_event(low.decode()), low.argmax)
        other = with_summed_rules(others, None)
        close(
            [low.kl(LowRankCFG(others)), low.cross_entropy(other)],
            [full.kl(other), full.cross_entropy(other)],
        )
        assert low.log_prob(low.sample(20)).isfinite().all()

    @pytest.mark.parametrize("offset", [0, -1000])
    def test_gradients(self, offset):
        def queries(*scores):
            d = LowRankCFG(scores, self.lengths)
            return d.log_partition + d.entropy + d.max

        scores = low_rank()
        scores[1][0, 0], scores[3][:, 4] = offset, -inf
        assert torch.autograd.gradcheck(queries, [score.requires_grad_() for score in scores], fast_mode=True)

    def test_types_batches_weights_and_nan(self):
        scores = [score.float() for score in low_rank()]
        d = LowRankCFG(scores, self.lengths)
        assert {x.dtype for x in (d.max, d.argmax, d.entropy, d.kl(d), d.max_marginals)} == {torch.float32}
        close(d.expand((3, 2)).entropy, d.entropy.expand(3, 2))
        weights = LowRankCFG([score.exp() for score in scores], self.lengths)
        close(weights.evaluate(partita.StdSemiring).log(), d.log_partition, 1e-5)
        expected = d.entropy
        scores[2][:, 0, 0] = nan  # two words have no phrase for a child
        entropy = LowRankCFG(scores, self.lengths).entropy
        assert entropy[0].isnan()
        close(entropy[1], expected[1])

    def test_rules_that_do_not_fit_are_refused(self):
        with pytest.raises(partita.TooLargeError, match="reads all 4,000 x 8,000 x 8,000 rules"):
            LowRankCFG(low_rank(4000, 4000)).decode()


class TestTorchStructsLayout:
    def setup_method(self):
        self.scores, self.lengths = grammar(3, 2, rules_batch=(3,)), [6, 2, 4]
        self.d, self.by_spans = SentCFG(self.scores, self.lengths), SpanCFG(self.scores, self.lengths)

    def score(self, parts):
        pairs = zip(parts, self.scores, (2, 3, 1), strict=False)
        return sum((uses * score).flatten(-rank).sum(-1) for uses, score, rank in pairs)

    def test_marginals_are_the_gradients(self):
        terms, rules, roots, spans = self.d.marginals
        close((terms, rules, roots.sum(0)), torch.autograd.grad(self.d.partition.sum(), self.scores))
        close(spans[:, 2, 1], self.by_spans.marginals[:, 1, 4, :3])
        close(spans.sum((1, 2, 3)), torch.tensor(self.lengths).double() - 1)
        close(self.d.chart(self.d.marginals), self.by_spans.marginals)
        close(self.d.expectation(self.scores), self.d.partition - self.d.entropy)
        close(self.d.expectation(self.by_spans.argmax), self.by_spans.expectation(self.by_spans.argmax))

    def test_trees_count_their_rules(self):
        d, samples = self.d, self.d.sample((2, 5))
        close(self.score(d.topk(4)), d.kmax(4))
        close(d.log_prob(samples), self.score(samples) - d.partition)
        close(d.to_event(d.decode()), d.argmax)
        close(d.argmax.rules, torch.autograd.grad(d.max.sum(), self.scores[1])[0])
        for best in d.max_marginals:
            close(best.flatten(1).amax(1), d.max)
        assert not any(part[-1, 1].any() for part in d.topk(13))  # two words have twelve trees

    def test_nan_spoils_only_its_own_tree(self):
        terms = self.scores[0].detach().clone()
        terms[1, 0, 0] = nan
        spoilt = SentCFG((terms, *self.scores[1:]), self.lengths).argmax
        assert all(part[1].isnan().any() for part in spoilt)
        close([part[::2] for part in spoilt], [part[::2] for part in self.d.argmax])

    def test_transforms(self):
        def queries(*scores):
            d = SentCFG(scores)
            return *d.marginals, *d.argmax, d.log_prob(d.argmax), d.decode()

        expected = queries(*self.scores)
        close(torch.vmap(queries, (0, 0, None))(*self.scores), expected)
        close(torch.compile(queries, fullgraph=True, backend="eager")(*self.scores), expected)


@pytest.mark.parametrize("size", [1, 3])
def test_one_word_has_no_tree(size, backend):
    terms, rules, roots = grammar(2, 2, size, batch=())
    factors = rules[:, 0], rules[0], rules[1]
    models = [SentCFG((terms, rules, roots), 1)]
    if backend != "cpu":  # it would compile one more kernel
        models.append(LowRankCFG((terms, *factors, roots), 1))
    for d in models:
        assert (d.partition, d.count) == (-inf, 0)
        assert not any(part.any() for part in d.marginals)
        with pytest.raises(partita.ImpossibleError):
            d.decode()


def test_bad_grammars():
    terms, rules, roots = grammar(2, 3)
    for scores, message in (
        (terms, r"must be a tuple \(terms, rules, roots\), got Tensor"),
        ((terms, rules), "got 2 items"),
        ((terms, rules[:, :2, :2], roots), r"rules must have shape \(..., 2, 5, 5\)"),
        ((terms, rules.expand(2, -1, -1, -1), roots), "rules has the batch shape"),
        ((terms[:, :0], rules, roots), "at least one word"),
    ):
        with pytest.raises(ValueError, match=message):
            SentCFG(scores)
    with pytest.raises(ValueError, match=r"lefts must have shape \(..., 5, 5\)"):
        LowRankCFG((terms, rules[:, 0], rules[0].T[:4], rules[1], roots))


@pytest.mark.host
def test_a_sparse_grammar_is_exact_without_wide_floats(monkeypatch):
    terms, rules, roots = (score.detach() for score in grammar(17, 20, batch=()))
    rules[torch.rand(rules.shape) < 0.98] = terms[torch.rand(terms.shape) < 0.7] = -inf
    runs, run = [], launch.launch
    monkeypatch.setattr(launch, "launch", lambda *a: runs.extend([a[0].scaled] * len(a[3])) or run(*a))
    d = SpanCFG((terms, rules, roots))
    assert not d.marginals[0, 1, :17].all()
    close(d.log_partition, inside(terms, rules, roots))
    assert runs == [True]


@pytest.mark.host
@pytest.mark.parametrize("scale", [1, 1000])
def test_summing_out_a_low_rank_grammars_nonterminals_changes_nothing(scale):
    shapes = (3, 6, 2), (9, 2), (2, 11), (2, 11), (3, 9)
    scores = [(scale * torch.randn(shape, dtype=torch.float64)).requires_grad_() for shape in shapes]
    d = partita.LowRankCFG(scores, [6, 1, 5])
    assert (d._cheapest() is d._problem) == (scale > 1)
    close(*([z, *torch.autograd.grad(z.sum(), scores)] for z in (d.log_partition, d.summed().log_partition)))
