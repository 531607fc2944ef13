"""Times wrappers, other libraries' steps and single rows on Adult, each against a reference.

Both sides use 100 background rows and both cores. Times are for `explain`, after `fit`.
"""

import warnings
from functools import partial

import category_encoders
import numpy as np
import shap
import skrub
from feature_engine import encoding, imputation
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import load_digits
from sklearn.ensemble import (
    BaggingClassifier,
    RandomForestClassifier,
    RandomForestRegressor,
    VotingClassifier,
)
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import TunedThresholdClassifierCV
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import KBinsDiscretizer, PowerTransformer, StandardScaler
from xgboost import XGBRegressor

from benchmarks import common
from benchmarks.common import Report, time_call
from sklearn_uxai import ExplanationUncertainty

N_ROWS = 1000
N_DIGITS_ROWS = 200


def make_lightgbm():
    return LGBMClassifier(verbose=-1)


def time_explanation(model, X, method_name="explain", **options):
    """Return the median seconds that a fitted explainer's method takes on the first rows of X."""
    explainer = ExplanationUncertainty(
        FrozenEstimator(model), background=X[-100:], n_jobs=2, progress=False, **options
    )
    method = getattr(explainer.fit(X), method_name)
    method(X[:2])  # warm-up
    return time_call(partial(method, X[:N_ROWS]), n_repeats=3).seconds


def generate_timings(frame, y):
    """Yield each job's name and time, its reference's name and time, and their maximum ratio."""
    X = common.encode_ordinal(frame)
    lightgbm_seconds = time_explanation(make_lightgbm().fit(X, y), X)
    lightgbm_reference = "LightGBM alone", lightgbm_seconds
    for method in ("sigmoid", "isotonic"):
        model = CalibratedClassifierCV(make_lightgbm(), method=method, ensemble=False).fit(X, y)
        yield f"Calibrated, {method}", time_explanation(model, X), *lightgbm_reference, 3
    model = CalibratedClassifierCV(make_lightgbm()).fit(X, y)
    seconds = time_explanation(model, X)
    yield "Calibrated on five folds", seconds, "Five of it", 5 * lightgbm_seconds, 3
    model = TunedThresholdClassifierCV(make_lightgbm(), cv=2).fit(X, y)
    yield "Tuned threshold", time_explanation(model, X), *lightgbm_reference, 3

    y_positive = frame.filter(regex="(?i)hours").to_numpy().ravel() + y
    model = LGBMRegressor(objective="poisson", verbose=-1).fit(X, y_positive)
    poisson_reference = "Poisson LightGBM", time_explanation(model, X)
    model = TransformedTargetRegressor(
        LGBMRegressor(verbose=-1), func=np.log1p, inverse_func=np.expm1
    )
    yield "Log target", time_explanation(model.fit(X, y_positive), X), *poisson_reference, 3

    logistic = make_pipeline(StandardScaler(), LogisticRegression())
    submodels = [("a", make_lightgbm()), ("b", logistic), ("c", RandomForestClassifier(20))]
    model = VotingClassifier(submodels, voting="soft").fit(X, y)
    submodel_seconds = sum(time_explanation(submodel, X) for submodel in model.estimators_)
    yield "Soft voting", time_explanation(model, X), "Its three parts", submodel_seconds, 2
    model = BaggingClassifier(make_lightgbm(), n_estimators=5).fit(X, y)
    yield "Bagging", time_explanation(model, X), "Five LightGBMs", 5 * lightgbm_seconds, 2

    model = common.make_one_hot_pipeline(make_lightgbm()).fit(frame, y)
    one_hot_seconds = time_explanation(model, frame)
    for name, steps in {
        "skrub": [skrub.TableVectorizer()],
        "category_encoders": [category_encoders.TargetEncoder()],
        "feature-engine": [imputation.CategoricalImputer(), encoding.OrdinalEncoder()],
    }.items():
        model = make_pipeline(*steps, make_lightgbm()).fit(frame, y)
        yield name, time_explanation(model, frame), "`OneHotEncoder`", one_hot_seconds, 3
    union = make_union(StandardScaler(), KBinsDiscretizer())
    model = make_pipeline(union, make_lightgbm()).fit(X, y)
    yield "`FeatureUnion`", time_explanation(model, X), *lightgbm_reference, 3

    X_digits, y_digits = load_digits(return_X_y=True)
    digits_rows = X_digits[:N_DIGITS_ROWS]
    for name, model in (("forest", RandomForestClassifier(30)), ("logistic", logistic)):
        one_class_seconds = time_explanation(model.fit(X_digits, y_digits), digits_rows, target=3)
        seconds = time_explanation(model, digits_rows, "explain_targets")
        yield f"Ten classes, {name}", seconds, "One class", one_class_seconds, 3

    model = CalibratedClassifierCV(make_lightgbm(), ensemble=False).fit(X_digits, y_digits % 3)
    inner_seconds = time_explanation(model.calibrated_classifiers_[0].estimator, digits_rows)
    seconds = time_explanation(model, digits_rows)
    yield "Calibrated, three classes", seconds, "LightGBM alone", inner_seconds, 3
    model = TransformedTargetRegressor(LGBMRegressor(verbose=-1), transformer=PowerTransformer())
    seconds = time_explanation(model.fit(X, y_positive), X)
    yield "Power-transformed target", seconds, *poisson_reference, 3

    for name, model in (
        ("ridge", Ridge()),
        ("boosted", XGBRegressor()),
        ("forest", RandomForestRegressor(max_depth=8)),
    ):
        model.fit(X, y)
        explainer = ExplanationUncertainty(FrozenEstimator(model), background=X[-100:]).fit(X)
        shap_explainer = shap.Explainer(model, X[-100:])
        seconds = time_call(partial(explainer.explain, X[:1]), n_repeats=31).seconds
        shap_seconds = time_call(partial(shap_explainer.shap_values, X[:1]), n_repeats=31).seconds
        # The target is shap's time or one millisecond, whichever is longer.
        yield f"One row, {name}", seconds, "shap", shap_seconds, max(1, 0.001 / shap_seconds)


def main(data_directory):
    warnings.simplefilter("ignore")
    report = Report("Job", "Ours (s)", "Reference", "Its time (s)", "Ours over it")
    timings = generate_timings(*common.load_dataset(data_directory, "adult"))
    for name, seconds, reference_name, reference_seconds, max_ratio in timings:
        report.add_row(
            name,
            f"{seconds:.3g}",
            reference_name,
            f"{reference_seconds:.3g}",
            f"{seconds / reference_seconds:.2f}×",
            is_target_met=seconds <= max_ratio * reference_seconds,
        )
    common.exit_on_missed_targets(report)


if __name__ == "__main__":
    main(common.parse_arguments(__doc__).data)
