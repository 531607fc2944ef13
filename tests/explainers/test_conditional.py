"""Conditional Shapley values by a copula, and the columns that a normal fit rejects."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from sklearn_uxai import ExplanationUncertainty
from sklearn_uxai._fitting import pipeline
from sklearn_uxai.explainers import KernelShap, SamplingShapley, Shapley
from tests.datasets import add_encoder
from tests.reference import (
    assert_efficient,
    compute_shapley_values,
    enumerate_shapley_values,
    explain_model,
    list_coalitions,
)

CORRELATION = np.array([[1, 0.8, 0.3], [0.8, 1, 0.5], [0.3, 0.5, 1]])
COEFFICIENTS = np.array([1, 0, -0.5])
COPULA = Shapley(conditional="copula")
FAST_COPULA = Shapley(conditional="copula", max_permutations=1)


def draw_scores(n_rows, seed=0):
    return np.random.default_rng(seed).multivariate_normal(np.zeros(3), CORRELATION, n_rows)


def predict_linear(X):
    return X @ COEFFICIENTS


def compute_closed_form(scores, is_log_normal, column_to_feature=(0, 1, 2)):
    """Return the values of `predict_linear` under the true distribution."""
    coalition_values = []
    for is_present in list_coalitions(max(column_to_feature) + 1)[:, column_to_feature]:
        covariances = CORRELATION[is_present]
        slopes = np.linalg.solve(covariances[:, is_present], covariances)
        means = scores[:, is_present] @ slopes
        if is_log_normal:
            means = np.exp(means + (1 - (slopes * covariances).sum(axis=0)) / 2)
        coalition_values.append(predict_linear(means))
    return np.array([compute_shapley_values(values) for values in np.transpose(coalition_values)])


def enumerate_conditional_values(outputs, X, rows):
    """Return the values of discrete rows, from the mean output of the rows of X that match."""
    return np.array(
        [
            compute_shapley_values(
                np.array(
                    [
                        outputs[(X[:, is_present] == row[is_present]).all(axis=1)].mean()
                        for is_present in list_coalitions(X.shape[1])
                    ]
                )
            )
            for row in rows
        ]
    )


def fit_explainer(model, X, explainer=COPULA, seed=0, **options):
    return ExplanationUncertainty(model, explainer=explainer, random_state=seed, **options).fit(X)


def assert_within_standard_errors(result, expected, max_standard_error):
    assert (np.abs(result.values - expected) < 3.5 * result.standard_error).all()
    assert result.standard_error.max() < max_standard_error


@pytest.mark.parametrize("explainer_class", [Shapley, SamplingShapley, KernelShap])
@pytest.mark.parametrize("is_log_normal", [False, True])
def test_values_match_the_closed_form(explainer_class, is_log_normal):
    to_columns = np.exp if is_log_normal else np.positive
    scores = np.array([[-1, -1, 0.5], [1, 0.5, -0.5]])
    X = to_columns(draw_scores(4000))
    estimator = fit_explainer(predict_linear, X, explainer_class(conditional="copula"))
    result = estimator.explain(to_columns(scores))
    expected = compute_closed_form(scores, is_log_normal)
    assert np.abs(expected[:, 1]).max() > 0.3  # the model ignores this column
    assert_within_standard_errors(result, expected, max_standard_error=0.1)
    assert_efficient(result, predict_linear(to_columns(scores)))
    np.testing.assert_allclose(result.base_values, predict_linear(X).mean())
    assert result.method == (
        "copula_kernel" if explainer_class is KernelShap else "copula_sampling"
    )


def test_standard_error_covers_the_fit_to_a_small_background():
    """Sampling is made precise, so that nearly all of the error comes from the 150 rows."""
    explainer = Shapley(conditional="copula", tolerance=0, max_permutations=800)
    z_scores = []
    for seed in range(30):
        X, rows = np.split(draw_scores(154, seed), [150])
        result = fit_explainer(predict_linear, X, explainer, seed).explain(rows)
        z_scores.append((result.values - compute_closed_form(rows, False)) / result.standard_error)
    assert np.mean(np.abs(z_scores) < 1.96) > 0.92
    assert 0.75 < np.sqrt(np.mean(np.square(z_scores))) < 1.1


def test_groups_match_the_closed_form_through_a_pipeline():
    X = np.exp(draw_scores(4000))
    model = make_pipeline(FunctionTransformer(np.log), LinearRegression())
    model.fit(X, predict_linear(np.log(X)))
    estimator = fit_explainer(FrozenEstimator(model), X, feature_groups={"outer": [0, 2]})
    expected = compute_closed_form(np.log(X[:4]), False, column_to_feature=(0, 1, 0))
    assert_within_standard_errors(estimator.explain(X[:4]), expected, max_standard_error=0.1)


def test_background_weights_define_the_distribution():
    """Half of the rows have no dependence, and almost no weight."""
    X = np.exp(np.vstack([draw_scores(2000), np.random.default_rng(1).normal(1, 1, (2000, 3))]))
    estimator = ExplanationUncertainty(predict_linear, explainer=COPULA, random_state=0)
    estimator.fit(X, background_weight=np.repeat([1, 1e-6], 2000))
    scores = np.array([[-1, -1, 0.5]])
    expected = compute_closed_form(scores, is_log_normal=True)
    assert_within_standard_errors(estimator.explain(np.exp(scores)), expected, 0.1)


def test_independent_columns_give_the_interventional_values():
    """A full factorial design has no association at all."""
    X = np.stack(np.meshgrid(np.arange(12.0) ** 2, [0, 1, 5], [0, 1]), axis=-1).reshape(-1, 3)
    X = np.tile(X, (30, 1))

    def predict_product(X):
        return np.sqrt(X[:, 0]) * X[:, 1] / 10 + X[:, 2]

    result = fit_explainer(predict_product, X).explain(X[[3, 40, 71]])
    expected = enumerate_shapley_values(predict_product, X[[3, 40, 71]], X[:72])
    assert_within_standard_errors(result, expected, max_standard_error=0.15)


def test_two_categorical_columns_match_enumeration():
    """The background merges the duplicates, so its 12 rows stand for 5,000."""
    rng = np.random.default_rng(0)
    left = rng.choice(3, 5000, p=[0.6, 0.3, 0.1])
    X = np.column_stack([left, np.where(rng.random(5000) < 0.7, 2 - left, rng.choice(4, 5000))])
    frame = pd.DataFrame(X, columns=["left", "right"]).astype(str)
    model = make_pipeline(OneHotEncoder(sparse_output=False), LinearRegression())
    model.fit(frame, X[:, 0] % 2 + (X[:, 1] == 3))
    row_indices = np.unique(X, axis=0, return_index=True)[1]
    result = fit_explainer(FrozenEstimator(model), frame).explain(frame.iloc[row_indices])
    expected = enumerate_conditional_values(model.predict(frame), X, X[row_indices])
    assert_within_standard_errors(result, expected, max_standard_error=0.06)


@pytest.mark.parametrize("kind", ["zero_inflated", "missing", "integer"])
def test_an_unused_duplicate_gets_half_of_the_value(kind):
    scores = draw_scores(3000)[:, 0]
    column = {
        "zero_inflated": np.where(scores > 0.8, scores**2, 0),
        "missing": np.where(scores < -0.5, np.nan, scores),
        "integer": np.rint(4 * scores),
    }[kind]
    X = np.column_stack([column, column])
    rows = X[np.argsort(scores)[[100, 1500, 2500, 2900]]]
    result = fit_explainer(lambda X: np.nan_to_num(X[:, 0], nan=-3), X).explain(rows)
    half_sums = result.values.sum(axis=1, keepdims=True) / 2
    assert_within_standard_errors(result, half_sums, max_standard_error=0.06 * np.nanmax(X))


def test_randomly_missing_values_do_not_weaken_the_dependence():
    X = draw_scores(4000)[:, :2]
    X[np.random.default_rng(1).random(4000) < 0.5, 0] = np.nan
    result = fit_explainer(lambda X: np.nan_to_num(X[:, 0]), X).explain([[1.0, 1.0]])
    # Given only the second column, the first has a mean of 0.8 in the half of rows that have it.
    assert_within_standard_errors(result, [[0.8, 0.2]], max_standard_error=0.03)


def make_mixed_frame(n_rows=400):
    rng = np.random.default_rng(0)
    scores = draw_scores(n_rows)
    return pd.DataFrame(
        {
            "income": np.exp(3 * scores[:, 0]),
            "count": rng.poisson(np.exp(1 + scores[:, 1])),
            "is_member": scores[:, 1] > 1,
            "level": pd.cut(scores[:, 2], [-9, -1, 0, 3, 9], labels=list("abcd")),
            "city": np.where(scores[:, 0] > 1, None, rng.zipf(1.5, n_rows).astype(str)),
            "rate": np.where(scores[:, 2] < -1, np.nan, rng.random(n_rows)),
            "nullable": pd.array(np.where(scores[:, 1] > 0.5, None, 7), "Int64"),
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(np.rint(50 * scores[:, 0]), "D"),
            "ratio": np.where(scores[:, 0] > 2, np.inf, scores[:, 0]),
            "constant": 1.5,
        }
    )


@pytest.mark.parametrize("explainer", [FAST_COPULA, KernelShap(conditional="copula", tolerance=1)])
def test_model_receives_only_entries_of_the_background_and_the_row(explainer):
    X = make_mixed_frame()
    inputs = []

    def record_rows(rows):
        inputs.append(rows)
        return np.log(rows["income"].to_numpy()) + rows["is_member"].to_numpy()

    estimator = fit_explainer(record_rows, X, explainer)
    row = X[:1].assign(income=1e9, count=-5, city="unseen", constant=np.nan)
    inputs.clear()
    result = estimator.explain(row)
    received = pd.concat(inputs)
    allowed = pd.concat([X, row])
    assert len(received) > 2000
    assert received.dtypes.equals(allowed.dtypes)
    for name in X:
        assert received[name].dropna().isin(allowed[name]).all()
        assert received[name].isna().any() == allowed[name].isna().any()
    assert_efficient(result, record_rows(row))
    assert np.isfinite(result.standard_error).all()


def test_containers_give_the_same_values():
    X = np.exp(draw_scores(300)) * (draw_scores(300, seed=1) > -0.5)
    frame = pl.DataFrame(X, schema=["a", "b", "c"])
    expected, *actual = (
        explain_model(
            LinearRegression().fit(rows, X[:, 0]), rows[:2], rows, explainer=FAST_COPULA
        ).values
        for rows in (X, sparse.csr_array(X), frame)
    )
    np.testing.assert_allclose(actual, [expected] * 2, atol=1e-4)


def test_composing_encoded_rows_equals_encoding_composed_rows(people_dataset):
    X, y = people_dataset
    model = add_encoder(LogisticRegression(max_iter=500), sparse_threshold=0).fit(X, y)
    actual, expected = (
        fit_explainer(estimator, X, FAST_COPULA, background=X).explain(X[:3])
        for estimator in (FrozenEstimator(model), lambda X: model.predict_proba(X)[:, 1])
    )
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-9)
    np.testing.assert_allclose(actual.standard_error, expected.standard_error, atol=1e-9)


def test_ensemble_results_depend_on_neither_the_batch_nor_pickling():
    X = draw_scores(300)
    y = np.digitize(X[:, 0] + X[:, 2], [-1, 1])
    models = [LogisticRegression(C=C) for C in (0.01, 1)]
    estimator = ExplanationUncertainty(models, explainer=COPULA, random_state=0).fit(X, y)
    result = estimator.explain(X[:6])
    assert len(set(result.target)) > 1
    single_result = pickle.loads(pickle.dumps(estimator)).explain(X[4:5])
    class_result = estimator.explain_targets(X[4:5])[result.target[4]]
    for actual in (single_result, class_result):
        np.testing.assert_allclose(actual.member_values, result.member_values[:, 4:5], atol=1e-12)
        np.testing.assert_allclose(actual.standard_error, result.standard_error[4:5], atol=1e-12)
    assert_efficient(result, estimator.predict_proba(X[:6]).max(axis=1))


def test_single_feature_gets_the_whole_difference():
    X = draw_scores(100)[:, :1]
    result = fit_explainer(lambda X: X[:, 0] ** 2, X).explain(X[:2])
    np.testing.assert_allclose(result.values, X[:2] ** 2 - np.mean(X**2))


def test_faithfulness_masks_features_conditionally():
    X = np.random.default_rng(0).normal(size=(200, 3))
    X[:, 1] = X[:, 0] + X[:, 1] / 100
    estimator = fit_explainer(lambda X: 5 * X[:, 0] + X[:, 2], X)
    # Masking either duplicate has no effect, although they have the largest values.
    assert estimator.evaluate([[1.5, 1.5, 1]]).faithfulness < -0.9


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((100, 3), {"background": "mean"}, "at least 20 rows.*has 1 effective"),
        ((100, 40), {}, "at least 120 rows.*has 100 effective"),
        ((30, 257), {}, "at most 256 numeric columns.*has 257"),
        ((100, 3), {"explainer": Shapley(conditional=True)}, "got conditional=True"),
    ],
)
def test_unsuitable_background_or_option_raises(shape, options, message):
    X = np.random.default_rng(0).normal(size=shape)
    with pytest.raises(ValueError, match=message):
        fit_explainer(FrozenEstimator(LinearRegression().fit(X, X[:, 0])), X, **options)


@pytest.mark.parametrize("explainer", [COPULA, KernelShap(conditional="gaussian")])
def test_losses_and_interactions_reject_a_conditional_explainer(explainer):
    X = draw_scores(100)
    estimator = fit_explainer(FrozenEstimator(LinearRegression().fit(X, X[:, 0])), X, explainer)
    with pytest.raises(ValueError, match="interventional Shapley values only"):
        estimator.explain_interactions(X[:1])
    with pytest.raises(ValueError, match="interventional Shapley values only"):
        estimator.explain_loss(X[:1], X[:1, 0])


@pytest.mark.parametrize(
    ("transform_column", "problem"),
    [
        (np.exp, "has a skewness of"),
        (lambda x: x.argsort().argsort() / 1000, "is bounded, and 8%"),
        (lambda x: np.where(x > 0, "yes", "no"), "is categorical"),
        (np.rint, "is discrete"),
        (lambda x: np.where(x > 1, np.nan, x), r"is missing in 1\d%"),
    ],
)
def test_gaussian_conditioning_names_the_columns_that_are_not_normal(transform_column, problem):
    X = pd.DataFrame(draw_scores(1000), columns=["normal", "odd", "constant"]).assign(constant=1)
    X["odd"] = transform_column(X["odd"].to_numpy())
    with pytest.raises(ValueError, match=f"columns: 'odd' {problem}[^;]*conditional='copula'"):
        fit_explainer(lambda X: X["normal"], X, Shapley(conditional="gaussian"))


def test_gaussian_conditioning_rejects_a_skewed_column_of_few_rows():
    X = np.random.default_rng(0).exponential(size=(70, 3))
    with pytest.raises(ValueError, match=r"'x0'.*'x1'.*'x2'"):
        fit_explainer(predict_linear, X, Shapley(conditional="gaussian"))


@pytest.mark.parametrize("conditional", ["copula", "gaussian"])
def test_dropped_identifier_is_not_stored_but_a_dropped_number_is_credited(conditional):
    X = pd.DataFrame(draw_scores(200), columns=list("abc"))
    X["id"] = [f"canary{i}" for i in range(len(X))]
    encoder = make_column_transformer(("passthrough", ["a", "c"]))
    model = FrozenEstimator(make_pipeline(encoder, LinearRegression()).fit(X, X.a))
    estimator = fit_explainer(model, X, Shapley(conditional=conditional))
    result = estimator.explain(X[:5])
    assert b"canary" not in pickle.dumps((estimator, result))
    assert np.abs(result.values[:, 1]).mean() > 0.1


@pytest.mark.parametrize("n_rows", [12, 50, 1000])
def test_gaussian_conditioning_accepts_normal_columns(n_rows):
    X = np.random.default_rng(0).normal(size=(n_rows, 60))
    model = FrozenEstimator(LinearRegression().fit(X, X[:, 0]))
    estimator = fit_explainer(model, X, Shapley(conditional="gaussian"), background=X)
    assert estimator.n_features_in_ == 60


def test_earlier_pickle_of_gaussian_conditioning_on_skewed_columns_still_explains(monkeypatch):
    X = np.exp(draw_scores(500))
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "check_normal_columns", lambda *_: None)
        estimator = fit_explainer(predict_linear, X, KernelShap(conditional="gaussian"))
    restored = pickle.loads(pickle.dumps(estimator))
    np.testing.assert_array_equal(restored.transform(X[:1]), estimator.transform(X[:1]))


def test_shapley_pickled_without_the_parameter_is_interventional():
    explainer = Shapley(tolerance=0.1)
    del explainer.conditional
    restored = pickle.loads(pickle.dumps(explainer))
    assert clone(restored).get_params() == Shapley(tolerance=0.1).get_params()
    assert restored.requirements == Shapley().requirements
