"""A transformer that encodes any table as floats, column by column."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import validate_data

from sklearn_uxai._persistence.versioned_state import VersionedStateMixin
from sklearn_uxai._tables import as_table
from sklearn_uxai._tables.profile import ColumnProfile
from sklearn_uxai._typing import Floats

# Histogram gradient boosting supports 255 categories, so all rarer ones get the highest code.
_MAX_CATEGORY_CODE = 254


class ColumnEncoder(
    VersionedStateMixin, TransformerMixin, BaseEstimator, auto_wrap_output_keys=None
):  # type: ignore[call-arg]
    """Encodes categories by frequency rank. Missing values and unseen categories become NaN.

    The columns whose indices are in `labelled` are categorical even if the rows passed to `fit`
    hold only numbers.
    """

    def __init__(self, labelled: Sequence[int] = ()) -> None:
        self.labelled = labelled

    def fit(self, X: Any, y: Any = None) -> Self:
        table = as_table(X)
        validate_data(self, table.native, skip_check_array=True)
        self.profile_ = ColumnProfile.from_table(table, self.labelled)
        return self

    def transform(self, X: Any) -> Floats:
        table = as_table(X)
        validate_data(self, table.native, skip_check_array=True, reset=False)
        codes = self.profile_.encode_table(table)
        for j in self.profile_.levels:
            column = codes[:, j]
            codes[:, j] = np.where(column < 0, np.nan, np.minimum(column, _MAX_CATEGORY_CODE))
        # Histogram gradient boosting cannot bin a column that is always missing.
        return np.where(np.isnan(self.profile_.low), 0.0, codes)
