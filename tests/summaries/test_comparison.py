"""`Attributions.compare`: its error rate, its power, and the results that it refuses."""

from dataclasses import replace
from functools import cache
from itertools import permutations

import numpy as np
import pandas as pd
import polars as pl
import pytest
from lightgbm import LGBMRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeRegressor

from sklearn_uxai import ExplanationUncertainty, UncertainEnsembleRegressor, load
from sklearn_uxai._statistics import comparison as comparison_statistics
from tests.datasets import add_encoder, make_numeric_data, make_people_frame

N_ROWS = 300


def draw_rows(seed, row_count=N_ROWS):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(row_count, 6)), columns=list("abcdef"))
    return X, 2 * X.a + X.b - X.c + rng.normal(size=row_count)


ROWS = draw_rows(1000, 60)[0]
BACKGROUND = draw_rows(1001, 20)[0]


def explain_fit(model, X, y, n_retrains=30, rows=ROWS, background=BACKGROUND, **fit_params):
    explainer = ExplanationUncertainty(
        FrozenEstimator(model.fit(X, y)),
        n_retrains=n_retrains,
        background=background[X.columns],
        random_state=0,
    )
    return explainer.fit(X, y, **fit_params).explain(rows[X.columns])


@cache
def explain_unchanged_fits(model_name):
    models = {"linear": LinearRegression(), "tree": DecisionTreeRegressor(max_depth=3)}
    return [explain_fit(models[model_name], *draw_rows(seed)) for seed in range(8)]


def drop_retrained_models(result):
    design = replace(result.retraining, max_inference_scope="sampling", is_deployed=False)
    return replace(result, retraining=design)


def measure_false_alarms(model_name, convert=lambda result: result):
    """Return the fractions of flagged rows, and of comparisons that flag a feature."""
    pairs = permutations(explain_unchanged_fits(model_name), 2)
    comparisons = [convert(new).compare(old) for new, old in pairs]
    return np.mean([[x.significant.mean(), x.changed.any()] for x in comparisons], axis=0)


@pytest.mark.parametrize("model_name", ["linear", "tree"])
def test_two_fits_of_one_procedure_flag_at_most_alpha_of_the_rows(model_name):
    assert measure_false_alarms(model_name)[0] <= 0.05
    assert measure_false_alarms(model_name, drop_retrained_models)[0] <= 0.05
    new, old, *_ = explain_unchanged_fits(model_name)
    assert new.compare(old).top_features_changed.mean() > 0.2


def test_features_are_flagged_by_chance_if_their_rows_count_as_independent(monkeypatch):
    assert measure_false_alarms("linear")[1] <= 0.05
    monkeypatch.setattr(
        comparison_statistics, "_measure_covariances", lambda *_: (np.ones(6), np.full(6, 1e-9))
    )
    assert measure_false_alarms("linear")[1] > 0.3


def test_rows_are_flagged_by_chance_without_the_correction_over_features():
    pairs = permutations(explain_unchanged_fits("linear"), 2)
    intervals = np.array([new.compare(old).confidence_interval() for new, old in pairs])
    is_outside = (intervals[:, 0] > 0) | (intervals[:, 1] < 0)
    assert is_outside.mean() <= 0.05 < is_outside.any(axis=2).mean()


def test_difference_std_matches_the_closed_form_of_least_squares():
    new, old, *_ = explain_unchanged_fits("linear")
    # With unit noise and unit features, each coefficient has a variance of 1 / n.
    expected = 2 / N_ROWS * np.square(ROWS - BACKGROUND.mean()).to_numpy()
    assert 0.9 < np.square(new.compare(old).difference_std).sum() / expected.sum() < 1.5


def test_lost_and_leaked_columns_count_as_zero_and_are_named_first():
    old = explain_unchanged_fits("linear")[0]
    X, y = draw_rows(99)
    comparison = explain_fit(LinearRegression(), X.drop(columns="b"), y, 0).compare(old)
    assert comparison.feature_names[comparison.changed].tolist() == ["b"]
    np.testing.assert_array_equal(comparison.differences[:, -1], -old.values[:, 1])
    assert comparison.significant.mean() > 0.5

    rows, background = (x.assign(leak=2 * x.a + x.b - x.c) for x in (ROWS, BACKGROUND))
    leaked = explain_fit(LinearRegression(), X.assign(leak=y), y, 0, rows, background)
    assert leaked.compare(old).summarize_features().index[0] == "leak"
    np.testing.assert_allclose(old.compare(leaked).distances, leaked.compare(old).distances)


def test_changed_hyperparameter_names_the_feature_that_it_constrains():
    options = {"n_estimators": 20, "learning_rate": 0.3, "num_leaves": 4, "verbose": -1}
    old = explain_fit(LGBMRegressor(n_jobs=1, **options), *draw_rows(0), n_retrains=12)
    constrained_model = LGBMRegressor(monotone_constraints=[0, 0, 1, 0, 0, 0], n_jobs=1, **options)
    table = explain_fit(constrained_model, *draw_rows(1), 0).compare(old).summarize_features()
    assert table.index[table.changed].tolist() == ["c"]


def test_groups_in_fit_widen_the_variation():
    X, y = draw_rows(0, 30)
    groups = np.arange(30).repeat(10)
    X = X.iloc[groups] + np.random.default_rng(0).normal(scale=0.01, size=(300, 6))
    order = np.random.default_rng(0).permutation(300)
    X, y, groups = X.iloc[order], y.iloc[groups[order]], groups[order]
    other = explain_fit(LinearRegression(), *draw_rows(1, 30), 0)
    grouped = explain_fit(LinearRegression(), X, y, groups=groups).compare(other)
    ungrouped = explain_fit(LinearRegression(), X, y).compare(other)
    assert not grouped.changed.any()
    assert grouped.difference_std.mean() > 2 * ungrouped.difference_std.mean()


def test_row_does_not_depend_on_the_others_and_zero_weights_equal_dropping_rows():
    new, old, *_ = explain_unchanged_fits("tree")
    comparison = new.compare(old)
    pd.testing.assert_frame_equal(new[3].compare(old[3]).to_frame(), comparison[3].to_frame())
    weighted = new.compare(old, sample_weight=np.arange(len(new)) < 20)
    pd.testing.assert_frame_equal(
        weighted.summarize_features(), comparison[:20].summarize_features()
    )


def test_model_does_not_differ_from_itself_and_its_comparison_can_be_saved(tmp_path):
    result = explain_unchanged_fits("tree")[0]
    result.save(tmp_path / "result.npz")
    result.compare(load(tmp_path / "result.npz")).save(tmp_path / "comparison.npz")
    comparison = load(tmp_path / "comparison.npz")
    assert not comparison.significant.any()
    assert not comparison.top_features_changed.any()
    np.testing.assert_array_equal(comparison.pvalues, 1)


def test_same_training_set_in_another_order_or_container_is_the_same_background():
    X, y = make_people_frame()
    model = add_encoder(LogisticRegression(max_iter=500))
    options = {"output": "raw", "random_state": 0}
    result = ExplanationUncertainty(model, **options).fit(X, y).explain(X[:20])
    frame = pl.from_pandas(X.fillna({"job": "none"}))
    frozen_model = FrozenEstimator(model.fit(X, y))
    converted = X.astype({"town": "category", "age": "Int64"})
    explainer = ExplanationUncertainty(frozen_model, **options).fit(converted[::-1])
    assert not explainer.explain(converted[:20]).compare(result).changed.any()
    explainer = ExplanationUncertainty(FrozenEstimator(model.fit(frame, y)), **options).fit(frame)
    is_complete = X.job.notna().to_numpy()[:20]
    with pytest.raises(ValueError, match=r"backgrounds differ in \['job'\]"):
        explainer.explain(frame[:20])[is_complete].compare(result[is_complete])


def test_incomparable_results_raise_with_the_cause():
    result, other, *_ = explain_unchanged_fits("linear")
    X, y = draw_rows(0)
    ensemble = UncertainEnsembleRegressor(
        DecisionTreeRegressor(max_depth=2, max_features=1), max_samples=1.0
    )
    bagged = ExplanationUncertainty(ensemble, background=BACKGROUND).fit(X, y).explain(ROWS)
    cases = {
        "they have 60 and 59.*detect_drift": other[1:],
        "same order, but 'a' differs in 60 rows": other[::-1],
        "backgrounds differ": explain_fit(LinearRegression(), X, y, 0, background=ROWS),
        "same output": replace(other, output="raw"),
        "share no feature": replace(other, feature_names=other.feature_names + "2"),
        "earlier release": replace(other, background_checksums=None),
    }
    for message, incomparable in cases.items():
        with pytest.raises(ValueError, match=message):
            result.compare(incomparable)
    with pytest.raises(ValueError, match="neither result has them"):
        drop_retrained_models(result).compare(bagged)
    with pytest.raises(ValueError, match="at least one"):
        result[:0].compare(other[:0])
    with pytest.raises(ValueError, match="alpha"):
        result.compare(other, alpha=1)
    with pytest.raises(TypeError, match="other must be an Attributions"):
        result.compare(other.values)


def test_rows_that_explain_different_classes_raise():
    X, y = make_numeric_data("multiclass")
    explainer = ExplanationUncertainty(LogisticRegression(), background=X[:5], random_state=0)
    results = explainer.fit(X, y).explain_targets(X[:5])
    with pytest.raises(ValueError, match="Set the same target"):
        results[0].compare(results[1])


def test_plots_state_the_verdict_and_draw_the_numbers():
    old = explain_unchanged_fits("linear")[0]
    X, y = draw_rows(99)
    comparison = explain_fit(LinearRegression(), X.drop(columns="b"), y, 0).compare(old)
    ax = comparison.plot().ax_
    assert ax.get_title().startswith("1 of 6 features changed")
    assert ax.get_yticklabels()[0].get_text() == "b"
    assert ax.patches[0].get_width() == pytest.approx(np.sqrt(np.mean(old.values[:, 1] ** 2)))
    assert "changed beyond" in comparison.plot(comparison.significant.argmax()).ax_.get_title()
    assert "no more than" in comparison.plot(comparison.significant.argmin()).ax_.get_title()


def test_feature_group_that_only_one_side_has_raises():
    X, y = draw_rows(0)
    grouped = ExplanationUncertainty(
        LinearRegression(), background=BACKGROUND, feature_groups={"ab": ["a", "b"]}
    )
    with pytest.raises(ValueError, match=r"Only one result has the feature groups \['ab'\]"):
        grouped.fit(X, y).explain(ROWS).compare(explain_unchanged_fits("linear")[0])


def test_single_rows_of_different_models_are_not_concatenated():
    results = [explain_fit(LinearRegression(), *draw_rows(seed), 0)[seed] for seed in range(2)]
    with pytest.raises(ValueError, match="their base values are"):
        type(results[0]).concatenate(results)


def test_texts_are_compared_across_vectorizers_with_different_term_weights():
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(["good", "bad", "film", "plot"], 3)) for _ in range(130)]
    y = np.array(["good" in text for text in texts])
    model = make_pipeline(TfidfVectorizer(), LogisticRegression())
    new, old = (
        ExplanationUncertainty(model, output="raw", random_state=0)
        .fit(texts[rows], y[rows])
        .explain(texts[120:])
        for rows in (slice(60), slice(60, 120))
    )
    np.testing.assert_allclose(new.compare(old).differences, new.values - old.values)
    with pytest.raises(ValueError, match="same rows in the same order"):
        new[::-1].compare(old)
