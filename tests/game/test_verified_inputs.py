"""Familiar rows skip the members and their encoders, and give what the members would."""

from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostRegressor
from lightgbm import Booster, LGBMRegressor
from numpy.linalg import norm
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    GradientBoostingRegressor,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    MaxAbsScaler,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    QuantileTransformer,
    RobustScaler,
    StandardScaler,
)
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBClassifier, XGBRegressor

from sklearn_uxai import ExplanationUncertainty, StableRanker, UncertainEnsembleRegressor
from sklearn_uxai._models.registry import get_adapter
from sklearn_uxai._models.representations.trees import TreeModel
from sklearn_uxai._tables import as_table
from sklearn_uxai._tables.profile import ColumnProfile
from tests.reference import enumerate_shapley_values

TREES = LGBMRegressor(n_estimators=5, min_child_samples=4, verbose=-1, n_jobs=1)


def make_frame(seed, row_count=200):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "amount": rng.integers(90, size=row_count) * 1.0,
            "city": rng.choice(list("abcd"), row_count),
            "grade": rng.integers(4, size=row_count),
        }
    )
    y = X.amount / 20 + 2 * (X.city == "a") + X.grade % 2 + rng.normal(size=row_count)
    return X.assign(amount=X.amount.mask(rng.random(row_count) < 0.1)), y


def fit_explainer(scaler, model):
    encoder = make_column_transformer(
        (make_pipeline(SimpleImputer(), scaler), ["amount"]),
        (OneHotEncoder(handle_unknown="ignore"), ["city", "grade"]),
        sparse_threshold=0,
    )
    ensemble = UncertainEnsembleRegressor(make_pipeline(encoder, model), n_estimators=4)
    X, y = make_frame(0)
    return ExplanationUncertainty(ensemble, background=X[:40], random_state=0).fit(X, y)


@pytest.mark.parametrize(
    ("scaler", "model", "has_maps"),
    [
        (StandardScaler(), TREES, True),
        (StandardScaler(with_mean=False), Ridge(), True),
        (MinMaxScaler(clip=True), HistGradientBoostingRegressor(max_iter=4), True),
        (RobustScaler(), DecisionTreeRegressor(max_depth=4), True),
        (MaxAbsScaler(), Ridge(), True),
        (QuantileTransformer(n_quantiles=20), TREES, False),
    ],
)
def test_familiar_and_unfamiliar_rows_equal_enumeration(scaler, model, has_maps):
    explainer = fit_explainer(scaler, model)
    assert bool(explainer.__uxai_engine__().game.verified_inputs.column_maps) == has_maps
    rows = make_frame(1, 40)[0]
    rows.loc[0, "city"] = "unseen"
    rows.loc[1, "amount"] = 500
    rows.loc[2, "grade"] = 9
    actual = explainer.explain(rows)
    expected = [
        enumerate_shapley_values(member.predict, rows, explainer.background_)
        for member in explainer.estimator_.estimators_
    ]
    assert_allclose(actual.member_values, expected, atol=1e-9)
    assert_allclose(actual.predictions, explainer.predict(rows), atol=1e-9)
    for i in (0, 5):
        assert_allclose(explainer.transform(rows[i : i + 1])[0], actual.values[i], atol=1e-12)


def test_only_an_unfamiliar_row_calls_every_member(monkeypatch):
    explainer = fit_explainer(StandardScaler(), TREES)
    called_ids = set()
    predict = Booster.predict

    def record_call(model, *args, **kwargs):
        called_ids.add(id(model))
        return predict(model, *args, **kwargs)

    monkeypatch.setattr(Booster, "predict", record_call)
    explainer.explain(explainer.background_[:1])
    assert len(called_ids) == 1
    explainer.explain(explainer.background_[:1].assign(amount=-5.0))
    assert len(called_ids) == 5


@pytest.mark.parametrize(("low", "high"), [(-9, -4), (1.0, 1.01)], ids=["unfamiliar", "familiar"])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_extraction_error_outside_the_validation_rows_is_caught(low, high, is_frozen, monkeypatch):
    rng = np.random.default_rng(0)
    X = np.r_[rng.normal(size=(2000, 2)), [[1.005, 0]]]
    encode_input = TreeModel.encode_input

    def encode_wrongly(model, rows):
        encoded = encode_input(model, rows)
        return np.where((low < encoded) & (encoded < high), -encoded, encoded)

    monkeypatch.setattr(TreeModel, "encode_input", encode_wrongly)
    model = DecisionTreeRegressor(max_depth=4, random_state=0)
    model.fit(X, X.sum(axis=1))
    estimator = FrozenEstimator(model) if is_frozen else [clone(model)]
    explainer = ExplanationUncertainty(estimator, background="all").fit(X, X.sum(axis=1))
    row = np.array([[(low + high) / 2, 0.5]])
    assert_allclose(explainer.explain(row).predictions, model.predict(row))


def test_tied_votes_select_the_class_that_predict_does():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 2))
    model = RandomForestClassifier(6, random_state=0).fit(X[:300], rng.integers(3, size=300))
    explainer = ExplanationUncertainty(FrozenEstimator(model), background=5).fit(X)
    assert_array_equal(explainer.explain(X).target, model.predict(X))


@pytest.mark.parametrize(("value", "is_familiar"), [(1.9, True), (-0.9, True), (2.1, False)])
def test_numbers_within_one_range_of_the_background_are_familiar(value, is_familiar, monkeypatch):
    X = np.linspace(0, 1, 200)[:, None]
    model = clone(TREES).fit(X, X[:, 0])
    explainer = ExplanationUncertainty(FrozenEstimator(model), background="all").fit(X)
    expected = model.predict([[value]])
    calls = []
    predict = type(model).predict
    monkeypatch.setattr(
        type(model), "predict", lambda *args, **kwargs: calls.append(1) or predict(*args, **kwargs)
    )
    assert_allclose(explainer.explain([[value]]).predictions, expected)
    assert (not calls) == is_familiar


def test_encoder_that_separates_none_from_nan_is_not_replaced_by_its_maps():
    X = pd.DataFrame({"city": pd.Series(["a", "b", None] * 40, dtype=object)})
    y = 3.0 * X.city.isna() + (X.city == "a")
    model = make_pipeline(OneHotEncoder(handle_unknown="ignore", sparse_output=False), Ridge())
    ensemble = UncertainEnsembleRegressor(model, n_estimators=4, block_size=1)
    explainer = ExplanationUncertainty(ensemble, random_state=0).fit(X, y)
    assert explainer.__uxai_engine__().game.verified_inputs.column_maps
    row = pd.DataFrame({"city": pd.Series([np.nan], dtype=object)})
    assert_allclose(explainer.explain(row).predictions, explainer.predict(row))


def test_ranker_subsamples_the_background_of_retrained_models_only():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 4))
    y = 2 * X[:, 0] + X[:, 1] * X[:, 2] + rng.normal(size=len(X))
    model = FrozenEstimator(clone(TREES).set_params(n_estimators=20).fit(X, y))
    ranker = StableRanker(model, n_retrains=10, random_state=0).fit(X, y)
    exact_ranker = clone(ranker).set_params(
        n_retrains=0, retrained=ranker.retrained_, background="all"
    )
    actual = ranker.explain(X[:100])
    expected = exact_ranker.fit(X).explain(X[:100])
    assert_allclose(actual.values, expected.values, atol=1e-12)
    # A standard deviation from 10 members has a relative error of 1 / sqrt(18) in any case.
    error = norm(actual.member_std - expected.member_std) / norm(expected.member_std)
    assert 0 < error < 0.5 / np.sqrt(18)
    assert norm(actual.member_std) == pytest.approx(norm(expected.member_std), rel=0.03)
    assert np.mean(actual.n_verified == expected.n_verified) >= 0.9


@pytest.mark.parametrize(
    ("encoder", "value"),
    [
        (SimpleImputer(missing_values=40.5), 40.5),
        (OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1), 70.5),
    ],
)
def test_encoder_that_treats_one_number_specially_is_not_replaced_by_maps(encoder, value):
    X = np.c_[np.arange(400) % 100.0]
    model = make_pipeline(encoder, Ridge())
    explainer = ExplanationUncertainty(UncertainEnsembleRegressor(model, n_estimators=4))
    explainer.set_params(estimator__max_samples=1.0, estimator__block_size=1)
    with pytest.warns(UserWarning, match="identical"):
        explainer.fit(X, X[:, 0])
    rows = np.insert(X[:99], 5, value, axis=0)
    assert_allclose(explainer.explain(rows).predictions, explainer.predict(rows))


@pytest.mark.parametrize("model", [clone(TREES), RandomForestRegressor(3, max_depth=3)])
def test_one_row_never_gets_a_prediction_from_before_an_edit(model):
    X = np.linspace(0, 1, 200)[:, None]
    explainer = ExplanationUncertainty(FrozenEstimator(model.fit(X, X[:, 0]))).fit(X)
    row = X[77:78]
    if isinstance(model, LGBMRegressor):
        model.booster_.set_leaf_output(0, int(model.predict(row, pred_leaf=True)[0, 0]), 9.0)
    else:
        model.estimators_[0].tree_.value[model.apply(row)[0, 0]] = 9.0
    with pytest.raises(ValueError, match="refitted or changed"):
        explainer.explain(row)


def edit_first_tree(model, row):
    """Change the leaf of a booster's first tree that the single-column `row` reaches."""
    if isinstance(model, GradientBoostingRegressor):
        model.estimators_[0, 0].tree_.value[int(model.apply(row)[0, 0])] += 1
    else:
        nodes = model._predictors[0][0].nodes
        nodes["value"][(nodes["is_leaf"] == 1) & (nodes["value"] > 0)] += 1


@pytest.mark.parametrize("row_count", [1, 2**15 + 99])
@pytest.mark.parametrize(
    "model",
    [
        HistGradientBoostingRegressor(max_iter=1, min_samples_leaf=1),
        GradientBoostingRegressor(n_estimators=1),
    ],
    ids=lambda model: type(model).__name__,
)
def test_edit_of_a_leaf_that_no_background_row_reaches_is_explained(model, row_count):
    X = np.arange(3.0).repeat(20)[:, None]
    model.fit(X, X[:, 0] == 1)
    explainer = ExplanationUncertainty(FrozenEstimator(model), background=X[[0, -1]]).fit(X)
    rows = np.ones((row_count, 1))
    stale_predictions = explainer.explain(rows).predictions
    edit_first_tree(model, rows[:1])
    expected = model.predict(rows)
    assert (expected > stale_predictions).all()
    assert_allclose(explainer.explain(rows).predictions, expected)


@pytest.mark.parametrize(
    "edit",
    [
        lambda model, X: model.set_scale_and_bias(2, [0.0]),
        lambda model, X: model.shrink(2),
        lambda model, X: model.fit(X, -X[:, 0]),
    ],
    ids=["scale", "shrink", "refit"],
)
def test_one_row_detects_an_edit_of_catboost(edit):
    X = np.linspace(0, 1, 50)[:, None]
    model = CatBoostRegressor(4, verbose=0, allow_writing_files=False).fit(X, X[:, 0])
    explainer = ExplanationUncertainty(FrozenEstimator(model)).fit(X)
    edit(model, X)
    with pytest.raises(ValueError, match="refitted or changed"):
        explainer.explain(X[:1])


@pytest.mark.parametrize("model", [Ridge(), RandomForestRegressor(2)], ids=["linear", "forest"])
def test_one_row_detects_a_predict_method_that_is_added_to_the_instance(model):
    X = np.linspace(0, 1, 50)[:, None]
    model = clone(model).fit(X, X[:, 0])
    explainer = ExplanationUncertainty(FrozenEstimator(model)).fit(X)
    model.predict = lambda rows: -rows[:, 0]
    with pytest.raises(ValueError, match="refitted or changed"):
        explainer.explain(X[:1])


def test_large_batch_calls_every_member_on_its_unfamiliar_rows_alone(monkeypatch):
    explainer = fit_explainer(StandardScaler(), TREES)
    row_counts = defaultdict(list)
    predict = Booster.predict

    def record_call(model, rows, **kwargs):
        row_counts[id(model)].append(len(rows))
        return predict(model, rows, **kwargs)

    monkeypatch.setattr(Booster, "predict", record_call)
    rows = pd.concat([explainer.background_] * 2, ignore_index=True)
    explainer.explain(rows)
    assert len(row_counts) == 1
    row_counts.clear()
    rows.loc[7, "amount"] = -5.0
    explainer.explain(rows)
    assert sorted(counts[0] for counts in row_counts.values()) == [1, 1, 1, 1, 4]


def test_large_batch_catches_an_extraction_error_of_the_last_member_on_an_unfamiliar_row():
    X = np.linspace(0, 1, 200)[:, None]
    ensemble = UncertainEnsembleRegressor(Ridge(), n_estimators=4, block_size=1)
    explainer = ExplanationUncertainty(ensemble, random_state=0).fit(X, X[:, 0])
    member = explainer.estimator_.estimators_[-1]
    member.predict = lambda rows: Ridge.predict(member, rows.clip(max=5))
    rows = np.insert(X, 7, 9.0, axis=0)
    assert_allclose(explainer.explain(rows).member_predictions[-1], member.predict(rows))


def test_large_batch_never_uses_a_frozen_member_from_before_an_edit():
    X = np.linspace(0, 1, 200)[:, None]
    model = DecisionTreeRegressor(max_depth=3)
    ensemble = UncertainEnsembleRegressor(model, n_estimators=4, block_size=1).fit(X, X[:, 0])
    explainer = ExplanationUncertainty(FrozenEstimator(ensemble), background=10).fit(X)
    ensemble.estimators_[-1].tree_.value[:] += 1
    assert_allclose(explainer.explain(X).predictions, ensemble.predict(X))


@pytest.mark.parametrize("row_count", [1, 200])
def test_frozen_step_that_is_edited_in_place_raises(row_count):
    X = np.linspace(0, 1, 200)[:, None]
    encoder = make_column_transformer((StandardScaler(), [0]))
    model = make_pipeline(encoder, clone(TREES)).fit(X, X[:, 0])
    explainer = ExplanationUncertainty(FrozenEstimator(model)).fit(X)
    explainer.explain(X[:1])
    assert not explainer.__uxai_engine__().get_executor()._checks.fingerprint.may_have_changed([])
    model[0].named_transformers_["standardscaler"].mean_[:] = 0
    with pytest.raises(ValueError, match="refitted or changed"):
        explainer.explain(X[:row_count])


@pytest.mark.parametrize("row_count", [1, 40])
def test_edit_of_the_classes_that_are_not_explained_raises(row_count):
    X = np.linspace(0, 1, 300)[:, None]
    y = np.random.default_rng(0).choice(3, 300, p=[0.6, 0.2, 0.2])
    model = RandomForestClassifier(2, max_depth=1, random_state=0).fit(X, y)
    explainer = ExplanationUncertainty(FrozenEstimator(model), target=0).fit(X)
    model.estimators_[0].tree_.value[:, 0, 1:] += [0.1, -0.1]
    with pytest.raises(ValueError, match="refitted or changed"):
        explainer.explain(X[100 : 100 + row_count])


@pytest.mark.parametrize("is_raw", [False, True])
@pytest.mark.parametrize(
    ("model", "class_count"),
    [
        (XGBRegressor(objective="count:poisson", missing=0.5), 3),
        (XGBRegressor(booster="gblinear"), 3),
        (XGBClassifier(early_stopping_rounds=1), 2),
        (XGBClassifier(objective="multi:softmax"), 3),
    ],
)
def test_xgboost_predicts_valid_rows_as_its_estimator_does(model, class_count, is_raw):
    rng = np.random.default_rng(0)
    X = rng.random((200, 3)).round(1)
    y = rng.integers(class_count, size=200)
    model = clone(model).set_params(n_estimators=8)
    model.fit(X[:100], y[:100], eval_set=[(X[100:], y[100:])], verbose=False)
    adapter = get_adapter(model)
    actual = adapter.predict_valid_rows(model, as_table(X), is_raw)
    assert_array_equal(actual, adapter.predict_outputs(model, X, is_raw))


@pytest.mark.parametrize("dtype", ["category", "string", object])
def test_long_column_gets_the_codes_of_its_single_rows(dtype):
    profile = ColumnProfile.from_table(as_table(pd.DataFrame({"city": list("bba")})))
    rows = pd.DataFrame({"city": pd.Series(["a", None, "unseen", "b"] * 100, dtype=dtype)})
    assert_array_equal(profile.encode_table(as_table(rows))[:, 0], [1, np.nan, -1, 0] * 100)
