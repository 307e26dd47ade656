"""Questions about a table of data, in its own names and units."""

from typing import TYPE_CHECKING

from partita import extras

if TYPE_CHECKING:
    from partita.tables.estimator import TableModel
    from partita.tables.model import TableDistribution as TableDistribution
    from partita.tables.schema import TableWarning

extras.require("tables", "TableModel")

__all__ = ["TableModel", "TableWarning"]
__getattr__ = extras.on_first_use(
    __name__, estimator=["TableModel"], model=["TableDistribution"], schema=["TableWarning"]
)
