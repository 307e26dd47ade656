"""Groups that multiply vectors by the same matrix at every step, run with one multiply-add per term.

Each vector is given one exponent, and so is each row of the matrix. That rounds to zero the entries far below
the largest, which is harmless unless a whole sum is made of them. An item that may have such a sum is marked
inexact, and is run again with more range.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from partita.codegen.llvm import F32, select
from partita.engine.cpu.chart import Gates
from partita.engine.cpu.products.across import LanesAcross
from partita.engine.cpu.products.scaled import ScaledProduct as ScaledProduct
from partita.engine.cpu.products.scaled import wide
from partita.engine.cpu.products.within import LanesWithin
from partita.engine.cpu.sites import Site
from partita.engine.kernels.arithmetic import Number
from partita.engine.program import Group


def is_product(group: Group) -> bool:
    return group.matrix is not None and kind_of(group).fits(group)


def kind_of(group: Group) -> type[ScaledProduct]:
    return LanesWithin if LanesWithin.fits(group) else LanesAcross


@dataclass
class ScaledGates(Gates):
    """One item's use of a `ScaledProduct`."""

    scaled: ScaledProduct

    def each(self, step: Site, backward: bool) -> Iterator[Site]:
        return (self.scaled.down if backward else self.scaled.up)(self.chart, step)

    def total(self, site: Site) -> Number:
        return self.scaled.total(site), self.scaled.extent(site)[0]

    def verify(self, site: Site, total: Number, weight: Number | None) -> None:
        """Where no term can have been dropped, a small sum is right, as in a sparse table."""
        arithmetic = wide(self.chart)
        bits, (top, bottom) = 70 if arithmetic.element is F32 else 900, self.scaled.extent(site)
        may_drop_terms = (top - bottom) * arithmetic.wide.unit > bits
        doubtful = (total[0] < 2.0**-bits) & may_drop_terms
        self.chart.inexact.add(site.live(doubtful & ~arithmetic.is_zero(weight) if weight else doubtful, 0))

    def reverse(self, site: Site, adjoint: Number, total: Number) -> None:
        self.scaled.take(site, site.live(select(total[0] > 0, adjoint[0] / total[0], 0), 0))
