"""The backend for a model that is an arbitrary function of its submodels' outputs."""

from collections.abc import Callable

import numpy as np

from sklearn_uxai._compiled.kernel import as_contiguous
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._shapley.backends.base import CoalitionOutputBackend, Replicates
from sklearn_uxai._shapley.backends.black_box import MAX_CHEAP_FEATURES, BlackBoxBackend
from sklearn_uxai._shapley.kernels.masked_rows import MaskedRowCalls
from sklearn_uxai._shapley.kernels.permutations import PermutationBatch
from sklearn_uxai._typing import Indices, Mask

# Bounds the memory of the submodels' outputs for enumerated coalitions.
_COALITIONS_PER_CHUNK = 2**20
# A submodel's backend may prefer larger batches, but here every coalition's output is stored.
_MAX_BATCH_SIZE = 256


class BlendBackend(BlackBoxBackend):
    """Evaluates coalitions with the submodels' backends, and only the blender as a black box."""

    has_black_box_submodel = True

    def __init__(
        self, game: Game, member_index: int, submodel_backends: list[CoalitionOutputBackend]
    ) -> None:
        super().__init__(game, [member_index])
        self.member_index = member_index
        self._submodel_backends = submodel_backends
        self.batch_size = min(_MAX_BATCH_SIZE, *(x.batch_size for x in submodel_backends))
        self._has_few_features = game.n_features <= MAX_CHEAP_FEATURES
        if self._has_few_features:
            max_pairs = _COALITIONS_PER_CHUNK // 2**game.n_features
            self.pairs_per_chunk = min(self.pairs_per_chunk, max_pairs)

    def get_method_names(self, suffix: str) -> set[str]:
        if suffix == "exact" and not self._has_few_features:
            return super().get_method_names(suffix)
        return set().union(*(x.get_method_names(suffix) for x in self._submodel_backends))

    def _blend_outputs(
        self,
        batch: Batch,
        row_indices: Indices,
        evaluate_submodels: Callable[[CoalitionOutputBackend, Batch], Replicates],
    ) -> Replicates:
        """Yield the member's outputs, given a function of a submodel backend and its batch."""
        submodel_batch = batch.submodel_batches[self.member_index]
        targets = batch.targets.take(row_indices, axis=0)
        if not len(row_indices):
            yield self.member_index, np.empty(targets.shape)
            return
        n_submodels = submodel_batch.game.n_members
        outputs = np.empty((n_submodels, len(row_indices), submodel_batch.targets.shape[1]))
        for backend in self._submodel_backends:
            for submodel_index, submodel_outputs in evaluate_submodels(backend, submodel_batch):
                outputs[submodel_index] = submodel_outputs
        blended = batch.game.composites[self.member_index].combine_outputs(outputs, targets)
        yield self.member_index, as_contiguous(blended, np.float64)

    def evaluate_permutation_steps(
        self,
        batch: Batch,
        row_indices: Indices,
        permutations: PermutationBatch,
        calls: MaskedRowCalls,
    ) -> Replicates:
        return self._blend_outputs(
            batch,
            row_indices.take(calls.rows),
            lambda backend, submodel_batch: backend.evaluate_permutation_steps(
                submodel_batch, row_indices, permutations, calls
            ),
        )

    def evaluate_coalitions(
        self, batch: Batch, row_indices: Indices, background_indices: Indices, coalitions: Mask
    ) -> Replicates:
        return self._blend_outputs(
            batch,
            row_indices,
            lambda backend, submodel_batch: backend.evaluate_coalitions(
                submodel_batch, row_indices, background_indices, coalitions
            ),
        )

    def _predict_enumerated_rows(
        self,
        batch: Batch,
        row_indices: Indices,
        background_indices: Indices,
        write_coalitions: Callable[..., None],
        *coalition_args: Indices,
    ) -> Replicates:
        if not self._has_few_features:
            return self._predict_masked_rows(
                batch, row_indices, background_indices, write_coalitions, *coalition_args
            )
        coalitions = np.empty((len(row_indices), self.game.n_features), bool)
        write_coalitions(*coalition_args, coalitions)
        return self.evaluate_coalitions(batch, row_indices, background_indices, coalitions)
