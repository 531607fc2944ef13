import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from joblib import parallel_config
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import d2_log_loss_score
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from sklearn_uxai import (
    ExplanationUncertainty,
    UncertainEnsembleClassifier,
    UncertainEnsembleRegressor,
)
from sklearn_uxai.explainers import SamplingShapley
from tests.datasets import make_numeric_data
from tests.reference import (
    assert_efficient,
    enumerate_shapley_values,
    explain_model,
    make_output_function,
)

BOOSTER = XGBClassifier(n_estimators=8)


def make_small_ensemble(model, **options):
    return UncertainEnsembleClassifier(model, n_estimators=3, **options)


@pytest.mark.parametrize("weighting", ["uniform", "oob"])
def test_mean_of_member_values_equals_ensemble_shapley_values(weighting):
    X, y = make_numeric_data()
    ensemble = make_small_ensemble(BOOSTER, weighting=weighting, random_state=0).fit(X, y)
    result = explain_model(ensemble, X[:5], X[5:20])
    expected = enumerate_shapley_values(make_output_function(ensemble), X[:5], X[5:20])
    np.testing.assert_allclose(result.values, expected, atol=1e-6)
    expected_variance = np.cov(
        result.member_values.reshape(3, -1).T, aweights=ensemble.weights_
    ).diagonal()
    np.testing.assert_allclose(result.member_std.ravel() ** 2, expected_variance)
    positive_probabilities = ensemble.predict_members(X[:5])[:, :, 1]
    expected_variance = np.cov(positive_probabilities.T, aweights=ensemble.weights_).diagonal()
    np.testing.assert_allclose(result.prediction_variance, expected_variance, atol=1e-7)  # float32


def test_heterogeneous_models_are_explained_on_same_features_and_output_scale():
    X, y = make_numeric_data()
    column_selector = make_column_transformer(("passthrough", [0, 2]))
    models = [RandomForestClassifier(5), BOOSTER, make_pipeline(column_selector, GaussianNB())]
    explainer = ExplanationUncertainty(models, background=15, random_state=0).fit(X, y)
    result = explainer.explain(X[:4])
    assert (result.output, result.method) == ("probability", "exact+tree_exact")
    for model, values in zip(explainer.estimator_, result.member_values, strict=True):
        expected = enumerate_shapley_values(
            make_output_function(model), X[:4], explainer.background_
        )
        np.testing.assert_allclose(values, expected, atol=1e-6)
    assert_efficient(result, explainer.predict_proba(X[:4])[:, 1])


def test_ensemble_output_averages_probabilities_not_margins():
    X = np.zeros((100, 1))
    models = [DummyClassifier().fit(X, np.arange(100) >= threshold) for threshold in (50, 1)]
    result = ExplanationUncertainty(list(map(FrozenEstimator, models))).fit(X).explain(X[:1])
    assert_efficient(result, 0.745)


def test_base_value_includes_intercept():
    X, y = make_numeric_data("regression")
    model = XGBClassifier(n_estimators=3).fit(X, y > np.quantile(y, 0.9))
    result = explain_model(model, X[:5], X)
    assert result.base_values == pytest.approx(0.1, abs=0.02)
    assert_efficient(result, model.predict_proba(X[:5])[:, 1])


def test_single_frozen_model_has_nan_member_std_and_stability():
    X, y = make_numeric_data()
    result = explain_model(GaussianNB().fit(X, y), X[:3], X[:9])
    assert np.isnan(result.member_std).all()
    assert np.isnan(result.stability)
    assert not result.uncertain.any()


def test_fitted_model_that_is_not_frozen_warns():
    X, y = make_numeric_data()
    with pytest.warns(UserWarning, match="FrozenEstimator"):
        ExplanationUncertainty(GaussianNB().fit(X, y)).fit(X, y)


def test_default_target_is_predicted_class_of_ensemble():
    X, y = make_numeric_data("multiclass")
    labels = np.array(["c", "a", "b"])[y]
    explainer = ExplanationUncertainty(
        make_small_ensemble(DecisionTreeClassifier()), random_state=0
    ).fit(X, labels)
    result = explainer.explain(X)
    np.testing.assert_array_equal(result.target, explainer.predict(X))
    assert_efficient(result, explainer.predict_proba(X).max(axis=1))


def test_new_rows_are_uncertain_above_ensemble_threshold():
    X, y = make_numeric_data(n_rows=600)
    ensemble = UncertainEnsembleClassifier(BOOSTER, n_estimators=10, random_state=0).fit(X, y)
    X, _ = make_numeric_data(n_rows=600, seed=1)
    is_uncertain = explain_model(ensemble, X, X[:5]).uncertain
    np.testing.assert_array_equal(
        is_uncertain, ensemble.predict_uncertainty(X) > ensemble.uncertainty_fence_
    )
    assert 0 < is_uncertain.mean() < 0.2


def test_model_list_threshold_is_tukey_fence_of_training_rows():
    X, y = make_numeric_data()
    result = ExplanationUncertainty([GaussianNB(), BOOSTER], background=5).fit(X, y).explain(X)
    lower_quartile, upper_quartile = np.quantile(result.prediction_variance, [0.25, 0.75])
    expected = result.prediction_variance > upper_quartile + 1.5 * (upper_quartile - lower_quartile)
    assert expected.any()
    np.testing.assert_array_equal(result.uncertain, expected)


@pytest.mark.parametrize(
    ("model", "n_features", "options"),
    [
        (BOOSTER, 8, {}),
        (BOOSTER, 8, {"explainer": "tree"}),
        (BOOSTER, 30, {}),
        (RandomForestClassifier(3), 30, {}),
        (GaussianNB(), 10, {}),
    ],
)
def test_attributions_are_independent_of_batch_pickling_and_n_jobs(model, n_features, options):
    X, y = make_numeric_data(n_features=n_features)
    global_rng_state = np.random.get_state()[1].copy()
    explainer = ExplanationUncertainty(make_small_ensemble(model), **options).fit(X, y)
    pickled_explainer = pickle.dumps(explainer)
    expected = explainer.explain(X[:40])

    def assert_matches_expected(result, rows):
        for name in ("member_values", "standard_error", "uncertain"):
            expected_field = getattr(expected[rows], name)
            np.testing.assert_allclose(getattr(result, name), expected_field, rtol=0, atol=1e-14)

    for rows in ([7], [7], np.arange(40)[::-3]):
        assert_matches_expected(explainer.explain(X[rows]), rows)
    assert_matches_expected(pickle.loads(pickled_explainer).explain(X[:40]), slice(None))
    np.testing.assert_array_equal(explainer.transform(X[:40]), expected.values)
    for backend in ("threading", "loky"):
        with parallel_config(backend):
            assert_matches_expected(explainer.set_params(n_jobs=2).explain(X[:40]), slice(None))
    np.testing.assert_array_equal(np.random.get_state()[1], global_rng_state)


def test_transform_peak_memory_is_small_multiple_of_output_size():
    X, y = make_numeric_data("regression", n_rows=200_000, n_features=10)
    explainer = ExplanationUncertainty(LinearRegression()).fit(X[:500], y[:500])
    tracemalloc.start()
    values = explainer.transform(X)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # Storing the values of every member would take 30 times values.nbytes.
    assert peak_bytes - values.nbytes < 4 * values.nbytes


def test_score_is_predictive_score_times_stability():
    X, y = make_numeric_data()
    explainer = ExplanationUncertainty(make_small_ensemble(LogisticRegression()), random_state=0)
    explainer.fit(X[:200], y[:200])
    X = X[200:]
    y = y[200:]
    weights = np.linspace(1, 3, 100)
    predictive_score = d2_log_loss_score(y, explainer.predict_proba(X), sample_weight=weights)
    assert explainer.score(X, y, weights) == pytest.approx(
        predictive_score * explainer.explain(X).stability
    )


@pytest.mark.filterwarnings("ignore:.C. was deprecated")
def test_grid_search_does_not_select_underfitted_model():
    X, y = make_numeric_data(n_rows=600)
    underfitted_models = [
        DummyClassifier(),
        DecisionTreeClassifier(max_depth=1),
        LogisticRegression(C=1e-6),
    ]
    explainer = ExplanationUncertainty(make_small_ensemble(DummyClassifier()), random_state=0)
    search = GridSearchCV(explainer, {"estimator__estimator": [*underfitted_models, BOOSTER]}, cv=3)
    assert search.fit(X, y).best_index_ == 3


def test_explainer_works_in_pipeline_grid_search_and_cross_validation():
    X, y = make_numeric_data()
    explainer = ExplanationUncertainty(
        make_small_ensemble(GaussianNB()), explainer=SamplingShapley(), background=9
    )
    explainer.set_params(random_state=0)
    grid = {"explanationuncertainty__explainer__tolerance": [0.1, 0.2]}
    search = GridSearchCV(make_pipeline(StandardScaler(), explainer), grid, cv=2).fit(X, y)
    assert search.best_score_ > 0.1
    scores = cross_validate(make_pipeline(explainer, LogisticRegression()), X, y, cv=2)
    assert scores["test_score"].min() > 0.65


def test_set_output_preserves_index_and_uses_group_names(people_dataset):
    X, y = people_dataset
    explainer = ExplanationUncertainty(
        make_small_ensemble(None), feature_groups={"work": ["job", "hours"]}
    )
    actual = explainer.set_output(transform="pandas").fit(X, y).transform(X[:3])
    expected = pd.DataFrame(explainer.explain(X[:3]).values, X.index[:3], ["age", "work", "town"])
    pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize(("progress", "is_shown"), [(True, True), ("auto", False), (False, False)])
def test_progress_is_shown_outside_terminal_only_when_true(progress, is_shown, capsys):
    X, y = make_numeric_data()
    ExplanationUncertainty([GaussianNB()], progress=progress).fit(X, y).explain(X[:3])
    assert ("3/3" in capsys.readouterr().err) == is_shown


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": 5}, r"one of the classes \[0, 1\]"),
        ({"estimator": LinearRegression(), "target": 1}, "None for a regressor"),
        ({"explainer": "magic"}, "explainer must be one of"),
        ({"explainer": SamplingShapley(tolerance=-1)}, "tolerance"),
        ({"output": "logit"}, "output must be one of"),
        ({"background": 0}, "background must be"),
        ({"background": 0.5}, "background must be"),
        ({"background": np.zeros((3, 2))}, "has 2 features"),
        ({"progress": "yes"}, "progress must be"),
        ({"estimator": []}, "list of models"),
        ({"estimator": [GaussianNB(), LinearRegression()]}, "models of one kind"),
        ({"estimator": StandardScaler()}, "classifier or regressor"),
    ],
)
def test_invalid_parameters_raise_and_preserve_previous_fit(options, message):
    X, y = make_numeric_data()
    explainer = ExplanationUncertainty([GaussianNB()], random_state=0).fit(X, y)
    expected = explainer.transform(X[:2])
    with pytest.raises((ValueError, TypeError), match=message):
        explainer.set_params(**options).fit(X, y)
    explainer.set_params(progress=False)
    np.testing.assert_array_equal(explainer.transform(X[:2]), expected)


def test_unfrozen_model_requires_y():
    with pytest.raises(ValueError, match=r"requires y .*FrozenEstimator"):
        ExplanationUncertainty(GaussianNB()).fit(make_numeric_data()[0])


class NanOnMaskedRows(LinearRegression):
    def predict(self, X):
        return np.where(X[:, 0] == X[:, 1], 0.0, np.nan)


def test_nan_output_on_masked_rows_raises():
    X = np.repeat(np.arange(5.0), 2).reshape(5, 2)
    with pytest.raises(ValueError, match="NanOnMaskedRows returned NaN"):
        explain_model(NanOnMaskedRows().fit(X, X[:, 0]), X, X)


def test_frozen_model_with_reordered_columns_raises():
    X, y = make_numeric_data()
    X = pd.DataFrame(X, columns=["a b", *"cdef"])
    model = FrozenEstimator(LGBMClassifier(n_estimators=2, verbose=-1).fit(X, y))
    with pytest.raises(ValueError, match="same order"):
        ExplanationUncertainty(model).fit(X.iloc[:, ::-1])


def test_multioutput_raises_without_target_or_multioutput_model():
    X, _ = make_numeric_data()
    with pytest.raises(ValueError, match="Set target"):
        explain_model(LinearRegression().fit(X, X[:, :2]), X, X)
    with pytest.raises(ValueError, match="1d array"):
        UncertainEnsembleRegressor().fit(X, X[:, :2])


def test_package_import_does_not_import_optional_dependencies():
    code = (
        "import sys, sklearn.ensemble; before = set(sys.modules); import sklearn_uxai; "
        "print(*set(sys.modules) - before)"
    )
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    optional_dependencies = {
        "pandas",
        "polars",
        "matplotlib",
        "shap",
        "torch",
        "xgboost",
        "lightgbm",
    }
    assert "numba" in process.stdout.split()
    assert not optional_dependencies & set(process.stdout.split())


@pytest.mark.parametrize("is_list", [False, True])
def test_tied_votes_are_explained_for_predicted_class(is_list):
    X = make_numeric_data(n_rows=2000)[0]
    y = np.arange(2000) % 4
    model = DecisionTreeClassifier(max_features=1)
    explainer = ExplanationUncertainty(
        [model] * 6 if is_list else model, background=2, random_state=0
    )
    probabilities = explainer.fit(X[:200], y[:200]).predict_proba(X[200:])
    assert (np.diff(np.sort(probabilities))[:, -1] < 1e-9).sum() > 50
    targets = explainer.explain(X[200:]).target
    np.testing.assert_array_equal(targets, explainer.predict(X[200:]))
    np.testing.assert_array_equal(targets, probabilities.argmax(axis=1))
