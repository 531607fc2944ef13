"""Replaces a member's column-wise encoders by lookup tables and arithmetic.

A Pipeline's `transform` takes milliseconds even for one row, and each member has its own. The maps
here are read off the encoded background, and are used only if they reproduce it bit for bit.
"""

from collections.abc import Iterable, Iterator
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.feature_selection import SelectorMixin
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    RobustScaler,
    StandardScaler,
)

from sklearn_uxai._typing import Floats, Indices, Mask

# Enough rows to exclude nearly every wrong scaling before all rows are compared.
_N_SCREENED_ROWS = 16
# The shift, divisor, factor and offset that leave a number unchanged.
_IDENTITY_SCALING = (0.0, 1.0, 1.0, 0.0)


class ColumnMaps(NamedTuple):
    """Computes the input of an extracted model from the codes of a `ColumnProfile`.

    Attributes
    ----------
    sources : ndarray of shape (n_inputs,)
        The user's column from which each input derives.
    missing_values : ndarray of shape (n_inputs, 1)
        The input where that column is missing.
    scaled_inputs, scalings : ndarray
        The inputs that derive from numbers, and their (4, n_scaled, 1) parameters.
    float32_inputs : ndarray
        Those among them that the model rounds to float32.
    level_inputs, level_offsets, level_values : ndarray
        The inputs that derive from categories, and where each one's table starts in `level_values`.
    """

    sources: Indices
    missing_values: Floats
    scaled_inputs: Indices
    scalings: Floats
    float32_inputs: Indices
    level_inputs: Indices
    level_offsets: Indices
    level_values: Floats

    @classmethod
    def from_examples(
        cls, codes: Floats, has_levels: Mask, sources: Indices, inputs: Floats, encoders: Any
    ) -> Self | None:
        """Return the maps from (column, row) `codes` to (input, row) `inputs`, if there are any.

        Every level of a categorical column must occur in `codes`.
        """
        source_codes = codes[sources]
        is_missing = np.isnan(source_codes)
        level_inputs = np.flatnonzero(has_levels[sources])
        level_codes = np.nan_to_num(source_codes[level_inputs]).astype(np.intp)
        level_offsets = np.cumsum([0, *(level_codes.max(axis=1) + 1)])
        level_values = np.zeros(level_offsets[-1])
        is_level = ~is_missing[level_inputs]
        table_indices = level_codes + level_offsets[:-1, None]
        level_values[table_indices[is_level]] = inputs[level_inputs][is_level]

        scaled_inputs = np.flatnonzero(~has_levels[sources])
        candidates = np.array([_IDENTITY_SCALING, *_iter_scalings(encoders)]).T[:, :, None]
        matches = [
            _find_scaling(source_codes[k, ~is_missing[k]], inputs[k, ~is_missing[k]], candidates)
            for k in scaled_inputs
        ]
        scaling_indices, is_float32 = np.array(matches, np.intp).reshape(-1, 2).T
        maps = cls(
            sources,
            np.take_along_axis(inputs, is_missing.argmax(axis=1)[:, None], axis=1),
            scaled_inputs,
            candidates[:, scaling_indices],
            scaled_inputs[is_float32 == 1],
            level_inputs,
            level_offsets[:-1, None],
            level_values,
        )
        return maps if np.array_equal(maps.map_codes(codes), inputs, equal_nan=True) else None

    def map_codes(self, codes: Floats) -> Floats:
        """Return the (input, row) inputs. They are arbitrary for an unseen level, coded as -1."""
        inputs = codes[self.sources]
        is_missing = np.isnan(inputs)
        inputs[is_missing] = 0
        table_indices = inputs[self.level_inputs].astype(np.intp) + self.level_offsets
        inputs[self.level_inputs] = self.level_values[table_indices]
        inputs[self.scaled_inputs] = _apply_scaling(inputs[self.scaled_inputs], self.scalings)
        inputs[self.float32_inputs] = inputs[self.float32_inputs].astype(np.float32)
        np.copyto(inputs, self.missing_values, where=is_missing)
        return inputs


def is_affine(transformer: Any) -> bool:
    """Return whether a transformer only selects columns, scales numbers or replaces NaN."""
    if isinstance(transformer, SimpleImputer):
        marker = transformer.missing_values
        return not isinstance(marker, Real) or marker != marker
    if isinstance(transformer, FunctionTransformer):
        return transformer.func is None
    scaler_types = MaxAbsScaler | MinMaxScaler | RobustScaler | StandardScaler
    return isinstance(transformer, scaler_types | SelectorMixin)


def _apply_scaling(values: Floats, scaling: Floats) -> Floats:
    shift, divisor, factor, offset = scaling
    return (values - shift) / divisor * factor + offset


def _find_scaling(values: Floats, inputs: Floats, candidates: Floats) -> tuple[int, bool]:
    """Return which candidate maps `values` to `inputs`, and whether float32 rounding follows."""
    _, rows = np.unique(values, return_index=True)
    rows = rows[:: len(rows) // _N_SCREENED_ROWS + 1]
    scaled_values = _apply_scaling(values[rows], candidates)
    is_exact = (scaled_values == inputs[rows]).all(axis=1)
    if is_exact.any():
        return int(is_exact.argmax()), False
    return int((scaled_values.astype(np.float32) == inputs[rows]).all(axis=1).argmax()), True


def _iter_scalings(steps: Iterable[Any]) -> Iterator[Floats]:
    """Yield the shift, divisor, factor and offset of each column of every scaler among `steps`."""
    for step in steps:
        if isinstance(step, MinMaxScaler):
            yield from np.transpose(np.broadcast_arrays(0, 1, step.scale_, step.min_))
        elif isinstance(step, MaxAbsScaler | RobustScaler | StandardScaler):
            shift = step.mean_ if getattr(step, "with_mean", False) else vars(step).get("center_")
            shifts = np.zeros(step.n_features_in_) if shift is None else shift
            divisors = 1 if step.scale_ is None else step.scale_
            yield from np.transpose(np.broadcast_arrays(shifts, divisors, 1, 0))
        for attribute in ("steps", "transformers_", "transformer_list"):
            yield from _iter_scalings(entry[1] for entry in getattr(step, attribute, ()))
