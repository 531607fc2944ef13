"""Run the main workflow and scikit-learn's estimator checks in an installation without extras."""

from importlib.util import find_spec
from tempfile import TemporaryDirectory

import numpy as np
import sklearn
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import sklearn_uxai as uxai

assert "site-packages" in uxai.__file__
assert not any(map(find_spec, ["pandas", "matplotlib", "shap", "torch", "xgboost"]))
X, y = load_breast_cancer(return_X_y=True)
X = X[:, -8:]
network = make_pipeline(StandardScaler(), MLPClassifier((8, 8), learning_rate_init=0.05))
for model, expected_method in [
    (None, "tree_exact"),
    (RandomForestClassifier(5), "tree_exact"),
    (network, "dense_sampling"),
]:
    ensemble = uxai.UncertainEnsembleClassifier(model, n_estimators=5, random_state=0).fit(X, y)
    explainer = uxai.ExplanationUncertainty(FrozenEstimator(ensemble), n_jobs=2).fit(X)
    result = explainer.explain(X[:20])
    assert result.method == expected_method
    reconstructed_outputs = result.base_values + result.values.sum(axis=1)
    np.testing.assert_allclose(
        reconstructed_outputs, ensemble.predict_proba(X[:20])[:, 1], atol=1e-9
    )

ranking = uxai.StableRanker(FrozenEstimator(ensemble), k=1).fit(X).explain(X[:20])
counterfactuals = explainer.counterfactuals(X[:20], goal=1)
assert (ensemble.predict(counterfactuals.rows) == 1)[counterfactuals.found].all()
assert explainer.explain_interactions(X[:2]).values.shape == (2, 8, 8)
assert uxai.StableSelector(network, n_estimators=4, random_state=0).fit(X, y).get_support().any()
with TemporaryDirectory() as directory:
    result.to_html(f"{directory}/report.html", ranking=ranking, counterfactuals=counterfactuals)
    result.save(f"{directory}/result.npz")
    np.testing.assert_array_equal(uxai.load(f"{directory}/result.npz").values, result.values)
y_multiclass = y + (X[:, 0] > X[:, 0].mean())
ensemble = uxai.UncertainEnsembleClassifier(n_estimators=3)
multiclass_explainer = uxai.ExplanationUncertainty(ensemble).fit(X, y_multiclass)
# Score on a subset in which one class is absent.
assert 0 < multiclass_explainer.score(X[y_multiclass < 2], y_multiclass[y_multiclass < 2]) < 1
small_ensemble = uxai.UncertainEnsembleClassifier(LogisticRegression(), n_estimators=2)
check_estimator(uxai.ExplanationUncertainty(small_ensemble), on_skip=None)
print(f"scikit-learn {sklearn.__version__}: {result}")
