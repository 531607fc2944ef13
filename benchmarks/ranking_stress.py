"""Measures the default ranking's error rate on hard games with known values, at alpha=0.1."""

from functools import partial
from itertools import product

import numpy as np
from joblib import Parallel, delayed
from scipy.stats import binom

from benchmarks.common import Report, exit_on_missed_targets
from tests.ranking import scenarios
from tests.ranking.scenarios import SCENARIOS, FunctionClassifier, FunctionRegressor

ALPHA = 0.1
N_RUNS = 300
N_RANKS = 3  # the default of `k`
MODEL_CLASSES = {"classifier": FunctionClassifier, "regressor": FunctionRegressor}


def make_simulations():
    """Return named functions from the ranker's options to each run's error and `n_verified`."""
    simulations = {
        f"{name}, {model_type}": partial(
            scenarios.simulate_scenario,
            scenario,
            MODEL_CLASSES[model_type],
            N_RUNS,
            max_evaluations=100_000,
        )
        for (name, scenario), model_type in product(SCENARIOS.items(), MODEL_CLASSES)
    }
    tied_slopes = np.array([2, 1, -1, 1, 0.0])
    simulate_tie = partial(scenarios.simulate_training_sets, tied_slopes, N_RUNS)
    simulations["tie, new training sets"] = simulate_tie
    is_global = True
    simulations["tie, new training sets, global"] = partial(simulate_tie, is_global)
    simulations["tie with a rare feature, global"] = partial(scenarios.simulate_populations, N_RUNS)
    return simulations


def main():
    report = Report("Game", "Order: errors", "Ranks verified", "Set: errors", "Sets verified")
    max_error_count = binom.ppf(0.999, N_RUNS, ALPHA)
    for name, run_simulation in make_simulations().items():
        (order_errors, order_n_verified), (set_errors, set_n_verified) = Parallel(2)(
            delayed(run_simulation)(alpha=ALPHA, guarantee=guarantee)
            for guarantee in ("order", "set")
        )
        report.add_row(
            name,
            f"{order_errors.mean():.1%}",
            f"{order_n_verified.mean():.2f}",
            f"{set_errors.mean():.1%}",
            f"{set_n_verified.mean() / N_RANKS:.0%}",
            is_target_met=max(order_errors.sum(), set_errors.sum()) <= max_error_count,
        )
    exit_on_missed_targets(report)


if __name__ == "__main__":
    main()
