"""The private APIs of dependencies that the package uses, each from a single module.

A failure here identifies the module to update. Elsewhere, a changed private API would only cause a
fallback to a slower method.
"""

import re
from pathlib import Path

import numpy as np
import pytest
from joblib.parallel import get_active_backend
from numba.core.caching import FunctionCache
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.metrics import get_scorer
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

import sklearn_uxai
from tests.datasets import make_numeric_data

PRIVATE_NAMES_BY_MODULE = {
    "_models/scikit_learn/trees.py": (
        "_predictors _preprocess_X _left_cat_bitset _n_categories _baseline_prediction"
    ),
    "_models/scikit_learn/kernel_machines.py": "_gamma _decision_function _y_train_std",
    "_models/optbinning.py": "_metric_missing _metric_special",
    "_models/scikit_survival.py": "_scale",
    "_models/skorch/calls.py": "_get_predict_nonlinearity",
    "_models/skorch/callbacks.py": "_uniquely_named_callbacks",
    "_compiled/cache.py": "FunctionCache IndexDataCacheFile _cache_file _source_stamp",
    "_compiled/kernel.py": "_nrt no_cpython_wrapper global_compiler_lock",
    "_runtime/parallel.py": "get_active_backend",
    "_estimators/scorers.py": "_accept_sample_weight",
}


@pytest.mark.parametrize("module", PRIVATE_NAMES_BY_MODULE)
def test_each_private_name_is_used_in_one_module(module):
    package_directory = Path(sklearn_uxai.__file__).parent
    pattern = re.compile(rf"\b({'|'.join(PRIVATE_NAMES_BY_MODULE[module].split())})\b")
    matching_paths = [
        path for path in package_directory.rglob("*.py") if pattern.search(path.read_text("utf-8"))
    ]
    assert matching_paths == [package_directory / module]


def test_sklearn_trees_expose_private_node_attributes():
    X, y = make_numeric_data()
    model = HistGradientBoostingClassifier(max_iter=1).fit(X, y)
    numeric_split_fields = {
        "is_leaf",
        "left",
        "right",
        "feature_idx",
        "num_threshold",
        "missing_go_to_left",
    }
    assert numeric_split_fields | {"value", "is_categorical", "bitset_idx"} <= set(
        model._predictors[0][0].nodes.dtype.names
    )
    np.testing.assert_array_equal(model._preprocess_X(X, reset=False), X)
    if "categorical_features" in DecisionTreeClassifier().get_params():
        tree = DecisionTreeClassifier(categorical_features=[0]).fit(np.c_[y, X], y).tree_
        assert (tree.split_kind[0], tree._n_categories[0], tree._left_cat_bitset.ndim) == (1, 2, 2)


def test_sklearn_svm_exposes_private_gamma_and_decision_function():
    X, y = make_numeric_data()
    model = SVC(gamma=0.3).fit(X, y)
    assert model._gamma == 0.3
    model._decision_function = lambda X: np.full(len(X), 7.0)
    assert (model.decision_function(X) == 7).all()


def test_sklearn_gaussian_process_exposes_private_target_std():
    X, y = make_numeric_data("regression")
    assert GaussianProcessRegressor(normalize_y=True).fit(X, y)._y_train_std == pytest.approx(
        y.std()
    )


def test_skorch_exposes_private_predict_nonlinearity_getter():
    skorch = pytest.importorskip("skorch")
    torch = pytest.importorskip("torch")
    net = skorch.NeuralNetRegressor(torch.nn.Linear(1, 1), predict_nonlinearity=torch.exp)
    assert net.initialize()._get_predict_nonlinearity() is torch.exp


def test_skorch_exposes_private_callback_names():
    skorch = pytest.importorskip("skorch")
    torch = pytest.importorskip("torch")
    net = skorch.NeuralNetRegressor(torch.nn.Linear(1, 1), callbacks=[skorch.callbacks.Checkpoint])
    assert dict(net._uniquely_named_callbacks())["Checkpoint"] is skorch.callbacks.Checkpoint


def test_numba_cache_exposes_source_stamp_and_overload_methods():
    cache = FunctionCache(make_numeric_data)
    assert cache._cache_file._source_stamp is not None
    assert cache._impl.filename_base.startswith("datasets.make_numeric_data")
    assert {"load_overload", "save_overload", "flush"} <= set(dir(cache))


def test_joblib_active_backend_honors_thread_preference():
    assert type(get_active_backend(prefer="threads")[0]).__name__ == "ThreadingBackend"


def test_sklearn_scorer_exposes_private_sample_weight_check():
    assert get_scorer("r2")._accept_sample_weight()
