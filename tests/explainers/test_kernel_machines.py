import numpy as np
import pytest
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, Matern, WhiteKernel
from sklearn.kernel_ridge import KernelRidge
from sklearn.svm import SVC, SVR, NuSVR

from sklearn_uxai._shapley.kernels import rbf
from tests.datasets import add_encoder, make_numeric_data, make_people_frame
from tests.reference import (
    assert_efficient,
    assert_exact,
    enumerate_shapley_values,
    explain_model,
    make_output_function,
)


def make_gaussian_process(kernel, **options):
    return GaussianProcessRegressor(kernel, alpha=0.1, optimizer=None, **options)


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (SVR(gamma=3), "svm_exact"),
        (NuSVR(C=10), "svm_exact"),
        (KernelRidge(kernel="rbf"), "svm_exact"),
        (KernelRidge(kernel="laplacian"), "exact"),
        (make_gaussian_process(None), "svm_exact"),
        (
            make_gaussian_process(2 * RBF([1, 2, 3, 4, 5]) + WhiteKernel() + 3, normalize_y=True),
            "svm_exact",
        ),
        (make_gaussian_process(Matern()), "exact"),
        (make_gaussian_process(RBF(1) + RBF(2)), "exact"),
    ],
)
def test_kernel_machine_values_equal_enumeration(model, method):
    X, y = make_numeric_data("regression")
    assert_exact(
        clone(model).fit(X + 1000, y),
        X[:4] + 1000 + 30 * np.eye(5)[4],
        X[3:15] + 1000,
        method,
    )


def test_svr_on_one_hot_encoded_columns_equals_enumeration():
    X, y = make_people_frame()
    assert_exact(
        add_encoder(SVR(gamma=0.01), sparse_threshold=0).fit(X, y == "rich"),
        X[:4],
        X[4:14],
        "svm_exact",
    )


@pytest.mark.parametrize("gamma", [0.003, 0.05, 0.4])
def test_reduced_quadrature_is_accurate_only_within_its_limits(gamma, monkeypatch):
    X, y = make_numeric_data("regression", n_features=14)
    model = SVR(gamma=gamma).fit(X, y)
    expected = enumerate_shapley_values(model.predict, X[:2], X[2:5])
    np.testing.assert_allclose(
        explain_model(model, X[:2], X[2:5]).values, expected, rtol=0, atol=1e-10
    )
    rules_without_limits = rbf.get_quadrature_rules(14)._replace(limits=np.full(7, np.inf))
    monkeypatch.setattr(rbf, "get_quadrature_rules", lambda _: rules_without_limits)
    assert np.abs(explain_model(model, X[:2], X[2:5]).values - expected).max() > 1e-7


def test_svr_with_many_features_is_exact_and_agrees_with_black_box_sampling():
    X, y = make_numeric_data("regression", n_features=60)
    model = SVR().fit(X, y)
    result = explain_model(model, X[:2], X[2:22])
    black_box_result = explain_model(model.predict, X[:2], X[2:22])
    assert result.method == "svm_exact"
    assert_efficient(result, model.predict(X[:2]), atol=1e-9)
    assert (
        np.abs(result.values - black_box_result.values) <= 5 * black_box_result.standard_error
    ).all()


def test_permutation_sampling_of_a_calibrated_svc_agrees_with_enumeration():
    X, y = make_numeric_data(n_features=11)
    model = CalibratedClassifierCV(SVC(), ensemble=False).fit(X, y)
    expected = enumerate_shapley_values(make_output_function(model), X[:2], X[2:8])
    result = explain_model(model, X[:2], X[2:8], explainer="sampling")
    assert result.method == "svm_sampling"
    assert_efficient(result, make_output_function(model)(X[:2]), atol=1e-9)
    assert (np.abs(result.values - expected) <= 5 * result.standard_error).all()
    assert_exact(model, X[:2], X[2:8], "svm_exact", explainer="exact")
