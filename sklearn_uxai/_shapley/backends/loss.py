"""The backends that only a game with a loss needs."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import numpy as np

from sklearn_uxai._background.base import WeightedIndices
from sklearn_uxai._compiled.kernel import as_contiguous
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._game.loss_batch import LossBatch
from sklearn_uxai._models.extraction import ExtractedModel, split_targets
from sklearn_uxai._models.representations.linear import LinearModel
from sklearn_uxai._models.representations.trees import TreeModel
from sklearn_uxai._shapley.backends.base import CoalitionOutputBackend, Replicates
from sklearn_uxai._shapley.backends.blend import BlendBackend
from sklearn_uxai._shapley.backends.linear import LinearBackend
from sklearn_uxai._shapley.backends.tree import TreeBackend
from sklearn_uxai._shapley.kernels.permutations import PermutationBatch
from sklearn_uxai._shapley.kernels.reduction import KernelInputs
from sklearn_uxai._typing import Floats, Indices


class CoalitionLossBackend(BlendBackend):
    """Applies any loss in NumPy, to the coalitions' outputs from the member's usual backend."""

    def _blend_outputs(
        self,
        batch: Batch,
        row_indices: Indices,
        evaluate_submodels: Callable[[CoalitionOutputBackend, Batch], Replicates],
    ) -> Replicates:
        if not len(row_indices):
            yield self.member_index, np.empty((0, 1))
            return
        loss_batch = cast(LossBatch, batch)
        ((_, outputs),) = evaluate_submodels(self._submodel_backends[0], loss_batch.model_batch)
        yield self.member_index, loss_batch.apply_loss(outputs, row_indices)


class LinearSquaredErrorBackend(LinearBackend):
    """The closed form for the squared error of a linear model without a link.

    Against one background row, a feature's value is the difference in its term, times the sum of
    the two rows' residuals. The mean over the background needs only the terms' means, and their
    covariances with the prediction.
    """

    def __init__(
        self, game: Game, member_index: int, extracted: ExtractedModel[LinearModel]
    ) -> None:
        super().__init__(game, member_index, extracted)
        self.has_closed_form = True
        self.is_usable = True
        self.batch_size = self._CLOSED_FORM_BATCH_SIZE

    def _write_closed_form(
        self, inputs: KernelInputs, selection: WeightedIndices, out: Floats
    ) -> None:
        background = self._encoded_background[:, selection.rows]
        background_margins = self.extracted.compute_margins(background)
        row_margins = self.extracted.compute_margins(inputs.encoded)
        for target, rows, _ in split_targets(inputs.targets):
            margin_index, sign = self.extracted.get_target_margin(target)
            outputs = sign * background_margins[margin_index]
            mean_output = selection.weights @ outputs
            covariances = background @ (selection.weights * (outputs - mean_output))
            term_covariances = sign * self._compute_terms(covariances[:, None])[0, margin_index]
            shifts = inputs.loss_shifts[rows]
            residual_sums = sign * row_margins[margin_index, rows] + mean_output + 2 * shifts
            differences = self.compute_closed_form(inputs.encoded[:, rows], target, selection)
            values = np.zeros((len(shifts), out.shape[-1]))
            values[:, self.features] = differences * residual_sums[:, None] - term_covariances
            out[rows, 0] = values


class ForestLossBackend(TreeBackend):
    """Solves trees whose leaves hold every output, with the leaf values of each row's target."""

    def __init__(self, game: Game, member_index: int, extracted: ExtractedModel[TreeModel]) -> None:
        super().__init__(game, member_index, extracted)
        # The copies from `with_background_subsample` share this cache.
        self._backend_by_target: dict[int, TreeBackend] = {}

    def _get_target_backend(self, target: int) -> TreeBackend:
        if target not in self._backend_by_target:
            model = replace(self._model, values=as_contiguous(self._model.values[:, [target]]))
            intercept = self.extracted.intercept[[target]]
            extracted = replace(self.extracted, representation=model, intercept=intercept)
            self._backend_by_target[target] = TreeBackend(self.game, self.member_index, extracted)
        return self._backend_by_target[target].with_background_subsample(
            self.background_selection, self.member_indices
        )

    def _solve_by_target(
        self,
        inputs: KernelInputs,
        out: Floats,
        solve: Callable[[TreeBackend, KernelInputs, Floats], None],
    ) -> None:
        for target, rows, _ in split_targets(inputs.targets):
            target_inputs = inputs.take(rows)
            target_inputs = target_inputs._replace(targets=np.ones_like(target_inputs.targets))
            target_out = out[rows]
            solve(self._get_target_backend(target), target_inputs, target_out)
            out[rows] = target_out

    def enumerate_selection(self, inputs: KernelInputs, out: Floats, reduction_kind: int) -> None:
        self._solve_by_target(
            inputs, out, lambda backend, x, y: backend.enumerate_selection(x, y, reduction_kind)
        )

    def evaluate_permutations(
        self,
        inputs: KernelInputs,
        permutations: PermutationBatch,
        contributions: Floats,
        margins: Floats,
    ) -> None:
        self._solve_by_target(
            inputs,
            contributions,
            lambda backend, x, y: backend.evaluate_permutations(x, permutations, y, margins),
        )
