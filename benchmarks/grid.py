"""Times a grid of jobs, each against its fastest peer.

Both sides start from a fitted model and 100 background rows, and setup is timed. Where values are
sampled, each side's error is measured on ten rows and five seeds. The peer is then rerun with the
budget that should match our error, up to a time limit. Any remaining difference in error is
removed by scaling the peer's time, which is taken to be proportional to 1 / error².
"""

import warnings
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.stats import gmean
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_classification, make_friedman1
from sklearn.frozen import FrozenEstimator
from sklearn.utils import shuffle

from benchmarks import common, peers
from benchmarks.common import Report, compute_relative_error, time_call, time_peer
from benchmarks.grid_jobs import CONTAINER_CONVERTERS, JOBS, PEER_NAMES
from sklearn_uxai import ExplanationUncertainty, StableRanker, UncertainEnsembleClassifier
from sklearn_uxai.explainers import SamplingShapley
from tests.ranking.scenarios import explain_without_budget_warning

N_TRAINING_ROWS = 3000
N_ERROR_ROWS = 10  # rows on which the sampling error is measured
SEEDS = range(5)
MAX_RERUN_SECONDS = 30  # for a sampling peer's second run, over all seeds
# Short timings are noisy, so both sides report the median of several runs.
MAX_REPEATED_SECONDS = 2
N_REPEATS = 5
SCALED_SUFFIX = " *"  # follows the name of a peer whose time is extrapolated
REFERENCE_EXPLAINER = SamplingShapley(tolerance=0.003, max_permutations=30_000)


class SamplingRun(NamedTuple):
    """A sampling peer's relative error and median time at one budget."""

    error: float
    seconds: float
    use_processes: bool

    @property
    def cost(self):
        """The time that the peer would need for a relative error of 1."""
        return self.seconds * self.error**2


def make_dataset(job, data_directory=None):
    """Return a job's rows and targets, with the training rows first."""
    if job.dataset_name != "synthetic":
        X, y = shuffle(*common.load_dataset(data_directory, job.dataset_name), random_state=0)
        return X if job.container == "frame" else common.encode_ordinal(X), y
    params = {
        "n_samples": N_TRAINING_ROWS + max(job.n_rows, N_ERROR_ROWS),
        "n_features": job.n_features,
        "random_state": 0,
    }
    if job.task == "regression":
        return make_friedman1(**params, noise=1)
    return make_classification(
        **params,
        n_informative=min(job.n_features, 12),
        n_redundant=0,
        n_classes=2 if job.task == "binary" else 10,
    )


def run_uxai(job, model, background, rows, y=None, seed=0):
    """Fit our estimator, and return the result of the method that `job.call` names."""
    options = {
        "background": background,
        "output": job.output,
        "target": None if job.task == "regression" else 1,
        "n_jobs": 2,
        "random_state": seed,
        "progress": False,
    }
    if job.call == "rank":
        ranker = StableRanker(FrozenEstimator(model), **options).fit(background)
        return explain_without_budget_warning(ranker.explain, rows)
    explainer = ExplanationUncertainty(FrozenEstimator(model), explainer=job.explainer, **options)
    explainer.fit(background)
    return explainer.score(rows, y) if job.call == "score" else getattr(explainer, job.call)(rows)


def time_fastest_mode(function, rows):
    """Time a peer with and without processes. Return the faster run and its `use_processes`."""
    runs = {mode: time_peer(function, rows, use_processes=mode) for mode in (True, False)}
    use_processes = min(runs, key=lambda mode: runs[mode].seconds)
    run = runs[use_processes]
    if run.seconds < MAX_REPEATED_SECONDS:
        run = time_peer(function, rows, use_processes=use_processes, n_repeats=N_REPEATS)
    return run, use_processes


def compute_sampling_error(values_by_seed, reference_values):
    expected = np.array([reference_values] * len(SEEDS))
    return compute_relative_error(np.array(values_by_seed), expected)


def run_sampling_peer(peer, budget, inputs, reference_values, use_processes=None):
    """Run a peer with every seed. With `use_processes=None`, first find its faster mode."""
    model, background, rows = inputs
    functions = [partial(peer.make_function(budget, seed), model, background) for seed in SEEDS]
    if use_processes is None:
        _, use_processes = time_fastest_mode(functions[0], rows[:2])
    runs = [
        time_peer(function, rows, use_processes=use_processes, warm_up=False)
        for function in functions
    ]
    return SamplingRun(
        error=compute_sampling_error([run.value for run in runs], reference_values),
        seconds=np.median([run.seconds for run in runs]),
        use_processes=use_processes,
    )


def compare_with_sampling_peers(job, model, background, rows):
    """Return the time of the peer that is fastest at our error, its name, and a note."""
    inputs = model, background, rows[:N_ERROR_ROWS]
    reference_job = job._replace(explainer=REFERENCE_EXPLAINER)
    reference_values = run_uxai(reference_job, *inputs, seed=99).values
    our_values = [run_uxai(job, *inputs, seed=seed).values for seed in SEEDS]
    our_error = compute_sampling_error(our_values, reference_values)
    runs = {
        peer: run_sampling_peer(peer, peer.initial_budget, inputs, reference_values)
        for peer in job.peers
    }
    peer = min(runs, key=lambda peer: runs[peer].cost)
    run = runs[peer]
    budget_factor = min(
        (run.error / our_error) ** 2, MAX_RERUN_SECONDS / (run.seconds * len(SEEDS))
    )
    if not 0.7 < budget_factor < 1.4 and (budget_factor > 1 or run.error < our_error):
        budget = max(2, round(peer.initial_budget * budget_factor))
        rerun = run_sampling_peer(peer, budget, inputs, reference_values, run.use_processes)
        # Report the run that is more favorable to the peer.
        run = min(run, rerun, key=lambda run: run.cost)
    time_factor = (run.error / our_error) ** 2
    note = f"errors {our_error:.1%} and {run.error:.1%}; time × {time_factor:.2g}"
    return run.seconds * time_factor * job.n_rows / N_ERROR_ROWS, peer.name + SCALED_SUFFIX, note


def compare_with_fixed_budget_peers(job, model, background, rows, our_values):
    """Return the fastest peer's time, scaled to `job.n_rows` rows, its name, and a note."""
    timings = []
    for function, max_rows in job.peers.items():
        run, _ = time_fastest_mode(partial(function, model, background), rows[:max_rows])
        n_timed_rows = len(run.value)
        note = ""
        if our_values is not None:
            note = f"gap {compute_relative_error(our_values[:n_timed_rows], run.value):.1g}"
        name = PEER_NAMES[function.func if isinstance(function, partial) else function]
        if n_timed_rows < job.n_rows:
            name += SCALED_SUFFIX
        timings.append((run.seconds * job.n_rows / n_timed_rows, name, note))
    return min(timings)


def measure_explanation(job, data_directory):
    """Return our time, the fastest peer's time and name, and a note on how the values compare."""
    X, y = make_dataset(job, data_directory)
    X = CONTAINER_CONVERTERS[job.container](X)
    n_training_rows = len(y) - max(job.n_rows, N_ERROR_ROWS)
    model = deepcopy(job.model).fit(X[:n_training_rows], y[:n_training_rows])
    background = X[:100]
    rows = X[n_training_rows:]
    targets = y[n_training_rows:]
    run_job = partial(run_uxai, job, model, background, rows[: job.n_rows], targets[: job.n_rows])
    warm_up_seconds = time_call(run_job).seconds
    result, seconds = time_call(run_job, N_REPEATS if warm_up_seconds < MAX_REPEATED_SECONDS else 1)

    if job.container == "polars":
        background = background.to_numpy()
        rows = rows.to_numpy()
    if job.container == "frame":
        model = peers.OrdinalDecodingClassifier(model, X)
        X_encoded = common.encode_ordinal(X)
        background = X_encoded[:100]
        rows = X_encoded[n_training_rows:]
    if isinstance(job.peers, list):
        if job.n_rows == 1:  # the cost of a single row depends on the row and the seed
            row_jobs = [
                partial(run_uxai, job, model, background, rows[i : i + 1], seed=i % len(SEEDS))
                for i in range(N_ERROR_ROWS)
            ]
            seconds = np.mean([time_call(row_job).seconds for row_job in row_jobs])
        return seconds, *compare_with_sampling_peers(job, model, background, rows)

    if job.call in ("evaluate", "score", "rank"):
        values = None
    elif job.call == "explain_targets":
        values = result[1].values
    else:
        values = getattr(result, "values", result)  # `transform` can return an array
    rows = rows[: job.n_rows]
    return seconds, *compare_with_fixed_budget_peers(job, model, background, rows, values)


def measure_fit(job):
    """Return the same fields as `measure_explanation`, for the ensemble's `fit`."""
    X, y = make_dataset(job)
    _, our_seconds, bagging_seconds = common.time_fit_against_bagging(
        job.model, 5, X[: job.n_rows], y[: job.n_rows]
    )
    return our_seconds, bagging_seconds, "BaggingClassifier", ""


def describe_model(model):
    if hasattr(model, "steps"):
        return f"Pipeline, {describe_model(model[-1])}"
    is_wrapper = isinstance(model, CalibratedClassifierCV | UncertainEnsembleClassifier)
    return type(model.estimator if is_wrapper else model).__name__


def report_jobs(jobs, data_directory):
    """Print a table of jobs. Return it, their speedups, and whether each peer's time was scaled."""
    job_columns = "Call", "Model", "Rows × features", "Data"
    report = Report(*job_columns, "Ours (s)", "Fastest peer", "Peer (s)", "Ratio", "Answers")
    speedups = []
    is_scaled = []
    for job in jobs:
        our_seconds, peer_seconds, peer_name, note = (
            measure_fit(job) if job.call == "fit" else measure_explanation(job, data_directory)
        )
        speedup = peer_seconds / our_seconds
        speedups.append(speedup)
        is_scaled.append(peer_name.endswith(SCALED_SUFFIX))
        n_decimals = 1 if speedup > 0.1 else 2
        report.add_row(
            f"{job.call}, {job.explainer}",
            job.model_label or describe_model(job.model),
            f"{job.n_rows:,} × {job.n_features}",
            f"{job.task}, {job.container}" if job.dataset_name == "synthetic" else job.dataset_name,
            f"{our_seconds:.3g}",
            peer_name,
            f"{peer_seconds:.3g}",
            f"{speedup:,.{n_decimals}f}×",
            note,
            is_target_met=speedup >= 1,
        )
    return report, np.array(speedups), np.array(is_scaled)


def summarize_speedups(report, speedups, is_scaled):
    """Add the median speedups, starting with that over the peers whose time was not scaled."""
    subsets = {
        "peer run to the end": speedups[~is_scaled],
        "peer scaled": speedups[is_scaled],
        "all jobs": speedups,
    }
    for name, subset in subsets.items():
        if len(subset):
            median = np.median(subset)
            report.add_row(
                f"Median of {len(subset)}, {name}",
                *[""] * 6,
                f"{median:.1f}×",
                f"geometric mean {gmean(subset):.1f}×",
                is_target_met=name != "all jobs" or median >= 10,
            )


def main(data_directory, job_indices):
    warnings.simplefilter("ignore")
    report, speedups, is_scaled = report_jobs([JOBS[i] for i in job_indices], data_directory)
    summarize_speedups(report, speedups, is_scaled)
    common.exit_on_missed_targets(report)


if __name__ == "__main__":
    arguments = common.parse_arguments(__doc__, [str(i) for i in range(len(JOBS))])
    main(arguments.data, [int(index) for index in arguments.only])
