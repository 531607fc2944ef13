"""Times the jobs whose target is a limit on our own overhead, and not a peer's time."""

from functools import partial

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline

from benchmarks import common
from benchmarks.common import Report, time_call
from sklearn_uxai import ExplanationUncertainty, UncertainEnsembleRegressor

TEXT_COUNT = 5000
# The time for a text may be this multiple of that with the smallest vocabulary.
MAX_VOCABULARY_RATIO = 1.5


def report_linear_row(report):
    X = np.random.default_rng(0).normal(size=(5000, 30))
    explainer = ExplanationUncertainty(FrozenEstimator(Ridge().fit(X, X[:, 0]))).fit(X)
    seconds = np.median([time_call(partial(explainer.explain, x)).seconds for x in X[:500, None]])
    cells = f"{1000 * seconds:.2f} ms", "0.2 ms"
    report.add_row("One row of a ridge regression", *cells, is_target_met=seconds <= 2e-4)


def report_texts(report):
    """Explain a probability, with 30 members, for texts of 40 words with Zipf frequencies."""
    rng = np.random.default_rng(0)
    durations = []
    for word_count in (1000, 5000, 30_000):
        frequencies = 1 / np.arange(1, word_count + 1)
        words = rng.choice(word_count, (TEXT_COUNT, 40), p=frequencies / frequencies.sum())
        texts = [" ".join(f"w{word}" for word in row) for row in words]
        y = (words == 5).any(axis=1) ^ (rng.random(TEXT_COUNT) < 0.1)
        model = make_pipeline(TfidfVectorizer(), LogisticRegression())
        explainer = ExplanationUncertainty(model, random_state=0).fit(texts, y)
        runs = [time_call(partial(explainer.explain, [text])) for text in texts[:15]]
        durations.append(np.median([run.seconds for run in runs]))
        max_seconds = MAX_VOCABULARY_RATIO * durations[0]
        report.add_row(
            f"One text, {len(runs[0].value.feature_names):,} terms",
            f"{1000 * durations[-1]:.0f} ms",
            f"{1000 * max_seconds:.0f} ms",
            is_target_met=durations[-1] <= max_seconds,
        )


class TimedRidge(Ridge):
    """Records the duration of its `fit`."""

    def fit(self, X, y):
        self.seconds_ = time_call(partial(super().fit, X, y)).seconds
        return self


def report_ensemble_fit(report):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300_000, 10))
    y = X[:, 0] + rng.normal(size=len(X))
    runs = []
    for _ in range(3):
        ensemble, seconds = time_call(partial(UncertainEnsembleRegressor(TimedRidge()).fit, X, y))
        models = [*ensemble.estimators_, ensemble.reference_estimator_]
        member_seconds = sum(model.seconds_ for model in models)
        runs.append((seconds - member_seconds, max(member_seconds, 1)))
    overhead_seconds, max_seconds = np.median(runs, axis=0)
    report.add_row(
        "An ensemble's `fit` on 300,000 rows, less its members'",
        f"{overhead_seconds:.2f} s",
        f"{max_seconds:.2f} s",
        is_target_met=overhead_seconds <= max_seconds,
    )


def main():
    report = Report("Job", "Time", "Target")
    for add_rows in (report_linear_row, report_texts, report_ensemble_fit):
        add_rows(report)
    common.exit_on_missed_targets(report)


if __name__ == "__main__":
    main()
