"""Pickles written by commit 1190337 load, and give the outputs that they gave at that commit."""

import pickle
from functools import reduce
from importlib import import_module
from operator import getitem

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from sklearn_uxai import Description, load
from tests.results import release_1190337
from tests.results.release_1190337 import (
    collect_estimator_outputs,
    collect_frozen_ensemble_outputs,
    collect_member_view_outputs,
    collect_result_outputs,
    collect_shap_outputs,
    collect_target_outputs,
    list_fixtures,
    make_dataset,
    read_fixture,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.InconsistentVersionWarning",
    "ignore:(?s).*If you are loading a serialized model",
    "ignore:X does not have valid feature names",
    "ignore:.*max_evaluations",
)
# A new fit allows for the reference model, and rescales the members that no ensemble configures.
CHANGED_OUTPUTS_AFTER_FIT = {
    "explainer_lime": [("explain", "confidence_interval")],
    "option_background_rows": [("explain", "confidence_interval")],
    "ranker_direction": [
        ("explain", name)
        for name in ("sign_verified", "rank_interval", "replication", "low", "high", "member_std")
    ],
    "selection_regressor": [("pvalues_",), ("feature_importances_",)],
}


def assert_outputs_equal(actual, expected, path="outputs"):
    """Compare every output in `expected`. `actual` may have fields that were added later."""
    if isinstance(expected, dict):
        for key, expected_value in expected.items():
            assert_outputs_equal(actual[key], expected_value, f"{path}.{key}")
        return
    assert actual.shape == expected.shape, path
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-7, err_msg=path)
    else:
        np.testing.assert_equal(actual.tolist(), expected.tolist(), err_msg=path)


def read_or_skip_fixture(subdirectory, name):
    if name.startswith("network"):
        pytest.importorskip("torch")
    return read_fixture(f"{subdirectory}/{name}")


@pytest.mark.parametrize("name", list_fixtures("fitted"))
def test_fitted_estimator_returns_released_outputs(name):
    estimator, dataset_name, expected = read_or_skip_fixture("fitted", name)
    if name == "model_outlier_detector":  # the same values now come from its trees
        expected["explain"]["method"] = np.array("tree_exact")
    repickled_estimator = pickle.loads(pickle.dumps(estimator))
    assert_outputs_equal(collect_estimator_outputs(estimator, dataset_name), expected)
    assert_outputs_equal(collect_estimator_outputs(repickled_estimator, dataset_name), expected)
    assert clone(estimator).get_params(deep=False).keys() == estimator.get_params(deep=False).keys()


@pytest.mark.parametrize("name", list_fixtures("unfitted"))
def test_unfitted_estimator_returns_released_outputs_after_fit(name):
    estimator, dataset_name, fit_params, expected = read_or_skip_fixture("unfitted", name)
    for *parent_keys, key in CHANGED_OUTPUTS_AFTER_FIT.get(name, []):
        del reduce(getitem, parent_keys, expected)[key]
    with pytest.raises(NotFittedError):
        check_is_fitted(estimator)
    dataset = make_dataset(dataset_name)
    estimator.fit(dataset.X, dataset.y, **fit_params)
    assert_outputs_equal(collect_estimator_outputs(estimator, dataset_name), expected)


@pytest.mark.parametrize("name", list_fixtures("frozen_ensembles"))
def test_frozen_ensemble_returns_released_attributions(name):
    ensemble, dataset_name, expected = read_or_skip_fixture("frozen_ensembles", name)
    assert_outputs_equal(collect_frozen_ensemble_outputs(ensemble, dataset_name), expected)


def test_multi_output_explainer_without_target_returns_released_outputs():
    explainer, expected = read_fixture("all_targets")
    assert_outputs_equal(collect_target_outputs(explainer), expected)
    with pytest.raises(ValueError, match="target"):
        explainer.explain(make_dataset("multi_output").query_rows)


@pytest.mark.parametrize("name", list_fixtures("results"))
def test_result_returns_released_outputs(name, tmp_path):
    result, expected = read_or_skip_fixture("results", name)
    assert_outputs_equal(collect_result_outputs(result), expected)
    assert repr(result)
    if not isinstance(result, Description):
        result.save(tmp_path / "result")
        restored_result = load(tmp_path / "result")
        assert_outputs_equal(collect_result_outputs(restored_result), expected)
        assert restored_result.to_frame().shape == result.to_frame().shape


@pytest.mark.parametrize("name", list_fixtures("member_views"))
def test_member_view_returns_released_outputs(name):
    member_view, expected = read_or_skip_fixture("member_views", name)
    assert_outputs_equal(collect_member_view_outputs(member_view), expected)


def test_multiclass_shap_explanation_returns_released_outputs():
    explanation, expected = read_fixture("shap_explanation")
    assert_outputs_equal(collect_shap_outputs(explanation), expected)


def test_pickled_references_resolve_to_public_classes_and_functions():
    for (module_name, name), reference in read_fixture("public_names").items():
        assert reference is getattr(import_module(module_name), name)


@pytest.mark.parametrize("name", release_1190337.make_estimator_cases())
def test_estimator_pickled_at_1190337_returns_released_transform(name):
    _, X, y = release_1190337.make_estimator_cases()[name]
    estimator, expected = release_1190337.read_fixture(name)
    np.testing.assert_allclose(estimator.transform(X[:4]), expected, atol=1e-9)
    if hasattr(estimator, "explain"):
        assert estimator.explain(X[:4]).population == "unknown"
    assert clone(estimator).fit(X, y).transform(X[:4]).shape == expected.shape


def test_results_pickled_at_1190337_keep_columns_after_save_and_load(tmp_path):
    for result, expected_columns in release_1190337.read_fixture("results"):
        result.save(tmp_path / "result")
        actual_columns = load(tmp_path / "result").to_frame()[list(expected_columns)]
        np.testing.assert_equal(actual_columns.to_dict("list"), expected_columns)
