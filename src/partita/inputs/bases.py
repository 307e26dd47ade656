"""Real orthonormal functions of one continuous variable, which a squared circuit mixes by a table."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import ceil, inf, log, pi, sqrt

import torch
from torch import Tensor

from partita import checks
from partita.dense.orthonormal import squared
from partita.dense.simplex import choose
from partita.inputs.base import Input
from partita.inputs.densities import Categorical

_CELLS = 64  # of the grid on which a quantile is first placed
_STEPS = 53  # enough to find it by bisection alone
_TOLERANCE = 2.0**-48  # of the whole mass: a few rounding errors


@dataclass(frozen=True)
class Basis(Input, ABC):
    """The first `size` functions of an orthonormal family."""

    size: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", checks.positive("size", self.size))

    @abstractmethod
    def functions(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """All functions at `x`, as values (..., size) that are to be multiplied by exp(log_scale (...))."""

    def draw(self, coefficients: Tensor, uniforms: Tensor) -> Tensor:
        """The quantiles `uniforms` (...) of the densities proportional to `|coefficients @ functions(x)|^2`.

        As a function of an angle each density is a trigonometric polynomial, which integrates term by term.
        """
        count = 2 * self._degree() + 1
        steps = torch.arange(count, dtype=torch.float64, device=uniforms.device)
        x, slope = self._curve(steps * (2 * pi / count))
        values, log_scale = self.functions(x)
        amplitudes = coefficients @ (values * log_scale.exp()[:, None]).T.to(coefficients.dtype)
        angle = _quantiles(torch.fft.rfft(squared(amplitudes) * slope), self._last_angle(), uniforms)
        return self._curve(angle)[0].clamp(*self.bounds)

    @abstractmethod
    def _curve(self, angle: Tensor) -> tuple[Tensor, Tensor]:
        """x and its derivative, which runs once over the support as the angle goes from 0 to `_last_angle`."""

    @abstractmethod
    def _degree(self) -> int:
        """The degree, in the angle, of a product of two functions and that derivative."""

    def _last_angle(self) -> float:
        return 2 * pi


def _quantiles(spectrum: Tensor, last: float, uniforms: Tensor) -> Tensor:
    """Of the trigonometric polynomials with these spectra, from 0 to `last`: Newton's method, kept in a bracket."""
    orders = torch.arange(1, spectrum.shape[-1], dtype=torch.float64, device=uniforms.device)
    mean, waves = spectrum[..., 0].real, 2 * spectrum[..., 1:]
    grid, integrals = (
        torch.linspace(0, last, _CELLS + 1, dtype=torch.float64, device=uniforms.device),
        waves / orders,
    )

    def turns(angle: Tensor) -> Tensor:
        return torch.complex((phases := angle[..., None] * orders).cos(), phases.sin())

    masses = mean[..., None] * grid + (integrals @ (turns(grid) - 1).T).imag
    target, tolerance = uniforms * masses[..., -1], _TOLERANCE * masses[..., -1]
    cell = (masses[..., 1:-1] < target[..., None]).sum(-1)
    low, high = grid[cell], grid[cell + 1]
    angle = (low + high) / 2
    for _ in range(_STEPS):
        own = turns(angle)
        excess = mean * angle + (integrals * (own - 1)).sum(-1).imag - target
        if not (is_open := excess.abs() > tolerance).any():
            break
        low, high = angle.where(excess < 0, low), angle.where(excess > 0, high)
        step = angle - excess / (mean + (waves * own).sum(-1).real)
        angle = step.where((low < step) & (step < high), (low + high) / 2).where(is_open, angle)
    return angle


@dataclass(frozen=True)
class _OnInterval(Basis):
    low: float
    high: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if not -inf < self._finite("low") - self._finite("high") < 0:
            raise ValueError(
                f"low must be less than high, by a finite amount, got {self.low} and {self.high}"
            )

    @property
    def bounds(self) -> tuple[float, float]:
        return self.low, self.high

    def _scaled(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """From functions whose mean square over the interval is 1."""
        return values, values.new_full(values.shape[:-1], -log(self.high - self.low) / 2)


@dataclass(frozen=True)
class Fourier(_OnInterval):
    """1, cos t, sin t, cos 2t, ..., where t makes one turn over [low, high]. Densities are periodic.

    With complex tables and `size = 2m + 1` these span the same functions as exp(ikt) for |k| <= m.
    """

    low: float = 0.0
    high: float = 1.0

    def functions(self, x: Tensor) -> tuple[Tensor, Tensor]:
        orders = torch.arange(1, self.size // 2 + 1, dtype=x.dtype, device=x.device)
        phases = (x[..., None] - self.low) * (2 * pi / (self.high - self.low)) * orders
        waves = sqrt(2) * torch.stack([phases.cos(), phases.sin()], -1).flatten(-2)
        return self._scaled(torch.cat([torch.ones_like(x)[..., None], waves[..., : self.size - 1]], -1))

    def _curve(self, angle: Tensor) -> tuple[Tensor, Tensor]:
        slope = (self.high - self.low) / (2 * pi)
        return self.low + slope * angle, torch.full_like(angle, slope)

    def _degree(self) -> int:
        return self.size


@dataclass(frozen=True)
class Legendre(_OnInterval):
    """The Legendre polynomials of degree below `size`, stretched to [low, high]."""

    low: float = -1.0
    high: float = 1.0

    def functions(self, x: Tensor) -> tuple[Tensor, Tensor]:
        z = 2 * (x - self.low) / (self.high - self.low) - 1
        polynomials = [torch.ones_like(z), z]
        for k in range(1, self.size - 1):
            polynomials.append(((2 * k + 1) * z * polynomials[k] - k * polynomials[k - 1]) / (k + 1))
        orders = torch.arange(self.size, dtype=x.dtype, device=x.device)
        return self._scaled(torch.stack(polynomials[: self.size], -1) * (2 * orders + 1).sqrt())

    def _curve(self, angle: Tensor) -> tuple[Tensor, Tensor]:
        radius = (self.high - self.low) / 2
        return self.low + radius * (1 - angle.cos()), radius * angle.sin()

    def _degree(self) -> int:
        return 2 * self.size - 1

    def _last_angle(self) -> float:
        return pi


@dataclass(frozen=True)
class Hermite(Basis):
    """The Hermite functions. The square of the first is the normal density of this `mean` and `std`."""

    mean: float = 0.0
    std: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._finite("mean")
        if self._finite("std") <= 0:
            raise ValueError(f"std must be positive, got {self.std}")

    def functions(self, x: Tensor) -> tuple[Tensor, Tensor]:
        z = (x - self.mean) / (sqrt(2) * self.std)
        # Far out the polynomials overflow and the Gaussian underflows, so each term keeps its own scale.
        before, values, scales = torch.zeros_like(z), [torch.ones_like(z)], [torch.zeros_like(z)]
        for k in range(1, self.size):
            value = sqrt(2 / k) * z * values[-1] - sqrt((k - 1) / k) * before
            growth = value.detach().abs().clamp(min=1)
            before = values[-1] / growth
            values.append(value / growth)
            scales.append(scales[-1] + growth.log())
        relative = (torch.stack(scales, -1) - scales[-1][..., None]).exp()
        return torch.stack(values, -1) * relative, scales[-1] - z * z / 2 - log(sqrt(2 * pi) * self.std) / 2

    def _reach(self) -> float:
        """Past this z, and past this frequency, every function's square is below the rounding of a float64."""
        return sqrt(2 * self.size) + 6

    def _curve(self, angle: Tensor) -> tuple[Tensor, Tensor]:
        slope = sqrt(2) * self.std * self._reach() / pi
        return self.mean + slope * (angle - pi), torch.full_like(angle, slope)

    def _degree(self) -> int:
        return ceil(2 * self._reach() ** 2 / pi)


@dataclass(frozen=True)
class Indicators:
    """The basis of a categorical variable."""

    size: int

    def functions(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return (x[..., None] == torch.arange(self.size, device=x.device)).to(x.dtype), torch.zeros_like(x)

    def draw(self, coefficients: Tensor, uniforms: Tensor) -> Tensor:
        return choose(squared(coefficients), uniforms).to(uniforms.dtype)


def basis_of(family: Input) -> Basis | Indicators:
    if isinstance(family, Categorical):
        return Indicators(family.size)
    if not isinstance(family, Basis):
        raise ValueError(
            f"a squared circuit's inputs must be Categorical, Fourier, Legendre or Hermite, got {family!r}"
        )
    return family
