"""Counterfactuals are checked against the members' predictions and against exhaustive search."""

import pickle
from itertools import combinations, product

import numpy as np
import pandas as pd
import polars as pl
import pytest
from lightgbm import LGBMClassifier
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeRegressor

from sklearn_uxai import (
    Attributions,
    ExplanationUncertainty,
    UncertainEnsembleClassifier,
    UncertainEnsembleRegressor,
    load,
)
from tests.datasets import add_encoder, make_numeric_data, make_people_frame

BOOSTER = LGBMClassifier(n_estimators=20, num_leaves=8, verbose=-1)


def fit_explainer(model, X, y=None, **options):
    return ExplanationUncertainty(model, random_state=0, **options).fit(X, y)


@pytest.fixture(scope="module")
def explainer():
    return fit_explainer(
        UncertainEnsembleClassifier(add_encoder(BOOSTER), n_estimators=10), *make_people_frame(800)
    )


def test_default_goal_makes_uncertain_rows_certain_and_leaves_other_rows_unchanged(explainer):
    X = make_people_frame(200, seed=1)[0]
    is_uncertain = explainer.explain(X).uncertain
    result = explainer.counterfactuals(X)
    assert is_uncertain.sum() > 3
    assert result.found.all()
    np.testing.assert_array_equal(result.n_changed > 0, is_uncertain)
    counterfactual_attributions = explainer.explain(result.rows)
    assert not counterfactual_attributions.uncertain.any()
    np.testing.assert_allclose(result.new_predictions, counterfactual_attributions.predictions)
    np.testing.assert_allclose(
        result.new_prediction_std**2, counterfactual_attributions.prediction_variance
    )
    pd.testing.assert_frame_equal(result.rows[~is_uncertain], X[~is_uncertain])


def test_counterfactuals_respect_fixed_columns_ranges_and_observed_values(explainer):
    X = make_people_frame(60, seed=1)[0]
    X_train = make_people_frame(800)[0]
    ranges = {"hours": (None, 50), "job": ["pilot", "cook"]}
    result = explainer.counterfactuals(X, goal="rich", fixed="age", ranges=ranges)
    new_rows = result.rows
    is_changed = pd.DataFrame(result.changed, X.index, X.columns)
    assert 0 < result.found.sum() < 60
    member_probabilities = explainer.estimator_.predict_members(new_rows)[:, :, 1]
    np.testing.assert_array_equal((member_probabilities > 0.5).all(axis=0), result.found)
    pd.testing.assert_series_equal(new_rows.dtypes, X.dtypes)
    pd.testing.assert_frame_equal(new_rows[~is_changed], X[~is_changed], check_dtype=False)
    assert not is_changed.age.any()
    assert not is_changed[~result.found].any(axis=None)
    assert new_rows.hours[is_changed.hours].max() <= 50
    assert set(new_rows.hours[is_changed.hours]) <= set(X_train.hours.dropna())
    assert set(new_rows.job[is_changed.job]) == {"pilot"}
    assert len(result.to_frame()) == result.n_changed.clip(min=1).sum()


def test_counterfactual_is_independent_of_other_rows_in_batch(explainer):
    X = make_people_frame(12, seed=1)[0]
    batch_rows = explainer.counterfactuals(X, goal="rich").rows
    single_rows = [explainer.counterfactuals(X[i : i + 1], goal="rich").rows for i in (2, 7)]
    pd.testing.assert_frame_equal(pd.concat(single_rows), batch_rows.iloc[[2, 7]])


@pytest.mark.parametrize("seed", range(5))
def test_every_change_is_necessary_and_change_count_is_near_optimal(seed):
    rng = np.random.default_rng(seed)
    X = rng.integers(3, size=(1000, 5))
    effects = rng.normal(size=(5, 3))

    def predict(rows):
        return effects[np.arange(5), rows].sum(axis=1)

    lower_bound = np.quantile(predict(X), 0.9) + 1e-6
    result = fit_explainer(predict, X).counterfactuals(X[:30], goal=(lower_bound, None))
    grid = np.array(list(product(range(3), repeat=5)))
    min_change_counts = (X[:30, None] != grid[predict(grid) >= lower_bound]).sum(axis=2).min(axis=1)
    assert min_change_counts.sum() <= result.n_changed.sum() <= 1.1 * min_change_counts.sum()
    for j, is_changed in enumerate(result.changed.T):
        reverted_rows = np.where(np.arange(5) == j, X[:30], result.rows)
        assert (predict(reverted_rows)[is_changed] < lower_bound).all()
    assert result.rows.dtype == X.dtype
    assert (predict(result.rows) >= lower_bound).all()


def test_search_crosses_plateau_without_redundant_changes():
    X = np.random.default_rng(0).random((500, 30))
    explainer = fit_explainer(lambda rows: (rows[:, [3, 11, 25]] > 0.7).all(axis=1), X)
    result = explainer.counterfactuals(X[:20], goal=(1, None))
    np.testing.assert_array_equal(result.n_changed, (X[:20, [3, 11, 25]] <= 0.7).sum(axis=1))
    single_change_result = explainer.counterfactuals(X[:20], goal=(1, None), max_changes=1)
    np.testing.assert_array_equal(single_change_result.found, result.n_changed <= 1)


def test_rare_feasible_donors_survive_subsampling_of_large_data():
    X = np.random.default_rng(0).integers(6, size=(60_000, 6))
    explainer = fit_explainer(lambda rows: (rows == 5).all(axis=1), X[:50])
    X[-1] = 5
    assert (X == 5).all(axis=1).sum() < 4
    assert explainer.counterfactuals(X[:5], goal=(1, None), data=X).found.all()


@pytest.mark.slow
def test_counterfactuals_remain_valid_for_retrained_ensembles():
    X, y = make_numeric_data(n_rows=3500)
    ensembles = (UncertainEnsembleClassifier(BOOSTER, random_state=i) for i in range(3))
    explained_ensemble, *other_ensembles = (
        ensemble.fit(X[:1500], y[:1500]) for ensemble in ensembles
    )
    explainer = fit_explainer(FrozenEstimator(explained_ensemble), X[:1500], background=X[:500])
    results = [explainer.counterfactuals(X[1500:]), explainer.counterfactuals(X[-90:], goal=1)]
    certain_rows, positive_rows = (result.rows[result.n_changed > 0] for result in results)
    assert min(len(certain_rows), len(positive_rows)) > 50
    is_certain = [
        x.predict_uncertainty(certain_rows) <= x.uncertainty_fence_ for x in other_ensembles
    ]
    assert np.mean(is_certain) >= 0.95
    is_unanimous = [
        (x.predict_members(positive_rows)[:, :, 1] > 0.5).all(axis=0) for x in other_ensembles
    ]
    assert np.mean(is_unanimous) >= 0.95


def test_grouped_columns_take_values_from_one_donor_and_are_fixed_together():
    X, y = make_numeric_data("regression")
    explainer = fit_explainer(Ridge(), X, y, feature_groups={"pair": [0, 3]})
    result = explainer.counterfactuals(X[:40], goal=(1, 3), fixed=[1, 2, 4])
    assert result.changed[:, 0].sum() > 10
    assert set(map(tuple, result.rows[:, [0, 3]])) <= set(map(tuple, X[:, [0, 3]]))
    for fixed in ("pair", [3], ["x0"]):
        fixed_result = explainer.counterfactuals(X[:40], goal=(1, 3), fixed=fixed)
        np.testing.assert_array_equal(fixed_result.rows[:, [0, 3]], X[:40, [0, 3]])


@pytest.mark.parametrize(
    ("model", "task", "options"),
    [
        (FixedThresholdClassifier(LogisticRegression(), threshold=0.1), "binary", {}),
        (FixedThresholdClassifier(LogisticRegression(), threshold=0.9), "binary", {}),
        (LinearSVC(), "multiclass", {"output": "raw"}),
        (GaussianNB(), "multiclass", {"n_retrains": 8}),
    ],
)
def test_class_goal_is_met_by_predict_of_every_member(model, task, options):
    X, y = make_numeric_data(task, n_rows=1000)
    explainer = fit_explainer(model, X, y, **options)
    result = explainer.counterfactuals(X[:20], goal=0)
    members = (explainer.retrained_ or explainer.estimator_).estimators_
    assert result.found.all()
    assert result.n_changed.any()
    assert not np.any([estimator.predict(result.rows) for estimator in [*members, explainer]])


def make_mixed_dtype_frame(X):
    index = pd.MultiIndex.from_arrays([X[:, 1], X[:, 1]])
    frame = pd.DataFrame(X.astype("f4"), index=index).add_prefix("x")
    return frame.assign(
        x1=pd.array(X[:, 1].astype(int), "Int16"),
        id=2**62 + np.arange(len(X)),
        kind=pd.Categorical(np.where(X[:, 0] > 0, "b", "a"), ["z", "b", "a"], ordered=True),
        flag=X[:, 2] > 0,
    )


CONTAINERS = {
    "pandas": make_mixed_dtype_frame,
    "polars": lambda X: pl.from_pandas(make_mixed_dtype_frame(X)).cast(
        {"kind": pl.Enum(list("zba"))}
    ),
    "float32": lambda X: X.astype("f4"),
    "sparse": sparse.csr_matrix,
}


@pytest.mark.parametrize("container_name", CONTAINERS)
def test_result_preserves_container_type_through_save_and_pickle(container_name, tmp_path):
    X, y = make_numeric_data("regression")
    X = CONTAINERS[container_name](X)
    model = make_pipeline(make_column_transformer(("passthrough", [0, 1, 2, 3])), Ridge())
    explainer = fit_explainer([model], X, y)
    result = explainer.counterfactuals(X[:20], goal=(1.6, None))
    result[3:9].save(tmp_path / "result")
    assert result.n_changed.any()
    assert (explainer.predict(result.rows) >= 1.6).all()
    assert not result.changed[:, 4:].any()
    for restored in (load(tmp_path / "result"), pickle.loads(pickle.dumps(result))[3:9]):
        pd.testing.assert_frame_equal(restored.to_frame(), result[3:9].to_frame())
        assert type(restored.rows) is type(X)
        assert repr(getattr(restored.rows, "dtypes", "")) == repr(getattr(X, "dtypes", ""))
        assert getattr(restored.rows, "dtype", None) == getattr(X, "dtype", None)
        np.testing.assert_allclose(
            explainer.predict(restored.rows), result.new_predictions[3:9], rtol=1e-6
        )


def test_counterfactuals_support_images_datetimes_and_data_argument():
    X = np.random.default_rng(0).random((50, 2, 3))
    explainer = fit_explainer(lambda rows: rows[:, 1, 2], X, background="mean")
    result = explainer.counterfactuals(X[:5], goal=(0.9, 1), data=X)
    assert result.rows.shape == (5, 2, 3)
    assert (result.rows[:, 1, 2] >= 0.9).all()
    days = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=60)})
    result = fit_explainer(lambda rows: rows.day.dt.day, days).counterfactuals(
        days[:2], goal=(25, None), ranges={"day": ("2024-02-01", None)}
    )
    assert result.rows.day.between("2024-02-25", "2024-02-29").all()


@pytest.mark.parametrize("container", ["pandas", "arrow", "polars"])
@pytest.mark.parametrize("earliest", ["2024-01-01 20:00", "2024-01-01 11:00+00:00"])
def test_datetimes_are_displayed_and_constrained_in_column_time_zone(container, earliest, tmp_path):
    hours = pd.date_range("2024-01-01", periods=24, freq="h", tz="Asia/Tokyo")
    X = pd.DataFrame({"at": hours.insert(24, pd.NaT)})
    if container == "arrow":
        X = X.convert_dtypes(dtype_backend="pyarrow")
    elif container == "polars":
        X = pl.from_pandas(X)
    explainer = fit_explainer(
        lambda rows: np.nan_to_num(np.array(pl.DataFrame(rows)["at"].dt.hour())), X
    )
    result = explainer.counterfactuals(X[:1], goal=(5, None), ranges={"at": (earliest, None)})
    assert result.new_feature_values[0, 0] == hours[20]

    explainer.explain(X).save(tmp_path / "hours.npz")
    attributions = Attributions.load(tmp_path / "hours.npz")
    assert attributions.feature_values[:, 0].tolist() == [*hours, None]
    labels = attributions.plot(9).ax_.get_yticklabels()
    assert "09:00" in labels[0].get_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"goal": "wealthy"}, r"classes \['poor', 'rich'\]"),
        ({"goal": (0.9, 0.1)}, "low, high"),
        ({"goal": (None, None)}, "low, high"),
        ({"fixed": ["height"]}, "fixed names 'height'"),
        ({"fixed": [False, False, True]}, "fixed names False"),
        ({"ranges": {"age": 30}}, "a pair or a list"),
        ({"ranges": {"age": ("young", "old")}}, "low, high"),
        ({"ranges": {"job": ["astronaut"]}}, "no value of 'job'"),
        ({"max_changes": 0}, "max_changes"),
    ],
)
def test_invalid_counterfactual_arguments_raise(explainer, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        explainer.counterfactuals(make_people_frame(3)[0], **options)


def test_unsupported_requests_raise_and_infeasible_goal_is_not_found():
    X, y = make_numeric_data("multiclass")
    with pytest.raises(ValueError, match="Set n_retrains"):
        fit_explainer([GaussianNB()], X, y).counterfactuals(X)
    with pytest.raises(ValueError, match="Set target"):
        fit_explainer([GaussianNB()], X, y).counterfactuals(X, goal=(0.5, 1))
    with pytest.raises(ValueError, match="training rows as data"):
        fit_explainer([GaussianNB()], X, y, background="mean").counterfactuals(X, goal=1)
    texts = ["good film", "bad film"] * 5
    with pytest.raises(ValueError, match="text cannot be rebuilt"):
        fit_explainer(make_pipeline(TfidfVectorizer(), Ridge()), texts, y[:10]).counterfactuals(
            texts
        )
    infeasible_result = fit_explainer([GaussianNB()], X, y).counterfactuals(
        np.full_like(X[:1], -2), goal=2, fixed=range(5)
    )
    assert not infeasible_result.found.any()


def test_uncertain_flag_depends_on_target_and_output():
    X, y = make_numeric_data("multiclass", n_rows=900)
    models = [FrozenEstimator(LogisticRegression().fit(X[i::6], y[i::6])) for i in range(6)]
    uncertain_masks = []
    for options in ({}, {"target": 0}, {"target": 2}, {"target": 2, "output": "raw"}):
        explainer = fit_explainer(models, X, background=20, **options)
        result = explainer.explain(X)
        lower_quartile, upper_quartile = np.quantile(result.prediction_variance, [0.25, 0.75])
        threshold = upper_quartile + 1.5 * (upper_quartile - lower_quartile)
        uncertain_masks.append(result.prediction_variance > threshold)
        np.testing.assert_array_equal(result.uncertain, uncertain_masks[-1])
        counterfactuals = explainer.counterfactuals(X[result.uncertain][:5])
        assert not explainer.explain(counterfactuals.rows).uncertain.any()
    assert all((a != b).any() for a, b in combinations(uncertain_masks, 2))
    by_class = fit_explainer(models, X, background=20).explain_targets(X)
    np.testing.assert_array_equal(
        [by_class[0].uncertain, by_class[2].uncertain], uncertain_masks[1:3]
    )


def test_uncertain_flag_uses_separate_threshold_per_output():
    X, y = make_numeric_data("regression", n_rows=900)
    ensemble = UncertainEnsembleRegressor(DecisionTreeRegressor(), n_estimators=12)
    explainer = fit_explainer(ensemble, X[:600], np.column_stack([y, 100 * y])[:600], background=5)
    is_uncertain, is_scaled_output_uncertain = (
        result.uncertain for result in explainer.explain_targets(X[600:]).values()
    )
    assert 0.03 < is_uncertain.mean() < 0.25
    np.testing.assert_array_equal(is_uncertain, is_scaled_output_uncertain)


def test_extracted_trees_and_black_box_give_same_counterfactuals_on_frame():
    X, y = make_people_frame(600)
    X = X.astype({"job": "category", "town": "category"})
    model = clone(BOOSTER).fit(X, y)
    extracted_result, black_box_result = (
        fit_explainer(estimator, X, background=X[:200]).counterfactuals(X[:30], goal=(0.8, None))
        for estimator in (FrozenEstimator(model), lambda rows: model.predict_proba(rows)[:, 1])
    )
    assert extracted_result.n_changed.sum() > 20
    pd.testing.assert_frame_equal(extracted_result.rows, black_box_result.rows)


@pytest.mark.parametrize(
    ("grades", "allowed", "expected"),
    [
        (pd.Categorical([1, 2, 3, 4, 5], ordered=True), (1, 5), 3),
        (pd.Categorical([1, 2, 3, 4, 5], ordered=True), (2.5, None), 3),
        (pd.Categorical([1, 2, 3, 4, 5]), (1, 5), 3),
        (pd.Categorical([1, 2, 3, 4, 5], ordered=True), [1, 5], 1),
        (pd.Categorical(list("edcba"), list("edcba"), ordered=True), ("d", "a"), "c"),
        (pd.Categorical(list("edcba"), list("edcba"), ordered=True), ("b", None), "e"),
    ],
)
def test_tuple_range_is_interval_of_categories_and_list_is_allowed_values(
    grades, allowed, expected
):
    X = pd.DataFrame({"grade": grades.repeat(4)})
    scores = dict(zip(grades, range(1, 6), strict=True))
    explainer = ExplanationUncertainty(lambda rows: rows.grade.map(scores).astype(float)).fit(X)
    result = explainer.counterfactuals(X[:1], goal=(2.5, 3.5), ranges={"grade": allowed}, data=X)
    assert result.rows.grade.tolist() == [expected]


def test_goal_reachable_only_without_margin_is_found_and_flagged():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 4))
    y = (X[:, 0] + X[:, 1] * X[:, 2] + 0.3 * rng.normal(size=200) > 0).astype(int)
    model = FixedThresholdClassifier(LogisticRegression(), threshold=0.85)
    explainer = ExplanationUncertainty(model, random_state=0).fit(X, y)
    rows = X[X[:, 0] < 0][:20]

    def is_unanimous(X):
        return np.all(
            [member.predict(X) == 1 for member in explainer.estimator_.estimators_], axis=0
        )

    is_solvable = is_unanimous(np.column_stack([np.full(20, X[:, 0].max()), rows[:, 1:]]))
    result = explainer.counterfactuals(rows, goal=1, max_changes=1)
    assert is_solvable.sum() == 11
    assert result.found[is_solvable].all()
    assert is_unanimous(result.rows[result.found]).all()
    assert not result.has_margin.any()
    assert "without a margin" in repr(result)
    assert "no safety margin" in result[result.found].plot().ax_.get_title()
    result_with_margin = explainer.counterfactuals(rows, goal=(0.3, None))
    assert result_with_margin.has_margin[result_with_margin.n_changed > 0].all()
