"""Measures the coverage of intervals and ranks over new data, with default settings.

Training sets are drawn independently from a known population, and each serves as its background.
The target is the mean of the other training sets' fits on all rows, so its background is the
population.
"""

import argparse
import warnings
from functools import partial

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.stats import rankdata, t
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupShuffleSplit
from sklearn.neural_network import MLPClassifier
from xgboost import XGBClassifier

from benchmarks.common import Report, exit_on_missed_targets
from sklearn_uxai import ExplanationUncertainty, StableRanker
from tests import populations

MODELS = {
    "Logistic": LogisticRegression(),
    "Boosted": XGBClassifier(n_estimators=30, max_depth=3),
    "Forest": RandomForestClassifier(15, min_samples_leaf=3),
    "MLP": MLPClassifier((8,), solver="lbfgs", max_iter=30),
}
ROW_GENERATORS = {
    "independent": populations.draw_independent_rows,
    "8% positive": populations.draw_imbalanced_rows,
    "weighted": populations.draw_weighted_rows,
    "three copies": populations.draw_duplicated_rows,
    "oversampled": populations.draw_oversampled_rows,
    "AR(1), 0.5": partial(populations.draw_autoregressive_rows, correlation=0.5),
    "AR(1), 0.9": partial(populations.draw_autoregressive_rows, correlation=0.9),
    "adjacent clusters": populations.draw_adjacent_clusters,
    "groups in a search": populations.draw_shuffled_groups,
}
EXPLAINED_ROWS = populations.draw_independent_rows(np.random.default_rng(0), 24)[0]
N_RANKED_ROWS = 8
N_MEMBERS = 30  # the default of `n_estimators`


def run_trial(model_name, generator_name, seed):
    """Fit on one training set, and return the attributions and the ranking."""
    warnings.simplefilter("ignore")
    X, y, fit_params = ROW_GENERATORS[generator_name](np.random.default_rng(seed))
    explainer = ExplanationUncertainty(clone(MODELS[model_name]), random_state=seed)
    if isinstance(X, pd.DataFrame):
        search = GridSearchCV(
            explainer,
            {"group_by": ["patient"]},
            cv=GroupShuffleSplit(1, test_size=0.7),
            scoring="accuracy",
        )
        explainer = search.fit(X, y, groups=X.index).best_estimator_
    else:
        explainer.fit(X, y, **fit_params)
    ranker = StableRanker(FrozenEstimator(explainer.estimator_), random_state=seed)
    attributions = explainer.explain(EXPLAINED_ROWS)
    return attributions, ranker.fit(X, **fit_params).explain(EXPLAINED_ROWS[:N_RANKED_ROWS])


def compute_width_ratio(attributions):
    """Return the members' term of the interval width, relative to the unpaired members' bound."""
    design = attributions.retraining
    paired_width = t.ppf(0.975, design.compute_degrees_of_freedom("data"))
    paired_width *= np.sqrt(design.compute_variance_factor("data"))
    # Pairing inflates the variance across members by at most N_MEMBERS / (N_MEMBERS - 1).
    unpaired_factor = (1 + 1 / N_MEMBERS) * (N_MEMBERS - 1) / N_MEMBERS
    return paired_width / (t.ppf(0.975, N_MEMBERS - 1) * np.sqrt(unpaired_factor))


def summarize_trials(trials):
    results, rankings = zip(*trials, strict=True)
    values = np.array([result.reference_values for result in results])
    low, high = np.swapaxes([result.confidence_interval() for result in results], 0, 1)
    feature_coverage = populations.mark_covering_intervals(values, low, high).mean(axis=(0, 1))
    true_values = values.mean(axis=0)[:N_RANKED_ROWS]
    true_ranks = rankdata(-np.abs(true_values), axis=1)
    best_ranks, worst_ranks = np.moveaxis([ranking.rank_interval for ranking in rankings], 3, 0)
    return {
        "Coverage": feature_coverage.mean(),
        "Worst feature": feature_coverage.min(),
        "Width": np.mean([compute_width_ratio(result) for result in results]),
        "Ranks verified": np.mean([ranking.verified for ranking in rankings]),
        "Rank errors": np.mean(
            [((x.ranks > 0) & (x.ranks != true_ranks)).any(axis=1) for x in rankings]
        ),
        "Sign errors": np.mean(
            [(x.sign_verified & (x.values * true_values < 0)).any(axis=1) for x in rankings]
        ),
        "Rank intervals": ((best_ranks <= true_ranks) & (true_ranks <= worst_ranks)).mean(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=100, help="training sets per table row")
    parser.add_argument("--seed", type=int, default=10_000, help="seed of the first training set")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rows", nargs="+", choices=ROW_GENERATORS, default=list(ROW_GENERATORS))
    arguments = parser.parse_args()
    seeds = range(arguments.seed, arguments.seed + arguments.sets)
    report = None
    for generator_name in arguments.rows:
        for model_name in arguments.models:
            metrics = summarize_trials(
                Parallel(2)(delayed(run_trial)(model_name, generator_name, seed) for seed in seeds)
            )
            if report is None:
                report = Report("Rows", "Model", *metrics)
            coverage = metrics["Coverage"]
            is_target_met = coverage >= 0.92 and metrics["Rank errors"] <= 0.05
            if generator_name == "independent":
                is_target_met &= 0.93 <= coverage <= 0.97 and metrics["Worst feature"] >= 0.9
            cells = (f"{x:.1%}" for x in metrics.values())
            report.add_row(generator_name, model_name, *cells, is_target_met=is_target_met)
    exit_on_missed_targets(report)


if __name__ == "__main__":
    main()
