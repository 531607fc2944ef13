"""Replaces selected entries of a user's table, and preserves all others exactly."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from sklearn_uxai._tables.base import Table
from sklearn_uxai._tables.frames import FrameTable
from sklearn_uxai._tables.pandas_frames import PandasTable
from sklearn_uxai._typing import Indices


def compute_stacked_indices(rows: Indices, donor_rows: Indices, n_rows: int) -> Indices:
    """Return each entry's source row in a table of `n_rows` rows followed by the donors.

    An entry whose `donor_rows` is -1 comes from its original row in `rows`.
    """
    return np.where(donor_rows < 0, rows[:, None], donor_rows + n_rows)


def sample_masked_rows(table: Table, row_count: int, rng: np.random.Generator) -> Any:
    """Return native rows that each take every column from one of two random rows."""
    row_indices = rng.integers(len(table), size=(2, row_count))
    coalitions = rng.random((row_count, table.shape[1]), np.float32) < 0.5
    return table.build_masked_rows(
        row_indices[0], row_indices[1], coalitions, np.arange(table.shape[1])
    )


def replace_entries(table: Table, donors: Table, donor_rows: Indices) -> Any:
    """Return native rows whose entry (i, j) comes from donor `donor_rows[i, j]`, if not -1."""
    source_rows = compute_stacked_indices(np.arange(len(table)), donor_rows, len(table))
    stacked_table = donors.convert_table(table).stack_rows(donors)
    edited_rows = table.convert_table(stacked_table.compose_rows(source_rows, {})).native
    if not isinstance(table, FrameTable):
        return edited_rows
    # Stacking may upcast a column that is cleared in the donors, so copy only the changed columns.
    changed_columns = np.flatnonzero((donor_rows >= 0).any(axis=0)).tolist()
    if isinstance(table, PandasTable):
        frame = table.native.copy()
        for j in changed_columns:
            frame.isetitem(j, edited_rows.iloc[:, j].set_axis(frame.index))
        return frame
    columns = [nw.from_native(edited_rows, eager_only=True)[:, j] for j in changed_columns]
    return nw.from_native(table.native, eager_only=True).with_columns(columns).to_native()
