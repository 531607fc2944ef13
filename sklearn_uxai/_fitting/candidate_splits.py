"""Splits the rows on which candidates are compared: into folds, and into a set to explain."""

import warnings
from copy import deepcopy
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, check_cv
from sklearn.utils import _safe_indexing, assert_all_finite, indexable
from sklearn.utils.multiclass import check_classification_targets

from sklearn_uxai._ensemble.fit_params import check_row_weights, is_class_weighting
from sklearn_uxai._ensemble.sampling_units import encode_groups, find_sampling_units
from sklearn_uxai._models.training import seed_model
from sklearn_uxai._statistics.importance import MIN_UNITS, RowSample
from sklearn_uxai._tables.base import replace_missing_markers
from sklearn_uxai._typing import Floats, Indices

# At most one sampling unit in this many is held out, as in five-fold cross-validation.
_UNITS_PER_HELD_OUT_UNIT = 5
# With fewer rows, too few would be held out for an importance to have an interval.
_MIN_ROWS = _UNITS_PER_HELD_OUT_UNIT * MIN_UNITS


class Split(NamedTuple):
    """The indices of a split's training rows and test rows."""

    train: Indices
    test: Indices


class LabeledRows(NamedTuple):
    """The validated rows of `compare_models`, with everything that has an entry for each."""

    X: Any
    y: NDArray[Any]
    groups: NDArray[Any] | None
    sample_weight: Floats | None
    classes: NDArray[Any] | None

    @classmethod
    def from_params(
        cls, X: Any, y: Any, groups: Any, sample_weight: Any, has_classes: bool
    ) -> Self:
        """Validate the arguments, or raise."""
        if y is None:
            raise ValueError("compare_models requires y to be passed, but the target y is None.")
        X, y, groups = indexable(X, y, groups)
        y = np.asarray(y)
        if y.shape[1:] == (1,):
            y = y[:, 0]
        if len(y) < _MIN_ROWS:
            raise ValueError(
                f"X has too few rows: compare_models needs at least {_MIN_ROWS}, got {len(y)}."
            )
        if y.dtype == object and any(label is None for label in replace_missing_markers(y).flat):
            raise ValueError("y has missing values. Drop those rows.")
        assert_all_finite(y, input_name="y")
        if has_classes:
            check_classification_targets(y)
            if y.ndim > 1:
                raise ValueError(
                    f"y must be a 1d array of labels, but has shape {y.shape}. Compare the "
                    "candidates on one column at a time."
                )
        if sample_weight is not None:
            sample_weight = check_row_weights(sample_weight, "sample_weight", len(y))
        groups = None if groups is None else np.asarray(groups)
        return cls(X, y, groups, sample_weight, np.unique(y) if has_classes else None)

    def take_rows(self, indices: Indices) -> Self:
        """Return a copy of some rows, with the classes of all."""
        return self._replace(
            X=_safe_indexing(self.X, indices),
            y=self.y[indices],
            groups=None if self.groups is None else self.groups[indices],
            sample_weight=None if self.sample_weight is None else self.sample_weight[indices],
        )

    @property
    def weight_params(self) -> dict[str, Any]:
        """The `sample_weight` argument of a fit or a scorer, unless there are no weights."""
        return {} if self.sample_weight is None else {"sample_weight": self.sample_weight}

    @property
    def numeric_targets(self) -> Floats:
        """The targets as (row, output) floats, with an indicator for each class."""
        targets = self.y.reshape(len(self.y), -1)
        return (targets if self.classes is None else targets == self.classes).astype(np.float64)

    @property
    def population_weights(self) -> Floats:
        """The rows' weights, unless they only balance the classes, as for a background."""
        balances_classes = self.classes is not None and is_class_weighting(
            self.sample_weight, self.y
        )
        if self.sample_weight is None or balances_classes:
            return np.ones(len(self.y))
        return self.sample_weight


def find_unit_indices(data: LabeledRows, block_size: int | str) -> Indices:
    """Return each row's sampling unit, as an ensemble finds them, or raise if there are few."""
    first_output: NDArray[Any]
    if data.classes is None:
        first_output = data.numeric_targets[:, 0]
    else:
        first_output = np.searchsorted(data.classes, data.y)
    units = find_sampling_units(data.X, first_output, data.groups, block_size)
    unit_count = int(units.unit_indices.max()) + 1
    if unit_count < MIN_UNITS:
        remedy = " Pass block_size=1 if the rows are independent." * (data.groups is None)
        raise ValueError(
            f"compare_models needs at least {MIN_UNITS} independent {units.unit_type}, but X has "
            f"{unit_count}.{remedy}"
        )
    return units.unit_indices


def create_splits(cv: Any, data: LabeledRows, rng: np.random.Generator) -> list[Split]:
    """Return the splits of `cv`, or raise unless there are several that keep groups whole."""
    has_classes = data.classes is not None
    if data.groups is not None and (cv is None or isinstance(cv, Integral)):
        splitter_type = StratifiedGroupKFold if has_classes else GroupKFold
        cv = splitter_type() if cv is None else splitter_type(cv)
    # A copy, because splitting advances a `RandomState`, and seeding sets an attribute.
    splitter = deepcopy(check_cv(cv, data.y, classifier=has_classes))
    seed_model(splitter, rng, overwrite=False)
    row_indices = np.arange(len(data.y))
    with warnings.catch_warnings():
        # The splits themselves are checked below.
        warnings.filterwarnings("ignore", "The groups parameter is ignored")
        splits = [
            Split(row_indices[train], row_indices[test])
            for train, test in splitter.split(data.X, data.y, data.groups)
        ]
    if len(splits) < 2:
        raise ValueError(
            f"cv must give at least 2 splits for a standard error, but {splitter!r} gives "
            f"{len(splits)}."
        )
    if data.groups is not None:
        group_codes = encode_groups(data.groups)
        for split_index, (train, test) in enumerate(splits):
            if len(shared_codes := np.intersect1d(group_codes[train], group_codes[test])):
                raise ValueError(
                    f"cv must keep groups whole, but split {split_index} has {len(shared_codes):,} "
                    "of them in both its training and its test rows. Pass an integer, or a "
                    "splitter such as GroupKFold."
                )
    return splits


def hold_out_rows(
    data: LabeledRows, unit_indices: Indices, max_rows: int, rng: np.random.Generator
) -> Split:
    """Hold out whole sampling units at random, and sample up to `max_rows` of their rows.

    The folds are not used for this: a test fold of ordered rows would not represent the others.
    """
    is_weighted = data.population_weights > 0
    units = rng.permutation(np.unique(unit_indices[is_weighted]))
    held_out_count = min(max_rows, max(len(units) // _UNITS_PER_HELD_OUT_UNIT, 1))
    for label in () if data.classes is None else data.classes:
        # One unit of each class stays, so that the members know every class.
        class_units = units[np.isin(units, unit_indices[data.y == label])]
        units = units[~np.isin(units, class_units[-1:])]
    is_held_out = np.isin(unit_indices, units[:held_out_count])
    explained_indices = rng.permutation(np.flatnonzero(is_held_out & is_weighted))[:max_rows]
    return Split(np.flatnonzero(~is_held_out), np.sort(explained_indices))


def create_weighted_sample(data: LabeledRows, unit_indices: Indices, indices: Indices) -> RowSample:
    """Return the normalized weights and the sampling units of the rows at `indices`."""
    weights = data.population_weights[indices]
    _, units = np.unique(unit_indices[indices], return_inverse=True)
    return RowSample(weights / weights.sum(), units)
