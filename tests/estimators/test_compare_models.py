"""`compare_models`, against independent references. benchmarks/candidates.py has longer runs."""

import pickle
from dataclasses import FrozenInstanceError, fields, replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from joblib import parallel_config
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import IsolationForest, RandomForestClassifier, RandomForestRegressor
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import (
    LinearRegression,
    LogisticRegression,
    PoissonRegressor,
    QuantileRegressor,
    Ridge,
)
from sklearn.model_selection import (
    GridSearchCV,
    KFold,
    LeaveOneOut,
    RepeatedKFold,
    ShuffleSplit,
    TimeSeriesSplit,
    cross_val_score,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from xgboost import XGBClassifier

from sklearn_uxai import (
    ExplanationUncertainty,
    ModelComparison,
    UncertainEnsembleClassifier,
    UncertainEnsembleRegressor,
    compare_models,
    load,
    most_stable,
)
from sklearn_uxai._statistics.candidates import (
    compute_attribution_products,
    compute_score_standard_errors,
    describe_uselessness,
    estimate_stability,
)
from sklearn_uxai._statistics.importance import RowSample
from sklearn_uxai._statistics.resampling import ResamplingDesign
from tests.datasets import make_numeric_data

COEFFICIENTS = np.array([1.0, -0.5, 0.25, 0.0])


def make_linear_data(n_rows=200, seed=0, noise_std=1.0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, len(COEFFICIENTS)))
    return X, X @ COEFFICIENTS + rng.normal(scale=noise_std, size=n_rows)


def select_columns(columns, model):
    return make_pipeline(make_column_transformer(("passthrough", columns)), model)


def make_small_regressor(model=None, **options):
    """Return an ensemble of few members, which is quicker to compare than the default of 30."""
    model = Ridge() if model is None else model
    return UncertainEnsembleRegressor(model, **{"n_estimators": 4} | options)


def make_small_classifier(model):
    return UncertainEnsembleClassifier(model, n_estimators=4)


def assert_results_equal(actual, expected):
    for field in fields(expected):
        assert_array_equal(getattr(actual, field.name), getattr(expected, field.name), field.name)


@pytest.fixture(scope="module")
def comparison():
    """Least squares on three sets of columns, and a model that is shrunk to a constant."""
    candidates = {
        "all": LinearRegression(),
        "first two": select_columns([0, 1], LinearRegression()),
        "third": select_columns([2], LinearRegression()),
        "collapsed": Ridge(1e7),
    }
    return compare_models(candidates, *make_linear_data(3000), max_rows=400, random_state=0)


# Scores


@pytest.mark.parametrize(
    ("cv", "scoring"),
    [
        (4, None),
        (TimeSeriesSplit(3), "neg_mean_absolute_error"),
        (LeaveOneOut(), "neg_mean_squared_error"),
        (list(RepeatedKFold(n_splits=2, n_repeats=2, random_state=0).split(range(60))), "r2"),
    ],
)
def test_fold_scores_equal_cross_val_score(cv, scoring):
    X, y = make_linear_data(60, noise_std=0.3)
    actual = compare_models({"a": Ridge()}, X, y, cv=cv, scoring=scoring, random_state=0)
    assert_allclose(actual.fold_scores[0], cross_val_score(Ridge(), X, y, cv=cv, scoring=scoring))


def test_weights_reach_fits_and_scores_with_and_without_metadata_routing():
    X, y = make_linear_data()
    weights = np.random.default_rng(0).exponential(size=len(y))
    expected = [
        Ridge().fit(X[train], y[train], weights[train]).score(X[test], y[test], weights[test])
        for train, test in KFold().split(X)
    ]
    actual = compare_models({"a": make_pipeline(Ridge())}, X, y, sample_weight=weights)
    assert_allclose(actual.fold_scores[0], expected)
    with config_context(enable_metadata_routing=True):
        model = make_pipeline(Ridge().set_fit_request(sample_weight=True))
        actual = compare_models({"a": model}, X, y, sample_weight=weights, scoring="r2")
    assert_allclose(actual.fold_scores[0], expected)


def test_score_interval_has_corrected_standard_error_and_student_quantile(comparison):
    expected = comparison.fold_scores.std(axis=1, ddof=1) * np.sqrt(1 / 5 + 1 / 4)
    assert_allclose(comparison.score_standard_errors, expected)
    assert_allclose(comparison.score_interval()[1] - comparison.scores, 2.776445 * expected, 1e-5)


def test_score_standard_error_does_not_vanish_with_repeated_splits():
    """The score of a constant is a mean of its test rows, and its error is that of their mean."""
    rng = np.random.default_rng(0)
    row_scores = rng.normal(size=(400, 100))
    fold_scores = np.transpose(
        [row_scores[:, rng.permutation(100)[:20]].mean(axis=1) for _ in range(50)]
    )
    standard_errors = compute_score_standard_errors(fold_scores, test_to_train_ratio=20 / 80)
    assert standard_errors.mean() == pytest.approx(fold_scores.mean(axis=1).std(), rel=0.1)


# Stability, importance and agreement


def test_stability_and_its_interval_match_closed_form_of_least_squares():
    """Each of the d coefficients has the variance σ² / (n - d - 2) over training sets."""
    model = make_small_regressor(LinearRegression(), n_estimators=10)
    results = [
        compare_models({"a": model}, *make_linear_data(seed=seed), cv=2, random_state=seed)
        for seed in range(20)
    ]
    variance = len(COEFFICIENTS) / (results[0].n_training_rows - len(COEFFICIENTS) - 2)
    signal = COEFFICIENTS @ COEFFICIENTS + variance
    expected = signal / (signal + variance)
    stabilities = np.array([x.stabilities[0] for x in results])
    assert 1 - stabilities.mean() == pytest.approx(1 - expected, rel=0.2)
    low, high = np.hstack([x.stability_interval() for x in results])
    assert np.count_nonzero((low <= expected) & (expected <= high)) >= 17
    standard_error = np.mean([x.stability_standard_errors for x in results])
    assert standard_error == pytest.approx(stabilities.std(ddof=1), rel=0.4)


@pytest.mark.parametrize(
    ("pair_count", "unit_count", "row_count", "stds"),
    [
        (5, 200, 200, (0.05, 0.05)),
        (100, 200, 20, (0.05, 0.05)),
        (60, 200, 100, (0.5, 0.5)),
        (60, 12, 100, (0.05, 0.05)),
    ],
    ids=["few members", "few rows", "weak signal", "few groups"],
)
def test_stability_standard_error_counts_each_source(pair_count, unit_count, row_count, stds):
    """Each case is dominated by one source. The attributions are those of a linear model."""
    rng = np.random.default_rng(0)
    design = ResamplingDesign(
        np.full(2 * pair_count, 0.5 / pair_count), "data", 1.0, 0.5, 0.0, unit_count
    )
    rows = RowSample(np.full(row_count, 1 / row_count), np.arange(row_count))
    estimates = []
    for _ in range(100):
        unit_effects = rng.normal(scale=stds, size=(unit_count, 2)) * unit_count**0.5
        unit_effects *= rng.normal(size=(unit_count, 1))  # a column times a residual
        sides = rng.permuted(np.tile([-1.0, 1.0], (pair_count, unit_count // 2)), axis=1)
        half_differences = sides @ unit_effects / unit_count
        coefficients = np.array([2, 0]) + unit_effects.mean(axis=0)
        member_coefficients = coefficients + np.stack([half_differences, -half_differences], axis=1)
        X = rng.normal(size=(row_count, 2))
        member_values = member_coefficients.reshape(-1, 1, 2) * X
        estimates.append(estimate_stability(coefficients * X, member_values, design, rows))
    stabilities, standard_errors, _ = np.transpose(estimates)
    assert 0.7 < np.sqrt(np.square(standard_errors).mean()) / stabilities.std() < 1.5


def test_stability_equals_that_of_attributions():
    X, y = make_linear_data()
    result = ExplanationUncertainty(make_small_regressor(), random_state=0).fit(X, y).explain(X)
    rows = RowSample(np.full(len(X), 1 / len(X)), np.arange(len(X)))
    actual = estimate_stability(result.values, result.member_values, result.retraining, rows)
    assert actual.value == pytest.approx(result.stability)


def test_importances_match_closed_form_and_are_zero_for_unused_columns(comparison):
    expected = np.abs(COEFFICIENTS) * np.sqrt(2 / np.pi)
    assert_allclose(comparison.importances[0], expected, atol=0.06)
    low, high = comparison.importance_intervals[0].T
    assert ((low <= expected) & (expected <= high)).all()
    assert (high - low).max() < 0.2
    assert_array_equal(comparison.importances[1] > 0, [True, True, False, False])
    assert_array_equal(comparison.importances[2] > 0, [False, False, True, False])


def test_agreement_matches_closed_form(comparison):
    squares = COEFFICIENTS**2
    expected = 2 * squares[:2].sum() / (squares.sum() + squares[:2].sum())
    assert comparison.agreement[0, 1] == pytest.approx(expected, abs=0.015)
    assert comparison.agreement[1, 2] == 0
    assert_allclose(comparison.agreement.diagonal(), 1)
    # Two of the three useful candidates use each of the first three features, and one the last.
    assert_allclose(comparison.feature_agreement, [0.5, 0.5, 0.5, 0], atol=0.01)
    assert_allclose(comparison[["all", "first two"]].feature_agreement, [1, 1, 0, 0], atol=0.01)


def test_rows_that_explain_different_classes_do_not_agree():
    classes = np.array([["a", "b"], ["a", "c"]], object)
    products = compute_attribution_products(np.ones((2, 2, 1)), classes, np.array([0.75, 0.25]))
    assert_array_equal(products[..., 0], [[1, 0.75], [0.75, 1]])


def test_importances_are_weighted_and_ignore_rows_of_zero_weight():
    X, y = make_linear_data(400, noise_std=0.1)
    X[::2] *= 100
    y[::2] = 0
    weights = np.arange(400) % 2
    actual = compare_models(
        {"a": make_small_regressor()},
        X,
        y,
        groups=np.arange(400) // 2,
        sample_weight=weights,
        random_state=0,
    )
    assert actual.n_rows == 40
    assert actual.importances.max() < 2


# Selection


@pytest.mark.parametrize("scoring", [None, "roc_auc", "f1"])
def test_useless_candidates_are_never_best(scoring):
    X, y = make_linear_data(300)
    candidates = {
        "collapsed": make_small_classifier(LogisticRegression(C=1e-6, class_weight="balanced")),
        "noise": make_small_classifier(select_columns([3], RandomForestClassifier(3))),
        "dummy": make_small_classifier(DummyClassifier(strategy="constant", constant=1)),
    }
    with pytest.warns(UserWarning, match="best_ is None.*'collapsed' predicts almost a constant"):
        actual = compare_models(
            candidates, X, (y > 0).astype(int), cv=3, scoring=scoring, random_state=0
        )
    assert actual.best_ is None
    assert actual.verdicts == ["useless"] * 3
    assert actual.why_useless[1] == "predicts no better than chance"
    assert actual.why_useless[2] == "predicts almost a constant"
    if scoring == "f1":  # the score alone would not reject them
        assert (actual.scores > actual.constant_score).any()
    if scoring == "roc_auc":
        assert actual.scores[0] > 0.75


def test_useless_candidate_loses_although_it_is_most_stable_and_within_tolerance(comparison):
    stabilities = np.array([0.9, 0.8, 0.7, 1.0])
    assert replace(comparison, within=10.0, stabilities=stabilities).best_ == "all"


def test_candidate_that_scores_below_constant_is_useless():
    X, y = make_linear_data(400, noise_std=1.5)
    candidates = {"overfitted": DecisionTreeRegressor(), "sound": make_small_regressor()}
    actual = compare_models(candidates, X, y, max_rows=10, random_state=0)
    assert actual.why_useless.tolist() == ["scores no better than a constant", ""]


@pytest.mark.parametrize(("coefficient", "min_count", "max_count"), [(0, 0, 6), (0.4, 570, 600)])
def test_usefulness_test_has_its_error_rate_and_power(coefficient, min_count, max_count):
    """Leave-one-out least squares on many columns, where the correction for reuse matters."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 10))
    hat_matrix = X @ np.linalg.pinv(X)
    np.fill_diagonal(hat_matrix, 0)
    rows = RowSample(np.full(200, 1 / 200), np.arange(200))
    targets = coefficient * X[:, :2].sum(axis=1)[:, None] + rng.normal(size=(600, 200, 1))
    count = sum(not describe_uselessness(1, 0, hat_matrix @ y, y, rows) for y in targets)
    assert min_count <= count <= max_count


def test_best_equals_most_stable_of_useful_candidates(comparison):
    rng = np.random.default_rng(0)
    selected_names = set()
    for within in [None, 0.0, 0.3] * 10:
        fold_scores = rng.normal(size=(4, 5))
        stabilities = rng.random(4)
        cv_results = {f"split{i}_test_r2": fold_scores[:3, i] for i in range(5)}
        cv_results["mean_test_r2"] = fold_scores[:3].mean(axis=1)
        cv_results["mean_test_stability"] = stabilities[:3]
        actual = replace(
            comparison, fold_scores=fold_scores, stabilities=stabilities, within=within
        )
        assert actual.best_ == comparison.names[most_stable(within=within)(cv_results)]
        selected_names.add(actual.best_)
    assert selected_names == {"all", "first two", "third"}


def test_candidate_without_stability_warns_and_ranks_below_others():
    full_sample = make_small_regressor(RandomForestRegressor(2, max_depth=4), max_samples=1.0)
    candidates = {"full": full_sample, "weak": make_small_regressor(select_columns([1], Ridge()))}
    with pytest.warns(UserWarning, match=r"Stability is NaN for the candidates \['full'\]"):
        actual = compare_models(candidates, *make_linear_data(500, noise_std=0.1), random_state=0)
    assert actual.scores[0] > actual.scores[1]
    assert actual.verdicts == ["stability unknown", "best"]
    assert np.isnan(actual.importance_intervals[0]).all()
    assert actual["full"].best_ == "full"


# Inputs


class RecordingRidge(Ridge):
    """Records the groups, which are in the last column, of each training set."""

    training_groups = []  # noqa: RUF012

    def fit(self, X, y):
        self.training_groups.append(X[:, -1].astype(int))
        return super().fit(X, y)


def test_groups_stay_whole_in_folds_subsamples_and_held_out_rows(monkeypatch):
    monkeypatch.setattr(RecordingRidge, "training_groups", [])
    X, y = make_linear_data()
    groups = np.arange(200) % 20
    X = np.column_stack([X, groups])
    labels = [f"site {group}" for group in groups]
    actual = compare_models({"a": RecordingRidge()}, X, y, groups=labels, random_state=0)
    assert len(RecordingRidge.training_groups) == 5 + 31
    for training_groups in RecordingRidge.training_groups:
        assert set(np.bincount(training_groups)) == {0, 10}
    assert len(set(np.concatenate(RecordingRidge.training_groups[5:]))) == 16
    assert (actual.n_rows, actual.n_training_rows) == (40, 160)
    assert np.isnan(actual.importance_intervals).all()  # four groups are too few


def test_model_that_memorizes_groups_is_useless():
    rng = np.random.default_rng(0)
    groups = np.arange(200) % 40
    X = rng.normal(size=(40, 2))[groups]
    y = rng.normal(size=40)[groups]
    model = make_small_regressor(DecisionTreeRegressor(), group_by=0)
    assert cross_val_score(model.estimator, X, y).min() > 0.99
    with pytest.warns(UserWarning, match="best_ is None"):
        compare_models({"a": model}, X, y, groups=groups, random_state=0)


@pytest.mark.parametrize("convert", [sparse.coo_array, pl.DataFrame, np.ndarray.tolist])
def test_containers_give_same_result(convert):
    X, y = make_linear_data()
    candidates = {"a": make_small_regressor(make_pipeline(SelectKBest(f_regression, k=2), Ridge()))}
    expected = compare_models(candidates, X, y, cv=2, random_state=0)
    actual = compare_models(candidates, convert(X), pl.Series(y), cv=2, random_state=0)
    assert_allclose(actual.fold_scores, expected.fold_scores, atol=1e-6)
    assert_allclose(actual.stabilities, expected.stabilities, atol=1e-6)
    assert_allclose(actual.importances, expected.importances, atol=1e-6)


def test_frame_with_strings_categories_missing_values_and_duplicate_index(people_dataset):
    X, y = people_dataset
    X = X.astype({"town": "category"}).set_axis([7, "a", 7.5] * 100)
    encoder = make_column_transformer(
        (OneHotEncoder(), ["job", "town"]),
        (make_pipeline(SimpleImputer(), StandardScaler()), ["age", "hours"]),
    )
    candidates = {
        "linear": make_pipeline(encoder, make_small_classifier(LogisticRegression())),
        "boosted": select_columns(["age", "hours"], XGBClassifier(n_estimators=5, n_jobs=1)),
    }
    actual = compare_models(
        candidates, X, pd.Series(y, X.index), cv=2, output="raw", target="poor", random_state=0
    )
    assert actual.best_ == "linear"
    assert actual.is_useful.all()
    assert (actual.output, actual.target.tolist()) == ("raw", ["poor"])
    frame = actual.to_importance_frame()
    assert frame.index[0] == "age"
    assert frame.loc["job", "linear"] > 0
    assert frame.loc["job", "boosted"] == 0


def test_multiclass_search_has_default_score_and_feature_groups():
    X, y = make_numeric_data("multiclass")
    model = GridSearchCV(DecisionTreeClassifier(min_samples_leaf=30), {"max_depth": [1]}, cv=2)
    actual = compare_models(
        {"a": model},
        X,
        y,
        cv=2,
        random_state=0,
        feature_names=list("abcde"),
        feature_groups={"rest": list("cde")},
    )
    assert_allclose(
        actual.fold_scores[0], cross_val_score(model, X, y, cv=2, scoring=actual.scoring)
    )
    assert actual.feature_names.tolist() == ["a", "b", "rest"]
    assert len(actual.target) > 1
    assert actual.importances[0].argmax() == 0


def test_class_of_one_row_is_never_held_out():
    X, y = make_linear_data(50, noise_std=0.1)
    labels = np.where(np.arange(50) == 0, 2, y > 0)
    model = make_small_classifier(DecisionTreeClassifier(max_depth=2))
    options = {"cv": KFold(2), "scoring": "accuracy", "target": 2}
    for seed in range(5):
        assert compare_models({"a": model}, X, labels, **options, random_state=seed).n_rows == 10


def test_target_selects_output_of_regressor():
    X, y = make_linear_data(noise_std=0.1)
    Y = np.column_stack([y, X[:, 3]])
    actual = compare_models({"a": make_small_regressor()}, X, Y, target=1, random_state=0)
    assert actual.importances[0].argmax() == 3


def test_result_is_independent_of_n_jobs_and_of_other_candidates():
    X, y = make_linear_data(noise_std=0.3)
    tree = make_small_regressor(DecisionTreeRegressor(max_features=2, max_depth=4))
    options = {"cv": KFold(3, shuffle=True), "random_state": 0}
    expected = compare_models({"a": tree}, X, y, **options)
    with parallel_config("threading"):
        actual = compare_models({"b": make_small_regressor(), "a": tree}, X, y, n_jobs=2, **options)
    assert_results_equal(actual["a"], expected)


def test_arguments_are_not_modified():
    X, y = make_linear_data()
    model = make_pipeline(StandardScaler(copy=False), make_small_regressor())
    cv = KFold(3, shuffle=True, random_state=np.random.RandomState(0))
    arguments = ({"a": model, "fitted": clone(model).fit(X.copy(), y)}, X, y)
    expected = pickle.dumps((arguments, cv))
    compare_models(*arguments, cv=cv)
    assert pickle.dumps((arguments, cv)) == expected


FROZEN_MODEL = FrozenEstimator(LogisticRegression().fit([[0], [1]], [0, 1]))


@pytest.mark.parametrize(
    ("candidate", "error", "message"),
    [
        (FROZEN_MODEL, TypeError, "frozen"),
        (CalibratedClassifierCV(FROZEN_MODEL), TypeError, "frozen"),
        (np.mean, TypeError, "classifier or regressor"),
        (IsolationForest(), TypeError, "classifier or regressor"),
        (ExplanationUncertainty(LogisticRegression()), TypeError, "is an explainer"),
        (SVC(kernel="precomputed"), ValueError, "precomputed kernel"),
        (UncertainEnsembleClassifier(group_by=0), ValueError, "group_by=0, but groups=None"),
        (LogisticRegression(C=-1), ValueError, "'C' parameter"),
        (LinearSVC(), ValueError, "needs probabilities"),
        (QuantileRegressor(quantile=0.9), ValueError, "predicts a quantile"),
    ],
)
def test_invalid_candidate_raises_with_its_name(candidate, error, message):
    X, y = make_linear_data(60)
    with pytest.raises(error, match=message) as raised:
        compare_models({"mine": candidate}, X, (y > 0).astype(int))
    assert raised.match(r"candidates\['mine'\]")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"candidates": {}}, ValueError, "at least one model"),
        ({"candidates": [Ridge()]}, TypeError, "must be a dict"),
        ({"candidates": {1: Ridge()}}, TypeError, "must be strings, got 1"),
        ({"candidates": {"a": Ridge(), "b": SVC()}}, TypeError, r"\['b'\] are classifiers"),
        ({"X": np.ones((20, 2)), "y": np.ones(20)}, ValueError, "at least 50, got 20"),
        ({"y": None}, ValueError, "requires y"),
        ({"y": np.full(60, np.nan)}, ValueError, "y contains NaN"),
        ({"y": np.array([None, 1] * 30)}, ValueError, "y has missing values"),
        ({"groups": np.arange(60) % 6}, ValueError, "10 independent groups, but X has 6"),
        ({"groups": np.arange(60) % 20, "cv": KFold()}, ValueError, "must keep groups whole"),
        ({"cv": ShuffleSplit(1)}, ValueError, "at least 2 splits"),
        ({"cv": LeaveOneOut()}, ValueError, "different targets in each test fold"),
        ({"scoring": ["r2"]}, TypeError, "one name or one callable"),
        ({"scoring": lambda *_: np.nan}, ValueError, "scoring gave nan on split 0"),
        ({"sample_weight": -np.ones(60)}, ValueError, "negative weight"),
        ({"max_rows": 1}, ValueError, "max_rows"),
        ({"within": -1}, ValueError, "within"),
    ],
)
def test_invalid_argument_raises(arguments, error, message):
    X, y = make_linear_data(60)
    with pytest.raises(error, match=message):
        compare_models(**{"candidates": {"a": Ridge()}, "X": X, "y": y} | arguments)


@pytest.mark.parametrize(
    ("models", "scoring", "message"),
    [
        ((LogisticRegression(), LinearSVC()), "accuracy", "its log-odds and 'b' its margin"),
        ((Ridge(), PoissonRegressor()), "r2", "its prediction and 'b' its margin"),
    ],
)
def test_different_output_units_raise(models, scoring, message):
    X, y = make_linear_data(60)
    candidates = dict(zip("ab", models, strict=True))
    with pytest.raises(ValueError, match=message):
        compare_models(candidates, X, (y > 0).astype(int), cv=2, scoring=scoring, output="raw")


# The result


def test_result_is_frozen_and_survives_save_and_pickle(comparison, tmp_path):
    with pytest.raises(FrozenInstanceError):
        comparison.scoring = "other"
    comparison.save(tmp_path / "comparison.npz")
    for actual in load(tmp_path / "comparison.npz"), pickle.loads(pickle.dumps(comparison)):
        assert isinstance(actual, ModelComparison)
        assert_results_equal(actual, comparison)
        assert (
            repr(actual) == "ModelComparison(4 candidates x 4 features, best_='all', scoring='r2')"
        )
    assert b"sklearn.linear_model" not in pickle.dumps(comparison)
    assert len(pickle.dumps(comparison)) < 8 * comparison.n_rows  # less than a float for each row


def test_selection_and_frames_follow_names(comparison):
    subset = comparison[["collapsed", "third"]]
    assert (list(subset), subset.best_) == (["collapsed", "third"], "third")
    assert_array_equal(subset.agreement, comparison.agreement[np.ix_([3, 2], [3, 2])])
    frame = comparison.to_frame()
    assert frame["verdict"].tolist() == ["best", "lower score", "lower score", "useless"]
    assert_array_equal(subset.to_frame()["stability"], frame["stability"].iloc[[3, 2]])
    assert_array_equal(comparison.to_importance_frame()["all"], comparison.importances[0])
    with pytest.raises(KeyError, match="got 'other'"):
        comparison["other"]


def test_plot_states_verdict_and_keeps_user_text(comparison):
    names = np.array(["$\\bad{$", *comparison.names[1:]], object)
    display = replace(comparison, names=names, feature_names=names).plot(max_features=3)
    display.figure_.canvas.draw()  # mathtext would raise
    assert display.figure_.get_suptitle().startswith("Best: “\\$\\bad{\\$”")
    score_ax, stability_ax, table_ax = display.ax_
    assert_allclose([x.get_xdata()[0] for x in score_ax.lines[:4]], comparison.scores)
    assert_allclose([x.get_xdata()[0] for x in stability_ax.lines], comparison.stabilities[:3])
    assert_allclose(table_ax.images[0].get_array(), comparison.importances.T[:3])
    assert comparison["collapsed"].plot().figure_.get_suptitle().startswith("No candidate")
    pyplot.close("all")
