"""Columns of numbers and of dates."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from partita.dense import MISSING
from partita.tables.columns import Column, Flags, Floats, Integers, Operator, present
from partita.tables.histogram import decimals_of, histogram

_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
_GUESSED_DIGITS = 4  # of the column's spread
_DAY = 86_400  # seconds


@dataclass(frozen=True, eq=False)
class Numbers(Column):
    """A position is a whole number of steps of `10 ** -decimals`, and a piece is a run of equally likely ones."""

    kind = "number"

    lows: Floats
    highs: Floats
    listed: Floats
    decimals: int
    unit: str = field(default="", kw_only=True)  # as the cells of a file showed it

    @classmethod
    def of(cls, name: Any, known: pd.Series[Any]) -> Self:
        dtype = getattr(known.dtype, "numpy_dtype", known.dtype)
        numbers = _finite(name, known, _as_numbers(known))
        decimals = decimals_of(
            numbers, float(np.finfo(np.float32 if dtype == np.float32 else np.float64).eps)
        )
        pieces = histogram(np.rint(_shifted(numbers, decimals)))
        return cls(name, int(pieces.states[-1]) + 1, *pieces, decimals)

    def encode(self, values: pd.Series[Any]) -> tuple[Integers, Floats]:
        """A share is per unit of the column, so that of a real number is a density."""
        steps = np.rint(self._steps(values))
        pieces = np.searchsorted(self.highs, steps).clip(max=len(self.highs) - 1)
        logs = self._log_densities[pieces]
        logs[(steps < self.lows[0]) | (steps > self.highs[-1])] = -math.inf
        is_missing = np.isnan(steps)
        return np.where(is_missing, MISSING, self.states[pieces]), np.where(is_missing, 0, logs)

    def where(self, operator: Operator, values: list[Any]) -> Self:
        steps = self._steps_of_few(values)
        steps = np.where(abs(steps - np.rint(steps)) <= 1e-6 + 1e-15 * abs(steps), np.rint(steps), steps)
        if operator in ("=", "!="):
            points = np.unique(np.rint(steps) if self.decimals else steps[steps == np.rint(steps)])
            gaps = np.append(-math.inf, points + 1), np.append(points - 1, math.inf)
            return self._within(points, points) if operator == "=" else self._within(*gaps)
        below, above, far = np.floor(steps), np.ceil(steps), np.array([math.inf])
        runs = {"<": (-far, above - 1), "<=": (-far, below), ">": (below + 1, far), ">=": (above, far)}
        return self._within(*runs[operator])

    def outcomes(self, of_states: Floats) -> pd.DataFrame:
        """The values if there are few, and else intervals that hold their left end."""
        if len(self.listed):
            # A condition may leave only the values between.
            kept = self.totals(self.chances(np.ones(self.size)) * self.is_listed)
            return pd.DataFrame(of_states * kept, columns=self.values(self.listed))
        states, first = np.unique(self.states, return_index=True)
        edges = self._edges(np.append(self.lows[first], self.highs[-1] + 1))
        return pd.DataFrame(
            of_states[:, states], columns=pd.IntervalIndex.from_breaks(edges, "left", self.name)
        )

    def guess(self, of_states: Floats) -> NDArray[Any]:
        """The value nearest to the mean."""
        means = of_states @ self.means
        if len(self.listed):
            return self.listed[np.searchsorted((self.listed[:-1] + self.listed[1:]) / 2, means)]
        spare = math.floor(math.log10(max(np.ptp(self.means), 1))) - _GUESSED_DIGITS
        return np.round(means, -max(0, min(spare, self.decimals)))

    def describe(self, of_states: Floats) -> pd.Series[Any]:
        """The mean, the standard deviation and some quantiles."""
        chances, middles = self.chances(of_states), (self.lows + self.highs) / 2
        mean = float(chances @ middles)
        deviation = math.sqrt(chances @ ((middles - mean) ** 2 + (self._widths**2 - 1) / 12))
        pieces = np.searchsorted(chances.cumsum(), _QUANTILES)
        inside = 1 - (chances.cumsum()[pieces] - _QUANTILES) / chances[pieces]
        quantiles = self.lows[pieces] + np.maximum(np.ceil(inside * self._widths[pieces]) - 1, 0)
        names = ["mean", "std", *[f"{quantile:.0%}" for quantile in _QUANTILES]]
        return pd.Series([*self._moments(mean, deviation), *self.values(quantiles)], names, name=self.name)

    def draw(self, states: Integers, generator: np.random.Generator) -> NDArray[Any]:
        pieces = self.draw_pieces(states, generator)
        return self.lows[pieces] + np.floor(generator.random(len(pieces)) * self._widths[pieces])

    def values(self, positions: NDArray[Any]) -> pd.Index[Any]:
        is_whole = self.decimals == 0 and np.abs(positions).max(initial=0) < 2**63
        numbers = positions.astype(np.int64) if is_whole else _shifted(positions, -self.decimals) + 0.0
        index: pd.Index[Any] = pd.Index(numbers, name=self.name)
        return index

    @property
    def is_listed(self) -> Flags:
        """Of each piece, in a column that lists its values."""
        flags: Flags = self.lows == self.listed[self.states]
        return flags

    @property
    def _widths(self) -> Floats:
        return self.highs - self.lows + 1

    @cached_property
    def _log_densities(self) -> Floats:
        with np.errstate(divide="ignore"):
            return np.log(self.shares / self._widths) + self.decimals * math.log(10)

    @cached_property
    def means(self) -> Floats:
        """Each state's mean position."""
        return self.totals(self.shares * (self.lows + self.highs) / 2)

    def _steps(self, values: pd.Series[Any]) -> Floats:
        return _shifted(_finite(self.name, values, _as_numbers(values)), self.decimals)

    def _steps_of_few(self, values: list[Any]) -> Floats:
        """Making a Series would take longer than the rest of a question."""
        with suppress(TypeError, ValueError, OverflowError):
            if np.isfinite(numbers := np.array([float(value) for value in values])).all():
                return _shifted(numbers, self.decimals)
        return self._steps(pd.Series(values, dtype=object))

    def _edges(self, positions: Floats) -> Any:
        return np.r_[-math.inf, _shifted(positions[1:-1], -self.decimals), math.inf]

    def _moments(self, mean: float, deviation: float) -> list[Any]:
        return list(_shifted(np.array([mean, deviation]), -self.decimals))

    def _within(self, firsts: Floats, lasts: Floats) -> Self:
        """The part inside some runs of steps, which are disjoint and in order."""
        lows, highs = np.maximum(self.lows, firsts[:, None]), np.minimum(self.highs, lasts[:, None])
        kept = highs >= lows
        pieces, lows, highs = kept.nonzero()[1], lows[kept], highs[kept]
        shares = self.shares[pieces] * (highs - lows + 1) / self._widths[pieces]
        return replace(self, states=self.states[pieces], shares=shares, lows=lows, highs=highs)


@dataclass(frozen=True, eq=False)
class Dates(Numbers):
    """A step is a day, or a second if any value has a time of day or a time zone."""

    kind = "date"

    seconds: int
    zone: str | None

    @classmethod
    def of(cls, name: Any, known: pd.Series[Any]) -> Self:
        zone = _as_times(name, known).tz
        times = _as_seconds(name, known, zone)
        seconds = 1 if zone is not None or (times % _DAY).any() else _DAY
        pieces = histogram(np.rint(times / seconds))
        zone_name = pa.timestamp("s", zone).tz  # which `str` gives for only some libraries' zones
        return cls(name, int(pieces.states[-1]) + 1, *pieces, 0, seconds, zone_name)

    def values(self, positions: NDArray[Any]) -> pd.Index[Any]:
        times = pd.DatetimeIndex((positions * self.seconds).astype("datetime64[s]"), name=self.name)
        return times.tz_localize("UTC").tz_convert(self.zone) if self.zone else times

    def _steps(self, values: pd.Series[Any]) -> Floats:
        return _as_seconds(self.name, values, self.zone) / self.seconds

    def _steps_of_few(self, values: list[Any]) -> Floats:
        return self._steps(pd.Series(values, dtype=object))

    def _edges(self, positions: Floats) -> Any:
        first, last = -62_135_510_400, 253_402_128_000  # in the years 1 and 9999
        return self.values(positions.clip(first // self.seconds, last // self.seconds))

    def _moments(self, mean: float, deviation: float) -> list[Any]:
        return [self.values(np.array([mean]))[0], pd.Timedelta(round(deviation * self.seconds), "s")]


def _shifted(numbers: Floats, decimals: int) -> Floats:
    """Times a power of ten. Dividing by 10 gives the float nearest to a decimal, and multiplying by 0.1 not."""
    return numbers * 10.0**decimals if decimals >= 0 else numbers / 10.0**-decimals


def _as_numbers(values: pd.Series[Any]) -> Floats:
    if isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf":
        return values.to_numpy(np.float64)
    numbers = values if values.dtype.kind in "biuf" else pd.to_numeric(values.astype(object), errors="coerce")
    return numbers.to_numpy(np.float64, na_value=math.nan)


def _as_times(name: Any, values: pd.Series[Any]) -> pd.DatetimeIndex:
    try:
        return pd.DatetimeIndex(pd.to_datetime(values, errors="coerce", format="ISO8601"))
    except ValueError as error:
        raise ValueError(f"the times of {name!r} must all be in one time zone, or all in none") from error


def _as_seconds(name: Any, values: pd.Series[Any], zone: Any) -> Floats:
    """Since 1970. A time that names no zone is in the column's."""
    times = _as_times(name, values)
    times = times if times.tz else times.tz_localize(zone or "UTC")
    seconds = (times.tz_convert(None).to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    return _finite(name, values, seconds, "dates such as 2024-12-31")


def _finite(name: Any, values: pd.Series[Any], numbers: Floats, what: str = "finite numbers") -> Floats:
    if faults := present(values, ~np.isfinite(numbers)):
        raise ValueError(f"{name!r} takes {what}, got {faults[0]!r:.80}")
    return numbers
