import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeRegressor

from sklearn_uxai import ExplanationUncertainty, StableSelector, UncertainEnsembleClassifier
from tests.datasets import make_numeric_data, make_people_frame
from tests.populations import draw_rows_with_null_features

TREE = DecisionTreeRegressor(min_samples_leaf=5)


@pytest.mark.parametrize(
    ("model", "design", "min_true_positives"),
    [
        (Ridge(), "correlated", 4),
        (Ridge(), "grouped", 2.5),
        (TREE, "all useless", 0),
        (TREE, "grouped", 1),
    ],
)
def test_selector_controls_false_discovery_rate_and_selects_informative_features(
    model, design, min_true_positives
):
    false_discovery_proportions = []
    true_positive_counts = []
    for seed in range(15):
        rng = np.random.default_rng(seed)
        X, y, is_informative, fit_params = draw_rows_with_null_features(rng, design, "regression")
        selector = StableSelector(model, n_estimators=10, random_state=seed)
        is_selected = selector.fit(X.to_numpy(), y, **fit_params).get_support()
        false_discovery_proportions.append(
            (is_selected & ~is_informative).sum() / max(is_selected.sum(), 1)
        )
        true_positive_counts.append((is_selected & is_informative).sum())
    assert np.mean(false_discovery_proportions) <= 0.1
    assert np.mean(true_positive_counts) >= min_true_positives


@pytest.mark.parametrize("container", [pd.DataFrame, pl.from_pandas])
def test_transform_preserves_frame_type_and_selected_columns(container):
    X, y = make_people_frame(800)
    X = container(
        X.assign(noise=np.arange(800) * 0.618 % 1).astype({"job": "category", "town": "category"})
    )
    model = HistGradientBoostingClassifier(max_iter=20, categorical_features="from_dtype")
    selector = StableSelector(model, n_estimators=8, random_state=0).fit(X, y)
    X_selected = pickle.loads(pickle.dumps(selector)).transform(X)
    assert {"age", "job"} <= set(X_selected.columns) <= {"age", "job", "hours", "town"}
    assert X_selected.equals(X[list(selector.get_feature_names_out())])
    assert selector.feature_importances_[:2].min() > selector.feature_importances_[-1]


@pytest.mark.parametrize("model", [LogisticRegression(), GaussianNB(), LinearSVC()])
@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_selector_supports_any_classifier_in_grid_search(model, task):
    X, y = make_numeric_data(task, n_rows=500, n_features=2)
    X = np.column_stack([X, np.random.default_rng(1).normal(size=(500, 4))])
    pipeline = make_pipeline(StableSelector(model, n_estimators=6, random_state=0), GaussianNB())
    search = GridSearchCV(pipeline, {"stableselector__fdr": [0.01, 0.05]}, cv=2).fit(X, y)
    assert list(search.best_estimator_[0].get_support(indices=True)) == [0, 1]


@pytest.mark.slow
def test_selector_recovers_informative_features_among_500_columns():
    X, y, is_informative, _ = draw_rows_with_null_features(
        np.random.default_rng(0), "independent", "regression", 2000, 500
    )
    is_selected = StableSelector(Ridge(), n_estimators=8, random_state=0).fit(X, y).get_support()
    np.testing.assert_array_equal(is_selected, is_informative)


def test_duplicate_columns_are_selected_only_when_grouped():
    X, y = make_numeric_data("regression", n_features=2)
    X = X[:, [0, 1, 0]]
    assert list(StableSelector(Ridge(), random_state=0).fit(X, y).get_support()) == [0, 1, 0]
    assert (
        StableSelector(Ridge(), feature_groups="auto", random_state=0).fit(X, y).get_support().all()
    )


def test_too_few_groups_warn_and_frozen_model_or_invalid_fdr_raises():
    X, y = make_numeric_data("regression")
    with pytest.warns(UserWarning, match="too few rows"):
        assert not StableSelector(Ridge()).fit(X, y, groups=np.arange(300) % 3).get_support().any()
    with pytest.raises(TypeError, match="can be retrained"):
        StableSelector(FrozenEstimator(Ridge().fit(X, y))).fit(X, y)
    with pytest.raises(ValueError, match="fdr"):
        StableSelector(Ridge(), fdr=10).fit(X, y)


def test_automatic_groups_improve_stability_on_breast_cancer():
    X, y = load_breast_cancer(return_X_y=True, as_frame=True)
    model = UncertainEnsembleClassifier(
        make_pipeline(StandardScaler(), LogisticRegression(C=100)), rescale_members=False
    )
    stabilities = []
    for feature_groups in (None, "auto"):
        explainer = ExplanationUncertainty(
            model, output="raw", feature_groups=feature_groups, random_state=0
        )
        stabilities.append(explainer.fit(X, y).explain(X).stability)
    assert stabilities[0] < 0.8
    assert stabilities[1] >= 0.85
    assert any({"mean radius", "mean area"} <= set(x) for x in explainer.feature_groups_.values())


@pytest.mark.parametrize("n_rows", [30, 1000])
def test_automatic_groups_merge_only_associated_features(n_rows):
    X = make_people_frame(n_rows)[0].assign(name=lambda X: X.index, constant=1)
    X[[f"x{j}" for j in range(40)]] = np.random.default_rng(1).normal(size=(n_rows, 40))
    explainer = ExplanationUncertainty(lambda X: X.age, feature_groups="auto", background=5)
    assert explainer.fit(X).feature_groups_ == {}
    X = X.assign(code=X.town.str[0], born=np.exp(-X.age / 20))
    if n_rows > 30:
        assert sorted(explainer.fit(X).feature_groups_.values()) == [
            ["age", "born"],
            ["town", "code"],
        ]
