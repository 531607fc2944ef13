"""No call changes a user's files or objects."""

import copy
import pickle
from pathlib import Path

import joblib
import lightgbm
import numpy as np
import pytest
import torch
import xgboost
from catboost import CatBoostRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch import NeuralNetRegressor
from skorch.callbacks import Callback, Checkpoint, LoadInitState, TrainEndCheckpoint

from sklearn_uxai import (
    ExplanationUncertainty,
    StableRanker,
    StableSelector,
    UncertainEnsembleRegressor,
)
from tests.compatibility.model_kinds import MODEL_KINDS, make_kind_param

X = np.random.default_rng(0).normal(size=(80, 3)).astype(np.float32)
Y = X[:, :1] + X[:, 1:2] ** 2


def snapshot_files(directory):
    paths = sorted(directory.rglob("*"))
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def make_network(callbacks, **options):
    torch.manual_seed(0)
    options = {"max_epochs": 3, "verbose": 0} | options
    return NeuralNetRegressor(torch.nn.Linear(3, 1), callbacks=callbacks, **options)


def save_weights(net):
    torch.save(net.module_.state_dict(), "custom.pt")


class SavingCallback(Callback):
    def on_epoch_end(self, net, **kwargs):
        save_weights(net)


class Persister:
    @staticmethod
    def persist_weights(net):
        torch.save(net.module_.state_dict(), "final.pt")


class ExtendedCheckpoint(Checkpoint):
    def on_train_end(self, net, **kwargs):
        super().on_train_end(net)
        Persister().persist_weights(net)


def save_booster(environment):
    environment.model.save_model("booster.txt")


# Each factory takes the absolute working directory, and returns a model and its fit parameters.
FILE_WRITERS = {
    "Checkpoint": lambda path: (make_network([Checkpoint(dirname="saved")]), {}),
    "load_best": lambda path: (make_network([Checkpoint(dirname=path, load_best=True)]), {}),
    "absolute file name": lambda path: (
        make_network([Checkpoint(f_params=str(path / "weights.pt"), load_best=True)]),
        {},
    ),
    "nested callback parameters": lambda path: (
        make_network(
            [("best", Checkpoint)],
            callbacks__best__dirname="saved",
            callbacks__best__load_best=True,
        ),
        {},
    ),
    "LoadInitState": lambda path: (make_network([Checkpoint(), LoadInitState(Checkpoint())]), {}),
    "TrainEndCheckpoint": lambda path: (make_network([TrainEndCheckpoint()]), {}),
    "custom skorch callback": lambda path: (make_network([SavingCallback()]), {}),
    "network in a Pipeline": lambda path: (
        make_pipeline(StandardScaler(), make_network([Checkpoint(load_best=True)])),
        {},
    ),
    "TrainingCheckPoint": lambda path: (
        xgboost.XGBRegressor(
            n_estimators=3, callbacks=[xgboost.callback.TrainingCheckPoint(path, interval=1)]
        ),
        {},
    ),
    "Checkpoint subclass": lambda path: (make_network([ExtendedCheckpoint(load_best=True)]), {}),
    "callbacks in a grid": lambda path: (
        GridSearchCV(
            xgboost.XGBRegressor(n_estimators=3),
            {"callbacks": [[xgboost.callback.TrainingCheckPoint(path, interval=1)]]},
            cv=2,
        ),
        {},
    ),
    "checkpoint options in a grid": lambda path: (
        GridSearchCV(
            make_network([("best", Checkpoint(load_best=True)), ("last", Checkpoint())]),
            {"callbacks__best__dirname": ["saved"], "callbacks__last__monitor": [None]},
            cv=2,
        ),
        {},
    ),
    "custom lightgbm callback": lambda path: (
        lightgbm.LGBMRegressor(n_estimators=3, verbose=-1),
        {"callbacks": [save_booster]},
    ),
    "catboost_info": lambda path: (CatBoostRegressor(3, verbose=0), {}),
    "catboost snapshot": lambda path: (
        CatBoostRegressor(3, verbose=0, train_dir="logs", save_snapshot=True),
        {},
    ),
    "catboost snapshot argument": lambda path: (
        CatBoostRegressor(3, verbose=0),
        {"save_snapshot": True, "snapshot_file": str(path / "snapshot")},
    ),
    "Pipeline cache": lambda path: (make_pipeline(StandardScaler(), Ridge(), memory="cache"), {}),
}


@pytest.mark.filterwarnings("ignore:Retrained models are fitted without the callback")
@pytest.mark.filterwarnings("ignore:.*already fitted", "ignore:Using a target size")
@pytest.mark.parametrize("writer_name", FILE_WRITERS)
def test_retraining_changes_no_file(writer_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, fit_params = FILE_WRITERS[writer_name](tmp_path)
    needs_2d_target = "NeuralNet" in repr(model)
    model.fit(X, Y if needs_2d_target else Y.ravel(), **fit_params)
    expected_files = snapshot_files(tmp_path)
    assert any(expected_files.values())
    for estimator in (
        ExplanationUncertainty(FrozenEstimator(model), n_retrains=4, background=3, random_state=0),
        ExplanationUncertainty([model], background=3),
        UncertainEnsembleRegressor(model, n_estimators=2),
        StableSelector(model, n_estimators=4),
    ):
        estimator.fit(X, Y.ravel(), **fit_params)
        assert snapshot_files(tmp_path) == expected_files


def test_removing_a_custom_callback_warns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.warns(UserWarning, match="without the callback SavingCallback"):
        UncertainEnsembleRegressor(make_network([SavingCallback()]), n_estimators=1).fit(
            X, Y.ravel()
        )
    assert not list(Path().iterdir())


def test_redirected_checkpoint_restores_the_best_epoch(tmp_path):
    checkpoint = Checkpoint(lambda net: len(net.history) == 1, dirname=tmp_path, load_best=True)
    ensembles = [
        UncertainEnsembleRegressor(net, n_estimators=2, random_state=0).fit(X, Y.ravel())
        for net in (make_network([checkpoint]), make_network([], max_epochs=1))
    ]
    np.testing.assert_array_equal(*(ensemble.predict_members(X) for ensemble in ensembles))


@pytest.mark.filterwarnings("ignore:The argument .eval_set. is deprecated")
def test_retraining_does_not_mutate_a_callback_in_the_fit_parameters():
    history = {}
    fit_params = {"eval_set": [(X, Y.ravel())], "callbacks": [lightgbm.record_evaluation(history)]}
    model = lightgbm.LGBMRegressor(n_estimators=3, verbose=-1).fit(X, Y.ravel(), **fit_params)
    expected = copy.deepcopy(history)
    ExplanationUncertainty(FrozenEstimator(model), n_retrains=4).fit(X, Y.ravel(), **fit_params)
    assert history == expected


def hash_state(value):
    """Hash the pickle, or a network's weights, since a pickled tensor contains its address."""
    module = getattr(value, "module_", value)
    if isinstance(module, torch.nn.Module):
        weights = {name: tensor.numpy() for name, tensor in module.state_dict().items()}
        requires_grad = [parameter.requires_grad for parameter in module.parameters()]
        return joblib.hash([weights, requires_grad, repr(value)])
    return joblib.hash(pickle.dumps(value))


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("kind_name", list(map(make_kind_param, MODEL_KINDS)))
def test_no_call_changes_the_model_or_the_data(kind_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kind = MODEL_KINDS[kind_name]
    rows, y = kind.data
    model = kind.fit_model()
    user_objects = [model, rows, y, kind.fit_params]
    expected_hashes = list(map(hash_state, user_objects))
    options = {
        "output": kind.output,
        "target": kind.target,
        "n_retrains": 4 if kind.is_retrainable else 0,
        "background": rows[:3],
    }
    for estimator_class in (StableRanker, ExplanationUncertainty):
        estimator = estimator_class(FrozenEstimator(model), **options, random_state=0)
        estimator.fit(rows, y, **kind.fit_params).explain(rows[:2])
    estimator.explain_interactions(rows[:2])
    estimator.predict(rows)
    assert list(map(hash_state, user_objects)) == expected_hashes
    assert not snapshot_files(tmp_path)
