"""The base adapter, which accesses a model through scikit-learn's public interface alone."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit
from sklearn.base import RegressorMixin, clone, is_classifier
from sklearn.utils import get_tags

from sklearn_uxai._compiled.links import NO_CURVE
from sklearn_uxai._models.callbacks import remove_file_writers
from sklearn_uxai._models.fixed import FixedModel, Function
from sklearn_uxai._models.introspection import (
    get_library_name,
    has_custom_outputs,
    is_known_library,
)
from sklearn_uxai._models.output_type import (
    OutputType,
    SurvivalCurve,
    SurvivalScale,
    get_quantile_type,
)
from sklearn_uxai._models.representations.base import Representation
from sklearn_uxai._models.size_params import CONVENTIONAL_SIZE_PARAMS, SizeParam, SubsampleFractions
from sklearn_uxai._tables import Table, copy_if_mutable
from sklearn_uxai._typing import Floats, Indices


class Wrapper(NamedTuple):
    """A model whose output is `link(scale * inner_output + shift) + offset`.

    Attributes
    ----------
    inner_model : estimator
        The model that gives `inner_output`.
    is_inner_raw : bool
        Whether `inner_output` is a margin, as opposed to a prediction or a probability.
    curve : ndarray
        The parameters of a link that has any, such as an isotonic calibration's table.
    """

    inner_model: Any
    is_inner_raw: bool
    link: int
    scale: float = 1.0
    shift: float = 0.0
    offset: float = 0.0
    curve: Floats = NO_CURVE


class Submodel(NamedTuple):
    """A model inside another, with the transformers that precede it."""

    steps: tuple[Any, ...]
    model: Any
    weight: float = 1.0
    is_raw: bool = False


class Decomposition(NamedTuple):
    """Submodels, and a model of their concatenated outputs. Without one, they are summed."""

    submodels: list[Submodel]
    blender: Any = None


class GradientSource(Protocol):
    """Computes a model's gradients with respect to its input columns."""

    @property
    def name(self) -> str:
        """The prefix of the method names that results report, such as "autograd"."""

    def integrate_gradients(
        self, start: Floats, ends: Floats, nodes: Floats, weights: Floats, targets: Indices, /
    ) -> Floats:
        """Return the weighted sum of gradients on the straight path from `start` to each end.

        `nodes` and `weights` are a quadrature rule on [0, 1], and `targets` holds the output to
        differentiate on each path. The result has the shape of `ends`, (n_paths, n_columns).
        """


class Adapter:
    """Handles any model. A library's adapter overrides what that library does differently.

    Attributes
    ----------
    needs_class_codes : bool
        Whether the library mishandles labels other than 0, 1, 2...
    absent_is_missing : bool
        Whether an entry that a sparse matrix does not store is a missing value, and not zero.
    offset_name : str or None
        The argument of `fit` that is added to each row's margin.
    is_network : bool
        Whether the model has no seed parameter and takes one type of array, and so is fitted by
        `fit_clone`.
    """

    needs_class_codes = False
    absent_is_missing = False
    offset_name: str | None = None
    is_network = False

    def wrap_model(self, model: Any) -> FixedModel | None:
        """Wrap a model that is not a scikit-learn estimator. Return None if it cannot predict."""
        function = getattr(model, "predict", model)
        return Function(function) if callable(function) and not isinstance(model, type) else None

    def clone(self, model: Any) -> Any:
        """Return an unfitted copy."""
        return clone(model)

    def get_seed_params(self, model: Any) -> dict[str, Any]:
        """Return the model's top-level seed parameters, under any of their usual names."""
        return {
            name: value
            for name, value in model.get_params(deep=False).items()
            if name in ("random_state", "seed") or name.endswith("_seed")
            if not isinstance(value, bool | str)  # scikit-learn's marker is "deprecated"
        }

    def get_output_type(self, model: Any) -> OutputType:
        """Return the type of the model's outputs. Only a classifier may be unfitted."""
        if is_classifier(model):
            return OutputType.PROBABILITY if hasattr(model, "predict_proba") else OutputType.LABEL
        if self.get_survival_scale(model):
            return OutputType.RISK
        if get_output_method(model) != "predict" or get_tags(model).estimator_type == "ranker":
            return OutputType.SCORE
        quantile_level = _find_quantile_level(model)
        return OutputType.MEAN if quantile_level is None else get_quantile_type(quantile_level)

    def get_survival_scale(self, model: Any) -> SurvivalScale | None:
        """Return the scale of a survival model, fitted or not, or None for any other model."""
        return None

    def get_survival_curve(
        self, model: Any, time: float, X: Any, estimate_log_baseline: Callable[[Floats], float]
    ) -> SurvivalCurve | None:
        """Return the survival probability at `time` as a function of the margin, if it is one.

        `X` holds the training rows. A model without a baseline hazard passes their margins to
        `estimate_log_baseline`.
        """
        return None

    def predict_survival(self, model: Any, X: Any, time: float) -> Floats:
        """Return the survival probabilities at `time`, of a model that has no `SurvivalCurve`."""
        raise ValueError(
            f"time={time} needs a survival function, but {get_model_name(model)} has none. Use "
            "time=None to explain its prediction."
        )

    def extract_survival(self, model: Any, time: float) -> Representation | None:
        """Return the representation of `predict_survival`, or None."""
        return None

    def get_refit_params(self, model: Any) -> dict[str, Any]:
        """Return the parameters with which a clone repeats a fitted model's training, on any rows.

        Raise a ValueError that names the difference if no parameters can.
        """
        return {}

    def get_size_params(self, model: Any) -> dict[str, SizeParam]:
        """Return an unfitted model's top-level parameters whose effect depends on the row count."""
        params = model.get_params(deep=False)
        return {name: x for name, x in CONVENTIONAL_SIZE_PARAMS.items() if name in params}

    def resolve_size_defaults(self, model: Any, reference_model: Any) -> dict[str, Any]:
        """Return the parameters that the library derives from the row count, for all rows.

        `reference_model` is `model` fitted on all rows, or None if that is not accessible.
        """
        return {}

    def get_submodel_fractions(
        self, model: Any, fractions: SubsampleFractions
    ) -> SubsampleFractions:
        """Return the fractions that nested estimators see, when `model` gets `fractions`."""
        return fractions

    def has_fixed_row_minimum(self, model: Any) -> bool:
        """Return whether a fitted model used a minimum row count that no parameter sets."""
        return False

    def has_validation_split(self, model: Any) -> bool:
        """Return whether an unfitted model may evaluate some training rows on a fit of others."""
        params = model.get_params(deep=False)
        return "cv" in params or not is_known_library(type(model))

    def is_early_stopped(self, model: Any) -> bool:
        """Return whether `get_refit_params` fixes a number of rounds chosen on a validation set."""
        return False

    def has_training_params(self, model: Any) -> bool:
        """Return whether `get_params` is known to hold the parameters of the model's training."""
        return True

    def disable_file_output(self, model: Any, create_directory: Callable[[], str]) -> None:
        """Change an unfitted clone so that its fit writes to none of the user's files.

        `create_directory` returns a new temporary directory, which is deleted after the fit.
        """
        params = model.get_params(deep=False)
        has_cache = params.get("memory") is not None
        if has_cache and get_library_name(type(model)) in ("sklearn", "imblearn"):
            model.set_params(memory=None)
        if isinstance(params.get("callbacks"), list | tuple):
            model.set_params(callbacks=remove_file_writers(params["callbacks"]))

    def get_ignored_columns(self, model: Any) -> Iterable[int]:
        """Return the indices of the columns that the model is configured to ignore."""
        return []

    def create_seed_context(self, model: Any, seed: int) -> AbstractContextManager[None]:
        """Return the context in which to fit a model that has no seed among its parameters."""
        return nullcontext()

    def fit_clone(self, model: Any, X: Any, y: Any, seed: int, fit_params: dict[str, Any]) -> Any:
        """Return a clone of a network, trained from `seed`. A classifier's `y` holds codes."""
        raise NotImplementedError

    def get_thread_params(self, model: Any) -> list[str]:
        """Return the names of the parameters that must be 1 for the model to use one thread."""
        return []

    def predict_outputs(self, model: Any, X: Any, raw: bool = False) -> NDArray[Any]:
        """Return the result of `predict` or `predict_raw`, with one column for each class."""
        # A meta-estimator may transform its input in place.
        if any(hasattr(model, name) for name in ("steps", "estimator", "estimators", "regressor")):
            X = copy_if_mutable(X)
        outputs = np.asarray(self.predict_raw(model, X) if raw else self.predict(model, X))
        n_rows = count_rows(X)
        n_columns = len(model.classes_) if is_classifier(model) else max(outputs.size // n_rows, 1)
        if raw and is_classifier(model) and n_columns == 2 and outputs.size == n_rows:
            outputs = np.column_stack([-outputs, outputs])
        if outputs.shape[:1] != (n_rows,) or outputs.size != n_rows * n_columns:
            expected_output = (
                f"{n_columns} values" if is_classifier(model) else "a value, or a row of values,"
            )
            raise ValueError(
                f"{get_model_name(model)} returned an array of shape {outputs.shape} for {n_rows} "
                f"rows. It must return {expected_output} for each row."
            )
        if outputs.dtype.kind != "f":
            try:
                outputs = outputs.astype(np.float64)
            except (TypeError, ValueError) as error:
                raise ValueError(
                    f"{get_model_name(model)} must return numbers, got dtype={outputs.dtype} "
                    f"({error}). To explain a label, return whether it is predicted."
                ) from None
        return outputs.reshape(n_rows, n_columns)

    def predict_valid_rows(self, model: Any, rows: Table, raw: bool) -> NDArray[Any]:
        """Return the result of `predict_outputs`, without the library's slow input checks."""
        return self.predict_outputs(model, rows.native, raw)

    def read_fitted_bytes(self, model: Any) -> bytes | None:
        """Return a copy of the fitted arrays, if that detects an edit faster than a prediction."""
        return None

    def predict_labels(self, model: Any, X: Any) -> NDArray[Any]:
        """Return the result of the model's `predict`, as a 1d array."""
        return np.ravel(model.predict(copy_if_mutable(X)))

    def predict(self, model: Any, X: Any) -> NDArray[Any]:
        """Return predictions or scores, or a classifier's probabilities or else votes."""
        if not is_classifier(model):
            return getattr(model, get_output_method(model) or "predict")(X)
        if self.get_output_type(model) is OutputType.PROBABILITY:
            return model.predict_proba(X)
        return (self.predict_labels(model, X)[:, None] == model.classes_).astype(np.float64)

    def predict_raw(self, model: Any, X: Any) -> NDArray[Any]:
        """Return the margins, or the log-odds of a classifier that has none."""
        if not is_classifier(model):
            return self.predict(model, X)
        if hasattr(model, "decision_function"):
            return model.decision_function(X)
        return compute_log_odds(self.predict(model, X))

    def uses_library_predict(self, model: Any) -> bool:
        """Return whether no prediction method is overridden, which extraction requires."""
        return not has_custom_outputs(model)

    def extract_representation(
        self, model: Any, validation_rows: Any, raw: bool
    ) -> Representation | None:
        """Return the model's representation, or None. `validation_rows` is valid input for it."""
        return None

    def unwrap_model(self, model: Any, raw: bool) -> Wrapper | None:
        """Return the one inner model, if the output is a known function of that model's."""
        return None

    def decompose_model(self, model: Any, raw: bool) -> Decomposition | None:
        """Return the submodels, if the output may depend on their outputs alone."""
        return None

    def create_gradient_source(
        self, model: Any, validation_rows: Any, raw: bool
    ) -> GradientSource | None:
        """Return a gradient source that needs no extracted model, or None."""
        return None

    def get_stored_name(self, name: Any) -> str:
        """Return a column's label as `feature_names_in_` would hold it."""
        return str(name)

    def get_categorical_columns(self, model: Any) -> Iterable[int]:
        """Return the indices of the columns that the model treats as categorical."""
        return []

    def reset_offset(self, model: Any) -> None:
        """Make a model that was fitted with offsets predict at an offset of zero."""


def _find_quantile_level(model: Any) -> Any:
    """Return the quantile that a regressor estimates, under the usual parameter names, or None."""
    param_names = ["quantile", "default_quantiles"]
    if hasattr(model, "loss"):
        param_names = [*param_names, "alpha"] if model.loss == "quantile" else []
    levels = (getattr(model, name, None) for name in param_names)
    return next((x for x in levels if x is not None and not isinstance(x, str)), None)


def make_continued_training_error(round_count: int, setting: str) -> ValueError:
    """Return the error for a model that trained for longer than its parameters allow."""
    return ValueError(
        f"it was trained for {round_count} rounds, but one call of fit with {setting} trains for "
        "fewer. It continued from an earlier model, as with init_model, warm_start or "
        "partial_fit; train it in one call instead"
    )


def count_rows(X: Any) -> int:
    """Return the number of rows in any container."""
    return int(X.shape[0] if hasattr(X, "shape") else len(X))


def get_model_name(model: Any) -> str:
    """Return the name of a model for use in messages."""
    if isinstance(model, Function):
        return f"The function {getattr(model.model, '__name__', type(model.model).__name__)}"
    if hasattr(type(model), "get_untagged_model"):
        return get_model_name(model.get_untagged_model())
    return type(model.model if isinstance(model, FixedModel) else model).__name__


def get_output_method(model: Any) -> str | None:
    """Return the name of the method that gives a non-classifier's numeric output, or None.

    The `predict` of an outlier detector, a mixture or a clusterer returns labels.
    """
    if isinstance(model, RegressorMixin):  # a StackingRegressor has no `predict` until it is fitted
        return "predict"
    method_names = ["score_samples", "decision_function"]
    if get_tags(model).estimator_type in ("regressor", "ranker", None):
        method_names.insert(0, "predict")
    return next((name for name in method_names if hasattr(model, name)), None)


def apply_steps(steps: tuple[Any, ...], X: Any) -> Any:
    """Apply fitted transformers in order."""
    X = copy_if_mutable(X) if steps else X
    for step in steps:
        X = step.transform(X)
    return X


def compute_log_odds(probabilities: NDArray[Any]) -> NDArray[Any]:
    """Return the log-odds of each class, or of the positive class if there are two."""
    if probabilities.shape[1] != 2:
        return logit(probabilities)
    with np.errstate(divide="ignore"):
        return np.log(probabilities[:, 1]) - np.log(probabilities[:, 0])
