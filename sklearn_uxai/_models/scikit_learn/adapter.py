"""The adapter for scikit-learn's models."""

from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn import ensemble, linear_model
from sklearn.base import is_classifier
from sklearn.compose import TransformedTargetRegressor
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.multioutput import MultiOutputRegressor
from sklearn.naive_bayes import CategoricalNB
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.svm import LinearSVC, LinearSVR

from sklearn_uxai._compiled.activations import LINEAR, RELU, SIGMOID, TANH
from sklearn_uxai._compiled.links import (
    EXPONENTIAL,
    IDENTITY,
    LOGISTIC,
    ONE_VS_REST,
    SOFTMAX,
    UNKNOWN,
)
from sklearn_uxai._models.adapter import (
    Adapter,
    Decomposition,
    Submodel,
    Wrapper,
    apply_steps,
    compute_log_odds,
    make_continued_training_error,
)
from sklearn_uxai._models.introspection import iter_nested_params
from sklearn_uxai._models.lightgbm import is_forest
from sklearn_uxai._models.pipelines import split_pipeline
from sklearn_uxai._models.representations.base import Representation
from sklearn_uxai._models.representations.dense import DenseModel, Layer
from sklearn_uxai._models.representations.linear import LinearModel
from sklearn_uxai._models.representations.tree_assembly import concatenate_tree_models
from sklearn_uxai._models.representations.trees import TreeModel
from sklearn_uxai._models.scikit_learn import kernel_machines, trees, wrappers
from sklearn_uxai._models.scikit_learn.size_params import (
    get_size_params,
    get_submodel_fractions,
    has_size_params,
    resolve_size_defaults,
)
from sklearn_uxai._models.size_params import SizeParam, SubsampleFractions
from sklearn_uxai._tables import Table

# The code of each value of an MLP's `activation`.
_MLP_ACTIVATIONS = {"identity": LINEAR, "relu": RELU, "tanh": TANH, "logistic": SIGMOID}
# The link of each value of an MLP's `out_activation_`.
_MLP_LINKS = {"identity": IDENTITY, "logistic": LOGISTIC, "softmax": SOFTMAX, "exp": EXPONENTIAL}
# Linear classifiers whose probabilities are the logistic function or the softmax of their margins.
_LOGISTIC_MODELS = (
    linear_model.LogisticRegression,
    linear_model.LogisticRegressionCV,
    LinearDiscriminantAnalysis,
)


class ScikitLearnAdapter(Adapter):
    """scikit-learn's models, and other subclasses of `BaseEstimator`."""

    def __init__(self, get_adapter: Callable[[Any], Adapter]) -> None:
        # A meta-estimator can hold any library's model, and the registry imports this module.
        self._get_adapter = get_adapter

    def get_refit_params(self, model: Any) -> dict[str, Any]:
        if isinstance(model, MLPClassifier | MLPRegressor):
            epoch_count = len(getattr(model, "loss_curve_", []))
            if epoch_count > model.max_iter:
                raise make_continued_training_error(epoch_count, f"max_iter={model.max_iter}")
        # Histogram boosting decides by the number of rows whether to stop early.
        if hasattr(model, "do_early_stopping_"):
            return {"early_stopping": bool(model.do_early_stopping_)}
        return {}

    def get_size_params(self, model: Any) -> dict[str, SizeParam]:
        if not has_size_params(model):
            return {}
        # A subclass may fix some of its base class's parameters.
        params = model.get_params(deep=False)
        class_params = {name: x for name, x in get_size_params(model).items() if name in params}
        return super().get_size_params(model) | class_params

    def resolve_size_defaults(self, model: Any, reference_model: Any) -> dict[str, Any]:
        return resolve_size_defaults(model, reference_model)

    def get_submodel_fractions(
        self, model: Any, fractions: SubsampleFractions
    ) -> SubsampleFractions:
        return get_submodel_fractions(model, fractions)

    def has_fixed_row_minimum(self, model: Any) -> bool:
        # Histogram boosting ignores a category with fewer than ten rows in a node.
        return getattr(model, "is_categorical_", None) is not None

    def has_validation_split(self, model: Any) -> bool:
        params = model.get_params(deep=False)
        # Gradient boosting has no `early_stopping`, and libsvm cross-validates its probabilities.
        stops_early = params.get("early_stopping", params.get("n_iter_no_change"))
        is_calibrated = params.get("probability") is True
        return bool(stops_early) or is_calibrated or super().has_validation_split(model)

    def predict_raw(self, model: Any, X: Any) -> NDArray[Any]:
        if isinstance(model, MLPClassifier | MLPRegressor):
            margin_model = copy(model)
            margin_model.out_activation_ = "identity"
            margins = self.predict(margin_model, X)
            return margins[:, 1] if is_classifier(model) and model.n_outputs_ == 1 else margins
        if isinstance(model, TransformedTargetRegressor):
            steps, regressor = split_pipeline(model.regressor_)
            return self._get_adapter(regressor).predict_raw(regressor, apply_steps(steps, X))
        # A wrapper's `decision_function` would return a LightGBM forest's sum, and not its mean.
        if (
            is_classifier(model)
            and hasattr(model, "estimator")
            and any(map(is_forest, iter_nested_params(model)))
        ):
            return compute_log_odds(model.predict_proba(X))
        if _has_log_link(model):
            return np.log(model.predict(X))
        if getattr(model, "decision_function_shape", None) == "ovo" and len(model.classes_) > 2:
            raise ValueError(
                "output='raw' needs decision_function_shape='ovr', which gives one margin per "
                f"class, got decision_function_shape='ovo' with {len(model.classes_)} classes."
            )
        return super().predict_raw(model, X)

    def predict_valid_rows(self, model: Any, rows: Table, raw: bool) -> NDArray[Any]:
        X = rows.native
        outputs = None if raw and is_classifier(model) else trees.predict_forest(model, X)
        return self.predict_outputs(model, X, raw) if outputs is None else outputs

    def read_fitted_bytes(self, model: Any) -> bytes | None:
        if type(model).__module__.startswith("sklearn.linear_model") and hasattr(model, "coef_"):
            coefficients = model.coef_.toarray() if sparse.issparse(model.coef_) else model.coef_
            return np.asarray(coefficients).tobytes() + np.asarray(model.intercept_).tobytes()
        return trees.read_fitted_bytes(model)

    def extract_representation(
        self, model: Any, validation_rows: Any, raw: bool
    ) -> Representation | None:
        if isinstance(model, MLPClassifier | MLPRegressor):
            n_hidden_layers = len(model.coefs_) - 1
            activations = [_MLP_ACTIVATIONS[model.activation]] * n_hidden_layers + [LINEAR]
            layers = map(Layer, model.coefs_, model.intercepts_, activations)
            return DenseModel.from_layers(list(layers), _MLP_LINKS[model.out_activation_])
        if isinstance(model, MultiOutputRegressor):
            adapter = self._get_adapter(model.estimators_[0])
            return extract_multioutput_model(adapter, model.estimators_, validation_rows, raw)
        return (
            trees.extract_representation(model)
            or kernel_machines.extract_representation(model, raw)
            or _extract_linear_model(model)
        )

    def unwrap_model(self, model: Any, raw: bool) -> Wrapper | None:
        return wrappers.unwrap_model(model, raw)

    def decompose_model(self, model: Any, raw: bool) -> Decomposition | None:
        submodels = [Submodel(*summand) for summand in wrappers.get_summands(model)]
        return Decomposition(submodels) if submodels else wrappers.decompose_blend(model, raw)

    def get_categorical_columns(self, model: Any) -> Iterable[int]:
        if isinstance(model, CategoricalNB):
            return range(model.n_features_in_)
        is_categorical = getattr(model, "is_categorical_", None)
        return [] if is_categorical is None else np.flatnonzero(is_categorical).tolist()


def extract_multioutput_model(
    adapter: Adapter, models: list[Any], validation_rows: Any, raw: bool
) -> LinearModel | TreeModel | None:
    """Merge one model per output, if all are trees or all are linear, with one simple link."""
    representations = [
        adapter.extract_representation(model, validation_rows, raw)
        for model in models
        if adapter.uses_library_predict(model)
    ]
    links = {x and (x.link, x.scale) for x in representations}
    if links not in ({(IDENTITY, 1)}, {(LOGISTIC, 1)}):
        return None
    link = IDENTITY if links == {(IDENTITY, 1)} else ONE_VS_REST
    if linear_models := [x for x in representations if type(x) is LinearModel]:
        n_columns = validation_rows.shape[1]
        coefficients = np.zeros((len(linear_models), n_columns))
        for output_index, representation in enumerate(linear_models):
            coefficients[output_index, representation.columns] = representation.coefficients[0]
        return LinearModel(coefficients, np.arange(n_columns), link)
    # A binary forest's leaves hold both classes' probabilities, of which the last is the output.
    tree_models = [
        replace(x, values=x.values[:, -1:], link=link)
        for x in representations
        if isinstance(x, TreeModel)
    ]
    return concatenate_tree_models(tree_models) if tree_models else None


def uses_global_generator(param: Any) -> bool:
    """Return whether a nested parameter selects liblinear's or libsvm's global generator."""
    if isinstance(param, str):
        return param == "liblinear"
    return isinstance(param, LinearSVC | LinearSVR) or getattr(param, "probability", None) is True


def _has_log_link(model: Any) -> bool:
    if isinstance(model, linear_model.TweedieRegressor):
        return model.link == "log" or (model.link == "auto" and model.power > 0)
    if isinstance(model, ensemble.HistGradientBoostingRegressor):
        return model.loss in ("poisson", "gamma")
    return isinstance(model, linear_model.PoissonRegressor | linear_model.GammaRegressor)


def _extract_linear_model(model: Any) -> LinearModel | None:
    coefficients = getattr(model, "coef_", None)
    if coefficients is None:
        return None
    if is_classifier(model):
        is_binary = coefficients.ndim == 1 or coefficients.shape[0] == 1
        link = _get_probability_link(model, is_binary=is_binary)
    else:
        link = EXPONENTIAL if _has_log_link(model) else IDENTITY
    return LinearModel.from_coefficients(coefficients, link)


def _get_probability_link(model: Any, *, is_binary: bool) -> int:
    """Return a linear classifier's link, or UNKNOWN.

    A link is never guessed: on rows with probabilities near 0 or 1, a wrong one passes any check.
    """
    is_logistic = isinstance(model, _LOGISTIC_MODELS)
    multi_class = getattr(model, "multi_class", None)  # before scikit-learn 1.8
    if is_binary:
        is_logistic = is_logistic or getattr(model, "loss", None) == "log_loss"
        return LOGISTIC if is_logistic and multi_class != "multinomial" else UNKNOWN
    is_one_vs_rest = multi_class == "ovr" or getattr(model, "solver", None) == "liblinear"
    return SOFTMAX if is_logistic and not is_one_vs_rest else UNKNOWN
