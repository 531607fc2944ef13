"""The inputs of `fit`, in the form that its stages use."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from sklearn_uxai._tables import Table


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """An estimator's parameters, with their documented meanings, and its fixed seed.

    `verifies_reproduction` is False if a frozen model was not trained on the rows of this fit, so
    that no refit could reproduce it. `measures_variances` is False if no interval will be computed.
    """

    seed: int
    output: str = "auto"
    target: Hashable | None = None
    time: float | None = None
    n_retrains: int = 0
    retrain: Callable[..., Any] | None = None
    retrained: Any = None
    block_size: int | str = "auto"
    group_by: Hashable | None = None
    n_jobs: int | None = None
    verifies_reproduction: bool = True
    measures_variances: bool = True

    @property
    def is_deployed(self) -> bool:
        """Whether one model is explained, and retrained models give its variance."""
        return bool(self.n_retrains) or self.retrained is not None


class TrainingData(NamedTuple):
    """The arguments of `fit`."""

    table: Table
    y: Any
    fit_params: dict[str, Any]


class FitGenerators(NamedTuple):
    """An independent generator for each stage of `fit`."""

    models: np.random.Generator
    background: np.random.Generator
    thresholds: np.random.Generator

    @classmethod
    def from_seed(cls, seed: int) -> Self:
        return cls(*np.random.default_rng(seed).spawn(3))
