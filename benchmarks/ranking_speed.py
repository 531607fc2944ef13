"""Times the default ranking on Adult, and checks that different seeds verify the same ranks."""

import time
from functools import partial
from itertools import combinations

import numpy as np
from lightgbm import LGBMClassifier
from sklearn.frozen import FrozenEstimator

from benchmarks import common
from benchmarks.common import Report, time_call
from sklearn_uxai import StableRanker, UncertainEnsembleClassifier
from tests.ranking.scenarios import (
    FunctionClassifier,
    SamplingRanker,
    explain_without_budget_warning,
)


def measure_prediction_time_fraction(model, X_train, rows):
    """Return the fraction of the ranking time that is spent in the model's `predict_proba`.

    The timing wrapper also makes the model a black box, so nothing is extracted from it.
    """
    prediction_durations = []

    class TimedClassifier(FunctionClassifier):
        def predict_proba(self, X):
            start_time = time.perf_counter()
            probabilities = model.predict_proba(X)
            prediction_durations.append(time.perf_counter() - start_time)
            return probabilities

    timed_model = FrozenEstimator(TimedClassifier().fit())
    ranker = SamplingRanker(timed_model, background=100, random_state=0)
    explain_without_budget_warning(ranker.fit(X_train).explain, rows[:2])  # warm-up
    prediction_durations.clear()
    total_seconds = time_call(lambda: explain_without_budget_warning(ranker.explain, rows)).seconds
    return sum(prediction_durations) / total_seconds


def time_reason_codes(data_directory):
    """Rank the margin of one LightGBM model for every row of Bank, retraining included."""
    X, y = common.load_dataset(data_directory, "bank")
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    model = FrozenEstimator(LGBMClassifier(verbose=-1).fit(X, y))
    options = {"k": 4, "direction": "positive", "output": "raw", "n_jobs": 2, "progress": False}
    ranker, fit_seconds = time_call(
        lambda: StableRanker(model, n_retrains=30, random_state=0, **options).fit(X, y)
    )
    ranking, rank_seconds = time_call(lambda: ranker.explain(X))
    verified_fraction = ranking.n_verified.sum() / (ranking.order >= 0).sum()
    summary = f"{fit_seconds:.1f} s to fit, {rank_seconds:.1f} s to rank"
    return fit_seconds + rank_seconds, f"{summary}; {verified_fraction:.0%} verified"


def report_verified_ranks(report, ranking):
    """Add the fractions of verified ranks and signs, and the upper ends of the rank intervals."""
    rank_fraction = ranking.verified.mean()
    sign_fraction = np.take_along_axis(ranking.sign_verified, ranking.order, axis=1).mean()
    worst_ranks = np.take_along_axis(ranking.rank_interval[:, :, 1], ranking.order, axis=1)
    report.add_row(
        "Top-3 ranks verified, of 600 rows",
        f"{rank_fraction:.1%}",
        "33%",
        is_target_met=rank_fraction >= 0.33,
    )
    report.add_row(
        "Their signs verified", f"{sign_fraction:.1%}", "95%", is_target_met=sign_fraction >= 0.95
    )
    report.add_row("Their median worst ranks, of 12", np.median(worst_ranks, axis=0), "")


def report_seed_conflicts(report, rankings):
    """Add the fraction of rows on which two seeds verify different features at the same rank."""
    has_conflict = [
        (left.verified & right.verified & (left.order != right.order)).any(axis=1)
        for left, right in combinations(rankings, 2)
    ]
    conflict_rate = np.mean(has_conflict)
    report.add_row(
        "Rows on which two seeds contradict",
        f"{conflict_rate:.1%}",
        "10%",
        is_target_met=conflict_rate <= 0.1,
    )


def main(data_directory):
    report = Report("Job", "Measured", "Target")
    X, y = common.load_dataset(data_directory, "adult")
    X_train, X_test, y_train, _ = common.split_train_test(X, y)
    ensemble = UncertainEnsembleClassifier(
        common.make_one_hot_pipeline(common.make_boosted_classifier()), n_jobs=2, random_state=0
    )
    frozen_ensemble = FrozenEstimator(ensemble.fit(X_train, y_train))
    for over, n_seeds in (("auto", 4), ("members", 1), ("sampling", 1)):
        ranker = StableRanker(frozen_ensemble, over=over, n_jobs=2, progress=False)
        rankings = []
        for seed in range(n_seeds):
            ranker.set_params(random_state=seed)
            fit_seconds = time_call(partial(ranker.fit, X_train)).seconds
            ranking, rank_seconds = time_call(
                partial(explain_without_budget_warning, ranker.explain, X_test[:100])
            )
            rankings.append(ranking)
        summary = f"{fit_seconds:.1f} s to fit, {rank_seconds:.1f} s to rank"
        summary += f"; {ranking.verified.mean():.0%} of ranks verified"
        report.add_row(
            f"100 rows, 30 boosted members, over {ranking.over}",
            summary,
            "30 s",
            is_target_met=fit_seconds + rank_seconds < 30,
        )
        if n_seeds > 1:
            report_verified_ranks(
                report, explain_without_budget_warning(ranker.explain, X_test[:600])
            )
            report_seed_conflicts(report, rankings)

    seconds, summary = time_reason_codes(data_directory)
    label = "Four reasons for 45,211 Bank rows, 30 retrains"
    report.add_row(label, summary, "120 s", is_target_met=seconds < 120)

    for dataset_name in ("adult", "cancer"):
        X, y = common.load_dataset(data_directory, dataset_name)
        X_train, X_test, y_train, _ = common.split_train_test(common.encode_ordinal(X), y)
        model = common.make_mlp_pipeline((50,)).fit(X_train, y_train)
        fraction = measure_prediction_time_fraction(model, X_train, X_test[:100])
        label = f"Time inside a 50-unit network, {dataset_name}"
        report.add_row(label, f"{fraction:.0%}", "70%", is_target_met=fraction >= 0.7)
    common.exit_on_missed_targets(report)


if __name__ == "__main__":
    main(common.parse_arguments(__doc__).data)
