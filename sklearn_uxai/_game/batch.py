"""A batch of rows to explain, and the construction and evaluation of their masked rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import gen_batches

from sklearn_uxai._background.base import Background
from sklearn_uxai._game.batch_inputs import BatchInputs
from sklearn_uxai._game.encoding import Encoding
from sklearn_uxai._game.game import Game
from sklearn_uxai._models.adapter import apply_steps
from sklearn_uxai._models.extraction import ExtractedModel
from sklearn_uxai._models.representations.base import Representation
from sklearn_uxai._runtime.parallel import raise_if_interrupted
from sklearn_uxai._statistics.members import compute_mean_prediction
from sklearn_uxai._statistics.quality import ValueFunction
from sklearn_uxai._tables import Table
from sklearn_uxai._typing import Floats, Indices, Mask

# The entries in the masked rows of one model call: 1 MB of floats, which fits in a CPU cache.
_ARRAY_ENTRIES_PER_CALL = 2**17
# Frames and Pipeline steps have a larger overhead for each call, so they get more.
_FRAME_ENTRIES_PER_CALL = 2**20
# Bounds the model's own temporary arrays when rows are narrow.
_MAX_ROWS_PER_CALL = 2**15
# Amortizes the overhead of a call when rows are wide.
_MIN_ROWS_PER_CALL = 1024
# Bounds the index and output arrays of `compute_coalition_values`, at 4 MB each.
_MASKED_ROWS_PER_CHUNK = 2**19
# Bounds the temporary arrays of submodel outputs and of entry comparisons.
_ENTRIES_PER_CHUNK = 2**20
# Copying all of a background is wasteful if it has this many times the rows that a call needs.
_PARTIAL_STACK_RATIO = 4
# An extracted model's rounding can reverse two probabilities that are closer than this.
_TIED_VOTE_TOLERANCE = 1e-5
# Keeps a count of coalitions finite. No budget comes near 2**62.
_MAX_COST_EXPONENT = 62

# Returns the (masked row, feature) coalitions for a slice of the masked rows.
CoalitionGetter = Callable[[slice], Mask]
# Returns masked rows' outputs, given their row indices, background indices and coalitions.
MaskedRowEvaluator = Callable[[Indices, Indices, CoalitionGetter], Floats]


def compute_coalition_values(
    evaluate: MaskedRowEvaluator, background: Background, rows: Indices, coalitions: Mask
) -> Floats:
    """Return the value of `coalitions[i]` for `rows[i]`: its mean output over the background."""
    values = np.empty(len(rows))
    n_background = len(background.weights)
    for row_slice in gen_batches(len(rows), max(1, _MASKED_ROWS_PER_CHUNK // n_background)):
        flat_indices = np.arange(row_slice.start * n_background, row_slice.stop * n_background)
        coalition_indices, background_indices = np.divmod(flat_indices, n_background)
        get_coalitions = partial(_take_coalitions, coalitions, coalition_indices)
        outputs = evaluate(rows[coalition_indices], background_indices, get_coalitions)
        values[row_slice] = outputs.reshape(-1, n_background) @ background.weights
    return values


def _take_coalitions(coalitions: Mask, indices: Indices, row_slice: slice) -> Mask:
    return coalitions.take(indices[row_slice], axis=0)


def _get_offset_coalitions(get_coalitions: CoalitionGetter, offset: int, row_slice: slice) -> Mask:
    return get_coalitions(slice(offset + row_slice.start, offset + row_slice.stop))


def _generate_slices(length: int, step: int) -> Iterator[slice]:
    """Return the slices of `gen_batches`, but accept a `length` of zero."""
    return gen_batches(length, step) if length else iter(())


def _compute_rows_per_call(encoding: Encoding) -> int:
    """Return the number of masked rows to pass to a model in one call."""
    has_large_overhead = encoding.background.names or encoding.remaining_steps
    entry_count = _FRAME_ENTRIES_PER_CALL if has_large_overhead else _ARRAY_ENTRIES_PER_CALL
    row_count = entry_count // encoding.entries_per_row
    return int(np.clip(row_count, _MIN_ROWS_PER_CALL, _MAX_ROWS_PER_CALL))


class Batch:
    """Rows to explain, and the members' outputs for them.

    Attributes
    ----------
    row_indices : ndarray of shape (n_rows,)
        Each row's index among all the rows of the call.
    start : int
        The first of those indices, before any rows were moved to a black-box game.
    inputs : BatchInputs
        The rows, as the members and their extracted models take them.
    row_inputs : tuple of ndarray
        These rows' entries of the task's `BatchOptions.row_inputs`.
    targets : ndarray of shape (n_rows, n_outputs)
        The indices of the classes that are explained for each row; 0 for a regressor.
    all_outputs : ndarray of shape (n_members, n_rows, n_classes)
        Each member's outputs for the row, explained or not.
    outputs, base_values : ndarray of shape (n_members, n_rows, n_outputs)
        Each member's outputs for the row, and their mean over the background.
    submodel_batches : dict
        The same rows in the inner game of each composite member.
    """

    def __init__(
        self,
        game: Game,
        rows: Table,
        start: int = 0,
        targets: Indices | None = None,
        row_inputs: tuple[NDArray[Any], ...] = (),
        *,
        inputs: BatchInputs | None = None,
        all_outputs: Floats | None = None,
    ) -> None:
        """Encode the rows and evaluate the members, unless `inputs` or `all_outputs` are given."""
        self.game = game
        self.rows = rows
        self.start = start
        self.row_inputs = row_inputs
        self.row_indices = np.arange(start, start + len(rows))
        self.inputs = inputs or BatchInputs(game, rows)
        self._stacked_tables: dict[Encoding, Table] = {}  # the rows, then the background
        if all_outputs is None and game.verified_inputs:
            all_outputs = self._predict_extracted()
        self.all_outputs = (
            game.predict(self.inputs.get_encoded_rows) if all_outputs is None else all_outputs
        )
        self._set_targets(self._select_default_targets() if targets is None else targets)
        self.submodel_batches = {
            i: Batch(composite.game, rows, start, composite.get_submodel_targets(self.targets))
            for i, composite in game.composites.items()
        }

    def predict_member(self, member_index: int) -> NDArray[Any]:
        """Return the (row, class) outputs of a member itself, never of its extracted model."""
        if not self.game.verified_inputs:
            return self.all_outputs[member_index]
        rows = self.inputs.get_encoded_rows(self.game.encodings[member_index])
        return self.game.members[member_index].predict(rows, self.game.output.is_raw)

    def _predict_extracted(self) -> Floats:
        member_inputs = map(self.inputs.get_extracted_input, range(self.game.n_members))
        return np.array([self.game.predict_extracted(i, x) for i, x in enumerate(member_inputs)])

    def _select_default_targets(self) -> Indices:
        """Return the game's `target_index` for every row, or else each row's predicted class."""
        target_index = self.game.output.target_index
        if target_index is not None:
            return np.full((len(self), 1), target_index)
        mean_outputs = compute_mean_prediction(self.response_outputs, self.game.weights)
        if self.game.verified_inputs and not self.game.output.is_raw:
            # Only the models' own rounding breaks tied votes as their `predict` does.
            runner_up, highest = np.sort(mean_outputs, axis=1)[:, -2:].T
            if len(tied_rows := np.flatnonzero(highest - runner_up < _TIED_VOTE_TOLERANCE)):
                rows = self.rows.take(tied_rows)
                outputs = self.game.predict(lambda encoding: encoding.encode_rows(rows).native)
                mean_outputs[tied_rows] = compute_mean_prediction(outputs, self.game.weights)
        return mean_outputs.argmax(axis=1)[:, None]

    def _set_targets(self, targets: Indices) -> None:
        self.targets = np.ascontiguousarray(targets)
        self._has_uniform_targets = len(targets) == 1 or bool((targets == targets[0]).all())
        self._batch_by_game: dict[Game, Batch] = {}
        # A cache for the backends, which are stateless.
        self.closed_form_values: dict[int, Floats] = {}
        if self._has_uniform_targets:
            self.outputs = self.all_outputs.take(targets[0], axis=2)
        else:
            self.outputs = np.take_along_axis(self.all_outputs, targets[None], axis=2)
        self.base_values = self.game.base_values.take(targets, axis=1)

    def __len__(self) -> int:
        return len(self.rows)

    def with_targets(self, targets: Indices) -> Self:
        """Return the same rows, with other outputs to explain."""
        batch = copy(self)
        batch._set_targets(targets)
        batch.submodel_batches = {
            i: self.submodel_batches[i].with_targets(composite.get_submodel_targets(targets))
            for i, composite in self.game.composites.items()
        }
        return batch

    def take(self, rows: Indices | slice, game: Game | None = None) -> "Batch":
        """Return the batch of `rows`, which must be ascending, in `game` or else in this game."""
        if game is not None:
            return self._take_inputs(
                rows, BatchInputs(game, self.rows.take(rows)), all_outputs=None
            )
        if len(self.targets[rows]) == len(self):
            return self
        return self._take_inputs(rows, self.inputs.take_rows(rows), self.all_outputs[:, rows])

    def take_unfamiliar_rows(self) -> "Batch":
        """Return the batch of `inputs.unfamiliar_rows`, of which there must be some."""
        rows = self.inputs.unfamiliar_rows
        if len(rows) == len(self):
            return self
        return self._take_inputs(rows, self.inputs.unfamiliar_inputs, self.all_outputs[:, rows])

    def _take_inputs(
        self, rows: Indices | slice, inputs: BatchInputs, all_outputs: Floats | None
    ) -> "Batch":
        batch = Batch(
            inputs.game,
            inputs.rows,
            self.start,
            self.targets[rows],
            tuple(array[rows] for array in self.row_inputs),
            inputs=inputs,
            all_outputs=all_outputs,
        )
        batch.row_indices = self.row_indices[rows]
        return batch

    def with_game(self, game: Game) -> "Batch":
        """Return the same rows and outputs in a game with another background."""
        if game is not self.game and game not in self._batch_by_game:
            self._batch_by_game[game] = self.take(slice(None), game)
        return self._batch_by_game.get(game, self)

    @cached_property
    def response_outputs(self) -> Floats:
        """Each member's probabilities or predictions, whatever output is explained."""
        outputs = self.all_outputs
        if self.game.output.is_raw:
            outputs = self.game.predict(self.inputs.get_encoded_rows, is_raw=False)
        if self.game.output.has_classes:
            return outputs
        return outputs[:, :, [self.game.output.target_index or 0]]

    @cached_property
    def value_frequencies(self) -> Floats:
        """The result of `Game.look_up_frequencies` for the rows."""
        return self.game.look_up_frequencies(self.rows)

    def compute_training_base_values(self, member_indices: Iterable[int] | None = None) -> Floats:
        """Return `base_values`, with the whole training set's for some or all linear members."""
        base_values = self.base_values.copy()
        linear_bases = self.game.linear_base_values
        for i in linear_bases.keys() & (linear_bases if member_indices is None else member_indices):
            base_values[i] = linear_bases[i][self.targets]
        return base_values

    def compute_output_range(self) -> Floats:
        """Return 1 for probabilities, and otherwise the range over the background and each row."""
        low, high = self.game.evaluated_background.output_range
        if low.shape[1] > 1 and self.game.output.has_classes and not self.game.output.is_raw:
            return np.ones(len(self))
        high = np.maximum(high.max(axis=0)[self.targets], self.outputs.max(axis=0))
        low = np.minimum(low.min(axis=0)[self.targets], self.outputs.min(axis=0))
        return (high - low).max(axis=1)

    def get_background_outputs(
        self, member_index: int, rows: Indices, background_indices: Indices
    ) -> Floats:
        """Return a member's background outputs for the targets of `rows`. The indices broadcast."""
        outputs = self.game.background_outputs[member_index]
        return np.ascontiguousarray(outputs[background_indices[..., None], self.targets[rows]])

    def allocate_replicates(self, rows: Indices, n_draws: int) -> Floats:
        """Return a buffer of zeros for replicates, as (row, draw, output, feature)."""
        return np.zeros((len(rows), n_draws, self.targets.shape[1], self.game.n_features))

    def create_value_function(self, member_index: int) -> ValueFunction:
        """Return the function that computes a member's coalition values, for a single output."""
        evaluate_member = partial(self.evaluate_masked_rows, [member_index])
        return partial(compute_coalition_values, evaluate_member, self.game.background)

    def get_feature_values(self, ignored_columns: Indices) -> NDArray[Any]:
        """Return each feature's entry in each row: NaN for a group or an ignored column."""
        column_to_feature = self.game.column_to_feature
        if self.game.has_one_feature_per_column and not len(ignored_columns):
            return self.rows.get_display_values().copy()
        is_undefined = self.game.group_mask.copy()
        is_undefined[column_to_feature[ignored_columns]] = True
        columns = np.empty(len(is_undefined), np.intp)
        columns[column_to_feature] = np.arange(len(column_to_feature))
        entries = self.rows.get_display_values().take(columns, axis=1)
        entries[:, is_undefined] = np.nan
        return entries

    def get_extracted_targets(self, member_index: int) -> Indices:
        """Return `targets` as output indices of a member's `ExtractedModel`."""
        columns = self.game.members[member_index].class_columns
        return columns[self.targets] if len(columns) > 1 else np.ones(self.targets.shape, np.intp)

    @cached_property
    def _entry_keys(self) -> list[NDArray[np.int64]]:
        """Integers that are equal where entries are, for the rows and for the background."""
        return np.split(
            self.rows.stack_rows(self.game.background.rows).compute_entry_keys(), [len(self)]
        )

    def find_differences(self, rows: Indices, background_indices: Indices) -> Mask:
        """Mark the features on which rows and background rows differ. The indices broadcast."""
        row_keys, background_keys = self._entry_keys
        return self.game.find_differences(row_keys[rows], background_keys[background_indices])

    def estimate_enumeration_costs(self, background_indices: Indices, limit: float) -> Floats:
        """Return the predictions that enumeration takes for each row. Counts stop above `limit`."""
        costs = np.zeros(len(self))
        chunk_size = _ENTRIES_PER_CHUNK // self._entry_keys[0].size + 1
        for chunk in gen_batches(len(background_indices), chunk_size):
            rows = np.flatnonzero(costs <= limit)
            if len(rows):
                differences = self.find_differences(rows[:, None], background_indices[chunk])
                exponents = differences.sum(axis=2).clip(max=_MAX_COST_EXPONENT)
                # The outputs of the empty and the full coalition are already known.
                costs[rows] += np.maximum(2.0**exponents - 2, 0).sum(axis=1)
        return costs

    def build_masked_rows(
        self, encoding: Encoding, rows: Indices, background_indices: Indices, coalitions: Mask
    ) -> Any:
        """Return masked rows, as the input of the final models that use `encoding`."""
        encoded_rows = self.inputs.get_encoded_table(encoding)
        if encoding in self._stacked_tables:
            sources = self._stacked_tables[encoding]
        elif _PARTIAL_STACK_RATIO * len(rows) < len(encoding.background):
            sources = encoded_rows.stack_rows(encoding.background.take(background_indices))
            background_indices = np.arange(len(rows))
        else:
            if self.game.background.is_subsampled:  # a copy for every encoding would be large
                self._stacked_tables.clear()
            sources = encoded_rows.stack_rows(encoding.background)
            self._stacked_tables[encoding] = sources
        masked_rows = sources.build_masked_rows(
            rows, background_indices + len(self), coalitions, encoding.column_to_feature
        )
        return apply_steps(encoding.remaining_steps, masked_rows)

    def predict_masked_rows(
        self,
        member_index: int,
        masked_rows: Any,
        rows: Indices,
        extracted: ExtractedModel[Representation] | None,
    ) -> NDArray[Any]:
        """Return (masked row, output) outputs of `extracted`, or if that is None, of the member."""
        if extracted:
            extracted_input = extracted.representation.encode_input(masked_rows)
            targets = self.get_extracted_targets(member_index)[rows]
            return extracted.predict_outputs(extracted_input, targets)
        outputs = self.game.members[member_index].predict(masked_rows, self.game.output.is_raw)
        if self._has_uniform_targets:
            return outputs[:, self.targets[0]]
        return np.take_along_axis(outputs, self.targets[rows], axis=1)

    def evaluate_masked_rows(
        self,
        member_indices: Sequence[int],
        rows: Indices,
        background_indices: Indices,
        get_coalitions: CoalitionGetter,
    ) -> Floats:
        """Return the members' outputs for masked rows, as (member, masked row, output).

        Masked row i takes its coalition's features from `rows[i]` and the others from
        `background_indices[i]`. `get_coalitions` is called for one slice at a time, so that the
        coalitions are never all in memory.
        """
        outputs = np.empty((len(member_indices), len(rows), self.targets.shape[1]))
        outputs_by_member = dict(zip(member_indices, outputs, strict=True))
        for i in self.submodel_batches.keys() & outputs_by_member:
            submodel_batch = self.submodel_batches[i]
            chunk_size = _ENTRIES_PER_CHUNK // submodel_batch.outputs[:, 0].size + 1
            for chunk in _generate_slices(len(rows), chunk_size):
                submodel_outputs = submodel_batch.evaluate_masked_rows(
                    range(submodel_batch.game.n_members),
                    rows[chunk],
                    background_indices[chunk],
                    partial(_get_offset_coalitions, get_coalitions, chunk.start),
                )
                outputs_by_member[i][chunk] = self.game.composites[i].combine_outputs(
                    submodel_outputs, self.targets[rows[chunk]]
                )
        undecomposed_members = [i for i in member_indices if i not in self.submodel_batches]
        for encoding, group in self.game.group_by_encoding(undecomposed_members).items():
            for chunk in _generate_slices(len(rows), _compute_rows_per_call(encoding)):
                raise_if_interrupted()
                masked_rows = self.build_masked_rows(
                    encoding, rows[chunk], background_indices[chunk], get_coalitions(chunk)
                )
                for i in group:
                    extracted = self.game.get_fast_extracted_model(i)
                    outputs_by_member[i][chunk] = self.predict_masked_rows(
                        i, masked_rows, rows[chunk], extracted
                    )
        return outputs
