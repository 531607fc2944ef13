"""The backend for a weighted sum of submodels, whose Shapley values are the same sum of theirs."""

from collections.abc import Callable
from typing import Self

import numpy as np

from sklearn_uxai._background.base import WeightedIndices
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._shapley.backends.base import Backend, RankingDraws, Replicates
from sklearn_uxai._shapley.backends.black_box import BlackBoxBackend
from sklearn_uxai._shapley.kernels.permutations import PermutationBatch
from sklearn_uxai._typing import Floats, Indices, Mask

# Calls a method of a submodel backend, with the batch of the inner game.
_SubmodelFunction = Callable[[Backend, Batch], Replicates]


class SumBackend(Backend):
    """Serves one member through the backends of its submodels, which have an inner game."""

    def __init__(self, game: Game, member_index: int, submodel_backends: list[Backend]) -> None:
        super().__init__(game)
        self.member_index = member_index
        self.member_indices = [member_index]
        self._submodel_weights = game.composites[member_index].game.weights
        self._submodel_backends = submodel_backends
        self._closed_form_backends = [x for x in submodel_backends if x.has_closed_form]
        self.has_closed_form = all(x.has_closed_form for x in submodel_backends)
        self.has_black_box_submodel = any(
            isinstance(x, BlackBoxBackend) or x.has_black_box_submodel for x in submodel_backends
        )
        self.visits_every_pair = any(x.visits_every_pair for x in submodel_backends)
        self.batch_size = min(x.batch_size for x in submodel_backends)
        self.supports_interactions = all(x.supports_interactions for x in submodel_backends)
        # The submodels without a closed form determine the cost, if there are any.
        costly_backends = [x for x in submodel_backends if not x.has_closed_form]
        costly_backends = costly_backends or submodel_backends
        self.features = max((x.features for x in costly_backends), key=len)
        self.coalitions_per_prediction = min(x.coalitions_per_prediction for x in costly_backends)

    def with_background_subsample(
        self, subsample: WeightedIndices, member_indices: list[int]
    ) -> Self:
        backend = super().with_background_subsample(subsample, member_indices)
        backend._submodel_backends = [
            x.with_background_subsample(subsample, x.member_indices)
            for x in self._submodel_backends
        ]
        return backend

    @property
    def is_cheap_to_enumerate(self) -> bool:
        return all(x.has_closed_form or x.is_cheap_to_enumerate for x in self._submodel_backends)

    def get_method_names(self, suffix: str) -> set[str]:
        return {
            name
            for backend in self._submodel_backends
            for name in backend.get_method_names("exact" if backend.has_closed_form else suffix)
        }

    def write_exact_values(self, batch: Batch, values: Floats) -> None:
        values[self.member_index] = self._sum_exact_values(self._submodel_backends, batch)

    def compute_interactions(self, batch: Batch) -> Replicates:
        interactions = self._sum_replicates(
            self._submodel_backends,
            batch,
            lambda backend, submodel_batch: backend.compute_interactions(submodel_batch),
        )
        yield self.member_index, interactions

    def sample_contributions(
        self, batch: Batch, row_indices: Indices, permutations: PermutationBatch
    ) -> Replicates:
        return self._sample_submodels(
            batch,
            row_indices,
            len(permutations.weights),
            lambda backend, submodel_batch: backend.sample_contributions(
                submodel_batch, row_indices, permutations
            ),
        )

    def sample_ranking_replicates(
        self, batch: Batch, row_indices: Indices, draws: RankingDraws, is_required: Mask | None
    ) -> Replicates:
        return self._sample_submodels(
            batch,
            row_indices,
            len(draws.permutations.weights),
            lambda backend, submodel_batch: backend.compute_single_reference_values(
                submodel_batch, row_indices, draws.permutations
            ),
        )

    def compute_single_reference_values(
        self, batch: Batch, row_indices: Indices, permutations: PermutationBatch
    ) -> Replicates:
        replicates = self._sum_replicates(
            self._submodel_backends,
            batch,
            lambda backend, submodel_batch: backend.compute_single_reference_values(
                submodel_batch, row_indices, permutations
            ),
        )
        yield self.member_index, replicates

    def _sum_exact_values(self, backends: list[Backend], batch: Batch) -> Floats:
        """Return the weighted sum of the exact values of the submodels that `backends` serve."""
        submodel_batch = batch.submodel_batches[self.member_index]
        values = np.zeros((*submodel_batch.outputs.shape, self.game.n_features))
        for backend in backends:
            backend.write_exact_values(submodel_batch, values)
        return np.tensordot(self._submodel_weights, values, 1)

    def _sum_replicates(
        self, backends: list[Backend], batch: Batch, compute_replicates: _SubmodelFunction
    ) -> Floats:
        """Return the weighted sum of the replicates of the submodels that `backends` serve."""
        submodel_batch = batch.submodel_batches[self.member_index]
        terms = (
            self._submodel_weights[submodel_index] * replicates
            for backend in backends
            for submodel_index, replicates in compute_replicates(backend, submodel_batch)
        )
        return np.asarray(sum(terms))

    def _sample_submodels(
        self,
        batch: Batch,
        row_indices: Indices,
        n_draws: int,
        compute_replicates: _SubmodelFunction,
    ) -> Replicates:
        """Sample the submodels without a closed form. Every draw gets the others' exact values."""
        sampled_backends = [x for x in self._submodel_backends if not x.has_closed_form]
        replicates = batch.allocate_replicates(row_indices, n_draws)
        replicates += self._sum_replicates(sampled_backends, batch, compute_replicates)
        if self._closed_form_backends:
            cache = batch.closed_form_values
            if self.member_index not in cache:
                cache[self.member_index] = self._sum_exact_values(self._closed_form_backends, batch)
            replicates += cache[self.member_index][row_indices, None]
        yield self.member_index, replicates
