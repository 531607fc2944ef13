"""Chooses each member's backend for a purpose, and whether it is solved exactly or sampled."""

from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from typing import Any, TypeGuard

from sklearn_uxai._compiled.links import IDENTITY
from sklearn_uxai._compiled.losses import NO_LOSS
from sklearn_uxai._game.game import Game
from sklearn_uxai._game.losses import SquaredError
from sklearn_uxai._models.extraction import ExtractedModel
from sklearn_uxai._models.representations.additive import AdditiveModel
from sklearn_uxai._models.representations.linear import LinearModel
from sklearn_uxai._models.representations.rbf import RBFModel
from sklearn_uxai._models.representations.trees import TreeModel
from sklearn_uxai._shapley.backends.base import Backend, CoalitionOutputBackend
from sklearn_uxai._shapley.backends.black_box import BlackBoxBackend
from sklearn_uxai._shapley.backends.blend import BlendBackend
from sklearn_uxai._shapley.backends.linear import LinearBackend
from sklearn_uxai._shapley.backends.loss import (
    CoalitionLossBackend,
    ForestLossBackend,
    LinearSquaredErrorBackend,
)
from sklearn_uxai._shapley.backends.rbf import RBFBackend
from sklearn_uxai._shapley.backends.sum import SumBackend
from sklearn_uxai._shapley.backends.tree import TreeBackend
from sklearn_uxai._shapley.plan import Plan
from sklearn_uxai._shapley.samplers.base import Precision

# The representations that have kernels. The others, such as dense layers, predict masked rows.
_BACKEND_TYPES: dict[type, Callable[[Game, int, ExtractedModel[Any]], Backend]] = {
    AdditiveModel: LinearBackend,
    LinearModel: LinearBackend,
    RBFModel: RBFBackend,
    TreeModel: TreeBackend,
}


class Purpose(Enum):
    """What a plan will compute."""

    VALUES = auto()  # exact where that is cheap, and otherwise sampled
    EXACT_VALUES = auto()
    SAMPLED_VALUES = auto()
    LOW_BUDGET_VALUES = auto()  # exact only where that is cheaper than a few permutations
    RANKING = auto()
    INTERACTIONS = auto()
    BLEND_INPUT = auto()  # the outputs of single coalitions, for another model to combine


def plan_backends(game: Game, purpose: Purpose, precision: Precision | None = None) -> Plan:
    """Return the plan. Members without a suitable backend share one black-box backend."""
    backends: list[Backend] = []
    black_box_members = []
    for member_index in range(game.n_members):
        backend = _create_backend(game, member_index)
        if backend is not None and backend.is_usable and _is_suitable(backend, purpose):
            backends.append(backend)
        else:
            black_box_members.append(member_index)
    if black_box_members:
        backends.append(BlackBoxBackend(game, black_box_members))
    exact = [backend for backend in backends if _is_solved_exactly(backend, purpose)]
    sampled = [backend for backend in backends if backend not in exact]
    return Plan(
        exact, sampled, precision, enumerates_cheap_rows=purpose is not Purpose.SAMPLED_VALUES
    )


def _create_backend(game: Game, member_index: int) -> Backend | None:
    """Return the fastest backend of a member, or None if it can only be a black box."""
    composite = game.composites.get(member_index)
    if game.loss and (composite or game.loss.kernel_code == NO_LOSS):
        return _create_coalition_loss_backend(game, member_index)
    if composite is None:
        return _create_extracted_backend(game, member_index)
    if composite.blender is None:
        summands = plan_backends(composite.game, Purpose.EXACT_VALUES).backends
        return SumBackend(game, member_index, summands)
    return _create_blend_backend(game, member_index)


def _create_blend_backend(game: Game, member_index: int) -> BlendBackend:
    input_backends = plan_backends(game.composites[member_index].game, Purpose.BLEND_INPUT).backends
    return BlendBackend(
        game, member_index, list(filter(_supports_coalition_outputs, input_backends))
    )


def _create_extracted_backend(game: Game, member_index: int) -> Backend | None:
    extracted: ExtractedModel[Any] | None = game.extracted_models[member_index]
    # A remaining step may combine features, which are then not separate inputs of the model.
    if extracted is None or game.encodings[member_index].remaining_steps:
        return None
    representation = extracted.representation
    backend_type = _BACKEND_TYPES.get(type(representation))
    if game.loss and backend_type is TreeBackend and representation.values.shape[1] > 1:
        backend_type = ForestLossBackend
    is_linear = backend_type is LinearBackend and extracted.link == IDENTITY
    if is_linear and isinstance(game.loss, SquaredError):
        backend_type = LinearSquaredErrorBackend
    return backend_type(game, member_index, extracted) if backend_type else None


def _create_coalition_loss_backend(game: Game, member_index: int) -> Backend | None:
    """Return a backend for a loss that no kernel can apply. A sum's loss is not a sum."""
    model_game = replace(game, loss=None)
    is_composite = member_index in game.composites
    create_backend = _create_blend_backend if is_composite else _create_extracted_backend
    backend = create_backend(model_game, member_index)
    if backend is None or not backend.is_usable or not _supports_coalition_outputs(backend):
        return None
    return CoalitionLossBackend(game, member_index, [backend])


def _supports_coalition_outputs(backend: Backend) -> TypeGuard[CoalitionOutputBackend]:
    return isinstance(backend, CoalitionOutputBackend) and backend.supports_coalition_outputs


def _is_suitable(backend: Backend, purpose: Purpose) -> bool:
    match purpose:
        case Purpose.SAMPLED_VALUES:
            return not backend.has_closed_form or _supports_coalition_outputs(backend)
        case Purpose.RANKING:  # black-box draws share coalitions, which permutations cannot
            return not backend.has_black_box_submodel
        case Purpose.INTERACTIONS:
            return backend.supports_interactions
        case Purpose.BLEND_INPUT:
            return _supports_coalition_outputs(backend)
        case _:
            return True


def _is_solved_exactly(backend: Backend, purpose: Purpose) -> bool:
    match purpose:
        case Purpose.VALUES:
            return backend.has_closed_form or backend.is_cheap_to_enumerate
        case Purpose.SAMPLED_VALUES:
            return False
        case Purpose.LOW_BUDGET_VALUES:
            return backend.has_closed_form and not backend.visits_every_pair
        case Purpose.RANKING:
            return backend.has_closed_form
        case _:
            return True
