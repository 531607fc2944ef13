"""The solver that combines exact backends with sampled ones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.solver import Estimate, Solver
from sklearn_uxai._shapley.backends.base import MIN_FIRST_ROUND_ROWS, Backend
from sklearn_uxai._shapley.backends.black_box import BlackBoxBackend
from sklearn_uxai._shapley.backends.blend import BlendBackend
from sklearn_uxai._shapley.row_variance import solve_by_groups
from sklearn_uxai._shapley.samplers.base import Precision
from sklearn_uxai._shapley.samplers.permutation import AntitheticPermutationSampler
from sklearn_uxai._statistics.quality import ValueFunction
from sklearn_uxai._typing import Floats, Indices, Mask

# A sample can miss a rare, large marginal contribution, so a row is enumerated if it differs from
# each background row on no more features than this. docs/limits.md states this guarantee.
_MAX_ENUMERATED_DIFFERENCES = 7
# These steps of a closed form take about as long as joblib's polling interval of 10 ms.
_MIN_STEPS_PER_WORKER = 2**21

_SamplerFactory = Callable[[Batch, list[Backend]], AntitheticPermutationSampler]


class ExactSolution(NamedTuple):
    """Exact values against the selected background rows, and zeros where they were not computed."""

    member_values: Floats  # (member, row, output, feature)
    excess_variance: Floats  # (row, output, feature), as in `Estimate`
    methods: set[str]


@dataclass(eq=False)
class Plan(Solver):
    """Backends that are solved exactly, and others that share a sampler.

    Attributes
    ----------
    precision : Precision or None
        When to stop sampling. None for a ranking, which has a separate stopping rule.
    enumerates_cheap_rows : bool
        Whether the sampled backends also solve rows exactly where that is cheap.
    max_total_cost : float
        The limit on the expected number of predictions of the exact backends, in one call.
    sampler_factory : callable
        Creates the sampler, given a batch and the sampled backends.
    n_background_draws : float or None
        If the exact backends have subsamples of the background, their effective total size.
    background_variance_fraction : float
        The background's variance relative to one draw's. Unless it is 0, each row's is measured.
    """

    exact_backends: list[Backend]
    sampled_backends: list[Backend]
    precision: Precision | None = None
    enumerates_cheap_rows: bool = True
    max_total_cost: float = np.inf
    sampler_factory: _SamplerFactory = AntitheticPermutationSampler
    n_background_draws: float | None = None
    background_variance_fraction: float = 0.0

    @property
    def backends(self) -> list[Backend]:
        """The exact backends, and then the sampled ones."""
        return self.exact_backends + self.sampled_backends

    @property
    def batch_size(self) -> int:  # type: ignore[override]
        return min(backend.batch_size for backend in self.backends)

    @cached_property
    def min_worker_rows(self) -> int:
        return int(_MIN_STEPS_PER_WORKER / (1 + sum(x.steps_per_row for x in self.backends)))

    def check_row_count(self, n_rows: int) -> None:
        if self.max_total_cost == np.inf:
            return
        cost = n_rows * sum(
            backend.typical_coalition_count
            * len(backend.background_selection.rows)
            * len(backend.member_indices)
            / backend.coalitions_per_prediction
            for backend in self.exact_backends
            if not backend.has_closed_form
        )
        if cost > self.max_total_cost:
            raise ValueError(
                f"Exact values for {n_rows:,} rows cost about {cost:.1g} predictions, above "
                f"max_total_evaluations={self.max_total_cost:.1g}, and may take hours. Use "
                "explainer='shapley', fewer rows, or a smaller background."
            )

    def select_members(self, member_indices: list[int]) -> "Plan":
        """Return a plan with default settings, which leaves the other members' values at zero."""

        def select_backends(backends: list[Backend]) -> list[Backend]:
            return [
                backend.with_background_subsample(backend.background_selection, members)
                for backend in backends
                if (members := [i for i in backend.member_indices if i in member_indices])
            ]

        return Plan(select_backends(self.exact_backends), select_backends(self.sampled_backends))

    def create_value_function(self, batch: Batch, member_index: int) -> ValueFunction:
        (backend,) = (x for x in self.backends if member_index in x.member_indices)
        return backend.create_value_function(batch, member_index)

    def estimate_conditional_attributions(self, batch: Batch) -> Estimate:
        solution = self.solve_exactly(self.exact_backends, batch)
        values, excess_variance, methods = solution
        standard_error = np.zeros(values.shape[1:])
        row_indices = np.arange(len(batch))
        has_exact_values = np.full(len(batch), bool(self.exact_backends), bool)
        if self.sampled_backends and self.enumerates_cheap_rows:
            is_cheap = self._find_cheap_rows(batch)
            self.enumerate_rows(batch, row_indices[is_cheap], solution)
            row_indices = row_indices[~is_cheap]
            has_exact_values |= is_cheap
        if self.sampled_backends and self.precision and len(row_indices):
            sampler = self.sampler_factory(batch, self.sampled_backends)
            methods |= sampler.methods
            sampler.sample_to_precision(self.precision, row_indices, values, standard_error)
        if self.n_background_draws:
            mean_values = np.tensordot(batch.game.weights, values, 1)[has_exact_values]
            subsample_variance = batch.game.background.estimate_variance(
                mean_values, self.n_background_draws
            )
            variance = standard_error[has_exact_values] ** 2 + subsample_variance
            standard_error[has_exact_values] = np.sqrt(variance)
        exact_members = [backend.member_indices[0] for backend in self.exact_backends]
        base_values = batch.compute_training_base_values(exact_members)
        return Estimate(values, standard_error, methods, base_values, excess_variance)

    def solve_exactly(self, backends: list[Backend], batch: Batch) -> ExactSolution:
        """Return the exact values of the members of `backends`."""
        values = np.zeros((*batch.outputs.shape, batch.game.n_features))
        measured_backends = []
        for backend in backends:
            is_measured = self.background_variance_fraction and not backend.uses_background_mean
            if is_measured and batch.game.measured_weights[backend.member_indices].any():
                measured_backends.append(backend)
            else:
                backend.write_exact_values(batch, values)
        excess_variance = np.zeros(values.shape[1:])
        if measured_backends:
            draw_variance = solve_by_groups(measured_backends, batch, values)
            excess_variance = self.background_variance_fraction * draw_variance
        methods = {name for backend in backends for name in backend.get_method_names("exact")}
        return ExactSolution(values, excess_variance, methods)

    def _find_cheap_rows(self, batch: Batch) -> Mask:
        """Mark the rows that the sampled backends should enumerate."""
        background_indices = self.sampled_backends[0].background_selection.rows
        n_background = max(len(background_indices), MIN_FIRST_ROUND_ROWS)
        max_cost = 2**_MAX_ENUMERATED_DIFFERENCES * n_background
        return batch.estimate_enumeration_costs(background_indices, max_cost) <= max_cost

    @cached_property
    def black_box_member_indices(self) -> list[int]:
        """The indices of the sampled members whose exact values need black-box predictions."""
        return [
            member_index
            for backend in self.sampled_backends
            if isinstance(backend, BlackBoxBackend) or not backend.is_cheap_to_enumerate
            for member_index in backend.member_indices
        ]

    def enumerate_rows(self, batch: Batch, row_indices: Indices, solution: ExactSolution) -> None:
        """Add the sampled members' exact values for `row_indices` to `solution`."""
        if not len(row_indices):
            return
        backends: list[Backend] = []
        black_box_groups: dict[int | None, list[Backend]] = {}
        for backend in self.sampled_backends:
            is_black_box = backend.member_indices[0] in self.black_box_member_indices
            if isinstance(backend, BlendBackend) or not is_black_box:
                backends.append(backend)
            else:
                # Members share their masked rows, unless they have separate subsamples.
                key = (
                    id(backend.background_selection)
                    if batch.game.background.is_subsampled
                    else None
                )
                black_box_groups.setdefault(key, []).append(backend)
        for group in black_box_groups.values():
            member_indices = [i for backend in group for i in backend.member_indices]
            black_box = BlackBoxBackend(batch.game, member_indices)
            backends.append(
                black_box.with_background_subsample(group[0].background_selection, member_indices)
            )
        enumerated = self.solve_exactly(backends, batch.take(row_indices))
        for i in (i for backend in backends for i in backend.member_indices):
            solution.member_values[i, row_indices] = enumerated.member_values[i]
        solution.excess_variance[row_indices] += enumerated.excess_variance
        solution.methods.update(enumerated.methods)
