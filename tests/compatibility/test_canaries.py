"""Searches the bytes of every artifact for canaries: unique marker values in the data.

No artifact may contain a value of a column that the model ignores, or a label of another row. The
only exception is `Counterfactuals`, which stores every column of the rows that it explains.
"""

import pickle
import re
import struct
import zipfile
from io import BytesIO

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import skrub
from catboost import CatBoostClassifier
from feature_engine.selection import DropFeatures
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import StackingClassifier, VotingClassifier
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.validation import validate_data

from sklearn_uxai import ExplanationUncertainty, StableRanker, StableSelector, load
from tests.marks import slow_param
from tests.reference import enumerate_shapley_values, make_output_function

ROW_COUNT = 120
EXPLAINED_INDEX = 40
ACCOUNT_OFFSET = 987_654_000


def make_customers():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "email": [f"mail{i:04d}@example.org" for i in range(ROW_COUNT)],
            "account": ACCOUNT_OFFSET + rng.permutation(ROW_COUNT),
            "a": rng.normal(size=ROW_COUNT),
            "b": rng.normal(size=ROW_COUNT),
        }
    )
    return X, (X.a + X.b + rng.normal(size=ROW_COUNT) / 2 > 0).to_numpy(int)


def find_canaries(content, prefix):
    """Return the row indices that follow `prefix`, in any encoding that pads ASCII with zeros."""
    return set(map(int, re.findall(prefix + rb"(\d{4})", content.replace(b"\0", b""))))


def has_account(content):
    accounts = range(ACCOUNT_OFFSET, ACCOUNT_OFFSET + ROW_COUNT)
    encodings = [
        struct.pack(struct_format, account)
        for account in accounts
        for struct_format in ("<q", "<d", ">d")
    ]
    return any(encoding in content for encoding in (*encodings, b"987654", b"987,654"))


def serialize_result(result, tmp_path):
    """Return the bytes of a result's file, its pickle and its HTML representation."""
    result.save(tmp_path / "result.npz")
    with zipfile.ZipFile(BytesIO((tmp_path / "result.npz").read_bytes())) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    return content + pickle.dumps(result) + result._repr_html_().encode()


def serialize_row_results(explainer, ranker, row, tmp_path):
    attributions = explainer.explain(row)
    ranking = ranker.explain(row)
    attributions.to_html(tmp_path / "report.html", ranking=ranking)
    results = [
        attributions,
        ranking,
        attributions.importance(),
        attributions.compare_means(),
        explainer.explain_loss(row, [1]),
        explainer.explain_interactions(row),
        explainer.evaluate(row),
        explainer.split_variance(row),
    ]
    if explainer.n_retrains:
        results += [attributions.compare(attributions), explainer.explain_out_of_bag(row)]
    contents = [serialize_result(result, tmp_path) for result in results]
    contents.append(attributions.to_frame().to_parquet(compression=None))
    return b"".join(contents) + (tmp_path / "report.html").read_bytes()


class ValidatingDropper(TransformerMixin, BaseEstimator):
    """Requires every column, and selects the last two by index."""

    def fit(self, X, y=None):
        validate_data(self, X, skip_check_array=True)
        return self

    def transform(self, X):
        return validate_data(self, X, reset=False, skip_check_array=True).iloc[:, 2:]


def add_classifier(*steps):
    return make_pipeline(*steps, LogisticRegression())


IGNORED_COLUMNS = ["email", "account"]
DROPPING_MODEL = add_classifier(skrub.DropCols(IGNORED_COLUMNS))
MODELS = {
    "DropCols": DROPPING_MODEL,
    "SelectCols": add_classifier(skrub.SelectCols(["a", "b"])),
    "TableVectorizer": add_classifier(
        skrub.TableVectorizer(specific_transformers=[(skrub.Drop(), IGNORED_COLUMNS)])
    ),
    "DropFeatures": add_classifier(DropFeatures(IGNORED_COLUMNS)),
    "after a cleaner": add_classifier(skrub.Cleaner(), skrub.DropCols(IGNORED_COLUMNS)),
    "inside a ColumnTransformer": add_classifier(
        make_column_transformer((skrub.DropCols(IGNORED_COLUMNS), slice(None)))
    ),
    "custom step": add_classifier(ValidatingDropper()),
    "after an opaque step": add_classifier(
        FunctionTransformer(pd.DataFrame.copy), skrub.DropCols(IGNORED_COLUMNS)
    ),
    "selector": add_classifier(
        make_column_transformer(("drop", ["email"]), remainder="passthrough"), SelectKBest(k=2)
    ),
    "ignored_features": CatBoostClassifier(
        iterations=5,
        cat_features=["email"],
        ignored_features=IGNORED_COLUMNS,
        verbose=0,
        thread_count=1,
        allow_writing_files=False,
    ),
    "search": GridSearchCV(DROPPING_MODEL, {"logisticregression__C": [1, 2]}, cv=2),
    "calibrator": CalibratedClassifierCV(DROPPING_MODEL, cv=2),
    "threshold": FixedThresholdClassifier(DROPPING_MODEL),
    "voting": VotingClassifier([("x", DROPPING_MODEL), ("y", DROPPING_MODEL)], voting="soft"),
    "stacking": StackingClassifier([("x", DROPPING_MODEL)], cv=2),
}


@pytest.mark.parametrize(("dtype", "n_retrains"), [slow_param("str", 4), ("category", 0)])
@pytest.mark.parametrize("model_name", MODELS)
def test_no_artifact_contains_an_ignored_column(model_name, dtype, n_retrains, tmp_path):
    X, y = make_customers()
    X = X.astype({"email": dtype})
    model = MODELS[model_name]
    model = (model.copy() if model_name == "ignored_features" else clone(model)).fit(X, y)
    options = {"n_retrains": n_retrains, "background": "all", "random_state": 0}
    explainer = ExplanationUncertainty(FrozenEstimator(model), **options).fit(X, y)
    ranker = StableRanker(FrozenEstimator(model), k=1, **options).fit(X, y)
    row = X[EXPLAINED_INDEX : EXPLAINED_INDEX + 1]
    content = pickle.dumps([explainer, ranker])
    content += serialize_row_results(explainer, ranker, row, tmp_path)
    assert not find_canaries(content, b"mail")
    assert not has_account(content)
    expected = enumerate_shapley_values(make_output_function(model), row, X)
    restored_explainer = pickle.loads(pickle.dumps(explainer))
    np.testing.assert_allclose(restored_explainer.transform(row), expected, atol=1e-9)
    counterfactuals = explainer.counterfactuals(row, goal=1 - y[EXPLAINED_INDEX])
    assert find_canaries(serialize_result(counterfactuals, tmp_path), b"mail") == {EXPLAINED_INDEX}


def predict_from_identifiers(X):
    return X.email.str.len() + X.account


def test_canaries_are_detected_when_the_model_uses_their_columns():
    X, y = make_customers()
    explainer = ExplanationUncertainty(predict_from_identifiers).fit(X)
    assert len(find_canaries(pickle.dumps(explainer), b"mail")) == ROW_COUNT
    assert has_account(pickle.dumps(explainer))
    assert not find_canaries(pickle.dumps(StableSelector(DROPPING_MODEL).fit(X, y)), b"mail")


def test_explainer_of_a_pipeline_method_stores_no_ignored_column():
    X, y = make_customers()
    model = clone(DROPPING_MODEL).fit(X, y)
    explainer = ExplanationUncertainty(model.decision_function).fit(X)
    assert not find_canaries(pickle.dumps(explainer), b"mail")
    assert not has_account(pickle.dumps(explainer))


def test_user_background_stores_only_the_categories_in_its_rows():
    X, y = make_customers()
    X = X.astype({"email": "category"})
    explainer = ExplanationUncertainty([DROPPING_MODEL], background=X[:3]).fit(X, y)
    assert find_canaries(pickle.dumps(explainer), b"mail") == {0, 1, 2}


ARROW_STRING_TYPES = {
    "string": pa.string(),
    "large_string": pa.large_string(),
    "dictionary": pa.dictionary(pa.int32(), pa.string()),
}
LABEL_DTYPES = {
    **{name: pd.ArrowDtype(arrow_type) for name, arrow_type in ARROW_STRING_TYPES.items()},
    "str": "str",
    "object": object,
    "category": "category",
    "ordered category": pd.CategoricalDtype(ordered=True),
}


@pytest.mark.parametrize("dtype_name", LABEL_DTYPES)
def test_single_row_artifacts_contain_no_label_of_another_row(dtype_name, tmp_path):
    X, y = make_customers()
    dtype = LABEL_DTYPES[dtype_name]
    X = X.astype({"email": dtype})
    X.index = pd.Index([f"row{i:04d}" for i in range(ROW_COUNT)], dtype=dtype)
    model = FrozenEstimator(add_classifier(ValidatingDropper()).fit(X, y))
    explainer = ExplanationUncertainty(model).fit(X)
    row = X[EXPLAINED_INDEX : EXPLAINED_INDEX + 1]
    content = serialize_row_results(explainer, StableRanker(model, k=1).fit(X), row, tmp_path)
    content += serialize_result(explainer.explain(X)[EXPLAINED_INDEX], tmp_path)
    content += serialize_result(explainer.counterfactuals(X, goal=1)[EXPLAINED_INDEX], tmp_path)
    content += serialize_result(explainer.counterfactuals(row, goal=1), tmp_path)
    assert find_canaries(content, b"row") == find_canaries(content, b"mail") == {EXPLAINED_INDEX}
    assert load(tmp_path / "result.npz").rows.email.tolist() == row.email.tolist()


@pytest.mark.parametrize("dtype_name", ["String", "Categorical", "Enum"])
def test_single_row_polars_counterfactuals_contain_no_label_of_another_row(dtype_name, tmp_path):
    frame, y = make_customers()
    dtype = pl.Enum(list(frame.email)) if dtype_name == "Enum" else getattr(pl, dtype_name)
    X = pl.from_pandas(frame).cast({"email": dtype})
    explainer = ExplanationUncertainty([DROPPING_MODEL]).fit(X, y)
    assert not find_canaries(pickle.dumps(explainer), b"mail")
    counterfactuals = explainer.counterfactuals(X[EXPLAINED_INDEX : EXPLAINED_INDEX + 1], goal=1)
    assert find_canaries(serialize_result(counterfactuals, tmp_path), b"mail") == {EXPLAINED_INDEX}


def test_arrow_dictionary_column_stores_only_the_labels_in_use():
    frame, _ = make_customers()
    X = pa.Table.from_pandas(frame.astype({"email": "category"}))
    explainer = ExplanationUncertainty(lambda rows: np.asarray(rows["a"])).fit(X)
    counterfactuals = explainer.counterfactuals(X.slice(EXPLAINED_INDEX, 1), goal=(1, None))
    assert find_canaries(pickle.dumps(counterfactuals), b"mail") == {EXPLAINED_INDEX}


def predict_from_missing_email(X):
    return X.a.to_numpy() + 10 * X.email.isna().to_numpy()


def predict_from_email_out_of_distribution(X):
    outputs = X.a.to_numpy().copy()
    is_out_of_distribution = (X.b > X.a + 2).to_numpy()
    outputs[is_out_of_distribution] += (X.email[is_out_of_distribution] < "mail0060").to_numpy()
    return outputs


@pytest.mark.parametrize(
    "function", [predict_from_missing_email, predict_from_email_out_of_distribution]
)
def test_column_that_affects_no_training_prediction_is_retained_if_the_model_uses_it(function):
    X, _ = make_customers()
    X = X.assign(b=X.a)
    background = X[:80].assign(email=X.email[:80].where(X.a[:80] < 1))
    rows = X.nsmallest(2, "a")
    actual = ExplanationUncertainty(function, background=background).fit(X).transform(rows)
    np.testing.assert_allclose(
        actual, enumerate_shapley_values(function, rows, background), atol=1e-9
    )
    assert actual[:, 0].any()


def test_explainer_fitted_on_integers_with_an_ignored_column_accepts_float_rows():
    frame, y = make_customers()
    X = (frame[["account", "a", "b"]].to_numpy() * 9).astype(int)
    model = add_classifier(SelectKBest(k=2)).fit(X, y)
    rows = X[:2] + 0.5
    actual = ExplanationUncertainty(FrozenEstimator(model)).fit(X).transform(rows)
    np.testing.assert_allclose(
        actual, enumerate_shapley_values(make_output_function(model), rows, X), atol=1e-9
    )
