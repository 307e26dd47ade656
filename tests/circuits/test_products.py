"""The kernel for stacks of small matrices, against torch."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from partita.dense import products
from partita.dense.products import add_product, product


@pytest.fixture(autouse=True)
def _any_size(monkeypatch):
    monkeypatch.setattr(products, "_WORTH_A_KERNEL", 1)
    monkeypatch.setattr(products, "_SMALLEST_SIDE", 1)


def layouts(count, rows, columns, dtype):
    plain = torch.randn(count, rows, columns, dtype=dtype)
    spaced = torch.randn(count, rows, 2 * columns, dtype=dtype)
    adjoint = torch.randn(count, columns, rows, dtype=dtype).mH
    return [plain, plain.conj(), adjoint, spaced[..., ::2], spaced[..., :columns], plain[:1].expand_as(plain)]


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [(torch.float32,) * 2, (torch.complex64,) * 2, (torch.complex64, torch.complex128)],
    ids=str,
)
def test_every_shape_and_layout(narrow, wide):
    for rows, terms, columns in [(1, 1, 1), (1, 9, 3), (5, 1, 17), (8, 33, 1), (17, 16, 70), (33, 70, 9)]:
        for a, b in itertools.product(layouts(3, rows, terms, narrow), layouts(3, terms, columns, narrow)):
            tolerance = 1000 * torch.finfo(wide).eps
            assert_close(product(a, b, wide), a.to(wide) @ b.to(wide), atol=tolerance, rtol=0)


def test_several_matrices_for_each_on_the_right():
    a, b = (torch.randn(shape, dtype=torch.complex64) for shape in [(2, 3, 7, 5), (2, 7, 6)])
    assert_close(product(a.mH, b), a.mH @ b[:, None])
    assert_close(product(a[:, :1].expand_as(a).mT, b), a[:, :1].expand_as(a).mT @ b[:, None])


def test_adding_in_place_or_elsewhere():
    base, a, b = (torch.randn(5, *shape, dtype=torch.complex64) for shape in [(6, 21), (6, 7), (7, 21)])
    expected = base - 0.5 * a @ b
    for out in (torch.empty_like(base), torch.empty_like(base.mT.contiguous()).mT, None):
        assert_close(add_product(base, a, b, -0.5, out), expected)
    assert_close(base, expected)


def test_two_derivatives():
    a, b = (torch.randn(2, 3, 3, dtype=torch.complex128, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(lambda a, b: product(a, b.mH), (a, b), fast_mode=True)
    assert torch.autograd.gradgradcheck(
        product, (torch.stack([a, b], 1).detach().requires_grad_(), b), fast_mode=True
    )
