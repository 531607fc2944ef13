"""Predicts edited rows, which are composed from rows that are encoded only once."""

from collections.abc import Iterator
from typing import cast

import numpy as np
from sklearn.utils import gen_batches

from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.encoding import Encoding
from sklearn_uxai._models.adapter import apply_steps
from sklearn_uxai._models.extraction import ExtractedModel
from sklearn_uxai._models.representations.trees import TreeModel
from sklearn_uxai._runtime.parallel import raise_if_interrupted
from sklearn_uxai._tables import Table
from sklearn_uxai._tables.edits import compute_stacked_indices
from sklearn_uxai._typing import Floats, Indices

# Bounds the memory of a chunk's rows and of its outputs, at about 32 MiB each.
_ENTRIES_PER_CHUNK = 2**22


class EditedRows:
    """A batch's rows, stacked above its game's background rows, which are the donors."""

    def __init__(self, batch: Batch) -> None:
        game = batch.game
        self._batch = batch
        self._stacked_tables: dict[Encoding, Table] = {}
        self._tree_members: dict[int, tuple[ExtractedModel[TreeModel], Floats]] = {}
        for encoding, members in game.group_by_encoding(range(game.n_members)).items():
            stacked = batch.inputs.get_encoded_table(encoding).stack_rows(encoding.background)
            self._stacked_tables[encoding] = stacked
            if not stacked.names or encoding.remaining_steps:
                continue
            # A boosting library takes longer to validate a frame than extracted trees to predict.
            for i in members:
                extracted = game.extracted_models[i]
                if extracted and isinstance(extracted.representation, TreeModel):
                    encoded = extracted.representation.encode_input(stacked.native)
                    self._tree_members[i] = (cast(ExtractedModel[TreeModel], extracted), encoded)

    def build_table(self, rows: Indices, candidates: Indices) -> Table:
        """Return each of `rows` with its candidate's edits, in the user's columns."""
        batch = self._batch
        stacked = batch.rows.stack_rows(batch.game.background.rows)
        stacked_indices = compute_stacked_indices(rows, candidates, len(batch))
        return stacked.compose_rows(stacked_indices[:, batch.game.column_to_feature], {})

    def predict_outputs(self, row_indices: Indices, candidates: Indices) -> Iterator[Floats]:
        """Yield (member, edited row, label) outputs, one chunk of rows at a time."""
        batch = self._batch
        game = batch.game
        n_members, _, n_labels = batch.all_outputs.shape
        column_counts = (len(encoding.column_to_feature) for encoding in self._stacked_tables)
        entries_per_row = max(n_members * n_labels, *column_counts)
        black_box_members = game.group_by_encoding(
            [i for i in range(n_members) if i not in self._tree_members]
        )
        for chunk in gen_batches(len(row_indices), _ENTRIES_PER_CHUNK // entries_per_row + 1):
            stacked_indices = compute_stacked_indices(
                row_indices[chunk], candidates[chunk], len(batch)
            )
            row_count = len(stacked_indices)
            outputs = np.empty((n_members, row_count, n_labels))
            for i, (extracted, encoded_rows) in self._tree_members.items():
                raise_if_interrupted()
                features = game.encodings[i].column_to_feature[extracted.representation.columns]
                class_columns = game.members[i].class_columns if n_labels > 1 else [1]
                edited_rows = np.take_along_axis(encoded_rows, stacked_indices.T[features], axis=1)
                outputs[i] = extracted.predict_outputs(
                    edited_rows, np.tile(class_columns, (row_count, 1))
                )
            for encoding, member_indices in black_box_members.items():
                column_indices = stacked_indices[:, encoding.column_to_feature]
                edited_rows = self._stacked_tables[encoding].compose_rows(column_indices, {}).native
                edited_rows = apply_steps(encoding.remaining_steps, edited_rows)
                outputs[member_indices] = [
                    game.members[i].predict(edited_rows, game.output.is_raw) for i in member_indices
                ]
            yield outputs
