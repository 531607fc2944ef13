import numpy as np
import pandas as pd
import pytest
import shap
from hypothesis import given, settings
from hypothesis import strategies as st
from lightgbm import LGBMClassifier, LGBMRegressor, early_stopping
from scipy import sparse
from sklearn import ensemble, tree
from sklearn.base import clone, is_classifier
from sklearn.linear_model import LogisticRegression
from sklearn.utils import get_tags
from xgboost import XGBClassifier, XGBRegressor

from sklearn_uxai._models.scikit_learn import trees as sklearn_trees
from sklearn_uxai.explainers import SamplingShapley
from tests.datasets import make_numeric_data, make_people_frame
from tests.reference import (
    assert_efficient,
    assert_exact,
    enumerate_shapley_values,
    explain_model,
    make_output_function,
)

SMALL_ENSEMBLE_OPTIONS = {"n_estimators": 8, "random_state": 0}
LIGHTGBM_OPTIONS = SMALL_ENSEMBLE_OPTIONS | {"verbose": -1, "min_child_samples": 5}
HIST_BOOSTING_OPTIONS = {"max_iter": 8, "min_samples_leaf": 5}
CLASSIFIERS = [
    tree.DecisionTreeClassifier(random_state=0),
    tree.ExtraTreeClassifier(random_state=0),
    ensemble.RandomForestClassifier(**SMALL_ENSEMBLE_OPTIONS),
    ensemble.ExtraTreesClassifier(**SMALL_ENSEMBLE_OPTIONS),
    ensemble.GradientBoostingClassifier(**SMALL_ENSEMBLE_OPTIONS),
    ensemble.HistGradientBoostingClassifier(**HIST_BOOSTING_OPTIONS),
    XGBClassifier(**SMALL_ENSEMBLE_OPTIONS),
    XGBClassifier(**SMALL_ENSEMBLE_OPTIONS, booster="dart", rate_drop=0.3),
    XGBClassifier(**SMALL_ENSEMBLE_OPTIONS, num_parallel_tree=2, subsample=0.7),
    XGBClassifier(**SMALL_ENSEMBLE_OPTIONS, multi_strategy="multi_output_tree"),
    XGBClassifier(**SMALL_ENSEMBLE_OPTIONS, tree_method="exact", gamma=2),
    LGBMClassifier(**LIGHTGBM_OPTIONS),
    LGBMClassifier(**LIGHTGBM_OPTIONS, boosting_type="dart"),
    LGBMClassifier(**LIGHTGBM_OPTIONS, boosting_type="rf", subsample=0.6, subsample_freq=1),
    LGBMClassifier(**LIGHTGBM_OPTIONS, zero_as_missing=True),
    LGBMClassifier(**LIGHTGBM_OPTIONS, sigmoid=2),
]
REGRESSORS = [
    tree.DecisionTreeRegressor(random_state=0),
    ensemble.RandomForestRegressor(**SMALL_ENSEMBLE_OPTIONS),
    ensemble.ExtraTreesRegressor(**SMALL_ENSEMBLE_OPTIONS),
    ensemble.GradientBoostingRegressor(**SMALL_ENSEMBLE_OPTIONS, loss="huber"),
    ensemble.HistGradientBoostingRegressor(**HIST_BOOSTING_OPTIONS),
    ensemble.HistGradientBoostingRegressor(**HIST_BOOSTING_OPTIONS, loss="poisson"),
    XGBRegressor(**SMALL_ENSEMBLE_OPTIONS),
    XGBRegressor(**SMALL_ENSEMBLE_OPTIONS, objective="reg:gamma"),
    XGBRegressor(**SMALL_ENSEMBLE_OPTIONS, missing=0),
    LGBMRegressor(**LIGHTGBM_OPTIONS),
    LGBMRegressor(**LIGHTGBM_OPTIONS, objective="tweedie"),
    LGBMRegressor(**LIGHTGBM_OPTIONS, boosting_type="rf", subsample=0.6, subsample_freq=1),
]
CASES = [
    *((model, task) for model in CLASSIFIERS for task in ("binary", "multiclass")),
    *((model, "regression") for model in REGRESSORS),
    (ensemble.GradientBoostingClassifier(**SMALL_ENSEMBLE_OPTIONS, loss="exponential"), "binary"),
]
REPRESENTATIVE_CLASSIFIERS = [CLASSIFIERS[i] for i in (2, 4, 5, 6, 11)]

pytestmark = pytest.mark.filterwarnings("ignore:.*booster=dart.*")


def get_model_id(value):
    return type(value).__name__ if hasattr(value, "fit") else None


def fit_model(model, task, **options):
    missing_fraction = 0.1 if get_tags(model).input_tags.allow_nan else 0.0
    X, y = make_numeric_data(task, missing_fraction=missing_fraction, **options)
    return clone(model).fit(X, y), X


@pytest.mark.parametrize(("model", "task"), CASES, ids=get_model_id)
def test_default_explainer_equals_enumeration(model, task):
    model, X = fit_model(model, task)
    assert_exact(model, X[:6], X[4:16], "tree_exact")


@pytest.mark.parametrize("model", REPRESENTATIVE_CLASSIFIERS, ids=get_model_id)
@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_explicit_target_equals_enumeration_and_default_target_selects_its_class(model, task):
    model, X = fit_model(model, task)
    values_by_class = np.array(
        [explain_model(model, X[:20], X[20:30], target=label).values for label in model.classes_]
    )
    expected = enumerate_shapley_values(make_output_function(model, 0), X[:3], X[20:30])
    np.testing.assert_allclose(values_by_class[0, :3], expected, atol=1e-6)
    result = explain_model(model, X[:20], X[20:30])
    expected_target = np.ones(20, int) if task == "binary" else model.predict(X[:20])
    np.testing.assert_array_equal(result.target, expected_target)
    np.testing.assert_array_equal(result.values, values_by_class[expected_target, np.arange(20)])


@pytest.mark.parametrize(("task", "target"), [("binary", 0), ("binary", 1), ("multiclass", 1)])
def test_raw_output_is_the_margin(task, target):
    model, X = fit_model(CLASSIFIERS[6], task)

    def predict_margin(rows):
        margins = model.predict(rows, output_margin=True)
        return margins[:, target] if task == "multiclass" else margins * (2 * target - 1)

    result = explain_model(model, X[:5], X[5:20], output="raw", target=target)
    assert (result.method, result.output) == ("tree_exact", "raw")
    np.testing.assert_allclose(
        result.values, enumerate_shapley_values(predict_margin, X[:5], X[5:20]), atol=1e-6
    )


CATEGORICAL_CLASSIFIERS = [
    ensemble.HistGradientBoostingClassifier(**HIST_BOOSTING_OPTIONS),
    XGBClassifier(**SMALL_ENSEMBLE_OPTIONS, enable_categorical=True),
    XGBClassifier(**SMALL_ENSEMBLE_OPTIONS, enable_categorical=True, max_cat_to_onehot=1),
    LGBMClassifier(**LIGHTGBM_OPTIONS, min_data_per_group=5, max_cat_to_onehot=1, cat_smooth=1),
]
if "categorical_features" in tree.DecisionTreeClassifier().get_params():
    CATEGORICAL_CLASSIFIERS += [
        ensemble.RandomForestClassifier(
            **SMALL_ENSEMBLE_OPTIONS, categorical_features="from_dtype"
        ),
        ensemble.ExtraTreesClassifier(**SMALL_ENSEMBLE_OPTIONS, categorical_features="from_dtype"),
    ]


# scikit-learn's forests emit this warning when they are fitted on a categorical frame.
@pytest.mark.filterwarnings("ignore:X does not have valid feature names, but (Random|Extra)")
@pytest.mark.parametrize("model", CATEGORICAL_CLASSIFIERS, ids=get_model_id)
def test_native_categorical_splits_equal_enumeration(model):
    X, y = make_people_frame()
    # XGBoost 3.2 corrupts non-ASCII category labels, which prevents extraction.
    X = X.replace("müller", "miller")
    X = X.astype({"job": "category", "town": "category"}).assign(
        decade=pd.Categorical(X.age // 10 * 10)
    )
    model = clone(model).fit(X, y == "rich")
    assert_exact(model, X[:12], X[12:30], "tree_exact")
    # Attributions depend on the category labels, not on their integer codes.
    recoded_rows = X[:12].assign(
        town=X.town[:12].cat.reorder_categories(["south", "north", "east"])
    )
    np.testing.assert_array_equal(
        explain_model(model, recoded_rows, X[12:30]).values,
        explain_model(model, X[:12], X[12:30]).values,
    )


@pytest.mark.parametrize("model", CATEGORICAL_CLASSIFIERS[:4], ids=get_model_id)
def test_unused_column_before_a_categorical_column_gets_zero_attribution(model):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {"noise": rng.normal(size=400), "c": pd.Categorical(rng.integers(6, size=400))}
    )
    result = explain_model(clone(model).fit(X, X.c.isin([1, 4])), X[:30], X[30:90])
    assert result.method == "tree_exact"
    np.testing.assert_allclose(result.values[:, 0], 0, atol=1e-15)
    assert np.abs(result.values[:, 1]).min() > 0.05


@pytest.mark.parametrize(
    "model", [CATEGORICAL_CLASSIFIERS[0], CATEGORICAL_CLASSIFIERS[3]], ids=get_model_id
)
def test_unseen_categories_use_the_exact_tree_method(model):
    X, y = make_people_frame()
    X = X.astype({"job": "category", "town": "category"})
    model = clone(model).fit(X, y)
    rows = X[:5].assign(job=pd.Categorical(["astronaut"] * 5))
    result = explain_model(model, rows, X[5:40])
    assert result.method == "tree_exact"
    assert_efficient(result, model.predict_proba(rows)[:, 1])


@pytest.mark.filterwarnings("ignore:.*eval_set.*")
def test_early_stopped_boosters_equal_enumeration():
    X, y = make_numeric_data()
    fit_params = {"eval_set": [(X[200:], y[200:])]}
    xgboost_model = XGBClassifier(learning_rate=1, early_stopping_rounds=5)
    xgboost_model.fit(X[:200], y[:200], **fit_params, verbose=False)
    assert xgboost_model.best_iteration < xgboost_model.get_booster().num_boosted_rounds() - 1
    lightgbm_model = LGBMClassifier(learning_rate=1, verbose=-1)
    lightgbm_model.fit(X[:200], y[:200], **fit_params, callbacks=[early_stopping(5, verbose=False)])
    for model in (xgboost_model, lightgbm_model):
        assert_exact(model, X[:5], X[5:15], "tree_exact")


@pytest.mark.parametrize("model", REPRESENTATIVE_CLASSIFIERS, ids=get_model_id)
def test_efficiency_holds_for_values_at_and_adjacent_to_split_thresholds(model):
    rng = np.random.default_rng(0)
    grid = np.arange(-9, 10) / 10
    X = rng.choice(grid, (400, 3))
    model = clone(model).fit(X, X.sum(axis=1) + rng.normal(size=400) / 3 > 0)
    float32_grid = grid.astype(np.float32).astype(float)
    thresholds = np.r_[
        grid,
        float32_grid,
        (grid[1:] + grid[:-1]) / 2,
        (float32_grid[1:] + float32_grid[:-1]) / 2,
        1e-36,
    ]
    adjacent_values = [
        np.nextafter(thresholds.astype(dtype), dtype(direction))
        for dtype in (np.float32, float)
        for direction in (-9, 9)
    ]
    rows = np.column_stack(
        [rng.permutation(np.concatenate([thresholds, *adjacent_values])) for _ in range(3)]
    )
    result = explain_model(model, rows, X[:10])
    assert result.method == "tree_exact"
    assert_efficient(result, model.predict_proba(rows)[:, 1])


@pytest.mark.parametrize("model", [CLASSIFIERS[i] for i in (2, 5, 6, 11)], ids=get_model_id)
def test_missing_values_get_the_attribution_of_the_branch_they_follow(model):
    X = np.repeat([[0.0], [1.0], [np.nan]], 40, axis=0)
    model = clone(model).set_params(max_depth=1).fit(X, X[:, 0] != 0)
    result = explain_model(model, X[::40], X)
    low_attribution, high_attribution, missing_attribution = result.values[:, 0]
    assert low_attribution < 0 < high_attribution == missing_attribution


def test_lightgbm_equals_enumeration_on_missing_values_unseen_in_training():
    X, y = make_numeric_data()
    rows, _ = make_numeric_data(missing_fraction=0.3, n_rows=8)
    assert_exact(LGBMClassifier(**LIGHTGBM_OPTIONS).fit(X, y), rows, X[:10], "tree_exact")


@pytest.mark.parametrize("model", [CLASSIFIERS[i] for i in (2, 6, 11)], ids=get_model_id)
def test_sparse_input_equals_enumeration(model):
    X, y = make_numeric_data()
    X = sparse.csr_matrix(X * (np.abs(X) > 0.7))
    assert_exact(clone(model).fit(X, y), X[:5], X[5:15], "tree_exact")


@pytest.mark.parametrize("shape", [(1000, 100), (600, 400)])
def test_forest_deeper_than_64_levels_equals_enumeration(shape):
    rng = np.random.default_rng(0)
    X = rng.random(shape) * (rng.random(shape) < 5 / shape[1])
    model = ensemble.RandomForestClassifier(**SMALL_ENSEMBLE_OPTIONS).fit(
        X, rng.integers(2, size=len(X))
    )
    assert max(member.get_depth() for member in model.estimators_) > 64
    result = explain_model(model, X[:200], X[200:300], explainer="tree")
    assert_efficient(result, model.predict_proba(X[:200])[:, 1], atol=1e-12)
    # Only the columns where the two rows differ get attributions, and those can be enumerated.
    row = X[:1]
    background_row = X[200:201]
    differing_columns = np.flatnonzero(row != background_row)
    column_to_feature = np.full(shape[1], len(differing_columns))
    column_to_feature[differing_columns] = np.arange(len(differing_columns))
    expected = enumerate_shapley_values(
        make_output_function(model), row, background_row, column_to_feature
    )[0, :-1]
    np.testing.assert_allclose(
        explain_model(model, row, background_row).values[0, differing_columns], expected, atol=1e-12
    )


@pytest.mark.parametrize("model", REPRESENTATIVE_CLASSIFIERS, ids=get_model_id)
@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_permutation_sampling_on_extracted_trees_equals_black_box_sampling(
    model, task, monkeypatch
):
    model, X = fit_model(model, task, n_features=40)
    options = {"explainer": SamplingShapley(max_permutations=1)}
    extracted_result = explain_model(model, X[:4], X[4:24], **options)
    monkeypatch.setattr(
        "sklearn_uxai._models.adapter.Adapter.uses_library_predict", lambda *_: False
    )
    black_box_result = explain_model(model, X[:4], X[4:24], **options)
    assert black_box_result.method == "sampling"
    np.testing.assert_allclose(extracted_result.values, black_box_result.values, atol=1e-6)
    np.testing.assert_allclose(
        extracted_result.standard_error, black_box_result.standard_error, atol=1e-6
    )


def test_hundreds_of_features_use_tree_sampling_with_small_standard_errors():
    model, X = fit_model(XGBClassifier(n_estimators=30), "binary", n_features=300)
    result = explain_model(model, X[:10], X[10:110])
    assert result.method == "tree_sampling"
    assert_efficient(result, model.predict_proba(X[:10])[:, 1])
    assert np.linalg.norm(result.standard_error) < 0.05 * np.linalg.norm(result.values)


@pytest.mark.parametrize(
    "model", [*REPRESENTATIVE_CLASSIFIERS, REGRESSORS[1], REGRESSORS[9]], ids=get_model_id
)
def test_tree_explainer_equals_shap(model):
    X, y = make_numeric_data("binary" if is_classifier(model) else "regression", n_features=14)
    X = X.astype(np.float32).astype(float)
    model = clone(model).fit(X[:200], y[:200])
    rows = X[200:230]
    background = X[230:]
    output = "probability" if is_classifier(model) else "raw"
    expected = shap.TreeExplainer(model, background, model_output=output).shap_values(rows)
    expected = expected[..., 1] if expected.ndim == 3 else expected
    actual = explain_model(model, rows, background, explainer="tree").values
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_rescaled_values_satisfy_efficiency_for_extreme_margins():
    X, y = make_numeric_data()
    model = (
        ensemble.GradientBoostingClassifier(**SMALL_ENSEMBLE_OPTIONS)
        .fit(X, y)
        .set_params(learning_rate=8)
    )
    assert np.abs(model.decision_function(X)).max() > 50
    small_margin_rows = X[np.argsort(np.abs(model.decision_function(X)))[:20]]
    for background in (small_margin_rows, X[:50]):
        result = explain_model(model, X, background, explainer="tree")
        assert_efficient(result, model.predict_proba(X)[:, 1], atol=1e-8)


@pytest.mark.parametrize(
    "model",
    [
        LGBMClassifier(**LIGHTGBM_OPTIONS, linear_tree=True),
        ensemble.GradientBoostingClassifier(**SMALL_ENSEMBLE_OPTIONS, init=LogisticRegression()),
        XGBClassifier(n_estimators=3, objective="binary:hinge"),
    ],
    ids=get_model_id,
)
def test_unsupported_tree_models_fall_back_to_black_box_evaluation(model):
    X, y = make_numeric_data()
    model = clone(model).fit(X, y)
    assert_exact(model, X[:4], X[4:14], "exact")
    with pytest.raises(ValueError, match="explainer='tree' cannot be used"):
        explain_model(model, X[:4], X[4:14], explainer="tree")


def test_extraction_error_falls_back_to_black_box_evaluation(monkeypatch):
    model, X = fit_model(CLASSIFIERS[2], "binary")
    monkeypatch.setattr(
        sklearn_trees, "extract_tree", lambda estimator: estimator.removed_attribute_
    )
    assert_exact(model, X[:4], X[4:14], "exact")


def make_mismatching_tree(monkeypatch):
    """Return a tree whose `predict` differs from the extracted model where `X[:, 0] > 50`."""
    original_predict = tree.DecisionTreeRegressor.predict

    def predict_with_offset(estimator, X):
        return original_predict(estimator, X) + (X[:, 0] > 50)

    monkeypatch.setattr(tree.DecisionTreeRegressor, "predict", predict_with_offset)
    return tree.DecisionTreeRegressor(max_depth=3)


def test_rows_with_a_prediction_mismatch_fall_back_to_black_box_evaluation(monkeypatch):
    X, y = make_numeric_data("regression")
    model = make_mismatching_tree(monkeypatch).fit(X, y)
    X[1, 0] = 99
    assert_exact(model, X[:4], X[4:14], "exact+tree_exact")
    with pytest.raises(ValueError, match="does not match the model's predictions for 1 of"):
        explain_model(model, X[:4], X[4:14], explainer="tree")


def test_tree_explainer_raises_on_multiclass_booster_probabilities():
    model, X = fit_model(CLASSIFIERS[6], "multiclass")
    with pytest.raises(ValueError, match="output='raw'"):
        explain_model(model, X[:2], X[:9], explainer="tree")


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 10_000),
    n_features=st.integers(1, 10),
    n_levels=st.integers(1, 6),
    depth=st.integers(1, 12),
    n_background=st.integers(1, 140),
    is_boosted=st.booleans(),
)
def test_random_trees_equal_enumeration(
    seed, n_features, n_levels, depth, n_background, is_boosted
):
    rng = np.random.default_rng(seed)
    X = rng.integers(n_levels, size=(200, n_features)).astype(float)
    model_class = (
        ensemble.GradientBoostingClassifier if is_boosted else ensemble.RandomForestClassifier
    )
    model = model_class(n_estimators=3, max_depth=depth, random_state=seed).fit(
        X, np.arange(200) % 2
    )
    assert_exact(model, X[:2], X[-n_background:], "tree_exact")
