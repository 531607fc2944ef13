"""Adapts torch modules with named inputs or several heads to flat rows and a single output."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from types import ModuleType
from typing import Any

from sklearn.frozen import FrozenEstimator

from sklearn_uxai._engine.schema import InputLayout
from sklearn_uxai._ensemble.base import BaseUncertainEnsemble
from sklearn_uxai._fitting.options import FitOptions
from sklearn_uxai._models.model_types import as_estimator
from sklearn_uxai._models.registry import get_adapter
from sklearn_uxai._models.skorch.calls import BareModule
from sklearn_uxai._models.training import clone_model
from sklearn_uxai._tables import Table, as_table
from sklearn_uxai._tables.named_inputs import NamedInput, split_inputs

# An output whose first axis has this unusual length is taken to have one entry for each row.
_N_PROBE_ROWS = 7


def flatten_modules(
    estimator: Any, layout: InputLayout, table: Table, options: FitOptions
) -> tuple[Any, FitOptions]:
    """Return an estimator of `table`, and options whose `target` concerns the selected head."""
    if not layout.inputs and options.target is None:
        return estimator, options
    is_list = isinstance(estimator, list | tuple)
    models = list(estimator) if is_list else [estimator]
    pairs = [_flatten_model(model, layout, table, options.target) for model in models]
    flat_models = [model for model, _ in pairs]
    if all(flat is model for flat, model in zip(flat_models, models, strict=True)):
        return estimator, options
    retrain = options.retrain and _FlatRetrainFunction(
        options.retrain, layout.inputs, options.target
    )
    options = replace(options, target=pairs[0][1], retrain=retrain)
    return flat_models if is_list else flat_models[0], options


def _import_flat_module() -> ModuleType:
    """Import the module that needs torch, which is an optional dependency."""
    return import_module("sklearn_uxai._models.skorch.flat_module")


def _flatten_model(model: Any, layout: InputLayout, table: Table, target: Any) -> tuple[Any, Any]:
    """Return the model, which is `model` itself if it needs no change, and its target."""
    estimator = as_estimator(model)
    is_frozen = isinstance(estimator, FrozenEstimator)
    inner_model = estimator.estimator if is_frozen else estimator
    # `split_layout` has put a module of images after a step that restores their shape.
    has_row_shape = bool(layout.shape) and hasattr(inner_model, "steps")
    final_model = inner_model.steps[-1][1] if has_row_shape else inner_model
    if isinstance(final_model, BareModule):
        rows = table.take(slice(_N_PROBE_ROWS)).native
        rows = rows.reshape(-1, *layout.shape) if has_row_shape else rows
        flat_model, target = _import_flat_module().flatten_bare_module(
            final_model, layout.inputs, rows, target
        )
        if flat_model is final_model:
            return model, target
        if has_row_shape:
            flat_model = type(inner_model)([*inner_model.steps[:-1], ("model", flat_model)])
        return FrozenEstimator(flat_model), target
    if not layout.inputs:
        return model, target
    if isinstance(estimator, BaseUncertainEnsemble):
        base_model, _ = _flatten_model(estimator.estimator, layout, table, target)
        return clone_model(estimator).set_params(estimator=base_model), target
    if not get_adapter(inner_model).is_network:
        raise ValueError(
            "X is a dict of inputs, which needs a torch module or a skorch net as estimator, but "
            f"that is a {type(getattr(model, 'estimator', model)).__name__}. Use a data frame."
        )
    flat_net = _import_flat_module().flatten_net_inputs(inner_model, layout.inputs)
    return FrozenEstimator(flat_net) if is_frozen else flat_net, target


@dataclass(frozen=True)
class _FlatRetrainFunction:
    """Calls a user's `retrain` on rows like those in `fit`, and flattens the model it returns."""

    retrain: Callable[..., Any]
    inputs: tuple[NamedInput, ...]
    target: Any

    def __call__(self, X: Any, *arguments: Any) -> Any:
        rows = split_inputs(self.inputs, X) if self.inputs else X
        model = self.retrain(rows, *arguments)
        return _flatten_model(model, InputLayout(inputs=self.inputs), as_table(X), self.target)[0]
