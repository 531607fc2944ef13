from functools import partial

import numpy as np
import pytest
import shap
from captum import attr
from matplotlib import pyplot
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from xgboost import XGBClassifier

from sklearn_uxai import ExplanationUncertainty, UncertainEnsembleClassifier
from sklearn_uxai.explainers import FromCaptum, FromShap
from tests.datasets import add_encoder, make_numeric_data
from tests.explainers.test_gradients import DEVICES, fit_network
from tests.reference import assert_efficient, explain_model


def fit_small_ensemble(model, X, y):
    return UncertainEnsembleClassifier(model, n_estimators=3, random_state=0).fit(X, y)


@pytest.mark.parametrize(
    ("model", "task", "factory", "options"),
    [
        (RandomForestClassifier(3, max_depth=4), "multiclass", shap.TreeExplainer, {}),
        (
            XGBClassifier(n_estimators=5),
            "binary",
            shap.TreeExplainer,
            {"output": "raw", "target": 0},
        ),
        (
            XGBClassifier(n_estimators=5),
            "binary",
            partial(shap.TreeExplainer, model_output="probability"),
            {"target": 0},
        ),
    ],
)
def test_from_shap_matches_the_tree_explainer_in_values_and_member_std(
    model, task, factory, options
):
    X, y = make_numeric_data(task)
    ensemble = fit_small_ensemble(model, X[:250], y[:250])
    actual = explain_model(ensemble, X[250:270], X[270:], explainer=FromShap(factory), **options)
    expected = explain_model(ensemble, X[250:270], X[270:], explainer="tree", **options)
    for field_name in ("values", "member_std", "base_values"):
        np.testing.assert_allclose(
            getattr(actual, field_name), getattr(expected, field_name), atol=1e-6
        )


def test_from_shap_explains_a_pipeline_and_raises_on_an_output_scale_mismatch(people_dataset):
    X, y = people_dataset
    ensemble = fit_small_ensemble(add_encoder(LogisticRegression()), X, y)
    from_shap = FromShap(shap.LinearExplainer)
    actual = explain_model(ensemble, X[:5], X[:50], explainer=from_shap, output="raw")
    np.testing.assert_allclose(
        actual.values, explain_model(ensemble, X[:5], X[:50], output="raw").values
    )
    with pytest.raises(ValueError, match="other units"):
        explain_model(ensemble, X[:5], X[:50], explainer=from_shap)


@pytest.mark.slow
def test_stochastic_shap_explainer_has_standard_errors_and_preserves_global_rng_state():
    X, y = make_numeric_data()
    model = FrozenEstimator(GaussianNB().fit(X, y))
    from_shap = FromShap(
        lambda member, background: shap.PermutationExplainer(member.predict_proba, background),
        options={"max_evals": 12},
    )
    global_rng_state = np.random.get_state()[1].copy()
    explainer = ExplanationUncertainty([model] * 2, explainer=from_shap, background=X[-20:]).fit(X)
    result = explainer.explain(X[:3])
    assert result.standard_error.any()
    assert not result.member_std.any()
    np.testing.assert_array_equal(explainer.transform(X[2:3]), result.values[2:])
    np.testing.assert_array_equal(np.random.get_state()[1], global_rng_state)


@pytest.mark.parametrize("device", DEVICES)
def test_from_captum_uses_the_explained_output_and_the_mean_baseline(device):
    network, X = fit_network("three classes", device)
    actual = explain_model(network, X[:9], X, explainer=FromCaptum(attr.IntegratedGradients))
    expected = explain_model(network, X[:9], X, explainer="integrated_gradients")
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-6)
    np.testing.assert_allclose(actual.base_values, expected.base_values, atol=1e-6)


@pytest.mark.filterwarnings("ignore:Setting forward, backward hooks")
def test_from_captum_supports_deeplift_and_gradient_shap_and_requires_a_network():
    network, X = fit_network("relu")
    deeplift_result = explain_model(
        network, X[:5], X, explainer=FromCaptum(attr.DeepLift), output="raw"
    )
    assert_efficient(deeplift_result, deeplift_result.predictions, atol=1e-5)
    gradient_shap = FromCaptum(attr.GradientShap, options={"baselines": "background"})
    assert explain_model(network, X[:2], X, explainer=gradient_shap).standard_error.all()
    with pytest.raises(ValueError, match="needs a skorch network"):
        explain_model(GaussianNB().fit(*make_numeric_data()), X[:2], X, explainer=gradient_shap)


def test_from_captum_rejects_an_unknown_baseline_name():
    network, X = fit_network("relu")
    explainer = FromCaptum(attr.IntegratedGradients, options={"baselines": "zeros"})
    with pytest.raises(ValueError, match=r"options\['baselines'\] must be .* got 'zeros'"):
        explain_model(network, X[:2], X, explainer=explainer)


def test_custom_explainer_with_the_wrong_output_shape_raises():
    class TooFew:
        def bind(self, member):
            return lambda X, target: X[:, :2]

    with pytest.raises(ValueError, match=r"TooFew must return .* \(2, 5\)"):
        ExplanationUncertainty([GaussianNB()], explainer=TooFew()).fit(*make_numeric_data())


@pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::RuntimeWarning", "ignore::DeprecationWarning"
)
def test_shap_plots_label_every_feature_of_a_to_shap_explanation(people_dataset):
    X, y = people_dataset
    ensemble = fit_small_ensemble(add_encoder(LogisticRegression()), X, y)
    explanation = explain_model(ensemble, X[:40], X).to_shap()
    for plot, plot_input in (
        (shap.plots.waterfall, explanation[0]),
        (shap.plots.bar, explanation),
        (shap.plots.beeswarm, explanation),
    ):
        plot(plot_input, show=False)
        pyplot.gcf().canvas.draw()
        labels = " ".join(
            label.get_text() for ax in pyplot.gcf().axes for label in ax.get_yticklabels()
        )
        assert all(name in labels for name in X.columns)
        if plot is shap.plots.waterfall:
            assert X.town.iloc[0] in labels
        pyplot.close("all")
