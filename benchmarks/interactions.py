"""Times pairwise interactions against woodelf and shapiq, and measures their error rates."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
import shapiq
from joblib import Parallel, delayed
from sklearn.frozen import FrozenEstimator
from woodelf import WoodelfExplainer

from benchmarks import common
from benchmarks.common import Report, compute_relative_error, time_call, time_peer
from benchmarks.feature_selection import MODELS
from sklearn_uxai import ExplanationUncertainty

SEEDS = range(70_000, 70_060)


def explain_with_uxai(model, background, rows):
    explainer = ExplanationUncertainty(
        FrozenEstimator(model), output="raw", background=background, n_jobs=2, progress=False
    )
    return explainer.fit(background).explain_interactions(rows).values


def explain_with_woodelf(model, background, rows):
    rows = pd.DataFrame(rows).add_prefix("f")
    background = pd.DataFrame(background).add_prefix("f")
    return WoodelfExplainer(model, background).shap_interaction_values(rows, verbose=False)


def explain_with_shapiq(model, background, rows):
    options = {"mode": "interventional", "index": "SII", "max_order": 2, "class_index": 1}
    explainer = shapiq.TreeExplainer(model, reference_dataset=background, **options)
    return np.array([result.get_n_order_values(2) for result in explainer.explain_X(rows)]) / 2


def report_speed(data_directory):
    X, y = common.load_dataset(data_directory, "adult")
    X_train, rows, y_train, _ = common.split_train_test(common.encode_ordinal(X), y)
    model = common.make_boosted_classifier().fit(X_train, y_train)
    background = X_train[:100]
    explain_with_uxai(model, background, rows[:50])  # warm-up
    values, seconds = time_call(partial(explain_with_uxai, model, background, rows), n_repeats=5)
    report = Report("Peer", "Its time (s)", "Ours (s)", "Ratio", "Gap")
    is_off_diagonal = ~np.eye(X.shape[1], dtype=bool)
    for name, explain in {"woodelf": explain_with_woodelf, "shapiq": explain_with_shapiq}.items():
        peer_values, peer_seconds = common.get_fastest_run(
            time_peer(partial(explain, model, background), rows, use_processes=use_processes)
            for use_processes in (True, False)
        )
        error = compute_relative_error(values[:, is_off_diagonal], peer_values[:, is_off_diagonal])
        speedup = peer_seconds / seconds
        cells = f"{peer_seconds:.3g}", f"{seconds:.3g}", f"{speedup:.1f}×", f"{error:.0g}"
        report.add_row(name, *cells, is_target_met=speedup >= 5 and error < 1e-4)
    return report


def run_trial(model_name, strength, seed):
    """Fit on data whose first pair of features interacts with coefficient `strength`.

    Return whether that pair ranks first, whether it is significant, and the fraction of the
    non-interacting pairs that are significant.
    """
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(1200, 6))
    y = X @ [1, 0.7, 0.5, 0.3, 0, 0] + strength * X[:, 0] * X[:, 1] + rng.normal(size=len(X))
    explainer = ExplanationUncertainty(MODELS[model_name]["regression"], random_state=seed)
    importance = explainer.fit(X[:1000], y[:1000]).explain_interactions(X[1000:]).importance()
    low, _ = importance.confidence_interval()
    is_significant = low > 0
    is_false_positive = is_significant[1:] if strength > 0 else is_significant
    return importance.values.argmax() == 0, is_significant[0], is_false_positive.mean()


def run_trials(model_name, strength):
    trials = Parallel(2)(delayed(run_trial)(model_name, strength, seed) for seed in SEEDS)
    return np.mean(trials, axis=0)


def report_error_rates():
    report = Report("Model", "Planted pair leads", "It is shown", "Additive: pairs shown")
    for model_name in MODELS:
        top_rank_rate, power, _ = run_trials(model_name, strength=0.5)
        _, _, false_positive_rate = run_trials(model_name, strength=0)
        is_linear = model_name == "Linear"
        cells = ["", ""] if is_linear else [f"{top_rank_rate:.0%}", f"{power:.0%}"]
        is_target_met = (is_linear or top_rank_rate >= 0.9) and false_positive_rate <= 0.05
        report.add_row(
            model_name, *cells, f"{false_positive_rate:.1%}", is_target_met=is_target_met
        )
    return report


def main(data_directory, case_names):
    cases = {"speed": partial(report_speed, data_directory), "errors": report_error_rates}
    common.exit_on_missed_targets(*(cases[name]() for name in case_names))


if __name__ == "__main__":
    arguments = common.parse_arguments(__doc__, ["speed", "errors"])
    main(arguments.data, arguments.only)
