import pickle

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import d2_log_loss_score
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost import XGBClassifier

from sklearn_uxai import StableRanker, UncertainEnsembleClassifier
from sklearn_uxai.explainers import SamplingShapley
from tests.datasets import add_encoder, make_numeric_data
from tests.explainers.test_trees import make_mismatching_tree
from tests.ranking.scenarios import (
    SCENARIOS,
    FunctionRegressor,
    SamplingRanker,
    explain_without_budget_warning,
    mark_rank_errors,
)
from tests.reference import enumerate_shapley_values, explain_model

BOOSTER = XGBClassifier(n_estimators=10)
pytestmark = pytest.mark.filterwarnings("ignore:.*within max_evaluations")


def make_small_ensemble(model, **options):
    return UncertainEnsembleClassifier(model, n_estimators=4, random_state=0, **options)


@pytest.mark.parametrize(
    ("models", "n_features", "expected_method"),
    [
        ([RandomForestClassifier(5)], 8, "tree_exact"),
        ([BOOSTER], 8, "tree_sampling"),
        ([BOOSTER], 30, "tree_sampling"),
        ([LogisticRegression()], 30, "linear_sampling"),
        ([GaussianNB()], 8, "sampling"),
        ([GaussianNB(), BOOSTER, RandomForestClassifier(5)], 8, "sampling"),
    ],
)
@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_every_method_ranks_shapley_values_correctly(models, n_features, expected_method, task):
    X, y = make_numeric_data(task, n_rows=1000, n_features=n_features)
    ranker = StableRanker(models, max_evaluations=300_000, random_state=0).fit(X, y)
    ranking = ranker.explain(X[:12])
    explainer = (
        "exact" if n_features < 10 else SamplingShapley(tolerance=0.004, max_permutations=40_000)
    )
    true_values = np.mean(
        [
            [
                explain_model(model, X[[i]], X, explainer=explainer, target=target).values[0]
                for i, target in enumerate(ranking.target)
            ]
            for model in ranker.estimator_
        ],
        axis=0,
    )
    assert expected_method in ranking.method.split("+")
    assert ranking.verified.mean() > 0.8
    assert not mark_rank_errors(ranking, true_values).any()
    assert (ranking.n_evaluations <= 300_000).all()
    standardized_errors = np.take_along_axis(
        (ranking.values - true_values) / (ranking.standard_error + 1e-3), ranking.order, 1
    )
    assert np.abs(standardized_errors).max() < 4


def test_near_ties_fall_back_to_exact_values():
    model, row, background = SCENARIOS["near ties"].build_game(FunctionRegressor)
    ranking = StableRanker(FrozenEstimator(model)).fit(background).explain(row)
    assert (ranking.method, ranking.n_verified) == ("exact+sampling", 3)
    np.testing.assert_allclose(ranking.values[0], SCENARIOS["near ties"].values)


def test_n_evaluations_equals_rows_passed_to_model():
    model, row, background = SCENARIOS["well separated"].build_game(FunctionRegressor)
    predict = model.function
    batch_sizes = []

    def predict_and_record(X):
        batch_sizes.append(len(X))
        return predict(X)

    model.function = predict_and_record
    for method in ("sequential", "rankshap"):
        ranker = SamplingRanker(FrozenEstimator(model), method=method).fit(background)
        batch_sizes.clear()
        # Not counted: the model fingerprint, the row's prediction, and the row independence check,
        # which predicts the row alone and in a batch.
        validation_row_count = 128 + 1 + 1 + 33
        assert ranker.explain(row).n_evaluations == sum(batch_sizes) - validation_row_count


@pytest.mark.filterwarnings("error")
def test_exhausted_budget_returns_verified_prefix_and_warns_once():
    model, row, background = SCENARIOS["exact tie"].build_game(FunctionRegressor)
    options = {"background": background, "max_evaluations": 20_000, "random_state": 0}
    with pytest.warns(UserWarning, match="3 of 3 rows verified fewer than k=3") as warning_records:
        ranking = (
            SamplingRanker(FrozenEstimator(model), **options).fit(row).explain(row.repeat(3, 0))
        )
    assert len(warning_records) == 1
    assert list(ranking.n_verified) == [1, 1, 1]
    assert set(ranking.blocking[0]) < {1, 2, 3}
    # A larger budget cannot resolve a tie between exact values, so there is no warning.
    assert StableRanker(FrozenEstimator(model), **options).fit(row).explain(row).n_verified == 1


@pytest.mark.parametrize("method", ["sequential", "rankshap", "slime"])
def test_transform_matches_ranking_table_for_frame_with_feature_groups(people_dataset, method):
    X, y = people_dataset
    options = {
        "method": method,
        "feature_groups": {"work": ["job", "hours"]},
        "max_evaluations": 40_000,
    }
    ranker = StableRanker(
        make_small_ensemble(add_encoder(GaussianNB())), **options, random_state=0
    ).fit(X, y)
    ranking = ranker.explain(X[:9])
    ranks = ranker.set_output(transform="pandas").transform(X[:9])
    assert ranking.over == ("data" if method == "sequential" else "sampling")
    assert list(ranks.columns) == ["age", "work", "town"]
    table = ranking.to_frame().query("verified")
    assert len(table) == (ranks > 0).sum(axis=None) > 0
    assert all(
        ranks.loc[label, table_row.feature] == table_row["rank"]
        for label, table_row in table.iterrows()
    )


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (BOOSTER, "sequential"),
        (GaussianNB(), "sequential"),
        (GaussianNB(), "rankshap"),
        (BOOSTER, "slime"),
    ],
)
def test_ranking_is_independent_of_batch_pickling_and_n_jobs(model, method):
    X, y = make_numeric_data(n_rows=1000, n_features=9)
    ranker = StableRanker(
        make_small_ensemble(model), method=method, over="sampling", max_evaluations=20_000
    ).fit(X, y)
    expected = ranker.explain(X[:20])
    unpickled_ranker = pickle.loads(pickle.dumps(ranker)).set_params(n_jobs=2)
    for rows in ([7], np.arange(20)[::-1]):
        actual = unpickled_ranker.explain(X[rows])
        for name in ("order", "n_verified", "n_evaluations", "values"):
            np.testing.assert_allclose(
                getattr(actual, name), getattr(expected[rows], name), atol=1e-12
            )


def test_broader_scope_verifies_fewer_ranks_and_agreement_is_leave_one_out():
    X, y = make_numeric_data()
    ensemble = UncertainEnsembleClassifier(BOOSTER, n_estimators=10, random_state=0).fit(X, y)
    ranker = StableRanker(FrozenEstimator(ensemble), background=X[:40])
    rankings = [
        ranker.set_params(over=over).fit(X).explain(X[:50])
        for over in ("sampling", "members", "data")
    ]
    assert (
        1
        == rankings[0].verified.mean()
        > rankings[1].verified.mean()
        > rankings[2].verified.mean()
        > 0
    )

    member_values = explain_model(ensemble, X[:50], X[:40]).member_values
    top_features = [
        np.argsort(-np.abs(values), axis=2)[..., :3]
        for values in (member_values, member_values.sum(axis=0) - member_values)
    ]
    np.testing.assert_allclose(
        rankings[2].agreement, (top_features[0] == top_features[1]).all(axis=2).mean(axis=0)
    )
    expected = binomtest(round(10 * rankings[2].agreement[0]), 10).proportion_ci(method="wilson")
    np.testing.assert_allclose(
        np.array(rankings[2].agreement_interval())[:, 0], expected, atol=1e-12
    )


@pytest.mark.parametrize("model", [RandomForestClassifier(5), GaussianNB()])
def test_global_ranking_orders_by_mean_absolute_value(model):
    X, y = make_numeric_data(n_rows=600, n_features=8)
    ranker = StableRanker([model], k=1, random_state=0).fit(X, y)
    ranking = ranker.explain_global(X[:300])
    true_importances = np.abs(explain_model(ranker.estimator_[0], X[:300], X).values).mean(axis=0)
    np.testing.assert_allclose(ranking.values[0], true_importances, atol=0.004)
    assert (len(ranking), ranking.n_verified, ranking.order) == (1, 1, true_importances.argmax())
    np.testing.assert_array_equal(
        ranker.set_params(n_jobs=2).explain_global(X[:300]).values, ranking.values
    )


def test_rows_with_prediction_mismatch_are_ranked_with_black_box_backend(monkeypatch):
    X, y = make_numeric_data("regression")
    model = make_mismatching_tree(monkeypatch).fit(X, y)
    X[1, 0] = 99
    ranking = StableRanker(FrozenEstimator(model)).fit(X[4:14]).explain(X[:4])
    np.testing.assert_allclose(
        ranking.values, enumerate_shapley_values(model.predict, X[:4], X[4:14]), atol=1e-12
    )


def test_score_is_predictive_score_times_verified_fraction_and_drives_search():
    X, y = make_numeric_data()
    ranker = StableRanker(make_small_ensemble(LogisticRegression()), random_state=0).fit(
        X[:200], y[:200]
    )
    predictive_score = d2_log_loss_score(y[200:], ranker.predict_proba(X[200:]))
    assert ranker.score(X[200:], y[200:]) == pytest.approx(
        predictive_score * ranker.explain(X[200:]).verified.mean()
    )
    grid = {"stableranker__estimator__max_samples": [1.0, 0.5]}
    with pytest.warns(UserWarning, match="identical|non-finite|NaN"):
        search = GridSearchCV(make_pipeline(StandardScaler(), ranker), grid, cv=2).fit(X, y)
    assert search.best_index_ == 1


def test_default_k_is_capped_at_feature_count():
    X, y = make_numeric_data(n_features=2)
    assert explain_without_budget_warning(
        StableRanker([GaussianNB()]).fit(X, y).explain, X[:1]
    ).order.shape == (1, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 6}, "k must be an integer from 1 to the 5 features"),
        ({"alpha": 1}, "alpha must be"),
        ({"guarantee": "top"}, "guarantee must be"),
        ({"method": "sprt"}, "method must be"),
        ({"max_evaluations": 50}, "too small: the first interim analysis needs"),
        ({"max_evaluations": 50, "method": "rankshap"}, "too small"),
        ({"max_evaluations": 50, "method": "slime"}, "too small"),
        ({"over": "members"}, "not an ensemble"),
        ({"over": "data", "method": "rankshap"}, "sampling only"),
        ({"guarantee": "set", "method": "slime"}, "order of entry"),
    ],
)
def test_invalid_ranker_parameters_raise(options, message):
    with pytest.raises(ValueError, match=message):
        StableRanker([GaussianNB()], **options).fit(*make_numeric_data())
