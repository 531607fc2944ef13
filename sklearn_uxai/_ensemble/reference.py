"""What the reference model, which is fitted on all rows, reveals about the training procedure."""

from typing import Any

import numpy as np
from sklearn.feature_selection import SelectorMixin

from sklearn_uxai._ensemble.member_set import MemberSet
from sklearn_uxai._game.ignored_columns import (
    find_ignored_columns,
    is_identifier,
    sample_inspected_rows,
)
from sklearn_uxai._models.introspection import iter_nested_params
from sklearn_uxai._tables import as_table
from sklearn_uxai._typing import Indices


def find_always_ignored_columns(reference_model: Any, X: Any) -> Indices:
    """Return the columns of `X` that no fit of the reference model's procedure would read."""
    if reference_model is None or getattr(X, "ndim", len(getattr(X, "shape", ()))) != 2:
        return np.empty(0, np.intp)
    rows = sample_inspected_rows(as_table(X))
    members = MemberSet.from_model(reference_model).members
    columns = find_ignored_columns(members, members, rows).indices
    if any(isinstance(x, SelectorMixin) for x in iter_nested_params(reference_model)):
        # Another fit may select a column that this one did not.
        return np.array([j for j in columns if is_identifier(rows, j)], np.intp)
    return columns
