"""Applies the attribution methods of shap and captum to every member."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from sklearn_uxai._models.registry import get_adapter
from sklearn_uxai._models.skorch.calls import (
    as_network_input,
    compute_torch_outputs,
    copy_module,
    get_input_dtype,
    uses_library_predict,
)
from sklearn_uxai._runtime.extras import import_extra
from sklearn_uxai._tables import as_table
from sklearn_uxai._typing import Floats
from sklearn_uxai.explainers._custom import MemberView, MemberwiseExplainer

# By default, shap's maskers subsample a background to this many rows.
_SHAP_MAX_BACKGROUND_ROWS = 100
# Values in other units violate efficiency by far more than this fraction of the output's range.
# tests/explainers/test_bridges.py checks that those raise, and that correct values do not.
_EFFICIENCY_TOLERANCE = 1e-3
# Allows for float32 rounding, relative to the output's magnitude.
_ROUNDING_TOLERANCE = 1e-5


class FromShap(MemberwiseExplainer):
    """Any of shap's explainers, run for each member.

    Its values must sum to the explained output minus the base value, or an error is raised.
    A random method is run four times for each row, to give a standard error.

    Parameters
    ----------
    factory : callable
        Takes a fitted model and the background, both after any column-wise steps of a
        Pipeline, and returns a shap explainer.
    options : dict, default=None
        Keywords for each call of that explainer, such as ``max_evals``.

    Examples
    --------
    >>> import shap
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from sklearn_uxai import ExplanationUncertainty
    >>> from sklearn_uxai.explainers import FromShap
    >>> X, y = load_diabetes(return_X_y=True)
    >>> explainer = ExplanationUncertainty(Ridge(), explainer=FromShap(shap.LinearExplainer))
    >>> explainer.fit(X, y).explain(X[:2]).member_std.shape
    (2, 10)
    """

    requirements = replace(MemberwiseExplainer.requirements, has_output_units=True)
    _method_name = "shap"

    def __init__(
        self, factory: Callable[..., Any], *, options: dict[str, Any] | None = None
    ) -> None:
        self.factory = factory
        self.options = options

    def bind(self, member: MemberView) -> Callable[[Any, int], tuple[Floats, Floats]]:
        """Build the member's shap explainer."""
        background = as_table(member.background)
        explainer = self.factory(member.model, background.native)
        weighted_explainers = [(explainer, 1.0)]
        n_rows = len(background)
        is_at_limit = _count_masker_rows(explainer) == _SHAP_MAX_BACKGROUND_ROWS
        if is_at_limit and n_rows > _SHAP_MAX_BACKGROUND_ROWS:
            # Values are means over the background, so shap can process it in chunks.
            n_chunks = math.ceil(n_rows / _SHAP_MAX_BACKGROUND_ROWS)
            weighted_explainers = [
                (self.factory(member.model, chunk.native), len(chunk) / n_rows)
                for chunk in map(background.take, np.array_split(np.arange(n_rows), n_chunks))
            ]
        return partial(_average_shap_values, weighted_explainers, self.options or {}, member)


def _count_masker_rows(explainer: Any) -> int:
    """Return the number of background rows in a shap explainer's masker, or 0 if it has none."""
    masker = getattr(explainer, "masker", None)
    data = getattr(masker, "data", None)
    return data.shape[0] if data is not None and hasattr(data, "shape") else 0


def _average_shap_values(
    weighted_explainers: list[tuple[Any, float]],
    options: dict[str, Any],
    member: MemberView,
    X: Any,
    target: int,
) -> tuple[Floats, Floats]:
    """Return the weighted means of the explainers' values and of their base values."""
    mean_values: Floats | float = 0.0
    mean_base_values: Floats | float = 0.0
    for explainer, weight in weighted_explainers:
        values, base_values = _compute_shap_values(explainer, options, member, X, target)
        mean_values = mean_values + weight * values
        mean_base_values = mean_base_values + weight * base_values
    return np.asarray(mean_values), np.asarray(mean_base_values)


def _compute_shap_values(
    explainer: Any, options: dict[str, Any], member: MemberView, X: Any, target: int
) -> tuple[Floats, Floats]:
    """Return the values and base values of `target`, or raise if they violate efficiency."""
    explanation = explainer(X, **options)
    values = explanation.values
    values = values.toarray() if sparse.issparse(values) else np.asarray(values)
    outputs = member.predict(X, target)
    output_range = np.ptp(member.predict(member.background, target))
    if explanation.base_values is None:
        base_values = outputs - values.sum(axis=1).T
    else:
        base_values = np.asarray(explanation.base_values).T
    if values.ndim == 3:
        values = values[:, :, target]
        base_values = base_values[target]
    elif member.n_outputs == 2 and target == 0:  # a single set of values is the positive class's
        values = -values
        base_values = (0 if member.raw else 1) - base_values
    base_values = np.broadcast_to(np.ravel(base_values), outputs.shape)
    absolute_error = np.abs(base_values + values.sum(axis=1) - outputs).max()
    scale = max(output_range, np.abs(outputs - base_values).max())
    if absolute_error > _EFFICIENCY_TOLERANCE * scale + _ROUNDING_TOLERANCE * np.abs(outputs).max():
        raise ValueError(
            f"factory returned a {type(explainer).__name__} whose values and base value sum to a "
            f"total that differs from the explained output by {absolute_error:.2g}, so they are "
            "in other units. For a margin, pass output='raw'; for a probability, make factory "
            "return an explainer of probabilities."
        )
    return values, base_values


class FromCaptum(MemberwiseExplainer):
    """Any of captum's attribution methods, run for each skorch member.

    The method receives a module that returns the explained output for every class. A random
    method is run four times for each row, to give a standard error.

    Parameters
    ----------
    method : callable
        Takes a module and returns an object with ``attribute``, as captum's classes do.
    options : dict, default=None
        Keywords for ``attribute``. If it takes ``baselines``, they are the background's
        mean by default; ``"background"`` gives all of its rows.

    Examples
    --------
    >>> from captum.attr import InputXGradient
    >>> from sklearn.datasets import load_diabetes
    >>> from skorch import NeuralNetRegressor
    >>> from torch import nn
    >>> from sklearn_uxai import ExplanationUncertainty
    >>> from sklearn_uxai.explainers import FromCaptum
    >>> X, y = load_diabetes(return_X_y=True)
    >>> nets = [NeuralNetRegressor(nn.Linear(10, 1), max_epochs=1, verbose=0)] * 2
    >>> explainer = ExplanationUncertainty(nets, explainer=FromCaptum(InputXGradient))
    >>> explainer.fit(X, y).explain(X[:3]).member_values.shape
    (2, 3, 10)
    """

    _method_name = "captum"

    def __init__(
        self, method: Callable[..., Any], *, options: dict[str, Any] | None = None
    ) -> None:
        self.method = method
        self.options = options

    @property
    def _has_mean_baseline(self) -> bool:  # type: ignore[override]
        return "baselines" not in (self.options or {})

    def bind(self, member: MemberView) -> "_CaptumCall":
        """Build the member's captum method."""
        net = member.model[-1] if member.row_shape else member.model
        if not (get_adapter(net).is_network and uses_library_predict(net)):
            raise ValueError(
                "FromCaptum needs a skorch network as estimator, preceded only by column-wise "
                f"steps, got {type(net).__name__}. Use explainer='integrated_gradients' or "
                "'shapley'."
            )
        module = import_extra("torch", "torch").nn.Module()
        # A copy, because captum does not remove its hooks if a call is interrupted.
        module.inner = copy_module(net.module_)
        module.forward = partial(compute_torch_outputs, net, module.inner, raw=member.raw)
        return _CaptumCall(self.method(module.eval()), self.options or {}, member, net)


@dataclass(frozen=True)
class _CaptumCall:
    """The attribution function of one member, with a captum method."""

    method: Any
    options: dict[str, Any]
    member: MemberView
    net: Any

    def _to_tensor(self, X: Any) -> Any:
        rows = as_network_input(X, get_input_dtype(self.net.module_))
        row_shape = self.member.row_shape or (-1,)
        rows = rows.reshape(len(rows), *row_shape)
        return import_extra("torch", "torch").as_tensor(rows, device=self.net.device)

    def __call__(self, X: Any, target: int) -> tuple[Floats, float] | Floats:
        options = dict(self.options)
        background = self._to_tensor(self.member.background)
        # A NoiseTunnel passes `baselines` on to the method that it wraps.
        inner_method = getattr(self.method, "attribution_method", self.method)
        if isinstance(options.get("baselines"), str):
            if options["baselines"] != "background":
                raise ValueError(
                    "options['baselines'] must be 'background', a number or a tensor, got "
                    f"{options['baselines']!r}."
                )
            options["baselines"] = background
        elif "baselines" in inspect.signature(inner_method.attribute).parameters:
            options.setdefault("baselines", background.mean(dim=0, keepdim=True))
        inputs = self._to_tensor(X).requires_grad_()
        attributions = self.method.attribute(inputs, target=target, **options)
        values = attributions.detach().flatten(1).cpu().numpy()
        if options.get("baselines") is None:
            return values
        # `baselines` may be a scalar, so broadcast it to the shape of a row.
        baselines = options["baselines"] + background.new_zeros(background[:1].shape)
        baseline_rows = baselines.flatten(1).cpu().numpy()
        return values, float(self.member.predict(baseline_rows, target).mean())
