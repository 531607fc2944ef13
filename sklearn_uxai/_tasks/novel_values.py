"""Finds the values for which rows are flagged as novel."""

from typing import NamedTuple

import numpy as np

from sklearn_uxai._engine.schema import InputSchema
from sklearn_uxai._tables import Table
from sklearn_uxai._tables.profile import ColumnProfile
from sklearn_uxai._typing import Floats, Mask


class NovelValues(NamedTuple):
    """The fields of `Attributions` with the same names."""

    novel_features: Mask
    training_ranges: Floats


def find_novel_values(
    schema: InputSchema, profile: ColumnProfile, rows: Table, is_novel: Mask
) -> NovelValues:
    """Mark the novel (row, feature) entries, and return the ranges that their numbers exceed.

    The ends of a range are values of training rows, so a result keeps only those that it needs.
    """
    novel_features = np.zeros((len(rows), schema.n_features), bool)
    training_ranges = np.full((schema.n_features, 2), np.nan)
    if not np.count_nonzero(is_novel):
        return NovelValues(novel_features, training_ranges)
    novel_rows = np.flatnonzero(is_novel)
    codes = profile.encode_table(rows.take(novel_rows))
    row_indices, columns = np.nonzero(~profile.mark_known_codes(codes))
    features = schema.column_to_feature[columns]
    novel_features[novel_rows[row_indices], features] = True
    if schema.training_ranges is not None:
        is_single_column = np.bincount(schema.column_to_feature)[features] == 1
        needs_range = is_single_column & ~np.isnan(codes[row_indices, columns])
        training_ranges[features[needs_range]] = schema.training_ranges[columns[needs_range]]
    return NovelValues(novel_features, training_ranges)
