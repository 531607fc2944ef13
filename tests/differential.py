"""Differential testing: compare random cases with enumeration of the model's predictions.

A seed determines the columns, their dtypes and container, the model and its parameters, and the
explainer.
"""

import warnings
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple
from unittest.mock import patch

import category_encoders
import numpy as np
import pandas as pd
import polars as pl
import skrub
from catboost import CatBoostClassifier, CatBoostRegressor
from feature_engine import encoding
from lightgbm import LGBMClassifier, LGBMRanker, LGBMRegressor
from scipy import sparse
from scipy.special import logit
from sklearn import ensemble, linear_model, multiclass, preprocessing, svm, tree
from sklearn.base import BaseEstimator, ClassifierMixin, clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.impute import SimpleImputer
from sklearn.kernel_ridge import KernelRidge
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GridSearchCV
from sklearn.multioutput import MultiOutputRegressor
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline, make_union
from xgboost import XGBClassifier, XGBModel, XGBRanker, XGBRegressor

from sklearn_uxai import ExplanationUncertainty, StableRanker, metrics
from sklearn_uxai._models.introspection import iter_nested_params
from sklearn_uxai._shapley.backends import tree as tree_backend
from tests.reference import compute_shapley_values, list_coalitions

N_ROWS = 200
N_EXPLAINED_ROWS = 3
EXPECTED_METHODS = {
    f"{family}{algorithm}"
    for family in ("tree_", "linear_", "dense_", "svm_", "")
    for algorithm in ("exact", "sampling")
} | {"kernel"}


class CaseResult(NamedTuple):
    description: str  # empty unless the values mismatch
    methods: set
    error: float  # as a multiple of the tolerance for rounding and sampling error


def choose_option(rng, *options):
    return options[rng.integers(len(options))]


def make_numeric_column(rng, dtype, has_missing):
    distribution = choose_option(rng, "normal", "counts", "mostly zero", "large")
    values = {
        "normal": rng.normal(size=N_ROWS) * 3,
        "counts": rng.poisson(2, N_ROWS).astype(float),
        "mostly zero": rng.normal(size=N_ROWS) * (rng.random(N_ROWS) < 0.3) * 5,
        "large": 1.7e9 + rng.integers(0, 2000, N_ROWS),
    }[distribution]
    if "int" in dtype.lower():
        values = values.round()
    if has_missing and not dtype.startswith("int"):
        values[rng.random(N_ROWS) < 0.15] = np.nan
    return pd.Series(values).astype(dtype)


def make_table(rng, container, supports_missing, label_dtype):
    """Return a pandas frame whose dtypes `container` supports."""
    dtypes = [choose_option(rng, "float64", "float32", "int64")]
    if container in ("pandas", "polars"):
        dtypes = ["float64", "float32", "int64", "int32"]
        if supports_missing:
            dtypes += ["Float64", "Int64"]
    has_missing = supports_missing and rng.random() < 0.6
    column_names = [f"c{j}" for j in range(rng.integers(2, 6))]
    X = pd.DataFrame(
        {
            name: make_numeric_column(rng, choose_option(rng, *dtypes), has_missing)
            for name in column_names
        }
    )
    if label_dtype:
        levels = choose_option(rng, ["a", "b", "cc", "d"], ["é", "z", "日本"], [10, 20, 5])
        X["label"] = pd.Series(rng.choice(levels, N_ROWS)).astype(label_dtype)
    return X.set_axis(rng.permutation(N_ROWS) * 3)


def convert_to_container(X, container):
    if container == "pandas":
        return X
    if container == "polars":
        return pl.from_pandas(X)
    return sparse.csr_matrix(X.to_numpy(float)) if container == "sparse" else X.to_numpy()


def make_xgboost_or_lightgbm(rng, is_classification):
    if rng.random() < 0.5:
        params = choose_option(
            rng,
            {},
            {"booster": "dart", "rate_drop": 0.3},
            {"num_parallel_tree": 2, "subsample": 0.7},
            {"missing": 0.0},
            {"grow_policy": "lossguide", "max_leaves": 5},
        )
        if not is_classification:
            params["objective"] = choose_option(
                rng, "reg:squarederror", "count:poisson", "reg:gamma"
            )
        model_class = XGBClassifier if is_classification else XGBRegressor
        return model_class(n_estimators=6, max_depth=4, enable_categorical=True, **params)
    params = choose_option(
        rng,
        {},
        {"boosting_type": "dart"},
        {"boosting_type": "rf", "subsample": 0.7, "subsample_freq": 1},
        {"zero_as_missing": True},
        {"use_missing": False},
        {"extra_trees": True},
    )
    if not is_classification:
        params["objective"] = choose_option(rng, "regression", "poisson", "huber")
    model_class = LGBMClassifier if is_classification else LGBMRegressor
    return model_class(
        n_estimators=6, min_child_samples=5, min_data_per_group=5, verbose=-1, **params
    )


def make_catboost(rng, is_classification):
    params = choose_option(
        rng, {}, {"nan_mode": "Max"}, {"grow_policy": "Depthwise"}, {"one_hot_max_size": 9}
    )
    if not is_classification:
        params["loss_function"] = choose_option(rng, "RMSE", "MAE")
    model_class = CatBoostClassifier if is_classification else CatBoostRegressor
    runtime_params = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    return model_class(
        8, depth=4, max_ctr_complexity=choose_option(rng, 1, 2), **runtime_params, **params
    )


def make_outlier_detector(rng, is_classification):
    return choose_option(
        rng, ensemble.IsolationForest(n_estimators=4), svm.OneClassSVM(), GaussianMixture(2)
    )


def make_label_only_classifier(rng, is_classification):
    return choose_option(
        rng, multiclass.OutputCodeClassifier(tree.DecisionTreeClassifier()), LabelOnlyClassifier()
    )


class LabelOnlyClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that has neither `predict_proba` nor `decision_function`."""

    def fit(self, X, y):
        self.tree_ = tree.DecisionTreeClassifier(random_state=0).fit(X, y)
        self.classes_ = np.unique(y)
        return self

    def predict(self, X):
        return self.tree_.predict(X)


def make_multi_output_regressor(rng, is_classification):
    base_model = choose_option(rng, make_xgboost_or_lightgbm, make_linear_model, make_tree_model)(
        rng, is_classification=False
    )
    return choose_option(
        rng, MultiOutputRegressor(base_model), linear_model.Ridge(), tree.DecisionTreeRegressor()
    )


def make_ranker(rng, is_classification):
    return choose_option(rng, XGBRanker(n_estimators=4), LGBMRanker(n_estimators=4, verbose=-1))


def make_tree_model(rng, is_classification):
    if is_classification:
        return choose_option(
            rng,
            tree.DecisionTreeClassifier(),
            ensemble.RandomForestClassifier(4),
            ensemble.ExtraTreesClassifier(4, max_depth=6),
            ensemble.GradientBoostingClassifier(n_estimators=5, subsample=0.8),
        )
    return choose_option(
        rng,
        tree.DecisionTreeRegressor(max_leaf_nodes=20),
        ensemble.RandomForestRegressor(4),
        ensemble.GradientBoostingRegressor(n_estimators=5, loss="huber"),
    )


def make_histogram_boosting(rng, is_classification):
    if is_classification:
        return ensemble.HistGradientBoostingClassifier(max_iter=5)
    return ensemble.HistGradientBoostingRegressor(
        choose_option(rng, "squared_error", "gamma"), max_iter=5
    )


def make_linear_model(rng, is_classification):
    if is_classification:
        return linear_model.LogisticRegression(C=choose_option(rng, 0.1, 10))
    return choose_option(
        rng, linear_model.Ridge(), linear_model.Lasso(0.1), linear_model.PoissonRegressor()
    )


def make_mlp(rng, is_classification):
    model_class = MLPClassifier if is_classification else MLPRegressor
    activation = choose_option(rng, "relu", "tanh")
    return model_class(
        hidden_layer_sizes=choose_option(rng, (6,), (6, 4)), activation=activation, max_iter=20
    )


def make_kernel_machine(rng, is_classification):
    if is_classification:
        return CalibratedClassifierCV(svm.SVC(), cv=2)
    gaussian_process = GaussianProcessRegressor(
        2 * kernels.RBF(2), alpha=0.1, optimizer=None, normalize_y=True
    )
    return choose_option(
        rng, svm.SVR(), svm.NuSVR(gamma=2), KernelRidge(kernel="rbf"), gaussian_process
    )


def make_black_box_model(rng, is_classification):
    return GaussianNB() if is_classification else svm.SVR(kernel="poly", degree=2)


def make_meta_estimator(rng, is_classification):
    """Return a meta-estimator that wraps one model or combines several."""
    base_models = [
        choose_option(rng, make_xgboost_or_lightgbm, make_tree_model, make_linear_model, make_mlp)(
            rng, is_classification
        )
        for _ in range(2)
    ]
    if rng.random() < 0.3:
        base_models[0] = make_pipeline(preprocessing.MinMaxScaler(), base_models[0])
    named_models = list(zip("ab", base_models, strict=True))
    if is_classification:
        return choose_option(
            rng,
            CalibratedClassifierCV(
                base_models[0], method=choose_option(rng, "sigmoid", "isotonic"), cv=2
            ),
            ensemble.VotingClassifier(named_models, voting="soft", weights=[1, 2]),
            ensemble.BaggingClassifier(base_models[1], 2, bootstrap=False, max_features=0.8),
            ensemble.StackingClassifier(named_models, cv=2),
            multiclass.OneVsRestClassifier(base_models[1]),
            GridSearchCV(base_models[0], {}, cv=2),
        )
    transform, inverse_transform = choose_option(
        rng, (np.log1p, np.expm1), (np.sqrt, np.square), (np.arcsinh, np.sinh)
    )
    return choose_option(
        rng,
        TransformedTargetRegressor(base_models[0], func=transform, inverse_func=inverse_transform),
        ensemble.VotingRegressor(named_models),
        ensemble.StackingRegressor(named_models, choose_option(rng, None, svm.SVR()), cv=2),
        TransformedTargetRegressor(
            make_tree_model(rng, is_classification=False),
            transformer=preprocessing.QuantileTransformer(),
        ),
    )


def make_network(rng, is_classification, n_outputs, n_inputs):
    import skorch  # noqa: PLC0415
    from torch import manual_seed, nn  # noqa: PLC0415

    manual_seed(rng.integers(999))
    hidden_layer = choose_option(
        rng, nn.ReLU(), nn.GELU(), nn.LeakyReLU(0.2), nn.BatchNorm1d(6), nn.Dropout()
    )
    output_activation = choose_option(rng, nn.Identity(), nn.Identity(), nn.ReLU(), nn.Tanh())
    module = nn.Sequential(
        nn.Linear(n_inputs, 6), hidden_layer, nn.Linear(6, n_outputs), output_activation
    )
    params = {"max_epochs": 2, "verbose": 0, "train_split": None}
    if is_classification:
        return skorch.NeuralNetClassifier(module, criterion=nn.CrossEntropyLoss, **params)
    return skorch.NeuralNetRegressor(module, **params)


def make_encoder_steps(rng, X, container):
    """Return pipeline steps that encode `X` as finite numbers of approximately unit scale."""
    numeric_pipeline = make_pipeline(
        SimpleImputer(add_indicator=bool(rng.integers(2))),
        preprocessing.StandardScaler(),
        choose_option(
            rng,
            "passthrough",
            preprocessing.SplineTransformer(3, 2),
            preprocessing.KBinsDiscretizer(3, strategy="uniform", encode="onehot-dense"),
        ),
    )
    if container == "sparse":
        return [SimpleImputer(), preprocessing.MaxAbsScaler()]
    if container == "pandas" and "label" in X and rng.random() < 0.4:
        return [
            choose_option(
                rng,
                skrub.TableVectorizer(),
                category_encoders.BinaryEncoder(cols=["label"]),
                encoding.CountFrequencyEncoder(
                    variables=["label"], ignore_format=True, missing_values="ignore"
                ),
            ),
            numeric_pipeline,
        ]
    if "label" not in X and rng.random() < 0.15:
        return [
            numeric_pipeline,
            make_union(preprocessing.MinMaxScaler(), preprocessing.Binarizer()),
        ]
    if "label" not in X:
        # Drop any component that is only rounding error, which would differ between batches.
        return [numeric_pipeline, PCA(0.9999)] if rng.random() < 0.2 else [numeric_pipeline]
    encoder = choose_option(
        rng, preprocessing.OneHotEncoder(sparse_output=False), preprocessing.OrdinalEncoder()
    )
    numeric_columns = list(X.columns[rng.integers(2) : -1])
    return [make_column_transformer((encoder, ["label"]), (numeric_pipeline, numeric_columns))]


# Repetition sets the probability with which each factory is chosen.
MODEL_FACTORIES = [
    *[make_xgboost_or_lightgbm] * 4,
    *[make_tree_model, make_histogram_boosting, make_linear_model] * 2,
    make_mlp,
    make_kernel_machine,
    make_black_box_model,
    make_network,
    make_catboost,
    *[make_meta_estimator] * 3,
]
# Factories whose models support only one task.
TASK_BY_FACTORY = {
    make_outlier_detector: "regression",
    make_label_only_classifier: "multiclass",
    make_multi_output_regressor: "regression",
    make_ranker: "multiclass",
}
MODEL_FACTORIES += list(TASK_BY_FACTORY)


def make_random_case(rng):
    """Return a fitted model, a pandas frame, and the name of the model's input container."""
    make_model = choose_option(rng, *MODEL_FACTORIES)
    task = choose_option(rng, "regression", "binary", "multiclass")
    if make_model is make_network and not find_spec("torch"):
        make_model = make_mlp
    task = TASK_BY_FACTORY.get(make_model, task)
    is_classification = task != "regression"
    is_tree = make_model in (
        make_xgboost_or_lightgbm,
        make_catboost,
        make_histogram_boosting,
        make_tree_model,
    )
    supports_sparse = make_model in (
        make_xgboost_or_lightgbm,
        make_tree_model,
        make_linear_model,
        make_mlp,
    )
    containers = ["array", "pandas", "pandas", "polars"]
    if supports_sparse:
        containers.append("sparse")
    container = choose_option(rng, *containers)
    is_encoded = not is_tree or rng.random() < 0.3
    label_dtype = None
    if is_encoded and container in ("pandas", "polars"):
        label_dtype = choose_option(rng, None, "str", "category")
    elif container == "pandas" and make_model is not make_tree_model:
        label_dtype = choose_option(rng, None, "category")
    supports_missing = is_encoded or make_model is not make_tree_model
    X = make_table(rng, container, supports_missing, label_dtype)

    ranks = X.apply(lambda column: column.astype(object).rank(pct=True)).astype(float).fillna(1)
    signal = ranks.to_numpy() @ rng.normal(size=X.shape[1]) + 2 * ranks.c0 * ranks.c1
    signal = np.asarray(signal + rng.normal(scale=0.2, size=N_ROWS))
    thresholds = np.quantile(signal, [0.5] if task == "binary" else [0.3, 0.7])
    if is_classification:
        y = np.searchsorted(thresholds, signal)
    else:
        y = np.exp(signal / 3) + choose_option(rng, 0, 0, 1000)

    steps = make_encoder_steps(rng, X, container) if is_encoded else []
    rows = convert_to_container(X, container)
    if make_model is make_network:
        steps.append(preprocessing.FunctionTransformer(partial(np.asarray, dtype="f4")))
        n_encoded_features = make_pipeline(*steps).fit_transform(rows).shape[1]
        n_outputs = y.max() + 1 if is_classification else 1
        model = make_network(rng, is_classification, n_outputs, n_encoded_features)
        if not is_classification:
            y = (y - y.mean()).astype("f4")[:, None]
        if make_pipeline(*steps[:-1]).transform(rows).dtype == "f4":
            steps.pop()  # the cast to float32 is redundant
        encoded_rows = make_pipeline(*steps).transform(rows)
        return make_pipeline(*steps, model.fit(encoded_rows, y)), X, container
    model = make_model(rng, is_classification)
    if "random_state" in model.get_params():
        model.set_params(random_state=0)
    if make_model is make_catboost and label_dtype and not is_encoded:
        model.set_params(cat_features=["label"])
    if make_model is make_catboost and not is_encoded:  # CatBoost rejects nullable dtypes
        X = X.astype({name: float for name in X if X[name].dtype in ("Float64", "Int64")})
        rows = convert_to_container(X, container)
    if make_model is make_ranker:
        encoded_rows = make_pipeline(*steps).fit_transform(rows, y)
        return make_pipeline(*steps, model.fit(encoded_rows, y, group=[20] * 10)), X, container
    if make_model is make_multi_output_regressor:  # some encoders reject a 2D y
        model.fit(make_pipeline(*steps).fit_transform(rows, y), np.c_[y, y * ranks.c1])
        return make_pipeline(*steps, model), X, container
    return (make_pipeline(*steps, model) if steps else model).fit(rows, y), X, container


def make_reference_function(model, raw, target):
    """Return the function to explain, or None if the raw output has no simple reference."""
    if not is_classifier(model):
        predict = getattr(model, "score_samples", model.predict)
        if raw:
            return None
        return lambda rows: predict(rows).reshape(rows.shape[0], -1)[:, target or 0]
    if not hasattr(model, "predict_proba"):
        return None if raw else lambda rows: 1.0 * (model.predict(rows) == target)
    if not raw:
        return lambda rows: model.predict_proba(rows)[:, target]
    final_estimator = model[-1] if hasattr(model, "steps") else model
    has_log_odds = isinstance(final_estimator, LGBMClassifier | XGBClassifier | MLPClassifier)
    if has_log_odds and len(model.classes_) == 2:
        return lambda rows: logit(model.predict_proba(rows)[:, target].astype(float))
    if isinstance(final_estimator, linear_model.LogisticRegression) and len(model.classes_) > 2:
        return lambda rows: model.decision_function(rows)[:, target]
    return None


def enumerate_values(predict, X, row_indices, background_indices, column_to_feature):
    """Return the Shapley values of rows of the frame `X`, and the outputs on all masked rows."""
    coalitions = list_coalitions(column_to_feature.max() + 1)[:, column_to_feature]
    masks = np.repeat(coalitions, len(background_indices), axis=0)
    masked_background_indices = np.resize(background_indices, len(masks))[:, None]
    source_indices = np.concatenate(
        [np.where(masks, row_index, masked_background_indices) for row_index in row_indices]
    )
    masked_rows = pd.DataFrame(
        {name: X[name].array.take(source_indices[:, j]) for j, name in enumerate(X)}
    )
    outputs = predict(masked_rows)
    coalition_values = (
        outputs.astype(float).reshape(len(row_indices), -1, len(background_indices)).mean(axis=2)
    )
    values = np.array([compute_shapley_values(row_values) for row_values in coalition_values])
    return values, outputs


def has_float32_submodel(model):
    """Return whether a submodel computes in float32, even if its wrapper returns float64."""
    nested_types = set(map(type, iter_nested_params(model)))
    # TableVectorizer returns float32, and LogisticRegression preserves that dtype.
    is_cast_to_float32 = {skrub.TableVectorizer, linear_model.LogisticRegression} <= nested_types
    has_xgboost = any(issubclass(nested_type, XGBModel) for nested_type in nested_types)
    return is_cast_to_float32 or has_xgboost


def run_case(seed):
    with warnings.catch_warnings(action="ignore"):
        return _run_case(np.random.default_rng(seed))


def explain_with_other_tree_kernels(estimator, X, background, container):
    """Return the values of a large batch, and without the cache, of a batch and of single rows."""
    large_batch = convert_to_container(pd.concat([X] * 3), container)
    values = [estimator.transform(large_batch)[: len(X)]]
    with patch.object(tree_backend, "_MAX_CACHE_BYTES", 0):
        estimator = clone(estimator).fit(background)
        values.append(estimator.transform(convert_to_container(X, container)))
        single_rows = (convert_to_container(X.iloc[[i]], container) for i in range(len(X)))
        values.append(np.concatenate(list(map(estimator.transform, single_rows))))
    return np.array(values)


def _run_case(rng):
    model, X, container = make_random_case(rng)
    target = rng.integers(len(model.classes_)) if is_classifier(model) else None
    if not is_classifier(model) and model.predict(convert_to_container(X[:2], container)).size == 4:
        target = rng.integers(2)
    raw = rng.random() < 0.4 and make_reference_function(model, raw=True, target=target) is not None
    predict = make_reference_function(model, raw, target)
    row_indices = rng.choice(N_ROWS, N_EXPLAINED_ROWS)
    background_indices = rng.choice(N_ROWS, choose_option(rng, 1, 9, 70))
    column_to_feature = np.arange(X.shape[1])
    feature_groups = None
    if X.shape[1] > 2 and rng.random() < 0.25:
        column_to_feature = np.r_[0, 0, column_to_feature[1:-1]]
        feature_groups = {"pair": [0, 1]}
    expected, outputs = enumerate_values(
        lambda masked_rows: predict(convert_to_container(masked_rows, container)),
        X,
        row_indices,
        background_indices,
        column_to_feature,
    )

    rows = convert_to_container(X.iloc[row_indices], container)
    background = convert_to_container(X.iloc[background_indices], container)
    explainer_name = choose_option(
        rng, "shapley", "shapley", "exact", "sampling", "sampling", "kernel", "rank"
    )
    if explainer_name == "rank":
        estimator = StableRanker(k=1)
    else:
        estimator = ExplanationUncertainty(explainer=explainer_name)
    params = {
        "output": "raw" if raw else "auto",
        "target": target,
        "feature_groups": feature_groups,
    }
    explained_model = FrozenEstimator(model)
    if not raw and rng.random() < 0.08:
        explained_model = predict
        params["target"] = None
    elif (
        container == "array"
        and isinstance(model, LGBMRegressor | XGBRegressor)
        and rng.random() < 0.7
    ):
        if isinstance(model, XGBRegressor) and np.isnan(model.missing):
            explained_model = model.get_booster()
        else:
            explained_model = getattr(model, "booster_", explained_model)
    estimator.set_params(estimator=explained_model, background=background, **params)
    result = estimator.set_params(random_state=0).fit(background).explain(rows)

    is_float32 = outputs.dtype == np.float32 or (X.dtypes == "float32").any() or raw
    is_float32 |= has_float32_submodel(model)
    output_range = float(np.ptp(outputs))
    output_magnitude = float(np.abs(outputs).max())
    if is_float32:
        tolerance = 1e-4 * output_range + 2e-6 * output_magnitude
    else:
        tolerance = 1e-8 * output_range + 1e-11 * output_magnitude
    if not all(method.endswith("exact") for method in result.method.split("+")):
        tolerance += 6 * result.standard_error + 0.01 * output_range
    error = np.max(np.abs(result.values - expected) / (tolerance + 1e-300))
    if result.method == "tree_exact" and explainer_name != "rank":
        kernel_values = explain_with_other_tree_kernels(
            estimator, X.iloc[row_indices], background, container
        )
        error = max(error, np.max(np.abs(kernel_values - expected) / (tolerance + 1e-300)))
    if explainer_name == "shapley" and feature_groups is None and not is_float32:
        actual_faithfulness = estimator.evaluate(rows).faithfulness
        expected_faithfulness = metrics.faithfulness(result.values, predict, rows, background)
        differences = np.abs(actual_faithfulness - expected_faithfulness)
        error = max(error, np.nan_to_num(differences).max() / 1e-4)
    dtypes = ", ".join(map(str, X.dtypes))
    # Describe only a mismatch: the repr of the models takes a third of a case's run time.
    if error <= 1:
        description = ""
    else:
        description = f"{explainer_name} {params}, {container}, {dtypes}: {explained_model} {model}"
    return CaseResult(description, set(result.method.split("+")), float(error))
