"""The model that an ensemble uses when `estimator` is None."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr
from sklearn import get_config
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.pipeline import Pipeline

from sklearn_uxai._models.column_encoder import ColumnEncoder
from sklearn_uxai._tables import as_table
from sklearn_uxai._tables.profile import ColumnProfile
from sklearn_uxai._typing import Indices

# The next three decide when integer labels are rejected as a regression target.
# tests/models/test_output_types.py checks cases on both sides.

# Up to this many numeric labels are plausible classes, even if they are ordered, as ratings are.
_MAX_ORDINAL_CLASSES = 10
# Bounds the probability that arbitrary class codes are mistaken for a regression target.
_TREND_SIGNIFICANCE = 1e-3
# A regression target's tails have values that occur once; with this many, classes are implausible.
_MIN_SINGLETON_CLASSES = 3

# Bounds the columns that are tested for a trend, and so the time for wide data.
_MAX_TREND_COLUMNS = 200
# scikit-learn's default, which is then scaled to the subsample.
# tests/estimators/test_dependent_rows.py checks that members still split on a rare feature.
_DEFAULT_MIN_SAMPLES_LEAF = 20
# On a small training set, leaves shrink so that a tree can still have this many.
# tests/estimators/test_ensembles.py checks a fit on 40 rows.
_MIN_LEAF_COUNT = 10


def create_default_model(*, is_classifier: bool) -> Pipeline:
    """Return histogram gradient boosting after an encoder that accepts any columns."""
    model_class = HistGradientBoostingClassifier if is_classifier else HistGradientBoostingRegressor
    # Early stopping would hold out a stratified split, which a rare class cannot supply.
    model = model_class(early_stopping=False)
    if get_config()["enable_metadata_routing"]:
        model.set_fit_request(sample_weight=True)
    return Pipeline([("encoder", ColumnEncoder()), ("model", model)])


def check_default_classes(X: Any, class_codes: Indices, classes: NDArray[Any]) -> None:
    """Raise if the default classifier receives an integer-valued regression target."""
    if classes.dtype.kind not in "iuf" or len(classes) <= _MAX_ORDINAL_CLASSES:
        return
    singleton_count = np.count_nonzero(np.bincount(class_codes) == 1)
    if singleton_count >= _MIN_SINGLETON_CLASSES or _has_trend_over_classes(X, class_codes):
        raise ValueError(
            f"y looks like a regression target: it has {len(classes):,} distinct integers from "
            f"{classes[0]:g} to {classes[-1]:g}, but estimator=None is a classifier. Use "
            "UncertainEnsembleRegressor(). If they are classes, pass y as strings."
        )


def _has_trend_over_classes(X: Any, class_codes: Indices) -> bool:
    """Return whether some column's class means are significantly correlated with the label."""
    table = as_table(X)
    profile = ColumnProfile.from_table(table)
    counts = np.bincount(class_codes)
    column_count = min(table.shape[1], _MAX_TREND_COLUMNS)
    columns = (np.nan_to_num(profile.encode_column(table, j)) for j in range(column_count))
    with np.errstate(all="ignore"):  # a constant column has no correlation
        class_means = [np.bincount(class_codes, column) / counts for column in columns]
        correlations = np.corrcoef(np.arange(len(counts)), class_means)[0, 1:]
        correlation = np.abs(np.nan_to_num(correlations)).max()
        t_statistic = correlation * np.sqrt((len(counts) - 2) / (1 - correlation**2))
    return bool(2 * column_count * stdtr(len(counts) - 2, -t_statistic) < _TREND_SIGNIFICANCE)


def adapt_default_model(model: Pipeline, X: Any, fraction: float) -> Pipeline:
    """Set the default model's categorical columns, and scale its leaf size by `fraction`.

    With the default leaf size, a member could not split on a rare binary feature that a fit on all
    rows uses.
    """
    table = as_table(X)
    categorical_columns = list(ColumnProfile.from_table(table).levels)
    full_leaf_size = min(_DEFAULT_MIN_SAMPLES_LEAF, len(table) / _MIN_LEAF_COUNT)
    return model.set_params(
        encoder__labelled=categorical_columns,
        model__categorical_features=categorical_columns or None,
        model__min_samples_leaf=max(1, round(fraction * full_leaf_size)),
    )
