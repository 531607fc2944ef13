import pickle

import numpy as np
import pytest
import shap
from matplotlib import pyplot
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.tree import DecisionTreeRegressor

from sklearn_uxai import ExplanationUncertainty
from sklearn_uxai.explainers import FromShap
from tests.datasets import add_encoder, make_numeric_data
from tests.reference import explain_model


@pytest.mark.filterwarnings("default")
def test_to_shap_encodes_categories_as_labeled_codes(people_dataset):
    X, y = people_dataset
    explanation = (
        ExplanationUncertainty([add_encoder(LogisticRegression())]).fit(X, y).explain(X).to_shap()
    )
    assert explanation.output_names == "rich"
    shap.plots.scatter(explanation[:, "job"], color=explanation[:, "town"], show=False, x_jitter=0)
    axes = pyplot.gcf().axes[0]
    points = axes.collections[0]
    ticks = axes.get_xticklabels()
    job_by_tick_position = {tick.get_position()[0]: tick.get_text() for tick in ticks}
    assert sorted(map(job_by_tick_position.get, points.get_offsets()[:, 0])) == sorted(
        X.job.fillna("missing")
    )
    assert sorted(np.unique(points.get_array(), return_counts=True)[1]) == sorted(
        X.town.value_counts()
    )


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("n_rows", [5, 40])
def test_to_shap_names_target_class_of_each_row(n_rows):
    X, y = make_numeric_data("multiclass")
    y = np.array(["low", "mid", "high"])[y]
    result = ExplanationUncertainty([LogisticRegression()]).fit(X, y).explain(X[:n_rows])
    explanation = pickle.loads(pickle.dumps(result.to_shap()))
    assert len(set(result.target)) > 1
    assert (
        list(explanation.output_names)
        == list(explanation[:, "x1"].output_names)
        == list(result.target)
    )
    assert [explanation[i].output_names for i in range(n_rows)] == list(result.target)
    np.testing.assert_array_equal(explanation[1:4].values, result.values[1:4])
    for plot, plotted_explanation in [
        (shap.plots.waterfall, explanation[0]),
        (shap.plots.beeswarm, explanation),
    ]:
        plot(plotted_explanation, show=False)
    shap.plots.bar(explanation, show=False)


@pytest.mark.parametrize(
    ("model", "explainer_class"),
    [(Ridge(), shap.LinearExplainer), (DecisionTreeRegressor(max_depth=4), shap.TreeExplainer)],
)
def test_from_shap_uses_entire_background(model, explainer_class):
    X, y = make_numeric_data("regression", n_rows=301)
    actual = explain_model(model.fit(X, y), X[:3], X, explainer=FromShap(explainer_class))
    expected = explain_model(model, X[:3], X)
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-6)
    np.testing.assert_allclose(actual.base_values, expected.base_values, atol=1e-6)
