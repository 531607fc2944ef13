import numpy as np
import pytest
from catboost import CatBoostClassifier
from scipy import sparse
from sklearn import linear_model
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.svm import SVC, SVR, LinearSVC, NuSVC
from xgboost import XGBClassifier

from tests.datasets import make_numeric_data, make_people_frame
from tests.reference import assert_exact, enumerate_shapley_values, explain_model

MLP_OPTIONS = {"hidden_layer_sizes": (9, 7), "max_iter": 30, "random_state": 0}


@pytest.mark.parametrize(
    ("model", "task", "method"),
    [
        (linear_model.LinearRegression(), "regression", "linear_exact"),
        (linear_model.Lasso(0.05), "regression", "linear_exact"),
        (linear_model.Lasso(99), "regression", "linear_exact"),
        (linear_model.PoissonRegressor(), "regression", "linear_exact"),
        (linear_model.LogisticRegression(), "binary", "linear_exact"),
        (linear_model.LogisticRegression(), "multiclass", "linear_exact"),
        (linear_model.SGDClassifier(loss="log_loss", random_state=0), "multiclass", "exact"),
        (MLPClassifier(**MLP_OPTIONS), "binary", "dense_exact"),
        (MLPClassifier(**MLP_OPTIONS, activation="tanh"), "multiclass", "dense_exact"),
        (MLPRegressor(**MLP_OPTIONS, activation="logistic"), "regression", "dense_exact"),
        (CalibratedClassifierCV(SVC(), cv=2), "multiclass", "svm_exact"),
        (CalibratedClassifierCV(NuSVC(), cv=2, method="isotonic"), "binary", "svm_exact"),
        (CalibratedClassifierCV(GaussianNB(), cv=2), "binary", "exact"),
        (KNeighborsClassifier(), "binary", "exact"),
        (SVR(), "regression", "svm_exact"),
        (SVR(kernel="poly"), "regression", "exact"),
        (CalibratedClassifierCV(SVC(), ensemble=False), "binary", "svm_exact"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_default_explainer_equals_enumeration(model, task, method):
    X, y = make_numeric_data(task)
    assert_exact(clone(model).fit(X, y), X[:5], X[3:15], method)


def test_catboost_with_string_columns_equals_enumeration():
    X, y = make_people_frame()
    X = X.fillna({"job": "none"})
    model = CatBoostClassifier(
        10, cat_features=["job", "town"], verbose=0, allow_writing_files=False
    )
    assert_exact(model.fit(X, y), X[:4], X[4:14], "tree_exact")


def test_linear_model_with_many_features_matches_the_closed_form():
    X, y = make_numeric_data("regression", n_features=200)
    model = linear_model.Ridge().fit(X, y)
    result = explain_model(model, X[:5], X, explainer="exact")
    np.testing.assert_allclose(result.values, model.coef_ * (X[:5] - X.mean(axis=0)), atol=1e-12)


@pytest.mark.parametrize(("model", "method"), [(LinearSVC(), "linear_exact"), (SVC(), "svm_exact")])
def test_classifier_without_predict_proba_requires_raw_output(model, method):
    X, y = make_numeric_data()
    model = clone(model).fit(X, y)
    with pytest.raises(ValueError, match=r"no predict_proba.*output='raw'"):
        explain_model(model, X[:3], X[3:12])
    result = explain_model(model, X[:3], X[3:12], output="raw")
    assert result.method == method
    expected = enumerate_shapley_values(model.decision_function, X[:3], X[3:12])
    np.testing.assert_allclose(result.values, expected, atol=1e-9)


@pytest.mark.parametrize("output", ["auto", "raw"])
def test_multiclass_svc_is_explained_without_passing_masked_rows_to_libsvm(output, monkeypatch):
    X = make_numeric_data()[0]
    model = SVC() if output == "raw" else CalibratedClassifierCV(SVC(), cv=2)
    model.fit(X, np.array(list("ebdca"))[X[:, :2].sum(axis=1).argsort().argsort() % 5])
    predict = model.decision_function if output == "raw" else model.predict_proba
    expected = enumerate_shapley_values(lambda X: predict(X)[:, 3], X[:40], X[40:50])
    batch_sizes = []
    original_decision_function = SVC._decision_function

    def record_batch_size(estimator, X):
        batch_sizes.append(len(X))
        return original_decision_function(estimator, X)

    monkeypatch.setattr(SVC, "_decision_function", record_batch_size)
    result = explain_model(model, X[:40], X[40:50], output=output, target="d")
    np.testing.assert_allclose(result.values, expected, atol=1e-9)
    assert max(batch_sizes) < 200


def test_raw_output_is_the_log_odds_of_a_model_without_margins():
    X, y = make_numeric_data()
    model = GaussianNB().fit(X, y)
    expected = enumerate_shapley_values(
        lambda X: np.diff(model.predict_log_proba(X))[:, 0], X[:3], X[3:12]
    )
    np.testing.assert_allclose(explain_model(model, X[:3], X[3:12], output="raw").values, expected)
    with pytest.raises(ValueError, match="no log-odds"):
        explain_model(KNeighborsClassifier(1).fit(X, y), X[:3], X[3:12], output="raw")


@pytest.mark.parametrize("container", [sparse.csr_matrix, sparse.csc_array, sparse.coo_matrix])
def test_black_box_model_with_sparse_input_equals_enumeration(container):
    X, y = make_numeric_data("regression")
    X *= np.abs(X) > 0.7
    model = KNeighborsRegressor(algorithm="brute", weights="distance").fit(
        container(X[50:]), y[50:]
    )
    result = explain_model(model, container(X[:4]), container(X[4:14]))
    expected = enumerate_shapley_values(
        model.predict, sparse.csr_matrix(X[:4]), sparse.csr_matrix(X[4:14])
    )
    np.testing.assert_allclose(result.values, expected, atol=1e-6)


def test_explicit_zeros_stay_distinct_from_absent_sparse_entries():
    X, y = make_numeric_data(missing_fraction=0.2)
    X_sparse = sparse.csr_matrix(np.nan_to_num(X + 100))
    X_sparse.data = X[~np.isnan(X)]
    assert (X_sparse.data == 0).any()
    model = XGBClassifier(n_estimators=5, objective="binary:hinge").fit(X, y)
    expected = explain_model(model, X[:20], X[20:40]).values
    np.testing.assert_allclose(
        explain_model(model, X_sparse[:20], X_sparse[20:40]).values, expected
    )


@pytest.mark.parametrize(
    "model", [GaussianNB(), XGBClassifier(n_estimators=20)], ids=["naive_bayes", "xgboost"]
)
def test_exact_explainer_raises_on_too_many_coalitions_and_reports_their_count(model):
    X, y = make_numeric_data(n_features=40)
    with pytest.raises(ValueError, match=r"2\*\*\d\d coalitions for each of 100 background rows"):
        explain_model(clone(model).fit(X, y), X, X[:100], explainer="exact")


def test_exact_explainer_enumerates_where_the_default_samples():
    X, y = make_numeric_data(n_features=11)
    model = GaussianNB().fit(X, y)
    assert explain_model(model, X[:2], X[:20]).method == "sampling"
    assert_exact(model, X[:2], X[:20], "exact", explainer="exact")


def test_link_function_is_not_inferred_from_saturated_probabilities():
    X, y = make_numeric_data("multiclass")
    model = linear_model.SGDClassifier(loss="log_loss", random_state=0).fit(20 * X, y)
    assert_exact(model, 20 * X[:20], 20 * X[:1], "exact")


def test_xgboost_raises_on_sparse_rows_with_a_dense_background():
    X, y = make_numeric_data()
    with pytest.raises(ValueError, match="must be sparse if and only if"):
        explain_model(XGBClassifier(n_estimators=2).fit(X, y), sparse.csr_matrix(X[:2]), X[:9])
