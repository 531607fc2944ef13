"""Write each type of result in the current file format. Existing files are never overwritten."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge

from sklearn_uxai import ExplanationUncertainty, StableRanker
from sklearn_uxai._persistence.result_format import VERSION
from tests.datasets import make_numeric_data
from tests.results.samples import SPECIAL_NAMES, make_results

if __name__ == "__main__":
    output_directory = Path(__file__).parent / f"version_{VERSION}"
    output_directory.mkdir(exist_ok=True)
    results = {
        name: result if name in ("curve", "importance") else result[:2]
        for name, result in make_results(3).items()
    }
    X, y = make_numeric_data("regression", n_features=3)
    X = pd.DataFrame(X, columns=SPECIAL_NAMES)
    model = FrozenEstimator(Ridge().fit(X, y))
    params = {"n_retrains": 6, "random_state": 0}
    results["deployed"] = ExplanationUncertainty(model, **params).fit(X, y).explain(X[:2])
    results["reasons"] = (
        StableRanker(model, direction="positive", **params).fit(X, y).explain(X[:4])
    )
    explainer = ExplanationUncertainty(Ridge(), random_state=0)
    results["targets"] = explainer.fit(X, np.column_stack([y, -y])).explain_targets(X[:2])
    counterfactuals = make_results(3)["counterfactuals"]
    results["counterfactuals"] = counterfactuals[counterfactuals.n_changed.argsort()[[0, -1]]]
    for name, result in results.items():
        if (output_directory / f"{name}.npz").exists():
            continue
        result.save(output_directory / f"{name}.npz")
        result.to_frame().to_csv(
            output_directory / f"{name}.csv", float_format="%.9g", lineterminator="\n"
        )
