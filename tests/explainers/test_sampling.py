import numpy as np
import pytest
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier
from xgboost import XGBClassifier

from sklearn_uxai import ExplanationUncertainty, UncertainEnsembleClassifier
from sklearn_uxai.explainers import SamplingShapley
from tests.datasets import make_numeric_data
from tests.reference import assert_efficient, explain_model

MODELS_BY_METHOD = {
    "sampling": GaussianNB(),
    "linear_sampling": LogisticRegression(),
    "tree_sampling": XGBClassifier(n_estimators=10),
    "dense_sampling": MLPClassifier((16,), max_iter=60, learning_rate_init=0.02, random_state=0),
}


@pytest.mark.parametrize("method", MODELS_BY_METHOD)
@pytest.mark.parametrize(("task", "n_background"), [("binary", 100), ("multiclass", 1)])
def test_sampling_intervals_cover_the_exact_values(method, task, n_background):
    X, y = make_numeric_data(task, n_features=8)
    ensemble = UncertainEnsembleClassifier(
        MODELS_BY_METHOD[method], n_estimators=2, random_state=0
    ).fit(X, y)
    rows = X[:8]
    background = X[-n_background:]
    exact_values = explain_model(ensemble, rows, background, explainer="exact").values
    explainer = ExplanationUncertainty(
        FrozenEstimator(ensemble), explainer="sampling", background=background
    )
    z_scores = []
    is_covered = []
    for seed in range(40):
        result = explainer.set_params(random_state=seed).fit(X).explain(rows)
        lower, upper = result.confidence_interval(over="sampling")
        has_sampling_error = result.standard_error > 1e-9
        is_covered += list(((lower <= exact_values) & (exact_values <= upper))[has_sampling_error])
        z_scores += list(
            (result.values - exact_values)[has_sampling_error]
            / result.standard_error[has_sampling_error]
        )
        np.testing.assert_allclose(
            result.values[~has_sampling_error], exact_values[~has_sampling_error], atol=1e-4
        )
    assert result.method == method
    assert_efficient(result, ensemble.predict_proba(rows)[np.arange(8), result.target])
    assert 0.93 < np.mean(is_covered) < 0.97
    assert abs(np.mean(z_scores)) < 0.1


@pytest.mark.parametrize("method", MODELS_BY_METHOD)
def test_default_relative_standard_error_is_under_five_percent(method):
    X, y = make_numeric_data(n_features=30)
    result = explain_model(clone(MODELS_BY_METHOD[method]).fit(X, y), X[:20], X[200:])
    assert result.method == method
    error_norms, value_norms = np.linalg.norm([result.standard_error, result.values], axis=2)
    assert (error_norms > 0).all()
    assert (error_norms < 0.05 * value_norms).all()


def test_relative_standard_error_meets_a_lower_tolerance():
    X, y = make_numeric_data(n_features=8)
    model = GaussianNB().fit(X, y)
    result = explain_model(model, X[:5], X[200:], explainer=SamplingShapley(tolerance=0.006))
    error_norms, value_norms = np.linalg.norm([result.standard_error, result.values], axis=2)
    assert (error_norms <= 0.006 * value_norms).all()


@pytest.mark.parametrize("method", MODELS_BY_METHOD)
def test_identical_members_have_zero_member_std(method):
    X, y = make_numeric_data(n_features=25)
    model = FrozenEstimator(clone(MODELS_BY_METHOD[method]).fit(X, y))
    result = ExplanationUncertainty([model] * 3).fit(X).explain(X[:5])
    assert result.standard_error.any()
    assert not result.member_std.any()
    assert not result.uncertain.any()


class ProductRegressor(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.fitted_ = True
        return self

    def predict(self, X):
        return X[:, :3].prod(axis=1)


def test_unused_features_get_exactly_zero():
    X, y = make_numeric_data(n_features=20)
    result = explain_model(ProductRegressor().fit(X, y), X[:5], X[200:])
    assert result.values[:, 2].all()
    assert not result.values[:, 3:].any()
    assert not result.standard_error[:, 3:].any()
