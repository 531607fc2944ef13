import pickle
import random
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from joblib import parallel_config
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch import NeuralNetBinaryClassifier, NeuralNetClassifier, NeuralNetRegressor
from skorch.callbacks import Freezer
from torch import nn

from sklearn_uxai import (
    ExplanationUncertainty,
    StableRanker,
    UncertainEnsembleClassifier,
    UncertainEnsembleRegressor,
)
from tests.datasets import add_encoder, make_numeric_data
from tests.explainers.test_gradients import DEVICES
from tests.networks import (
    FAST_TRAINING_PARAMS,
    CustomDense,
    Residual,
    make_classifier,
    make_sequential,
)
from tests.reference import (
    assert_efficient,
    compute_interaction_values,
    enumerate_shapley_values,
    explain_model,
    make_output_function,
)

SMALL_ENSEMBLE = {"n_estimators": 2, "random_state": 0}


def serialize_global_rng_states():
    gpu_states = [state.tolist() for state in torch.cuda.get_rng_state_all()]
    return pickle.dumps(
        (random.getstate(), np.random.get_state(), torch.get_rng_state().tolist(), gpu_states)
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["threading", "loky"])
def test_members_differ_and_fit_is_independent_of_n_jobs_and_preserves_global_rng(backend, device):
    X, y = make_numeric_data()
    net = NeuralNetClassifier(
        CustomDense, **FAST_TRAINING_PARAMS, iterator_train__shuffle=True, device=device
    )
    initial_rng_states = serialize_global_rng_states()
    expected = UncertainEnsembleClassifier(net, **SMALL_ENSEMBLE).fit(X, y).predict_members(X)
    with parallel_config(backend):
        parallel_ensemble = UncertainEnsembleClassifier(net, n_jobs=2, **SMALL_ENSEMBLE).fit(X, y)
    np.testing.assert_array_equal(parallel_ensemble.predict_members(X), expected)
    assert np.abs(expected[0] - expected[1]).max() > 0.05
    assert serialize_global_rng_states() == initial_rng_states


@pytest.mark.parametrize("device", DEVICES)
def test_black_box_network_supports_interactions_and_counterfactuals(device):
    X, y = make_numeric_data()
    X = X.astype("f4")
    ensemble = UncertainEnsembleClassifier(
        make_classifier(Residual, device=device), **SMALL_ENSEMBLE
    ).fit(X, y)
    explainer = ExplanationUncertainty(FrozenEstimator(ensemble), background=X[:6]).fit(X)
    np.testing.assert_allclose(
        explainer.explain_interactions(X[9:11], output="auto").values,
        enumerate_shapley_values(
            make_output_function(ensemble), X[9:11], X[:6], reduce=compute_interaction_values
        ),
        atol=1e-5,
    )
    counterfactuals = explainer.counterfactuals(X[:10], goal=1, data=X)
    assert counterfactuals.n_changed.any()
    assert (
        ensemble.predict_members(counterfactuals.rows[counterfactuals.found])[:, :, 1] > 0.5
    ).all()


def test_module_instance_is_reinitialized_except_for_frozen_layers():
    module = make_sequential()
    module[0].requires_grad_(False)
    original_weight = module[2].weight.clone()
    ensemble = UncertainEnsembleClassifier(make_classifier(module, lr=0), **SMALL_ENSEMBLE)
    ensemble.fit(*make_numeric_data())
    module_0, module_1 = (member.net_.module_ for member in ensemble.estimators_)
    assert not module_0[2].weight.equal(module_1[2].weight)
    assert module_0[0].weight.equal(module[0].weight)
    assert module[2].weight.equal(original_weight)


@pytest.mark.parametrize(
    "net",
    [
        make_classifier(make_sequential(widths=(5, 9, 2)), max_epochs=20),
        NeuralNetBinaryClassifier(
            make_sequential(widths=(5, 9, 1)), **FAST_TRAINING_PARAMS | {"max_epochs": 20}
        ),
        NeuralNetClassifier(CustomDense, verbose=0, lr=0.3),
    ],
    ids=["logits", "one logit", "defaults"],
)
def test_networks_accept_float64_frames_and_string_labels(net):
    X, y = make_numeric_data()
    X = pd.DataFrame(X).add_prefix("c")
    y = np.array(["no", "yes"])[y]
    for model in (UncertainEnsembleClassifier(net, **SMALL_ENSEMBLE), [net]):
        explainer = ExplanationUncertainty(model, random_state=0).fit(X, y)
        result = explainer.explain(X[:5])
        assert np.mean(explainer.predict(X) == y) > 0.7
        assert (result.method, result.target[0]) == ("dense_exact", "yes")
        assert_efficient(result, explainer.predict_proba(X[:5])[:, 1])


@pytest.mark.parametrize("last_layer", [nn.Identity(), nn.Flatten(0)])
def test_regression_targets_are_reshaped_to_match_network_output(last_layer):
    X, _ = make_numeric_data()
    net = NeuralNetRegressor(
        nn.Sequential(nn.Linear(5, 1), last_layer), **FAST_TRAINING_PARAMS | {"max_epochs": 60}
    )
    ensemble = UncertainEnsembleRegressor(net, **SMALL_ENSEMBLE).fit(X, X[:, 0])
    assert ensemble.score(X, X[:, 0]) > 0.95


def test_network_as_final_pipeline_step_is_explained_and_ranked(people_dataset):
    X, y = people_dataset
    model = add_encoder(
        make_pipeline(StandardScaler(), make_classifier(Residual, module__n_inputs=11))
    )
    ensemble = UncertainEnsembleClassifier(model, **SMALL_ENSEMBLE).fit(X, y)
    expected = enumerate_shapley_values(lambda X: ensemble.predict_proba(X)[:, 1], X[:3], X[3:20])
    np.testing.assert_allclose(explain_model(ensemble, X[:3], X[3:20]).values, expected, atol=1e-6)
    assert (
        StableRanker(FrozenEstimator(ensemble), over="sampling")
        .fit(X)
        .explain(X[:3])
        .verified.all()
    )


class InputDoublingClassifier(NeuralNetClassifier):
    def predict_proba(self, X):
        return super().predict_proba(2 * X)


def test_overridden_predict_proba_is_explained_as_black_box():
    X, y = make_numeric_data()
    net = InputDoublingClassifier(CustomDense, **FAST_TRAINING_PARAMS).fit(X.astype("f4"), y)
    expected = enumerate_shapley_values(
        lambda X: net.predict_proba(X.astype("f4"))[:, 1], X[:2], X[2:9]
    )
    np.testing.assert_allclose(explain_model(net, X[:2], X[2:9]).values, expected, atol=1e-6)
    with pytest.raises(ValueError, match="has no gradients"):
        explain_model(net, X[:2], X[2:9], explainer="integrated_gradients")


def test_logits_with_default_loss_raise():
    with pytest.raises(ValueError, match="outputs are not probabilities"):
        UncertainEnsembleClassifier(
            NeuralNetClassifier(make_sequential(), **FAST_TRAINING_PARAMS)
        ).fit(*make_numeric_data())


def test_string_columns_missing_values_and_sample_weight_raise(people_dataset):
    ensemble = UncertainEnsembleClassifier(make_classifier(make_sequential()))
    with pytest.raises(ValueError, match="Encode the columns"):
        ensemble.fit(*people_dataset)
    with pytest.raises(ValueError, match="Impute"):
        ensemble.fit(*make_numeric_data(missing_fraction=0.1))
    with pytest.raises(ValueError, match="no sample_weight"):
        ensemble.fit(*make_numeric_data(), sample_weight=np.ones(300))


def make_float32_regression_data():
    X, y = make_numeric_data("regression", n_features=3)
    return X.astype("f4"), y.astype("f4")[:, None]


class OutputHalvingRegressor(NeuralNetRegressor):
    def predict(self, X):
        return super().predict(X) / 2


class TargetCenteringRegressor(NeuralNetRegressor):
    def fit(self, X, y):
        self.target_mean_ = y.mean()
        return super().fit(X, y - self.target_mean_)

    def predict(self, X):
        return super().predict(X) + self.target_mean_


class KeywordInputModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 1)

    def forward(self, a, b):
        return self.layer(torch.cat([a, a * b], dim=1).float())


class BranchingLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.abs().max() < 1e4 else x[:, :1]


@pytest.mark.parametrize(
    ("net_class", "options", "method"),
    [
        (NeuralNetRegressor, {"predict_nonlinearity": torch.exp}, "dense_exact"),
        (NeuralNetRegressor, {"predict_nonlinearity": torch.relu}, "exact"),
        (OutputHalvingRegressor, {}, "exact"),
        (TargetCenteringRegressor, {}, "exact"),
    ],
)
def test_regressor_predictions_and_values_match_underlying_network(net_class, options, method):
    X, y = make_float32_regression_data()
    net = net_class(make_sequential(widths=(3, 5, 1)), **FAST_TRAINING_PARAMS, **options)
    ensemble = UncertainEnsembleRegressor(net, **SMALL_ENSEMBLE).fit(X, y[:, 0])

    def predict(rows):
        return np.mean([member.net_.predict(rows)[:, 0] for member in ensemble.estimators_], axis=0)

    np.testing.assert_allclose(ensemble.predict(X), predict(X), atol=1e-6)
    result = explain_model(ensemble, X[:3], X[3:9])
    np.testing.assert_allclose(
        result.values, enumerate_shapley_values(predict, X[:3], X[3:9]), atol=1e-6
    )
    assert result.method == method


def test_binary_classifier_threshold_is_respected():
    X, y = make_numeric_data()
    options = FAST_TRAINING_PARAMS | {"threshold": 0.9, "max_epochs": 20}
    net = NeuralNetBinaryClassifier(make_sequential(widths=(5, 9, 1)), **options)
    ensemble = UncertainEnsembleClassifier(net, n_estimators=1, random_state=0).fit(X, y)
    fitted_net = ensemble.estimators_[0].net_
    expected = fitted_net.predict(X.astype("f4"))
    assert (expected != fitted_net.predict_proba(X.astype("f4")).argmax(axis=1)).any()
    np.testing.assert_array_equal(ensemble.predict(X), expected)
    single_net_explainer = ExplanationUncertainty(FrozenEstimator(fitted_net)).fit(X)
    np.testing.assert_array_equal(single_net_explainer.predict(X), expected)


@pytest.mark.parametrize(
    "options", [{"callbacks": [Freezer("0.*")]}, {"warm_start": True, "lr": 0}]
)
def test_pretrained_layers_are_preserved(options):
    module = make_sequential()
    ensemble = UncertainEnsembleClassifier(
        make_classifier(module, **options), **SMALL_ENSEMBLE
    ).fit(*make_numeric_data())
    assert all(
        member.net_.module_[0].weight.equal(module[0].weight) for member in ensemble.estimators_
    )


@pytest.mark.parametrize(
    "module",
    [
        nn.Sequential(nn.Linear(3, 1), nn.ReLU()),
        nn.Sequential(nn.Linear(3, 1), nn.Hardtanh(-1e4, 1e4)),
        nn.Sequential(nn.Hardtanh(-1e4, 1e4), nn.Linear(3, 1)),
        BranchingLinear(3, 1),
    ],
    ids=["ends in ReLU", "ends in a clamp", "starts with a clamp", "branches"],
)
def test_nonlinearity_inactive_on_validation_rows_prevents_dense_extraction(module):
    X, y = make_float32_regression_data()
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            layer.bias.data.fill_(50)
    net = NeuralNetRegressor(module, **FAST_TRAINING_PARAMS).fit(X, y)
    assert explain_model(net, X[:3], X[3:9]).method == "exact"


def make_embedding_module():
    return nn.Sequential(nn.Embedding(9, 2), nn.Flatten(), nn.Linear(6, 2))


class IndexCastingModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding_layer = nn.Embedding(9, 2)
        self.linear_layer = nn.Linear(2, 2)

    def forward(self, x):
        return self.embedding_layer(x[:, 0].long()) + self.linear_layer(x[:, 1:])


def make_scripted_module():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(make_sequential(widths=(3, 4, 2)))


CATEGORY_CODES = np.random.default_rng(0).choice([0, 3, 8], (200, 3), p=[0.6, 0.1, 0.3])


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame])
@pytest.mark.parametrize(
    "make_module",
    [make_embedding_module, IndexCastingModule, make_scripted_module, lambda: nn.LazyLinear(2)],
)
def test_embedding_scripted_and_lazy_modules_are_explained(make_module, container):
    X = container(CATEGORY_CODES)
    y = CATEGORY_CODES[:, 0] == 3
    ensemble = UncertainEnsembleClassifier(make_classifier(make_module()), **SMALL_ENSEMBLE)
    ensemble.fit(X, y)
    expected = enumerate_shapley_values(lambda X: ensemble.predict_proba(X)[:, 1], X[:3], X[3:9])
    np.testing.assert_allclose(explain_model(ensemble, X[:3], X[3:9]).values, expected, atol=1e-6)
    explainer = ExplanationUncertainty(FrozenEstimator(ensemble), explainer="integrated_gradients")
    if make_module in (make_embedding_module, IndexCastingModule):
        with pytest.raises(ValueError, match="explainer='shapley'"):
            explainer.fit(X)
        mean_background = (
            explainer.set_params(explainer="shapley", background="mean").fit(X).background_
        )
        assert np.asarray(mean_background)[0, 0] == 0
    else:
        assert_efficient(
            explainer.fit(X).explain(X[:3]), ensemble.predict_proba(X[:3])[:, 1], atol=0.02
        )


def test_module_with_column_keyword_arguments_is_explained():
    X, y = make_float32_regression_data()
    X = pd.DataFrame(X[:, :2], columns=["a", "b"])
    ensemble = UncertainEnsembleRegressor(
        NeuralNetRegressor(KeywordInputModule, **FAST_TRAINING_PARAMS), **SMALL_ENSEMBLE
    ).fit(X, y[:, 0])
    expected = enumerate_shapley_values(ensemble.predict, X[:2], X[2:6])
    np.testing.assert_allclose(explain_model(ensemble, X[:2], X[2:6]).values, expected, atol=1e-6)


def test_network_inside_meta_estimator_is_seeded_per_member():
    X, y = make_float32_regression_data()
    net = NeuralNetRegressor(nn.Sequential(nn.Linear(3, 1), nn.Flatten(0)), **FAST_TRAINING_PARAMS)
    model = TransformedTargetRegressor(
        net, func=np.float32, inverse_func=np.float64, check_inverse=False
    )
    ensemble = UncertainEnsembleRegressor(model, max_samples=1.0, **SMALL_ENSEMBLE)
    predictions, repeated_predictions = (
        ensemble.fit(X, y[:, 0]).predict_members(X) for _ in range(2)
    )
    np.testing.assert_array_equal(predictions, repeated_predictions)
    assert np.abs(predictions[0] - predictions[1]).max() > 0.05
