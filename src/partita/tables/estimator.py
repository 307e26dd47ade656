"""`TableModel`: a table's distribution as a scikit-learn estimator."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted

from partita.circuits import MonotonicCircuit
from partita.tables.model import TableDistribution
from partita.tables.schema import Schema


class TableModel(TableDistribution, OneToOneFeatureMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Learns a circuit from a DataFrame of categories, numbers, dates and missing cells, and answers exactly.

    `target` is the column that `predict` takes by default, or else the last. `kinds` maps names to "category",
    "number", "date" or "ignored", where the inferred kind will not do. `trees` and `units` size the circuit,
    and by default follow the size of the table. After `fit`, `kinds_` has every column's kind, `notes_` what
    was treated specially, and `circuit_` the `MonotonicCircuit`.

    >>> table = pd.DataFrame({"pet": ["cat", "dog"] * 50, "kg": [4.5, 20.0, 3.5, 30.0] * 25})
    >>> model = TableModel().fit(table)
    >>> model.probability("pet=dog", given="kg>10") > 0.9
    True
    >>> model.impute(pd.DataFrame({"pet": [None], "kg": [3.5]}))
       pet   kg
    0  cat  3.5
    """

    def transform(self, X: Any) -> Any:
        """`impute`, for pipelines."""
        return self.impute(X)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _adopt(self, schema: Schema, circuit: MonotonicCircuit, notes: list[str]) -> None:
        super()._adopt(schema, circuit, notes)
        self.n_features_in_ = len(schema.kinds)
        self.__dict__.pop("feature_names_in_", None)
        if all(isinstance(name, str) for name in schema.kinds):
            self.feature_names_in_ = np.array([*schema.kinds], object)

    def _require_fitted(self) -> None:
        check_is_fitted(self)

    def _table(self, X: Any) -> pd.DataFrame:
        if isinstance(X, pd.DataFrame):
            return super()._table(X)
        cells = np.array(X, object) if isinstance(X, list) else X  # or numbers beside text would become text
        return pd.DataFrame(check_array(cells, dtype=None, ensure_all_finite=False)).infer_objects()

    def _rows(self, X: Any) -> pd.DataFrame:
        """An array's columns are matched by position."""
        table = super()._rows(X)
        if isinstance(X, pd.DataFrame):
            return table
        if table.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {table.shape[1]} features, but TableModel is expecting {self.n_features_in_} features as input"
            )
        return table.set_axis([*self.kinds_], axis=1)
