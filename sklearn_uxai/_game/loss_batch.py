"""A batch whose single output is the loss of the members' outputs."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._game.batch import Batch, CoalitionGetter
from sklearn_uxai._game.game import Game
from sklearn_uxai._game.losses import Loss
from sklearn_uxai._typing import Floats, Indices


class LossBatch(Batch):
    """The rows of `model_batch`, in a game that has a loss.

    The targets of `model_batch` are the outputs that the loss reads. A masked row keeps the label
    of its explained row, so each row has a separate base value.
    """

    def __init__(self, model_batch: Batch, game: Game, labels: NDArray[Any]) -> None:
        vars(self).update(vars(model_batch))  # shares the encoded rows
        self.model_batch = model_batch
        self.game = game
        self.loss = cast(Loss, game.loss)
        self.labels = labels
        self.targets = np.ascontiguousarray(model_batch.targets[:, :1])
        all_rows = np.arange(len(labels))
        self.outputs = np.array([self.apply_loss(x, all_rows) for x in model_batch.outputs])
        self.base_values = np.empty_like(self.outputs)
        for first_target in np.unique(self.targets):
            rows = np.flatnonzero(self.targets[:, 0] == first_target)
            background_outputs = game.background_outputs[:, :, model_batch.targets[rows[0]]]
            for member_index, outputs in enumerate(background_outputs):
                self.base_values[member_index, rows, 0] = self.loss.compute_mean_losses(
                    outputs, game.background.weights, labels[rows]
                )

    def apply_loss(self, outputs: Floats, rows: Indices) -> Floats:
        """Return the (..., 1) losses of (..., output) outputs, to whose shape `rows` broadcasts."""
        shape = outputs.shape[:-1]
        labels = np.broadcast_to(self.labels[rows], shape).ravel()
        losses = self.loss.compute_losses(outputs.reshape(-1, outputs.shape[-1]), labels)
        return losses.reshape(*shape, 1)

    def take(self, rows: Indices | slice, game: Game | None = None) -> "LossBatch":
        labels = self.labels[rows]
        if game is None and len(labels) == len(self):
            return self
        return LossBatch(self.model_batch.take(rows, game), game or self.game, labels)

    def compute_training_base_values(self, member_indices: Iterable[int] | None = None) -> Floats:
        return self.base_values

    def get_background_outputs(
        self, member_index: int, rows: Indices, background_indices: Indices
    ) -> Floats:
        outputs = self.model_batch.get_background_outputs(member_index, rows, background_indices)
        return self.apply_loss(outputs, rows)

    def evaluate_masked_rows(
        self,
        member_indices: Sequence[int],
        rows: Indices,
        background_indices: Indices,
        get_coalitions: CoalitionGetter,
    ) -> Floats:
        outputs = self.model_batch.evaluate_masked_rows(
            member_indices, rows, background_indices, get_coalitions
        )
        return self.apply_loss(outputs, rows)
