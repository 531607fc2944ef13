"""The task protocol, through a task that the package does not have."""

import pickle
from dataclasses import dataclass
from operator import add

import numpy as np
import pytest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.tree import DecisionTreeRegressor

from sklearn_uxai import ExplanationUncertainty, StableSelector
from sklearn_uxai._engine.batch_arrays import accumulated, join_batches
from sklearn_uxai._engine.executor import BatchOptions, ExecutionOptions
from sklearn_uxai._engine.task import Task
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._results.base import per_row
from sklearn_uxai._runtime.parallel import run_tasks
from sklearn_uxai._tables import as_table
from tests.datasets import make_numeric_data


@dataclass(frozen=True)
class ExampleArrays:
    row_indices: np.ndarray = per_row()
    labels: np.ndarray = per_row()
    member_values: np.ndarray = per_row(axis=1)
    standard_error: np.ndarray = per_row()
    batch_sizes: list = accumulated(add)


class ExampleTask(Task):
    def __init__(self, labels):
        self._labels = labels

    def get_batch_options(self, executor):
        return BatchOptions(max_size=8, row_inputs=(self._labels,))

    @staticmethod
    def solve_batch(solver, batch):
        estimate = solver.explain_batch(batch)
        return ExampleArrays(
            batch.row_indices,
            batch.row_inputs[0],
            estimate.member_values[:, :, 0],
            estimate.standard_error[:, 0],
            [len(batch)],
        )

    def build_result(self, arrays, engine, game, rows):
        return arrays


def run_example_task(explainer, X, n_jobs=None):
    task = ExampleTask(labels=-np.arange(len(X)))
    return task.run(explainer.__uxai_engine__(), as_table(X), ExecutionOptions(n_jobs))


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_new_task_gets_the_values_and_background_variance_of_explain(n_jobs):
    X, y = make_numeric_data(n_rows=5000, n_features=4)
    models = [LogisticRegression(C=0.01), LogisticRegression()]
    explainer = ExplanationUncertainty(models, random_state=0).fit(X, y)
    expected = explainer.explain(X[:20])

    actual = run_example_task(explainer, X[:20], n_jobs)
    np.testing.assert_array_equal(actual.row_indices, np.arange(20))
    np.testing.assert_array_equal(actual.labels, -np.arange(20))
    np.testing.assert_allclose(actual.member_values, expected.member_values)
    np.testing.assert_allclose(actual.standard_error, expected.standard_error)
    assert sum(actual.batch_sizes) == 20
    assert max(actual.batch_sizes) <= 8


def test_explain_batch_adds_the_background_variance_to_the_standard_error():
    X, y = make_numeric_data(n_rows=5000, n_features=4)
    explainer = ExplanationUncertainty([LogisticRegression()], random_state=0).fit(X, y)
    executor = explainer.__uxai_engine__().get_executor()
    batch = Batch(executor.game, as_table(X[:5]))
    with_background = executor.solver.explain_batch(batch).standard_error
    assert (
        with_background > executor.solver.estimate_conditional_attributions(batch).standard_error
    ).all()


def test_rows_that_fall_back_to_the_black_box_keep_their_indices(monkeypatch):
    X, y = make_numeric_data("regression")
    predict = DecisionTreeRegressor.predict
    monkeypatch.setattr(
        DecisionTreeRegressor, "predict", lambda model, X: predict(model, X) + (X[:, 0] > 50)
    )
    model = FrozenEstimator(DecisionTreeRegressor(max_depth=3).fit(X, y))
    explainer = ExplanationUncertainty(model, background=10).fit(X)
    X[[1, 4], 0] = 99
    actual = run_example_task(explainer, X[:6])
    assert actual.batch_sizes == [4, 2]
    np.testing.assert_array_equal(actual.row_indices, np.arange(6))
    np.testing.assert_array_equal(actual.labels, -np.arange(6))


def test_selector_sends_workers_no_array_of_all_rows(monkeypatch):
    pickle_sizes = []

    def record_pickle_size(function, *args):
        pickle_sizes.append(len(pickle.dumps(function)))
        return run_tasks(function, *args)

    monkeypatch.setattr("sklearn_uxai._engine.executor.run_tasks", record_pickle_size)
    largest_sizes = []
    for n_rows in (2000, 8000):
        X, y = make_numeric_data("regression", n_rows=n_rows, n_features=3)
        StableSelector(Ridge(), random_state=0).fit(X, y)
        largest_sizes.append(max(pickle_sizes))
    assert largest_sizes[1] < 1.1 * largest_sizes[0]


@pytest.mark.parametrize(("model", "expected_workers"), [(Ridge(), 1), (LogisticRegression(), 2)])
def test_small_closed_form_job_runs_on_one_worker(model, expected_workers, monkeypatch):
    worker_counts = []

    def record_worker_count(function, tasks, n_jobs, prefer):
        worker_counts.append(n_jobs)
        return run_tasks(function, tasks, n_jobs, prefer)

    X, y = make_numeric_data(n_rows=500, n_features=3)
    explainer = ExplanationUncertainty([model], background=10, n_jobs=2).fit(X, y)
    monkeypatch.setattr("sklearn_uxai._engine.executor.run_tasks", record_worker_count)
    explainer.explain(X)
    assert worker_counts == [expected_workers]


@dataclass(frozen=True)
class Entries:
    values: np.ndarray = per_row()


@dataclass(frozen=True)
class NestedEntries:
    by_label: list


def test_join_handles_nested_fields_unordered_batches_and_mixed_dtypes():
    batches = [
        (np.array([0, 2]), NestedEntries([Entries(np.array([1.0, 3.0]))])),
        (np.array([1]), NestedEntries([Entries(np.array(["label"], object))])),
    ]
    assert join_batches(batches, 3).by_label[0].values.tolist() == [1.0, "label", 3.0]
