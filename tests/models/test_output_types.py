"""A model's output type and class order are declared, and checked against what it returns."""

import numpy as np
import pytest
from catboost import CatBoost, CatBoostClassifier, CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import BaggingRegressor, HistGradientBoostingRegressor, VotingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, QuantileRegressor, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost import XGBRegressor

from sklearn_uxai import (
    ExplanationUncertainty,
    StableSelector,
    UncertainEnsembleClassifier,
    UncertainEnsembleRegressor,
)
from tests.datasets import make_numeric_data
from tests.reference import enumerate_shapley_values, explain_model

CATBOOST_OPTIONS = {"iterations": 10, "verbose": 0, "thread_count": 1, "allow_writing_files": False}


def test_catboost_class_names_do_not_flip_the_sign():
    X, y = make_numeric_data()
    results = [
        ExplanationUncertainty(
            UncertainEnsembleClassifier(
                CatBoostClassifier(class_names=class_names, **CATBOOST_OPTIONS), n_estimators=2
            ),
            background=X[:5],
            random_state=0,
        )
        .fit(X, y)
        .explain(X[:5])
        for class_names in ([0, 1], [1, 0])
    ]
    np.testing.assert_allclose(results[1].values, results[0].values, atol=1e-9)


def test_loaded_catboost_with_class_weights_keeps_its_class_order(tmp_path):
    X, y = make_numeric_data()
    intervals = []
    for class_weights in ({0: 1, 1: 3}, {1: 3, 0: 1}):
        path = str(tmp_path / "model.cbm")
        CatBoostClassifier(class_weights=class_weights, **CATBOOST_OPTIONS).fit(X, y).save_model(
            path
        )
        model = FrozenEstimator(CatBoostClassifier().load_model(path))
        explainer = ExplanationUncertainty(model, n_retrains=4, background=X[:5], random_state=0)
        result = explainer.fit(X, y).explain(X[:5])
        assert set(result.target) == {1}
        intervals.append(result.confidence_interval())
    np.testing.assert_allclose(*intervals, atol=1e-9)


class UnsortedClassifier(ClassifierMixin, BaseEstimator):
    """Returns probabilities in descending label order. `classes_` matches if `declares_order`."""

    def __init__(self, declares_order=True):
        self.declares_order = declares_order

    def fit(self, X, y):
        self.inner_model_ = LogisticRegression().fit(X, y)
        classes = self.inner_model_.classes_
        self.classes_ = classes[::-1] if self.declares_order else classes
        return self

    def predict(self, X):
        return self.inner_model_.predict(X)

    def predict_proba(self, X):
        return self.inner_model_.predict_proba(X)[:, ::-1]


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_declared_class_order_is_used_and_an_inconsistent_order_raises(task):
    X, y = make_numeric_data(task)
    actual, expected = (
        UncertainEnsembleClassifier(
            model, n_estimators=2, rescale_members=False, weighting="oob", random_state=0
        ).fit(X, y)
        for model in (UnsortedClassifier(), LogisticRegression())
    )
    np.testing.assert_allclose(actual.predict_proba(X), expected.predict_proba(X))
    with pytest.raises(ValueError, match="not in the order of classes_"):
        ExplanationUncertainty([UnsortedClassifier(declares_order=False)]).fit(X, y)


class DuckTypedClassifier:
    """Has prediction methods, but is not a scikit-learn estimator and has no `classes_`."""

    def __init__(self, model):
        self.predict = model.predict
        self.predict_proba = model.predict_proba


class MixinOrderClassifier(BaseEstimator, ClassifierMixin):
    """Loses its classifier tag, because the mixin comes last."""

    def fit(self, X, y):
        self.inner_model_ = LogisticRegression().fit(X, y)
        return self

    def predict(self, X):
        return self.inner_model_.predict(X)

    def predict_proba(self, X):
        return self.inner_model_.predict_proba(X)


def test_untagged_classifier_is_explained_on_its_probability():
    X, label_codes = make_numeric_data()
    y = np.array(["bad", "good"])[label_codes]
    pipeline = make_pipeline(StandardScaler(), MixinOrderClassifier()).fit(X, y)
    expected = enumerate_shapley_values(
        lambda rows: pipeline.predict_proba(rows)[:, 1], X[:3], X[:9]
    )
    for model in (FrozenEstimator(pipeline), DuckTypedClassifier(pipeline)):
        result = ExplanationUncertainty(model, background=X[:9]).fit(X).explain(X[:3])
        assert (result.output, result.target[0]) == ("probability", "good")
        np.testing.assert_allclose(result.values, expected, atol=1e-9)
    with pytest.raises(TypeError, match="must be a scikit-learn regressor"):
        UncertainEnsembleRegressor(MixinOrderClassifier()).fit(X, label_codes)


class MarginClassifier(LogisticRegression):
    def predict_proba(self, X):
        return np.log(super().predict_proba(X))


def test_probabilities_outside_the_unit_interval_raise_with_a_remedy():
    X, y = make_numeric_data()
    model = MarginClassifier().fit(X, y)
    with pytest.raises(ValueError, match=r"must return probabilities.*as a function"):
        explain_model(model, X[:2], X[:9])
    result = explain_model(model.predict_proba, X[:2], X[:9], target=1)
    np.testing.assert_allclose(result.predictions, model.predict_proba(X[:2])[:, 1])


def compute_softmax_gradients(y, margins):
    probabilities = softmax(margins, axis=1)
    return probabilities - np.eye(3)[y.astype(int)], probabilities * (1 - probabilities)


def test_multiclass_custom_objective_is_explained_on_raw_output():
    X, y = make_numeric_data("multiclass")
    model = LGBMClassifier(objective=compute_softmax_gradients, n_estimators=5, verbose=-1).fit(
        X, y
    )
    explainer = ExplanationUncertainty(FrozenEstimator(model), background=X[:9]).fit(X)
    result = explainer.explain(X[:9])
    margins = model.predict(X[:9], raw_score=True)
    assert result.output == "raw"
    np.testing.assert_array_equal(result.target, margins.argmax(axis=1))
    np.testing.assert_allclose(result.predictions, margins.max(axis=1))
    with pytest.raises(ValueError, match="Use output='raw'"):
        explainer.explain_interactions(X[:1], output="auto")


@pytest.mark.parametrize("label_count", [2, 3])
@pytest.mark.parametrize(
    "model",
    [
        MLPClassifier(max_iter=2),
        CatBoostClassifier(loss_function="MultiLogloss", **CATBOOST_OPTIONS),
    ],
    ids=lambda model: type(model).__name__,
)
def test_multilabel_classifier_without_an_extractor_explains_its_probabilities(model, label_count):
    X, _ = make_numeric_data()
    Y = (X[:, :label_count] > 0).astype(int)
    result = explain_model(model.fit(X, Y), X[:2], X[:9], target=1)
    expected = enumerate_shapley_values(lambda rows: model.predict_proba(rows)[:, 1], X[:2], X[:9])
    np.testing.assert_allclose(result.values, expected, atol=1e-6)
    ensemble = UncertainEnsembleClassifier(model, n_estimators=2).fit(X, Y)
    assert ensemble.predict_proba(X).shape == Y.shape


def compute_squared_error_gradients(y, predictions):
    return predictions - y, np.ones_like(y)


QUANTILE_MODEL = QuantileRegressor(quantile=0.9, alpha=0)
NON_MEAN_MODELS = [
    (QUANTILE_MODEL, "a quantile"),
    (make_pipeline(StandardScaler(), QUANTILE_MODEL), "a quantile"),
    (TransformedTargetRegressor(QUANTILE_MODEL), "a quantile"),
    (BaggingRegressor(QUANTILE_MODEL, 2), "a quantile"),
    (VotingRegressor([("mean", Ridge()), ("quantile", QUANTILE_MODEL)]), "a quantile"),
    (GridSearchCV(QUANTILE_MODEL, {"alpha": [0]}, cv=2), "a quantile"),
    (HistGradientBoostingRegressor(loss="quantile", quantile=0.1, max_iter=3), "a quantile"),
    (LGBMRegressor(objective="quantile", n_estimators=3, verbose=-1), "a quantile"),
    (
        LGBMRegressor(objective=compute_squared_error_gradients, n_estimators=3, verbose=-1),
        "a score",
    ),
    (XGBRegressor(objective="reg:quantileerror", quantile_alpha=0.9, n_estimators=3), "a quantile"),
    (
        XGBRegressor(objective="reg:quantileerror", quantile_alpha=[0.5, 0.9], n_estimators=3),
        "a quantile",
    ),
    (CatBoostRegressor(loss_function="Quantile:alpha=0.2", **CATBOOST_OPTIONS), "a quantile"),
    (CatBoostRegressor(loss_function="Cox", **CATBOOST_OPTIONS), "a survival risk"),
    (CatBoostRegressor(loss_function="RMSEWithUncertainty", **CATBOOST_OPTIONS), "a score"),
]


@pytest.mark.parametrize(("model", "output_type"), NON_MEAN_MODELS)
def test_score_and_the_selector_raise_unless_the_output_is_the_mean(model, output_type):
    X, y = make_numeric_data("regression", n_rows=120, n_features=3)
    with pytest.raises(ValueError, match=f"StableSelector needs.*predicts {output_type}"):
        StableSelector(model, n_estimators=4).fit(X, y)
    explainer = ExplanationUncertainty([model], background=3).fit(X, y)
    with pytest.raises(ValueError, match=f"score needs.*predicts {output_type}"):
        explainer.score(X, y)


@pytest.mark.parametrize(
    "model",
    [
        QuantileRegressor(alpha=0),
        LGBMRegressor(objective="quantile", alpha=0.5, n_estimators=20, verbose=-1),
        XGBRegressor(objective="reg:quantileerror", quantile_alpha=0.5, n_estimators=9),
        CatBoostRegressor(loss_function="MAE", **CATBOOST_OPTIONS),
    ],
    ids=lambda model: type(model).__name__,
)
def test_selector_accepts_a_median_regressor(model):
    X, y = make_numeric_data("regression")
    assert StableSelector(model, n_estimators=4, random_state=0).fit(X, y).get_support()[0]


def test_default_classifier_raises_on_an_integer_valued_regression_target():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 5))
    ages = np.round(40 + 10 * X[:, 0] + rng.normal(size=1000))
    quantile_bins = (X[:, 0] + rng.normal(size=1000)).argsort().argsort() * 20 // 1000
    for y in (ages, ages.astype(int), quantile_bins, rng.geometric(0.05, 1000)):
        with pytest.raises(ValueError, match="Use UncertainEnsembleRegressor"):
            ExplanationUncertainty().fit(X, y)


def test_default_classifier_accepts_many_integer_classes():
    rng = np.random.default_rng(0)
    y = np.arange(48) % 12
    X = rng.normal(size=(12, 5))[y] + rng.normal(size=(48, 5))
    assert len(UncertainEnsembleClassifier(n_estimators=1).fit(X, y).classes_) == 12


def test_catboost_base_class_is_explained_on_its_margins():
    X, y = make_numeric_data()
    model = CatBoost({"loss_function": "Logloss"} | CATBOOST_OPTIONS).fit(X, y)
    result = explain_model(model, X[:3], X[:9])
    assert result.output == "raw"
    np.testing.assert_allclose(
        result.values, enumerate_shapley_values(model.predict, X[:3], X[:9]), atol=1e-9
    )


def test_untagged_classifier_may_return_probabilities_from_predict():
    X, y = make_numeric_data()
    fitted_model = LogisticRegression().fit(X, y)
    model = DuckTypedClassifier(fitted_model)
    model.predict = lambda rows: fitted_model.predict_proba(rows)[:, 1]
    explainer = ExplanationUncertainty(model, background=3).fit(X)
    np.testing.assert_allclose(explainer.explain(X[:3]).predictions, model.predict(X[:3]))
    np.testing.assert_array_equal(explainer.predict(X), fitted_model.predict(X))
