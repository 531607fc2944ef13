"""Times one member on Adult against the fastest peers, and checks that the values agree."""

from functools import cached_property, partial

import numpy as np
import pandas as pd
import xgboost
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from benchmarks import common, peers
from benchmarks.common import Report, TimedResult, compute_relative_error, time_call
from sklearn_uxai import ExplanationUncertainty

N_JOBS = 2


class Workload:
    """Ordinal-encoded Adult: 6,513 rows to explain, and models fitted on half the training set."""

    def __init__(self, data_directory):
        X, y = common.load_dataset(data_directory, "adult")
        X_train, self.rows, y_train, _ = common.split_train_test(common.encode_ordinal(X), y)
        n_training_rows = len(X_train) // 2
        self.X_train = X_train[:n_training_rows]
        self.y_train = y_train[:n_training_rows]
        self.background = X_train[:100]

    @cached_property
    def boosted_model(self):
        return common.make_boosted_classifier().fit(self.X_train, self.y_train)

    @cached_property
    def forest(self):
        return RandomForestClassifier(random_state=0).fit(self.X_train, self.y_train)

    @cached_property
    def network(self):
        return common.make_mlp_pipeline().fit(self.X_train, self.y_train)

    def explain_rows(self, model, rows=None, **options):
        """Fit an explainer and explain `rows`, so that a timing includes model extraction."""
        options = {"background": self.background} | options
        explainer = ExplanationUncertainty(
            FrozenEstimator(model), n_jobs=N_JOBS, random_state=0, progress=False, **options
        )
        return explainer.fit(self.background).explain(self.rows if rows is None else rows).values

    def time_uxai(self, model, n_repeats=5, **options):
        self.explain_rows(model, self.rows[:32], **options)  # `benchmarks.scale` times compilation
        return time_call(partial(self.explain_rows, model, **options), n_repeats)

    def time_peer(self, function, n_rows=None, *, use_processes=True):
        """Time a peer on both cores. With `n_rows`, time that many rows and extrapolate."""
        rows = self.rows[:n_rows]
        values, seconds = common.time_peer(function, rows, use_processes=use_processes)
        return TimedResult(values, seconds * len(self.rows) / len(rows))

    def time_shap_tree(self, model, **options):
        """Time TreeExplainer on all rows, in two processes and in one. Return the faster run."""
        function = partial(peers.run_shap_tree, model, self.background, **options)
        return common.get_fastest_run(
            common.time_peer(function, self.rows, use_processes=use_processes, n_repeats=3)
            for use_processes in (True, False)
        )


def add_comparison(report, job, our_run, peer_name, peer_run, target_speedup=None, max_error=1e-4):
    """Add one speedup. `max_error` bounds the relative difference between the two runs' values."""
    error = compute_relative_error(our_run.value[: len(peer_run.value)], peer_run.value)
    speedup = peer_run.seconds / our_run.seconds
    report.add_row(
        job,
        f"{our_run.seconds:.3g}",
        peer_name,
        f"{peer_run.seconds:.3g}",
        f"{speedup:,.1f}×",
        f"{target_speedup}×" if target_speedup else "",
        f"{error:.1g}",
        is_target_met=speedup >= (target_speedup or 1) and error <= max_error,
    )


def compare_raw_output(workload, report):
    model = workload.boosted_model
    job = "Boosted, raw output"
    our_run = workload.time_uxai(model, n_repeats=15, output="raw")
    contributions, xgboost_seconds = time_call(
        lambda: model.get_booster().predict(xgboost.DMatrix(workload.rows), pred_contribs=True),
        n_repeats=15,
    )
    # Path-dependent values are a different quantity, so only the row sums can agree.
    base_value = model.predict(workload.background, output_margin=True).mean()
    xgboost_sums = TimedResult(contributions.sum(axis=1) - base_value, xgboost_seconds)
    our_sums = TimedResult(our_run.value.sum(axis=1), our_run.seconds)
    add_comparison(report, job, our_sums, "xgboost `pred_contribs`", xgboost_sums, target_speedup=6)
    woodelf_run = workload.time_peer(
        partial(peers.run_woodelf, model, workload.background), use_processes=False
    )
    add_comparison(report, job, our_run, "woodelf", woodelf_run)
    add_comparison(report, job, our_run, "shap", workload.time_shap_tree(model), target_speedup=5)


def compare_probability_output(workload, report):
    model = workload.boosted_model
    rescaled_run = workload.time_shap_tree(model, output="probability")
    our_run = workload.time_uxai(model, explainer="tree")
    add_comparison(report, 'Boosted, `"tree"`', our_run, "shap", rescaled_run, target_speedup=30)

    job = "Boosted, exact probability"
    our_run = workload.time_uxai(model)
    exact_run = workload.time_peer(
        partial(peers.run_shap_exact, model, workload.background), n_rows=100
    )
    add_comparison(report, job, our_run, "shap `ExactExplainer`", exact_run, target_speedup=200)
    add_comparison(
        report, job, our_run, "shap's approximation", rescaled_run, target_speedup=5, max_error=0.2
    )


def compare_forest(workload, report):
    model = workload.forest
    job = "Forest, probability"
    our_run = workload.time_uxai(model, n_repeats=3)
    woodelf_run = workload.time_peer(partial(peers.run_woodelf, model, workload.background))
    add_comparison(report, job, our_run, "woodelf", woodelf_run, target_speedup=20)
    shapiq_run = workload.time_peer(
        partial(peers.run_shapiq_tree, model, workload.background), n_rows=1000
    )
    add_comparison(report, job, our_run, "shapiq", shapiq_run, target_speedup=20)
    add_comparison(report, job, our_run, "shap", workload.time_shap_tree(model), target_speedup=8)


def compare_sampling(workload, report):
    """Run each peer at the cheapest of its settings that is as accurate as ours."""
    model = workload.network
    background = workload.background
    n_rows = 100
    exact_values = workload.explain_rows(model, workload.rows[:n_rows], explainer="exact")
    our_run = workload.time_uxai(model, n_repeats=3)
    our_error = compute_relative_error(our_run.value[:n_rows], exact_values)
    peer_functions = {
        "lightshap kernel": [
            partial(peers.run_lightshap, model, background, how=how, max_iter=max_iter, tol=1e-9)
            for how, max_iter in [("h1", 64), *(("h2", n) for n in (16, 24, 32, 48, 64, 96))]
        ],
        "shap permutation": [
            partial(peers.run_shap_permutation, model, background, n_permutations=n)
            for n in (24, 32, 48, 64)
        ],
    }
    job = f"MLP, sampled, {our_error:.1%} error"
    for name, functions in peer_functions.items():
        for function in functions:
            peer_run = workload.time_peer(function, n_rows)
            peer_error = compute_relative_error(peer_run.value, exact_values)
            if peer_error <= 1.1 * our_error:
                break
        peer_name = f"{name}, {peer_error:.1%} error"
        add_comparison(report, job, our_run, peer_name, peer_run, target_speedup=10, max_error=0.06)


def compare_lime(workload, report):
    model = workload.network
    our_seconds = workload.time_uxai(model, n_repeats=3, explainer="lime").seconds
    # The two libraries match if every column is treated as categorical.
    run_lime = partial(peers.run_lime, model, workload.background, categorical_features=range(12))
    lime_seconds = workload.time_peer(run_lime, n_rows=400).seconds
    # Values are compared on the background rows, because both libraries sample all their entries.
    frame = pd.DataFrame(workload.background).astype("category")
    frame_model = make_pipeline(FunctionTransformer(lambda X: X.to_numpy(float)), model)
    explainer = ExplanationUncertainty(FrozenEstimator(frame_model), explainer="lime")
    result = explainer.fit(frame).explain(frame)
    lime_values = run_lime(workload.background)
    # The relative difference that is expected between two independent estimates.
    expected_error = 2**0.5 * np.linalg.norm(result.standard_error) / np.linalg.norm(lime_values)
    add_comparison(
        report,
        "MLP, LIME, 5,000 samples",
        TimedResult(result.values, our_seconds),
        f"lime (noise explains {expected_error:.2f})",
        TimedResult(lime_values, lime_seconds),
        target_speedup=20,
        max_error=1.3 * expected_error,
    )


CASES = {
    "raw": compare_raw_output,
    "probability": compare_probability_output,
    "forest": compare_forest,
    "sampled": compare_sampling,
    "lime": compare_lime,
}


def main(data_directory, case_names):
    workload = Workload(data_directory)
    report = Report("Job", "Ours (s)", "Peer", "Peer (s)", "Ratio", "Target", "Relative gap")
    for name in case_names:
        CASES[name](workload, report)
    common.exit_on_missed_targets(report)


if __name__ == "__main__":
    arguments = common.parse_arguments(__doc__, CASES)
    main(arguments.data, arguments.only)
