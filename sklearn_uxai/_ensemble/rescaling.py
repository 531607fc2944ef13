"""Adapts a model's hyperparameters, so that a fit on a subsample emulates a fit on all rows.

On a subsample, a penalty weighs more against the loss, and a minimum row count is harder to reach.
Rescaling the hyperparameters has the effect of repeating the rows. Unlike repeated rows, it cannot
leak into a validation split, and unlike sample weights, it reaches every nested model.
"""

from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import ParameterGrid, ParameterSampler

from sklearn_uxai._ensemble.member_fit import FittedMember
from sklearn_uxai._ensemble.row_subsets import get_fitted_submodel, iter_unfrozen_submodels
from sklearn_uxai._models.introspection import get_library_name
from sklearn_uxai._models.outputs import predict_sorted_outputs
from sklearn_uxai._models.pipelines import split_pipeline
from sklearn_uxai._models.registry import get_adapter
from sklearn_uxai._models.scaled_risk import scale_risk_scores
from sklearn_uxai._models.scikit_survival import is_survival_forest
from sklearn_uxai._models.size_params import SubsampleFractions
from sklearn_uxai._models.training import clone_model, has_validation_split

# A randomized search samples from this many rescaled candidates, or from all if there are fewer.
_MIN_SAMPLED_CANDIDATES = 256
# Repeating more rows than this would nearly double the time of each member's fit.
_MAX_REPEATED_ROWS = 10_000


class MemberTemplate(NamedTuple):
    """An unfitted model for a subsample, and how many times to repeat each of its rows."""

    model: Any
    repeat_count: int = 1


def create_member_template(
    model: Any, reference_model: Any, fractions: SubsampleFractions, row_count: int
) -> MemberTemplate:
    """Adapt `model` to a subsample of `row_count` rows. `reference_model` is its fit on all.

    Rows are repeated only for a minimum row count that no hyperparameter sets.
    """
    rescaled_model = _rescale_model(model, reference_model, fractions)
    fitted_submodels = (
        get_fitted_submodel(reference_model, path) for path, _ in iter_unfrozen_submodels(model)
    )
    if (
        row_count > _MAX_REPEATED_ROWS
        or has_validation_split(rescaled_model)
        or not any(get_adapter(x).has_fixed_row_minimum(x) for x in fitted_submodels)
    ):
        return MemberTemplate(rescaled_model)
    repeat_count = round(1 / fractions.rows)
    fractions = SubsampleFractions(repeat_count * fractions.rows, repeat_count * fractions.weight)
    return MemberTemplate(_rescale_model(model, reference_model, fractions), repeat_count)


def match_risk_scale(
    members: list[FittedMember], reference_model: Any, validation_rows: Any
) -> list[FittedMember]:
    """Scale survival forests' risk scores by one factor, to the mean of `reference_model`'s."""
    if not all(is_survival_forest(split_pipeline(x.estimator)[1]) for x in members):
        return members
    reference_mean = predict_sorted_outputs(reference_model, validation_rows).mean()
    factor = float(reference_mean / np.mean([x.validation_outputs for x in members]))
    return [
        member._replace(
            estimator=scale_risk_scores(member.estimator, factor),
            validation_outputs=factor * member.validation_outputs,
        )
        for member in members
    ]


def _rescale_model(model: Any, reference_model: Any, fractions: SubsampleFractions) -> Any:
    rescaled_model = clone_model(model)
    if changes := _compute_param_changes(model, reference_model, fractions):
        rescaled_model.set_params(**changes)
    return rescaled_model


def _compute_param_changes(
    model: Any, reference_model: Any, fractions: SubsampleFractions
) -> dict[str, Any]:
    """Return the arguments of `set_params` that rescale `model` and its nested estimators."""
    adapter = get_adapter(model)
    params = model.get_params(deep=False)
    grid_names = params.keys() & {"param_grid", "param_distributions"}
    if grid_names and get_library_name(type(model)) == "sklearn":
        best_model = get_fitted_submodel(reference_model, ["estimator"])
        candidates = [
            _rescale_candidate(model.estimator, candidate, best_model, fractions)
            for candidate in _list_candidates(model)
        ]
        return dict.fromkeys(grid_names, candidates)

    fitted_model = get_fitted_submodel(reference_model, [])
    changes = adapter.resolve_size_defaults(
        model, fitted_model if type(fitted_model) is type(model) else None
    )
    for name, size_param in adapter.get_size_params(model).items():
        value = changes.get(name, params.get(name))
        if (rescaled_value := fractions.rescale_value(size_param, value)) is not value:
            changes[name] = rescaled_value
    submodel_fractions = adapter.get_submodel_fractions(model, fractions)
    for path, submodel in iter_unfrozen_submodels(model):
        if len(path) == 1:
            fitted_submodel = get_fitted_submodel(reference_model, path)
            submodel_changes = _compute_param_changes(submodel, fitted_submodel, submodel_fractions)
            changes |= {f"{path[0]}__{name}": value for name, value in submodel_changes.items()}
    return changes


def _list_candidates(search: Any) -> list[dict[str, Any]]:
    """Return the candidates of a grid, or a sample that represents a search's distributions."""
    if hasattr(search, "param_grid"):
        return list(ParameterGrid(search.param_grid))
    distributions = search.param_distributions
    candidate_count = max(_MIN_SAMPLED_CANDIDATES, getattr(search, "n_iter", 0))
    sampler = ParameterSampler(distributions, candidate_count, random_state=0)
    return list(sampler if len(sampler) == candidate_count else ParameterGrid(distributions))


def _rescale_candidate(
    model: Any, candidate: dict[str, Any], best_model: Any, fractions: SubsampleFractions
) -> dict[str, list[Any]]:
    """Return a grid of one rescaled `candidate`, which may replace a step or set an alias."""
    candidate_model = clone_model(model).set_params(**clone(candidate, safe=False))
    changes = _compute_param_changes(candidate_model, best_model, fractions)
    return {name: [value] for name, value in (candidate | changes).items()}
