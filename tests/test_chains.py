import itertools
import math
from math import inf

import numpy as np
import pytest
import torch
from suite import Structure, Suite
from suite.oracle import close

import partita
from partita import HMM, FactoredChainCRF, LinearChainCRF

TAGS = 3


def sequences(length):
    for tags in itertools.product(range(TAGS), repeat=length):
        yield tags, [(t, this, previous) for t, (previous, this) in enumerate(itertools.pairwise(tags))]


class TestLinearChain(Suite):
    shortest_visible = 2

    def shapes(self, size):
        return [(size - 1, TAGS, TAGS)]

    def build(self, scores, lengths):
        return LinearChainCRF(*scores, lengths)

    def structures(self, length):
        return [Structure([edges], tags) for tags, edges in sequences(length)]


class TestFactoredChain(Suite):
    def shapes(self, size):
        return [(size, TAGS), (TAGS, TAGS), (TAGS,), (TAGS,)]

    def build(self, scores, lengths):
        return FactoredChainCRF(*scores, lengths)

    def structures(self, length):
        return [
            Structure([list(enumerate(tags)), [edge[1:] for edge in edges], [tags[0]], [tags[-1]]], tags)
            for tags, edges in sequences(length)
        ]


@pytest.mark.few_kernels
class TestHMM(Suite):
    shortest_visible = 2

    def shapes(self, size):
        return [(size, TAGS), (TAGS, TAGS), (TAGS,)]

    def event_shape(self, size):
        return (size - 1, TAGS, TAGS)

    def build(self, scores, lengths):
        """Every position of every item emits a symbol of its own."""
        emitted, transition, init = scores
        observations = torch.arange(emitted.numel() // TAGS, device=emitted.device).view(emitted.shape[:-1])
        return HMM(transition, emitted.reshape(-1, TAGS), init, observations, lengths)

    def structures(self, length):
        return [
            Structure([list(enumerate(tags)), [edge[1:] for edge in edges], [tags[0]]], tags, edges)
            for tags, edges in sequences(length)
        ]


def forward_backward(emissions, transitions):
    """Marginals, transition counts and log Z by the textbook's normalized recursion, in float64."""
    emissions, transitions = emissions.double().numpy(force=True), transitions.double().numpy(force=True)
    alpha, beta, log_z = emissions.copy(), np.zeros_like(emissions), []
    for t in range(len(emissions)):
        if t:
            alpha[t] += np.logaddexp.reduce(transitions + alpha[t - 1], 1)
        log_z.append(np.logaddexp.reduce(alpha[t]))
        alpha[t] -= log_z[-1]
    for t in reversed(range(len(emissions) - 1)):
        beta[t] = np.logaddexp.reduce(transitions.T + emissions[t + 1] + beta[t + 1], 1) - log_z[t + 1]
    pairs = torch.tensor(alpha[:-1, None, :] + transitions + (emissions + beta)[1:, :, None])
    return (
        torch.tensor(alpha + beta).softmax(1),
        pairs.flatten(1).softmax(1).view_as(pairs),
        math.fsum(log_z),
    )


@pytest.mark.parametrize("scale", [1, 100])
def test_a_chain_of_100000_steps(scale):
    emissions, transitions = scale * torch.randn(100_000, 3), scale * torch.randn(3, 3)
    marginals, pairs, log_z = forward_backward(emissions, transitions)
    d = FactoredChainCRF(emissions, transitions.requires_grad_())
    assert (d.marginals - marginals).abs().max() < 1e-6
    assert d.log_partition.item() == pytest.approx(log_z, rel=1e-7)
    close(torch.autograd.grad(d.log_partition, transitions)[0].double(), pairs.sum(0), 1e-6)
    entropy = torch.special.entr(pairs).sum() - torch.special.entr(marginals[1:-1]).sum()
    assert d.entropy.item() == pytest.approx(entropy.item(), rel=1e-6)
    tags = d.decode()
    chosen = pairs[torch.arange(len(pairs)), tags[1:], tags[:-1]].log().sum()
    chosen -= marginals[1:-1].gather(1, tags[1:-1, None]).log().sum()
    assert d.log_prob(tags).item() == pytest.approx(chosen.item(), rel=1e-6)
    edges = emissions[1:, :, None].double() + transitions.detach()
    edges[0] += emissions[0]
    assert (LinearChainCRF(edges).marginals - pairs).abs().max() < 1e-6


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("tags", [1, 7, 16, 17, 33, 90])
@pytest.mark.parametrize("scale", [1, 40])
def test_tag_sets_around_the_vector_width(tags, scale):
    emissions, transitions = scale * torch.randn(3, 70, tags), scale * torch.randn(tags, tags)
    transitions[(torch.rand(tags, tags) < 0.3) & ~torch.eye(tags, dtype=torch.bool)] = -inf
    lengths = [70, 33, 2]
    expected = [forward_backward(e[:n], transitions) for e, n in zip(emissions, lengths, strict=True)]
    d = FactoredChainCRF(emissions, transitions.requires_grad_(), lengths=lengths)
    for i, (marginals, pairs, log_z) in enumerate(expected):
        close(d.marginals[i, : lengths[i]].double(), marginals, 1e-5)
        assert d.log_partition[i].item() == pytest.approx(log_z, rel=1e-6, abs=1e-5)
        entropy = torch.special.entr(pairs).sum() - torch.special.entr(marginals[1:-1]).sum()
        close(d.entropy[i].double(), entropy, 1e-5)
    close(
        torch.autograd.grad(d.log_partition.sum(), transitions)[0].double(),
        sum(e[1].sum(0) for e in expected),
        1e-5,
    )
    close(d.log_prob(d.decode()) + d.log_partition, d.max, 1e-4)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("tags", [2, 20])
@pytest.mark.parametrize(
    ("dtype", "steps", "gap"), [(torch.float32, 60, 2), (torch.float32, 120, 1), (torch.float64, 120, 10)]
)
def test_a_state_that_falls_far_behind_is_not_dropped(tags, dtype, steps, gap):
    emissions = torch.full((2 * steps, tags), -1e3, dtype=dtype)
    emissions[:steps, :2], emissions[steps:, :2] = torch.tensor([0, -gap]), torch.tensor([-2 * gap, 0])
    stay = torch.eye(tags, dtype=dtype).log().requires_grad_()
    d = FactoredChainCRF(emissions, stay)
    assert d.log_partition.item() == pytest.approx(-steps * gap)
    close(d.marginals[:, 1], torch.ones(2 * steps, dtype=dtype), 1e-6)
    assert torch.autograd.grad(d.log_partition, stay)[0][1, 1].item() == pytest.approx(2 * steps - 1)


def test_float32_rounding_does_not_pile_up_between_two_equal_paths():
    """The worst case for float32 lanes: the same two roundings at every step."""
    own, stay = torch.randn(2, 2000, 2).unbind()
    stay[:, 1] = own[:, 0] + stay[:, 0] - own[:, 1]
    transitions = torch.diag_embed(stay).masked_fill(~torch.eye(2, dtype=torch.bool), -inf)
    for steps in (60, 127, 128):
        scores = own[:, None].expand(-1, steps, -1), transitions, stay
        exact = FactoredChainCRF(*(score.double() for score in scores)).marginals
        assert (FactoredChainCRF(*scores).marginals - exact).abs().max() < 1e-5


@pytest.mark.usefixtures("backend")
class TestMasks:
    @pytest.mark.parametrize("mask", [[1, 0, 1, 1], [0, 1, 1, 0], [0, 0, 0, 1], [1, 1, 1, 1]])
    def test_a_masked_token_is_skipped(self, mask):
        mask = torch.tensor(mask).bool()
        emissions, *rest = (torch.randn(shape, dtype=torch.float64) for shape in ((4, 3), (3, 3), (3,), (3,)))
        emissions[~mask] = torch.nan
        d, short = FactoredChainCRF(emissions, *rest, mask=mask), FactoredChainCRF(emissions[mask], *rest)
        close(
            (d.log_partition, d.entropy, d.marginals[mask]),
            (short.log_partition, short.entropy, short.marginals),
        )
        assert not d.marginals[~mask].any()
        assert d.decode()[mask].tolist() == short.decode().tolist()
        assert (d.decode()[~mask] == -1).all()
        tags = torch.full((3 ** int(mask.sum()), 4), -100)
        tags[:, mask] = torch.tensor([tags for tags, _ in sequences(int(mask.sum()))])
        close(d.log_prob(tags), short.log_prob(short.to_event(tags[:, mask])))
        close(d.log_prob(tags[1]), d.log_prob(tags)[1])
        assert d.log_prob(tags).exp().sum().item() == pytest.approx(1)

    def test_an_item_with_no_token_has_the_empty_structure(self):
        emissions = torch.randn(2, 3, 4, requires_grad=True)
        for d in (
            FactoredChainCRF(emissions, torch.randn(4, 4), lengths=[0, 3]),
            FactoredChainCRF(emissions, torch.randn(4, 4), lengths=[1, 3], mask=torch.tensor([0, 1, 1])),
            FactoredChainCRF(emissions[:, :0], torch.randn(4, 4)),
        ):
            assert (d.log_partition[0], d.entropy[0], d.count[0], d.log_prob(d.decode())[0]) == (0, 0, 1, 0)
            assert not d.sample()[0].any()
            assert not torch.autograd.grad(d.log_partition.sum(), emissions)[0][0].any()

    def test_integer_tags_have_the_right_derivatives(self):
        scores = [
            torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ((2, 4, 3), (3, 3), (3,), (3,))
        ]
        mask = torch.tensor([[1, 0, 1, 1], [0, 1, 0, 0]])
        for tags in (torch.randint(3, (2, 4)), torch.randint(3, (2, 2, 4))):
            for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
                assert check(
                    lambda *s, tags=tags: FactoredChainCRF(*s, mask=mask).log_prob(tags),
                    scores,
                    fast_mode=True,
                )

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
    @pytest.mark.parametrize("shift", [0, -1e4, -1e9, 1e6, -3e38])
    def test_integer_tags_at_any_scale(self, dtype, shift):
        emissions, transitions, tags = (
            torch.randn(4, 6, 3).double(),
            torch.randn(3, 3),
            torch.randint(3, (4, 6)),
        )
        emissions[:, 2] = (emissions[:, 2] + shift).to(dtype)
        shifted = FactoredChainCRF(emissions.to(dtype, copy=True), transitions.to(dtype))
        emissions[:, 2] -= emissions[:, 2, :1].clone()
        for value in (tags, tags[None]):
            close(
                shifted.log_prob(value).double(),
                FactoredChainCRF(emissions, transitions).log_prob(value),
                1e-5,
            )

    def test_forbidden_tags_and_impossible_items(self):
        emissions = torch.randn(3, 4, 3)
        emissions[0, 1, 0] = emissions[1, 2] = -inf
        log_probs = FactoredChainCRF(emissions.requires_grad_(), torch.randn(3, 3)).log_prob(
            torch.zeros(3, 4, dtype=torch.long)
        )
        assert log_probs.isneginf().tolist() == [True, True, False]
        (gradient,) = torch.autograd.grad(log_probs.sum(), emissions)
        assert not gradient[:2].any()
        assert gradient.isfinite().all()

    def test_an_undefined_item_left_out_of_the_loss_spares_shared_parameters(self):
        emissions, transitions = torch.randn(2, 4, 9), torch.randn(9, 9, requires_grad=True)
        emissions[0, 1, 1] = torch.nan
        for query in (
            lambda d: d.log_partition[-1],
            lambda d: d.marginals[-1, 0, 0],
            lambda d: d.entropy[-1],
        ):
            close(
                *(
                    torch.autograd.grad(query(FactoredChainCRF(e, transitions)), transitions)
                    for e in (emissions, emissions[1:])
                ),
                1e-6,
            )

    def test_nan_in_shared_transitions_spoils_the_items_that_use_them(self):
        transitions = torch.randn(9, 9)
        transitions[3, 4] = torch.nan
        d = FactoredChainCRF(torch.randn(4, 3, 9), transitions, lengths=[1, 3, 2, 1])
        assert d.log_partition.isnan().tolist() == d.entropy.isnan().tolist() == [False, True, True, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"transitions": torch.zeros(3, 4)}, r"transitions must have shape \(..., 3, 3\), got \(3, 4\)"),
        ({"transitions": torch.zeros(5, 3, 3)}, "transitions has the batch shape"),
        ({"start": torch.zeros(2)}, "start must have shape"),
        ({"end": torch.zeros(3, device="meta")}, "end must be on c"),
        ({"emissions": torch.zeros(3)}, "emissions must have shape"),
        ({"mask": torch.ones(2, 3)}, "mask must have shape"),
        ({"mask": torch.full((2, 4), -1e9)}, "mask must hold only"),
    ],
)
def test_bad_factored_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        FactoredChainCRF(**{"emissions": torch.zeros(2, 4, 3), "transitions": torch.zeros(3, 3)} | arguments)


@pytest.mark.parametrize("tag", [-1, 3, 2**62])
def test_tags_out_of_range(tag):
    with pytest.raises(ValueError, match=f"tags must lie between 0 and 2, got {tag}"):
        FactoredChainCRF(torch.zeros(2, 3), torch.zeros(3, 3)).log_prob([0, tag])


@pytest.mark.usefixtures("backend")
class TestKnownAnswers:
    def test_scores_far_below_zero(self):
        edges = torch.full((1, 4, 3, 3), -2e5, dtype=torch.float64)
        assert LinearChainCRF(edges).partition.item() == pytest.approx(-8e5 + 5 * math.log(3), abs=1e-8)

    def test_one_position(self):
        d = LinearChainCRF(torch.randn(2, 3, 5, 5), [1, 4])
        assert (d.partition[0].item(), -d.log_prob(d.sample())[0].item()) == pytest.approx([math.log(5)] * 2)

    def test_counts_past_float32(self):
        d = LinearChainCRF(torch.zeros(100, 5, 5))
        assert d.exact_count() == 5**101
        assert d.count.item() == pytest.approx(5.0**101, rel=1e-13)

    def test_bfloat16_on_300_edges(self):
        d = LinearChainCRF(torch.randn(300, 4, 4).bfloat16())
        close(d.marginals.sum((1, 2)), torch.ones(300), 1e-5)

    @pytest.mark.parametrize("length", [1, 3])
    def test_hmm_likelihoods_sum_to_one(self, length):
        tables = [torch.randn(shape).double().log_softmax(0) for shape in ((2, 2), (TAGS, 2), (2,))]
        observations = torch.tensor([[*symbols, -100] for symbols, _ in sequences(length)])
        assert HMM(*tables, observations, length).partition.exp().sum().item() == pytest.approx(1)


def test_one_hot_integers_are_not_taken_for_tags():
    d = FactoredChainCRF(torch.randn(3, 3), torch.randn(3, 3))
    with pytest.raises(ValueError, match="could be tags or one-hot"):
        d.log_prob(d.argmax.long())


def test_hmm_states_give_the_log_prob_of_one_position():
    d = HMM(torch.randn(2, 2), torch.randn(4, 2), torch.randn(2), [[0, 3], [1, 2]], [1, 2])
    close(d.log_prob(d.decode()), d.max - d.log_partition, 1e-5)


def test_hmm_draws_of_states_are_not_taken_for_edges():
    d = HMM(torch.randn(3, 3), torch.randn(4, 3), torch.randn(3), torch.randint(4, (3, 3)))
    states = torch.randint(2, d.event_shape)
    close(d.log_prob(states), d.log_prob(d.to_event(states)), 1e-5)


def test_compiled_code_checks_values_too():
    def likelihood(symbols):
        return HMM(torch.zeros(2, 2), torch.zeros(4, 2), torch.zeros(2), symbols).log_partition

    with pytest.raises(ValueError, match="observations must lie"):
        torch.compile(likelihood, fullgraph=True, backend="aot_eager")(torch.tensor([0, 4]))


def test_hmm_refuses_unknown_symbols():
    with pytest.raises(ValueError, match="observations must lie between 0 and 3, got 4"):
        HMM(torch.zeros(2, 2), torch.zeros(4, 2), torch.zeros(2), [0, 4])


@pytest.mark.host
def test_the_factored_chain_never_builds_its_edges():
    """They would take 4 GB."""
    emissions, transitions = (
        torch.randn(4000, 512, requires_grad=True),
        torch.randn(512, 512, requires_grad=True),
    )
    with partita.use_backend("cpu"), torch.profiler.profile(profile_memory=True) as profile:
        FactoredChainCRF(emissions, transitions).log_prob(torch.randint(512, (4000,))).backward()
    assert max(event.cpu_memory_usage for event in profile.events()) < 16 * emissions.nbytes
