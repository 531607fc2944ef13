import numpy as np
import pandas as pd
import polars as pl
import pytest
from lightgbm import LGBMRegressor
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from sklearn_uxai import ExplanationUncertainty, UncertainEnsembleClassifier
from tests.datasets import add_encoder, make_numeric_data, make_people_frame
from tests.ranking.scenarios import FunctionRegressor
from tests.reference import explain_model

CONVERTERS = {
    "categories": lambda X: X.astype({"job": "category", "town": "category"}),
    "objects": lambda X: X.astype(object),
    "nullable": lambda X: X.convert_dtypes(),
    "arrow": lambda X: X.convert_dtypes(dtype_backend="pyarrow"),
    "duplicate index": lambda X: X.set_axis([0] * len(X)),
    "multi-index": lambda X: X.set_index([X.town, X.age]),
    "integer names": lambda X: X.set_axis([7, 3, 5, 1], axis=1),
    "polars": pl.from_pandas,
    "polars categories": lambda X: pl.from_pandas(X).cast({"job": pl.Categorical}),
    "object array": lambda X: X.to_numpy(),
    "list": lambda X: X.to_numpy().tolist(),
}


def make_default_explainer(**options):
    model = UncertainEnsembleClassifier(n_estimators=2)
    return ExplanationUncertainty(model, random_state=0, **{"background": 20} | options)


@pytest.fixture(scope="module")
def reference_case():
    """A pandas frame, its labels, an explainer fitted on them, and the frame's attributions."""
    X, y = make_people_frame(120)
    explainer = make_default_explainer().fit(X, y)
    return X, y, explainer, explainer.explain(X)


@pytest.mark.parametrize("input_format", CONVERTERS)
def test_every_input_format_gives_identical_attributions(reference_case, input_format):
    X, y, _, expected = reference_case
    X = CONVERTERS[input_format](X)
    result = make_default_explainer().fit(X, y).explain(X)
    assert result.method == "tree_exact"
    np.testing.assert_array_equal(result.member_values, expected.member_values)
    assert not result.novel.any()


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize(
    "input_format", [input_format for input_format in CONVERTERS if input_format != "integer names"]
)
def test_transform_accepts_a_different_input_format_than_fit(reference_case, input_format):
    X, _, explainer, expected = reference_case
    np.testing.assert_array_equal(explainer.transform(CONVERTERS[input_format](X)), expected.values)


@pytest.mark.parametrize("background", [20, "mean"])
@pytest.mark.parametrize("input_format", ["categories", "objects", "duplicate index", "polars"])
def test_black_box_pipeline_on_a_frame_matches_the_decomposed_pipeline(
    people_dataset, input_format, background
):
    X, y = people_dataset
    X = X.fillna({"job": "none"})
    model = make_pipeline(FunctionTransformer(lambda X: X), add_encoder(GaussianNB()))
    explainer = ExplanationUncertainty([model], background=background, random_state=0)
    result = explainer.fit(CONVERTERS[input_format](X), y).explain(CONVERTERS[input_format](X[:9]))
    expected = explainer.set_params(estimator=[model[-1]]).fit(X, y).explain(X[:9])
    np.testing.assert_allclose(result.values, expected.values, atol=1e-12)


def test_masked_rows_keep_the_training_dtypes():
    X, y = make_people_frame()
    X = X.astype({"job": "category", "age": "Int16", "hours": "float32"}).assign(
        since=pd.date_range("2020-01-01", periods=300, tz="Europe/Paris"), flag=X.age > 40
    )

    def check_dtypes_and_encode(rows):
        pd.testing.assert_series_equal(rows.dtypes, X.dtypes)
        return np.c_[rows.age.to_numpy(float), rows.since.dt.month, rows.flag]

    model = make_pipeline(FunctionTransformer(check_dtypes_and_encode), GaussianNB())
    result = ExplanationUncertainty([model]).fit(X, y).explain(X[:5])
    assert result.values[:, [0, 4, 5]].all()
    np.testing.assert_allclose(result.values[:, 1:4], 0, atol=1e-15)


def test_default_model_accepts_datetime_boolean_and_empty_columns():
    X, y = make_people_frame(120)
    X = X.assign(
        since=pd.date_range("2020-01-01", periods=120).where(X.age > 25),
        flag=(X.age > 40).astype("boolean").where(X.age < 65),
        constant=1,
        empty=np.nan,
        code=[f"c{i}" for i in range(120)],
    )
    result = make_default_explainer().fit(X, y).explain(X)
    np.testing.assert_allclose(result.base_values + result.values.sum(axis=1), result.predictions)
    assert not result.values[:, [6, 7]].any()


def test_sparse_and_dense_input_give_equal_attributions():
    X, y = make_numeric_data(n_features=25)
    X *= np.abs(X) > 1
    for model in (
        [LogisticRegression()],
        [make_pipeline(PCA(3, svd_solver="arpack"), GaussianNB())],
    ):
        explainer = ExplanationUncertainty(model, background=X[:30], random_state=0)
        expected = explainer.fit(X, y).transform(X[:5])
        actual = explainer.fit(sparse.csr_array(X), y).transform(sparse.csr_array(X[:5]))
        np.testing.assert_allclose(actual, expected, atol=1e-8)


def test_read_only_non_contiguous_input_matches_a_writable_copy():
    X, y = make_numeric_data()
    X = np.asfortranarray(X)[::2]
    X.flags.writeable = False
    model = FrozenEstimator(GaussianNB().fit(X, y[::2]))
    actual = ExplanationUncertainty(model, random_state=0).fit(X).transform(X[:5])
    expected = ExplanationUncertainty(model, random_state=0).fit(X.copy()).transform(X[:5].copy())
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_novel_flags_unseen_categories_out_of_range_values_and_new_missing_values(reference_case):
    X, _, explainer, _ = reference_case
    rows = X[:5].astype({"age": float})
    rows.iloc[1, 1] = "diver"
    rows.iloc[2, 0] = 200
    rows.iloc[3, 0] = np.nan
    rows.iloc[4, 2] = np.nan
    assert list(explainer.explain(rows).novel) == [False, True, True, True, False]


@pytest.mark.parametrize(
    ("make_invalid", "error_type", "message"),
    [
        (lambda X: X.iloc[:, ::-1], ValueError, "same order"),
        (lambda X: X.drop(columns="age"), ValueError, "yet now missing:\n- age"),
        (lambda X: X.iloc[:, :0], ValueError, "0 feature"),
        (lambda X: X.iloc[0], ValueError, "Reshape your data"),
        (lambda X: X.assign(age="old"), ValueError, "'age' held numbers"),
        (lambda X: X.set_axis(list("aabc"), axis=1), ValueError, "must be unique"),
        (lambda X: pl.from_pandas(X).lazy(), TypeError, "Collect it"),
    ],
)
def test_invalid_rows_raise_a_descriptive_error(reference_case, make_invalid, error_type, message):
    X, _, explainer, _ = reference_case
    with pytest.raises(error_type, match=message):
        explainer.explain(make_invalid(X))


def test_reordered_integer_column_names_raise():
    X, y = make_numeric_data()
    explainer = ExplanationUncertainty([GaussianNB()]).fit(pd.DataFrame(X), y)
    with pytest.raises(ValueError, match=r"were \[0, 1, 2, 3, 4\] in fit"):
        explainer.explain(pd.DataFrame(X).iloc[:, ::-1])


@pytest.mark.parametrize("input_format", ["polars", "categories", "list"])
def test_parallel_transform_matches_serial_for_one_row_and_many_rows(reference_case, input_format):
    X, y, _, expected = reference_case
    explainer = make_default_explainer(n_jobs=2).fit(CONVERTERS[input_format](X), y)
    for n_rows in (1, 120):
        np.testing.assert_array_equal(
            explainer.transform(CONVERTERS[input_format](X[:n_rows])), expected.values[:n_rows]
        )


def test_polars_rows_are_not_cast_lossily_to_the_training_dtypes():
    X = pl.DataFrame(
        {"flag": [True, False] * 20, "kind": pl.Series(list("ab") * 20, dtype=pl.Enum(["a", "b"]))}
    )
    model = FunctionRegressor(
        lambda X: (
            X["flag"].cast(float) * (1 + (X["kind"].cast(str) == "new").cast(int))
        ).to_numpy()
    ).fit()
    result = explain_model(model, pl.DataFrame({"flag": [0.3], "kind": ["new"]}), X)
    assert (result.predictions, result.novel) == (0.6, True)


def multiply_size_by_store_digit_count(X):
    digit_counts = np.char.str_len(X["store"].to_numpy().astype(str))
    return (digit_counts * X["size"].to_numpy())[:, None]


@pytest.mark.parametrize(
    ("library", "cast_column"),
    [
        (pl, lambda X: X.cast({"store": pl.Int32})),
        (pl, lambda X: X.cast({"store": pl.UInt64})),
        (pd, lambda X: X.astype({"store": "uint64"})),
    ],
)
def test_integer_columns_of_a_different_width_stay_integers(library, cast_column):
    X = library.DataFrame({"store": np.arange(30) * 7, "size": np.arange(30) % 4.0})
    model = make_pipeline(FunctionTransformer(multiply_size_by_store_digit_count), Ridge()).fit(
        X, np.arange(30)
    )
    expected = explain_model(model, X[-3:], X).values
    np.testing.assert_allclose(explain_model(model, cast_column(X[-3:]), X).values, expected)


def extract_utc_hour_and_size(X):
    return np.column_stack([X["at"].dt.tz_convert("UTC").dt.hour, X["size"]])


@pytest.mark.parametrize(
    "convert_rows",
    [lambda X: X.assign(at=X["at"].dt.tz_convert("Asia/Tokyo")), lambda X: X.iloc[0].to_frame().T],
    ids=["time zone", "transposed"],
)
@pytest.mark.parametrize(
    "model", [None, make_pipeline(FunctionTransformer(extract_utc_hour_and_size), GaussianNB())]
)
def test_equivalent_datetime_representations_give_equal_attributions(model, convert_rows):
    X = pd.DataFrame({"at": pd.date_range("2024", periods=40, freq="h", tz="UTC"), "size": 1.5})
    X["size"] *= np.arange(40) % 3
    ensemble = UncertainEnsembleClassifier(model, n_estimators=2)
    explainer = ExplanationUncertainty(ensemble).fit(X, np.arange(40) > 20)
    np.testing.assert_allclose(
        explainer.transform(convert_rows(X[5:6])), explainer.transform(X[5:6])
    )


@pytest.mark.parametrize("dtype", ["date32[pyarrow]", "date64[pyarrow]"])
def test_arrow_dates_with_a_missing_value_match_numpy_datetimes(dtype):
    X = pd.DataFrame({"day": [*pd.date_range("2024", periods=39), pd.NaT]})
    ensemble = UncertainEnsembleClassifier(n_estimators=2)
    explainer = ExplanationUncertainty(ensemble, random_state=0)
    y = np.arange(40) > 20
    X_arrow = X.astype(dtype)
    actual = explainer.fit(X_arrow, y).transform(X_arrow)
    expected = explainer.fit(X, y).transform(X)
    np.testing.assert_array_equal(actual, expected)


def test_numeric_column_that_holds_only_none_is_missing():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 2)), columns=["a", "b"])
    model = FrozenEstimator(LGBMRegressor(n_estimators=3, verbose=-1).fit(X, X.a + X.b))
    explainer = ExplanationUncertainty(model).fit(X)
    expected = explainer.transform(X[:3].assign(a=np.nan))
    assert_array_equal(explainer.transform(X[:3].assign(a=None)), expected)
