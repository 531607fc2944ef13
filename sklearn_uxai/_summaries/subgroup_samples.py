"""Chooses the sampling units of explained rows, and divides the rows into `SubgroupSample`s."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sklearn_uxai._runtime.validation import check_block_size
from sklearn_uxai._statistics.resampling import compute_effective_count
from sklearn_uxai._statistics.serial_attributions import find_max_block_size
from sklearn_uxai._statistics.subgroup_samples import (
    SubgroupSample,
    assign_blocks,
    list_subgroup_rows,
    merge_units,
)
from sklearn_uxai._typing import Floats, Indices

if TYPE_CHECKING:
    from sklearn_uxai._results.attributions import Attributions


class LabeledRows(NamedTuple):
    """A result's rows, with their weights and subgroups."""

    result: Attributions
    weights: Floats
    subgroups: Indices
    labels: Sequence[Any]
    may_change: bool = False  # whether a step or a trend is under test, and so is not dependence


def check_finite_rows(result: Attributions, name: str) -> None:
    """Raise unless `result`, which an error message calls `name`, has rows of finite values."""
    if not len(result):
        raise ValueError(f"At least 1 row is required, but {name} has no rows.")
    is_finite = np.isfinite(result.values.sum(axis=1))
    if not is_finite.all():
        raise ValueError(
            f"Attributions must be finite, but {name} has NaN or infinite values in "
            f"{np.count_nonzero(~is_finite):,} of {len(result):,} rows. Select the other rows."
        )


def create_subgroup_samples(
    row_sets: Sequence[LabeledRows], group_indices: Indices | None, block_size: Any
) -> tuple[list[SubgroupSample], str]:
    """Return the subgroups of all `row_sets` in order, and the type of their sampling units.

    `group_indices` has an entry for each row of all sets, so that a group can be in several.
    """
    units, unit_type = _select_units(row_sets, group_indices, block_size)
    is_serial = unit_type == "blocks"
    merged_units = merge_units(units, is_serial)
    total_unit_count = int(merged_units.max()) + 1
    samples = []
    first_row = 0
    for row_set in row_sets:
        for label, subgroup_rows in zip(
            row_set.labels, list_subgroup_rows(row_set.subgroups), strict=True
        ):
            rows = subgroup_rows[row_set.weights[subgroup_rows] > 0]
            if not len(rows):
                raise ValueError(
                    f"The subgroup {label!r} is empty: sample_weight is 0 for all of its rows."
                )
            weights = row_set.weights[rows] / row_set.weights[rows].sum()
            subgroup_units = units[first_row + rows]
            sample = SubgroupSample(
                rows=rows,
                weights=weights,
                units=merged_units[first_row + rows],
                total_unit_count=total_unit_count,
                n_units=compute_effective_count(subgroup_units - subgroup_units.min(), weights),
                is_serial=is_serial,
            )
            samples.append(sample)
        first_row += len(row_set.result)
    return samples, unit_type


def _select_units(
    row_sets: Sequence[LabeledRows], group_indices: Indices | None, block_size: Any
) -> tuple[Indices, str]:
    """Return the sampling unit of each row of all sets, and the type of those units."""
    check_block_size(block_size)
    is_auto = block_size == "auto"
    if group_indices is not None:
        if not is_auto and block_size > 1:
            raise ValueError(
                f"Pass either groups or block_size, got groups and block_size={block_size}."
            )
        return group_indices, "groups"
    row_indices = np.arange(sum(len(row_set.result) for row_set in row_sets))
    if not is_auto:
        return row_indices // block_size, "rows" if block_size == 1 else "blocks"
    max_block_size = max(
        find_max_block_size(x.result.values, x.subgroups, x.may_change) for x in row_sets
    )
    # The test can miss a weak dependence that the training rows, with their targets, showed.
    if not max_block_size and row_sets[0].result.retraining.unit_type == "blocks":
        max_block_size = len(row_indices)
    if not max_block_size:
        return row_indices, "rows"
    offsets = np.cumsum([0, *(len(row_set.labels) for row_set in row_sets[:-1])])
    subgroups = [x.subgroups + offset for x, offset in zip(row_sets, offsets, strict=True)]
    return assign_blocks(np.concatenate(subgroups), max_block_size), "blocks"


def compute_subgroup_means(values: Floats, samples: Sequence[SubgroupSample]) -> Floats:
    """Return each sample's weighted mean of `values`, which have one entry per row."""
    return np.array([sample.weights @ values[sample.rows] for sample in samples])
