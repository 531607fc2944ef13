"""A batch's rows in each member's encoding, and as the input of each extracted model."""

from functools import cached_property
from typing import Any, cast

import numpy as np

from sklearn_uxai._game.column_maps import ColumnMaps
from sklearn_uxai._game.encoding import Encoding
from sklearn_uxai._game.game import Game
from sklearn_uxai._game.verified_inputs import VerifiedInputs, to_dense_input
from sklearn_uxai._models.adapter import apply_steps
from sklearn_uxai._models.extraction import ExtractedModel
from sklearn_uxai._tables import Table
from sklearn_uxai._typing import Floats, Indices

# Bounds the cached inputs of all members' extracted models, at 64 MB of floats.
_MAX_CACHED_ENTRIES = 2**23


class BatchInputs:
    """Encodes `rows` on demand, and runs each member's encoders at most once."""

    def __init__(self, game: Game, rows: Table) -> None:
        self.game = game
        self.rows = rows
        self._encoded_tables: dict[Encoding, Table] = {}
        self._extracted_inputs: dict[int, Any] = {}

    def take_rows(self, row_indices: Indices | slice) -> "BatchInputs":
        """Return the inputs of some rows, with the encodings that are known."""
        inputs = BatchInputs(self.game, self.rows.take(row_indices))
        for encoding, table in self._encoded_tables.items():
            inputs._encoded_tables[encoding] = table.take(row_indices)
        return inputs

    def get_encoded_table(self, encoding: Encoding) -> Table:
        """Return the rows in the columns of `encoding`."""
        if not encoding.encoders:
            return self.rows
        if encoding not in self._encoded_tables:
            self._encoded_tables[encoding] = encoding.encode_rows(self.rows)
        return self._encoded_tables[encoding]

    def get_encoded_rows(self, encoding: Encoding) -> Any:
        """Return the native container of `get_encoded_table`."""
        return self.get_encoded_table(encoding).native

    def get_extracted_input(self, member_index: int) -> Any:
        """Return the rows as the input of a member's extracted model, as (n_columns, n_rows)."""
        if member_index in self._extracted_inputs:
            return self._extracted_inputs[member_index]
        verified_inputs = self.game.verified_inputs
        maps = verified_inputs and verified_inputs.column_maps.get(member_index)
        if maps and len(self.unfamiliar_rows) < len(self.rows):
            extracted_input = self._map_input(member_index, maps)
        else:
            extracted_input = self._encode_input(member_index)
        if extracted_input.size * self.game.n_members <= _MAX_CACHED_ENTRIES:
            self._extracted_inputs[member_index] = extracted_input
        return extracted_input

    def _encode_input(self, member_index: int) -> Any:
        """Run a member's steps, for the input of its extracted model."""
        prepared = self.game.prepared_members[member_index]
        extracted = cast(ExtractedModel, prepared.extraction)
        rows = self.get_encoded_rows(prepared.encoding)
        model_input = apply_steps(prepared.encoding.remaining_steps, rows)
        return extracted.representation.encode_input(model_input)

    def _map_input(self, member_index: int, maps: ColumnMaps) -> Floats:
        """Return the result of `_encode_input`, running the steps on unfamiliar rows alone."""
        extracted_input = maps.map_codes(self._codes)
        if len(self.unfamiliar_rows):
            unfamiliar_input = self.unfamiliar_inputs.get_extracted_input(member_index)
            extracted_input[:, self.unfamiliar_rows] = to_dense_input(unfamiliar_input)
        return extracted_input

    @cached_property
    def _codes(self) -> Floats:
        """The rows as (column, row) codes of the verified inputs' profile."""
        return cast(VerifiedInputs, self.game.verified_inputs).profile.encode_table(self.rows).T

    @cached_property
    def unfamiliar_rows(self) -> Indices:
        """The indices of the rows that `Game.verified_inputs` does not cover."""
        profile, column_maps = cast(VerifiedInputs, self.game.verified_inputs)
        is_unfamiliar = profile.find_novel_codes(self._codes.T)
        # Codes merge entries that an encoder may distinguish, such as None and NaN.
        if column_maps and not self.rows.has_plain_entries(self.game.background.rows):
            member_index, maps = next(iter(column_maps.items()))
            actual = maps.map_codes(self._codes)
            expected = to_dense_input(self._encode_input(member_index))
            is_equal = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
            is_unfamiliar |= ~is_equal.all(axis=0)
        return is_unfamiliar.nonzero()[0]

    @cached_property
    def unfamiliar_inputs(self) -> "BatchInputs":
        """The inputs of `unfamiliar_rows`, of which there must be some."""
        inputs = self.take_rows(self.unfamiliar_rows)
        inputs.unfamiliar_rows = np.arange(len(inputs.rows))
        return inputs
