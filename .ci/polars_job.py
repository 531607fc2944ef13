"""Explain polars frames in an installation that has neither pyarrow nor pandas."""

import datetime
import pickle
from importlib.util import find_spec

import numpy as np
import polars as pl
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import sklearn_uxai as uxai
from sklearn_uxai.explainers import KernelShap

assert not any(map(find_spec, ["pandas", "pyarrow"]))
rng = np.random.default_rng(0)
X = pl.DataFrame(
    {
        "size": rng.normal(size=120),
        "count": [None, *rng.integers(5, size=119).tolist()],
        "town": rng.choice(["north", "south"], 120),
        "grade": pl.Series(rng.choice(["low", "high"], 120), dtype=pl.Enum(["low", "high"])),
        "job": pl.Series(rng.choice(["cook", "clerk"], 120), dtype=pl.Categorical),
        "day": [datetime.date(2024, 1, 1 + i % 28) for i in range(120)],
        "flag": rng.random(120) < 0.5,
    }
)
y = X["size"].to_numpy() + 2 * (X["grade"] == "high").to_numpy()


def to_numeric_array(rows):
    """Convert `rows` to a numeric array, and assert that the "grade" column keeps its dtype."""
    assert rows.schema["grade"] == X.schema["grade"]
    return np.c_[rows["size"], rows["grade"].to_physical(), rows["job"].cat.starts_with("co")]


encoder = make_column_transformer((OneHotEncoder(), ["town", "grade"]), ("passthrough", ["size"]))
for model in [
    None,
    make_pipeline(encoder, PCA(), Ridge()),
    make_pipeline(FunctionTransformer(to_numeric_array, check_inverse=False), Ridge()),
]:
    ensemble = uxai.UncertainEnsembleRegressor(model, n_estimators=2, random_state=0)
    for explainer, background in [
        ("shapley", X[:9]),
        ("shapley", "mean"),
        ("lime", 30),
        (KernelShap(control_variate=True), 9),
    ]:
        estimator = uxai.ExplanationUncertainty(
            ensemble, explainer=explainer, background=background
        )
        result = pickle.loads(pickle.dumps(estimator.fit(X, y))).explain(X[:4])
        if explainer == "shapley":
            reconstructed_outputs = result.base_values + result.values.sum(axis=1)
            np.testing.assert_allclose(reconstructed_outputs, estimator.predict(X[:4]), atol=1e-9)
    ranking = uxai.StableRanker(ensemble, k=1).fit(X, y).explain(X[:4])
    assert set(ranking.feature_names[ranking.order[:, 0]]) <= {"size", "grade"}
print(f"polars {pl.__version__}: {result}")
