import itertools
import re
from math import inf

import pytest
import torch
from suite.oracle import close

from partita.nn import CRF, Allowed, bio, bioes

MASK = torch.tensor([[1, 1, 1, 1], [1, 0, 1, 0], [0, 1, 1, 1]]).bool()


@pytest.fixture(params=[False, True])
def layer(request):
    layer = CRF(3, batch_first=request.param).double()
    layer.load_state_dict({name: torch.randn_like(value) for name, value in layer.state_dict().items()})
    return layer


def arranged(layer, *tensors):
    return [tensor if layer.batch_first else tensor.transpose(0, 1) for tensor in tensors]


def enumerated(layer, emissions):
    """Each tag sequence's log-probability, by pytorch-crf's definition of the score."""
    sequences = list(itertools.product(range(layer.num_tags), repeat=len(emissions)))
    scores = [
        layer.start_transitions[tags[0]]
        + sum(layer.transitions[previous, this] for previous, this in itertools.pairwise(tags))
        + sum(row[tag] for row, tag in zip(emissions, tags, strict=True))
        + layer.end_transitions[tags[-1]]
        for tags in sequences
    ]
    return dict(zip(sequences, torch.stack(scores).log_softmax(0), strict=True))


def test_the_state_dict_is_pytorch_crfs():
    shapes = {name: tuple(value.shape) for name, value in CRF(3, allowed=bio("BIO")).state_dict().items()}
    assert shapes == {"start_transitions": (3,), "end_transitions": (3,), "transitions": (3, 3)}


def test_forward_decode_and_marginals(layer):
    emissions, tags = torch.randn(3, 4, 3).double(), torch.randint(3, (3, 4)).masked_fill(~MASK, -100)
    tables = [enumerated(layer, row[live]) for row, live in zip(emissions, MASK, strict=True)]
    expected = torch.stack([table[tuple(tags[i, MASK[i]].tolist())] for i, table in enumerate(tables)])
    arguments = arranged(layer, emissions, tags, MASK)
    reductions = {
        "none": expected,
        "sum": expected.sum(),
        "mean": expected.mean(),
        "token_mean": expected.sum() / 9,
    }
    for reduction, value in reductions.items():
        close(layer(*arguments, reduction=reduction), value)
    close(*(torch.autograd.grad(value, layer.parameters()) for value in (layer(*arguments), expected.sum())))
    assert layer.decode(*arranged(layer, emissions, MASK.byte())) == [list(max(t, key=t.get)) for t in tables]
    (marginals,) = arranged(layer, layer.marginals(*arranged(layer, emissions, MASK)))
    close(marginals[1, 2, 1], sum(value.exp() for tags, value in tables[1].items() if tags[1] == 1))
    assert not marginals[~MASK].any()


def test_partly_labelled_sequences(layer):
    emissions, tags = torch.randn(1, 4, 3).double(), torch.tensor([[2, -1, 0, -100]])
    table = enumerated(layer, emissions[0])
    expected = torch.stack(
        [value for tags, value in table.items() if tags[0] == 2 and tags[2] == 0]
    ).logsumexp(0)
    close(layer(*arranged(layer, emissions, layer.candidates(tags))), expected)


@pytest.mark.parametrize(
    ("scheme", "tags", "grammar"),
    [
        (bio, ["O", "B-a", "I-a", "B-b", "I-b"], "(O|B-a(I-a)*|B-b(I-b)*)*"),
        (bioes, ["O", "B-a", "I-a", "E-a", "S-a", "B-b", "E-b"], "(O|S-a|B-a(I-a)*E-a|B-bE-b)*"),
        (bioes, ["o", "b_x-y", "i_x-y", "l_x-y", "u_x-y"], "(o|u_x-y|b_x-y(i_x-y)*l_x-y)*"),
    ],
)
def test_tagging_schemes_allow_exactly_the_well_formed_sequences(scheme, tags, grammar):
    layer = CRF(len(tags), batch_first=True, allowed=scheme(tags))
    sequences = list(itertools.product(range(len(tags)), repeat=4))
    emissions = torch.randn(1, 4, len(tags)).expand(len(sequences), -1, -1)
    log_probs = layer(emissions, torch.tensor(sequences), reduction="none")
    assert (log_probs > -inf).tolist() == [
        bool(re.fullmatch(grammar, "".join(tags[t] for t in s))) for s in sequences
    ]
    assert log_probs.exp().sum().item() == pytest.approx(1, abs=1e-5)
    log_probs[0].backward()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())
    assert not layer.transitions.grad[~scheme(tags).transitions].any()


def test_half_precision_is_close_to_float32():
    layer, emissions, tags = CRF(5).half(), torch.randn(200, 2, 5).half(), torch.randint(5, (200, 2))
    close(layer(emissions, tags), layer.float()(emissions.float(), tags), 0)


def test_inductor_with_changing_lengths():
    layer = CRF(3, batch_first=True, allowed=bio("BIO"))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for size in (5, 8):
        emissions, tags, mask = (
            torch.randn(4, size, 3),
            2 * torch.randint(2, (4, size)),
            torch.rand(4, size) < 0.8,
        )
        losses = [module(emissions, tags, mask) for module in (compiled, layer)]
        close(*([loss, torch.autograd.grad(loss, layer.parameters())] for loss in losses), 1e-5)


def test_an_exported_layer_takes_any_size_and_has_gradients():
    def arguments(*shape):
        return torch.randn(*shape, 3), torch.randint(3, shape), torch.rand(shape) < 0.8

    layer, sizes = CRF(3), {0: torch.export.Dim("tokens"), 1: torch.export.Dim("batch")}
    exported = torch.export.export(layer, arguments(5, 2), dynamic_shapes=[sizes] * 3).module()
    emissions, *rest = arguments(7, 4)
    losses = [module(emissions.requires_grad_(), *rest) for module in (exported, layer)]
    close(*([loss, torch.autograd.grad(loss, emissions)] for loss in losses))


def test_a_layer_made_on_the_meta_device_keeps_its_constraints():
    with torch.device("meta"):
        layer = CRF(3, allowed=bio("BIO"))
    layer.to_empty(device="cpu").load_state_dict(CRF(3).state_dict())
    assert layer.distribution(torch.zeros(2, 1, 3)).count == 5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CRF(0), "num_tags must be an integer of at least 1"),
        (lambda: CRF(2, allowed=bio("BIO")), r"allowed.transitions must be booleans of shape \(2, 2\)"),
        (lambda: CRF(2, allowed=Allowed(torch.ones(2, 2))), "must be booleans"),
        (lambda: bio(["O", "E-PER"]), "got 'E-PER'"),
        (lambda: CRF(3)(torch.zeros(4, 3), torch.zeros(4).long()), "3 dimensions"),
        (lambda: CRF(3)(torch.zeros(4, 2, 5), torch.zeros(4, 2).long()), "emissions must have shape"),
        (lambda: CRF(3)(torch.zeros(4, 2, 3), torch.zeros(2, 4).long()), "tags must be a tensor of shape"),
        (lambda: CRF(3)(torch.zeros(4, 2, 3), torch.zeros(4, 2)), "tags must hold integers"),
        (lambda: CRF(3)(torch.zeros(4, 2, 3), torch.zeros(4, 2).long(), reduction="max"), "reduction"),
        (lambda: CRF(3).decode(torch.zeros(4, 2, 3), torch.ones(2, 4)), "mask must be a tensor of shape"),
        (lambda: CRF(3).candidates(torch.tensor([3])), "tags must lie between"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
