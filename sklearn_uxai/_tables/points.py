"""Converts encoded rows to the float arrays at which gradients are evaluated, and back."""

from typing import Any

import numpy as np
from scipy import sparse

from sklearn_uxai._tables import Table
from sklearn_uxai._typing import Floats


def as_points(table: Table) -> Floats:
    """Return encoded rows as finite floats."""
    values = table.get_display_values()
    if values.dtype == object and all(isinstance(x, float | bool | np.bool_) for x in values.flat):
        values = values.astype(np.float64)
    if values.dtype == object or not np.isfinite(values).all():
        invalid_values = "non-numeric values" if values.dtype == object else "NaN or infinity"
        raise ValueError(
            f"Gradients need finite numbers, but X has {invalid_values} at the input of a step "
            "that is not known to work column by column. Use explainer='shapley'."
        )
    return values


def as_rows(points: Floats, template: Table) -> Any:
    """Return `points` in the container of `template`, with every column as floats."""
    if template.names is None:
        return type(template.native)(points) if sparse.issparse(template.native) else points
    numeric_columns = dict(enumerate(points.T))
    return template.compose_rows(np.zeros(points.shape, np.intp), numeric_columns).native
