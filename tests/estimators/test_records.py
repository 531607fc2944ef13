"""Single records, wide tables and empty batches. The reference is `explain` on a frame."""

import io
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from numba.core.event import install_recorder
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeRegressor

from sklearn_uxai import ExplanationUncertainty, StableRanker, precompile

ROW_COUNT = 300
RECORD = {"age": 41, "job": "clerk", "balance": None, "is_owner": True}


def make_frame():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "age": rng.integers(18, 80, ROW_COUNT),
            "job": pd.Categorical(rng.choice(["clerk", "nurse", "pilot"], ROW_COUNT)),
            "balance": np.where(rng.random(ROW_COUNT) < 0.1, np.nan, rng.normal(size=ROW_COUNT)),
            "is_owner": rng.random(ROW_COUNT) < 0.5,
        }
    )
    return X, X.age / 10 + 2 * (X.job == "clerk") + rng.logistic(size=ROW_COUNT) > 5.5


@cache
def fit_estimator(estimator_class):
    X, y = make_frame()
    model = FrozenEstimator(LGBMClassifier(n_estimators=10, verbose=-1, n_jobs=1).fit(X, y))
    options = {"k": 3, "direction": "positive"} if estimator_class is StableRanker else {}
    return estimator_class(model, n_retrains=6, output="raw", random_state=0, **options).fit(X, y)


def to_frame_row(record):
    return pd.DataFrame([record]).astype(make_frame()[0].dtypes)


@pytest.fixture(params=[ExplanationUncertainty, StableRanker])
def estimator(request):
    return fit_estimator(request.param)


def test_record_has_the_numbers_of_explain_in_strict_json(estimator):
    actual = json.loads(json.dumps(estimator.explain_record(RECORD), allow_nan=False))
    row = to_frame_row(RECORD)
    result = estimator.explain(row)
    expected = result.to_frame().set_index("feature")
    entries = actual.get("features") or {x["feature"]: x for x in actual["ranking"]}
    assert list(entries) == list(expected.index)
    for name in ("value", "low", "high", "member_std"):
        assert_allclose([entry[name] for entry in entries.values()], expected[name])
    assert {name: x["feature_value"] for name, x in entries.items()}.items() <= RECORD.items()
    model = estimator.estimator_.estimator
    assert actual["prediction"] == pytest.approx(model.predict(row, raw_score=True)[0])
    training_mean = model.predict(make_frame()[0], raw_score=True).mean()
    assert actual["base_value"] == pytest.approx(training_mean)
    assert (actual["novel"], actual["target"], actual["output"]) == (False, True, "raw")
    assert actual["over"] == expected.over.iloc[0]


@pytest.mark.parametrize(
    "record",
    [
        dict(reversed(RECORD.items())),
        pd.Series(RECORD),
        RECORD | {"age": 41.0, "balance": np.nan},
        RECORD | {"age": Decimal(41), "balance": pd.NA, "is_owner": np.True_},
    ],
)
def test_equivalent_records_give_equal_results(estimator, record):
    assert estimator.explain_record(record) == estimator.explain_record(RECORD)


@pytest.mark.parametrize("change", [{"job": "diver"}, {"age": 130}, {"age": None}, {"job": None}])
def test_value_unlike_training_is_novel(estimator, change):
    assert estimator.explain_record(RECORD | change)["novel"]


def test_fraction_in_an_integer_column_is_not_truncated():
    features = fit_estimator(ExplanationUncertainty).explain_record(RECORD | {"age": 41.5})
    assert features["features"]["age"]["feature_value"] == 41.5


@pytest.mark.parametrize(
    ("record", "error_type", "message"),
    [
        ({"age": 41, "job": "clerk", "balance": 1}, ValueError, r"lacks the keys \['is_owner'\]"),
        (RECORD | {"agee": 3}, ValueError, r"unknown keys \['agee'\]"),
        (RECORD | {"age": "41"}, TypeError, r"record\['age'\] must be a number.*a string: '41'"),
        (RECORD | {"age": True}, TypeError, r"record\['age'\] must be a number"),
        (RECORD | {"age": [41, 42]}, TypeError, r"record\['age'\].*but is a list"),
        (RECORD | {"age": 10**400}, ValueError, r"record\['age'\]=.* is invalid"),
        (RECORD | {"balance": np.inf}, ValueError, r"record\['balance'\]=inf is invalid"),
        (RECORD | {"job": 3}, TypeError, r"record\['job'\] must be a string"),
        (RECORD | {"is_owner": "yes"}, TypeError, r"record\['is_owner'\] must be a boolean"),
        (list(RECORD.values()), TypeError, "record must be a mapping"),
        (pd.DataFrame([RECORD]), TypeError, "record must be a mapping"),
    ],
)
def test_invalid_record_raises_with_its_key(estimator, record, error_type, message):
    expected = estimator.explain_record(RECORD)
    with pytest.raises(error_type, match=message):
        estimator.explain_record(record)
    assert estimator.explain_record(RECORD) == expected


@pytest.mark.parametrize(
    ("record", "key"),
    [({"job": "diver", "age": 41}, "job"), ({"job": "clerk", "age": None}, "age")],
)
def test_record_that_the_model_rejects_raises_with_its_key(record, key):
    X, y = make_frame()
    encoder = make_column_transformer((OneHotEncoder(), ["job"]), remainder="passthrough")
    model = make_pipeline(encoder, LogisticRegression(max_iter=500))
    explainer = ExplanationUncertainty([model]).fit(X[["age", "job"]], y)
    with pytest.raises(ValueError, match=rf"values for \['{key}'\] are unlike any in fit"):
        explainer.explain_record(record)


@pytest.mark.parametrize(
    "convert",
    [
        lambda X: X.astype({"x0": "float32", "x1": "uint8"}),
        lambda X: X.convert_dtypes(),
        lambda X: X.convert_dtypes(dtype_backend="pyarrow"),
        lambda X: pl.from_pandas(X.astype({"x0": "float32", "x1": "uint8"})),
        lambda X: X.to_numpy(np.float32),
        lambda X: sparse.csr_array(X.to_numpy()),
    ],
)
def test_record_gets_the_training_container_and_dtypes(convert):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x0": rng.normal(size=50), "x1": rng.integers(5, size=50)})
    explainer = ExplanationUncertainty([Ridge()]).fit(convert(X), X.x0 + X.x1)
    features = explainer.explain_record({"x0": X.x0[0], "x1": int(X.x1[0])})["features"]
    expected = explainer.explain(convert(X)[:1])
    assert [x["feature_value"] for x in features.values()] == expected.feature_values[0].tolist()
    assert_allclose([x["value"] for x in features.values()], expected.values[0], rtol=1e-6)


@pytest.mark.parametrize("time_zone", [None, "Europe/Paris"])
def test_time_may_be_an_iso_string(time_zone):
    X = pd.DataFrame({"time": pd.date_range("2020-01-01", periods=40, freq="D", tz=time_zone)})
    explainer = ExplanationUncertainty(lambda rows: rows.time.dt.day.to_numpy(float)).fit(X)
    actual = explainer.explain_record({"time": X.time[6].isoformat()})
    assert actual["prediction"] == 7
    assert actual["features"]["time"]["feature_value"] == X.time[6].isoformat()
    with pytest.raises(ValueError, match=r"record\['time'\]='soon' is invalid"):
        explainer.explain_record({"time": "soon"})


def test_concurrent_records_on_a_loaded_estimator_equal_serial_ones(estimator):
    records = make_frame()[0][:24].to_dict("records")
    stored_bytes = pickle.dumps(estimator)
    loaded_estimator = pickle.loads(stored_bytes)
    with ThreadPoolExecutor(4) as executor:
        actual = list(executor.map(loaded_estimator.explain_record, records))
    assert actual == list(map(estimator.explain_record, records))
    assert len(pickle.dumps(estimator)) == len(stored_bytes)  # no cache is stored


def test_wide_frame_holds_the_long_frames_values(estimator):
    result = estimator.explain(make_frame()[0][100:140])
    wide_frame = result.to_frame(layout="wide")
    assert wide_frame.index.equals(result.index)
    for label, record in result.to_frame().iterrows():
        is_ranking = isinstance(estimator, StableRanker)
        suffix = f"_{record['rank']}" if is_ranking else f"__{record.feature}"
        for name in ["value", "low", "high", *(["feature", "verified"] if is_ranking else [])]:
            assert wide_frame.loc[label, name + suffix] == record[name]
    assert_allclose(wide_frame.base_value, result.base_values)


def test_unfilled_ranks_are_missing_in_the_wide_frame():
    ranking = fit_estimator(StableRanker).explain(make_frame()[0])
    frame = ranking.to_frame(layout="wide")
    is_unfilled = ranking.order[:, 2] < 0
    assert 0 < is_unfilled.sum() < len(frame)
    assert (frame.feature_3.isna() == is_unfilled).all()
    assert frame.value_3[is_unfilled].isna().all()
    assert not frame.sign_verified_3[is_unfilled].any()


def test_wide_schema_is_the_same_for_any_batch(estimator):
    X, _ = make_frame()
    batches = [X, X[:0], X[X.balance.isna()][:1], X[X.age < 22][:1]]
    frames = [estimator.explain(batch).to_frame(layout="wide") for batch in batches]
    schemas = [pl.read_parquet_schema(io.BytesIO(x.to_parquet(index=False))) for x in frames]
    assert all(schema == schemas[0] for schema in schemas)
    assert all(dict(pl.from_pandas(frame).schema) == schemas[0] for frame in frames)
    assert pl.Null not in schemas[0].values()


def test_zero_rows_give_an_empty_result(estimator):
    X, _ = make_frame()
    result = estimator.explain(X[:0])
    assert result.values.shape == (0, 4)
    assert list(result.to_frame()) == list(estimator.explain(X[:1]).to_frame())
    assert estimator.transform(X[:0]).shape == (0, 4)
    with pytest.raises(ValueError, match="age"):
        estimator.explain(X[:0].drop(columns="age"))


def test_invalid_layout_raises(estimator):
    with pytest.raises(ValueError, match="layout must be one of"):
        estimator.explain(make_frame()[0][:1]).to_frame(layout="tall")


def test_linear_ranking_has_the_training_sets_base_value():
    X = np.random.default_rng(0).lognormal(size=(6000, 3))
    model = Ridge().fit(X, X.sum(axis=1))
    ranking = StableRanker(FrozenEstimator(model)).fit(X).explain(X[:3])
    assert_allclose(ranking.base_values, model.predict(X).mean())
    assert_allclose(ranking.base_values + ranking.values.sum(axis=1), ranking.predictions)


def test_no_kernel_is_compiled_for_a_record_after_precompile():
    precompile()
    X = np.random.default_rng(0).normal(size=(300, 3))
    with install_recorder("numba:compile") as recorder:
        ranker = StableRanker(DecisionTreeRegressor(), n_retrains=4).fit(X, X[:, 0])
        ranker.explain_record({"x0": 0, "x1": 1, "x2": 2})
    assert not recorder.buffer


def test_missing_boolean_in_a_record_is_nan():
    X = pd.DataFrame({"a": np.linspace(0, 1, 100), "b": np.arange(100) % 2 == 0})
    model = LGBMRegressor(n_estimators=3, verbose=-1).fit(X, X.a + X.b)
    record = (
        ExplanationUncertainty(FrozenEstimator(model)).fit(X).explain_record({"a": 0, "b": None})
    )
    assert record["prediction"] == pytest.approx(model.predict(X[:1].assign(b=np.nan))[0])


@pytest.mark.parametrize("estimator_type", [ExplanationUncertainty, StableRanker])
def test_editing_a_result_does_not_rename_the_features(estimator_type):
    X = pd.DataFrame(np.eye(3), columns=["z", "m", "a"])
    estimator = estimator_type([Ridge()]).fit(X, [1, 2, 3])
    estimator.explain(X[:1]).feature_names.sort()
    assert estimator.explain(X[:1]).feature_names.tolist() == ["z", "m", "a"]
