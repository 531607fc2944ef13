"""Checks that grid searches select no underfitted model, and times scoring against fitting."""

import warnings
from functools import partial
from itertools import product

import numpy as np
from lightgbm import LGBMClassifier
from sklearn.datasets import load_diabetes
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge, SGDClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from xgboost import XGBClassifier, XGBRegressor

from benchmarks import common
from benchmarks.common import Report, time_call
from sklearn_uxai import (
    ExplanationUncertainty,
    UncertainEnsembleClassifier,
    UncertainEnsembleRegressor,
    make_explanation_scorer,
    most_stable,
)

# In the order of CLASSIFIERS and REGRESSORS.
MODEL_NAMES = ("constant", "stump", "over-regularised", "linear", "boosted")
ACCEPTABLE_MODEL_NAMES = ("linear", "boosted")
N_TRAINING_ROWS = 4000
SUBSAMPLE_FRACTIONS = (0.5, 0.8, 0.95, 1.0)
BOOSTING_PARAMS = {"n_estimators": 50, "max_depth": 3, "learning_rate": 0.1, "n_jobs": 1}
CLASSIFIERS = [
    DummyClassifier(),
    DecisionTreeClassifier(max_depth=1),
    *(SGDClassifier("log_loss", alpha=alpha) for alpha in (1000, 0.03)),
    XGBClassifier(**BOOSTING_PARAMS),
]
REGRESSORS = [
    DummyRegressor(),
    DecisionTreeRegressor(max_depth=1),
    Ridge(1e6),
    Ridge(10),
    XGBRegressor(**BOOSTING_PARAMS),
]


def call_score_method(estimator, X, y):
    return estimator.score(X, y)


def report_search(report, dataset_name, X, y):
    """Run a grid search, and add the candidates that `score` and `most_stable` select."""
    if dataset_name == "diabetes":
        ensemble_class = UncertainEnsembleRegressor
        models = REGRESSORS
        performance_metric = "r2"
    else:
        ensemble_class = UncertainEnsembleClassifier
        models = CLASSIFIERS
        performance_metric = "neg_log_loss"
    param_grid = {"estimator__estimator": models, "estimator__max_samples": SUBSAMPLE_FRACTIONS}
    scoring = {
        "score": call_score_method,
        "performance": performance_metric,
        "stability": make_explanation_scorer(),
    }
    ensemble = ensemble_class(n_estimators=20)
    explainer = ExplanationUncertainty(ensemble, background=30, random_state=0)
    search = GridSearchCV(explainer, param_grid, scoring=scoring, refit=False, cv=3, n_jobs=2)
    results = search.fit(StandardScaler().fit_transform(X), y).cv_results_

    candidates = list(product(MODEL_NAMES, SUBSAMPLE_FRACTIONS))  # in the order of `results`
    best_score_index = np.nanargmax(results["mean_test_score"])
    selections = [candidates[best_score_index], candidates[most_stable("performance")(results)]]
    stabilities = results["mean_test_stability"].reshape(len(MODEL_NAMES), -1)
    best_model_index = best_score_index // len(SUBSAMPLE_FRACTIONS)
    report.add_row(
        dataset_name,
        *(f"{name}, {fraction}" for name, fraction in selections),
        ", ".join(f"{x:.2f}" for x in stabilities[best_model_index]),
        is_target_met=all(
            name in ACCEPTABLE_MODEL_NAMES and fraction < 1 for name, fraction in selections
        ),
    )


def report_scoring_cost(data_directory):
    """Time the stability scorer against `fit`, and compare it with the stability of `explain`."""
    report = Report("Data", "Model", "Estimator", "Fit (s)", "Scoring over fit", "Largest error")
    jobs = [
        ("adult", "Boosted", common.make_boosted_classifier()),
        ("bank", "LightGBM", LGBMClassifier(verbose=-1)),
        ("compas", "Forest", RandomForestClassifier(30, min_samples_leaf=5)),
        ("credit", "LightGBM", LGBMClassifier(verbose=-1)),
        ("adult", "Logistic", make_pipeline(StandardScaler(), LogisticRegression())),
    ]
    scorer = make_explanation_scorer()
    for dataset_name, model_name, model in jobs:
        X, y = common.load_dataset(data_directory, dataset_name)
        X_train, X_test, y_train, _ = common.split_train_test(common.encode_ordinal(X), y)
        training_set = X_train[:N_TRAINING_ROWS], y_train[:N_TRAINING_ROWS]
        for estimator_type in (ExplanationUncertainty, UncertainEnsembleClassifier):
            runs = []
            for seed in range(3):
                estimator = estimator_type(model, random_state=seed)
                fit_seconds = time_call(partial(estimator.fit, *training_set)).seconds
                stability, seconds = time_call(partial(scorer, estimator, X_test))
                expected = make_explanation_scorer(get_stability)(estimator, X_test)
                runs.append((fit_seconds, seconds / fit_seconds, abs(stability - expected)))
            fit_seconds, ratio, _ = np.median(runs, axis=0)
            error = np.max(runs, axis=0)[2]
            report.add_row(
                dataset_name,
                model_name,
                estimator_type.__name__,
                f"{fit_seconds:.1f}",
                f"{ratio:.2f}",
                f"{error:.3f}",
                is_target_met=ratio <= 0.5 and error <= 0.01,
            )
    return report


def get_stability(attributions):
    return attributions.stability


def main(data_directory):
    warnings.filterwarnings("ignore", ".*(identical|NaN|non-finite|nan)")
    search_report = Report(
        "Data",
        "`score` picks",
        "`most_stable` picks",
        f"First's stability at {SUBSAMPLE_FRACTIONS}",
    )
    for dataset_name in ("adult", "credit"):
        X, y = common.load_dataset(data_directory, dataset_name)
        report_search(search_report, dataset_name, common.encode_ordinal(X), y)
    report_search(search_report, "diabetes", *load_diabetes(return_X_y=True))
    common.exit_on_missed_targets(search_report, report_scoring_cost(data_directory))


if __name__ == "__main__":
    main(common.parse_arguments(__doc__).data)
