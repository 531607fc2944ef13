"""Measures the error and cost of the default background, against the full training set.

The error is the relative RMS over five seeds. Coverage is that of 95% intervals from
`standard_error`. Times are for `explain`, with the default and with `background=100`.
"""

from functools import partial

import numpy as np
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks import common
from benchmarks.common import (
    Report,
    make_boosted_classifier,
    make_mlp_pipeline,
    make_one_hot_pipeline,
    time_call,
)
from sklearn_uxai import ExplanationUncertainty, UncertainEnsembleClassifier
from sklearn_uxai.explainers import Shapley

N_SEEDS = 5
N_CHECKED_ROWS = 24
N_TIMED_ROWS = 1000
LOGISTIC = make_pipeline(StandardScaler(), LogisticRegression())
FOREST = RandomForestClassifier(30, min_samples_leaf=5)
MLP = make_mlp_pipeline((30,), early_stopping=False, max_iter=60)
# Data set, model, number of members, output, and maximum relative error.
JOBS = {
    "boosted": ("adult", make_one_hot_pipeline(make_boosted_classifier()), 30, "auto", 0.015),
    "boosted, one": ("adult", make_one_hot_pipeline(make_boosted_classifier()), 1, "auto", 0.05),
    "margin": ("adult", make_one_hot_pipeline(make_boosted_classifier()), 30, "raw", 0.01),
    "margin, one": ("adult", make_one_hot_pipeline(make_boosted_classifier()), 1, "raw", 0.02),
    "forest": ("adult", make_one_hot_pipeline(FOREST), 30, "auto", 0.01),
    "forest, one": ("adult", make_one_hot_pipeline(FOREST), 1, "auto", 0.02),
    "logistic": ("adult", make_one_hot_pipeline(LOGISTIC), 30, "auto", 0.015),
    "linear margin": ("adult", make_one_hot_pipeline(LOGISTIC), 30, "raw", 1e-9),
    "rare": ("rare", make_boosted_classifier(), 30, "auto", 0.015),
    "rare, one": ("rare", make_boosted_classifier(), 1, "auto", 0.05),
    "rare forest, one": ("rare", FOREST, 1, "auto", 0.02),
    "MLP": ("cancer", MLP, 30, "auto", 0.05),
    "wide": ("wide", make_boosted_classifier(), 30, "auto", 0.048),
    "wide, one": ("wide", make_boosted_classifier(), 1, "auto", 0.05),
}


def load_dataset(data_directory, name):
    if name == "rare":
        return make_classification(
            30_000, 10, n_informative=6, weights=[0.995], flip_y=0, random_state=0
        )
    if name == "wide":
        return make_classification(6000, 120, n_informative=30, random_state=0)
    return common.load_dataset(data_directory, name)


def compute_rms(values):
    return np.sqrt(np.square(values).mean())


def measure_job(data_directory, job_name):
    """Return a job's table cells, and whether its error and coverage meet their targets."""
    dataset_name, model, n_members, output, max_error = JOBS[job_name]
    X_train, X_test, y_train, _ = common.split_train_test(
        *load_dataset(data_directory, dataset_name)
    )
    if n_members > 1:
        model = UncertainEnsembleClassifier(model, n_estimators=n_members, n_jobs=2, random_state=0)
    frozen_model = FrozenEstimator(model.fit(X_train, y_train))
    checked_rows = X_test[:N_CHECKED_ROWS]
    timed_rows = X_test[: N_TIMED_ROWS // (10 if dataset_name == "wide" else 1)]
    make_explainer = partial(
        ExplanationUncertainty, frozen_model, output=output, n_jobs=2, progress=False
    )
    precise_method = Shapley(tolerance=0.004, max_permutations=40_000)
    reference = (
        make_explainer(explainer=precise_method, background="all")
        .fit(X_train)
        .explain(checked_rows)
    )
    reference_rms = compute_rms(reference.values)

    # Keyed by the value of `background`.
    results = {}
    seconds = {}
    differences = {}
    for background in ("auto", 100):
        explainers = [
            make_explainer(background=background, random_state=seed) for seed in range(N_SEEDS)
        ]
        results[background] = [x.fit(X_train).explain(checked_rows) for x in explainers]
        explain_rows = partial(explainers[0].explain, timed_rows)
        seconds[background] = time_call(explain_rows, n_repeats=3).seconds
        differences[background] = np.array(
            [result.values - reference.values for result in results[background]]
        )

    default_error = compute_rms(differences["auto"]) / reference_rms
    standard_errors = np.array([result.standard_error for result in results["auto"]])
    half_widths = 1.96 * np.hypot(standard_errors, reference.standard_error) + 1e-9
    coverage = (np.abs(differences["auto"]) <= half_widths).mean()
    member_std_norm = np.linalg.norm([x.member_std for x in results["auto"]]) / np.sqrt(N_SEEDS)
    cells = (
        f"{default_error:.2%}",
        f"{compute_rms(standard_errors) / reference_rms:.2%}",
        f"{coverage:.1%}",
        f"{compute_rms(differences[100]) / reference_rms:.1%}",
        f"{member_std_norm / np.linalg.norm(reference.member_std):.2f}" if n_members > 1 else "",
        f"{seconds['auto'] / seconds[100]:.2f}×",
    )
    return cells, default_error <= max_error and coverage >= 0.92


def main(data_directory, job_names):
    report = Report(
        "Job", "Error", "`standard_error`", "Coverage", "Error of 100 rows", "Spread", "Time"
    )
    for job_name in job_names:
        cells, is_target_met = measure_job(data_directory, job_name)
        report.add_row(job_name, *cells, is_target_met=is_target_met)
    common.exit_on_missed_targets(report)


if __name__ == "__main__":
    arguments = common.parse_arguments(__doc__, JOBS)
    main(arguments.data, arguments.only)
