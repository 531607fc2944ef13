"""Verifies extracted and decomposed members against their models, for the rows being explained.

A fast method can agree with the model on every real row, and on all masked rows of the background,
and still differ on a masked row that combines an explained row with the background.

Trees and linear models behind scikit-learn's encoders treat all familiar rows alike. They are
verified once on the background. After that, all are verified on the unfamiliar rows, and some on a
sample of the others.
"""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import gen_batches

from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game, PreparedMember
from sklearn_uxai._game.verified_inputs import VerifiedInputs
from sklearn_uxai._models.extraction import ExtractedModel
from sklearn_uxai._models.representations.base import Representation
from sklearn_uxai._models.representations.linear import LinearModel
from sklearn_uxai._models.representations.trees import TreeModel
from sklearn_uxai._tables.arrays import SparseTable
from sklearn_uxai._typing import Floats, Indices, Mask

# With this many random coalitions, an error in any one pair of features is almost surely detected.
_N_COALITIONS = 64
# Masked rows for each explained row. A third-party encoder can combine columns for some rows only,
# as an imputer does, whereas extracted models and scikit-learn's wrappers treat every row alike.
_THIRD_PARTY_SAMPLING_RATE = 2.0
# Where every row is treated alike, a small sample suffices, and adds little to a batch's time.
_DEFAULT_SAMPLING_RATE = 1 / 32
# One familiar row in this many is verified, with masked rows. A smaller batch is verified whole,
# but without them.
_MIN_SAMPLED_BATCH_SIZE = 32
# A large batch needs no larger sample, since the background has shown the same for more rows.
_MAX_SAMPLED_ROWS = 64
# Bounds the memory of the masked rows when every row is tested on every coalition.
_ROWS_PER_CHUNK = 64
# The rounding error allowed for a float32 model, as a fraction of the range of its outputs.
_FLOAT32_RANGE_TOLERANCE = 1e-4
# The same as a fraction of the output itself, for outputs that are far larger than their range.
_FLOAT32_RELATIVE_TOLERANCE = 1e-5


class SpotCheckedMembers(NamedTuple):
    """The members that are compared with their extracted models on familiar rows, by index.

    A small batch of familiar rows is verified whole. Any other is sampled, with masked rows.
    """

    for_whole_batch: list[int]
    for_sample: list[int]

    def omit_unedited(self, game: Game, unedited_members: list[int]) -> Self:
        """Omit `unedited_members` from `for_whole_batch`, and the linear ones from `for_sample`.

        Unlike a coefficient, a wrong leaf need not show in the outputs for the background.
        """
        unedited_linear_members = game.linear_members.intersection(unedited_members)
        return type(self)(
            [i for i in self.for_whole_batch if i not in unedited_members],
            [i for i in self.for_sample if i not in unedited_linear_members],
        )


def verify_background(game: Game) -> VerifiedInputs | None:
    """Return the familiar inputs, if extracted models can stand in for all members on those."""
    rows = game.background.rows
    if isinstance(rows, SparseTable) or not all(map(_treats_rows_alike, game.prepared_members)):
        return None
    has_encoders = any(encoding.encoders for encoding in game.encodings)
    # A single member is encoded in any case, and a bare array needs no encoding.
    needs_maps = game.n_members > 1 and (has_encoders or rows.names is not None)
    verified_inputs = VerifiedInputs.from_background(rows, needs_maps and has_encoders)
    codes = verified_inputs.profile.encode_table(rows).T
    for i, prepared in enumerate(game.prepared_members):
        extracted = cast(ExtractedModel[LinearModel | TreeModel], prepared.extraction)
        model = extracted.representation
        inputs = model.encode_input(prepared.encoding.background.native)
        expected = game.background_outputs[i]
        targets = np.broadcast_to(np.arange(expected.shape[1]), expected.shape)
        actual = game.predict_extracted(i, inputs)
        if _exceeds_model_rounding(game, i, extracted, actual, expected, targets).any():
            return None
        if needs_maps and (
            maps := verified_inputs.create_maps(
                rows, codes, prepared.encoding, model.columns, inputs
            )
        ):
            verified_inputs.column_maps[i] = maps
    return verified_inputs if has_encoders else _verify_extremes(game, verified_inputs)


def _verify_extremes(game: Game, verified_inputs: VerifiedInputs) -> VerifiedInputs:
    """Return the inputs with wider numeric ranges, if every member matches on those as well."""
    wider_inputs, rows = verified_inputs.widen_ranges(game.background.rows)
    if rows is None:
        return verified_inputs
    class_indices = np.arange(game.base_values.shape[1])
    try:
        with warnings.catch_warnings(action="ignore"):
            batch = Batch(game, rows, targets=np.tile(class_indices, (len(rows), 1)))
    except Exception:  # a model may reject such numbers in any way, as codes of categories
        return verified_inputs
    is_mismatched = any(
        _find_output_mismatches(batch, i, batch.predict_member(i)).any()
        for i in range(game.n_members)
    )
    return verified_inputs if is_mismatched else wider_inputs


def _treats_rows_alike(prepared: PreparedMember) -> bool:
    return (
        isinstance(prepared.extraction, ExtractedModel)
        and isinstance(prepared.extraction.representation, LinearModel | TreeModel)
        and not prepared.encoding.remaining_steps
        and not prepared.encoding.has_third_party_encoders
        and not prepared.member.has_custom_code
    )


def is_small_batch(row_count: int) -> bool:
    """Return whether `row_count` familiar rows are verified without masked rows."""
    return row_count < _MIN_SAMPLED_BATCH_SIZE


def _is_spot_checked(batch: Batch) -> bool:
    """Return whether finding and verifying the unfamiliar rows is cheaper than verifying all."""
    game = batch.game
    if game.verified_inputs is None:
        return False
    if is_small_batch(len(batch)):
        return True
    # Finding them takes another encoding of every row, which is slower than one linear model.
    is_encoded_linear_model = (
        game.n_members == 1 and bool(game.encodings[0].encoders) and bool(game.linear_members)
    )
    return not is_encoded_linear_model


def _passes_spot_check(batch: Batch, members: SpotCheckedMembers) -> bool:
    """Compare extracted models with their members, on unfamiliar rows and a sample of the rest."""
    game = batch.game
    unfamiliar_rows = batch.inputs.unfamiliar_rows
    is_small = is_small_batch(len(batch))
    if is_small and not len(unfamiliar_rows):
        for i in members.for_whole_batch:
            rows = batch.inputs.get_encoded_table(game.encodings[i])
            expected = game.members[i].predict_familiar_rows(rows, game.output.is_raw)
            if _find_output_mismatches(batch, i, expected).any():
                return False
        return True
    if members.for_sample:
        step = 1 if is_small else max(_MIN_SAMPLED_BATCH_SIZE, len(batch) // _MAX_SAMPLED_ROWS)
        sample = batch.take(np.union1d(np.arange(0, len(batch), step), unfamiliar_rows))
        if _find_extraction_mismatches(sample, members.for_sample).any():
            return False
    other_members = [i for i in range(game.n_members) if i not in members.for_sample]
    if not (other_members and len(unfamiliar_rows)):
        return True
    return not _find_extraction_mismatches(batch.take_unfamiliar_rows(), other_members).any()


def _find_output_mismatches(batch: Batch, member_index: int, model_outputs: NDArray[Any]) -> Mask:
    """Mark the rows on which a member's (row, class) outputs are not its extracted model's."""
    game = batch.game
    extracted = cast(ExtractedModel, game.extracted_models[member_index])
    if game.verified_inputs:  # every class counts, since the extracted outputs select the target
        actual = batch.all_outputs[member_index]
        classes = np.arange(actual.shape[1])
        return _exceeds_model_rounding(
            game, member_index, extracted, actual, model_outputs, classes
        )
    actual = extracted.predict_outputs(
        batch.inputs.get_extracted_input(member_index), batch.get_extracted_targets(member_index)
    )
    expected = model_outputs[np.arange(len(batch))[:, None], batch.targets]
    return _exceeds_model_rounding(game, member_index, extracted, actual, expected, batch.targets)


def find_mismatched_rows(batch: Batch, spot_checked_members: SpotCheckedMembers) -> Mask:
    """Mark the rows for which an extracted or decomposed member differs from its model."""
    game = batch.game
    if _is_spot_checked(batch) and _passes_spot_check(batch, spot_checked_members):
        return np.zeros(len(batch), bool)
    is_mismatched = _find_extraction_mismatches(batch, range(game.n_members))
    decomposed_members = [
        i
        for i, encoding in enumerate(game.encodings)
        if i in game.composites or encoding.has_third_party_encoders
    ]
    if decomposed_members:
        is_third_party = _has_third_party_encoders(game)
        rate = _THIRD_PARTY_SAMPLING_RATE if is_third_party else _DEFAULT_SAMPLING_RATE
        verify = partial(_verify_decompositions, batch, decomposed_members)
        is_mismatched |= _find_failing_rows(verify, len(batch), rate)
    return is_mismatched


def _find_failing_rows(verify: Callable[[Indices], Mask], row_count: int, rate: float) -> Mask:
    """Test a sample of masked rows. If any fails, test every row on every coalition."""
    has_failed = np.zeros(row_count, bool)
    sample_size = max(_N_COALITIONS, int(rate * row_count))
    if verify(np.arange(sample_size) * row_count // sample_size).any():
        for row_slice in gen_batches(row_count, _ROWS_PER_CHUNK):
            rows = np.arange(row_count)[row_slice].repeat(_N_COALITIONS)
            has_failed[row_slice] = verify(rows).reshape(-1, _N_COALITIONS).any(axis=1)
    return has_failed


def _draw_coalitions(game: Game, row_count: int) -> tuple[Indices, Mask, Indices]:
    """Return a background index for each distinct draw, and each row's coalition and draw."""
    rng = np.random.default_rng(0)
    draws = np.arange(row_count) % _N_COALITIONS
    background_indices = rng.integers(game.n_background, size=_N_COALITIONS)
    coalitions = rng.random((_N_COALITIONS, game.n_features), np.float32) < 0.5
    return background_indices, coalitions[draws], draws


def _find_extraction_mismatches(batch: Batch, member_indices: Iterable[int]) -> Mask:
    """Compare extracted models with their members, on the rows and on masked rows."""
    game = batch.game
    extracted_models = {i: model for i in member_indices if (model := game.extracted_models[i])}
    is_mismatched = np.zeros(len(batch), bool)
    for i in extracted_models:
        is_mismatched |= _find_output_mismatches(batch, i, batch.predict_member(i))
    for i, submodel_batch in batch.submodel_batches.items():
        actual = game.composites[i].combine_outputs(submodel_batch.outputs, batch.targets)
        submodel_indices = range(submodel_batch.game.n_members)
        is_mismatched |= _find_extraction_mismatches(submodel_batch, submodel_indices)
        is_mismatched |= _exceeds_float32_rounding(
            actual, batch.outputs[i], batch.compute_output_range()
        )
    if extracted_models:
        verify = partial(_verify_extracted_models, batch, extracted_models)
        is_mismatched |= _find_failing_rows(verify, len(batch), _DEFAULT_SAMPLING_RATE)
    return is_mismatched


def _verify_extracted_models(
    batch: Batch, extracted_models: dict[int, ExtractedModel[Representation]], rows: Indices
) -> Mask:
    """Mask each of `rows` once, and mark those on which an extracted model is wrong."""
    game = batch.game
    background_indices, coalitions, draws = _draw_coalitions(game, len(rows))
    has_failed = np.zeros(len(rows), bool)
    for encoding, member_indices in game.group_by_encoding(extracted_models).items():
        masked_rows = batch.build_masked_rows(encoding, rows, background_indices[draws], coalitions)
        for i in member_indices:
            actual = batch.predict_masked_rows(i, masked_rows, rows, extracted_models[i])
            expected = batch.predict_masked_rows(i, masked_rows, rows, extracted=None)
            has_failed |= _exceeds_model_rounding(
                game, i, extracted_models[i], actual, expected, batch.targets[rows]
            )
    return has_failed


def _verify_decompositions(batch: Batch, member_indices: list[int], rows: Indices) -> Mask:
    """Mask each of `rows` once, in the user's columns, and mark where a decomposition is wrong."""
    game = batch.game
    background_indices, coalitions, draws = _draw_coalitions(game, len(rows))
    sources = batch.rows.stack_rows(game.background.rows.take(background_indices))
    masked_rows = sources.build_masked_rows(
        rows, len(batch) + draws, coalitions, game.column_to_feature
    )
    outputs = batch.evaluate_masked_rows(
        member_indices, rows, background_indices[draws], coalitions.__getitem__
    )
    output_range = batch.compute_output_range()[rows]
    has_failed = np.zeros(len(rows), bool)
    for i, actual in zip(member_indices, outputs, strict=True):
        expected = game.members[i].predict_rows(masked_rows, game.output.is_raw)
        expected = np.take_along_axis(expected, batch.targets[rows], axis=1)
        has_failed |= _exceeds_float32_rounding(actual, expected, output_range)
    return has_failed


def _has_third_party_encoders(game: Game) -> bool:
    return any(encoding.has_third_party_encoders for encoding in game.encodings) or any(
        _has_third_party_encoders(composite.game) for composite in game.composites.values()
    )


def _exceeds_float32_rounding(actual: Floats, expected: Floats, output_range: Floats) -> Mask:
    """Mark the rows whose (row, output) outputs differ by more than float32 rounding error."""
    range_tolerance = _FLOAT32_RANGE_TOLERANCE * output_range[:, None]
    tolerance = range_tolerance + _FLOAT32_RELATIVE_TOLERANCE * np.abs(expected)
    return np.asarray((np.abs(actual - expected) > tolerance).any(axis=1))


def _exceeds_model_rounding(
    game: Game,
    member_index: int,
    extracted: ExtractedModel[Representation],
    actual: Floats,
    expected: NDArray[Any],
    targets: Indices,
) -> Mask:
    """Mark the rows whose outputs differ by more than the member's own precision explains."""
    errors = np.abs(actual - expected)
    background_magnitude = game.evaluated_background.output_magnitudes[member_index]
    if errors.max() <= extracted.compute_rounding_error(0.0, background_magnitude):
        return np.zeros(len(errors), bool)  # within the least tolerance, which is quick to compute
    low, high = game.evaluated_background.output_range[:, member_index]
    output_range = np.maximum(high[targets], expected) - np.minimum(low[targets], expected)
    if not (high - low).any():  # a background of one row has no range
        output_range = np.maximum(output_range, np.ptp(expected))
    magnitude = np.maximum(np.abs(expected), background_magnitude)
    tolerance = extracted.compute_rounding_error(output_range, magnitude)
    return ~(errors <= tolerance).all(axis=1)
