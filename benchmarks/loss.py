"""Measures `explain_loss`: its time, shap's error, and what its means and their drift detect."""

import warnings
from functools import partial
from itertools import product

import numpy as np
import shap
from sklearn.frozen import FrozenEstimator
from threadpoolctl import threadpool_limits

from benchmarks import common
from benchmarks.common import Report, compute_relative_error, time_call
from benchmarks.comparison import LOST_COLUMNS, MODELS, load_population
from sklearn_uxai import ExplanationUncertainty
from sklearn_uxai.explainers import ExactShapley

MAX_TIME_RATIO = 1.5
MIN_COVERAGE = 0.92
N_RUNS = 20
N_USELESS_FEATURES = 3


def fit_explainer(model, X, y, **options):
    frozen_model = FrozenEstimator(model.fit(X, y))
    return ExplanationUncertainty(frozen_model, progress=False, **options).fit(X, y)


def report_time(data_directory, seed):
    report = Report("Job", "Probability (s)", "Log loss (s)", "Ratio", "As a callable (s)")
    designs = {"one model": (0, 500), "30 retrained": (30, 50)}

    def compute_log_loss(y_true, y_pred):
        return -np.log(np.maximum(np.where(y_true, y_pred, 1 - y_pred), 1e-7))

    for population_name, model_name, design in product(("adult", "bank"), MODELS, designs):
        X, y = load_population(data_directory, population_name, np.random.default_rng(seed))
        n_retrains, row_count = designs[design]
        model = MODELS[model_name][0]()
        explainer = fit_explainer(model, X[:5000], y[:5000], n_retrains=n_retrains, random_state=0)
        explain_loss = partial(explainer.explain_loss, X[-row_count:], y[-row_count:])
        calls = partial(explainer.explain, X[-row_count:]), explain_loss
        with threadpool_limits(1):
            seconds, loss_seconds = (time_call(call, n_repeats=3).seconds for call in calls)
            callable_seconds = time_call(partial(explain_loss, compute_log_loss)).seconds
        report.add_row(
            f"{population_name}, {model_name}, {design}, {row_count} rows",
            f"{seconds:.3g}",
            f"{loss_seconds:.3g}",
            f"{loss_seconds / seconds:.2f}×",
            f"{callable_seconds:.3g}",
            is_target_met=loss_seconds <= MAX_TIME_RATIO * seconds,
        )
    return report


def report_shap(data_directory, seed):
    report = Report("Job", "Ours (s)", "Our error", "shap (s)", "Its error")
    for population_name in ("adult", "bank"):
        X, y = load_population(data_directory, population_name, np.random.default_rng(seed))
        X = X.to_numpy()
        model = common.make_boosted_classifier().set_params(n_jobs=1).fit(X[:5000], y[:5000])
        background, rows, labels = X[:100], X[-500:], y[-500:]

        def explain(explainer="shapley", model=model, data=(background, rows, labels)):
            options = {"background": data[0], "explainer": explainer, "random_state": 0}
            fitted = ExplanationUncertainty(FrozenEstimator(model), **options).fit(data[0])
            return fitted.explain_loss(*data[1:]).values

        def run_shap(model=model, data=(background, rows, labels)):
            explainer = shap.TreeExplainer(model, data[0], model_output="log_loss")
            return explainer.shap_values(*data[1:])

        expected = explain(ExactShapley())
        with threadpool_limits(1):
            runs = [time_call(call, n_repeats=3) for call in (explain, run_shap)]
        cells = [
            cell
            for run in runs
            for cell in (f"{run.seconds:.2f}", f"{compute_relative_error(run.value, expected):.1%}")
        ]
        report.add_row(f"{population_name}, XGBoost, 500 rows", *cells)
    return report


def reverse_column(X, name):
    """Replace each value with the one of the opposite rank, which keeps their distribution."""
    ranks = X[name].rank(method="first").to_numpy(int) - 1
    return X.assign(**{name: np.sort(X[name])[::-1][ranks]})


def simulate_monitoring(data_directory, population_name, model_name, seed):
    """Return the coverage of zero for useless features, and what the loss's drift names."""
    rng = np.random.default_rng(seed)
    X, y = load_population(data_directory, population_name, rng)
    useless_names = [f"useless {i}" for i in range(N_USELESS_FEATURES)]
    X = X[:2500].assign(**{name: rng.normal(size=2500) for name in useless_names})
    explainer = fit_explainer(MODELS[model_name][0](), X[:1000], y[:1000], random_state=seed)
    reference = explainer.explain_loss(X[1000:1500], y[1000:1500])
    low, high = reference.compare_means()[useless_names].confidence_interval()
    column = LOST_COLUMNS[population_name]
    unchanged = explainer.explain_loss(X[1500:2000], y[1500:2000]).detect_drift(reference)
    changed = explainer.explain_loss(reverse_column(X[2000:], column), y[2000:2500])
    drift = changed.detect_drift(reference)
    worst_index = drift.mean_shift.argmax()
    return (
        np.mean((low <= 0) & (high >= 0)),
        unchanged.drifted.any(),
        drift.feature_names[worst_index] == column,
        drift[[column]].drifted.all(),
    )


def report_monitoring(data_directory, seed):
    report = Report(
        "Case", "Useless mean includes 0", "False alarms", "Reversed: largest shift", "Flagged"
    )
    for population_name, model_name in product(("synthetic", "adult"), MODELS):
        simulate = partial(simulate_monitoring, data_directory, population_name, model_name)
        rates = np.mean(list(map(simulate, range(seed, seed + N_RUNS))), axis=0)
        report.add_row(
            f"{population_name}, {model_name}",
            *(f"{rate:.0%}" for rate in rates),
            is_target_met=rates[0] >= MIN_COVERAGE,
        )
    return report


CASES = {"time": report_time, "shap": report_shap, "monitoring": report_monitoring}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    arguments = common.parse_arguments(__doc__, CASES, default_seed=1000)
    reports = [CASES[name](arguments.data, arguments.seed) for name in arguments.only]
    common.exit_on_missed_targets(*reports)
