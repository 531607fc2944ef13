"""Survival models, against their libraries' own predictions, enumeration and simulation."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy import stats
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sksurv import ensemble, linear_model, metrics, svm, tree
from sksurv.linear_model.coxph import BreslowEstimator
from sksurv.util import Surv

from sklearn_uxai import (
    ExplanationUncertainty,
    StableRanker,
    StableSelector,
    UncertainEnsembleRegressor,
)
from sklearn_uxai._statistics.survival import SurvivalOutcomes, compute_concordance
from tests.populations import draw_survival_rows
from tests.reference import enumerate_shapley_values, explain_model

X, EVENTS, TIMES = draw_survival_rows(np.random.default_rng(0), 150, censoring_rate=0.5)
Y = Surv.from_arrays(EVENTS, TIMES)
SIGNED_TIMES = np.where(EVENTS, TIMES, -TIMES)
TIME = 0.6
XGBOOST_COX = xgboost.XGBRegressor(objective="survival:cox", n_estimators=8, max_depth=2, n_jobs=1)
make_boosting = partial(ensemble.GradientBoostingSurvivalAnalysis, n_estimators=8, random_state=0)
make_forest = partial(ensemble.RandomSurvivalForest, 4, max_depth=3, random_state=0)

# Each model, with the method and the name of its output.
MODELS = {
    "cox": (linear_model.CoxPHSurvivalAnalysis(), "linear_exact", "log hazard"),
    "pipeline": (
        make_pipeline(StandardScaler(), linear_model.CoxPHSurvivalAnalysis(alpha=1)),
        "linear_exact",
        "log hazard",
    ),
    "coxnet": (
        linear_model.CoxnetSurvivalAnalysis(n_alphas=5, fit_baseline_model=True),
        "linear_exact",
        "log hazard",
    ),
    "componentwise": (
        ensemble.ComponentwiseGradientBoostingSurvivalAnalysis(n_estimators=9),
        "linear_exact",
        "log hazard",
    ),
    "boosting": (make_boosting(), "tree_exact", "log hazard"),
    "dropout": (make_boosting(dropout_rate=0.3), "tree_exact", "log hazard"),
    "forest": (make_forest(), "tree_exact", "risk score"),
    "extra trees": (ensemble.ExtraSurvivalTrees(3, random_state=0), "tree_exact", "risk score"),
    "tree": (tree.SurvivalTree(max_depth=3, random_state=0), "tree_exact", "risk score"),
}
MODELS_WITHOUT_CURVES = {
    "low memory": (make_forest(low_memory=True), "tree_exact", "risk score"),
    "least squares": (make_boosting(loss="squared"), "tree_exact", "survival time"),
    "ridge": (linear_model.IPCRidge(), "linear_exact", "survival time"),
    "svm": (svm.FastSurvivalSVM(random_state=0), "exact", "risk score"),
}


def predict_survival(model, rows):
    times = (model[-1] if hasattr(model, "steps") else model).unique_times_
    return model.predict_survival_function(rows, return_array=True)[:, (times <= TIME).sum() - 1]


def assert_enumerated(result, predict):
    expected = enumerate_shapley_values(predict, X[:20], X[20:23])
    np.testing.assert_allclose(result.values, expected, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(result.predictions, predict(X[:20]), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", MODELS | MODELS_WITHOUT_CURVES)
def test_risk_score_equals_enumeration(name):
    model, method, output = (MODELS | MODELS_WITHOUT_CURVES)[name]
    model = clone(model).fit(X, Y)
    result = explain_model(model, X[:20], X[20:23])
    assert (result.method, result.output) == (method, output)
    assert_enumerated(result, model.predict)


@pytest.mark.parametrize("name", MODELS)
def test_survival_probability_equals_enumeration(name):
    model = clone(MODELS[name][0]).fit(X, Y)
    result = explain_model(model, X[:20], X[20:23], time=TIME)
    assert (result.method, result.output) == (MODELS[name][1], "survival probability at time 0.6")
    assert_enumerated(result, partial(predict_survival, model))


def test_each_xgboost_cox_member_gets_the_baseline_of_its_own_rows():
    ensemble_model = UncertainEnsembleRegressor(XGBOOST_COX, n_estimators=4)
    explainer = ExplanationUncertainty(ensemble_model, time=TIME, background=X[20:23])
    explainer = pickle.loads(pickle.dumps(explainer.fit(X, SIGNED_TIMES)))
    result = explainer.explain(X[:20])
    member = explainer.estimator_.estimators_[1]
    rows = explainer.estimator_.estimators_samples_[1]
    margins = member.predict(X[rows], output_margin=True)
    hazard = BreslowEstimator().fit(margins, EVENTS[rows], TIMES[rows]).cum_baseline_hazard_(TIME)
    expected = enumerate_shapley_values(
        lambda masked_rows: np.exp(-hazard * member.predict(masked_rows)), X[:20], X[20:23]
    )
    assert result.method == "tree_exact"
    np.testing.assert_allclose(result.member_values[1], expected, atol=1e-5)
    assert explainer.set_params(time=None).fit(X, SIGNED_TIMES).explain(X[:1]).output == (
        "hazard ratio"
    )


def test_forest_members_have_the_risk_scale_of_a_full_fit():
    ratios = []
    for rescale_members in (False, True):
        model = UncertainEnsembleRegressor(
            make_forest(), n_estimators=8, rescale_members=rescale_members, random_state=0
        )
        explainer = ExplanationUncertainty(model, background=X[20:23]).fit(X, Y)
        model = explainer.estimator_
        ratios.append(model.predict(X).mean() / model.reference_estimator_.predict(X).mean())
    assert ratios[0] < 0.8
    assert ratios[1] == pytest.approx(1)
    result = explainer.explain(X[:20])
    assert result.method == "tree_exact"
    assert_enumerated(result, model.predict)


def train_aft(rows, y, sample_weight, seed, distribution="normal"):
    matrix = xgboost.DMatrix(rows, weight=sample_weight)
    matrix.set_float_info("label_lower_bound", y["time"])
    matrix.set_float_info("label_upper_bound", np.where(y["event"], y["time"], np.inf))
    params = {"objective": "survival:aft", "aft_loss_distribution": distribution, "max_depth": 2}
    return xgboost.train(params | {"aft_loss_distribution_scale": 1.3, "nthread": 1}, matrix, 8)


@pytest.mark.parametrize(
    ("name", "distribution"),
    [("normal", stats.norm), ("logistic", stats.logistic), ("extreme", stats.gumbel_l)],
)
def test_aft_booster_is_retrained_and_follows_its_distribution(name, distribution):
    retrain = partial(train_aft, distribution=name)
    booster = retrain(X, Y, None, 0)
    options = {"retrain": retrain, "n_retrains": 4, "background": X[20:23], "random_state": 0}
    explainer = ExplanationUncertainty(booster, time=TIME, **options).fit(X, Y)
    result = explainer.explain(X[:20])
    assert result.method == "tree_exact"
    assert result.member_std.any()
    assert_enumerated(
        result, lambda rows: distribution.sf(np.log(TIME / booster.inplace_predict(rows)) / 1.3)
    )
    concordance = metrics.concordance_index_censored(EVENTS, TIMES, -booster.inplace_predict(X))[0]
    stability = explainer.explain(X).stability
    assert explainer.score(X, Y) == pytest.approx((2 * concordance - 1) * stability, abs=0.01)


@pytest.mark.parametrize("seed", range(5))
def test_concordance_equals_that_of_scikit_survival_with_ties_and_weights(seed):
    rng = np.random.default_rng(seed)
    outcomes = SurvivalOutcomes(rng.random(80) < 0.6, rng.integers(1, 12, 80).astype(float))
    risks = rng.integers(0, 9, 80).astype(float)
    counts = rng.integers(0, 3, 80)
    rows = np.arange(80).repeat(counts)
    expected = metrics.concordance_index_censored(*outcomes.take(rows), risks[rows])[0]
    assert compute_concordance(outcomes, risks, counts) == pytest.approx(expected)


def test_ensemble_keeps_groups_and_scores_by_concordance():
    frame = pd.DataFrame(X).add_prefix("x").set_index(np.arange(150)[::-1])
    groups = np.arange(150) // 3
    model = UncertainEnsembleRegressor(MODELS["cox"][0], n_estimators=4, weighting="oob")
    model.fit(frame, Y, groups=groups)
    assert all(set(np.bincount(groups[rows])) <= {0, 3} for rows in model.estimators_samples_)
    expected = metrics.concordance_index_censored(EVENTS, TIMES, model.predict(frame))[0]
    assert model.score(frame, Y) == pytest.approx(expected)


def test_intervals_cover_the_true_log_hazard_attributions():
    coverages = []
    expected = (X[:10] - X[20:23].mean(axis=0)) * [1, -0.6, 0, 0]
    for seed in range(12):
        rows, events, times = draw_survival_rows(np.random.default_rng(seed), 150, 1.0)
        cox_model = linear_model.CoxnetSurvivalAnalysis(alphas=[1e-4])
        model = UncertainEnsembleRegressor(cox_model, n_estimators=10, random_state=seed)
        explainer = ExplanationUncertainty(model, background=X[20:23], random_state=seed)
        result = explainer.fit(rows, Surv.from_arrays(events, times)).explain(X[:10])
        low, high = result.confidence_interval()
        coverages.append((low <= expected) & (expected <= high))
        assert ((low > 0) | (high < 0))[:, 0].all()
    assert np.mean(coverages) >= 0.92


def test_ranker_ranks_by_the_survival_probability():
    model = FrozenEstimator(clone(MODELS["cox"][0]).fit(X, Y))
    ranker = StableRanker(model, k=1, time=TIME, background=X[20:23], n_retrains=4, random_state=0)
    ranking = ranker.fit(X, Y).explain(X[:20])
    assert ranking.output == "survival probability at time 0.6"
    assert_enumerated(ranking, partial(predict_survival, model.estimator))


@pytest.mark.parametrize("name", ["xgboost", "forest", "least squares"])
def test_selector_finds_the_strongest_effect_and_holds_its_level(name):
    null_pvalues = []
    for seed, censoring_rate in enumerate([0.1, 2.0]):
        rng = np.random.default_rng(seed)
        rows, events, times = draw_survival_rows(rng, 300, censoring_rate, n_columns=12)
        if name == "xgboost":
            model, y = XGBOOST_COX, np.where(events, times, -times)
        else:
            model, y = (MODELS | MODELS_WITHOUT_CURVES)[name][0], Surv.from_arrays(events, times)
        selector = StableSelector(model, n_estimators=8, random_state=0).fit(rows, y)
        assert selector.get_support()[0]
        null_pvalues.extend(selector.pvalues_[2:])
    assert np.less(null_pvalues, 0.05).sum() <= stats.binom.ppf(0.99, len(null_pvalues), 0.05)


@pytest.mark.parametrize(
    ("model", "y", "options", "message"),
    [
        (MODELS["cox"][0], Y, {"time": 99}, r"end of follow-up, at [\d.]+, got time=99"),
        (MODELS["cox"][0], Y, {"time": 1e-9}, "between the first event"),
        (MODELS["cox"][0], Y, {"time": np.nan}, "got time=nan"),
        (MODELS["cox"][0], Y, {"time": TIME, "output": "raw"}, "output='raw' is impossible"),
        (MODELS["cox"][0], Surv.from_arrays(np.arange(150) < 9, TIMES), {}, "too few events.*9 in"),
        (linear_model.IPCRidge(), Y, {"time": TIME}, "IPCRidge has none"),
        (Ridge(), TIMES, {"time": TIME}, "needs a survival model"),
        (XGBOOST_COX, Y, {}, "negative if censored"),
        (XGBOOST_COX, np.full(150, np.nan), {}, "must be finite"),
    ],
)
def test_invalid_survival_input_raises_with_the_cause(model, y, options, message):
    explainer = ExplanationUncertainty(UncertainEnsembleRegressor(model, n_estimators=2), **options)
    with pytest.raises(ValueError, match=message):
        explainer.fit(X, y)


def test_frozen_xgboost_model_needs_its_outcomes_for_a_time():
    model = FrozenEstimator(clone(XGBOOST_COX).fit(X, SIGNED_TIMES))
    with pytest.raises(ValueError, match="needs the training outcomes"):
        ExplanationUncertainty(model, time=TIME).fit(X)
