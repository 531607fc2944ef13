"""Checks thousands of random jobs against enumeration, on seeds that the tests do not use."""

from joblib import Parallel, delayed

from benchmarks.common import Report, exit_on_missed_targets
from tests.differential import EXPECTED_METHODS, run_case

SEEDS = range(10_000, 14_000)


def main():
    results = dict(zip(SEEDS, Parallel(2)(map(delayed(run_case), SEEDS)), strict=True))
    report = Report("Path", "Jobs", "Mismatches")
    for method in sorted(EXPECTED_METHODS):
        method_seeds = [seed for seed, result in results.items() if method in result.methods]
        # `error` is a multiple of the tolerance. The negated comparison also catches NaN.
        failed_seeds = [seed for seed in method_seeds if not results[seed].error <= 1]
        report.add_row(
            f"`{method}`",
            len(method_seeds),
            failed_seeds or 0,
            is_target_met=bool(method_seeds) and not failed_seeds,
        )
    exit_on_missed_targets(report)


if __name__ == "__main__":
    main()
