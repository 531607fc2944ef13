"""The interface of a solver, which is an explainer that has been prepared for one game."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

from sklearn_uxai._game.batch import Batch
from sklearn_uxai._statistics.quality import ValueFunction
from sklearn_uxai._typing import Floats

# The upper end of a two-sided 95% interval, for which standard errors are adjusted.
_INTERVAL_QUANTILE = 0.975


class Estimate(NamedTuple):
    """The attributions of one batch of rows."""

    member_values: Floats  # (member, row, output, feature)
    standard_error: Floats  # of the members' weighted mean
    methods: set[str]
    base_values: Floats  # (member, row, output)
    # The background's variance for these rows, beyond what `fit` measured on typical ones.
    excess_variance: Floats | float = 0.0


class Solver(ABC):
    """Explains batches. `batch_size` is the fewest rows that amortize the overhead of a call."""

    batch_size: int

    @property
    def min_worker_rows(self) -> int:
        """The fewest rows that take longer than starting a worker, or 0 if that is unknown."""
        return 0

    @abstractmethod
    def estimate_conditional_attributions(self, batch: Batch) -> Estimate:
        """Explain each row independently of the others, conditional on the selected background.

        The standard error covers the solver's sampling, of coalitions and of background rows. It
        omits the variance from selecting the background out of the training set.
        """

    def explain_batch(self, batch: Batch) -> Estimate:
        """Add the background's remaining variance to `estimate_conditional_attributions`."""
        estimate = self.estimate_conditional_attributions(batch)
        game = batch.game
        variances = game.background.variance.selection_variance, estimate.excess_variance
        if not any(map(np.count_nonzero, variances)):
            return estimate
        values = game.member_weights.compute_mean(estimate.member_values)
        solver_variances = estimate.standard_error**2 + estimate.excess_variance
        standard_error = game.background.compute_standard_error(values, solver_variances)
        return estimate._replace(standard_error=standard_error)

    def create_value_function(self, batch: Batch, member_index: int) -> ValueFunction:
        """Return a member's coalition values, with features masked as this solver masks them."""
        return batch.create_value_function(member_index)

    def check_row_count(self, n_rows: int) -> None:  # noqa: B027
        """Raise if explaining `n_rows` rows exceeds the solver's cost limit."""


class SingleOutputSolver(Solver):
    """A solver that shares no work between outputs, and so explains one at a time."""

    @abstractmethod
    def solve_output(self, batch: Batch) -> Estimate:
        """Explain a batch of one output."""

    def estimate_conditional_attributions(self, batch: Batch) -> Estimate:
        target_columns = np.split(batch.targets, batch.targets.shape[1], axis=1)
        estimates = [self.solve_output(batch.with_targets(targets)) for targets in target_columns]
        member_values, standard_errors, methods, base_values, _ = zip(*estimates, strict=True)
        return Estimate(
            member_values=np.concatenate(member_values, axis=2),
            standard_error=np.concatenate(standard_errors, axis=1),
            methods=set().union(*methods),
            base_values=np.concatenate(base_values, axis=2),
        )


def compute_student_factor(degrees_of_freedom: ArrayLike) -> Floats:
    """Return the factor for a standard error with which 1.96 of it is a 95% Student half-width."""
    return stdtrit(degrees_of_freedom, _INTERVAL_QUANTILE) / ndtri(_INTERVAL_QUANTILE)


def compute_standard_error(replicates: Floats) -> Floats:
    """Return the Student-adjusted standard error of the mean. One replicate is exact, and has 0."""
    if len(replicates) == 1:
        return np.zeros_like(replicates[0])
    factor = compute_student_factor(len(replicates) - 1)
    return factor * replicates.std(axis=0, ddof=1) / np.sqrt(len(replicates))
