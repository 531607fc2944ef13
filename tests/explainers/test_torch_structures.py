"""torch modules that return several heads, and modules and skorch nets with named inputs."""

import pickle
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from captum import attr
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from skorch import NeuralNetClassifier, NeuralNetRegressor
from skorch.callbacks import Freezer
from skorch.helper import SliceDict
from torch import nn

from sklearn_uxai import ExplanationUncertainty, StableRanker, UncertainEnsembleRegressor
from sklearn_uxai.explainers import FromCaptum
from tests.reference import enumerate_shapley_values

X = np.random.default_rng(0).normal(size=(30, 4)).astype(np.float32)
INPUTS = {"age": X[:, 0], "image": X[:, 1:].reshape(-1, 1, 3)}
NET_OPTIONS = {"max_epochs": 2, "verbose": 0, "train_split": None}


class Heads(NamedTuple):
    price: Any
    scores: Any


class TwoHeads(nn.Module):
    def __init__(self, container="dict"):
        super().__init__()
        self.container = container
        self.trunk = nn.Sequential(nn.Flatten(), nn.Linear(4, 5), nn.Tanh(), nn.Dropout())
        self.price = nn.Linear(5, 1)
        self.scores = nn.Linear(5, 3)

    def compute_heads(self, rows):
        hidden = self.trunk(rows)
        return Heads(self.price(hidden)[:, 0], self.scores(hidden))

    def forward(self, rows):
        heads = self.compute_heads(rows)
        return {
            "dict": {**heads._asdict(), "loss": heads.price.sum()},
            "list": list(heads),
            "tuple": tuple(heads),
            "named_tuple": heads,
            "reversed_tuple": heads[::-1],
        }[self.container]


class NamedInputs(nn.Module):
    def __init__(self, n_outputs=1):
        super().__init__()
        self.hidden = nn.Linear(3, 4)
        self.output = nn.Linear(4, n_outputs)

    def forward(self, age, image):
        return self.output(torch.tanh(self.hidden(image.view(-1, 3)) * age[:, None]))


class OneDictInput(NamedInputs):
    def forward(self, batch):
        return {"price": super().forward(**batch), "age": batch["age"]}


class EmbeddedInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 1)

    def forward(self, code, amount):
        return self.embedding(code)[:, 0] * amount


@pytest.fixture(autouse=True)
def seed_torch():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def take_inputs(inputs, rows):
    return {name: values[rows] for name, values in inputs.items()}


def call_with_names(module, rows):
    return module(age=rows[:, 0], image=rows[:, 1:].reshape(-1, 1, 3).contiguous())


def enumerate_values(function, rows=X):
    def predict(masked_rows):
        return function(torch.tensor(masked_rows)).detach().numpy().ravel()

    return enumerate_shapley_values(predict, rows[:2], rows)


def integrate_with_captum(function):
    rows = torch.tensor(X)
    method = attr.IntegratedGradients(function)
    return method.attribute(rows[:2], rows.mean(dim=0, keepdim=True)).numpy()


def assert_matches_reference(result, explainer, function):
    if explainer in ("shapley", "exact", "sampling", "kernel"):
        tolerance = 4 * result.standard_error + 1e-6
        assert (np.abs(result.values - enumerate_values(function)) <= tolerance).all()
    else:
        np.testing.assert_allclose(result.values, integrate_with_captum(function), atol=1e-6)


EXPLAINERS = ["exact", "sampling", "kernel", "integrated_gradients"]
EXPLAINERS.append(FromCaptum(attr.IntegratedGradients))


@pytest.mark.parametrize(
    ("container", "target", "column"),
    [
        ("dict", "price", None),
        ("dict", 0, None),
        ("dict", ("scores", 2), 2),
        ("list", 0, None),
        ("list", (1, 1), 1),
        ("tuple", None, None),
        ("tuple", (1, 0), 0),
        ("named_tuple", ("scores", 2), 2),
        ("reversed_tuple", 1, 1),  # a column of the first head, which has several
        ("reversed_tuple", (1, 0), None),
    ],
)
def test_target_selects_a_head_and_its_column(container, target, column):
    module = TwoHeads(container)
    result = ExplanationUncertainty(module, target=target).fit(X).explain(X[:2])

    def predict_head(rows):
        heads = module.eval().compute_heads(rows)
        return heads.price if column is None else heads.scores[:, column]

    assert_matches_reference(result, "shapley", predict_head)


@pytest.mark.parametrize("explainer", EXPLAINERS, ids=str)
@pytest.mark.parametrize("row_shape", [(4,), (2, 2)])
def test_explainers_match_their_references_on_a_head_and_leave_the_module_unchanged(
    explainer, row_shape
):
    module = TwoHeads()
    serialized_module = pickle.dumps(module)
    rows = X.reshape(-1, *row_shape)
    estimator = ExplanationUncertainty(
        module, target=("scores", 1), explainer=explainer, random_state=0
    )
    result = estimator.fit(rows).explain(rows[:2])
    assert pickle.dumps(module) == serialized_module
    assert_matches_reference(result, explainer, lambda x: module.eval()(x)["scores"][:, 1])


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (None, r"dict of the outputs \['price', 'scores', 'loss'\].*target"),
        ("cost", r"one of the module's outputs \['price', 'scores', 'loss'\].*'cost'"),
        (3, "one of the module's outputs"),
        ("loss", "one entry for each row"),
        (("scores", 3), "columns 0 to 2"),
        ("scores", "3 outputs"),
    ],
)
def test_target_that_selects_no_single_output_raises(target, message):
    with pytest.raises(ValueError, match=message):
        ExplanationUncertainty(TwoHeads(), target=target).fit(X).explain(X[:1])


def test_skorch_net_that_returns_a_dict_raises():
    net = FrozenEstimator(NeuralNetRegressor(TwoHeads).initialize())
    with pytest.raises(ValueError, match="for a skorch net, its module_"):
        ExplanationUncertainty(net).fit(X)


@pytest.mark.parametrize("explainer", EXPLAINERS, ids=str)
@pytest.mark.parametrize("is_skorch", [False, True])
def test_explainers_match_their_references_on_named_inputs(explainer, is_skorch):
    module = NamedInputs()
    model = FrozenEstimator(NeuralNetRegressor(module).initialize()) if is_skorch else module
    inputs = SliceDict(**INPUTS) if is_skorch else INPUTS
    serialized_module = pickle.dumps(module)
    estimator = ExplanationUncertainty(model, explainer=explainer, random_state=0).fit(inputs)
    result = estimator.explain(take_inputs(INPUTS, slice(2)))
    assert pickle.dumps(module) == serialized_module
    assert list(result.feature_names) == ["age", "image[0, 0]", "image[0, 1]", "image[0, 2]"]
    assert_matches_reference(result, explainer, lambda x: call_with_names(module, x)[:, 0])


@pytest.mark.parametrize("explainer", ["lime", "smoothgrad"])
def test_named_inputs_give_the_values_of_an_equivalent_flat_module(explainer):
    module = NamedInputs()
    flat_module = nn.Module()
    flat_module.forward = lambda rows: call_with_names(module, rows)
    actual, expected = (
        ExplanationUncertainty(model, explainer=explainer, random_state=0).fit(rows).transform(rows)
        for model, rows in ((module, INPUTS), (flat_module, X))
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_one_dict_of_tensors_in_any_key_order_survives_pickling():
    module = OneDictInput()
    tensors = {name: torch.tensor(values, requires_grad=True) for name, values in INPUTS.items()}
    estimator = ExplanationUncertainty(module, target="price", background=tensors).fit(tensors)
    rows = dict(reversed(take_inputs(INPUTS, slice(2)).items()))
    result = pickle.loads(pickle.dumps(estimator)).explain(rows)
    expected = enumerate_values(lambda x: call_with_names(super(OneDictInput, module).forward, x))
    np.testing.assert_allclose(result.values, expected, atol=1e-6)


def test_integer_input_reaches_an_embedding_and_has_no_gradient():
    module = EmbeddedInput()
    inputs = {"code": np.arange(30) % 5, "amount": X[:, 0] + 3}
    result = ExplanationUncertainty(module).fit(inputs).explain(take_inputs(inputs, slice(2)))
    rows = np.column_stack(list(inputs.values()))
    expected = enumerate_values(lambda x: module(x[:, 0].long(), x[:, 1]), rows)
    np.testing.assert_allclose(result.values, expected, atol=1e-5)
    with pytest.raises(ValueError, match="Gradients cannot explain the module EmbeddedInput"):
        ExplanationUncertainty(module, explainer="integrated_gradients").fit(inputs)
    with pytest.raises(ValueError, match=r"X\['code'\] must hold integers.*16777217"):
        ExplanationUncertainty(module).fit(inputs | {"code": inputs["code"] + 2**24})


def test_members_train_on_named_inputs_and_keep_frozen_parameters():
    module = NamedInputs()
    net = NeuralNetRegressor(module, callbacks=[Freezer("hidden.*")], **NET_OPTIONS)
    ensemble = UncertainEnsembleRegressor(net, n_estimators=4)
    estimator = ExplanationUncertainty(ensemble, random_state=0).fit(INPUTS, X[:, 0])
    assert estimator.explain(take_inputs(INPUTS, slice(2))).member_std.all()
    for member in estimator.estimator_.estimators_:
        parameters = dict(member.net_.module_.named_parameters())
        assert parameters["hidden.weight"].equal(module.hidden.weight)
        assert not parameters["output.weight"].equal(module.output.weight)
    assert ensemble.estimator is net
    assert net.module is module


@pytest.mark.parametrize(
    "module", [NamedInputs, NamedInputs(n_outputs=5)], ids=["class", "instance"]
)
def test_classifier_with_module_options_is_fitted_on_named_inputs(module):
    net = NeuralNetClassifier(
        module, module__n_outputs=2, criterion=nn.CrossEntropyLoss, **NET_OPTIONS
    )
    ranker = StableRanker([net], k=1, random_state=0).fit(INPUTS, X[:, 0] > 0)
    inner_module = ranker.estimator_[0].net_.module_.inner
    expected = call_with_names(inner_module, torch.tensor(X)).softmax(dim=1).detach()
    np.testing.assert_allclose(ranker.predict_proba(INPUTS), expected, atol=1e-6)
    assert len(ranker.explain(take_inputs(INPUTS, slice(2)))) == 2


def test_retrain_function_receives_named_inputs_and_returns_heads():
    received = []

    def retrain_module(inputs, y, sample_weight, seed):
        received.append(inputs)
        torch.manual_seed(seed)
        return OneDictInput()

    estimator = ExplanationUncertainty(
        OneDictInput(), target="price", n_retrains=4, retrain=retrain_module, random_state=0
    )
    estimator.fit(INPUTS, X[:, 0])
    assert estimator.explain(take_inputs(INPUTS, slice(2))).member_std.all()
    assert {(x["image"].shape[1:], x["age"].dtype) for x in received} == {((1, 3), X.dtype)}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (X, r"dict with the keys \['age', 'image'\], but is a ndarray"),
        ({"age": X[:, 0]}, r"but has \['age'\]"),
        (INPUTS | {"image": X[:, 1:]}, r"X\['image'\] must have the shape \(30, 1, 3\)"),
        (INPUTS | {"age": X[:5, 0]}, r"must have the shape \(5, 1, 3\)"),
        (INPUTS | {"age": ["old"] * 30}, r"X\['age'\] must be a numeric array"),
    ],
)
def test_rows_unlike_the_named_inputs_raise(rows, message):
    with pytest.raises(ValueError, match=message):
        ExplanationUncertainty(NamedInputs()).fit(INPUTS).explain(rows)


def test_model_that_cannot_take_the_named_inputs_raises():
    with pytest.raises(ValueError, match=r"needs a torch module or a skorch net.*Ridge"):
        ExplanationUncertainty(Ridge()).fit(INPUTS, X[:, 0])
    with pytest.raises(ValueError, match=r"EmbeddedInput.forward\(code, amount\) cannot take"):
        ExplanationUncertainty(EmbeddedInput()).fit(INPUTS)
