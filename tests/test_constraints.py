import itertools
import re
from math import inf

import pytest
import test_chains
import test_semi_markov
import torch
from suite.citizenship import Citizenship
from suite.numerics import Numerics
from suite.oracle import Model, close
from suite.queries import Queries
from suite.shapes import Shapes

import partita
from partita import Automaton, FactoredChainCRF, LinearChainCRF, TooLargeError
from partita.engine import verify

NAMES = ["A", "B", "C"]


def under(free, pattern, names, skipped=0):
    """The model of a test class, with only the structures whose labels Python's own `re` matches."""

    class Constrained(Model):
        automaton, shortest_visible = Automaton.from_regex(pattern, names), free.shortest_visible
        shapes, event_shape = free().shapes, free().event_shape

        def build(self, scores, lengths):
            return free().build(scores, lengths).constrain(self.automaton)

        def structures(self, length):
            every = free().structures(length)
            return [s for s in every if matches(pattern, [n for n in s.compact[skipped:] if n >= 0])]

        def oracles(self, scores, lengths=None):
            """It reads every score that the unconstrained model reads."""
            oracles = super().oracles(scores, lengths)
            for oracle, whole in zip(oracles, free().oracles(scores, lengths or self.lengths), strict=True):
                oracle.live = whole.live
            return oracles

    return Constrained


def matches(pattern, labels):
    return bool(re.fullmatch(pattern.replace(" ", ""), "".join(NAMES[label] for label in labels)))


AMBIGUOUS = "[B C]* A? [B C]* | C .* A | B A A"


class TestFactoredChain(
    under(test_chains.TestFactoredChain, AMBIGUOUS, NAMES), Queries, Numerics, Shapes, Citizenship
):
    """On the default back end. The other models test the product on the portable one."""

    @pytest.mark.interpreted
    @pytest.mark.usefixtures("backend")
    def test_each_operation_on_one_short_item(self):
        super().test_each_operation_on_one_short_item()

    @pytest.mark.skipif(torch.__version__ < "2.13", reason="an older Dynamo cannot trace `copy.copy`")
    def test_compile(self):
        super().test_compile()


class OtherModels(Model):
    """Their products come from the same rewrite, so they are spared most of the kernels."""

    visible = Queries.visible

    @pytest.fixture(autouse=True)
    def _portable(self):
        with partita.use_backend("portable"):
            yield

    test_argmax = Queries.test_argmax_and_decode
    test_log_prob = Queries.test_log_prob
    test_samples = Queries.test_samples_follow_the_distribution
    test_kl = Queries.test_kl_and_cross_entropy
    test_semirings = Queries.test_semirings

    def test_queries(self):
        self.check(self.scores())


class WithAKernel(OtherModels):
    def test_marginals_on_the_default_back_end(self):
        with partita.use_backend("auto"):
            self.check(self.scores(), queries=["marginals"])


class TestLinearChain(under(test_chains.TestLinearChain, AMBIGUOUS, NAMES), OtherModels):
    pass


class TestHMM(under(test_chains.TestHMM, AMBIGUOUS, NAMES), OtherModels):
    pass


class TestSemiMarkov(under(test_semi_markov.TestSemiMarkov, "B* (A B*)? | A A A", NAMES[:2], 1), WithAKernel):
    pass


class TestTokenScores(under(test_semi_markov.TestTokenScores, "B* A B* | B B .*", NAMES[:2]), WithAKernel):
    pass


class TestSegmentScores(under(test_semi_markov.TestSegmentScores, "(A B?)+", NAMES[:2]), OtherModels):
    pass


def sequences(longest):
    return [s for length in range(longest + 1) for s in itertools.product(range(3), repeat=length)]


@pytest.mark.host
def test_counts():
    for limits, fewest, most in (
        ({"exactly": 0}, 0, 0),
        ({"exactly": 2}, 2, 2),
        ({"at_least": 2}, 2, inf),
        ({"at_most": 1}, 0, 1),
        ({"at_least": 1, "at_most": 2}, 1, 2),
    ):
        automaton = Automaton.counting(["A", 2], NAMES, **limits)
        assert all(automaton.accepts(s) == (fewest <= len(s) - s.count(1) <= most) for s in sequences(4))
    once = Automaton.counting("B", {"C": 2, "A": 0, "B": 1}, exactly=1)
    assert once == Automaton.from_regex("[^B]* B [^B]*", NAMES)
    assert once == Automaton.counting(torch.tensor(1), NAMES, exactly=1)
    assert (once.num_states, once.num_transitions) == (2, 5)


@pytest.mark.host
def test_names_of_real_tag_sets():
    tags = ["B-PER", "PRP$", ".", ",", "''", "("]
    automaton = Automaton.from_regex("""B-PER+PRP$ , "''"\n['.' '(']""", tags)
    assert automaton.accepts(["B-PER", "PRP$", ",", "''", "."])
    assert automaton.accepts(torch.tensor([0, 0, -1, 1, 3, 4, 5, -1]))
    assert not automaton.accepts(["B-PER", "PRP$", ",", "''", ","])


@pytest.mark.host
@pytest.mark.parametrize(
    ("pattern", "column", "message"),
    [
        ("DET NUON", 5, "no label 'NUON': the nearest are 'NOUN'"),
        ("DET (NOUN | VERB", 5, "never closed"),
        ("DET NOUN)", 9, "closes nothing"),
        ("* DET", 1, "a repeat must follow"),
        ("DET*+", 5, "a repeat must follow"),
        ("DET{3,1}", 4, "must not exceed"),
        ("DET{x}", 4, "expected {n}"),
        pytest.param("DET{" + " " * 5000 + "x}", 4, "expected {n}", id="a long blank"),
        ("DET{2", 4, "expected {n}"),
        ("[DET NOUN", 1, "must list some labels"),
        ("DET []", 5, "must list some labels"),
        ("[DET|NOUN]", 5, "expected a label"),
        ("DET 'NOUN", 5, "quote is never closed"),
        ("^DET", 1, "is needed"),
        ("(" * 200, 101, "nest 100 deep"),
    ],
)
def test_an_error_points_at_its_place(pattern, column, message):
    with pytest.raises(ValueError, match=f"at character {column} .*{re.escape(message)}") as error:
        Automaton.from_regex(pattern, ["DET", "NOUN", "VERB", *"abcdefgh"])
    assert str(error.value).splitlines()[-1].index("^") == 2 + min(column - 1, 40)


@pytest.mark.host
@pytest.mark.parametrize(
    "make",
    [
        lambda: Automaton.from_regex(".* A .{40}", NAMES),
        lambda: Automaton.from_regex("(A{999}){999}", NAMES),
        lambda: Automaton.from_regex("(A?){9000}", NAMES),
        lambda: Automaton.from_regex("(" + "|" * 9000 + "){9000}", NAMES),
        lambda: Automaton.counting("A", NAMES, exactly=10**9),
        lambda: Automaton.counting(0, 100_000, exactly=9000),
        lambda: Automaton.counting("A", NAMES, exactly=200) & Automaton.counting("B", NAMES, exactly=200),
    ],
)
def test_too_many_states(make):
    with pytest.raises(TooLargeError):
        make()


@pytest.mark.host
def test_bad_arguments():
    chain, anything = LinearChainCRF(torch.zeros(2, 3, 3)), Automaton.from_regex(".*", NAMES)
    for make, message in (
        (lambda: chain.constrain("A*"), "must be a partita.Automaton"),
        (lambda: chain.constrain(Automaton.from_regex("0", 2)), "must have 3 labels, got 2"),
        (lambda: anything & Automaton.from_regex("0", 3), "must be an Automaton over"),
        (lambda: Automaton.from_regex("A", {"A", "B"}), "in the model's order"),
        (lambda: Automaton.from_regex("0", 10**10), "from 1 to 1,000,000"),
        (lambda: Automaton.from_regex("A", ["A", "A"]), "must differ"),
        (lambda: Automaton.counting("A", NAMES), "give either"),
        (lambda: Automaton.counting("A", NAMES, at_least=2, at_most=1), "at_most must be"),
        (lambda: Automaton.counting("D", NAMES, exactly=1), "no label 'D'"),
        (lambda: Automaton([[0, 1, 0]], [0], NAMES), "transitions must lie between -1 and 0"),
        (lambda: Automaton([[0, 0, 0]], [1], NAMES), "accepting must lie"),
        (lambda: anything.accepts("AB"), "list of labels"),
    ):
        with pytest.raises(ValueError, match=message):
            make()


@pytest.mark.usefixtures("backend")
class TestAgainstTheFreeChain:
    def chain(self, **options):
        return FactoredChainCRF(torch.randn(4, 3).double(), torch.randn(3, 3).double(), **options)

    def log_probs(self, d):
        return d.log_prob(torch.cartesian_prod(*[torch.arange(3)] * 4))

    def accepted(self, automaton):
        return torch.tensor([automaton.accepts(s) for s in itertools.product(range(3), repeat=4)])

    def test_the_constraint_has_its_probability_and_tags_have_theirs(self):
        one, late = Automaton.counting("A", NAMES, exactly=1), Automaton.from_regex(". [^C]+", NAMES)
        d = self.chain()
        both = d.constrain(one).constrain(late)
        logs = self.log_probs(d).masked_fill(~self.accepted(one & late), -inf)
        close(both.log_partition - d.log_partition, logs.logsumexp(0))
        close(self.log_probs(both), logs.log_softmax(0))

    def test_kl_between_different_constraints(self):
        p, q = self.chain(), self.chain()
        one, some = (Automaton.counting("A", NAMES, at_least=1, at_most=most) for most in (1, 3))
        for other in (q, q.constrain(some)):
            mine, theirs = (self.log_probs(d)[self.accepted(one)] for d in (p.constrain(one), other))
            close(p.constrain(one).kl(other), mine.exp() @ (mine - theirs))
        assert p.kl(q.constrain(one)) == p.constrain(some).kl(q.constrain(one)) == inf

    def test_kl_to_a_constraint_that_only_the_scores_obey(self):
        free, no_a = self.chain(), Automaton.counting("A", NAMES, exactly=0)
        p = FactoredChainCRF(free.emissions.index_fill(1, torch.tensor(0), -inf), free.transitions)
        q = self.chain().constrain(no_a)
        close(p.kl(q), free.constrain(no_a).kl(q))

    def test_kl_to_a_free_model_with_a_huge_mask_that_cannot_be_avoided(self):
        p, q = self.chain().constrain(Automaton.counting("A", NAMES, exactly=1)), self.chain()
        level, masked = (
            FactoredChainCRF(q.emissions.index_fill(0, torch.tensor(2), fill), q.transitions)
            for fill in (0, -1e30)
        )
        close(p.kl(masked), p.kl(level))

    def test_no_sequence_and_the_empty_one(self):
        d = self.chain(mask=torch.tensor([0, 0, 0, 0]))
        nothing = ~Automaton.from_regex(".*", NAMES)
        assert [d.constrain(Automaton.from_regex(p, NAMES)).log_partition for p in ("A*", "A+")] == [0, -inf]
        assert self.chain().constrain(nothing).log_partition == -inf
        with pytest.raises(partita.ImpossibleError):
            self.chain().constrain(nothing).decode()

    def test_masked_tokens_are_not_read(self):
        d = self.chain(mask=torch.tensor([1, 0, 1, 0])).constrain(Automaton.from_regex("C A", NAMES))
        assert d.decode().tolist() == [2, -1, 0, -1]


def test_a_lone_position_of_a_chain_of_edges():
    d = LinearChainCRF(torch.zeros(2, 3, 3), lengths=1).constrain(Automaton.from_regex("[B C]", NAMES))
    with partita.use_backend("portable"):
        assert d.decode().tolist() == [1, -1, -1]
        close(d.log_prob(d.argmax).exp(), torch.tensor(0.5), 1e-6)


@pytest.mark.host
def test_each_form_of_product_passes_a_dry_run():
    for model in (TestFactoredChain, TestSemiMarkov, TestTokenScores):
        problem = model().build(model().scores(), model.lengths)._problem
        request = problem._request()
        measured = verify.degrees(problem.program, request.host.values, request.items)
        assert (measured <= problem.program.degree.evaluate(request.host)).all()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older Dynamo cannot trace `copy.copy`")
def test_a_free_and_a_constrained_model_compile_together():
    automaton, emissions, transitions = (
        Automaton.from_regex("A .*", NAMES),
        torch.randn(4, 3),
        torch.randn(3, 3),
    )

    def losses(emissions):
        free = FactoredChainCRF(emissions, transitions)
        constrained = free.constrain(automaton)
        return free.log_partition - constrained.log_partition, constrained.kl(free)

    loss, divergence = torch.compile(losses, fullgraph=True, backend="aot_eager")(emissions)
    close((loss, divergence), losses(emissions), 1e-5)
    close(loss, divergence, 1e-5)


def test_one_program_serves_every_automaton():
    d = LinearChainCRF(torch.zeros(2, 3, 3))
    first, second = (d.constrain(Automaton.from_regex(p, NAMES))._problem.program for p in ("A*", "B C+"))
    assert first is second
