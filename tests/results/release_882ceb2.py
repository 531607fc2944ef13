"""The fixtures in commit_882ceb2, and the code that wrote them at that commit."""

import datetime
import gzip
import pickle
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from dateutil import tz

from tests.datasets import make_numeric_data, make_people_frame

FIXTURE_DIRECTORY = Path(__file__).parent / "commit_882ceb2"
TIMESTAMPS = pd.date_range("2024-03-30", periods=3, freq="13h", tz="UTC")
PRICES = [Decimal("1.10"), None, Decimal("-2.25")]
INDEXES = {
    "dateutil_zone": TIMESTAMPS.tz_convert(tz.gettz("Europe/Paris")),
    "dateutil_utc": TIMESTAMPS.tz_convert(tz.tzutc()),
    "dateutil_offset": TIMESTAMPS.tz_convert(tz.tzoffset("IST", 19800)),
    "named_offset": TIMESTAMPS.tz_convert(
        datetime.timezone(datetime.timedelta(hours=-3), "office")
    ),
    "arrow_decimal": pd.Index(PRICES, dtype=pd.ArrowDtype(pa.decimal128(10, 2))),
    "arrow_dictionary": pd.Index(
        ["a", "b", "a"], dtype=pd.ArrowDtype(pa.dictionary(pa.int32(), pa.string()))
    ),
}


def make_case_data(name):
    if name.endswith("frame"):
        return make_people_frame(120)
    X, y = make_numeric_data("regression" if name.startswith("regressor") else "binary", 120, 4)
    return X.astype("f4"), y


def make_estimators():
    import shap  # noqa: PLC0415
    from captum.attr import InputXGradient  # noqa: PLC0415
    from lightgbm import LGBMClassifier  # noqa: PLC0415
    from sklearn.linear_model import LogisticRegression, Ridge  # noqa: PLC0415
    from sklearn.pipeline import make_pipeline  # noqa: PLC0415
    from sklearn_uxai._tables.encoder import ColumnEncoder  # noqa: PLC0415

    import sklearn_uxai as uxai  # noqa: PLC0415
    from sklearn_uxai import explainers  # noqa: PLC0415
    from tests.networks import make_classifier, make_sequential  # noqa: PLC0415

    def make_ensemble(model, ensemble_class=uxai.UncertainEnsembleClassifier):
        return ensemble_class(model, n_estimators=3, random_state=0)

    def make_explainer(model, explainer, **params):
        params = {"background": 12, "random_state": 0} | params
        return uxai.ExplanationUncertainty(make_ensemble(model), explainer=explainer, **params)

    linear = LogisticRegression()
    pipeline = make_pipeline(ColumnEncoder(), LGBMClassifier(n_estimators=3, verbose=-1))
    trees = LGBMClassifier(n_estimators=3, min_child_samples=5, verbose=-1)
    net = make_classifier(make_sequential(widths=(4, 6, 2)))
    ranker_params = {"background": 12, "random_state": 0, "k": 1, "max_evaluations": 20_000}
    return {
        "classifier": make_ensemble(linear),
        "regressor": make_ensemble(Ridge(), uxai.UncertainEnsembleRegressor),
        "shapley_frame": make_explainer(pipeline, "shapley"),
        "exact": make_explainer(trees, "exact"),
        "tree": make_explainer(trees, "tree"),
        "sampling": make_explainer(linear, "sampling"),
        "kernel": make_explainer(linear, explainers.KernelShap(control_variate=True)),
        "lime": make_explainer(linear, explainers.Lime(n_samples=500)),
        "integrated_gradients_net": make_explainer(net, "integrated_gradients"),
        "smoothgrad": make_explainer(linear, "smoothgrad", background="mean"),
        "shap": make_explainer(linear, explainers.FromShap(shap.LinearExplainer), output="raw"),
        "captum_net": make_explainer(net, explainers.FromCaptum(InputXGradient)),
        "sequential_frame": uxai.StableRanker(make_ensemble(pipeline), **ranker_params),
        "rankshap": uxai.StableRanker(make_ensemble(linear), method="rankshap", **ranker_params),
        "slime": uxai.StableRanker(make_ensemble(linear), method="slime", **ranker_params),
    }


def compute_outputs(estimator, X):
    """Return the outputs of `estimator` for the first 6 rows of `X`, and their standard errors."""
    if not hasattr(estimator, "explain"):
        return estimator.predict_members(X[:6]), 0
    result = estimator.explain(X[:6])
    return result.values, result.standard_error


if __name__ == "__main__":
    expected = {}
    for name, estimator in make_estimators().items():
        X, y = make_case_data(name)
        estimator.fit(X, y)
        (FIXTURE_DIRECTORY / f"{name}.pickle.gz").write_bytes(
            gzip.compress(pickle.dumps(estimator))
        )
        expected[name], expected[f"{name}_error"] = compute_outputs(estimator, X)
    np.savez_compressed(FIXTURE_DIRECTORY / "answers.npz", **expected)
    for name, index in INDEXES.items():
        replace(estimator.explain(X[:3]), index=index).save(FIXTURE_DIRECTORY / f"{name}.npz")
