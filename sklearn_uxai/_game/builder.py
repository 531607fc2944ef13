"""Builds a game: evaluates the members, extracts their models, and decomposes the others."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._background.base import ZERO_VARIANCE, Background
from sklearn_uxai._game.encoding import Encoding, create_validation_rows
from sklearn_uxai._game.game import (
    Composite,
    EvaluatedBackground,
    ExtractionFailure,
    Game,
    PreparedMember,
    predict_encoded_rows,
)
from sklearn_uxai._game.member import Member
from sklearn_uxai._game.output import OutputSpec
from sklearn_uxai._models.adapter import Decomposition, apply_steps
from sklearn_uxai._models.extraction import (
    ExtractionError,
    are_outputs_close,
    compute_rounding_error,
    extract_model,
)
from sklearn_uxai._runtime.memory import check_memory
from sklearn_uxai._statistics.members import MemberWeights
from sklearn_uxai._tables import Table, as_table
from sklearn_uxai._typing import Indices

# For the tie tolerance, a typical attribution is the range of the outputs divided by this.
_RANGE_TO_ATTRIBUTION_RATIO = 100


def build_game(
    members: Sequence[Member],
    member_weights: MemberWeights,
    background: Background,
    output: OutputSpec,
    column_to_feature: Indices,
    seed: int,
    reference_rows: Table | None = None,
) -> Game:
    """Return the game of `members`. An extracted model is kept only if it matches its member."""
    n_background = len(background)
    n_features = int(column_to_feature.max()) + 1
    check_memory(
        2 * n_background * (len(members) + 1) * n_features,
        f"A background of {n_background:,} rows and {len(column_to_feature):,} columns",
        "Use a smaller background.",
    )
    encodings = _create_encodings(members, background.rows, column_to_feature)
    validation_rows = {
        encoding: create_validation_rows(
            encoding.background, encoding.column_to_feature, n_features
        )
        for encoding in set(encodings)
    }
    # One call of each member serves both the background and the validation rows.
    outputs = predict_encoded_rows(
        members,
        encodings,
        lambda encoding: encoding.background.stack_rows(as_table(validation_rows[encoding])).native,
        output.is_raw,
    )
    background_outputs = np.array([x[:n_background] for x in outputs], np.float64)
    evaluated_background = EvaluatedBackground(background, background_outputs)
    prepared_members = tuple(
        _prepare_member(member, encoding, validation_rows[encoding], x[n_background:], output)
        for member, encoding, x in zip(members, encodings, outputs, strict=True)
    )
    if reference_rows is None:
        reference_rows = background.rows.take(background.take_unweighted_indices())
    game = Game(
        prepared_members=prepared_members,
        member_weights=member_weights,
        evaluated_background=evaluated_background,
        output=output,
        column_to_feature=column_to_feature,
        reference_rows=reference_rows,
        seed=seed,
        tie_tolerance=_compute_tie_tolerance(evaluated_background, {x.dtype for x in outputs}),
        validation_outputs=np.array([x[n_background:] for x in outputs], np.float64),
    )
    return _add_composites(game)


def rebuild_game(
    game: Game,
    *,
    members: Sequence[Member] | None = None,
    member_weights: MemberWeights | None = None,
    background: Background | None = None,
    output: OutputSpec | None = None,
) -> Game:
    """Build `game` again, with some of its inputs replaced."""
    rebuilt_game = build_game(
        members or game.members,
        member_weights or game.member_weights,
        background or game.background,
        output or game.output,
        game.column_to_feature,
        game.seed,
        game.reference_rows,
    )
    return replace(
        rebuilt_game,
        value_frequencies=game.value_frequencies,
        n_population_rows=game.n_population_rows,
    )


def _create_encodings(
    members: Sequence[Member], rows: Table, column_to_feature: Indices
) -> list[Encoding]:
    """Return each member's encoding. Members with the same step objects share one."""
    keys = [tuple(map(id, member.steps)) for member in members]
    steps_by_key = {key: member.steps for key, member in zip(keys, members, strict=True)}
    encodings = {
        key: Encoding.from_steps(steps, rows, column_to_feature)
        for key, steps in steps_by_key.items()
    }
    return [encodings[key] for key in keys]


def _prepare_member(
    member: Member, encoding: Encoding, rows: Any, outputs: NDArray[Any], output: OutputSpec
) -> PreparedMember:
    """Extract a member's model, and validate it against its `outputs` for the encoded `rows`."""
    model_input = apply_steps(encoding.remaining_steps, rows)
    expected = outputs[:, np.argsort(member.class_columns)]
    try:
        extracted = extract_model(
            member.model,
            model_input,
            expected,
            member.returns_margins(output.is_raw),
            member.survival,
        )
    except ExtractionError as error:
        return PreparedMember(member, encoding, ExtractionFailure(str(error)))
    return PreparedMember(member, encoding, extracted)


def _compute_tie_tolerance(background: EvaluatedBackground, dtypes: set[np.dtype[Any]]) -> float:
    """Return the rounding error of the least precise member, for an attribution of typical size."""
    typical_attribution = (
        np.ptp(background.output_range, axis=0).max() / _RANGE_TO_ATTRIBUTION_RATIO
    )
    magnitude = background.output_magnitudes.max()
    return max(compute_rounding_error(dtype, typical_attribution, magnitude) for dtype in dtypes)


def _add_composites(game: Game) -> Game:
    """Return `game` with a decomposition, where there is one, of each black-box member."""
    prepared_members = tuple(
        prepared if extracted else replace(prepared, composite=_decompose_member(game, i))
        for i, (prepared, extracted) in enumerate(
            zip(game.prepared_members, game.extracted_models, strict=True)
        )
    )
    composites = (prepared.composite for prepared in prepared_members)
    sum_tolerances = [x.game.tie_tolerance for x in composites if x and x.blender is None]
    tie_tolerance = max([game.tie_tolerance, *sum_tolerances])
    return replace(game, prepared_members=prepared_members, tie_tolerance=tie_tolerance)


def _decompose_member(game: Game, member_index: int) -> Composite | None:
    """Return a member's submodels, if they reproduce its outputs and some have a fast method."""
    member = game.members[member_index]
    if not member.adapter.uses_library_predict(member.model):
        return None
    expected = game.validation_outputs[member_index]
    try:
        decomposition = member.adapter.decompose_model(
            member.model, member.returns_margins(game.output.is_raw)
        )
        if decomposition is None:
            return None
        composite = _build_composite(game, member_index, decomposition)
        targets = np.broadcast_to(np.arange(expected.shape[1]), expected.shape)
        actual = composite.combine_outputs(composite.game.validation_outputs, targets)
    except (AttributeError, IndexError, MemoryError, ValueError):  # the submodels' outputs differ
        return None
    has_fast_method = (
        any(composite.game.extracted_models)
        or composite.game.composites
        or any(submodel.steps for submodel in decomposition.submodels)
    )
    return composite if has_fast_method and are_outputs_close(actual, expected) else None


def _build_composite(game: Game, member_index: int, decomposition: Decomposition) -> Composite:
    member = game.members[member_index]
    is_sum = decomposition.blender is None
    inner_game = rebuild_game(
        game,
        members=[
            member.create_submodel_member(submodel, is_term=is_sum)
            for submodel in decomposition.submodels
        ],
        member_weights=MemberWeights(np.array([x.weight for x in decomposition.submodels])),
        background=game.background.with_variance(ZERO_VARIANCE),
    )
    inner_game = replace(inner_game, cache_fraction=game.cache_fraction / game.n_members)
    if is_sum:
        constant = game.base_values[member_index] - inner_game.weights @ inner_game.base_values
        return Composite(inner_game, None, constant)
    blender = replace(member, steps=(), model=decomposition.blender)
    return Composite(inner_game, blender, np.empty(0))
