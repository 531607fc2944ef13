"""Converts attributions to a `shap.Explanation`. Importing this module imports shap."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import shap
from numpy.typing import NDArray

from sklearn_uxai._typing import Floats

if TYPE_CHECKING:
    from sklearn_uxai._results.attributions import Attributions

# The constructor arguments that a copy preserves. `output_names` is derived from `instance_names`.
_COPIED_FIELDS = (
    "values",
    "base_values",
    "data",
    "display_data",
    "instance_names",
    "feature_names",
    "lower_bounds",
    "upper_bounds",
    "error_std",
    "clustering",
)


class ExplanationOfClasses(shap.Explanation):
    """An explanation whose rows explain different classes.

    The classes are stored in `instance_names`, the only labels that shap slices by row.
    """

    @property
    def output_names(self) -> Any:
        """Each row's class."""
        return self.instance_names

    def __copy__(self) -> Self:
        explanation = type(self)(**{name: getattr(self, name) for name in _COPIED_FIELDS})
        explanation.op_history = list(self.op_history)
        return explanation


def to_explanation(result: Attributions) -> Any:
    """Implement `Attributions.to_shap`."""
    fields = _get_value_fields(result) | _get_data_fields(result)
    classes = [None if target is None else str(target) for target in result.target]
    if len(set(classes)) > 1:
        return ExplanationOfClasses(**fields, instance_names=classes)
    return shap.Explanation(**fields, output_names=next(iter(classes), None))


def to_stacked_explanation(results: Sequence[Attributions], labels: Sequence[Any]) -> Any:
    """Implement `TargetAttributions.to_shap`."""
    target_fields = [_get_value_fields(result) for result in results]
    stacked_fields = {
        name: np.stack([fields[name] for fields in target_fields], axis=-1)
        for name in target_fields[0]
    }
    output_names = [results[0].output if label is None else str(label) for label in labels]
    return shap.Explanation(
        **stacked_fields, **_get_data_fields(results[0]), output_names=output_names
    )


def _get_value_fields(result: Attributions) -> dict[str, Floats]:
    low, high = result.confidence_interval()
    return {
        "values": result.values,
        "base_values": result.base_values,
        "lower_bounds": low,
        "upper_bounds": high,
        "error_std": result.standard_error,
    }


def _get_data_fields(result: Attributions) -> dict[str, Any]:
    codes, labels = zip(*map(_encode_column, result.feature_values.T), strict=True)
    return {
        "data": np.column_stack(codes),
        "display_data": np.column_stack(labels),
        "feature_names": list(result.feature_names),
    }


def _encode_column(values: NDArray[Any]) -> tuple[Floats, NDArray[Any]]:
    """Return numeric values for the points' coordinates and colors, and their display labels."""
    if values.dtype != object or all(x is None or isinstance(x, Real) for x in values):
        return values.astype(np.float64), values
    # shap labels an axis only if every value in the column is text.
    labels = np.array(["missing" if x is None else str(x) for x in values], object)
    return np.unique(labels, return_inverse=True)[1].astype(np.float64), labels
