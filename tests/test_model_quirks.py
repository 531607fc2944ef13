"""Edge cases that could invalidate an optimization. Each must equal enumeration, or raise."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from catboost import CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy.special import logit
from scipy.stats import zscore
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import (
    BaggingRegressor,
    GradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestRegressor,
    VotingRegressor,
)
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge, SGDRegressor
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.naive_bayes import CategoricalNB
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeRegressor
from threadpoolctl import threadpool_limits
from xgboost import XGBClassifier, XGBRegressor

from sklearn_uxai import ExplanationUncertainty, StableRanker, UncertainEnsembleRegressor
from tests.datasets import make_numeric_data
from tests.ranking.scenarios import FunctionRegressor, explain_without_budget_warning
from tests.reference import (
    assert_efficient,
    enumerate_shapley_values,
    explain_model,
    make_output_function,
)

parametrize_estimator_class = pytest.mark.parametrize(
    "estimator_class", [ExplanationUncertainty, StableRanker]
)
LIGHTGBM_PARAMS = {"verbose": -1, "n_jobs": 1}


def assert_equals_enumeration(model, X, background, atol=1e-6, **options):
    result = explain_model(model, X, background, **options)
    expected = enumerate_shapley_values(
        make_output_function(model, options.get("target", -1)), X, background
    )
    np.testing.assert_allclose(result.values, expected, rtol=0, atol=atol)
    return result


MODEL_MUTATIONS = {
    "refit": (Ridge(), lambda model, X, y: model.fit(X, 3 * X[:, 0] + 30)),
    "refit on fewer columns": (Ridge(), lambda model, X, y: model.fit(X[:, :2], y)),
    "partial_fit": (SGDRegressor(random_state=0), lambda model, X, y: model.partial_fit(X, -y)),
    "overwrite coefficients": (Ridge(), lambda model, X, y: model.coef_.fill(0)),
    "overwrite leaves": (
        RandomForestRegressor(3, random_state=0),
        lambda model, X, y: model.estimators_[1].tree_.value.fill(0),
    ),
    "overwrite histogram leaves": (
        HistGradientBoostingRegressor(max_iter=3),
        lambda model, X, y: model._predictors[1][0].nodes["value"].fill(0),
    ),
    "drop a boosting round": (
        LGBMRegressor(n_estimators=3, verbose=-1),
        lambda model, X, y: model.booster_.model_from_string(model.booster_.model_to_string(2)),
    ),
    "set_params": (KNeighborsRegressor(), lambda model, X, y: model.set_params(n_neighbors=1)),
    "refit pipeline step": (
        make_pipeline(StandardScaler(), Ridge()),
        lambda model, X, y: model[0].fit(2 * X),
    ),
    "refit grid search": (
        GridSearchCV(Ridge(), {"alpha": [1]}),
        lambda model, X, y: model.fit(X, -y),
    ),
    "refit ensemble": (UncertainEnsembleRegressor(Ridge()), lambda model, X, y: model.fit(X, -y)),
}


@parametrize_estimator_class
@pytest.mark.parametrize("mutation_name", MODEL_MUTATIONS)
def test_explain_raises_after_frozen_model_is_mutated(estimator_class, mutation_name):
    X, y = make_numeric_data("regression", n_features=3)
    unfitted_model, mutate_model = MODEL_MUTATIONS[mutation_name]
    model = clone(unfitted_model)
    explainer = estimator_class(FrozenEstimator(model.fit(X, y)), background=20).fit(X)
    explainer.explain(X[:1])
    mutate_model(model, X, y)
    with pytest.raises(ValueError, match="refitted or changed"):
        explainer.explain(X[:1])


@pytest.mark.parametrize(
    "model", [Ridge(), LGBMRegressor(n_estimators=3, verbose=-1), XGBRegressor(n_estimators=3)]
)
def test_refit_between_unpickling_and_first_use_raises_but_set_params_does_not(model):
    X, y = make_numeric_data("regression", n_features=3)
    stored = pickle.dumps(ExplanationUncertainty(FrozenEstimator(model.fit(X, y))).fit(X))
    explainer = pickle.loads(stored)
    explainer.estimator_.estimator.set_params(random_state=1).predict(X)
    assert len(explainer.explain(X[:1])) == 1
    explainer = pickle.loads(stored)
    explainer.estimator_.estimator.fit(X, -y)
    with pytest.raises(ValueError, match="refitted or changed"):
        explainer.explain(X[:1])


def test_neighbor_ties_are_not_detected_as_model_mutation():
    X = np.random.default_rng(0).integers(2, size=(3000, 20)) / 3
    model = KNeighborsRegressor().fit(X, np.arange(3000))
    explainer = ExplanationUncertainty(FrozenEstimator(model), background=2, explainer="lime").fit(
        X
    )
    for thread_limit in (1, 4):
        with threadpool_limits(thread_limit):
            assert len(explainer.explain(X[:1])) == 1


ADJACENT_TIMESTAMPS = pd.to_datetime([1_700_000_000_000_000_001, 1_700_000_000_000_000_002])
NEARLY_EQUAL_PAIRS = {
    "None and NaN": pd.Series([None, np.nan], dtype=object),
    "None and NA": pd.Series([None, pd.NA], dtype=object),
    "1 and '1'": pd.Series([1, "1"], dtype=object),
    "1 and True": pd.Series([1, True], dtype=object),
    "signed zeros": pd.Series([0.0, -0.0]),
    "signed zeros as objects": pd.Series([0.0, -0.0], dtype=object),
    "nullable signed zeros": pd.Series([0.0, -0.0], dtype="Float64"),
    "ids": pd.Series([2**60, 2**60 + 1]),
    "unsigned ids": pd.Series([2**64 - 2, 2**64 - 1], dtype="uint64"),
    "nullable ids": pd.Series([2**60, 2**60 + 1], dtype="Int64"),
    "Arrow ids": pd.Series([2**60, 2**60 + 1], dtype="int64[pyarrow]"),
    "ids as objects": pd.Series([2**70, 2**70 + 1], dtype=object),
    "nanoseconds": pd.Series(ADJACENT_TIMESTAMPS),
    "timezone-aware nanoseconds": pd.Series(ADJACENT_TIMESTAMPS.tz_localize("Asia/Tokyo")),
    "durations": pd.Series(ADJACENT_TIMESTAMPS - ADJACENT_TIMESTAMPS[0]),
}


def make_repr_matching_model(key_repr):
    """Return a model that adds 10 if the key's repr is `key_repr`, to detect lossy conversion."""

    def predict(X):
        if hasattr(X, "iloc"):
            keys = X["key"]
            addends = X["a"]
        else:
            keys = X[:, 0]
            addends = X[:, 1]
        if isinstance(keys, pl.Series):
            keys = keys.to_physical()
        return 10 * np.array([repr(key) == key_repr for key in keys]) + np.asarray(addends, float)

    return FunctionRegressor(predict).fit()


@parametrize_estimator_class
@pytest.mark.parametrize("pair_name", NEARLY_EQUAL_PAIRS)
def test_nearly_equal_values_stay_distinct_in_pandas(estimator_class, pair_name):
    X = pd.DataFrame({"key": NEARLY_EQUAL_PAIRS[pair_name], "a": [1.0, 0.0]})
    model = FrozenEstimator(make_repr_matching_model(repr(next(iter(X.key)))))
    np.testing.assert_allclose(estimator_class(model).fit(X).explain(X[:1]).values, [[5, 0.5]])


@pytest.mark.parametrize(
    "X",
    [
        np.array([[2**60, 1], [2**60 + 1, 0]]),
        np.array([[None, 1], [np.nan, 0]], object),
        pl.DataFrame({"key": [2**60, 2**60 + 1], "a": [1.0, 0.0]}),
        pl.DataFrame({"key": [None, np.nan], "a": [1.0, 0.0]}),
        pl.DataFrame({"key": ADJACENT_TIMESTAMPS.to_numpy(), "a": [1.0, 0.0]}),
    ],
    ids=[
        "array of ids",
        "array of missing values",
        "polars ids",
        "polars missing values",
        "polars nanoseconds",
    ],
)
def test_nearly_equal_values_stay_distinct_in_numpy_and_polars(X):
    first_key = X[0, 0] if isinstance(X, np.ndarray) else X["key"].to_physical()[0]
    np.testing.assert_allclose(
        explain_model(make_repr_matching_model(repr(first_key)), X[:1], X).values, [[5, 0.5]]
    )


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_large_integers_stay_exact_across_containers_and_in_result():
    X = pd.DataFrame({"key": [2**60, 2**60 + 1], "a": [1, 0]})
    model = make_repr_matching_model(repr(2**60 + 1))
    result = ExplanationUncertainty(FrozenEstimator(model)).fit(X).explain(X.to_numpy()[1:])
    np.testing.assert_allclose(result.values, [[5, -0.5]])
    assert result.feature_values[0, 0] == 2**60 + 1


def test_none_and_nan_stay_distinct_before_step_that_combines_columns():
    category_codes = np.arange(60) % 3
    X = pd.DataFrame(
        {"c": pd.Series(np.array([None, np.nan, "a"], object)[category_codes], dtype=object)}
    )
    X["a"] = np.random.default_rng(0).normal(size=60)
    encoder = make_column_transformer((OneHotEncoder(), ["c"]), remainder="passthrough")
    assert_equals_enumeration(
        make_pipeline(encoder, PCA(), Ridge()).fit(X, 10 * (category_codes == 0)), X[:3], X
    )


@pytest.mark.parametrize("container", [np.array, pd.DataFrame, pl.DataFrame])
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_lightgbm_equals_enumeration_on_integers_that_float32_rounds(container):
    rng = np.random.default_rng(0)
    base_timestamp = 1_700_000_000
    X = rng.integers(2, size=(400, 3)) * [512, 1, 1] + [base_timestamp, 0, 0]
    y = 10 * (X[:, 0] > base_timestamp) * X[:, 1] * (1 - X[:, 2]) + X[:, 1:] @ [20, 40]
    model = LGBMRegressor(n_estimators=3, learning_rate=1, **LIGHTGBM_PARAMS).fit(container(X), y)
    row = np.array([[base_timestamp + 300, 0, 1]])
    result = explain_model(model, container(row), container(X[:20]))
    assert result.method == "tree_exact"
    expected = enumerate_shapley_values(lambda rows: model.predict(container(rows)), row, X[:20])
    np.testing.assert_allclose(result.values, expected)


@parametrize_estimator_class
def test_prediction_mismatch_on_masked_rows_falls_back_to_black_box(estimator_class, monkeypatch):
    original_predict = DecisionTreeRegressor.predict
    monkeypatch.setattr(
        DecisionTreeRegressor,
        "predict",
        lambda model, X: original_predict(model, X) + (X[:, 0] > 50) * (X[:, 2] < 50),
    )
    X, y = make_numeric_data("regression", n_features=3)
    model = DecisionTreeRegressor(max_depth=3).fit(X, y)
    rows = np.array([[99, 0, 99], X[0]])
    result = estimator_class(FrozenEstimator(model), background=X[:9]).fit(X).explain(rows)
    np.testing.assert_allclose(
        result.values, enumerate_shapley_values(model.predict, rows, X[:9]), atol=1e-12
    )
    assert result.method == "exact+tree_exact"


@pytest.mark.parametrize("target_offset", [1e5, 1e9])
def test_large_target_offset_does_not_hide_prediction_mismatch(target_offset, monkeypatch):
    original_predict = DecisionTreeRegressor.predict
    monkeypatch.setattr(
        DecisionTreeRegressor,
        "predict",
        lambda model, X: original_predict(model, X) + (X[:, 0] > 0),
    )
    X, y = make_numeric_data("regression", n_features=3)
    assert_equals_enumeration(
        DecisionTreeRegressor(max_depth=2).fit(X, y + target_offset), X[:3], X[:20], atol=1e-4
    )


@pytest.mark.parametrize("target_offset", [0, 1e5])
def test_xgboost_equals_enumeration_with_non_ascii_categories(target_offset):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"c": pd.Categorical(rng.choice(["ab", "z", "é", "ü", "日本"], 300))})
    X["a"] = rng.normal(size=300)
    model = XGBRegressor(n_estimators=20, enable_categorical=True)
    assert_equals_enumeration(
        model.fit(X, target_offset + 2 * X.c.cat.codes.astype(float) + X.a), X[:9], X[:30], 0.03
    )


def test_large_target_offset_keeps_tree_method_and_verified_ranks():
    X, y = make_numeric_data("regression", n_features=3)
    assert explain_model(XGBRegressor().fit(X, y + 1e4), X, X[:20]).method == "tree_exact"
    ranker = StableRanker(
        FrozenEstimator(Ridge().fit(X, X @ [3, 2, 1] + 1e10)), background=[[0] * 3]
    )
    assert ranker.fit(X).explain([[1, 1, 1]]).n_verified == 3


@parametrize_estimator_class
def test_diverged_leaf_values_equal_enumeration(estimator_class):
    rng = np.random.default_rng(61)
    X = rng.normal(size=(1500, 4))
    signal = X[:, 0] + X[:, 1] * X[:, 2] + rng.normal(size=1500)
    y = np.digitize(signal, np.quantile(signal, [0.5, 0.98, 0.995]))
    model = GradientBoostingClassifier(n_estimators=30, learning_rate=0.3, subsample=0.5)
    model.set_params(random_state=0).fit(X, y)
    assert max(np.abs(tree.tree_.value).max() for tree in model.estimators_.flat) > 1e20
    result = (
        estimator_class(FrozenEstimator(model), target=1, background=X[:60])
        .fit(X)
        .explain(X[30:45])
    )
    expected = enumerate_shapley_values(make_output_function(model, 1), X[30:45], X[:60])
    np.testing.assert_allclose(result.values, expected, atol=1e-9)


@parametrize_estimator_class
def test_extreme_background_value_with_logistic_link_equals_enumeration(estimator_class):
    X, y = make_numeric_data(n_features=3)
    model = LogisticRegression().fit(X, y)
    X[5, 0] = 1e18
    result = estimator_class(FrozenEstimator(model), background=X[3:9]).fit(X).explain(X[:3])
    np.testing.assert_allclose(
        result.values, enumerate_shapley_values(make_output_function(model), X[:3], X[3:9])
    )


def test_raw_output_of_transformed_target_is_on_transformed_scale():
    X, y = make_numeric_data("regression", n_features=3)
    regressor = make_pipeline(StandardScaler(), Ridge())
    model = TransformedTargetRegressor(regressor, func=np.log, inverse_func=np.exp).fit(X, y)
    expected = enumerate_shapley_values(lambda rows: np.log(model.predict(rows)), X[:3], X[:9])
    np.testing.assert_allclose(explain_model(model, X[:3], X[:9], output="raw").values, expected)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("forest_params", [{"boosting_type": "rf"}, {"boosting": "random_forest"}])
def test_raw_output_of_lightgbm_random_forest_is_log_odds(forest_params):
    X, y = make_numeric_data(n_features=3)
    model = LGBMClassifier(
        n_estimators=7, subsample=0.5, subsample_freq=1, **forest_params, **LIGHTGBM_PARAMS
    ).fit(X, y)
    result = explain_model(model, X[:3], X[:9], output="raw")
    expected = enumerate_shapley_values(
        lambda rows: logit(model.predict_proba(rows)[:, 1]), X[:3], X[:9]
    )
    np.testing.assert_allclose(result.values, expected, atol=1e-9)
    assert result.method == assert_equals_enumeration(model, X[:3], X[:9]).method == "tree_exact"
    wrapped_model = FixedThresholdClassifier(FrozenEstimator(model)).fit(X, y)
    np.testing.assert_allclose(
        explain_model(wrapped_model, X[:3], X[:9], output="raw").values, expected
    )


POISSON_XGBOOST = XGBRegressor(objective="count:poisson", n_estimators=30, max_depth=2)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize(
    ("model", "offset_param"),
    [
        (POISSON_XGBOOST, "base_margin"),
        ([POISSON_XGBOOST], "base_margin"),
        (make_pipeline(StandardScaler(), POISSON_XGBOOST), "base_margin"),
        (LGBMRegressor(objective="poisson", max_depth=2, **LIGHTGBM_PARAMS), "init_score"),
    ],
    ids=["xgboost", "list", "pipeline", "lightgbm"],
)
def test_model_fitted_with_offsets_is_explained_at_offset_zero(model, offset_param, tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 2))
    exposure = rng.uniform(5, 15, 2000)
    rate = 0.25 * np.exp(0.3 * X[:, 0])
    model = model if isinstance(model, list) else UncertainEnsembleRegressor(model, n_estimators=3)
    explainer = ExplanationUncertainty(model, random_state=0)
    result = explainer.fit(
        X, rng.poisson(rate * exposure), **{offset_param: np.log(exposure)}
    ).explain(X)
    assert result.output == "prediction at offset zero"
    assert result.predictions.mean() == pytest.approx(rate.mean(), rel=0.1)
    np.testing.assert_allclose(explainer.predict(X), result.predictions, rtol=1e-6)
    result[:2].to_html(tmp_path / "report.html")
    assert "at offset zero" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    "wrap_model",
    [lambda model: model, lambda model: make_pipeline(FunctionTransformer(), model)],
    ids=["unwrapped", "pipeline"],
)
def test_offsets_do_not_modify_frozen_model(wrap_model):
    X, y = make_numeric_data()
    model = XGBClassifier(n_estimators=5).fit(X, y, base_margin=X[:, 0])
    initial_probabilities = model.predict_proba(X)
    result = (
        ExplanationUncertainty(wrap_model(FrozenEstimator(model)))
        .fit(X, base_margin=X[:, 0])
        .explain(X)
    )
    expected = model.predict_proba(X, base_margin=np.zeros(len(X)))[:, 1]
    np.testing.assert_allclose(result.predictions, expected, atol=1e-6)
    np.testing.assert_array_equal(model.predict_proba(X), initial_probabilities)


PCA_AND_ONE_HOT_ENCODER = make_column_transformer(
    (PCA(1), [1]), (OneHotEncoder(handle_unknown="ignore"), [0])
)
look_up_category_effect = np.vectorize(lambda code: {0: 1.0, 3: 5.0, 9: 2.0}.get(code, 0.0))


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize(
    ("model", "fit_params"),
    [
        (LGBMRegressor(n_estimators=5, **LIGHTGBM_PARAMS), {"categorical_feature": [0]}),
        (XGBRegressor(n_estimators=5, feature_types=["c", "q"], enable_categorical=True), {}),
        (CatBoostRegressor(5, cat_features=["code"], verbose=0, allow_writing_files=False), {}),
        (VotingRegressor([("a", LGBMRegressor(categorical_feature=[0], **LIGHTGBM_PARAMS))]), {}),
        (CalibratedClassifierCV(CategoricalNB(min_categories=10)), {}),
        (FunctionRegressor(lambda X: look_up_category_effect(X[:, 0]) + X[:, 1]), {}),
        (BaggingRegressor(make_pipeline(PCA_AND_ONE_HOT_ENCODER, Ridge()), 2), {}),
    ],
    ids=["lightgbm", "xgboost", "catboost", "voting", "calibrated", "custom code", "bagging"],
)
@pytest.mark.filterwarnings("ignore:categorical_feature")
def test_mean_background_uses_mode_of_category_codes(model, fit_params):
    rng = np.random.default_rng(0)
    X = np.c_[rng.choice([0, 3, 9], 500, p=[0.6, 0.05, 0.35]), rng.integers(9, size=500)]
    y = 1 * (X[:, 0] == 3)
    X = pd.DataFrame(X, columns=["code", "a"]) if isinstance(model, CatBoostRegressor) else X
    explainer = ExplanationUncertainty(
        FrozenEstimator(model.fit(X, y, **fit_params)), background="mean"
    )
    background_row = np.asarray(explainer.fit(X).background_)[0]
    assert background_row[0] == 0
    assert (background_row[1] % 1 == 0) == isinstance(model, CalibratedClassifierCV)


def test_lime_treats_one_hot_encoded_integers_as_categories():
    X = np.c_[np.arange(400) % 20, np.arange(400) % 7]
    model = make_pipeline(OneHotEncoder(), Ridge(1e-6)).fit(X, X[:, 0] == 3)
    assert explain_model(model, X[[3]], X, explainer="lime").values[0, 0] == pytest.approx(
        1, abs=0.02
    )


BATCH_DEPENDENT_STEPS = {
    "centering": lambda X: X - X.mean(),
    "z-score": lambda X: zscore(X.to_numpy()),
    "ranking": lambda X: X.rank(),
    "differencing": lambda X: X.diff().fillna(0),
    "get_dummies": lambda X: pd.get_dummies(X.round().astype(str)),
    "random noise": lambda X: X + np.random.normal(size=X.shape),
}


@parametrize_estimator_class
@pytest.mark.parametrize("step_name", BATCH_DEPENDENT_STEPS)
def test_batch_dependent_prediction_raises_in_fit(estimator_class, step_name):
    X, y = make_numeric_data("regression", 200, 2)
    X = pd.DataFrame(X)
    model = make_pipeline(FunctionTransformer(BATCH_DEPENDENT_STEPS[step_name]), Ridge()).fit(X, y)
    with pytest.raises(ValueError, match="depends on the other rows"):
        estimator_class(FrozenEstimator(model)).fit(X)


def test_batch_dependent_imputation_raises_when_explaining_missing_values():
    X, y = make_numeric_data("regression", 200, 2)
    X = pd.DataFrame(X)
    batch_imputer = FunctionTransformer(lambda X: X.fillna(X.mean()))
    model = make_pipeline(
        make_column_transformer((batch_imputer, [0]), remainder="passthrough"), Ridge()
    )
    explainer = ExplanationUncertainty([model], random_state=0).fit(X, y)
    rows = X.nlargest(3, 0)
    assert len(explainer.explain(rows)) == 3
    rows.iloc[0, 0] = np.nan
    with pytest.raises(ValueError, match="depends on the other rows"):
        explainer.explain(rows)


def add_hour_features(X):
    return X.assign(night=X.a * (X.index.hour < 6), hour=X.index.hour)


@pytest.mark.parametrize("background", [10, "mean"])
@pytest.mark.parametrize("explainer", ["shapley", "kernel", None])
def test_masked_rows_have_index_label_of_explained_row(explainer, background):
    X = pd.DataFrame(
        make_numeric_data(n_features=2)[0], pd.date_range("2024", periods=300, freq="h"), [*"ab"]
    )
    model = make_pipeline(FunctionTransformer(add_hour_features), Ridge()).fit(
        X, add_hour_features(X).sum(axis=1)
    )
    estimator = StableRanker() if explainer is None else ExplanationUncertainty(explainer=explainer)
    estimator.set_params(estimator=FrozenEstimator(model), background=background, random_state=0)
    rows = X.iloc[[2, 13]]
    result = estimator.fit(X).explain(rows)
    for i, label in enumerate(rows.index):
        expected = enumerate_shapley_values(
            lambda X, label=label: model.predict(X.set_index(pd.Index([label] * len(X)))),
            rows[i : i + 1],
            estimator.background_,
        )
        assert (np.abs(result.values[i] - expected) <= 4 * result.standard_error[i] + 1e-9).all()
    if explainer:
        assert_efficient(result, model.predict(rows))


def test_ensemble_step_receives_range_index_label_of_explained_row():
    X, y = make_numeric_data("regression", n_features=2)
    step = FunctionTransformer(lambda X: X.mul(X.index % 2, axis=0))
    ensemble = UncertainEnsembleRegressor(make_pipeline(step, Ridge()), n_estimators=3)
    X = pd.DataFrame(X)
    result = ExplanationUncertainty(ensemble).fit(X, y).explain(X[4:8])
    assert list(np.abs(result.values).max(axis=1) > 1e-9) == [False, True, False, True]


@pytest.mark.parametrize("n_differing", [7, 11])
@pytest.mark.parametrize("seed", range(3))
def test_large_effect_in_few_masked_rows_is_attributed_exactly(n_differing, seed):
    model = FunctionRegressor(
        lambda X: X[:, 20:] @ [1, 0.7, 0.4] + 600 * X[:, :2].prod(1) * (1 - X[:, 2:4]).prod(1)
    ).fit()
    background = np.zeros((100, 23))
    row = np.zeros((1, 23))
    background[1:, 2] = 1
    if n_differing == 7:  # make the background rows distinct
        background[:, 22] = np.linspace(-1e-9, 1e-9, 100)
    row[0, [*range(n_differing - 3), 20, 21, 22]] = 1
    expected = np.r_[0.5, 0.5, -0.5, -0.5, np.zeros(16), 1, 0.7, 0.4]
    for estimator_class in (ExplanationUncertainty, StableRanker):
        result = explain_without_budget_warning(
            estimator_class(FrozenEstimator(model), random_state=seed).fit(background).explain, row
        )
        np.testing.assert_allclose(result.values[0], expected, atol=1e-9)
    assert result.n_verified == 2


def test_step_that_requires_default_range_index_equals_enumeration():
    X, y = make_numeric_data("regression", n_features=2)
    X = pd.DataFrame(X, columns=["a", "b"])
    step = FunctionTransformer(
        lambda X: pd.concat([X, pd.DataFrame({"c": X.a.to_numpy() ** 2})], axis=1)
    )
    model = make_pipeline(step, Ridge()).fit(X, y)
    explainer = ExplanationUncertainty(FrozenEstimator(model), background=20).fit(X)
    expected = enumerate_shapley_values(model.predict, X[5:8], explainer.background_)
    # For some backgrounds an expected value is zero, so an absolute tolerance is needed.
    np.testing.assert_allclose(explainer.explain(X[5:8]).values, expected, atol=1e-14)


def test_step_that_requires_unique_index_raises_descriptive_error():
    X = pd.DataFrame({"a": np.arange(50.0)}, pd.date_range("2024", periods=50))
    step = FunctionTransformer(lambda X: X.join(pd.Series(X.index.month, X.index, name="month")))
    with pytest.raises(ValueError, match="fails when labels repeat"):
        ExplanationUncertainty([make_pipeline(step, Ridge())]).fit(X, X.a)


def test_rounding_that_changes_tree_split_is_not_detected_as_batch_dependence():
    X, y = make_numeric_data("regression", 400, 6)
    X = (X + 2000 * np.eye(6)[0]).astype("f4")
    steps = FunctionTransformer(lambda X: X + 1), PCA(), HistGradientBoostingRegressor(max_iter=20)
    explainer = ExplanationUncertainty([make_pipeline(*steps)], background=2).fit(X, y)
    assert all(len(explainer.explain(X[[i]])) == 1 for i in range(40))
