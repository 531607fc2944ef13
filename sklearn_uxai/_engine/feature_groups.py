"""Resolves `feature_groups` into the features that are the players of the game."""

import reprlib
from collections.abc import Mapping, Sequence
from copy import deepcopy
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._statistics.association import compute_column_basis, find_associated_sets
from sklearn_uxai._tables import Table
from sklearn_uxai._tables.profile import ColumnProfile
from sklearn_uxai._typing import Indices

# "auto" measures the association of every pair of columns, which takes quadratic time and memory.
_MAX_AUTO_COLUMNS = 2000
# Enough rows to estimate a strong association, with a sampling error of about 1 / sqrt(4000).
# tests/summaries/test_selector.py checks the groups that are found with fewer rows.
_MAX_ASSOCIATION_ROWS = 4000
# The columns of a group whose values a result keeps. They take about as much memory as the group's
# values for the default members, where all pixels or terms of a group could take far more.
_MAX_STORED_GROUP_COLUMNS = 32


def resolve_column_names(
    table: Table, feature_names: Any, layout_names: list[str] | None
) -> list[Any]:
    """Return a frame's labels, or else `feature_names`, `layout_names` or default names."""
    if feature_names is None:
        return table.names or layout_names or [f"x{j}" for j in range(table.shape[1])]
    names = np.ravel(np.asarray(feature_names, object)).tolist()
    if table.names and names != table.names:
        raise ValueError(
            "feature_names is for arrays, since a frame's features are named by its columns. Got "
            f"feature_names={reprlib.repr(names)} for the columns {reprlib.repr(table.names)}."
        )
    if not len(names) == len(set(names)) == table.shape[1]:
        raise ValueError(
            f"feature_names must have a distinct name for each of the {table.shape[1]} columns, "
            f"but has {len(names)} names, {len(set(names))} of them distinct."
        )
    return names


def resolve_feature_groups(
    feature_groups: Any, table: Table, profile: ColumnProfile, column_names: list[Any]
) -> dict[Any, Any]:
    """Return a copy of `feature_groups`, or for "auto" or a number, the associated columns."""
    if isinstance(feature_groups, str) and feature_groups == "auto":
        return _find_associated_groups(table, profile, column_names, feature_groups)
    if isinstance(feature_groups, Real) and not isinstance(feature_groups, bool):
        if not 0 < float(feature_groups) < 1:
            raise ValueError(
                "A numeric feature_groups is a threshold that must be strictly between 0 and "
                f"1, got feature_groups={feature_groups!r}."
            )
        return _find_associated_groups(table, profile, column_names, float(feature_groups))
    if feature_groups is not None and not isinstance(feature_groups, Mapping):
        raise TypeError(
            "feature_groups must be 'auto', an association between 0 and 1, or map names to "
            f"columns, but is {feature_groups!r}."
        )
    return deepcopy(dict(feature_groups or {}))


def _find_associated_groups(
    table: Table, profile: ColumnProfile, column_names: list[Any], threshold: str | float
) -> dict[str, list[Any]]:
    if len(column_names) > _MAX_AUTO_COLUMNS:
        raise ValueError(
            f"feature_groups={threshold!r} takes at most {_MAX_AUTO_COLUMNS:,} columns, but X has "
            f"{len(column_names):,}. Pass the groups as a dict."
        )
    rows = table.take(np.random.default_rng(0).permutation(len(table))[:_MAX_ASSOCIATION_ROWS])
    bases = [
        compute_column_basis(profile.encode_column(rows, j), j in profile.levels)
        for j in range(len(column_names))
    ]
    groups = {}
    min_association = None if isinstance(threshold, str) else threshold
    for column_indices in find_associated_sets(bases, min_association):
        names = [column_names[j] for j in column_indices]
        suffix = str(names[1]) if len(names) == 2 else f"{len(names) - 1} more"
        groups[f"{names[0]!s} + {suffix}"] = names
    return groups


def map_columns_to_features(
    groups: Mapping[Any, Any], column_labels: Sequence[Any]
) -> tuple[Indices, NDArray[np.object_]]:
    """Return the feature index of each column, and the names of the features.

    Features are ordered by their first columns. A column outside all `groups` is one feature.
    """
    index_by_label = {label: j for j, label in enumerate(column_labels)}
    column_names = [str(label) for label in index_by_label]
    first_columns = np.arange(len(column_names))  # of the feature that each column belongs to
    name_by_first_column = list(column_names)
    group_by_column: dict[int, Any] = {}
    for group_name, columns in groups.items():
        keys = [columns] if isinstance(columns, str | Integral) else columns
        column_indices = [_get_column_index(key, index_by_label, group_name) for key in keys]
        if not column_indices:
            raise ValueError(f"feature_groups[{group_name!r}] has no columns.")
        for j in column_indices:
            if group_by_column.setdefault(j, group_name) != group_name:
                raise ValueError(
                    f"feature_groups has the column {column_names[j]!r} in two feature groups: "
                    f"{group_by_column[j]!r} and {group_name!r}."
                )
        first_columns[column_indices] = min(column_indices)
        name_by_first_column[min(column_indices)] = str(group_name)
    feature_columns, column_to_feature = np.unique(first_columns, return_inverse=True)
    feature_names = np.array(name_by_first_column, object)[feature_columns]
    for group_name in map(str, groups):
        if (feature_names == group_name).sum() > 1:
            raise ValueError(f"feature_groups[{group_name!r}] has the name of a column outside it.")
    return column_to_feature, feature_names


def select_stored_group_columns(
    column_to_feature: Indices, ignored_columns: Indices | None = None
) -> Indices:
    """Return the columns in groups whose values a result keeps, ordered by group."""
    group_sizes = np.bincount(column_to_feature)
    if len(group_sizes) == len(column_to_feature):
        return column_to_feature[:0]
    is_stored = group_sizes[column_to_feature] > 1
    if ignored_columns is not None:
        is_stored[ignored_columns] = False
    columns = np.flatnonzero(is_stored)
    columns = columns[np.argsort(column_to_feature[columns], kind="stable")]
    features = column_to_feature[columns]
    indices_in_group = np.arange(len(columns)) - np.searchsorted(features, features)
    return columns[indices_in_group < _MAX_STORED_GROUP_COLUMNS]


def find_column(key: Any, index_by_label: Mapping[Any, int]) -> int | None:
    """Return the index of the column whose label or index is `key`, or None if there is none."""
    if isinstance(key, bool | np.bool_):  # the entries of a mask would equal 0 and 1
        return None
    if key in index_by_label:
        return index_by_label[key]
    return int(key) if isinstance(key, Integral) and 0 <= int(key) < len(index_by_label) else None


def _get_column_index(key: Any, index_by_label: dict[Any, int], group_name: Any) -> int:
    column_index = find_column(key, index_by_label)
    if column_index is None:
        raise ValueError(f"feature_groups[{group_name!r}] has {key!r}, which is not a column of X.")
    return column_index
