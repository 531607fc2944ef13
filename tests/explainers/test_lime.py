import numpy as np
import pytest
from lime.discretize import QuartileDiscretizer
from lime.lime_tabular import LimeTabularExplainer
from scipy import sparse
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.naive_bayes import GaussianNB

from sklearn_uxai.explainers import Lime
from tests.datasets import add_encoder, make_numeric_data
from tests.reference import explain_model


class EmpiricalQuartileDiscretizer(QuartileDiscretizer):
    """The lime package's quartile bins, sampled from training values instead of a normal."""

    def __init__(self, X):
        super().__init__(
            X, [], list(map(str, range(X.shape[1]))), random_state=np.random.RandomState(0)
        )
        self.training_rows = X
        self.training_bins = self.discretize(X)

    def get_undiscretize_values(self, feature, values):
        sampled_values = np.empty(len(values))
        for bin_index in np.unique(values):
            bin_values = self.training_rows[self.training_bins[:, feature] == bin_index, feature]
            sampled_values[values == bin_index] = self.random_state.choice(
                bin_values, np.sum(values == bin_index)
            )
        return sampled_values


def explain_with_lime_package(model, row, n_samples, **options):
    explainer = LimeTabularExplainer(**options, feature_selection="none", random_state=0)
    result = explainer.explain_instance(
        row, model.predict_proba, num_features=len(row), num_samples=n_samples
    )
    return np.array([value for _, value in sorted(result.local_exp[1])]), result.intercept[1]


@pytest.mark.parametrize("is_discrete", [True, False])
def test_lime_agrees_with_the_lime_package(is_discrete):
    X, y = make_numeric_data()
    X = np.clip(X.round(), -1, 2) if is_discrete else X
    model = GaussianNB().fit(X, y)
    options = (
        {"categorical_features": range(5)}
        if is_discrete
        else {"discretizer": EmpiricalQuartileDiscretizer(X)}
    )
    result = explain_model(model, X[:3], X, explainer=Lime(n_samples=20_000))
    for i in range(3):
        expected, expected_intercept = explain_with_lime_package(
            model, X[i], 20_000, training_data=X, **options
        )
        assert (
            np.abs(result.values[i] - expected) < 3.5 * np.sqrt(2) * result.standard_error[i]
        ).all()
        assert result.base_values[i] == pytest.approx(expected_intercept, abs=0.015)
    assert result.standard_error.max() < 0.02 * np.abs(result.values).max()


def test_standard_errors_match_the_standard_deviation_across_seeds():
    X, y = make_numeric_data()
    model = GaussianNB().fit(X, y)
    results = [
        explain_model(model, X[:3], X, explainer=Lime(n_samples=500), seed=seed)
        for seed in range(100)
    ]
    std_ratio = np.std([result.values for result in results], axis=0) / np.mean(
        [result.standard_error for result in results], axis=0
    )
    assert std_ratio.mean() == pytest.approx(1, abs=0.07)


def test_strings_and_missing_values_give_finite_attributions(people_dataset):
    X, y = people_dataset
    result = explain_model(add_encoder(LogisticRegression()).fit(X, y), X[:50], X, explainer="lime")
    assert np.isfinite(result.values).all()
    assert (result.values[X.job[:50] == "pilot", 1] > 0.1).all()


def test_effect_of_a_category_absent_from_the_background_is_recovered(people_dataset):
    X = people_dataset[0]
    model = add_encoder(LinearRegression()).fit(X, 3 * (X.job == "pilot") + X.age / 10)
    result = explain_model(
        model, X[X.job == "pilot"][:3], X[X.job != "pilot"], explainer=Lime(alpha=0)
    )
    np.testing.assert_allclose(result.values[:, 1], 3, atol=4 * result.standard_error.max())
    assert result.standard_error.max() < 0.25


def test_sparse_input_matches_dense_and_a_constant_column_gets_zero():
    X, y = make_numeric_data()
    X = X * (np.abs(X) > 0.5) * [1, 1, 1, 1, 0]
    model = LogisticRegression().fit(X, y)
    actual = explain_model(
        model, sparse.csr_matrix(X[:3]), sparse.csr_matrix(X), explainer="lime"
    ).values
    np.testing.assert_allclose(
        actual, explain_model(model, X[:3], X, explainer="lime").values, atol=1e-12
    )
    np.testing.assert_allclose(actual[:, 4], 0, atol=1e-15)
    with pytest.raises(ValueError, match="more than one row"):
        explain_model(model, X[:3], X[:1], explainer="lime")
