"""Splits a member's Pipeline into its column-wise encoders and its remaining steps."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from sklearn_uxai._models.adapter import apply_steps
from sklearn_uxai._models.introspection import get_library_name, is_estimator, iter_nested_params
from sklearn_uxai._models.pipelines import trace_columns
from sklearn_uxai._tables import Table, as_table
from sklearn_uxai._typing import Floats, Indices

# Enough masked rows to expose a wrong encoding or extracted model, in one cheap model call.
_N_VALIDATION_ROWS = 128
# Tolerates float32 arithmetic in a step, as a fraction of a column's range.
_RANGE_TOLERANCE = 1e-6
# Tolerates float64 rounding in a column whose values are large relative to their range.
_RELATIVE_TOLERANCE = 1e-13


@dataclass(frozen=True, eq=False)
class Encoding:
    """A Pipeline's transformers, split at the first that may combine features.

    Rows pass through `encoders` once and are then masked, with encoded column j belonging to
    feature `column_to_feature[j]`. Only `remaining_steps` run on every masked row.
    """

    encoders: tuple[Any, ...]
    remaining_steps: tuple[Any, ...]
    column_to_feature: Indices
    background: Table

    @classmethod
    def from_steps(
        cls, steps: tuple[Any, ...], background: Table, column_to_feature: Indices
    ) -> Self:
        """Split `steps` as late as their structure allows, if encoding and masking then commute."""
        identity = cls((), steps, column_to_feature, background)
        encoding = identity
        for step in steps:
            output_to_feature = trace_columns(
                step, encoding.column_to_feature, encoding.background.names
            )
            if output_to_feature is None:
                break
            encoded = as_table(
                apply_steps((step,), encoding.background.native), "A Pipeline step's output"
            )
            if encoded.shape[1] != len(output_to_feature):
                break
            encoding = cls(
                (*encoding.encoders, step), encoding.remaining_steps[1:], output_to_feature, encoded
            )
        if encoding is identity:
            return identity
        n_features = int(column_to_feature.max()) + 1
        masked_then_encoded = encoding.encode_rows(
            as_table(create_validation_rows(background, column_to_feature, n_features))
        )
        encoded_then_masked = as_table(
            create_validation_rows(encoding.background, encoding.column_to_feature, n_features)
        )
        return encoding if are_tables_close(masked_then_encoded, encoded_then_masked) else identity

    @cached_property
    def has_third_party_encoders(self) -> bool:
        """Whether an encoder is assumed to be column-wise, without a structural proof."""
        estimators = filter(is_estimator, iter_nested_params(self.encoders))
        return not {get_library_name(type(x)) for x in estimators} <= {"sklearn", "sklearn_uxai"}

    @cached_property
    def reshaped_row_shape(self) -> tuple[int, ...]:
        """A row's shape after `remaining_steps`, if they only add axes to it, and otherwise ()."""
        if not self.remaining_steps or not isinstance(self.background.native, np.ndarray):
            return ()
        rows = self.background.native[:_N_VALIDATION_ROWS]
        reshaped = apply_steps(self.remaining_steps, rows)
        has_more_axes = isinstance(reshaped, np.ndarray) and reshaped.ndim > 2
        is_reshaped = has_more_axes and np.array_equal(reshaped.reshape(len(rows), -1), rows)
        return reshaped.shape[1:] if is_reshaped else ()

    def encode_rows(self, rows: Table) -> Table:
        """Apply `encoders` to rows of the user's columns."""
        if not self.encoders:
            return rows
        return self.background.convert_table(as_table(apply_steps(self.encoders, rows.native)))

    @property
    def entries_per_row(self) -> int:
        """The approximate number of values stored for an encoded row."""
        rows = self.background.native
        return 2 * rows.nnz // len(self.background) + 1 if sparse.issparse(rows) else rows.shape[1]

    def sum_by_feature(self, values: Floats, n_features: int) -> Floats:
        """Sum (row, encoded column) attributions into (row, feature) attributions."""
        columns = np.arange(len(self.column_to_feature))
        shape = len(columns), n_features
        return values @ sparse.csr_array(
            (np.ones(len(columns)), (columns, self.column_to_feature)), shape
        )


def create_validation_rows(background: Table, column_to_feature: Indices, n_features: int) -> Any:
    """Return masked rows from random pairs of background rows, the same in every encoding."""
    rng = np.random.default_rng(0)
    left_indices, right_indices = rng.integers(len(background), size=(2, _N_VALIDATION_ROWS))
    coalitions = rng.random((_N_VALIDATION_ROWS, n_features)) < 0.5
    return background.build_masked_rows(left_indices, right_indices, coalitions, column_to_feature)


def are_tables_close(left: Table, right: Table) -> bool:
    """Return whether two tables differ by no more than rounding error."""
    stacked = left.stack_rows(right)
    if sparse.issparse(stacked.native):  # only the columns with stored entries are densified
        stacked = as_table(stacked.native[:, np.union1d(stacked.native.indices, [0])])
    is_column_equal = np.equal(*np.split(stacked.compute_entry_keys(), 2)).all(axis=0)
    for values in map(stacked.get_column, np.flatnonzero(~is_column_equal).tolist()):
        if values.dtype != float:
            return False
        tolerance = _RANGE_TOLERANCE * (np.fmax.reduce(values) - np.fmin.reduce(values))
        left_values, right_values = np.split(values, [len(left)])
        if not np.allclose(
            left_values, right_values, rtol=_RELATIVE_TOLERANCE, atol=tolerance, equal_nan=True
        ):
            return False
    return True
