import datetime
import gzip
import json
import pickle
import re
from dataclasses import fields, replace
from decimal import Decimal
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import skops.io
from dateutil import tz
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.linear_model import LogisticRegression
from xgboost import XGBClassifier

from sklearn_uxai import (
    Attributions,
    ExplanationUncertainty,
    Ranking,
    StableRanker,
    UncertainEnsembleClassifier,
    load,
)
from tests.datasets import add_encoder, make_people_frame
from tests.results import release_882ceb2
from tests.results.samples import RESULT_NAMES, SPECIAL_NAMES, make_results

VERSION_1_DIRECTORY = Path(__file__).parent / "version_1"
DAILY_TIMESTAMPS = pd.date_range("2024-03-30", periods=3, unit="ns") + pd.Timedelta(1, "ns")
INDEXES = [
    pd.RangeIndex(3, 9, 2, name="row"),
    pd.Index([2**62 + 1, 0, 0]),
    pd.Index(["é", None, "nan"], name=("a", 1)),
    pd.Index([1, None, 3], dtype="Int64"),
    pd.Index([1, "1", (1, 2.5)], tupleize_cols=False),
    pd.Index([datetime.date(2020, 1, 1), Decimal("0.1"), b"\xff"]),
    pd.CategoricalIndex(["b", "a", None], ["b", "z", "a"], ordered=True),
    DAILY_TIMESTAMPS,
    DAILY_TIMESTAMPS.tz_localize("Europe/Paris"),
    DAILY_TIMESTAMPS - DAILY_TIMESTAMPS[0],
    DAILY_TIMESTAMPS.to_period("M"),
    pd.interval_range(0, 3),
    pd.MultiIndex.from_arrays([["a", "a", None], DAILY_TIMESTAMPS], names=["who", None]),
]


def assert_results_equal(actual, expected):
    assert type(actual) is type(expected)
    for field in fields(expected):
        actual_value = getattr(actual, field.name)
        expected_value = getattr(expected, field.name)
        if field.name == "retraining":
            np.testing.assert_equal(vars(actual_value), vars(expected_value))
        elif field.name == "errors":
            np.testing.assert_equal(actual_value, expected_value)
        else:
            assert (type(actual_value), getattr(actual_value, "dtype", None)) == (
                type(expected_value),
                getattr(expected_value, "dtype", None),
            )
            np.testing.assert_array_equal(actual_value, expected_value)


@pytest.mark.parametrize("result_name", RESULT_NAMES)
def test_every_result_round_trips(result_name, tmp_path):
    result = make_results(3)[result_name]
    result.save(tmp_path / "result")
    assert [path.name for path in tmp_path.iterdir()] == ["result"]
    assert_results_equal(type(result).load(tmp_path / "result"), result)


@pytest.mark.parametrize("index", INDEXES, ids=lambda index: str(index.dtype))
def test_any_index_round_trips(index, tmp_path):
    replace(make_results()["split"][:3], index=index).save(tmp_path / "result")
    pd.testing.assert_index_equal(load(tmp_path / "result").index, index, exact=True)


def test_object_feature_values_keep_types_after_round_trip(tmp_path):
    entries = [
        1,
        True,
        1.0,
        "1",
        None,
        np.inf,
        pd.Interval(0.5, 2.0),
        pd.Period("2020-01"),
        b"x",
        [1, "a"],
        datetime.datetime(2020, 1, 1, 1),
        datetime.timedelta(1, 2),
        DAILY_TIMESTAMPS[0],
        pd.Timedelta(1, "ns"),
        2**70,
    ]
    values = np.fromiter(entries, object).reshape(5, 3)
    replace(make_results(3)["attributions"][:5], feature_values=values).save(tmp_path / "result")
    assert list(map(repr, load(tmp_path / "result").feature_values.flat)) == list(
        map(repr, entries)
    )


@pytest.mark.parametrize(
    "path",
    sorted(VERSION_1_DIRECTORY.parent.glob("version_*/*.npz")),
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_files_of_every_format_version_load_with_stored_values(path):
    result = load(path)
    expected_csv = path.with_suffix(".csv").read_text()
    assert list((result[0] if isinstance(result, dict) else result).feature_names) == SPECIAL_NAMES
    columns = expected_csv.partition("\n")[0].split(",")[result.to_frame().index.nlevels :]
    actual = result.to_frame()[[name for name in columns if name in result.to_frame()]]
    assert actual.to_csv(float_format="%.9g", lineterminator="\n") == expected_csv


def test_version_1_ranking_loads_with_conservative_defaults():
    ranking = load(VERSION_1_DIRECTORY / "ranking.npz")
    assert not ranking.sign_verified.any()
    assert np.isnan([ranking.low, ranking.feature_values]).all()
    lower_rank, upper_rank = np.moveaxis(ranking.rank_interval, 2, 0)
    np.testing.assert_array_equal(np.where(ranking.ranks, lower_rank, 0), ranking.ranks)
    np.testing.assert_array_equal(upper_rank, np.where(ranking.ranks, ranking.ranks, 3))
    assert ranking.plot().ax_.patches


def write_modified_ranking(path, **overrides):
    """Write the version 1 ranking to `path`, with header fields or arrays overridden."""
    with np.load(VERSION_1_DIRECTORY / "ranking.npz") as arrays:
        contents = dict(arrays)
    header = json.loads(contents["header"].tobytes()) | overrides.pop("header", {})
    np.savez(
        path,
        **contents | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)} | overrides,
    )
    return path


def test_load_rejects_newer_invalid_and_pickled_files(tmp_path):
    path = tmp_path / "result.npz"
    with pytest.raises(ValueError, match=r"version 99 .* Upgrade"):
        load(write_modified_ranking(path, header={"version": 99}))
    with pytest.raises(ValueError, match="damaged"):
        load(write_modified_ranking(path, header={"fields": {}}))
    with pytest.raises(ValueError, match="damaged"):
        load(write_modified_ranking(path, array0=np.array([object()])))
    with pytest.raises(ValueError, match="holds a Ranking, not"):
        Attributions.load(write_modified_ranking(path))
    path.write_bytes(pickle.dumps([1]))
    with pytest.raises(ValueError, match="not a saved result"):
        load(path)


def test_truncated_or_corrupted_file_raises_or_loads_unchanged(tmp_path):
    file_bytes = (VERSION_1_DIRECTORY / "ranking.npz").read_bytes()
    expected = Ranking.load(VERSION_1_DIRECTORY / "ranking.npz")
    error_messages = []
    for offset in range(0, len(file_bytes), 23):
        for corrupted_bytes in (
            file_bytes[:offset],
            file_bytes[:offset] + bytes([file_bytes[offset] ^ 0x11]) + file_bytes[offset + 1 :],
        ):
            (tmp_path / "result").write_bytes(corrupted_bytes)
            try:
                assert_results_equal(load(tmp_path / "result"), expected)
            except ValueError as error:
                error_messages.append(str(error))
    assert len(error_messages) > len(file_bytes) / 23
    assert all("damaged" in message for message in error_messages)


def test_failed_save_preserves_existing_file(tmp_path, monkeypatch):
    def fail_write(file, **arrays):
        file.write(b"half")
        raise OSError("disk full")

    (tmp_path / "result").write_text("old")
    monkeypatch.setattr(np, "savez", fail_write)
    with pytest.raises(OSError, match="disk full"):
        make_results()["ranking"].save(tmp_path / "result")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_estimators_pickled_by_release_0_1_return_released_outputs():
    fixture = pickle.loads((VERSION_1_DIRECTORY / "estimators.pickle").read_bytes())
    X = make_people_frame(60)[0]
    y = np.array(fixture["y"])
    result = fixture["explainer"].explain(X)
    np.testing.assert_allclose(result.member_values, fixture["member_values"], atol=1e-12)
    np.testing.assert_array_equal(result.uncertain, fixture["uncertain"])
    np.testing.assert_array_equal(fixture["ranker"].transform(X), fixture["ranks"])
    assert fixture["scorer"](fixture["explainer"], X, y) == pytest.approx(result.stability)
    assert fixture["refit"]({"mean_test_r2": [0, 0], "mean_test_stability": [0, 1]}) == 1


def add_extension_dtypes(X):
    return X.astype({"town": "category", "age": "Int16"}).assign(
        day=DAILY_TIMESTAMPS[0].tz_localize("UTC")
    )


@pytest.mark.parametrize("estimator_class", [ExplanationUncertainty, StableRanker])
@pytest.mark.parametrize(
    ("model", "container"),
    [
        (add_encoder(XGBClassifier(n_estimators=3)), add_extension_dtypes),
        (add_encoder(LogisticRegression()), lambda X: pl.from_pandas(X.fillna({"job": "none"}))),
        (None, add_extension_dtypes),
    ],
    ids=["xgboost", "polars", "default"],
)
def test_fitted_estimators_round_trip_through_joblib_and_skops(
    estimator_class, model, container, tmp_path
):
    X, y = make_people_frame(100)
    X = container(X)
    estimator = estimator_class(
        UncertainEnsembleClassifier(model, n_estimators=2), background=X[:9]
    ).fit(X, y)
    joblib.dump(estimator, tmp_path / "joblib")
    skops_bytes = skops.io.dumps(estimator)
    for restored_estimator in (
        joblib.load(tmp_path / "joblib"),
        skops.io.loads(skops_bytes, skops.io.get_untrusted_types(data=skops_bytes)),
    ):
        assert restored_estimator.background_.equals(X[:9])
        np.testing.assert_array_equal(
            restored_estimator.explain(X[:5]).values, estimator.explain(X[:5]).values
        )


EXTENSION_INDEXES = release_882ceb2.INDEXES | {
    "offset with another zone's name": release_882ceb2.TIMESTAMPS.tz_convert(
        datetime.timezone(datetime.timedelta(hours=10), "EST")
    ),
    "arrow strings": pd.Index(["a", None, "c"], dtype=pd.ArrowDtype(pa.string())),
    "arrow timestamps": pd.Index(
        release_882ceb2.TIMESTAMPS, dtype=pd.ArrowDtype(pa.timestamp("ms", "+02:00"))
    ),
}


@pytest.mark.parametrize("name", EXTENSION_INDEXES)
def test_time_zones_and_arrow_types_round_trip_in_results_and_estimators(name, tmp_path):
    index = EXTENSION_INDEXES[name]
    X = pd.DataFrame({"a": [0.0, 1, 2], "b": index.array}, index)
    estimator = ExplanationUncertainty([ColumnARegressor()], background=X).fit(X, X.a)
    restored_estimator = pickle.loads(pickle.dumps(estimator))
    restored_estimator.explain(X).save(tmp_path / "result")
    for actual in (
        load(tmp_path / "result").index,
        restored_estimator.background_.index,
        restored_estimator.background_.b,
    ):
        assert list(map(str, actual)) == list(map(str, index))
        assert actual.dtype == index.dtype or name.startswith("dateutil")


class ColumnARegressor(RegressorMixin, BaseEstimator):
    """Predicts the value of column "a"."""

    def fit(self, X, y):
        self.fitted_ = True
        return self

    def predict(self, X):
        return X.a.to_numpy()


@pytest.mark.parametrize("name", release_882ceb2.INDEXES)
def test_index_saved_but_not_loadable_at_882ceb2_loads(name):
    actual = load(release_882ceb2.FIXTURE_DIRECTORY / f"{name}.npz").index
    expected = release_882ceb2.INDEXES[name]
    if name == "named_offset":  # the file does not store the UTC offset
        expected = expected.tz_convert("UTC")
    assert list(map(str, actual)) == list(map(str, expected))
    assert actual.dtype == expected.dtype or name.startswith("dateutil")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.filterwarnings("ignore:X does not have valid feature names", "ignore:.*max_evaluat")
@pytest.mark.parametrize(
    "path", sorted(release_882ceb2.FIXTURE_DIRECTORY.glob("*.gz")), ids=lambda path: path.name
)
def test_estimator_pickled_at_882ceb2_returns_released_outputs(path):
    name = path.name.partition(".")[0]
    if name.endswith("net"):
        pytest.importorskip("torch")
    estimator = pickle.loads(gzip.decompress(path.read_bytes()))
    X, y = release_882ceb2.make_case_data(name)
    values, standard_error = release_882ceb2.compute_outputs(estimator, X)
    with np.load(release_882ceb2.FIXTURE_DIRECTORY / "answers.npz") as expected:
        tolerance = 1e-6 + 4 * np.hypot(standard_error, expected[f"{name}_error"])
        assert (np.abs(values - expected[name]) <= tolerance).all()
    assert release_882ceb2.compute_outputs(clone(estimator).fit(X, y), X)[0].shape == values.shape


def test_load_rejects_flipped_bit_in_any_array_header(tmp_path):
    make_results()["attributions"].save(tmp_path / "result")
    file_bytes = (tmp_path / "result").read_bytes()
    for match in re.finditer(b"\x93NUMPY", file_bytes):
        offset = match.start() + 8  # the .npy header's length field
        (tmp_path / "result").write_bytes(
            file_bytes[:offset] + bytes([file_bytes[offset] ^ 16]) + file_bytes[offset + 1 :]
        )
        with pytest.raises(ValueError, match="damaged"):
            load(tmp_path / "result")


def test_missing_value_sentinels_in_object_index_round_trip(tmp_path):
    index = pd.Index([pd.NA, pd.NaT, "NaT"], dtype=object)
    replace(make_results()["split"][:3], index=index).save(tmp_path / "result")
    assert list(map(repr, load(tmp_path / "result").index)) == list(map(repr, index))


SPECIAL_DTYPE_COLUMNS = {name: index.array for name, index in EXTENSION_INDEXES.items()} | {
    "python strings": pd.array(["a", None, "c"], "string[python]"),
    "float16": np.array([0.5, np.nan, 2], np.float16),
    "missing markers": pd.array([pd.NA, pd.NaT, "a"], dtype=object),
    "ordered dictionary": pd.array(
        ["b", None, "a"], pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string(), ordered=True))
    ),
    "unnamed tzoffset": release_882ceb2.TIMESTAMPS.tz_convert(tz.tzoffset(None, -3600)).array,
}


@pytest.mark.parametrize("name", SPECIAL_DTYPE_COLUMNS)
def test_counterfactual_rows_of_any_dtype_round_trip(name, tmp_path):
    X = pd.DataFrame({"a": [0.0, 1, 2], "b": SPECIAL_DTYPE_COLUMNS[name]})
    explainer = ExplanationUncertainty([ColumnARegressor()]).fit(X, X.a)
    result = explainer.counterfactuals(X[1:], goal=(1.5, None), data=X)
    result.save(tmp_path / "result")
    for restored_result in (load(tmp_path / "result"), pickle.loads(pickle.dumps(result))):
        assert restored_result.rows.dtypes.equals(X.dtypes)
        assert list(map(str, restored_result.rows.b)) == list(map(str, X.b[1:]))
