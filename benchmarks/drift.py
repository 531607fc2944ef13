"""Measures the intervals of `compare_means`, and the errors and the power of `detect_drift`.

A pool of held-out rows is explained once, and is the population, so its means are the true ones.
Each trial draws rows from it: independently, in time order, or in groups. Dependence comes from a
latent normal variable that selects a row by the rank of its prediction, which leaves every row
equally likely.
"""

import tracemalloc
import warnings
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from scipy import stats
from scipy.special import ndtr
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import ndcg_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.common import (
    Report,
    encode_ordinal,
    exit_on_missed_targets,
    load_dataset,
    make_one_hot_pipeline,
    parse_arguments,
    time_call,
)
from sklearn_uxai import Attributions, ExplanationUncertainty
from tests.summaries.known_attributions import (
    draw_grouped_values,
    draw_serial_values,
    make_attributions,
)

SEED = 2027
ALPHA = 0.05
MIN_COVERAGE = 0.92
MIN_DETECTION_RATE = 0.9
# The alert threshold of the rule that compares global importances.
MIN_NDCG = 0.9
TRAINING_ROW_COUNT = 3000
POOL_ROW_COUNT = 3000
SAMPLE_ROW_COUNT = 1000
NULL_TRIAL_COUNT = 100
FAULT_TRIAL_COUNT = 10
TRAINING_SET_COUNT = 20
SERIAL_CORRELATION = 0.8
GROUP_COUNT = 50
IGNORED_COLUMN = "batch_number"

MODELS = {
    "linear": make_pipeline(StandardScaler(), LogisticRegression()),
    "boosted": LGBMClassifier(n_estimators=40, num_leaves=8, n_jobs=1, verbose=-1),
    "forest": RandomForestClassifier(20, max_depth=5, max_features=0.3, random_state=SEED),
}
# For each data set: the numeric and the categorical column that break, and that of the subgroups.
COLUMNS = {
    "synthetic": ("skewed", "region", "sex"),
    "adult": ("education_num", "marital_status", "sex"),
    "bank": ("Duration", "Contact", "Housing"),
}
SAMPLING_DESIGNS = ("independent", "time order", "groups", "shared groups")
FAULTS = ("shifted", "stuck", "units", "new category", "ignored")


def draw_synthetic_rows(rng, row_count):
    """Return rows with a skewed column, a rare flag, a proxy, an interaction and a null column."""
    X = pd.DataFrame(
        {
            "skewed": rng.lognormal(sigma=0.6, size=row_count),
            "normal": rng.normal(size=row_count),
            "rare": (rng.random(row_count) < 0.03).astype(float),
            "null": rng.normal(size=row_count),
            "region": rng.choice(["north", "south", "west"], row_count),
            "sex": rng.choice(["F", "M"], row_count, p=[0.3, 0.7]),
        }
    )
    X["proxy"] = np.where(X.sex == "M", 0.5, -0.5) + rng.normal(size=row_count)
    margins = 1.5 * (X.skewed - 1.5) + X.normal * (1 + (X.sex == "M")) / 2 + 2 * X.rare
    margins += 1.5 * (X.region == "north") - (X.region == "west") + X.proxy / 2
    return X, (margins + rng.logistic(size=row_count) > 0).to_numpy(int)


@cache
def load_shuffled_rows(data_directory, dataset_name):
    rng = np.random.default_rng(SEED)
    if dataset_name == "synthetic":
        X, y = draw_synthetic_rows(rng, 50_000)
    else:
        X, y = load_dataset(data_directory, dataset_name)
    order = rng.permutation(len(y))
    X = X.iloc[order].reset_index(drop=True)
    return X.assign(**{IGNORED_COLUMN: rng.normal(size=len(y))}), y[order]


def create_model(model_name):
    model = make_one_hot_pipeline(clone(MODELS[model_name]))
    model[0].transformers.append(("ignored", "drop", [IGNORED_COLUMN]))
    return model


def get_output(model_name):
    return "auto" if model_name == "forest" else "raw"


class Pool(NamedTuple):
    """Explained rows, with the columns as numbers for Kolmogorov-Smirnov tests."""

    explainer: ExplanationUncertainty
    X: pd.DataFrame
    attributions: Attributions


@cache
def create_pool(data_directory, dataset_name, model_name):
    """Fit a model, and explain held-out rows in the order of their predictions."""
    X, y = load_shuffled_rows(data_directory, dataset_name)
    training_rows = X[:TRAINING_ROW_COUNT]
    model = create_model(model_name).fit(training_rows, y[:TRAINING_ROW_COUNT])
    explainer = ExplanationUncertainty(
        FrozenEstimator(model), output=get_output(model_name), random_state=SEED
    ).fit(training_rows)
    rows = X[-POOL_ROW_COUNT:]
    rows = rows.iloc[np.argsort(model.predict_proba(rows)[:, 1])]
    return Pool(explainer, rows, explainer.explain(rows))


def draw_two_samples(rng, sampling_design):
    """Return the pool indices of reference rows and of current rows, and the groups of each."""
    row_count = 2 * SAMPLE_ROW_COUNT
    groups = rng.integers(GROUP_COUNT, size=row_count)
    if sampling_design == "groups":
        groups[SAMPLE_ROW_COUNT:] += GROUP_COUNT
    if sampling_design.endswith("groups"):
        latent = draw_grouped_values(rng, groups, 1)
        side_groups = np.split(groups, 2)
    else:
        correlation = SERIAL_CORRELATION if sampling_design == "time order" else 0
        latent = draw_serial_values(rng, (row_count, 1), correlation)
        side_groups = [None, None]
    indices = (ndtr(latent[:, 0]) * POOL_ROW_COUNT).astype(int)
    return np.split(indices, 2), side_groups


def flag_by_ks(columns, reference_columns):
    """Mark the columns that Kolmogorov-Smirnov tests reject, with Bonferroni's correction."""
    pvalues = stats.ks_2samp(columns, reference_columns, method="asymp").pvalue
    return pvalues <= ALPHA / len(pvalues)


def has_low_ndcg(result, reference):
    importances = [np.abs(x.values).mean(axis=0)[None] for x in (reference, result)]
    return ndcg_score(*importances) < MIN_NDCG


def list_settings():
    return [(dataset_name, model_name) for dataset_name in COLUMNS for model_name in MODELS]


def format_rates(*rates):
    return [f"{rate:.1%}" for rate in rates]


def measure_null(data_directory):
    """Without drift: false alarms, and the coverage of shifts and of subgroups' differences."""
    report = Report(
        *("Rows", "Data", "Model", "False alarms", "KS", "nDCG"),
        *("Shift coverage", "Mean coverage", "Difference coverage"),
    )
    rng = np.random.default_rng(SEED + 5)
    for sampling_design in SAMPLING_DESIGNS:
        all_rates = []
        for dataset_name, model_name in list_settings():
            pool = create_pool(data_directory, dataset_name, model_name)
            columns = encode_ordinal(pool.X)
            labels = pool.X[COLUMNS[dataset_name][2]].to_numpy()
            trials = [
                run_null_trial(rng, sampling_design, pool.attributions, columns, labels)
                for _ in range(NULL_TRIAL_COUNT)
            ]
            all_rates.append(np.mean(trials, axis=0))
            # One setting has few trials, so chance may put it above alpha.
            max_rate = stats.binom.ppf(0.999, NULL_TRIAL_COUNT, ALPHA) / NULL_TRIAL_COUNT
            add_null_row(
                report, [sampling_design, dataset_name, model_name], all_rates[-1], max_rate
            )
        add_null_row(report, [sampling_design, "all", "all"], np.mean(all_rates, axis=0), ALPHA)
    return report


def add_null_row(report, names, rates, max_false_alarm_rate):
    is_target_met = rates[0] <= max_false_alarm_rate and min(rates[3:]) >= MIN_COVERAGE
    report.add_row(*names, *format_rates(*rates), is_target_met=is_target_met)


def compute_coverage(interval, true_values, is_used):
    """Return the fraction of the used features whose interval covers, up to rounding error."""
    low, high = interval
    return ((low - 1e-9 <= true_values) & (true_values <= high + 1e-9))[..., is_used].mean()


def compute_subgroup_means(values, labels):
    return np.array([values[labels == label].mean(axis=0) for label in np.unique(labels)])


def run_null_trial(rng, sampling_design, attributions, columns, labels):
    (reference_rows, rows), (reference_groups, groups) = draw_two_samples(rng, sampling_design)
    reference = attributions[reference_rows]
    result = attributions[rows]
    # Without a minimum distance, the test alone must hold the error rate.
    drift = result.detect_drift(
        reference, groups=groups, reference_groups=reference_groups, min_distance=0
    )
    means = result.compare_means(labels[rows], groups=groups, over="sampling")
    true_means = compute_subgroup_means(attributions.values, labels)
    is_used = attributions.values.any(axis=0)
    return (
        drift.drifted.any(),
        flag_by_ks(columns[rows], columns[reference_rows]).any(),
        has_low_ndcg(result, reference),
        compute_coverage(drift.confidence_interval(), 0, is_used),
        compute_coverage(means.confidence_interval(), true_means, is_used),
        compute_coverage(
            means.difference(*means.subgroups)[1:], true_means[0] - true_means[1], is_used
        ),
    )


def break_column(X, dataset_name, fault):
    """Return `X` with one broken column, and that column's name."""
    numeric_name, categorical_name, _ = COLUMNS[dataset_name]
    if fault == "new category":
        is_new = np.random.default_rng(SEED).random(len(X)) < 0.2
        broken_values = X[categorical_name].mask(is_new, "zz_new")
        return X.assign(**{categorical_name: broken_values}), categorical_name
    name = IGNORED_COLUMN if fault == "ignored" else numeric_name
    values = X[name]
    broken_values = {"stuck": values.mean(), "units": values / 10}.get(
        fault, values + values.std() / 2
    )
    return X.assign(**{name: broken_values}), name


def measure_faults(data_directory):
    """With one broken column: how often it is flagged and ranked first, and shifts' coverage."""
    report = Report("Fault", "Rows", "Data", "Model", "Flagged", "First", "KS", "nDCG", "Coverage")
    rng = np.random.default_rng(SEED + 7)
    for fault in FAULTS:
        rates = {sampling_design: [] for sampling_design in SAMPLING_DESIGNS}
        for dataset_name, model_name in list_settings():
            pool = create_pool(data_directory, dataset_name, model_name)
            broken_X, name = break_column(pool.X, dataset_name, fault)
            broken_pool = Pool(pool.explainer, broken_X, pool.explainer.explain(broken_X))
            columns = np.split(encode_ordinal(pd.concat([pool.X, broken_X])), 2)
            for sampling_design, design_rates in rates.items():
                trials = [
                    run_fault_trial(rng, sampling_design, pool, broken_pool, columns, name)
                    for _ in range(FAULT_TRIAL_COUNT)
                ]
                design_rates.append(np.mean(trials, axis=0))
            setting_rates = rates["independent"][-1]
            is_found = setting_rates[0] >= MIN_DETECTION_RATE
            report.add_row(
                *(fault, "independent", dataset_name, model_name, *format_rates(*setting_rates)),
                is_target_met=not setting_rates[0] if fault == "ignored" else is_found,
            )
        for sampling_design, design_rates in rates.items():
            mean_rates = np.mean(design_rates, axis=0)
            report.add_row(
                *(fault, sampling_design, "all", "all", *format_rates(*mean_rates)),
                is_target_met=mean_rates[-1] >= MIN_COVERAGE,
            )
    return report


def run_fault_trial(rng, sampling_design, pool, broken_pool, columns, name):
    (reference_rows, rows), (reference_groups, groups) = draw_two_samples(rng, sampling_design)
    reference = pool.attributions[reference_rows]
    result = broken_pool.attributions[rows]
    drift = result.detect_drift(reference, groups=groups, reference_groups=reference_groups)
    j = pool.X.columns.get_loc(name)
    true_shifts = (broken_pool.attributions.values - pool.attributions.values).mean(axis=0)
    return (
        drift.drifted[j],
        drift.drifted[j] and drift.to_frame().index[0] == name,
        flag_by_ks(columns[1][rows], columns[0][reference_rows])[j],
        has_low_ndcg(result, reference),
        compute_coverage(drift.confidence_interval(), true_shifts, reference.values.any(axis=0)),
    )


def measure_retraining(data_directory):
    """The default intervals over new training sets. The truth is the mean of the full fits."""
    report = Report("Data", "Model", "Mean coverage", "Difference coverage", "Rows alone")
    rng = np.random.default_rng(SEED + 3)
    for dataset_name, model_name in list_settings():
        if dataset_name == "bank":
            continue
        X, y = load_shuffled_rows(data_directory, dataset_name)
        labels = X[COLUMNS[dataset_name][2]].to_numpy()[-300:]
        X = encode_ordinal(X.drop(columns=IGNORED_COLUMN))  # arrays make 30 fits much faster
        rows = X[-len(labels) :]
        results = []
        for seed in range(SEED, SEED + TRAINING_SET_COUNT):
            training_rows = rng.choice(len(y) - len(rows), 1000, replace=False)
            explainer = ExplanationUncertainty(
                MODELS[model_name], output=get_output(model_name), random_state=seed
            )
            results.append(explainer.fit(X[training_rows], y[training_rows]).explain(rows))
        true_values = np.mean([result.reference_values for result in results], axis=0)
        true_means = compute_subgroup_means(true_values, labels)
        is_used = true_values.any(axis=0)
        trials = []
        for result in results:
            indices = rng.integers(len(rows), size=SAMPLE_ROW_COUNT)
            means = result[indices].compare_means(labels[indices])
            row_means = result[indices].compare_means(labels[indices], over="sampling")
            trials.append(
                [compute_coverage(means.confidence_interval(), true_means, is_used)]
                + [
                    compute_coverage(
                        x.difference(*x.subgroups)[1:], -np.diff(true_means.T).T, is_used
                    )
                    for x in (means, row_means)
                ]
            )
        rates = np.mean(trials, axis=0)
        is_target_met = min(rates[:2]) >= MIN_COVERAGE
        report.add_row(dataset_name, model_name, *format_rates(*rates), is_target_met=is_target_met)
    return report


def measure_explainer_error(data_directory):
    """Intervals for a fixed model on so many rows that the explainer's error matters most.

    The truth comes from the whole training set as the background.
    """
    report = Report("Data", "Model", "Mean coverage", "Difference coverage")
    rng = np.random.default_rng(SEED + 4)
    for dataset_name, model_name in list_settings():
        pool = create_pool(data_directory, dataset_name, model_name)
        training_rows = load_shuffled_rows(data_directory, dataset_name)[0][:TRAINING_ROW_COUNT]
        rows = pool.X[:: POOL_ROW_COUNT // 200]
        labels = rows[COLUMNS[dataset_name][2]].to_numpy()
        params = {"estimator": pool.explainer.estimator, "output": get_output(model_name)}
        exact_explainer = ExplanationUncertainty(background=training_rows, **params)
        true_values = exact_explainer.fit(training_rows).explain(rows).values
        true_means = compute_subgroup_means(true_values, labels)
        is_used = true_values.any(axis=0)
        trials = []
        for seed in range(SEED, SEED + 10):
            explainer = ExplanationUncertainty(random_state=seed, **params).fit(training_rows)
            indices = rng.integers(len(rows), size=100_000)
            means = explainer.explain(rows)[indices].compare_means(labels[indices], over="sampling")
            difference_interval = means.difference(*means.subgroups)[1:]
            trials.append(
                (
                    compute_coverage(means.confidence_interval(), true_means, is_used),
                    compute_coverage(difference_interval, true_means[0] - true_means[1], is_used),
                )
            )
        rates = np.mean(trials, axis=0)
        is_target_met = min(rates) >= MIN_COVERAGE
        report.add_row(dataset_name, model_name, *format_rates(*rates), is_target_met=is_target_met)
    return report


def measure_speed(data_directory):
    """The time and the peak memory on a million rows of 20 features, beyond the results' own."""
    report = Report("Call", "Seconds", "Peak MB")
    rng = np.random.default_rng(SEED)
    row_count = 1_000_000
    reference, result = (make_attributions(rng.normal(size=(row_count, 20))) for _ in range(2))
    months = np.arange(row_count) * 12 // row_count
    groups = rng.integers(50_000, size=row_count)
    weights = rng.random(row_count)
    calls = {
        "detect_drift": lambda: result.detect_drift(reference),
        "detect_drift, 12 periods": lambda: result.detect_drift(reference, by=months),
        "detect_drift, groups and weights": lambda: result.detect_drift(
            reference, groups=groups, reference_groups=groups, sample_weight=weights
        ),
        "compare_means, 12 subgroups": lambda: result.compare_means(months, over="sampling"),
    }
    for name, call in calls.items():
        seconds = time_call(call).seconds
        tracemalloc.start()
        call()
        peak_megabytes = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        report.add_row(name, f"{seconds:.1f}", f"{peak_megabytes:.0f}", is_target_met=seconds < 10)
    return report


CASES = {
    "null": measure_null,
    "faults": measure_faults,
    "retraining": measure_retraining,
    "explainer": measure_explainer_error,
    "speed": measure_speed,
}


def main():
    arguments = parse_arguments(__doc__, CASES)
    warnings.simplefilter("ignore")
    exit_on_missed_targets(*[CASES[name](arguments.data) for name in arguments.only])


if __name__ == "__main__":
    main()
