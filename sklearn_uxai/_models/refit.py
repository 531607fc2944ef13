"""Recovers, from a fitted model, an unfitted one that repeats its training procedure."""

from collections.abc import Iterator
from typing import Any

from sklearn.frozen import FrozenEstimator
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import Pipeline

from sklearn_uxai._models.introspection import is_estimator, iter_nested_params
from sklearn_uxai._models.multilabel import MultiLabelModel
from sklearn_uxai._models.pipelines import get_unprefixed_name
from sklearn_uxai._models.registry import get_adapter
from sklearn_uxai._models.scikit_learn.one_vs_rest import PerClassOneVsRest
from sklearn_uxai._models.scikit_learn.wrappers import get_wrapped_models
from sklearn_uxai._models.training import clone_model

# The fit arguments, besides those for `eval_set`, that would stop training before a fixed round.
_STOPPING_ARGUMENTS = {"early_stopping_rounds", "use_best_model"}
# The fit arguments that continue training from another model, which a refit cannot reproduce.
_INITIAL_MODEL_ARGUMENTS = {"init_model", "xgb_model"}


def make_refit_template(model: Any) -> Any:
    """Return an unfitted clone of a fitted model, with its search or early stopping results."""
    if isinstance(model, FrozenEstimator):
        return make_refit_template(model.estimator)
    if hasattr(model, "best_estimator_"):
        return make_refit_template(model.best_estimator_)
    if type(model) is OneVsRestClassifier and _has_differing_searches(model):
        templates = list(map(make_refit_template, model.estimators_))
        return PerClassOneVsRest(templates[0], templates)
    params = get_adapter(model).get_refit_params(model)
    params |= {name: make_refit_template(x) for name, x in _get_fitted_params(model).items()}
    template = clone_model(model)
    return template.set_params(**params) if params else template


def _has_differing_searches(model: Any) -> bool:
    """Return whether the searches inside a wrapper selected different parameters."""
    distinct_best_params = {
        repr([getattr(value, "best_params_", None) for value in iter_nested_params(inner_model)])
        for inner_model in get_wrapped_models(model)
    }
    return len(distinct_best_params) > 1


def _get_fitted_params(model: Any) -> dict[str, Any]:
    """Return the fitted counterpart of each of a wrapper's estimator parameters, by name."""
    if isinstance(model, Pipeline):
        return dict(model.steps[-1:])
    if isinstance(model, MultiLabelModel):
        return {"estimator": model.estimator}
    inner_models = get_wrapped_models(model)
    if inner_models and hasattr(model, "named_estimators_"):
        return {
            name: model.named_estimators_[name]
            for name, estimator in model.estimators
            if _is_unfrozen_estimator(estimator)
        }
    # Searches that selected different parameters in each fold have no single result, so are rerun.
    if not inner_models or _has_differing_searches(model):
        return {}
    return {
        name: inner_models[0]
        for name in ("estimator", "regressor")
        if _is_unfrozen_estimator(getattr(model, name, None))
    }


def _is_unfrozen_estimator(value: Any) -> bool:
    return is_estimator(value) and not isinstance(value, FrozenEstimator)


def iter_fitted_models(model: Any) -> Iterator[Any]:
    """Yield the fitted models whose procedure `make_refit_template` recovers."""
    if isinstance(model, FrozenEstimator):
        yield from iter_fitted_models(model.estimator)
    elif hasattr(model, "best_estimator_"):
        yield from iter_fitted_models(model.best_estimator_)
    else:
        yield model
        for inner_model in _get_fitted_params(model).values():
            yield from iter_fitted_models(inner_model)


def get_refit_arguments(model: Any, fit_params: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `fit` for a template, without those that its parameters replace."""
    models = list(iter_fitted_models(model))
    is_early_stopped = any(get_adapter(x).is_early_stopped(x) for x in models)
    recovered_names = {name for x in models for name in get_adapter(x).get_refit_params(x)}
    refit_arguments = {}
    for name, value in fit_params.items():
        unprefixed_name = get_unprefixed_name(name)
        if unprefixed_name in _INITIAL_MODEL_ARGUMENTS and value is not None:
            raise ValueError(
                f"it continues from the {type(value).__name__} passed as {name}, whose training "
                "cannot be repeated; train it in one call instead"
            )
        if unprefixed_name in recovered_names and unprefixed_name != "callbacks":
            continue
        if not is_early_stopped:
            refit_arguments[name] = value
        elif unprefixed_name == "callbacks" and value is not None:
            refit_arguments[name] = [x for x in value if not hasattr(x, "stopping_rounds")]
        elif "eval_" not in unprefixed_name and unprefixed_name not in _STOPPING_ARGUMENTS:
            refit_arguments[name] = value
    return refit_arguments
