from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse, stats
from scipy.signal import lfilter
from sklearn import config_context
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeRegressor

from sklearn_uxai import ExplanationUncertainty, StableRanker, UncertainEnsembleRegressor
from tests import populations
from tests.marks import slow_param

SLOPES = np.array([1.0, -1, 0])
ROW = np.ones((1, 3))


def make_linear_data(normal):
    """Return three columns of `normal` as X, and a linear target with the fourth as its noise."""
    return normal[:, :3], normal[:, :3] @ SLOPES + normal[:, 3]


def draw_duplicated_rows(rng):
    unique_rows = rng.normal(size=(100, 4))
    repeat_counts = rng.integers(1, 9, 100)
    return make_linear_data(rng.permutation(unique_rows.repeat(repeat_counts, axis=0)))


def draw_autoregressive_rows(rng):
    return make_linear_data(lfilter([0.6], [1, -0.8], rng.normal(size=(600, 4)), axis=0))


def draw_clustered(rng):
    return make_linear_data(
        rng.normal(size=(40, 4)).repeat(15, 0) + 0.3 * rng.normal(size=(600, 4))
    )


def draw_paired_subsamples(X, y, **options):
    ensemble = UncertainEnsembleRegressor(Ridge(), n_estimators=2, random_state=0, **options)
    return ensemble.fit(X, y).estimators_samples_


@pytest.mark.slow
@pytest.mark.parametrize(
    "draw_data", [draw_duplicated_rows, draw_autoregressive_rows, draw_clustered]
)
def test_intervals_cover_for_dependent_rows_only_with_blocks(draw_data):
    """Least squares is unbiased and the population mean is zero, so the true values are SLOPES."""

    def mark_covered_slopes(block_size, seed):
        ensemble = UncertainEnsembleRegressor(LinearRegression(), n_estimators=12)
        explainer = ExplanationUncertainty(ensemble, block_size=block_size, random_state=seed)
        explainer.fit(*draw_data(np.random.default_rng(seed)))
        low, high = explainer.explain(ROW).confidence_interval()
        return (low <= SLOPES) & (high >= SLOPES)

    covered_count = np.sum([mark_covered_slopes("auto", seed) for seed in range(50)])
    assert covered_count >= stats.binom.ppf(0.001, 150, 0.95)
    assert np.mean([mark_covered_slopes(1, seed) for seed in range(15)]) < 0.75


@pytest.mark.parametrize("max_samples", [0.5, 0.2, 33])
def test_paired_members_have_disjoint_subsamples(max_samples):
    X, y, _ = populations.draw_independent_rows(np.random.default_rng(0), 101)
    ensemble = UncertainEnsembleRegressor(Ridge(), n_estimators=5, max_samples=max_samples)
    ensemble.fit(X, y)
    rows_0, rows_1, rows_2, rows_3, _ = map(set, ensemble.estimators_samples_)
    assert not rows_0 & rows_1
    assert not rows_2 & rows_3
    assert rows_0 != rows_2
    assert len(rows_0) == len(rows_1) == {0.5: 50, 0.2: 20, 33: 33}[max_samples]


@pytest.mark.slow
def test_pairing_narrows_tree_intervals_and_preserves_coverage():
    runs = []
    rows = populations.draw_independent_rows(np.random.default_rng(0), 10)[0]
    for seed in range(1, 41):
        X, y, _ = populations.draw_independent_rows(np.random.default_rng(seed), 300)
        model = DecisionTreeRegressor(max_depth=5)
        explainer = ExplanationUncertainty(model, background=rows, random_state=seed).fit(X, y)
        result = explainer.explain(rows)
        # The target here is the members' own mean, so the allowance for a full fit is left out.
        result = replace(result, retraining=replace(result.retraining, has_reference=False))
        runs.append([result.values, *result.confidence_interval(), result.member_std])
    values, low, high, member_std = np.swapaxes(runs, 0, 1)
    assert 0.92 < populations.mark_covering_intervals(values, low, high).mean() < 0.98
    assert (high - low).mean() < 0.8 * 2 * stats.t.ppf(0.975, 29) * member_std.mean()


@pytest.mark.parametrize(
    "get_sort_keys",
    [
        lambda X, y: [X[:, 0]],
        lambda X, y: [y],
        lambda X, y: [X[:, 0], X[:, 3]],
        lambda X, y: [X[:, 0], y],
    ],
    ids=["one feature", "target", "two features", "feature and target"],
)
def test_sorted_independent_rows_get_block_size_one(get_sort_keys):
    X, y, _ = populations.draw_independent_rows(np.random.default_rng(0), 3000)
    order = np.lexsort(get_sort_keys(X, y))
    ensemble = UncertainEnsembleRegressor(Ridge(), n_estimators=1).fit(X[order], y[order])
    assert ensemble.block_size_ == 1


def test_autocorrelation_is_detected_despite_time_column():
    X, y = draw_autoregressive_rows(np.random.default_rng(0))
    ensemble = UncertainEnsembleRegressor(Ridge(), n_estimators=1)
    assert ensemble.fit(np.c_[np.arange(600), X], y).block_size_ > 10


def test_subsamples_contain_complete_blocks_of_block_size():
    X, y = make_linear_data(np.random.default_rng(0).normal(size=(100, 4)))
    for rows in draw_paired_subsamples(X, y, block_size=10):
        assert set(np.bincount(rows // 10)) <= {0, 10}


@pytest.mark.parametrize(
    "container", [np.array, sparse.csr_array, pd.DataFrame, pl.DataFrame, np.ndarray.tolist]
)
def test_duplicate_rows_are_sampled_together_in_any_container(container):
    X, y = draw_duplicated_rows(np.random.default_rng(0))
    left_rows, right_rows = draw_paired_subsamples(container(X), y)
    assert not set(y[left_rows]) & set(y[right_rows])


def test_duplicate_texts_are_sampled_together():
    texts = [f"word{i} word{i + 1}" for i in range(60)] * 3
    ensemble = UncertainEnsembleRegressor(make_pipeline(CountVectorizer(), Ridge()), n_estimators=2)
    left_rows, right_rows = ensemble.fit(texts, np.tile(np.arange(60) % 7, 3)).estimators_samples_
    assert not set(left_rows % 60) & set(right_rows % 60)


@pytest.mark.parametrize("noise", [0, 1])
@pytest.mark.parametrize("is_one_hot", [False, True])
def test_rows_that_coincide_by_chance_are_not_treated_as_duplicates(noise, is_one_hot):
    rng = np.random.default_rng(0)
    X = rng.integers(4, size=(2000, 3))
    y = X @ [1, 4, 16] + noise * rng.integers(2, size=2000)
    X = np.eye(4)[X].reshape(2000, -1) if is_one_hot else X
    assert list(map(len, draw_paired_subsamples(X, y))) == [1000, 1000]
    left_rows, right_rows = draw_paired_subsamples(np.tile(X, (3, 1)), np.tile(y, 3))
    assert len(left_rows) == len(right_rows) == 3000
    assert set(y[left_rows % 2000]) == set(y[right_rows % 2000])


@pytest.fixture
def patient_visits():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"dose": rng.normal(size=120), "patient": list("abcdefghijkl") * 10})
    return X, X.dose + rng.normal(size=120)


def make_dose_pipeline():
    return make_pipeline(make_column_transformer(("passthrough", ["dose"])), Ridge())


@pytest.mark.parametrize(
    "estimator_class", [UncertainEnsembleRegressor, ExplanationUncertainty, StableRanker]
)
@pytest.mark.parametrize(
    ("group_source", "is_routing_enabled"),
    [("column", False), ("column", True), ("index", False), ("polars", False)]
    + [slow_param(source, True) for source in ("index", "polars")],
)
def test_group_by_applies_inside_grid_search(
    patient_visits, estimator_class, group_source, is_routing_enabled
):
    X, y = patient_visits
    X_by_group_source = {
        "column": X,
        "index": X.set_index("patient", append=True),
        "polars": pl.DataFrame(X.to_dict("list")),
    }
    split = [(np.arange(60), np.arange(60, 120))]
    with config_context(enable_metadata_routing=is_routing_enabled):
        search = GridSearchCV(
            estimator_class(make_dose_pipeline(), group_by="patient"), {}, cv=split, scoring="r2"
        )
        best_estimator = search.fit(X_by_group_source[group_source], y).best_estimator_
    for rows in getattr(best_estimator, "estimator_", best_estimator).estimators_samples_:
        assert X.patient[rows].value_counts().tolist() == [10] * 6


def test_group_by_reaches_ensemble_after_step_that_drops_group_column(patient_visits):
    model = make_pipeline(
        make_dose_pipeline()[0], UncertainEnsembleRegressor(Ridge(), n_estimators=2)
    )
    ensemble = ExplanationUncertainty(model, group_by="patient").fit(*patient_visits).estimator_[-1]
    assert patient_visits[0].patient[ensemble.estimators_samples_[0]].nunique() == 6


@pytest.mark.parametrize(
    "estimator_class", [UncertainEnsembleRegressor, ExplanationUncertainty, StableRanker]
)
@pytest.mark.parametrize(
    ("options", "fit_params", "message"),
    [
        ({"group_by": "ward"}, {}, r"'ward' names nothing in X.*'patient'"),
        ({"group_by": "patient"}, {"groups": np.arange(120)}, "Use only one"),
        ({"block_size": 0}, {}, "block_size must be"),
        ({"block_size": 2.5}, {}, "block_size must be"),
        ({}, {"sample_weight": np.r_[-1, np.ones(119)]}, "negative weight"),
        ({}, {"sample_weight": np.r_[np.nan, np.ones(119)]}, "NaN"),
        ({}, {"sample_weight": np.zeros(120)}, "zero for every row"),
        ({}, {"sample_weight": np.ones(7)}, "has 7 entries, but X has 120 rows"),
        ({}, {"sample_weight": ["heavy"] * 120}, "must hold numbers"),
    ],
)
def test_invalid_group_by_block_size_or_sample_weight_raises(
    patient_visits, estimator_class, options, fit_params, message
):
    with pytest.raises(ValueError, match=message):
        estimator_class(make_dose_pipeline(), **options).fit(*patient_visits, **fit_params)


@pytest.mark.parametrize(
    ("options", "fit_params", "unit_type"),
    [({"block_size": 40}, {}, "blocks"), ({}, {"groups": np.arange(120) % 3}, "groups")],
)
def test_too_few_sampling_units_raise_for_inference_over_data(
    patient_visits, options, fit_params, unit_type
):
    explainer = ExplanationUncertainty(make_dose_pipeline(), **options)
    result = explainer.fit(*patient_visits, **fit_params).explain(patient_visits[0])
    with pytest.raises(ValueError, match=f"at least 4 independent {unit_type}.* there are 3"):
        result.confidence_interval()
    assert np.isfinite(result.confidence_interval(over="members")).all()
    assert result._repr_html_() is None
    with pytest.raises(ValueError, match=f"at least 4 independent {unit_type}"):
        StableRanker(make_dose_pipeline(), **options).fit(*patient_visits, **fit_params)


def test_group_by_with_frozen_ensemble_raises(patient_visits):
    frozen = FrozenEstimator(
        UncertainEnsembleRegressor(make_dose_pipeline(), n_estimators=2).fit(*patient_visits)
    )
    with pytest.raises(ValueError, match="Give group_by to the ensemble"):
        ExplanationUncertainty(frozen, group_by="patient").fit(patient_visits[0])


def test_default_model_attributes_effect_to_rare_binary_feature():
    rng = np.random.default_rng(0)
    X = np.c_[rng.permutation(1000) < 26, rng.normal(size=1000)]
    explainer = ExplanationUncertainty(UncertainEnsembleRegressor(n_estimators=8), random_state=0)
    result = explainer.fit(X, X @ [5, 1] + rng.normal(size=1000)).explain([[1, 0]])
    low, high = result.confidence_interval()
    assert 2 < result.values[0, 0] < high[0, 0]
    assert low[0, 0] < 5 < high[0, 0]


def test_single_block_raises(patient_visits):
    with pytest.raises(ValueError, match="All rows are in one of the blocks"):
        ExplanationUncertainty(make_dose_pipeline(), block_size=1000).fit(*patient_visits)


def test_repeated_group_by_and_aliased_sample_weight_are_accepted(patient_visits):
    X, y = patient_visits
    weights = np.arange(120.0) ** 0.5
    with config_context(enable_metadata_routing=True):
        model = make_pipeline(
            make_dose_pipeline()[0], Ridge().set_fit_request(sample_weight="exposure")
        )
        ensemble = UncertainEnsembleRegressor(model, n_estimators=2, group_by="patient")
        explainer = ExplanationUncertainty(ensemble, group_by="patient").fit(X, y, exposure=weights)
    assert explainer.explain(X).base_values[0] == pytest.approx(
        np.average(explainer.predict(X), axis=0, weights=weights)
    )
