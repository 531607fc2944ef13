"""SIGINT handling, and user code that depends on the calling thread or its warning filters."""

import signal
import sqlite3
import sys
import threading
import time
from contextlib import closing

import numpy as np
import pytest
import torch
from sklearn.frozen import FrozenEstimator
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from skorch import NeuralNetClassifier
from xgboost import XGBClassifier

from sklearn_uxai import ExplanationUncertainty, StableRanker, UncertainEnsembleClassifier
from tests.datasets import make_numeric_data

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals")


@pytest.fixture(autouse=True)
def _install_default_sigint_handler():
    """A shell starts background jobs with SIGINT ignored, which would make these tests hang."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def send_sigint():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


class InterruptingClassifier(GaussianNB):
    """Once `calls` is a list, records every `predict_proba` call and sends SIGINT on the fifth."""

    calls = None

    def predict_proba(self, X):
        if self.calls is not None:
            self.calls.append(None)
            if len(self.calls) == 5:
                send_sigint()
            time.sleep(0.02)
        return super().predict_proba(X)


@pytest.mark.parametrize("n_jobs", [1, 2])
@pytest.mark.parametrize("estimator_class", [ExplanationUncertainty, StableRanker])
def test_sigint_stops_workers_and_leaves_estimator_usable(estimator_class, n_jobs):
    X, y = make_numeric_data(n_rows=2000, n_features=30)
    model = InterruptingClassifier().fit(X, y)
    estimator = estimator_class(
        [FrozenEstimator(model)] * 9, n_jobs=n_jobs, background=100, random_state=0
    ).fit(X)
    expected = estimator.explain(X[:1]).values
    model.calls = []
    with pytest.raises(KeyboardInterrupt):
        estimator.explain(X)
    n_calls = len(model.calls)
    time.sleep(0.5)
    assert len(model.calls) <= n_calls + n_jobs
    model.calls = None
    np.testing.assert_array_equal(estimator.explain(X[:1]).values, expected)


class InterruptingLinear(torch.nn.Linear):
    is_interrupt_pending = False

    def forward(self, rows):
        if self.training and InterruptingLinear.is_interrupt_pending:
            InterruptingLinear.is_interrupt_pending = False
            send_sigint()
        return super().forward(rows)


ESTIMATOR_FACTORIES = {
    "ensemble": lambda model: UncertainEnsembleClassifier(model, n_estimators=2),
    "list": lambda model: ExplanationUncertainty([model]),
}


@pytest.mark.parametrize("factory_name", ESTIMATOR_FACTORIES)
def test_sigint_during_mlp_fit_propagates_and_keeps_previous_fit(factory_name, monkeypatch):
    X, y = make_numeric_data()
    estimator = ESTIMATOR_FACTORIES[factory_name](MLPClassifier(max_iter=5)).fit(X, y)
    expected = estimator.predict_proba(X)
    initial_handler = signal.getsignal(signal.SIGINT)

    def interrupt_and_block(*_):
        send_sigint()
        while True:
            time.sleep(0.01)

    monkeypatch.setattr(MLPClassifier, "_backprop", interrupt_and_block)
    with pytest.raises(KeyboardInterrupt):
        estimator.fit(X, y)
    assert signal.getsignal(signal.SIGINT) is initial_handler
    np.testing.assert_array_equal(estimator.predict_proba(X), expected)


@pytest.mark.parametrize("factory_name", ESTIMATOR_FACTORIES)
def test_sigint_during_skorch_fit_propagates(factory_name):
    X, y = make_numeric_data(n_features=4)
    net = NeuralNetClassifier(
        InterruptingLinear(4, 2), criterion=torch.nn.CrossEntropyLoss, verbose=0
    )
    InterruptingLinear.is_interrupt_pending = True
    with pytest.raises(KeyboardInterrupt):
        ESTIMATOR_FACTORIES[factory_name](net).fit(X, y)


def test_user_function_runs_on_calling_thread():
    X, y = make_numeric_data(n_rows=1000)
    with closing(sqlite3.connect(":memory:")) as database:  # raises if used from another thread
        step = FunctionTransformer(lambda X: X * database.execute("select 2").fetchone()[0])
        ensemble = UncertainEnsembleClassifier(make_pipeline(step, GaussianNB()), n_estimators=2)
        assert ExplanationUncertainty(ensemble).fit(X, y).score(X, y) > 0


def test_xgboost_unused_parameter_warning_reaches_caller():
    with pytest.warns(UserWarning, match="not used"):
        UncertainEnsembleClassifier(XGBClassifier(misspelt=1), n_estimators=1).fit(
            *make_numeric_data()
        )
