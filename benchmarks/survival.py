"""Measures survival models: interval coverage, the selector's error rate, and speed against shap.

An interval's target is the mean attribution of fits on fresh training sets of the same size.
"""

import argparse
import warnings
from functools import partial
from itertools import product

import numpy as np
import shap
import xgboost
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sksurv.datasets import load_gbsg2
from sksurv.ensemble import GradientBoostingSurvivalAnalysis, RandomSurvivalForest
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.util import Surv
from threadpoolctl import threadpool_limits

from benchmarks import common
from benchmarks.common import Report, compute_relative_error, time_call
from sklearn_uxai import ExplanationUncertainty, StableSelector
from tests.populations import draw_survival_rows

MIN_COVERAGE = 0.92
MIN_SPEEDUP = 20
FDR = 0.1
N_ROWS = 300
N_TARGET_FITS = 60
TIME = 0.3
# The rates of exponential censoring, which leave about 85% and 30% of the events.
CENSORING_RATES = {"light": 0.1, "heavy": 3.0}
MODELS = {
    "Cox": CoxPHSurvivalAnalysis(),
    "forest": RandomSurvivalForest(15, min_samples_leaf=10),
    "boosting": GradientBoostingSurvivalAnalysis(n_estimators=25, learning_rate=0.4, max_depth=2),
    "XGBoost Cox": xgboost.XGBRegressor(
        objective="survival:cox", n_estimators=30, max_depth=2, learning_rate=0.2, n_jobs=1
    ),
    "XGBoost AFT": None,  # scikit-learn's interface cannot train it
}


def train_aft(X, y, sample_weight, seed):
    matrix = xgboost.DMatrix(X, weight=sample_weight)
    matrix.set_float_info("label_lower_bound", y["time"])
    matrix.set_float_info("label_upper_bound", np.where(y["event"], y["time"], np.inf))
    params = {"objective": "survival:aft", "max_depth": 2, "eta": 0.2, "nthread": 1, "seed": seed}
    return xgboost.train(params, matrix, 30)


def encode_target(model_name, events, times):
    if model_name == "XGBoost Cox":
        return np.where(events, times, -times)
    return Surv.from_arrays(events, times)


def draw_training_set(rng, model_name, censoring, n_columns=4):
    X, events, times = draw_survival_rows(rng, N_ROWS, CENSORING_RATES[censoring], n_columns)
    return X, encode_target(model_name, events, times)


def fit_model(model_name, X, y):
    if MODELS[model_name] is None:
        return train_aft(X, y, None, 0)
    return FrozenEstimator(clone(MODELS[model_name]).fit(X, y))


def explain_both_outputs(model, X, y, rows, **options):
    """Return the attributions of the raw output and of the survival probability."""
    options |= {"background": rows[:20], "progress": False}
    explainer = ExplanationUncertainty(model, output="raw", **options).fit(X, y)
    options["retrained"] = explainer.retrained_
    time_explainer = ExplanationUncertainty(model, time=TIME, **options).fit(X, y)
    return explainer.explain(rows), time_explainer.explain(rows)


def report_coverage(seeds):
    report = Report("Case", "Raw output", "Survival probability")
    for model_name, censoring in product(MODELS, CENSORING_RATES):
        rng = np.random.default_rng(seeds[0])
        rows = rng.normal(size=(40, 4))
        fit_values = []
        for _ in range(N_TARGET_FITS):
            X, y = draw_training_set(rng, model_name, censoring)
            results = explain_both_outputs(fit_model(model_name, X, y), X, y, rows)
            fit_values.append([result.values for result in results])
        targets = np.mean(fit_values, axis=0)
        outcomes = []
        for seed in seeds:
            X, y = draw_training_set(rng, model_name, censoring)
            retrain = train_aft if MODELS[model_name] is None else None
            options = {"n_retrains": 30, "retrain": retrain, "random_state": seed}
            results = explain_both_outputs(fit_model(model_name, X, y), X, y, rows, **options)
            bounds = np.array([result.confidence_interval(over="data") for result in results])
            outcomes.append((bounds[:, 0] <= targets) & (targets <= bounds[:, 1]))
        coverages = np.mean(outcomes, axis=(0, 2, 3))
        report.add_row(
            f"{model_name}, {censoring} censoring",
            *(f"{coverage:.0%}" for coverage in coverages),
            is_target_met=coverages.min() >= MIN_COVERAGE,
        )
    return report


def report_selection(seeds):
    report = Report("Case", "False discovery rate", "Power")
    for (model_name, model), censoring in product(MODELS.items(), CENSORING_RATES):
        if model is None:
            continue
        outcomes = []
        for seed in seeds:
            X, y = draw_training_set(np.random.default_rng(seed), model_name, censoring, 8)
            support = StableSelector(model, fdr=FDR, random_state=seed).fit(X, y).get_support()
            outcomes.append([support[2:].sum() / max(support.sum(), 1), support[:2].mean()])
        fdr, power = np.mean(outcomes, axis=0)
        label = f"{model_name}, {censoring} censoring"
        report.add_row(label, f"{fdr:.1%}", f"{power:.0%}", is_target_met=fdr <= FDR)
    return report


def predict_survival(model, time, rows):
    """Return a scikit-survival model's survival probabilities, by its fastest public method."""
    time_index = np.searchsorted(model.unique_times_, time, side="right") - 1
    if isinstance(model, RandomSurvivalForest):
        return model.predict_survival_function(rows, return_array=True)[:, time_index]
    baseline = model.predict_survival_function(rows[:1], return_array=True)[0, time_index]
    margins = model.predict(rows)
    return baseline ** np.exp(margins - margins[0])


def report_speed(seeds):
    """Shap's exact explainer is its fastest at equal accuracy, with eight features."""
    report = Report("Job", "Ours (ms per row)", "shap", "Ratio", "Difference")
    frame, y = load_gbsg2()
    X = common.encode_ordinal(frame)
    models = {
        "Cox": CoxPHSurvivalAnalysis(),
        "forest": RandomSurvivalForest(min_samples_leaf=15, random_state=0),
        "boosting": GradientBoostingSurvivalAnalysis(random_state=0),
    }
    for (model_name, model), time in product(models.items(), (None, 1825)):
        model.fit(X, y)
        predict = model.predict if time is None else partial(predict_survival, model, time)
        peer = shap.ExactExplainer(predict, X[:100])
        peer_rows = X[-2 if model_name == "forest" else -30 :]
        explainer = ExplanationUncertainty(FrozenEstimator(model), background=X[:100], time=time)
        with threadpool_limits(1):
            ours = time_call(lambda x=explainer: x.fit(X, y).transform(X), n_repeats=3)
            peer(peer_rows[:1])
            peers = time_call(partial(peer, peer_rows, silent=True))
        seconds = ours.seconds / len(X)
        peer_seconds = peers.seconds / len(peer_rows)
        report.add_row(
            f"{model_name}, {'survival probability' if time else 'risk score'}",
            f"{1000 * seconds:.3g}",
            f"{1000 * peer_seconds:.3g}",
            f"{peer_seconds / seconds:.0f}×",
            f"{compute_relative_error(ours.value[-len(peer_rows) :], peers.value.values):.0e}",
            is_target_met=peer_seconds >= MIN_SPEEDUP * seconds,
        )
    return report


CASES = {"coverage": report_coverage, "selection": report_selection, "speed": report_speed}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--sets", type=int, default=12, help="training sets per table row")
    parser.add_argument("--seed", type=int, default=1000, help="seed of the first training set")
    arguments = parser.parse_args()
    run_seeds = range(arguments.seed, arguments.seed + arguments.sets)
    common.exit_on_missed_targets(*(CASES[name](run_seeds) for name in arguments.only))
