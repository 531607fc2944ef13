import numpy as np
import pandas as pd
import pytest
from sklearn import preprocessing
from sklearn.base import clone
from sklearn.compose import ColumnTransformer, make_column_selector, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.impute import KNNImputer, MissingIndicator, SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import Pipeline, make_pipeline
from xgboost import XGBClassifier

from sklearn_uxai import ExplanationUncertainty, UncertainEnsembleClassifier
from sklearn_uxai._models import pipelines
from tests.datasets import add_encoder, make_numeric_data
from tests.reference import (
    assert_efficient,
    assert_exact,
    enumerate_shapley_values,
    explain_model,
    make_output_function,
)

XGBOOST_MODEL = XGBClassifier(n_estimators=8)


@pytest.mark.parametrize(
    "step",
    [
        preprocessing.StandardScaler(),
        preprocessing.QuantileTransformer(n_quantiles=20),
        preprocessing.PowerTransformer(),
        preprocessing.SplineTransformer(),
        preprocessing.KBinsDiscretizer(3, strategy="uniform"),
        preprocessing.FunctionTransformer(np.tanh),
        SelectKBest(k=3),
        make_pipeline(preprocessing.MinMaxScaler(), preprocessing.Binarizer(threshold=0.5)),
        make_column_transformer(
            (preprocessing.RobustScaler(), slice(3, 5)), ("drop", [0]), remainder="passthrough"
        ),
        make_column_transformer(
            (preprocessing.MaxAbsScaler(), [-1, 0]), (preprocessing.PolynomialFeatures(), [0])
        ),
        make_column_transformer(
            (preprocessing.TargetEncoder(), [False, True, False, False, False])
        ),
        "passthrough",
    ],
    ids=lambda step: type(step).__name__,
)
def test_column_wise_steps_use_the_exact_tree_method(step):
    X, y = make_numeric_data("multiclass")
    model = clone(Pipeline([("step", step), ("model", XGBOOST_MODEL)])).fit(X, y)
    assert_exact(model, X[:4], X[4:16], "tree_exact")


@pytest.mark.parametrize(
    "step",
    [
        PCA(2),
        preprocessing.Normalizer(),
        preprocessing.PolynomialFeatures(),
        KNNImputer(),
        preprocessing.FunctionTransformer(lambda X: X[:, ::-1]),
        make_column_transformer((PCA(1), [0, 1]), remainder="passthrough"),
    ],
    ids=lambda step: type(step).__name__,
)
def test_steps_that_combine_columns_are_explained_on_the_input_features(step):
    X, y = make_numeric_data(n_features=3)
    model = clone(make_pipeline(preprocessing.StandardScaler(), step, LogisticRegression())).fit(
        X, y
    )
    assert_exact(model, X[:4], X[4:16], "exact")


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (XGBOOST_MODEL, "tree_exact"),
        (LogisticRegression(), "linear_exact"),
        (GaussianNB(), "exact"),
    ],
)
def test_pipeline_with_strings_and_missing_values_equals_enumeration(people_dataset, model, method):
    X, y = people_dataset
    assert_exact(add_encoder(clone(model)).fit(X, y == "rich"), X[:8], X[8:28], method)


def test_xgboost_on_sparse_encoder_output_equals_enumeration(people_dataset):
    X, y = people_dataset
    model = add_encoder(clone(XGBOOST_MODEL), sparse_threshold=1).fit(X, y == "rich")
    assert model[0].sparse_output_
    assert_exact(model, X[:8], X[8:28], "tree_exact")


@pytest.mark.parametrize(
    "encoder",
    [
        preprocessing.OneHotEncoder(drop="first", sparse_output=False),
        preprocessing.OneHotEncoder(drop="if_binary", max_categories=2, sparse_output=False),
        preprocessing.OneHotEncoder(min_frequency=70, sparse_output=False),
        preprocessing.OrdinalEncoder(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_encoder_options_with_pandas_output_equal_enumeration(people_dataset, encoder):
    X, y = people_dataset
    column_transformer = ColumnTransformer(
        [
            ("labels", encoder, make_column_selector(dtype_exclude="number")),
            ("missing", MissingIndicator(), slice("hours", "hours")),
        ],
        remainder="passthrough",
    )
    model = clone(make_pipeline(column_transformer, XGBOOST_MODEL)).set_output(transform="pandas")
    assert_exact(model.fit(X, y == "rich"), X[:5], X[5:25], "tree_exact")


@pytest.mark.filterwarnings("ignore:Skipping features without any observed values")
@pytest.mark.parametrize("keep_empty_features", [False, True])
def test_imputer_with_an_all_missing_column_equals_enumeration(keep_empty_features):
    X, y = make_numeric_data(missing_fraction=0.1)
    X[:, 1] = np.nan
    imputer = SimpleImputer(keep_empty_features=keep_empty_features, add_indicator=True)
    assert_exact(
        make_pipeline(imputer, clone(XGBOOST_MODEL)).fit(X, y), X[:5], X[5:25], "tree_exact"
    )


def test_columns_with_colliding_encoded_names_stay_separate_features():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.choice(["b", "c", None], 200), "a_b": rng.choice(["x", None], 200)})
    steps = SimpleImputer(strategy="constant", add_indicator=True), preprocessing.OneHotEncoder()
    model = make_pipeline(*steps, LogisticRegression()).fit(X, X.a == "b")
    assert_exact(model, X[:9], X[9:40], "linear_exact")
    assert list(explain_model(model, X[:9], X[9:40]).feature_names) == ["a", "a_b"]


def test_text_column_is_explained_as_one_feature(people_dataset):
    X, y = people_dataset
    X = X.assign(note=X.town + " " + X.job.fillna("idle"))[["note", "age"]]
    column_transformer = make_column_transformer(
        (CountVectorizer(), "note"), remainder="passthrough"
    )
    model = make_pipeline(column_transformer, clone(XGBOOST_MODEL)).fit(X, y == "rich")
    assert_exact(model, X[:5], X[5:25], "tree_exact")


def test_column_transformer_with_reordered_input_columns_equals_enumeration(people_dataset):
    X, y = people_dataset
    model = add_encoder(clone(XGBOOST_MODEL)).fit(X, y == "rich")
    X = X.iloc[:, ::-1]
    assert_exact(model, X[:8], X[9:10], "tree_exact")


def test_incorrect_column_mapping_falls_back_to_black_box_evaluation(monkeypatch):
    X, y = make_numeric_data()
    model = make_pipeline(preprocessing.StandardScaler(), clone(XGBOOST_MODEL)).fit(X, y)
    monkeypatch.setattr(
        pipelines, "_find_source_columns", lambda step, column_count: np.arange(column_count)[::-1]
    )
    assert_exact(model, X[:4], X[4:16], "exact")


def test_member_std_is_exact_when_members_have_different_encoded_column_counts(people_dataset):
    X, y = people_dataset
    X.iloc[:3, 1] = ["actor", "baker", "diver"]
    ensemble = UncertainEnsembleClassifier(
        add_encoder(XGBOOST_MODEL), n_estimators=4, random_state=0
    )
    members = ensemble.fit(X, y).estimators_
    assert len({member[-1].n_features_in_ for member in members}) > 1
    result = explain_model(ensemble, X[:4], X[4:20])
    expected_member_values = [
        enumerate_shapley_values(make_output_function(member), X[:4], X[4:20]) for member in members
    ]
    assert result.method == "tree_exact"
    np.testing.assert_allclose(
        result.member_std, np.std(expected_member_values, axis=0, ddof=1), atol=1e-6
    )


def test_pipeline_ending_in_an_ensemble_is_explained_per_member(people_dataset):
    X, y = people_dataset
    model = add_encoder(UncertainEnsembleClassifier(XGBOOST_MODEL, n_estimators=3))
    explainer = ExplanationUncertainty(model, background=20, random_state=0).fit(X, y)
    result = explainer.explain(X[:4])
    expected = enumerate_shapley_values(
        make_output_function(explainer.estimator_), X[:4], explainer.background_
    )
    assert (result.method, len(result.member_values)) == ("tree_exact", 3)
    np.testing.assert_allclose(result.values, expected, atol=1e-6)


def test_fitted_search_is_explained_through_its_best_estimator():
    X, y = make_numeric_data()
    search = GridSearchCV(XGBOOST_MODEL, {"max_depth": [1, 2]}, cv=2).fit(X, y)
    assert_exact(search, X[:4], X[4:16], "tree_exact")


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (XGBOOST_MODEL, "tree_exact"),
        (GaussianNB(), "exact"),
        (
            make_pipeline(
                make_column_transformer((PCA(1), [0, 3]), remainder="passthrough"), XGBOOST_MODEL
            ),
            "tree_exact",
        ),
    ],
)
def test_feature_group_is_explained_as_one_feature(model, method):
    X, y = make_numeric_data()
    model = clone(model).fit(X, y)
    feature_groups = {"late": [4, 2], "early": ["x0", 3]}
    result = explain_model(model, X[:4], X[4:16], feature_groups=feature_groups)
    assert (list(result.feature_names), result.method) == (["early", "x1", "late"], method)
    expected = enumerate_shapley_values(
        make_output_function(model), X[:4], X[4:16], column_to_feature=[0, 1, 2, 0, 2]
    )
    np.testing.assert_allclose(result.values, expected, atol=1e-6)
    sampled_result = explain_model(
        model, X[:4], X[4:16], feature_groups=feature_groups, explainer="sampling"
    )
    assert (
        np.abs(sampled_result.values - expected) < 4 * sampled_result.standard_error + 1e-6
    ).all()
    assert_efficient(sampled_result, result.predictions)


@pytest.mark.parametrize(
    ("feature_groups", "message"),
    [
        ({"g": ["wage"]}, "'wage', which is not a column"),
        ({"g": ["age"], "h": ["age"]}, "in two feature groups"),
        ({"g": []}, "has no columns"),
        ({"age": ["job", "town"]}, "name of a column outside it"),
    ],
)
def test_invalid_feature_groups_raise(people_dataset, feature_groups, message):
    model = FrozenEstimator(add_encoder(GaussianNB()).fit(*people_dataset))
    with pytest.raises(ValueError, match=message):
        ExplanationUncertainty(model, feature_groups=feature_groups).fit(people_dataset[0])


@pytest.mark.parametrize(
    "wrap_model", [lambda model: model, lambda model: [model, model]], ids=["ensemble", "list"]
)
def test_in_place_steps_change_neither_the_results_nor_the_input(wrap_model):
    X, y = make_numeric_data(missing_fraction=0.1)
    X_original = X.copy()
    outputs = []
    for copy in (True, False):
        model = make_pipeline(
            SimpleImputer(copy=copy), preprocessing.StandardScaler(copy=copy), LogisticRegression()
        )
        explainer = ExplanationUncertainty(wrap_model(model), background=9, random_state=0).fit(
            X, y
        )
        outputs.append((explainer.transform(X), explainer.predict_proba(X), explainer.background_))
    np.testing.assert_equal(*outputs)
    np.testing.assert_array_equal(X, X_original)


def test_fitted_steps_before_a_frozen_model_warn():
    X, y = make_numeric_data()
    model = make_pipeline(
        preprocessing.StandardScaler().fit(X), FrozenEstimator(GaussianNB().fit(X, y))
    )
    with pytest.warns(UserWarning, match="wrap all of it"):
        ExplanationUncertainty(model).fit(X)


def test_frozen_search_over_an_explainer_keeps_its_members():
    X, y = make_numeric_data()
    search = GridSearchCV(ExplanationUncertainty(GaussianNB()), {"background": [3]}, cv=2).fit(X, y)
    assert len(explain_model(search, X[:1], X[:3]).member_values) == 30


def test_mean_background_takes_the_mode_of_numerically_coded_categories():
    X, y = make_numeric_data()
    encoder = make_column_transformer((preprocessing.OneHotEncoder(), [1]), remainder="passthrough")
    explainer = ExplanationUncertainty(
        [make_pipeline(encoder, XGBOOST_MODEL)], background="mean"
    ).fit(X, y)
    np.testing.assert_allclose(explainer.background_[0, :2], [X[:, 0].mean(), 0])


class LogPipeline(Pipeline):
    def predict(self, X):
        return np.exp(super().predict(X))


class SquaringPipeline(Pipeline):
    def transform(self, X):
        return super().transform(X) ** 2

    def fit_transform(self, X, y=None):
        return self.fit(X).transform(X)


class ClippedRidge(Ridge):
    def predict(self, X):
        return np.maximum(super().predict(X), 0)


@pytest.mark.parametrize(
    "model",
    [
        LogPipeline([("scale", preprocessing.StandardScaler()), ("model", Ridge())]),
        make_pipeline(SquaringPipeline([("scale", preprocessing.StandardScaler())]), Ridge()),
        ClippedRidge(),
    ],
    ids=["predict", "transform", "only masked rows are clipped"],
)
def test_subclass_is_explained_through_its_overridden_methods(model):
    X = np.random.default_rng(0).normal(size=(300, 2))
    model = clone(model).fit(X, 5.5 + X.sum(axis=1))
    assert_exact(model, np.array([[-6.0, 4.0]]), X[:50], "exact")
