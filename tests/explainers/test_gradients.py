import tracemalloc
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from captum import attr
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, Normalizer, StandardScaler
from skorch import NeuralNetBinaryClassifier, NeuralNetRegressor
from torch import nn

from sklearn_uxai import ExplanationUncertainty
from sklearn_uxai._compiled.activations import TANH, apply_activation
from sklearn_uxai.explainers import FromCaptum, IntegratedGradients, SmoothGrad
from tests import networks
from tests.datasets import add_encoder, make_numeric_data
from tests.marks import slow_param
from tests.networks import FAST_TRAINING_PARAMS, make_classifier, make_sequential
from tests.reference import assert_efficient, enumerate_shapley_values, explain_model

INTEGRATED_GRADIENTS_OPTIONS = {"explainer": "integrated_gradients"}
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
# Each entry is a module factory and the expected backend.
MODULES = {
    "relu": (make_sequential, "dense"),
    "one layer": (partial(make_sequential, widths=(5, 9, 2)), "dense"),
    "three layers": (partial(make_sequential, widths=(5, 9, 8, 7, 3)), "dense"),
    "three classes": (partial(make_sequential, widths=(5, 9, 130, 3)), "dense"),
    **{
        activation_class.__name__: (partial(make_sequential, activation_class), "dense")
        for activation_class in (nn.Tanh, nn.Sigmoid, nn.LeakyReLU, nn.ELU, nn.SiLU, nn.GELU)
    },
    "custom forward": (networks.CustomDense, "dense"),
    "ReLU6": (partial(make_sequential, nn.ReLU6), "autograd"),
    "residual": (networks.Residual, "autograd"),
    "input skip connection": (partial(networks.Residual, has_input_skip=True), "autograd"),
    "recurrent": (networks.Recurrent, "autograd"),
    "convolutional": (networks.Convolutional, "autograd"),
    "convolutional, with view": (partial(networks.Convolutional, flatten_by_view=True), "autograd"),
}


def fit_network(module_name, device="cpu"):
    torch.manual_seed(0)
    X, y = make_numeric_data(
        "multiclass" if "three" in module_name else "binary",
        n_features=64 if "conv" in module_name else 5,
    )
    options = {"criterion": nn.NLLLoss} if module_name == "custom forward" else {}
    make_module, _ = MODULES[module_name]
    network = make_classifier(make_module(), device=device, **options)
    return network.fit(X.astype("f4"), y), X


def make_probability_module(network):
    module = deepcopy(network.module_).cpu().double().eval()
    return (
        module
        if isinstance(module, networks.CustomDense)
        else nn.Sequential(module, nn.Softmax(-1))
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("module_name", MODULES)
def test_integrated_gradients_equal_captum(module_name, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    network, X = fit_network(module_name, device)
    result = explain_model(network, X[:20], X[20:], **INTEGRATED_GRADIENTS_OPTIONS)
    baseline = torch.tensor(X[20:].mean(axis=0, keepdims=True))
    captum_method = attr.IntegratedGradients(make_probability_module(network))
    expected = captum_method.attribute(
        torch.tensor(X[:20]), baseline, result.target.tolist(), n_steps=50
    )
    assert result.method == f"{MODULES[module_name][1]}_integrated_gradients"
    np.testing.assert_allclose(result.values, expected, atol=2e-6)
    assert_efficient(
        result, network.predict_proba(X[:20].astype("f4"))[np.arange(20), result.target], 0.03
    )


@pytest.mark.parametrize("module_name", ["relu", slow_param("residual")])
def test_smoothgrad_agrees_with_captum(module_name):
    network, X = fit_network(module_name)
    X = X / X.std(axis=0)
    result = explain_model(
        network, X[:5], X, explainer=SmoothGrad(noise=0.5, n_samples=100, n_steps=10)
    )
    noise_tunnel = attr.NoiseTunnel(attr.IntegratedGradients(make_probability_module(network)))
    options = {"baselines": torch.tensor(X.mean(axis=0, keepdims=True)), "target": 1, "n_steps": 10}
    # Captum passes autograd one tensor per point, which takes quadratic time in some torch builds.
    options["nt_samples_batch_size"] = 10
    expected = noise_tunnel.attribute(
        torch.tensor(X[:5]), stdevs=0.5, nt_samples=5000, **options
    ).numpy()
    captum_variance = noise_tunnel.attribute(
        torch.tensor(X[:5]), "vargrad", 200, stdevs=0.5, **options
    ).numpy()
    assert (
        np.abs(result.values - expected)
        < 4 * np.sqrt(result.standard_error**2 + captum_variance / 5000)
    ).all()
    unsmoothed_values = explain_model(network, X[:5], X, **INTEGRATED_GRADIENTS_OPTIONS).values
    assert np.abs(unsmoothed_values - expected).max() > 5 * result.standard_error.mean()


def test_smoothgrad_is_scale_invariant_and_its_intervals_have_nominal_coverage():
    X, y = make_numeric_data()
    model = LogisticRegression().fit(X, y)
    scaled_model = deepcopy(model)
    column_scales = np.array([1, 1000, 0.001, 1, 1])
    scaled_model.coef_ = model.coef_ / column_scales
    actual = explain_model(
        scaled_model, X[:3] * column_scales, X * column_scales, explainer="smoothgrad"
    )
    np.testing.assert_allclose(
        actual.values, explain_model(model, X[:3], X, explainer="smoothgrad").values
    )
    results = [explain_model(model, X[:3], X, seed, explainer="smoothgrad") for seed in range(100)]
    mean_values = np.mean([result.values for result in results], axis=0)
    is_covered = [
        np.abs(result.values - mean_values) < 1.96 * result.standard_error for result in results
    ]
    assert 0.9 < np.mean(is_covered) < 0.98


def test_smoothgrad_has_nonzero_standard_errors_with_a_mean_background():
    explainer = ExplanationUncertainty(
        [LogisticRegression()], explainer="smoothgrad", background="mean"
    )
    X, y = make_numeric_data()
    assert explainer.fit(X, y).explain(X[:2]).standard_error.min() > 1e-7


@pytest.mark.parametrize(
    ("model", "task"),
    [
        (LogisticRegression(), "multiclass"),
        (PoissonRegressor(), "regression"),
        (MLPClassifier((9, 9), max_iter=50, random_state=0), "binary"),
        (MLPClassifier((9,), activation="tanh", max_iter=50, random_state=0), "multiclass"),
        (MLPRegressor(hidden_layer_sizes=(9,), activation="logistic", max_iter=50), "regression"),
        (make_pipeline(StandardScaler(), PCA(3), LogisticRegression()), "binary"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_integrated_gradients_of_scikit_learn_models_equal_finite_differences(model, task):
    X, y = make_numeric_data(task)
    model = clone(model).fit(X, y)
    result = explain_model(
        model, X[:1], X, **INTEGRATED_GRADIENTS_OPTIONS, target=None if task == "regression" else 0
    )
    predict = model.predict if task == "regression" else lambda X: model.predict_proba(X)[:, 0]
    nodes, weights = np.polynomial.legendre.leggauss(50)
    displacement = X[0] - X.mean(axis=0)
    path_points = X.mean(axis=0) + np.outer(nodes + 1, displacement) / 2
    mean_gradients = [
        weights @ (predict(path_points + step) - predict(path_points - step)) / 4e-6
        for step in 1e-6 * np.eye(5)
    ]
    np.testing.assert_allclose(result.values[0], displacement * mean_gradients, atol=1e-7)


def test_integrated_gradients_of_a_linear_pipeline_equal_shapley_values_for_both_baselines(
    people_dataset,
):
    X, y = people_dataset
    model = add_encoder(Ridge()).fit(X, y == "rich")
    for baseline in ("mean", "background"):
        result = explain_model(
            model, X[:4], X[4:30], explainer=IntegratedGradients(baseline=baseline)
        )
        np.testing.assert_allclose(
            result.values, enumerate_shapley_values(model.predict, X[:4], X[4:30]), atol=1e-12
        )


@pytest.mark.parametrize("output", ["auto", "raw"])
@pytest.mark.parametrize("explainer", ["integrated_gradients", "shapley"])
@pytest.mark.parametrize("activation", [nn.Tanh, nn.Softsign])
def test_equivalent_networks_get_equal_attributions(output, explainer, activation):
    torch.manual_seed(0)
    X, _ = make_numeric_data()
    two_logit_module = make_sequential(activation)
    one_logit_module = nn.Sequential(*two_logit_module[:-1], nn.Linear(9, 1))
    one_logit_module[-1].load_state_dict(
        {key: tensor.diff(dim=0) for key, tensor in two_logit_module[-1].state_dict().items()}
    )
    equivalent_networks = [
        NeuralNetBinaryClassifier(one_logit_module),
        make_classifier(two_logit_module, classes=[0, 1]),
        make_classifier(
            nn.Sequential(two_logit_module, nn.Softmax(-1)), criterion=nn.NLLLoss, classes=[0, 1]
        ),
    ]
    results = [
        explain_model(network.initialize(), X[:9], X[:30], explainer=explainer, output=output)
        for network in equivalent_networks
    ]
    np.testing.assert_allclose(
        [result.values for result in results[1:]], [results[0].values] * 2, atol=1e-6
    )


def test_dropout_network_in_training_mode_gives_deterministic_attributions():
    network, X = fit_network("recurrent")
    assert network.module_.training
    rng_state = torch.get_rng_state()
    single_row_values, batch_values = (
        explain_model(network, X[row_indices], X, **INTEGRATED_GRADIENTS_OPTIONS).values
        for row_indices in ([3], range(9))
    )
    np.testing.assert_allclose(single_row_values[0], batch_values[3], atol=1e-8)
    assert torch.get_rng_state().equal(rng_state)


def test_integrated_gradients_of_a_regression_network_satisfy_efficiency():
    X, y = make_numeric_data("regression")
    for module in (make_sequential(widths=(5, 9, 1)), make_sequential(nn.Softsign, (5, 9, 1))):
        network = NeuralNetRegressor(module, **FAST_TRAINING_PARAMS).fit(
            X.astype("f4"), y[:, None].astype("f4")
        )
        result = explain_model(network, X[:9], X, explainer=IntegratedGradients(n_steps=500))
        assert_efficient(result, network.predict(X[:9].astype("f4"))[:, 0], atol=0.01)


def test_integrated_gradients_use_bounded_memory_and_do_not_depend_on_batching():
    X, y = make_numeric_data(n_rows=10_000, n_features=30)
    model = MLPClassifier((16,), max_iter=3, random_state=0).fit(X, y)
    options = {"explainer": IntegratedGradients(n_steps=500)}
    expected = explain_model(model, X[5000:5003], X[:200], **options).values
    tracemalloc.start()
    actual = explain_model(model, X, X[:200], **options).values
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 60e6  # storing all integration points would take 1.2 GB
    np.testing.assert_allclose(actual[5000:5003], expected, atol=1e-14)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (RandomForestClassifier(2), "has no gradients.*explainer='shapley'"),
        (
            make_pipeline(Normalizer(), LogisticRegression()),
            "Normalizer step mixes.*explainer='shapley'",
        ),
    ],
)
def test_non_differentiable_model_raises_and_suggests_the_shapley_explainer(model, message):
    with pytest.raises(ValueError, match=message):
        ExplanationUncertainty([model], **INTEGRATED_GRADIENTS_OPTIONS).fit(*make_numeric_data())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scale", [1, 0.5])
def test_gradient_attributions_of_an_image_network_equal_captum(scale, device):
    rng = np.random.default_rng(0)
    images = rng.random((30, 1, 8, 8), dtype=np.float32)
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(72, 2))
    network = make_classifier(module, device=device).fit(images, np.arange(30) % 2)
    model = (
        network if scale == 1 else make_pipeline(FunctionTransformer(lambda X: scale * X), network)
    )
    reference_module = deepcopy(network.module_).cpu()
    captum_method = attr.IntegratedGradients(lambda X: reference_module(scale * X).softmax(dim=1))
    baseline = torch.tensor(images.mean(axis=0, keepdims=True))
    expected = (
        captum_method.attribute(torch.tensor(images[:2]), baseline, target=1).detach().flatten(1)
    )
    explainers = ["integrated_gradients", SmoothGrad(noise=1e-7)]
    if scale == 1:
        explainers.append(FromCaptum(attr.IntegratedGradients))
    for explainer in explainers:
        result = explain_model(model, images[:2], images, explainer=explainer)
        np.testing.assert_allclose(result.values, expected, atol=1e-6)


def test_float32_tanh_has_float32_precision_at_every_magnitude():
    magnitudes = np.geomspace(1e-30, 1e30, 5000, dtype=np.float32)
    units = np.array([magnitudes, -magnitudes, 0 * magnitudes])
    expected = np.tanh(units, dtype=np.float64)
    derivatives = np.empty_like(units)
    apply_activation(TANH, np.zeros_like(magnitudes), units, derivatives)
    np.testing.assert_allclose(units, expected, rtol=5e-7)
    np.testing.assert_allclose(derivatives, 1 - expected**2, atol=5e-7)
