"""`explain_loss`, against enumeration, closed forms and simulation."""

from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from lightgbm import LGBMClassifier
from scipy import sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import (
    GradientBoostingRegressor,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    RandomForestRegressor,
    VotingRegressor,
)
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor, Ridge
from sklearn.metrics import brier_score_loss, log_loss
from sklearn.naive_bayes import GaussianNB
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR, LinearSVC

from sklearn_uxai import ExplanationUncertainty
from sklearn_uxai._tasks.loss.task import LossSolver
from tests.datasets import add_encoder, make_numeric_data, make_people_frame
from tests.reference import assert_efficient, compute_log_losses, enumerate_loss_values

MODELS = {
    "ridge": (Ridge(), "regression", "linear"),
    "scaled target": (
        TransformedTargetRegressor(Ridge(), transformer=StandardScaler()),
        "regression",
        "linear",
    ),
    "poisson": (PoissonRegressor(alpha=0.1), "regression", "linear"),
    "boosted regressor": (GradientBoostingRegressor(n_estimators=10), "regression", "tree"),
    "forest regressor": (RandomForestRegressor(4, max_depth=4), "regression", "tree"),
    "rbf": (SVR(), "regression", "svm"),
    "sum": (VotingRegressor([("a", Ridge()), ("b", SVR())]), "regression", "linear"),
    "logistic": (LogisticRegression(), "binary", "linear"),
    "softmax": (LogisticRegression(), "multiclass", "linear"),
    "boosted": (HistGradientBoostingClassifier(max_iter=10), "binary", "tree"),
    "boosted softmax": (HistGradientBoostingClassifier(max_iter=4), "multiclass", "tree"),
    "forest": (RandomForestClassifier(4), "binary", "tree"),
    "multiclass forest": (RandomForestClassifier(4), "multiclass", "tree"),
    "calibrated": (CalibratedClassifierCV(LinearSVC(), cv=2), "binary", "linear"),
    "black box": (GaussianNB(), "multiclass", ""),
}


def fit_model(name, **data_options):
    model, task, _ = MODELS[name]
    X, y = make_numeric_data(task, **data_options)
    if "random_state" in model.get_params():
        model.set_params(random_state=0)
    return model.fit(X[20:], y[20:]), X, y


def fit_frozen(model, background, **options):
    explainer = ExplanationUncertainty(FrozenEstimator(model), background=background, **options)
    return explainer.set_params(random_state=0).fit(background)


def compute_default_losses(model, X, y):
    if hasattr(model, "classes_"):
        return compute_log_losses(model.predict_proba(X), y, model.classes_)
    return np.square(model.predict(X) - y)


@pytest.mark.parametrize("name", MODELS)
def test_default_loss_equals_enumeration(name):
    model, X, y = fit_model(name)
    result = fit_frozen(model, X[20:27]).explain_loss(X[:9], y[:9])
    compute_losses = partial(compute_default_losses, model)
    expected = enumerate_loss_values(compute_losses, X[:9], y[:9], X[20:27])
    np.testing.assert_allclose(result.values, expected, atol=1e-7)
    assert_efficient(result, compute_losses(X[:9], y[:9]))
    np.testing.assert_allclose(result.predictions, compute_losses(X[:9], y[:9]), atol=1e-7)
    assert result.method.startswith(MODELS[name][2])
    assert result.output == ("log loss" if hasattr(model, "classes_") else "squared error")
    assert not result.standard_error.any()


@pytest.mark.parametrize("name", MODELS)
def test_sampled_loss_equals_the_same_loss_as_a_callable(name):
    """The kernels and NumPy get the same permutations, so they agree to rounding error."""
    model, X, y = fit_model(name, n_features=20)
    explainer = fit_frozen(model, X[20:24])

    def compute_losses(y_true, y_pred):
        if not hasattr(model, "classes_"):
            return np.square(y_true - y_pred)
        probabilities = y_pred if y_pred.ndim == 2 else np.column_stack([1 - y_pred, y_pred])
        return compute_log_losses(probabilities, y_true, model.classes_)

    actual = explainer.explain_loss(X[:3], y[:3])
    expected = explainer.explain_loss(X[:3], y[:3], loss=compute_losses)
    assert expected.method.endswith("sampling")
    tolerance = 1e-6
    if actual.method.endswith("exact"):
        tolerance += 5 * expected.standard_error
    assert (np.abs(actual.values - expected.values) <= tolerance).all()
    assert_efficient(actual, compute_default_losses(model, X[:3], y[:3]))


@pytest.mark.parametrize("name", ["boosted", "forest", "softmax", "calibrated"])
def test_squared_error_of_a_classifier_is_the_brier_score(name):
    model, X, y = fit_model(name)
    result = fit_frozen(model, X[20:27]).explain_loss(X[:20], y[:20], loss="squared_error")

    def compute_losses(rows, labels):
        errors = np.square(model.predict_proba(rows) - (labels[:, None] == model.classes_))
        return errors.sum(axis=1) / (2 if len(model.classes_) == 2 else 1)

    expected = enumerate_loss_values(compute_losses, X[:20], y[:20], X[20:27])
    np.testing.assert_allclose(result.values, expected, atol=1e-9)
    assert result.predictions.mean() == pytest.approx(
        brier_score_loss(y[:20], model.predict_proba(X[:20]))
    )


def test_callable_reads_margins_and_named_losses_read_probabilities_if_output_is_raw():
    model, X, y = fit_model("logistic")
    explainer = fit_frozen(model, X[20:27], output="raw")

    def compute_hinge_losses(y_true, margins):
        return np.maximum(1 - (2 * y_true - 1) * margins, 0)

    expected = enumerate_loss_values(
        lambda rows, labels: compute_hinge_losses(labels, model.decision_function(rows)),
        X[:9],
        y[:9],
        X[20:27],
    )
    actual = explainer.explain_loss(X[:9], y[:9], loss=compute_hinge_losses)
    np.testing.assert_allclose(actual.values, expected, atol=1e-9)
    mean_loss = explainer.explain_loss(X[:9], y[:9]).predictions.mean()
    assert mean_loss == pytest.approx(log_loss(y[:9], model.predict_proba(X[:9])))


def test_native_booster_needs_a_named_loss_and_then_equals_its_classifier():
    X, y = make_numeric_data()
    model = LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1).fit(X, y)
    explainer = ExplanationUncertainty(model.booster_, background=X[:7]).fit(X)
    with pytest.raises(ValueError, match=r"cannot tell whether .* returns probabilities"):
        explainer.explain_loss(X[:9], y[:9])
    expected = fit_frozen(model, X[:7]).explain_loss(X[:9], y[:9])
    actual = explainer.explain_loss(X[:9], y[:9], loss="log_loss")
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-9)


def test_each_member_has_its_own_loss_and_rows_do_not_depend_on_their_batch():
    X, y = make_people_frame()
    model = add_encoder(LogisticRegression(max_iter=500))
    explainer = ExplanationUncertainty(model, background=X[:6], random_state=0).fit(X[20:], y[20:])
    result = explainer.explain_loss(X[:20], pd.Series(y[:20], dtype="category"))
    member = explainer.estimator_.estimators_[3]
    expected = enumerate_loss_values(partial(compute_default_losses, member), X[:3], y[:3], X[:6])
    np.testing.assert_allclose(result.member_values[3, :3], expected, atol=1e-9)
    assert result.index.equals(X.index[:20])
    assert set(result.target) == {None}
    np.testing.assert_array_equal(result.uncertain, explainer.explain(X[:20]).uncertain)
    single_row = explainer.set_params(n_jobs=2).explain_loss(X[7:8], y[7:8])
    np.testing.assert_allclose(single_row.confidence_interval(), result[7].confidence_interval())
    np.testing.assert_allclose(explainer.explain_loss(X[:20], y[:20]).values, result.values)


@pytest.mark.parametrize("convert", [sparse.csr_matrix, pl.DataFrame])
@pytest.mark.filterwarnings("ignore:X has feature names")
def test_containers_give_the_values_of_an_array(convert):
    model, X, y = fit_model("ridge")
    expected = fit_frozen(model, X[20:27]).explain_loss(X[:9], y[:9])
    actual = fit_frozen(model, convert(X[20:27])).explain_loss(convert(X[:9]), pl.Series(y[:9]))
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-9)


def test_target_selects_the_output_and_its_column_of_y():
    X, y = make_numeric_data("regression")
    outputs = np.column_stack([X[:, 2], y])
    expected = fit_frozen(Ridge().fit(X, y), X[:7]).explain_loss(X[:9], y[:9])
    model = Ridge().fit(X, outputs)
    for labels in (outputs[:9], y[:9]):
        actual = fit_frozen(model, X[:7], target=1).explain_loss(X[:9], labels)
        np.testing.assert_allclose(actual.values, expected.values, atol=1e-9)
    with pytest.raises(ValueError, match="Set target"):
        fit_frozen(model, X[:7]).explain_loss(X[:9], outputs[:9])


@pytest.mark.parametrize("name", ["boosted", "forest", "black box"])
def test_standard_errors_cover_the_values_against_the_whole_training_set(name):
    model, X, y = fit_model(name, n_rows=1500, n_features=4)
    explainer = ExplanationUncertainty(FrozenEstimator(model), random_state=0).fit(X[20:])
    low, high = explainer.explain_loss(X[:20], y[:20]).confidence_interval()
    expected = enumerate_loss_values(partial(compute_default_losses, model), X[:20], y[:20], X[20:])
    assert np.mean((low <= expected) & (expected <= high)) >= 0.9
    assert np.median(high - low) < np.abs(expected).mean()


def measure_useless_feature_coverage(n_runs=60):
    """Return how often the mean's interval covers zero, and how often a useful one's is below."""
    outcomes = []
    for seed in range(n_runs):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(3100, 2))
        y = X[:, 0] + rng.normal(size=len(X))
        # The model relies on the second feature as much as on the first.
        model = LinearRegression().fit(X, X.sum(axis=1))
        explainer = ExplanationUncertainty(FrozenEstimator(model), random_state=0).fit(X[:100])
        low, high = explainer.explain_loss(X[100:], y[100:]).compare_means().confidence_interval()
        outcomes.append([np.ravel(low)[1] <= 0 <= np.ravel(high)[1], np.ravel(high)[0] < 0])
    return np.mean(outcomes, axis=0)


def test_mean_of_a_useless_feature_includes_zero_and_that_of_a_useful_one_does_not():
    coverage, power = measure_useless_feature_coverage()
    assert coverage >= 0.92
    assert power >= 0.9


def test_mean_of_a_useless_feature_excludes_zero_without_the_background_variance(monkeypatch):
    monkeypatch.setattr(LossSolver, "_measure_draw_variance", lambda self, batch: 0.0)
    assert measure_useless_feature_coverage(n_runs=20)[0] < 0.7


@pytest.mark.parametrize(
    ("name", "labels", "loss", "message"),
    [
        ("logistic", [0, 1, 2], "auto", r"does not know, such as 2\. Its classes are \[0, 1\]"),
        ("logistic", [0, 1, np.nan], "auto", "does not know, such as nan"),
        ("logistic", ["0", "1", "1"], "auto", "does not know, such as '0', '1'"),
        ("logistic", [0, 1], "auto", r"each of the 3 rows of X, but has shape \(2,\)"),
        ("logistic", None, "auto", "each of the 3 rows"),
        ("logistic", np.eye(3), "auto", "one class for each row"),
        ("logistic", [0, 1, 1], "hinge", "loss='hinge'"),
        ("logistic", [0, 1, 1], lambda y, p: np.mean(y - p), "one loss for each row"),
        ("logistic", [0, 1, 1], lambda y, p: np.full(len(y), np.inf), "returned inf"),
        ("ridge", [0, 1, np.nan], "auto", "finite number for each row"),
        ("ridge", ["a", "b", "c"], "auto", "finite number for each row"),
        ("ridge", np.eye(3), "auto", "y has 3 columns"),
        ("ridge", [0, 1, 1], "log_loss", "needs a classifier"),
    ],
)
def test_invalid_labels_or_loss_raise_with_the_cause(name, labels, loss, message):
    model, X, _ = fit_model(name)
    with pytest.raises(ValueError, match=message):
        fit_frozen(model, X[:7]).explain_loss(X[:3], labels, loss)


def test_log_loss_of_a_function_that_returns_no_probabilities_raises():
    X, y = make_numeric_data()
    explainer = ExplanationUncertainty(lambda rows: rows[:, 0], background=X[:7]).fit(X)
    with pytest.raises(ValueError, match="outputs range from"):
        explainer.explain_loss(X[:3], y[:3], "log_loss")


def test_losses_of_different_outputs_or_functions_are_not_compared():
    X = np.random.default_rng(0).normal(size=(60, 3))
    y = X[:, :2] * [1, 2]
    model = FrozenEstimator(LinearRegression().fit(X, y))
    first, second = (ExplanationUncertainty(model, target=i).fit(X) for i in range(2))
    assert second.explain_loss(X, y).output == "squared error of output 1"
    with pytest.raises(ValueError, match="squared error of output 0"):
        second.explain_loss(X, y).detect_drift(first.explain_loss(X, y))
    assert first.explain_loss(X, y, np.subtract).output == "loss (subtract) of output 0"


def test_callable_loss_receives_structured_labels():
    X = np.random.default_rng(0).normal(size=(30, 3))
    y = np.rec.fromarrays([X[:, 1] > 0, X[:, 0]], names="event,time")
    explainer = ExplanationUncertainty(FrozenEstimator(Ridge().fit(X, y.time))).fit(X)
    result = explainer.explain_loss(X, y, lambda y_true, y_pred: (y_true["time"] - y_pred) ** 2)
    np.testing.assert_allclose(result.values, explainer.explain_loss(X, y.time).values, atol=1e-9)


def test_model_with_offsets_raises():
    X = np.random.default_rng(0).normal(size=(60, 3))
    y = X[:, 0] > 0
    explainer = ExplanationUncertainty(LGBMClassifier(n_estimators=2, verbose=-1), random_state=0)
    with pytest.raises(ValueError, match="fitted with offsets"):
        explainer.fit(X, y, init_score=X[:, 1]).explain_loss(X, y)
