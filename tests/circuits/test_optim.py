import copy
import io
import itertools

import pytest
import torch

from partita.optim import POGO, Adam, pogo

TYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]


def orthonormal(*shape, dtype=torch.complex128):
    return torch.linalg.qr(torch.randn(shape, dtype=dtype).mT)[0].mT.contiguous().requires_grad_()


def drift(x):
    x = x.detach().to(torch.complex128)
    return torch.linalg.matrix_norm(x @ x.mH - torch.eye(x.shape[-2]), 2).max().item()


def walk(optimizer, gradients):
    (x,) = optimizer.param_groups[0]["params"]
    for gradient in gradients:
        x.grad = gradient
        optimizer.step()
    return x.detach()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("shape", [(3, 5), (7, 1, 4), (2, 3, 4, 4), (0, 2, 3)])
@pytest.mark.parametrize("per_row", [False, True])
def test_pogo_follows_its_formulas_in_chunks(shape, dtype, per_row, monkeypatch):
    monkeypatch.setattr(pogo, "_CPU_CHUNK_BYTES", 200)
    monkeypatch.setattr(pogo, "_DEVICE_CHUNK_BYTES", 200)
    x, gradients = orthonormal(*shape, dtype=dtype), torch.randn(4, *shape, dtype=dtype)
    expected, average, square = x.detach().clone(), 0, 0
    for step, gradient in enumerate(gradients, 1):
        squares = gradient.abs().square().sum((-2, -1), keepdim=True)
        if per_row:
            gradient = gradient - (gradient @ expected.mH + expected @ gradient.mH) @ expected / 2
            squares = gradient.abs().square().sum(-1, keepdim=True)
        average = 0.9 * average + 0.1 * gradient
        square = 0.99 * square + 0.01 * squares
        direction = average / (1 - 0.9**step) / ((square / (1 - 0.99**step)).sqrt() + 1e-8)
        direction = direction / square.shape[-2] ** 0.5
        moved = expected - 0.2 * (direction - expected @ direction.mH @ expected) / 2
        expected = moved + (moved - moved @ moved.mH @ moved) / 2
    before = gradients.clone()
    torch.testing.assert_close(
        walk(POGO([x], lr=0.2, per_row=per_row), gradients), expected, atol=1e-12, rtol=0
    )
    assert torch.equal(gradients, before)


@pytest.mark.parametrize("dtype", TYPES)
def test_pogo_finds_the_nearest_orthonormal_matrices_through_a_closure(dtype):
    x, target = orthonormal(4, 3, 6, dtype=dtype), torch.randn(4, 3, 6, dtype=dtype)
    optimizer = POGO([x])

    def closure():
        optimizer.zero_grad()
        loss = -(x.conj() * target).sum().real
        loss.backward()
        return loss

    for step in range(250):
        optimizer.param_groups[0]["lr"] = 0.4 * (1 - step / 250)
        with torch.no_grad():
            loss = optimizer.step(closure)
    left, values, right = torch.linalg.svd(target, full_matrices=False)
    torch.testing.assert_close(x.detach(), left @ right, atol=1e-3, rtol=0)
    assert loss.item() == pytest.approx(-values.sum().item(), rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("lr", [0.01, 5.0, 1e300])
@pytest.mark.parametrize("scale", [0, 1e-42, 1, 2e37, 3e38])
def test_pogo_never_diverges(dtype, lr, scale):
    for shape, per_row in itertools.product([(8, 1, 16), (8, 3, 3)], [False, True]):
        x = orthonormal(*shape, dtype=dtype)
        optimizer = POGO([x], lr=lr, per_row=per_row)
        for step in range(20):
            walk(optimizer, [(torch.randn_like(x) + (step % 3 - 1) * x.detach()) * scale])
            assert drift(x) < (1e-5 if lr < 0.1 else 0.06)


def test_pogo_takes_the_same_steps_for_huge_gradients():
    x, gradients = orthonormal(2, 3, 5, dtype=torch.complex64), torch.randn(5, 2, 3, 5, dtype=torch.complex64)
    torch.testing.assert_close(walk(POGO([copy.deepcopy(x)]), gradients * 1e30), walk(POGO([x]), gradients))


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_gradient_that_is_not_finite_counts_as_zero_for_its_matrix_only(fault):
    x, gradients = orthonormal(2, 3, 5), torch.randn(3, 2, 3, 5, dtype=torch.complex128)
    spoilt = gradients.clone()
    spoilt[1, 0, 2, 2], gradients[1, 0] = fault, 0
    assert torch.equal(walk(POGO([copy.deepcopy(x)]), spoilt), walk(POGO([x]), gradients))


def test_pogo_is_exact_under_autocast_and_reduced_precision():
    x, gradients = orthonormal(4, 32, 64, dtype=torch.float32), torch.randn(3, 4, 32, 64)
    expected = walk(POGO([copy.deepcopy(x)]), gradients)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(x.device.type, torch.bfloat16):
            found = walk(POGO([copy.deepcopy(x)]), gradients)
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)
    with torch.autocast(x.device.type, torch.bfloat16):
        torch.testing.assert_close(walk(POGO([x]), gradients), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("dtype", TYPES)
def test_adam_takes_the_steps_of_torch(dtype):
    x, gradients = orthonormal(3, 5, dtype=dtype), torch.randn(5, 3, 5, dtype=dtype)
    expected = walk(torch.optim.Adam([copy.deepcopy(x)], lr=0.1), gradients)
    torch.testing.assert_close(walk(Adam([x], lr=0.1), gradients), expected)


@pytest.mark.parametrize("kind", [POGO, Adam])
class TestEveryOptimizer:
    @pytest.mark.parametrize("dtype", TYPES)
    def test_a_saved_state_resumes_exactly(self, kind, dtype):
        x, gradients = orthonormal(2, 3, 5, dtype=dtype), torch.randn(6, 2, 3, 5, dtype=dtype)
        optimizer, file = kind([x], lr=0.3), io.BytesIO()
        walk(optimizer, gradients[:3])
        torch.save(optimizer.state_dict(), file)
        resumed = kind([x.detach().clone().requires_grad_()])
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True))
        assert torch.equal(walk(resumed, gradients[3:]), walk(optimizer, gradients[3:]))

    def test_a_parameter_may_get_its_first_gradient_late(self, kind):
        early, late = orthonormal(2, 4), orthonormal(2, 4)
        optimizer, alone, start = kind([early, late]), kind([copy.deepcopy(late)]), late.detach().clone()
        early.grad = torch.randn_like(early)
        optimizer.step()
        assert torch.equal(late, start)
        late.grad, version = torch.randn_like(late), late._version
        optimizer.step()
        assert torch.equal(late, walk(alone, [late.grad]))
        assert late._version > version

    @pytest.mark.parametrize("dims", [(0, 1), (2, 3)])
    def test_strides_and_lazy_conjugates_do_not_matter(self, kind, dims):
        x, gradients = orthonormal(2, 3, 2, 4), torch.randn(3, 2, 3, 4, 2, dtype=torch.complex128).mH
        strided = x.detach().transpose(*dims).contiguous().transpose(*dims).requires_grad_()
        expected = walk(kind([x]), gradients.resolve_conj().contiguous())
        torch.testing.assert_close(walk(kind([strided]), gradients), expected)

    @pytest.mark.parametrize(
        "setting",
        [{"lr": -1}, {"lr": torch.nan}, {"lr": "1"}, {"betas": (0.9, 1)}, {"betas": 0.9}, {"eps": 0}],
    )
    def test_bad_settings_are_named(self, kind, setting):
        with pytest.raises(ValueError, match=f"{next(iter(setting))} must be"):
            kind([orthonormal(2, 3)], **setting)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(3), "p <= n"),
        (lambda: torch.eye(3, 2), r"shape \(3, 2\)"),
        (lambda: torch.eye(2).half(), "float16"),
        (lambda: torch.ones(2, 3), "orthonormal rows"),
    ],
)
def test_pogo_refuses_what_is_not_on_the_manifold(make, message):
    with pytest.raises(ValueError, match=message):
        POGO([make().requires_grad_()])


@pytest.mark.parametrize("kind", [POGO, Adam])
def test_a_lazy_conjugate_moves_like_any_parameter(kind):
    plain = orthonormal(2, 3, 5)
    lazy, gradient = plain.detach().conj().resolve_conj().conj().requires_grad_(), torch.randn_like(plain)
    for x in (plain, lazy):
        x.grad = gradient
        kind([x], lr=0.3).step()
    torch.testing.assert_close(lazy, plain)


def test_adam_refuses_the_state_of_a_smaller_parameter():
    small, large = orthonormal(1, 2), orthonormal(2, 9)
    first, second = Adam([small]), Adam([large])
    small.grad, large.grad = torch.ones_like(small), torch.ones_like(large)
    first.step()
    with pytest.raises(ValueError, match="its parameter's shape"):
        second.load_state_dict(first.state_dict())
    small.data = large.data
    with pytest.raises(ValueError, match="its parameter's shape"):
        first.step()
