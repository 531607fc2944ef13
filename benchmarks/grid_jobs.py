"""The jobs of `benchmarks.grid`, and the peers that each is timed against."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy import sparse
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.ensemble import (
    ExtraTreesClassifier,
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    RandomForestRegressor,
    StackingClassifier,
    VotingClassifier,
)
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import d2_log_loss_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR
from sklearn.tree import DecisionTreeClassifier
from skrub import TableVectorizer
from xgboost import XGBRegressor

from benchmarks import common, networks, peers
from benchmarks.stableshap import run_stableshap
from sklearn_uxai import UncertainEnsembleClassifier

FOREST = RandomForestClassifier(random_state=0)
BOOSTED = common.make_boosted_classifier()
MLP = MLPClassifier((64, 64), early_stopping=True, random_state=0)
SVM = CalibratedClassifierCV(SVC(), ensemble=False)
FOREST_ENSEMBLE = UncertainEnsembleClassifier(
    clone(FOREST).set_params(n_estimators=20), n_estimators=5
)
ONE_HOT_RIDGE = common.make_one_hot_pipeline(Ridge())
SCALED_MLP = common.make_mlp_pipeline()
LIGHTGBM = LGBMClassifier(verbose=-1)
CATBOOST = CatBoostClassifier(verbose=0, allow_writing_files=False)
LOGISTIC = make_pipeline(StandardScaler(), LogisticRegression())
BASE_ESTIMATORS = [("a", LIGHTGBM), ("b", BOOSTED), ("c", LOGISTIC)]
LOG_TARGET_LIGHTGBM = TransformedTargetRegressor(
    LGBMRegressor(verbose=-1), func=np.log1p, inverse_func=np.expm1
)
DEEP_TANH_MLP = clone(MLP).set_params(hidden_layer_sizes=(64, 64, 64), activation="tanh")


def make_frame_with_strings(X):
    """Return an array as a frame whose last eight columns hold one of five letters."""
    frame = pd.DataFrame(X).add_prefix("c")
    letters = np.array(list("abcde"))
    return frame.assign(
        **{name: letters[(frame[name] * 50 % 5).astype(int)] for name in frame.columns[-8:]}
    )


CONTAINER_CONVERTERS = {
    "array": lambda X: X,
    "frame": lambda X: X,
    "pandas": make_frame_with_strings,
    "polars": pl.from_numpy,
    "sparse": lambda X: sparse.csr_matrix(X * (np.abs(X) > 1.7)),
}


def explain_with_captum(model, background, rows, *, is_smoothgrad):
    baseline = background.mean(axis=0, keepdims=True).astype(np.float32)
    return networks.run_captum(
        networks.convert_to_module(model),
        baseline,
        rows.astype(np.float32),
        is_smoothgrad=is_smoothgrad,
        rows_per_call=12 if is_smoothgrad else 256,
        is_batched_by_step=False,
    )


def evaluate_with_shap(model, background, rows):
    """Explain with shap, and predict the masked rows that monotonicity and faithfulness need."""
    values = peers.run_shap_tree(model, background, rows, output="probability")
    n_features = rows.shape[1]
    for row, row_values in zip(rows, values, strict=True):
        ranks = np.abs(row_values).argsort().argsort()
        masks = np.r_[ranks < np.arange(1, n_features)[:, None], ~np.eye(n_features, dtype=bool)]
        model.predict_proba(np.where(masks[:, None], row, background).reshape(-1, n_features))
    return values


def score_with_shap(ensemble, background, rows):
    """Do the work of `score`: compute D² on placeholder labels, and explain every member."""
    d2_log_loss_score(np.arange(len(rows)) % 2, ensemble.predict_proba(rows))
    member_values = [peers.run_shap_tree(x, background, rows) for x in ensemble.estimators_]
    return np.mean(member_values, axis=0)


def rank_with_stableshap(model, background, rows):
    rng = np.random.default_rng(0)
    predict = partial(peers.predict_output, model)
    return np.array(
        [run_stableshap(predict, row, background, k=3, alpha=0.05, rng=rng)[0] for row in rows]
    )


PEER_NAMES = {
    peers.run_shap_tree: "shap tree",
    peers.run_shap_linear: "shap linear",
    peers.run_shap_exact: "shap exact",
    peers.run_shapiq_tree: "shapiq tree",
    peers.run_lightshap: "lightshap",
    peers.run_woodelf: "woodelf",
    peers.run_xgboost: "XGBoost",
    peers.run_lime: "lime",
    peers.run_catboost: "CatBoost",
    explain_with_captum: "captum",
    evaluate_with_shap: "shap and NumPy",
    score_with_shap: "shap and NumPy",
    rank_with_stableshap: "StableSHAP",
}


class Job(NamedTuple):
    """A row of the grid.

    `peers` is a list of `SamplingPeer`, or maps each peer function to the maximum number of rows
    that it is timed on.
    """

    call: str
    explainer: str
    model: object
    n_rows: int
    n_features: int
    task: str
    container: str
    peers: list | dict
    dataset_name: str = "synthetic"
    output: str = "auto"
    model_label: str = ""


class SamplingPeer(NamedTuple):
    """A peer that samples. `make_function(budget, seed)` returns its peer function."""

    name: str
    initial_budget: int
    make_function: Callable


SHAP_PERMUTATION = SamplingPeer(
    "shap permutation",
    4,
    lambda budget, seed: partial(peers.run_shap_permutation, n_permutations=budget, seed=seed),
)
SHAP_KERNEL = SamplingPeer(
    "shap kernel",
    1024,
    lambda budget, seed: partial(peers.run_shap_kernel, n_coalitions=budget, seed=seed),
)
ODD_SHAP = SamplingPeer(
    "shapiq OddSHAP",
    512,
    lambda budget, seed: partial(peers.run_odd_shap, n_coalitions=budget, seed=seed),
)
LIGHTSHAP = SamplingPeer(
    "lightshap",
    4,
    lambda budget, seed: partial(peers.run_lightshap, max_iter=budget, tol=1e-9, random_state=seed),
)
SAMPLING_PEERS = [SHAP_PERMUTATION, LIGHTSHAP, ODD_SHAP]
KERNEL_PEERS = [SHAP_KERNEL, LIGHTSHAP, ODD_SHAP]
WIDE_SAMPLING_PEERS = [
    SHAP_PERMUTATION._replace(initial_budget=1),
    ODD_SHAP._replace(initial_budget=2048),
]
EXACT_PEERS = {peers.run_shap_exact: 20, peers.run_lightshap: 20}
SLOW_EXACT_PEERS = dict.fromkeys(EXACT_PEERS, 4)
# shap's non-experimental algorithm needs less setup, so it can be the fastest on few rows.
TREE_PEERS = {
    peers.run_shap_tree: 100_000,
    partial(peers.run_shap_tree, enable_experimental=False): 100,
    peers.run_shapiq_tree: 200,
}
TREE_PROBABILITY_PEERS = {
    partial(peers.run_shap_tree, output="probability"): 1000,
    partial(peers.run_shap_tree, output="probability", enable_experimental=False): 100,
}
LARGE_BATCH_PEERS = dict.fromkeys(
    [peers.run_shap_tree, peers.run_xgboost, peers.run_woodelf], 100_000
)

# fmt: off
JOBS = [Job(*fields) for fields in [
    ("fit", "5 members", BOOSTED, 100_000, 30, "binary", "array", {}),
    ("explain", "shapley", XGBRegressor(), 100_000, 5, "regression", "array", LARGE_BATCH_PEERS),
    ("transform", "shapley", ONE_HOT_RIDGE, 100_000, 30, "regression", "pandas",
     {peers.run_shap_linear: 100_000}),
    ("transform", "shapley", LogisticRegression(), 100_000, 5, "10 classes", "array",
     dict.fromkeys(EXACT_PEERS, 500)),
    ("explain", "shapley", BOOSTED, 100, 30, "binary", "array", SAMPLING_PEERS),
    ("explain", "shapley", LogisticRegression(), 100, 500, "binary", "sparse", WIDE_SAMPLING_PEERS),
    ("explain", "shapley", FOREST, 100, 500, "binary", "array", TREE_PEERS),
    ("explain", "shapley", FOREST, 100, 30, "10 classes", "array", TREE_PEERS),
    ("explain", "tree", FOREST, 1, 30, "10 classes", "polars", TREE_PEERS),
    ("explain", "tree", BOOSTED, 100, 500, "binary", "array", TREE_PROBABILITY_PEERS),
    ("explain", "exact", SVM, 100, 5, "10 classes", "array", dict.fromkeys(EXACT_PEERS, 6)),
    ("explain", "sampling", SVM, 1, 30, "binary", "array", SAMPLING_PEERS),
    ("explain", "kernel", SCALED_MLP, 100, 30, "binary", "array", KERNEL_PEERS),
    ("explain", "lime", SCALED_MLP, 100, 30, "10 classes", "array", {peers.run_lime: 50}),
    ("explain", "integrated_gradients", MLP, 100, 500, "binary", "array",
     {partial(explain_with_captum, is_smoothgrad=False): 100}),
    ("transform", "smoothgrad", MLP, 100, 30, "10 classes", "polars",
     {partial(explain_with_captum, is_smoothgrad=True): 100}),
    ("evaluate", "tree", BOOSTED, 100, 30, "binary", "array", {evaluate_with_shap: 100}),
    ("score", "shapley", FOREST_ENSEMBLE, 100, 30, "binary", "array", {score_with_shap: 100}),
    ("rank", "sequential", SCALED_MLP, 100, 30, "binary", "array", {rank_with_stableshap: 30}),
    ("explain", "shapley", Ridge(), 1, 30, "regression", "array", {peers.run_shap_linear: 1}),
    ("explain", "shapley", Ridge(), 100_000, 30, "regression", "array",
     {peers.run_shap_linear: 100_000}),
    ("explain", "shapley", BOOSTED, 1, 5, "binary", "array", EXACT_PEERS),
    ("explain", "shapley", XGBRegressor(), 1, 30, "regression", "array", TREE_PEERS),
    ("explain", "shapley", RandomForestRegressor(max_features=0.3, random_state=0), 1, 500,
     "regression", "array", TREE_PEERS),
    ("explain", "shapley", KNeighborsClassifier(), 100, 5, "binary", "array", EXACT_PEERS),
    ("explain", "kernel", BOOSTED, 100, 30, "binary", "array", KERNEL_PEERS),
    ("explain", "shapley", CalibratedClassifierCV(LIGHTGBM, ensemble=False), 1000, 12, "binary",
     "array", SLOW_EXACT_PEERS, "adult", "auto", "Calibrated LightGBM"),
    ("explain", "shapley", make_pipeline(TableVectorizer(), LIGHTGBM), 1000, 12, "binary", "frame",
     SLOW_EXACT_PEERS, "adult", "auto", "skrub, LightGBM"),
    ("explain", "shapley", LOG_TARGET_LIGHTGBM, 100, 10, "regression", "array", SLOW_EXACT_PEERS,
     "diabetes", "auto", "Log target, LightGBM"),
    ("explain", "shapley", CATBOOST, 1000, 12, "binary", "array",
     dict.fromkeys([peers.run_catboost, peers.run_woodelf, peers.run_shap_tree], 1000), "adult",
     "raw", "CatBoost, raw"),
    ("explain", "shapley", CATBOOST, 1000, 12, "binary", "array",
     {partial(peers.run_catboost, output="Probability"): 1000} | TREE_PROBABILITY_PEERS, "adult"),
    ("explain", "shapley", VotingClassifier(BASE_ESTIMATORS, voting="soft"), 1000, 12, "binary",
     "array", SLOW_EXACT_PEERS, "adult"),
    ("explain", "shapley", StackingClassifier(BASE_ESTIMATORS), 100, 16, "binary", "array",
     SAMPLING_PEERS, "bank"),
    ("explain", "shapley", BOOSTED, 1000, 120, "binary", "array", TREE_PROBABILITY_PEERS),
    ("explain", "shapley", SVR(), 100, 30, "regression", "array", {peers.run_lightshap: 2}),
    ("explain_targets", "shapley", FOREST, 300, 64, "10 classes", "array",
     {peers.run_shap_tree: 300}, "digits"),
    ("explain", "integrated_gradients", DEEP_TANH_MLP, 1000, 30, "binary", "array",
     {partial(explain_with_captum, is_smoothgrad=False): 1000}, "synthetic", "auto",
     "MLP, three tanh layers"),
    ("explain", "shapley", ExtraTreesClassifier(random_state=0), 200, 20, "binary", "array",
     TREE_PEERS, "credit"),
    ("explain", "shapley", GradientBoostingClassifier(), 300, 20, "binary", "array", TREE_PEERS,
     "credit", "raw", "Gradient boosting, raw"),
    # Held-out jobs: the package was not tuned on these.
    ("explain", "shapley", HistGradientBoostingClassifier(), 10_000, 16, "binary", "array",
     {peers.run_shap_tree: 10_000, peers.run_woodelf: 10_000}, "bank", "raw",
     "Histogram boosting, raw"),
    ("explain", "shapley", GradientBoostingClassifier(), 1000, 9, "binary", "array",
     dict.fromkeys(EXACT_PEERS, 20), "compas"),
    ("explain", "shapley", QuadraticDiscriminantAnalysis(reg_param=0.1), 100, 20, "binary", "array",
     SAMPLING_PEERS, "brca"),
    ("explain", "shapley", make_pipeline(StandardScaler(), KernelRidge(kernel="rbf")), 200, 20,
     "regression", "array", {peers.run_lightshap: 4}, "credit"),
    ("explain", "shapley", make_pipeline(StandardScaler(), SVM), 100, 30, "binary", "array",
     SAMPLING_PEERS, "cancer"),
    ("explain", "shapley", LGBMRegressor(n_estimators=400, num_leaves=63, verbose=-1), 3000, 60,
     "regression", "array", TREE_PEERS, "synthetic", "auto", "LightGBM, 400 trees"),
    ("explain", "shapley", XGBRegressor(n_estimators=300, max_depth=3), 2000, 9, "regression",
     "array", TREE_PEERS, "compas", "auto", "XGBoost, depth 3"),
    ("transform", "shapley", RandomForestRegressor(50, max_depth=8, random_state=0), 5000, 12,
     "regression", "array", TREE_PEERS, "adult", "auto", "Forest, depth 8"),
    ("explain", "shapley", DecisionTreeClassifier(random_state=0), 20_000, 16, "binary", "array",
     TREE_PEERS, "bank"),
    ("explain", "shapley", LIGHTGBM, 20, 30, "binary", "array", TREE_PEERS, "cancer", "raw",
     "LightGBM, raw"),
]]
# fmt: on
