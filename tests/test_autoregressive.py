import itertools
from math import inf

import pytest
import torch
from suite.oracle import close
from torch.nn.functional import one_hot

import partita
from partita import Autoregressive

CLASSES, LENGTH, ITEMS = 3, 3, 2


class Recurrent(partita.AutoregressiveModel):
    def __init__(self):
        super().__init__()
        self.embed, self.out = torch.nn.Parameter(torch.randn(CLASSES, 4)), torch.nn.Linear(4, CLASSES)

    def forward(self, inputs, state):
        (hidden,), logits = state, []
        for vector in (inputs @ self.embed if inputs.is_floating_point() else self.embed[inputs]).unbind(1):
            hidden = (hidden.roll(1, -1) + vector).tanh()
            logits.append(2 * self.out(hidden))
        return torch.stack(logits, 1), (hidden,)


def make(**options):
    return Autoregressive(Recurrent(), (torch.randn(ITEMS, 4),), CLASSES, LENGTH, start_class=1, **options)


def enumerated(d):
    """Every sequence, and its score for each item, by calling the model on one token at a time."""
    sequences, scores = [], []
    for sequence in itertools.product(range(CLASSES), repeat=LENGTH):
        live = sequence.index(d.end_class) + 1 if d.end_class in sequence else LENGTH
        if set(sequence[live:]) <= {d.end_class}:
            state, total = d.init, 0
            for last, token in zip((d.start_class, *sequence), sequence[:live], strict=False):
                logits, state = d.model(torch.full((ITEMS, 1), last), state)
                total = total + (logits.log_softmax(-1) if d.normalize else logits)[:, 0, token]
            sequences.append(sequence)
            scores.append(total)
    return torch.tensor(sequences), torch.stack(scores).detach()


def frequencies(draws, sequences):
    return (draws.argmax(-1) == sequences[:, None, None]).all(-1).float().mean(1)


@pytest.mark.parametrize("end", [None, 0, 1])
class TestAgainstEnumeration:
    @pytest.mark.parametrize("normalize", [True, False])
    def test_log_prob_and_a_beam_that_holds_everything(self, end, normalize):
        d = make(end_class=end, normalize=normalize)
        sequences, scores = enumerated(d)
        close(d.log_prob(sequences[:, None], sparse=True), scores, 1e-5)
        close(d.log_prob(one_hot(sequences[:, None], CLASSES)), scores, 1e-5)
        beam = d.beam_topk(30)
        close(beam[: len(sequences)].argmax(-1), sequences[scores.argsort(0, descending=True)])
        assert not beam[len(sequences) :].any()

    def test_greedy(self, end):
        d = make(end_class=end)
        path, score, steps = d.greedy_max()
        close(path, d.beam_topk(1)[0])
        close(path.argmax(-1), steps.argmax(-1))
        close(score, d.log_prob(path), 1e-5)
        close(*(torch.autograd.grad(s.sum(), d.model.embed) for s in (score, d.log_prob(path))), 1e-5)
        close(d.greedy_tempmax(1e6), (path, score, steps), 1e-5)

    def test_sample(self, end):
        d = make(end_class=end)
        sequences, scores = enumerated(d)
        close(frequencies(d.sample((20_000,)), sequences), scores.exp(), 0.012)

    def test_sample_without_replacement(self, end):
        d, copies = make(end_class=end), 10_000
        sequences, scores = enumerated(d)
        many = Autoregressive(d.model, (d.init[0].repeat(copies, 1),), CLASSES, LENGTH, True, 1, end)
        first, second = many.sample_without_replacement((2,)).unflatten(1, (copies, ITEMS))
        chances = scores.exp()
        odds = chances / (1 - chances)
        close(frequencies(first, sequences), chances, 0.015)
        close(frequencies(second, sequences), chances * (odds.sum(0) - odds), 0.015)
        assert (first != second).flatten(2).any(-1).all()
        close(frequencies(d.sample_without_replacement(len(sequences)), sequences).unique().numel(), 1)


def test_a_large_vocabulary_is_searched_block_by_block():
    live, copies = torch.tensor([0, 1, 299]), 4000
    follows = torch.full((300, 300), -inf)
    follows[live[:, None], live] = torch.randn(3, 3)
    sequences = torch.cartesian_prod(live, live)

    def model(items):
        return Autoregressive(lambda tokens, state: (follows[tokens], state), (torch.zeros(items),), 300, 2)

    scores = model(1).log_prob(sequences[:, None], sparse=True)
    beam = model(1).beam_topk(12)
    close(beam[:9].argmax(-1), sequences[scores.argsort(0, descending=True)])
    assert not beam[9:].any()
    first, second = model(copies).sample_without_replacement(2).unsqueeze(2)
    chances, odds = scores.exp(), scores.exp() / -scores.expm1()
    close(frequencies(first, sequences), chances, 0.025)
    close(frequencies(second, sequences), chances * (odds.sum(0) - odds), 0.025)


def test_a_model_may_work_in_place():
    logits = torch.zeros(1, 1, 3)

    def counter(tokens, state):
        logits.zero_()[0, 0, state[0].add_(1) % 3] = 9.0
        return logits, state

    d = Autoregressive(counter, (torch.zeros(1, dtype=torch.int64),), 3, 2)
    for _ in range(2):
        path, _, steps = d.greedy_max()
        assert path.argmax(-1).tolist() == steps.argmax(-1).tolist() == [[1, 2]]


def test_nothing_after_the_end_is_read():
    d = make(end_class=2)
    expected = d.log_prob([0, 2, 2], sparse=True)
    close(d.log_prob([0, 2, -100], sparse=True), expected)
    close(d.log_prob(torch.tensor([[1, 0, 0], [0, 0, 1], [0, 0, 0]])), expected)


def test_shapes_and_generators(device):
    d = make(end_class=2)
    for sample in (d.sample, d.sample_without_replacement):
        for shape in ((), (0,), (2, 2)):
            assert d.log_prob(sample(shape)).shape == (*shape, ITEMS)
        close(*(sample(4, torch.Generator(device).manual_seed(1)) for _ in range(2)))
    empty = Autoregressive(d.model, (torch.zeros(0, 4),), CLASSES, LENGTH)
    assert empty.beam_topk(2).shape == empty.sample(2).shape == (2, 0, LENGTH, CLASSES)


def test_no_tensor_is_made_on_the_default_device(device):
    d = make(end_class=2)
    with torch.device("meta"):
        draws = d.sample(2)
        results = [
            draws,
            d.log_prob(draws),
            d.beam_topk(2),
            d.sample_without_replacement(2),
            *d.greedy_tempmax(2),
        ]
    assert {result.device for result in results} == {device}


def bigrams(follows):
    return Autoregressive(lambda tokens, state: (follows[tokens], state), (torch.zeros(1),), 2, 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rounding_error_beside_a_one_is_not_the_token(dtype):
    d, rows = bigrams(torch.tensor([[0.0, -5.0]] * 2)), torch.tensor([[1, 1e-12]] * 3, dtype=dtype)
    assert d.log_prob(rows) == d.log_prob([0, 0, 0], sparse=True)


def test_forbidden_tokens_and_dead_ends():
    d = bigrams(torch.tensor([[0.0, 0.0], [-inf, -inf]]))
    for found in (d.beam_topk(4), d.sample_without_replacement(4)):
        assert sorted(found[:2, 0].argmax(-1).tolist()) == [[0, 0, 0], [0, 0, 1]]
        assert not found[2:].any()
        assert (d.log_prob(found)[2:] == -inf).all()
    assert d.log_prob([1, 0, 0], sparse=True) == -inf
    with pytest.raises(partita.ImpossibleError, match="no next token"):
        d.sample(50)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda: make().entropy, "would visit every sequence"),
        (lambda: make().topk(2), "would visit every sequence"),
        (lambda: make(end_class=3), "end_class must be"),
        (lambda: make().beam_topk(0), "K must be"),
        (lambda: make().sample(10**12), "needs about"),
        (lambda: make().log_prob(torch.ones(3, 3)), "one 1 in each row"),
        (lambda: make().log_prob(torch.tensor([[1, 1, -1]] * 3)), "one 1 in each row"),
        (lambda: make().log_prob(torch.tensor([[0.5, 0.5, 0]] * 3)), "one 1 in each row"),
        (lambda: make().log_prob([0, 1, 3], sparse=True), "between 0 and 2"),
        (lambda: Autoregressive(Recurrent(), torch.zeros(2, 4), 3, 3), "initial_state must be a tuple"),
        (lambda: bigrams(torch.zeros(2, 5)).sample(), r"logits of shape \(1, 1, 2\)"),
        (lambda: bigrams(torch.full((2, 2), torch.nan)).sample(), "NaN"),
        (lambda: bigrams(torch.full((2, 2), torch.nan)).beam_topk(2), "NaN"),
    ],
)
def test_bad_arguments(query, message):
    with pytest.raises(ValueError, match=message):
        query()
