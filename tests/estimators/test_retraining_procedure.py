"""Retrained models follow the deployed model's procedure, or `fit` raises with the cause."""

import numpy as np
import pandas as pd
import pytest
import torch
from catboost import CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor, early_stopping
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import RandomForestRegressor, VotingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Lasso, LogisticRegression, Ridge, SGDRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from skorch import NeuralNetRegressor
from xgboost import XGBClassifier, XGBRegressor

from sklearn_uxai import ExplanationUncertainty

pytestmark = pytest.mark.filterwarnings("ignore:The argument .eval_set. is deprecated")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(400, 4))
Y = 2 * X[:, 0] + X[:, 1] * X[:, 2] + RNG.normal(size=400)
CATBOOST_OPTIONS = {"depth": 3, "verbose": 0, "thread_count": 1, "allow_writing_files": False}


def retrain_model(model, X=X, y=Y, **fit_params):
    explainer = ExplanationUncertainty(
        FrozenEstimator(model), n_retrains=4, background=X[:3], random_state=0
    )
    return explainer.fit(X, y, **fit_params).retrained_


@pytest.mark.parametrize(
    "params",
    [
        {"learning_rate": 0.05, "max_depth": 2},
        {"learning_rate": 0.1, "max_depth": 2, "n_estimators": 300, "early_stopping_rounds": 5},
        {"max_depth": 5},
    ],
)
def test_loaded_xgboost_raises_unless_constructed_with_training_parameters(params, tmp_path):
    trained = XGBRegressor(**params).fit(X, Y, eval_set=[(X[:99] + 0.3, Y[:99])], verbose=0)
    trained.save_model(tmp_path / "model.json")
    loaded = XGBRegressor()
    loaded.load_model(tmp_path / "model.json")
    with pytest.raises(ValueError, match=r"as after load_model\. Pass them to the constructor"):
        retrain_model(loaded)
    loaded = XGBRegressor(**params)
    loaded.load_model(tmp_path / "model.json")
    assert retrain_model(loaded).estimators_[0].max_depth == params["max_depth"]


def test_loaded_xgboost_with_default_parameters_is_retrained(tmp_path):
    XGBRegressor(n_estimators=9).fit(X, Y).save_model(tmp_path / "model.json")
    loaded = XGBRegressor()
    loaded.load_model(tmp_path / "model.json")
    assert retrain_model(loaded).estimators_[0].get_booster().num_boosted_rounds() == 9


def test_catboost_cat_features_passed_to_fit_are_recovered():
    frame = pd.DataFrame({"a": X[:, 0], "code": np.arange(400) % 20})
    model = CatBoostRegressor(9, **CATBOOST_OPTIONS).fit(frame, Y, cat_features=["code"])
    retrained_without_params = retrain_model(model, frame)
    assert retrained_without_params.estimators_[0].get_cat_feature_indices() == [1]
    retrained_with_params = retrain_model(model, frame, cat_features=["code"])
    np.testing.assert_array_equal(
        retrained_without_params.predict_members(frame),
        retrained_with_params.predict_members(frame),
    )


@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "catboost"])
def test_booster_with_continued_training_raises(library):
    make_model, init_param_name = {
        "lightgbm": (
            lambda round_count: LGBMRegressor(n_estimators=round_count, verbose=-1),
            "init_model",
        ),
        "xgboost": (lambda round_count: XGBRegressor(n_estimators=round_count), "xgb_model"),
        "catboost": (
            lambda round_count: CatBoostRegressor(round_count, **CATBOOST_OPTIONS),
            "init_model",
        ),
    }[library]
    fit_params = {init_param_name: make_model(20).fit(X, Y)}
    model = make_model(5).fit(X, Y, **fit_params)
    for params in ({}, fit_params):
        with pytest.raises(ValueError, match=r"trained for 25 rounds.*in one call"):
            retrain_model(model, **params)
    assert retrain_model(make_model(25).fit(X, Y))


def test_model_trained_in_warm_start_loop_raises():
    network = MLPRegressor(hidden_layer_sizes=(8,), warm_start=True, max_iter=1, random_state=0)
    linear_model = SGDRegressor(warm_start=True, max_iter=1, eta0=1e-3, tol=None, random_state=0)
    for _ in range(30):
        network.fit(X, Y)
        linear_model.fit(X, Y)
    with pytest.raises(ValueError, match=r"trained for 30 rounds.*max_iter=1"):
        retrain_model(make_pipeline("passthrough", network))
    with pytest.raises(ValueError, match=r"does not reproduce it.*trained in several calls"):
        retrain_model(linear_model)


def test_omitted_sample_weight_or_different_targets_raise():
    labels = (Y > 2).astype(int)
    weights = np.where(labels, 6.0, 1.0)
    model = LogisticRegression().fit(X, labels, sample_weight=weights)
    with pytest.raises(ValueError, match=r"does not reproduce it.*sample_weight"):
        retrain_model(model, y=labels)
    assert retrain_model(model, y=labels, sample_weight=weights)
    with pytest.raises(ValueError, match=r"does not reproduce it.*targets"):
        retrain_model(Ridge().fit(X, np.exp(Y / 3)))


def test_one_vs_rest_preserves_best_parameters_per_class():
    labels = np.where(X[:, 3] > 1, 0, 1 + (X[:, 1] * X[:, 2] > 0))
    search = GridSearchCV(DecisionTreeClassifier(random_state=0), {"max_depth": [1, 8]}, cv=3)
    model = OneVsRestClassifier(search).fit(X, labels)
    assert [x.best_params_["max_depth"] for x in model.estimators_] == [1, 8, 8]
    for member in retrain_model(model, y=labels).estimators_:
        assert [tree.max_depth for tree in member.estimators_] == [1, 8, 8]
        assert member.score(X, labels) > 0.85


def test_searches_inside_other_wrappers_are_recovered_or_rerun():
    search = GridSearchCV(Ridge(), {"alpha": [1e5, 2]}, cv=2)
    voting = VotingRegressor([("search", search), ("tree", DecisionTreeRegressor())]).fit(X, Y)
    assert retrain_model(voting).estimators_[0].estimators_[0].alpha == 2 / 2  # rescaled
    labels = (Y - 2 * X[:, 0] > 0).astype(int)
    search = GridSearchCV(DecisionTreeClassifier(random_state=0), {"max_depth": range(1, 6)}, cv=2)
    calibrated = CalibratedClassifierCV(search, cv=3).fit(X, labels)
    assert len({x.estimator.best_index_ for x in calibrated.calibrated_classifiers_}) > 1
    assert isinstance(retrain_model(calibrated, y=labels).estimator.estimator, GridSearchCV)


@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "catboost"])
def test_repeated_eval_set_does_not_change_retrained_models(library):
    y = (Y > 0).astype(int)
    fit_params = {"eval_set": [(X[300:], y[300:])]}
    if library == "lightgbm":
        model = LGBMClassifier(n_estimators=300, num_leaves=6, verbose=-1)
        fit_params["callbacks"] = [early_stopping(3, verbose=False)]
    elif library == "xgboost":
        model = XGBClassifier(max_depth=2, early_stopping_rounds=3)
        fit_params["verbose"] = False
    else:
        model = CatBoostRegressor(300, 0.3, **CATBOOST_OPTIONS)
        fit_params |= {"early_stopping_rounds": 3, "use_best_model": True}
    model.fit(X[:300], y[:300], **fit_params)
    retrained_without_params, retrained_with_params = (
        retrain_model(model, X[:300], y[:300], **params) for params in ({}, fit_params)
    )
    np.testing.assert_array_equal(
        retrained_with_params.predict_members(X), retrained_without_params.predict_members(X)
    )


def test_warm_started_network_is_reinitialized_and_retrained_for_total_epochs():
    rows = X.astype(np.float32)
    targets = Y.astype(np.float32)[:, None]
    predictions = []
    for warm_start, fit_count in [(False, 1), (True, 1), (True, 3)]:
        torch.manual_seed(0)
        net = NeuralNetRegressor(
            torch.nn.Linear(4, 1), max_epochs=6 // fit_count, warm_start=warm_start, verbose=0
        )
        for _ in range(fit_count):
            net.fit(rows, targets)
        predictions.append(retrain_model(net, rows).predict_members(rows))
    np.testing.assert_array_equal(predictions[1:], [predictions[0]] * 2)


@pytest.mark.parametrize(
    "model",
    [
        Ridge(alpha=2000),
        Lasso(alpha=0.5),
        LGBMRegressor(min_child_samples=120, verbose=-1),
        DecisionTreeRegressor(min_samples_leaf=150),
        RandomForestRegressor(10, min_samples_leaf=70),
        make_pipeline(StandardScaler(), MLPRegressor(hidden_layer_sizes=(8,), max_iter=40)),
        SGDRegressor(max_iter=2, tol=None),
    ],
    ids=lambda model: type(model).__name__,
)
def test_model_sensitive_to_sample_size_passes_reproduction_check(model):
    for seed in range(3):
        np.random.seed(seed)  # these models take their seeds from the global generator
        assert len(retrain_model(model.fit(X, Y)).estimators_) == 4


def test_shuffled_or_additional_training_rows_are_accepted():
    model = LGBMRegressor(n_estimators=30, verbose=-1).fit(X[:300], Y[:300])
    assert retrain_model(model, X[::-1], Y[::-1])
