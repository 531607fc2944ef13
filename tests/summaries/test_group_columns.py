"""Dependence of a feature group on one of its columns, and automatic groups at a threshold."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from sklearn_uxai import Attributions, ExplanationUncertainty, StableRanker, StableSelector, load

GROUPS = {"$size$": ["secret", "height", "shirt"]}


@cache
def explain_grouped_frame():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "secret": [f"canary{i}" for i in range(120)],
            "height": rng.integers(3, size=120).astype(float),
            "age": rng.normal(size=120),
            "shirt": rng.choice(["large", "small"], 120),
        }
    )
    y = 2 * X.height + (X.shirt == "large") + X.age + rng.normal(size=120)
    encoder = make_column_transformer(
        (OneHotEncoder(), ["shirt"]), ("passthrough", ["height", "age"])
    )
    explainer = ExplanationUncertainty(
        [make_pipeline(encoder, LinearRegression())], feature_groups=GROUPS, random_state=0
    )
    return explainer.fit(X, y).explain(X), X


def draw_modules(n_rows, n_features, module_size, correlation):
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(n_rows, n_features // module_size)).repeat(module_size, axis=1)
    X = np.sqrt(correlation) * factors + np.sqrt(1 - correlation) * rng.normal(size=factors.shape)
    return X, X[:, 0] + rng.normal(size=n_rows)


@pytest.mark.parametrize("column", ["height", "shirt"])
def test_group_dependence_equals_mean_attribution_by_column(column):
    result, X = explain_grouped_frame()
    expected = pd.Series(result.values[:, 0]).groupby(X[column]).mean()
    table = result.dependence("$size$", column=column)
    np.testing.assert_allclose(table.value, expected)
    assert list(table.feature_value) == list(expected.index)
    assert set(table.column) == {column}
    pd.testing.assert_frame_equal(result.dependence(column), table)
    pd.testing.assert_frame_equal(result.dependence(0, column=X[column][::-1]), table)


def test_group_plot_names_group_and_defaults_to_first_used_column():
    result, _ = explain_grouped_frame()
    ax = result.plot(feature="$size$", by="shirt", ax=Figure().subplots()).ax_
    assert ax.get_xlabel() == "height"
    assert r"“\$size\$”" in ax.get_title()
    assert [x.get_text() for x in ax.get_legend().get_texts()] == ["shirt = large", "shirt = small"]


def test_passed_column_may_hold_times():
    result, _ = explain_grouped_frame()
    days = pd.Series(pd.date_range("2024-01-01", periods=120, unit="ns"), name="day")
    table = result.dependence("$size$", column=days)
    first_rows = table.n_rows.cumsum() - table.n_rows
    assert list(table.feature_value) == list(days[first_rows + table.n_rows // 2])


def test_group_columns_follow_rows_and_exclude_ignored_columns(tmp_path):
    result, X = explain_grouped_frame()
    Attributions.concatenate([result[:50], result[50:]]).save(tmp_path / "result")
    loaded = load(tmp_path / "result")
    assert loaded.group_column_values.tolist() == X[["height", "shirt"]].to_numpy().tolist()
    assert b"canary" not in (tmp_path / "result").read_bytes() + pickle.dumps(result)


def test_large_group_keeps_32_named_columns_after_pickling():
    X, y = draw_modules(60, 40, 40, 0.1)
    names = [f"gene {j}" for j in range(40)]
    explainer = ExplanationUncertainty(
        [LinearRegression()], feature_names=names, feature_groups={"genes": names[1:]}
    )
    result = pickle.loads(pickle.dumps(explainer.fit(X, y))).explain(X)
    assert list(result.group_column_names) == names[1:33]
    np.testing.assert_array_equal(result.group_column_values, X[:, 1:33])
    assert result.dependence("genes", column=X[:, 39]).n_rows.sum() == 60


@pytest.mark.parametrize(
    ("feature", "column", "message"),
    [
        (
            "$size$",
            "secret",
            r"\['height', 'shirt'\], or a value for each row, got column='secret'",
        ),
        ("$size$", "age", "got column='age'"),
        ("$size$", [1, 2], "column must have an entry for each of the 120 rows"),
        ("age", "height", "feature='age' is a single column"),
        ("secret", None, "not one of the features"),
    ],
)
def test_invalid_dependence_column_raises(feature, column, message):
    with pytest.raises(ValueError, match=message):
        explain_grouped_frame()[0].dependence(feature, column=column)


@pytest.mark.parametrize("estimator_type", [ExplanationUncertainty, StableRanker, StableSelector])
def test_number_groups_columns_at_that_association(estimator_type):
    """Spearman's correlation within each module is 0.58."""
    X, y = draw_modules(600, 9, 3, 0.6)
    model = LinearRegression() if estimator_type is StableSelector else [LinearRegression()]
    groups = estimator_type(model, feature_groups=0.5).fit(X, y).feature_groups_
    assert list(groups.values()) == [[f"x{j + k}" for k in range(3)] for j in (0, 3, 6)]
    assert not estimator_type(model, feature_groups=0.66).fit(X, y).feature_groups_


def test_wide_data_gets_modules_and_no_chance_groups():
    explainer = ExplanationUncertainty([LinearRegression()], feature_groups=0.5)
    groups = explainer.fit(*draw_modules(150, 400, 20, 0.65)).feature_groups_
    assert [len(columns) for columns in groups.values()] == [20] * 20
    # With 30 rows, hundreds of these independent pairs have a correlation above 0.5.
    assert not explainer.fit(*draw_modules(30, 400, 1, 0.0)).feature_groups_


@pytest.mark.parametrize("feature_groups", [0, 1, -0.5, np.nan, True])
def test_invalid_association_raises(feature_groups):
    explainer = ExplanationUncertainty([LinearRegression()], feature_groups=feature_groups)
    with pytest.raises((TypeError, ValueError), match=f"between 0 and 1.*{feature_groups}"):
        explainer.fit(*draw_modules(30, 4, 2, 0.5))


def test_group_as_subgroup_label_raises_with_its_columns():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), columns=list("abc"))
    explainer = ExplanationUncertainty(LinearRegression(), feature_groups={"ab": ["a", "b"]})
    with pytest.raises(ValueError, match=r"is a feature group.*\['a', 'b'\]"):
        explainer.fit(X, X.a).explain(X).importance(by="ab")
