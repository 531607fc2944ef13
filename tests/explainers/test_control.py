"""KernelSHAP and permutation sampling, with and without ControlSHAP's control variate."""

import numpy as np
import pytest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.naive_bayes import GaussianNB

from sklearn_uxai import ExplanationUncertainty
from sklearn_uxai._shapley.samplers.control_variates import (
    compute_conditional_changes,
    compute_quadratic_shapley,
)
from sklearn_uxai.explainers import KernelShap, SamplingShapley
from tests.datasets import add_encoder, make_numeric_data
from tests.ranking.scenarios import FunctionRegressor
from tests.reference import (
    assert_efficient,
    compute_shapley_values,
    enumerate_shapley_values,
    explain_model,
    list_coalitions,
)

UNPAIRED_SAMPLING_OPTIONS = {"paired": False, "max_permutations": 1}
MIN_BUDGET_KERNEL_OPTIONS = {"max_coalitions": 1}


def make_correlated_data(n_rows=200, n_features=5):
    rng = np.random.default_rng(0)
    return rng.normal(size=(n_rows, n_features)) @ (
        np.eye(n_features) + 0.5 * rng.random((n_features,) * 2)
    )


def compute_gaussian_linear_shapley(gradient, row, mean, covariance, column_to_feature):
    coalition_values = []
    for is_present in list_coalitions(max(column_to_feature) + 1)[:, column_to_feature]:
        scaled_deviation = np.linalg.solve(
            covariance[np.ix_(is_present, is_present)], (row - mean)[is_present]
        )
        coalition_values.append(gradient @ covariance[:, is_present] @ scaled_deviation)
    return compute_shapley_values(np.array(coalition_values))


@pytest.mark.parametrize("column_to_feature", [[0, 1, 2, 3, 4], [0, 1, 0, 2, 1]])
def test_quadratic_and_conditional_closed_forms_equal_enumeration(column_to_feature):
    rng = np.random.default_rng(0)
    background = make_correlated_data(40)
    row = rng.normal(size=5)
    gradient = rng.normal(size=5)
    random_matrix = rng.normal(size=(5, 5))
    hessian = random_matrix + random_matrix.T
    mean = background.mean(axis=0)
    covariance = np.cov(background.T, ddof=0)

    def predict_quadratic(X):
        return (X - row) @ gradient + ((X - row) @ hessian * (X - row)).sum(axis=1) / 2

    actual = np.bincount(
        column_to_feature, compute_quadratic_shapley(gradient, hessian, row - mean, covariance)
    )
    np.testing.assert_allclose(
        actual,
        enumerate_shapley_values(predict_quadratic, row[None], background, column_to_feature)[0],
    )
    actual = (
        compute_conditional_changes(covariance, np.array(column_to_feature), rng)[0]
        @ (row - mean)
        @ gradient
    )
    np.testing.assert_allclose(
        actual, compute_gaussian_linear_shapley(gradient, row, mean, covariance, column_to_feature)
    )


@pytest.mark.parametrize(
    "explainer",
    [
        SamplingShapley(**UNPAIRED_SAMPLING_OPTIONS, control_variate=True),
        KernelShap(**MIN_BUDGET_KERNEL_OPTIONS, control_variate=True),
    ],
    ids=["sampling", "kernel"],
)
@pytest.mark.parametrize("column_to_feature", [[0, 1, 2, 3], [0, 0, 1, 2]])
def test_control_variate_is_exact_for_a_quadratic_with_categorical_features(
    people_dataset, explainer, column_to_feature
):
    X = people_dataset[0].fillna({"hours": 40})

    def predict_quadratic(X):
        return np.asarray(
            X.age * X.hours / 99
            + X.age * (X.town == "east")
            + 9 * (X.job.isna() & (X.town == "north"))
        )

    feature_groups = {"g": ["age", "job"]} if column_to_feature[1] == 0 else None
    result = explain_model(
        FunctionRegressor(predict_quadratic).fit(),
        X[:3],
        X[:60],
        explainer=explainer,
        feature_groups=feature_groups,
    )
    np.testing.assert_allclose(
        result.values,
        enumerate_shapley_values(predict_quadratic, X[:3], X[:60], column_to_feature),
        atol=1e-7,
    )


@pytest.mark.parametrize(
    "explainer",
    [
        KernelShap(**MIN_BUDGET_KERNEL_OPTIONS),
        KernelShap(**MIN_BUDGET_KERNEL_OPTIONS, control_variate=True),
        SamplingShapley(**UNPAIRED_SAMPLING_OPTIONS),
        SamplingShapley(**UNPAIRED_SAMPLING_OPTIONS, control_variate=True),
    ],
    ids=repr,
)
def test_estimates_are_unbiased_and_intervals_have_nominal_coverage(explainer):
    X, y = make_numeric_data("multiclass", n_features=8)
    model = GaussianNB().fit(X, y)
    exact_values = explain_model(model, X[:4], X[200:], explainer="exact").values
    estimator = ExplanationUncertainty(
        FrozenEstimator(model), explainer=explainer, background=X[200:]
    )
    results = [estimator.set_params(random_state=seed).fit(X).explain(X[:4]) for seed in range(60)]
    z_scores = np.array(
        [(result.values - exact_values) / result.standard_error for result in results]
    )
    assert 0.92 < np.mean(np.abs(z_scores) < 1.96) < 0.98
    assert np.abs(z_scores.mean(axis=0)).max() < 0.6


@pytest.mark.parametrize("conditional", [None, "gaussian"])
@pytest.mark.parametrize(
    ("explainer_class", "options"),
    [(SamplingShapley, UNPAIRED_SAMPLING_OPTIONS), (KernelShap, MIN_BUDGET_KERNEL_OPTIONS)],
)
def test_control_variate_reduces_variance(explainer_class, options, conditional):
    X = make_correlated_data()
    model = LogisticRegression().fit(X, X.sum(axis=1) + 9 * np.sin(99 * X[:, 0]) > 0)
    uncontrolled, controlled = (
        explain_model(
            model,
            X[:5],
            X,
            explainer=explainer_class(
                **options, conditional=conditional, control_variate=control_variate
            ),
        )
        for control_variate in (False, True)
    )
    assert np.sum(controlled.standard_error**2) < 0.4 * np.sum(uncontrolled.standard_error**2)
    assert (np.abs(controlled.values - uncontrolled.values) < 4 * uncontrolled.standard_error).all()


def test_default_sampler_with_a_control_variate_is_exact_for_a_quadratic():
    X = make_correlated_data(n_features=8)
    model = FunctionRegressor(lambda X: X.sum(axis=1) ** 2).fit()
    result = explain_model(model, X[:2], X[:30], explainer=SamplingShapley(control_variate=True))
    np.testing.assert_allclose(
        result.values, enumerate_shapley_values(model.predict, X[:2], X[:30])
    )


@pytest.mark.parametrize("explainer_class", [SamplingShapley, KernelShap])
@pytest.mark.parametrize("control_variate", [False, True])
@pytest.mark.parametrize("n_features", [4, 9])
def test_gaussian_conditioning_matches_its_closed_form(
    explainer_class, control_variate, n_features
):
    X = make_correlated_data(n_features=n_features)
    model = LinearRegression().fit(X, X[:, 0] + X[:, 2])
    explainer = explainer_class(conditional="gaussian", control_variate=control_variate)
    result = explain_model(model, X[:1], X, explainer=explainer)
    expected = compute_gaussian_linear_shapley(
        model.coef_, X[0], X.mean(0), np.cov(X.T, ddof=0), range(n_features)
    )
    assert np.abs(expected[model.coef_ < 0.5]).max() > 0.01  # unused but correlated features
    assert (np.abs(result.values[0] - expected) < 4 * result.standard_error[0] + 1e-5).all()


def test_copula_conditioning_attributes_to_a_correlated_category_with_missing_values(
    people_dataset,
):
    X, y = people_dataset
    X = X.assign(shadow=X.job.eq("pilot").map({True: "yes", False: "no"}))
    model = add_encoder(LogisticRegression()).fit(X, y)
    rows = X[X.job.eq("pilot") & X.hours.isna()][:2]
    explainer = KernelShap(conditional="copula", max_coalitions=8000)
    result = explain_model(model, rows, X, explainer=explainer)
    assert_efficient(result, model.predict_proba(rows)[:, 1])
    assert (result.values[:, 4] > 0.6 * result.values[:, 1]).all()


def test_kernel_shap_recovers_all_fourteen_linear_effects():
    X = np.random.default_rng(0).normal(size=(200, 14))
    model = LinearRegression().fit(X, X @ np.arange(1, 15))
    result = explain_model(model, X[:2], X[2:3], explainer="kernel")
    np.testing.assert_allclose(result.values, model.coef_ * (X[:2] - X[2]))


@pytest.mark.parametrize("n_features", [1, 2])
def test_kernel_shap_equals_enumeration_with_one_or_two_features(n_features):
    X = make_correlated_data(n_features=n_features)
    model = FunctionRegressor(lambda X: np.sin(X.sum(axis=1))).fit()
    result = explain_model(model, X[:2], X[2:3], explainer="kernel")
    np.testing.assert_allclose(
        result.values, enumerate_shapley_values(model.predict, X[:2], X[2:3])
    )
