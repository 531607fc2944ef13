"""The inputs on which every member's extracted model is known to match the member.

A row is *familiar* if its values are like the background's. For such a row the extracted models
stand in for the members, and most members and their encoders are not called.
"""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from sklearn_uxai._game.column_maps import ColumnMaps, is_affine
from sklearn_uxai._game.encoding import Encoding
from sklearn_uxai._models.pipelines import trace_columns
from sklearn_uxai._tables import Table
from sklearn_uxai._tables.profile import ColumnProfile
from sklearn_uxai._typing import Floats, Indices

# An encoder may treat a numeric column with up to this many values as categories.
_MAX_NUMERIC_LEVELS = 64
# Bounds the maps' lookup tables, which grow with the square of a one-hot encoding's width.
_MAX_MAPPED_INPUTS = 512
# These verify numbers beyond the background's ranges, about as densely as 100 rows do within them.
_N_EXTREME_ROWS = 128


class VerifiedInputs(NamedTuple):
    """The background's ranges and levels, and the members' maps from those to their inputs.

    Attributes
    ----------
    profile : ColumnProfile
        A row is familiar unless it is novel in this profile.
    column_maps : dict
        The maps of the members whose encoders need not run, by index.
    """

    profile: ColumnProfile
    column_maps: dict[int, ColumnMaps]

    @classmethod
    def from_background(cls, rows: Table, has_encoders: bool) -> Self:
        """Profile the background `rows`. The result has no maps yet."""
        profile = ColumnProfile.from_table(rows)
        if has_encoders and rows.shape[1] <= _MAX_MAPPED_INPUTS:
            codes = np.sort(profile.encode_table(rows), axis=0)
            level_counts = 1 + np.count_nonzero(np.diff(codes, axis=0) > 0, axis=0)
            is_discrete = level_counts <= min(_MAX_NUMERIC_LEVELS, np.sqrt(len(rows)))
            is_discrete &= [rows.get_column(j).dtype == float for j in range(rows.shape[1])]
            profile = ColumnProfile.from_table(rows, np.flatnonzero(is_discrete).tolist())
        return cls(profile, {})

    def widen_ranges(self, rows: Table) -> tuple[Self, Table | None]:
        """Extend numeric ranges by their length on each side, and return rows that cover that.

        They are some of the background's `rows`, with half of their numbers replaced.
        """
        profile = self.profile
        lengths = profile.high - profile.low
        is_widened = (lengths > 0) & np.isfinite(lengths)
        is_widened[list(profile.levels)] = False
        source_rows = np.arange(_N_EXTREME_ROWS) * len(rows) // _N_EXTREME_ROWS
        sample = rows.take(source_rows)
        rng = np.random.default_rng(0)
        offsets = np.linspace(-1, 1, _N_EXTREME_ROWS // 2)
        columns = {}
        for j in np.flatnonzero(is_widened).tolist():
            values = sample.get_column(j).copy()
            is_widened[j] = values.dtype == float
            if is_widened[j]:
                ends = np.where(offsets < 0, profile.low[j], profile.high[j])
                values[rng.permutation(len(values))[: len(offsets)]] = ends + offsets * lengths[j]
                columns[j] = values
        if not columns:
            return self, None
        margins = np.where(is_widened, lengths, 0)
        wider_profile = replace(profile, low=profile.low - margins, high=profile.high + margins)
        extreme_rows = rows.compose_rows(np.tile(source_rows[:, None], rows.shape[1]), columns)
        return self._replace(profile=wider_profile), extreme_rows

    def create_maps(
        self, rows: Table, codes: Floats, encoding: Encoding, columns: Indices, inputs: Any
    ) -> ColumnMaps | None:
        """Return the maps from the `codes` of `rows` to `inputs`, which are encoded `columns`."""
        if len(columns) > _MAX_MAPPED_INPUTS:
            return None
        has_levels = np.isin(np.arange(rows.shape[1]), list(self.profile.levels))
        # Examples cannot show that a step treats no other number specially, as a missing marker.
        is_mappable = np.ones(rows.shape[1], bool)

        def exclude_columns(transformer: Any, source_columns: Indices) -> None:
            if not is_affine(transformer):
                is_mappable[source_columns] = has_levels[source_columns]

        sources: Indices | None = np.arange(rows.shape[1])
        names = rows.names
        for step in encoding.encoders:
            if sources is not None:  # None if a step combines the columns of a feature group
                sources = trace_columns(step, sources, names, exclude_columns)
            names = None
        if sources is None or not is_mappable[sources[columns]].all():
            return None
        return ColumnMaps.from_examples(
            codes, has_levels, sources[columns], to_dense_input(inputs), encoding.encoders
        )


def to_dense_input(extracted_input: Any) -> Floats:
    """Return the input of an extracted model as an array."""
    return extracted_input.toarray() if sparse.issparse(extracted_input) else extracted_input
