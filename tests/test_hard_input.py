"""Any table gives the enumerated values, or raises the same exception type as the model."""

from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lightgbm import LGBMClassifier
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier

from sklearn_uxai import ExplanationUncertainty, StableRanker, UncertainEnsembleClassifier
from tests.reference import enumerate_shapley_values, make_output_function

N_ROWS = 60
DETERMINISTIC_SETTINGS = settings(deadline=None, derandomize=True, database=None)
pytestmark = pytest.mark.filterwarnings("ignore")


def add_missing_values(rng, values):
    return pd.Series(values).where(rng.random(N_ROWS) > 0.2)


NUMERIC_COLUMNS = {
    "float64": lambda rng: rng.normal(size=N_ROWS),
    "duplicate": lambda rng: np.arange(N_ROWS) % 7.0,
    "constant": lambda rng: np.ones(N_ROWS),
    "all missing": lambda rng: np.full(N_ROWS, np.nan),
    "missing values": lambda rng: add_missing_values(rng, rng.normal(size=N_ROWS)),
    "infinite": lambda rng: rng.choice([-np.inf, 0, 1, np.inf], N_ROWS),
    "large integers": lambda rng: rng.integers(2**60, size=N_ROWS),
    "small integers": lambda rng: rng.integers(5, size=N_ROWS, dtype=np.uint8),
    "float32": lambda rng: rng.normal(size=N_ROWS).astype(np.float32),
    "boolean": lambda rng: rng.random(N_ROWS) < 0.5,
    "nullable": lambda rng: add_missing_values(rng, rng.integers(5, size=N_ROWS)).astype("Int32"),
    "nullable boolean": lambda rng: add_missing_values(rng, rng.integers(2, size=N_ROWS)).astype(
        "boolean"
    ),
    "arrow": lambda rng: add_missing_values(rng, rng.normal(size=N_ROWS)).astype("double[pyarrow]"),
}
NON_NUMERIC_COLUMNS = {
    "strings": lambda rng: add_missing_values(rng, rng.choice(list("abc"), N_ROWS)),
    "unique strings": lambda rng: [f"id{i}" for i in range(N_ROWS)],
    "categories": lambda rng: add_missing_values(rng, rng.choice(list("abc"), N_ROWS)).astype(
        "category"
    ),
    "arrow strings": lambda rng: add_missing_values(rng, rng.choice(list("abc"), N_ROWS)).astype(
        "string[pyarrow]"
    ),
    "timestamps": lambda rng: add_missing_values(
        rng, pd.to_datetime(rng.integers(9, size=N_ROWS), unit="D", utc=True)
    ),
    "durations": lambda rng: add_missing_values(
        rng, pd.to_timedelta(rng.integers(9, size=N_ROWS), unit="h")
    ),
}
INDEXES = [range(N_ROWS), [0] * N_ROWS, pd.MultiIndex.from_product([range(6), list("abcdefghij")])]
MODELS = [
    RandomForestClassifier(3),
    HistGradientBoostingRegressor(max_iter=4, min_samples_leaf=3),
    XGBClassifier(n_estimators=4),
    LGBMClassifier(n_estimators=4, min_child_samples=3, verbose=-1),
    make_pipeline(SimpleImputer(), LogisticRegression()),
    make_pipeline(SimpleImputer(), MLPClassifier((4,), max_iter=5)),
    make_pipeline(
        SimpleImputer(),
        KNeighborsRegressor(N_ROWS - 10, weights=lambda distances: 1 / (1 + distances)),
    ),
]


@st.composite
def draw_table(draw, column_factories):
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    column_types = draw(st.lists(st.sampled_from(list(column_factories)), min_size=1, max_size=4))
    X = pd.DataFrame(
        {9 - j: column_factories[column_type](rng) for j, column_type in enumerate(column_types)}
    )
    X = X.set_axis(draw(st.sampled_from(INDEXES)))
    if draw(st.booleans()):
        X = X.add_prefix("c")
    return X, np.arange(N_ROWS) % 7 // 4


def assert_equals_enumeration(estimator, X, y, n_rows):
    """Fit without the last 3 rows, which may have unseen values, and explain the last `n_rows`."""
    X_original = deepcopy(X)
    rows = X[N_ROWS - n_rows :]
    result = estimator.fit(X[:-3], y[:-3]).explain(rows)
    expected = enumerate_shapley_values(
        make_output_function(estimator), rows, estimator.background_
    )
    np.testing.assert_allclose(result.values, expected, atol=1e-6 * max(1, np.abs(expected).max()))
    pd.testing.assert_frame_equal(pd.DataFrame(X), pd.DataFrame(X_original))


@settings(DETERMINISTIC_SETTINGS, max_examples=150)
@given(draw_table(NUMERIC_COLUMNS), st.sampled_from(MODELS), st.sampled_from([1, 3]), st.booleans())
def test_numeric_table_equals_enumeration_or_raises_like_model(table, model, n_rows, is_array):
    X, y = table
    if is_array:
        X = X.astype("Float64").to_numpy(float, na_value=np.nan).repeat(2, axis=1)[:, ::2]
        X.flags.writeable = False
    estimator = ExplanationUncertainty([model], background=6, random_state=0)
    try:
        clone(model).fit(X[:-3], y[:-3]).predict(X)
    except (ValueError, TypeError) as error:
        with pytest.raises(type(error)):
            assert_equals_enumeration(estimator, X, y, n_rows=3)
    else:
        assert_equals_enumeration(estimator, X, y, n_rows)


@pytest.mark.slow
@settings(DETERMINISTIC_SETTINGS, max_examples=50)
@given(
    draw_table(NUMERIC_COLUMNS | NON_NUMERIC_COLUMNS),
    st.sampled_from([1, 3]),
    st.sampled_from([ExplanationUncertainty, StableRanker]),
)
def test_default_model_equals_enumeration_for_any_column_types(table, n_rows, estimator_class):
    ensemble = UncertainEnsembleClassifier(n_estimators=2, max_samples=0.8)
    assert_equals_enumeration(
        estimator_class(ensemble, background=6, random_state=0), *table, n_rows
    )
