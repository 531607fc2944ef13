"""Fits the models in the `estimator` parameter, and the retrained models of `n_retrains`."""

from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils.metadata_routing import process_routing

from sklearn_uxai._engine.state import FittedModels
from sklearn_uxai._ensemble.base import BaseUncertainEnsemble
from sklearn_uxai._ensemble.fit_params import has_group_splitter, prefix_final_step_params
from sklearn_uxai._ensemble.network_member import adapt_network
from sklearn_uxai._ensemble.sampling_units import get_groups
from sklearn_uxai._fitting.model_resolution import (
    is_frozen,
    needs_targets,
    resolve_models,
    warn_if_fitted,
)
from sklearn_uxai._fitting.options import FitGenerators, FitOptions, TrainingData
from sklearn_uxai._fitting.retraining import (
    check_retrained_models,
    check_retrained_units,
    fit_retrained_models,
    get_single_model,
)
from sklearn_uxai._models.adapter import apply_steps
from sklearn_uxai._models.model_types import as_estimator, get_final_step
from sklearn_uxai._models.multilabel import check_label_indicators, wrap_multilabel_model
from sklearn_uxai._models.pipelines import split_pipeline
from sklearn_uxai._models.registry import get_adapter
from sklearn_uxai._models.tagged_classifier import is_clusterer, set_frozen_classes
from sklearn_uxai._models.training import (
    clone_model,
    deepcopy_models,
    fit_model,
    has_offsets,
    seed_model,
)
from sklearn_uxai._runtime.randomness import draw_seed
from sklearn_uxai._tables import Table, copy_if_mutable


def fit_models(
    owner: BaseEstimator, estimator: Any, data: TrainingData, options: FitOptions
) -> FittedModels:
    """Fit clones of `estimator`. `owner` is the estimator whose metadata routing applies."""
    rng = FitGenerators.from_seed(options.seed).models
    groups = get_groups(data.table.native, data.fit_params.get("groups"), options.group_by)
    templates = resolve_models(estimator, options.n_jobs)
    if options.is_deployed:
        templates = [get_single_model(as_estimator(estimator))]
    models = [adapt_network(clone_model(template)) for template in templates]
    n_retrains = options.n_retrains if options.retrained is None else 0
    _check_clusterers(templates, n_retrains)
    if data.y is None and needs_targets(templates, n_retrains):
        raise _make_missing_targets_error(owner, n_retrains)
    warn_if_fitted(estimator)
    per_model_params = _route_fit_params(owner, data.fit_params, len(models))
    if has_offsets(data.fit_params):  # `fit_model` then modifies a frozen model's intercept
        models = deepcopy_models(models)
    for model, fit_params in zip(models, per_model_params, strict=True):
        seed_model(model, rng, overwrite=False)
        _fit_one_model(model, data._replace(fit_params=fit_params), groups, options)
    models = [_wrap_if_multilabel(model, data.table.take(slice(2))) for model in models]
    if not options.is_deployed:
        return FittedModels(models if isinstance(estimator, list | tuple) else models[0])
    if options.retrained is not None:
        check_retrained_models(models[0], data.table, options.retrained)
        check_retrained_units(options.retrained, groups, options.block_size)
        return FittedModels(models[0], options.retrained)
    retrained = fit_retrained_models(
        models[0],
        data.table,
        data.y,
        {**per_model_params[0], "groups": groups},
        # The training procedure of a model that was fitted above is known.
        verify_reproduction=is_frozen(models[0]) and options.verifies_reproduction,
        retrain=options.retrain,
        n_estimators=options.n_retrains,
        block_size=options.block_size,
        n_jobs=options.n_jobs,
        random_state=draw_seed(rng),
    )
    return FittedModels(models[0], retrained)


def _wrap_if_multilabel(model: Any, rows: Table) -> Any:
    """Wrap a fitted classifier that predicts several labels for each of `rows`."""
    steps, classifier = split_pipeline(model)
    if not is_classifier(classifier) or hasattr(type(classifier), "__uxai_members__"):
        return model
    classes = classifier.classes_
    if any(map(np.ndim, classes)):
        check_label_indicators(np.concatenate(classes), "estimator.classes_")
        return wrap_multilabel_model(model)
    is_indexed = np.array_equal(classes, np.arange(len(classes)))
    has_one_output = getattr(classifier, "n_outputs_", None) == 1 or hasattr(classifier, "module_")
    if has_one_output or not (is_indexed and hasattr(classifier, "predict")):
        return model
    labels = get_adapter(classifier).predict_labels(classifier, apply_steps(steps, rows.native))
    return wrap_multilabel_model(model) if len(labels) > len(rows) else model


def _check_clusterers(models: list[Any], n_retrains: int) -> None:
    """Raise unless a clusterer is a single, frozen model."""
    has_clusterer = any(is_clusterer(split_pipeline(_get_base_model(x))[1]) for x in models)
    is_single_frozen = len(models) == 1 and is_frozen(models[0]) and not n_retrains
    if has_clusterer and not is_single_frozen:
        raise ValueError(
            "A clusterer cannot be retrained or compared with others, since each fit numbers its "
            "clusters differently. Pass one fitted model in a FrozenEstimator, with n_retrains=0."
        )


def _get_base_model(model: Any) -> Any:
    final_model = get_final_step(model)
    return final_model.estimator if isinstance(final_model, BaseUncertainEnsemble) else final_model


def _make_missing_targets_error(owner: BaseEstimator, n_retrains: int) -> ValueError:
    remedy = "To explain a model that is already fitted, wrap it in sklearn.frozen.FrozenEstimator."
    if n_retrains:
        remedy = f"n_retrains={n_retrains} fits clones of the model on X and y."
    return ValueError(
        f"{type(owner).__name__} requires y to be passed, but the target y is None. {remedy}"
    )


def _route_fit_params(
    owner: BaseEstimator, fit_params: dict[str, Any], model_count: int
) -> list[dict[str, Any]]:
    if not get_config()["enable_metadata_routing"]:
        return [fit_params] * model_count
    routed_params = process_routing(owner, "fit", **fit_params)
    return [routed_params[f"estimator_{i}"]["fit"] for i in range(model_count)]


def _fit_one_model(model: Any, data: TrainingData, groups: Any, options: FitOptions) -> None:
    final_model = get_final_step(model)
    is_ensemble = isinstance(final_model, BaseUncertainEnsemble)
    if is_ensemble and options.block_size != "auto":
        final_model.set_params(block_size=options.block_size)
    fit_params = dict(data.fit_params)
    if options.is_deployed:  # the groups are for the retrained models
        fit_params.pop("groups", None)
    has_group_by = is_ensemble and options.group_by is not None and final_model.group_by is not None
    if groups is not None and not has_group_by and (is_ensemble or has_group_splitter(model)):
        fit_params["groups"] = groups
    rows = data.table.native
    if not isinstance(model, FrozenEstimator | BaseUncertainEnsemble):  # it may modify its input
        rows = copy_if_mutable(rows)
    fit_model(model, rows, data.y, prefix_final_step_params(model, fit_params), options.seed)
    set_frozen_classes(model, data.table, data.y)
