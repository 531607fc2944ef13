import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier
from joblib import parallel_config
from lightgbm import LGBMClassifier
from sklearn import config_context
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from xgboost import XGBClassifier

from sklearn_uxai import (
    ExplanationUncertainty,
    UncertainEnsembleClassifier,
    UncertainEnsembleRegressor,
)
from tests.datasets import add_encoder, make_numeric_data

SMALL_ENSEMBLE = {"n_estimators": 4, "random_state": 0}


def test_predictions_confidence_and_uncertainty_aggregate_member_probabilities():
    X, y = make_numeric_data("multiclass")
    ensemble = UncertainEnsembleClassifier(LogisticRegression(), **SMALL_ENSEMBLE).fit(X, y)
    member_probabilities = np.array([member.predict_proba(X) for member in ensemble.estimators_])
    mean_probabilities = member_probabilities.mean(axis=0)
    np.testing.assert_array_equal(ensemble.predict_members(X), member_probabilities)
    np.testing.assert_allclose(ensemble.predict_proba(X), mean_probabilities)
    np.testing.assert_array_equal(ensemble.predict(X), mean_probabilities.argmax(axis=1))
    np.testing.assert_allclose(
        ensemble.predict_confidence(X), mean_probabilities.max(axis=1) - 1 / 3
    )
    predicted_classes = mean_probabilities.argmax(axis=1)
    expected_variance = member_probabilities.var(axis=0, ddof=1)[
        np.arange(len(X)), predicted_classes
    ]
    np.testing.assert_allclose(ensemble.predict_uncertainty(X), expected_variance)


@pytest.mark.parametrize(("max_samples", "expected_row_count"), [(0.5, 150), (0.57, 171), (40, 40)])
@pytest.mark.parametrize("bootstrap", [False, True])
def test_members_are_fitted_on_their_subsamples_in_row_order(
    max_samples, expected_row_count, bootstrap
):
    X, y = make_numeric_data("regression")
    ensemble = UncertainEnsembleRegressor(
        LinearRegression(), max_samples=max_samples, bootstrap=bootstrap, **SMALL_ENSEMBLE
    )
    ensemble.fit(X, y)
    for member, rows in zip(ensemble.estimators_, ensemble.estimators_samples_, strict=True):
        assert len(rows) == expected_row_count
        assert (np.diff(rows) >= 0).all()
        np.testing.assert_allclose(member.coef_, LinearRegression().fit(X[rows], y[rows]).coef_)
    has_duplicates = any(
        len(set(rows)) < expected_row_count for rows in ensemble.estimators_samples_
    )
    assert has_duplicates == bootstrap


def test_subsamples_are_not_stratified():
    X, y = make_numeric_data()
    ensemble = UncertainEnsembleClassifier(DummyClassifier(), n_estimators=300, random_state=0)
    ensemble.fit(X, y)
    hypergeometric_variance = y.mean() * (1 - y.mean()) / 150 * (150 / 299)
    assert ensemble.predict_uncertainty(X[:1]) == pytest.approx(hypergeometric_variance, rel=0.25)


def test_probability_columns_stay_aligned_with_single_row_class():
    X = np.arange(41.0)[:, None]
    y = np.repeat(["b", "c", "a"], [1, 20, 20])
    ensemble = UncertainEnsembleClassifier(KNeighborsClassifier(1), random_state=0).fit(X, y)
    probabilities = ensemble.predict_members(X[[0, 40]])
    np.testing.assert_array_equal(probabilities, np.tile([[0, 1, 0], [1, 0, 0]], (30, 1, 1)))


@pytest.mark.parametrize("labels", [["no", "yes"], [-1, 7], [False, True], [2.0, 5.0]])
def test_xgboost_members_accept_any_label_type(labels):
    X, y = make_numeric_data()
    member = XGBClassifier(n_estimators=50, learning_rate=1, early_stopping_rounds=2)

    def fit_ensemble(y):
        validation_params = {"eval_set": [(X[150:], y[150:])], "verbose": False}
        ensemble = UncertainEnsembleClassifier(member, **SMALL_ENSEMBLE)
        return ensemble.fit(X[:150], y[:150], **validation_params)

    label_ensemble = fit_ensemble(np.array(labels)[y])
    code_ensemble = fit_ensemble(y)
    np.testing.assert_array_equal(
        label_ensemble.predict(X), np.array(labels)[code_ensemble.predict(X)]
    )


@pytest.mark.parametrize("labels", [["a", "b"], [1, 2]])
def test_class_weight_keys_refer_to_original_labels(labels):
    X, y = make_numeric_data()

    def fit_predict_proba(y, weights):
        member = make_pipeline(StandardScaler(), LogisticRegression(class_weight=weights))
        return UncertainEnsembleClassifier(member, **SMALL_ENSEMBLE).fit(X, y).predict_proba(X)

    np.testing.assert_allclose(
        fit_predict_proba(np.array(labels)[y], {labels[0]: 9}), fit_predict_proba(y, {0: 9})
    )
    with pytest.raises(ValueError, match=r"not among the classes|not in class_weight"):
        fit_predict_proba(np.array(labels)[y], {0: 9})


@pytest.mark.parametrize(
    "container",
    [np.asarray, list, lambda weights: pd.Series(weights, index=weights)],
    ids=["array", "list", "series"],
)
def test_sample_weight_is_indexed_by_each_member_subsample(container):
    X, y = make_numeric_data("regression")
    weights = np.random.default_rng(0).random(len(y))
    ensemble = UncertainEnsembleRegressor(DummyRegressor(), **SMALL_ENSEMBLE)
    ensemble.fit(X, y, sample_weight=container(weights))
    expected = [np.average(y[rows], weights=weights[rows]) for rows in ensemble.estimators_samples_]
    np.testing.assert_allclose(ensemble.predict_members(X[:1])[:, 0], expected)


@pytest.mark.parametrize("is_routing_enabled", [False, True])
@pytest.mark.parametrize("estimator_class", [UncertainEnsembleClassifier, ExplanationUncertainty])
def test_sample_weight_reaches_pipeline_members(is_routing_enabled, estimator_class):
    X, y = make_numeric_data()
    with config_context(enable_metadata_routing=is_routing_enabled):
        scaler = StandardScaler()
        model = DummyClassifier()
        if is_routing_enabled:
            scaler.set_fit_request(sample_weight=False)
            model.set_fit_request(sample_weight=True)
        estimator = estimator_class(make_pipeline(scaler, model), random_state=0)
        estimator.fit(X, y, sample_weight=1 + 8 * y)
    assert estimator.predict_proba(X[:1])[0, 1] == pytest.approx(3.6 / 4.2, abs=0.02)


@pytest.mark.parametrize("is_routing_enabled", [False, True])
def test_default_model_uses_sample_weight(is_routing_enabled):
    X, y = make_numeric_data()
    with config_context(enable_metadata_routing=is_routing_enabled):
        ensemble = UncertainEnsembleClassifier(n_estimators=2, random_state=0)
        ensemble.fit(X, y, sample_weight=y + 1e-9)
    assert ensemble.predict_proba(X)[:, 1].min() > 0.9


def test_unsupported_or_wrong_length_sample_weight_raises():
    X, y = make_numeric_data()
    with pytest.raises(TypeError, match="sample_weight"):
        UncertainEnsembleClassifier(KNeighborsClassifier()).fit(X, y, sample_weight=1 + y)
    with pytest.raises(ValueError, match="sample_weight has 150 entries, but X has 300"):
        UncertainEnsembleClassifier(LogisticRegression()).fit(X, y, sample_weight=np.ones(150))


def assert_complete_groups(ensemble, groups):
    for row_indices in ensemble.estimators_samples_:
        assert list(pd.Series(groups[row_indices]).value_counts()) == [5, 5, 5]


def test_subsamples_contain_complete_groups():
    X, y = make_numeric_data(n_rows=30)
    groups = np.tile(list("abcdef"), 5)
    ensemble = UncertainEnsembleClassifier(LogisticRegression(), **SMALL_ENSEMBLE)
    assert_complete_groups(ensemble.fit(X, y, groups=groups), groups)
    explainer = ExplanationUncertainty(LogisticRegression(), random_state=0)
    assert_complete_groups(explainer.fit(X, y, groups=groups).estimator_, groups)
    with config_context(enable_metadata_routing=True):
        for model in (ensemble, explainer):
            search = GridSearchCV(
                model, {"random_state": [0]}, cv=GroupKFold(2), error_score="raise"
            )
            best_estimator = search.fit(X, y, groups=groups).best_estimator_
            assert_complete_groups(getattr(best_estimator, "estimator_", best_estimator), groups)


@pytest.mark.parametrize(
    ("ensemble_class", "model", "task"),
    [
        (UncertainEnsembleClassifier, DecisionTreeClassifier(), "binary"),
        (UncertainEnsembleRegressor, LinearRegression(), "regression"),
    ],
)
def test_oob_weights_are_proportional_to_out_of_bag_scores(ensemble_class, model, task):
    X, y = make_numeric_data(task)
    ensemble = ensemble_class(model, weighting="oob", **SMALL_ENSEMBLE).fit(X, y)
    scores = np.array(
        [
            max(0, member.score(np.delete(X, rows, 0), np.delete(y, rows)))
            for member, rows in zip(ensemble.estimators_, ensemble.estimators_samples_, strict=True)
        ]
    )
    np.testing.assert_allclose(ensemble.weights_, scores / scores.sum())
    mean_prediction = ensemble.predict_proba(X) if task == "binary" else ensemble.predict(X)
    np.testing.assert_allclose(
        mean_prediction, np.average(ensemble.predict_members(X), axis=0, weights=scores)
    )


def test_oob_weighting_warns_and_is_uniform_without_positive_scores():
    with pytest.warns(UserWarning, match="weighted equally"):
        ensemble = UncertainEnsembleRegressor(
            DummyRegressor(), weighting="oob", **SMALL_ENSEMBLE
        ).fit(*make_numeric_data("regression"))
    assert list(ensemble.weights_) == [0.25] * 4


def test_uncertainty_threshold_approximates_tukey_fence_of_held_out_rows():
    X, y = make_numeric_data("regression", n_rows=2000)
    ensemble = UncertainEnsembleRegressor(DecisionTreeRegressor(), random_state=0)
    ensemble.fit(X[:1000], y[:1000])
    lower_quartile, upper_quartile = np.quantile(
        ensemble.predict_uncertainty(X[1000:]), [0.25, 0.75]
    )
    assert ensemble.uncertainty_fence_ == pytest.approx(
        upper_quartile + 1.5 * (upper_quartile - lower_quartile), rel=0.2
    )


def test_identical_members_warn_and_interval_over_data_raises():
    X, y = make_numeric_data()
    with pytest.warns(UserWarning, match="members are identical"):
        ensemble = UncertainEnsembleClassifier(
            LogisticRegression(), max_samples=1.0, **SMALL_ENSEMBLE
        ).fit(X, y)
    result = ExplanationUncertainty(FrozenEstimator(ensemble)).fit(X).explain(X[:3])
    assert np.isnan(result.stability)
    with pytest.raises(ValueError, match="saw every training row"):
        result.confidence_interval(over="data")


@pytest.mark.parametrize(
    "member",
    [
        make_pipeline(StandardScaler(), RandomForestClassifier(2, random_state=1)),
        CatBoostClassifier(3, verbose=0, allow_writing_files=False),
    ],
    ids=["pipeline", "catboost"],
)
def test_each_member_gets_distinct_seed(member):
    ensemble = UncertainEnsembleClassifier(member, max_samples=1.0, **SMALL_ENSEMBLE)
    ensemble.fit(*make_numeric_data())
    seeds = {
        value
        for fitted_member in ensemble.estimators_
        for name, value in fitted_member.get_params().items()
        if name.endswith("random_state")
    }
    assert len(seeds) == 4


@pytest.mark.parametrize("backend", ["threading", "loky"])
def test_fit_is_independent_of_n_jobs(backend):
    X, y = make_numeric_data()
    member = LGBMClassifier(n_estimators=5, subsample=0.5, subsample_freq=1, verbose=-1)
    expected = UncertainEnsembleClassifier(member, **SMALL_ENSEMBLE).fit(X, y).predict_members(X)
    with parallel_config(backend):
        ensemble = UncertainEnsembleClassifier(member, n_jobs=2, **SMALL_ENSEMBLE).fit(X, y)
        np.testing.assert_array_equal(ensemble.predict_members(X), expected)
    assert ensemble.estimators_[0].n_jobs is None


def test_members_select_string_columns_by_name(people_dataset):
    ensemble = UncertainEnsembleClassifier(add_encoder(LogisticRegression()), **SMALL_ENSEMBLE)
    assert ensemble.fit(*people_dataset).score(*people_dataset) > 0.75


def test_members_accept_text_input():
    texts = ["good fun", "bad dull"] * 20
    y = ["+", "-"] * 20
    ensemble = UncertainEnsembleClassifier(
        make_pipeline(CountVectorizer(), LogisticRegression()), **SMALL_ENSEMBLE
    )
    assert list(ensemble.fit(texts, y).predict(["dull", "fun"])) == ["-", "+"]


def test_members_without_predict_proba_use_majority_vote():
    X, y = make_numeric_data()
    ensemble = UncertainEnsembleClassifier(SVC(), n_estimators=5, random_state=0).fit(X, y)
    positive_vote_fraction = np.mean([member.predict(X) for member in ensemble.estimators_], axis=0)
    assert not hasattr(ensemble, "predict_proba")
    np.testing.assert_array_equal(ensemble.predict(X), positive_vote_fraction > 0.5)


def test_default_model_learns_from_forty_rows():
    X, y = make_numeric_data(n_rows=240, n_features=2)
    ensemble = UncertainEnsembleClassifier(**SMALL_ENSEMBLE).fit(X[:40], y[:40])
    assert ensemble.score(X[40:], y[40:]) > 0.65


def test_search_members_receive_original_labels_and_groups():
    X, y = make_numeric_data()
    search = GridSearchCV(LogisticRegression(), {"class_weight": [{1: 20}]}, cv=GroupKFold(2))
    ensemble = UncertainEnsembleClassifier(search, **SMALL_ENSEMBLE)
    ensemble.fit(X, y + 1, groups=np.arange(300) % 20)
    assert np.mean(ensemble.predict(X) == 1) > 0.8


def test_catboost_with_cat_features_can_be_cloned(people_dataset):
    X, y = people_dataset
    model = CatBoostClassifier(
        5, cat_features=["job", "town"], verbose=0, allow_writing_files=False
    )
    explainer = ExplanationUncertainty(
        UncertainEnsembleClassifier(model, **SMALL_ENSEMBLE), background=5
    )
    explainer.fit(X.fillna({"job": "none"}), y)
    assert explainer.estimator_.classes_.tolist() == ["poor", "rich"]


def test_failed_refit_on_other_columns_preserves_previous_fit():
    X, y = make_numeric_data()
    ensemble = UncertainEnsembleClassifier(LogisticRegression(), **SMALL_ENSEMBLE).fit(X, y)
    expected = ensemble.predict_proba(X)
    with pytest.raises(ValueError, match="NaN"):
        ensemble.fit(np.full((len(y), 2), np.nan), y)
    np.testing.assert_array_equal(ensemble.predict_proba(X), expected)
