"""The types of output that a model can declare."""

from enum import Enum, StrEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class OutputType(StrEnum):
    """The meaning of a model's outputs. Each value completes "The model predicts ..."."""

    PROBABILITY = "class probabilities"
    LABEL = "labels without probabilities"
    MEAN = "the mean of y"
    QUANTILE = "a quantile of y"
    RISK = "a survival risk or time"
    SCORE = "a score on an arbitrary scale"


class SurvivalScale(Enum):
    """The names of a survival model's prediction and raw output, and whether higher is worse."""

    LOG_HAZARD = ("log hazard", "log hazard", True)
    HAZARD_RATIO = ("hazard ratio", "log hazard", True)
    RISK_SCORE = ("risk score", "risk score", True)
    TIME = ("survival time", "log survival time", False)

    def get_output_name(self, raw: bool) -> str:
        """Return the name that results report."""
        return self.value[1] if raw else self.value[0]

    @property
    def risk_sign(self) -> int:
        """The factor that turns the output into a score that rises with the risk."""
        return 1 if self.value[2] else -1


class SurvivalCurve(NamedTuple):
    """A survival probability, as `distribution(scale * margin + shift)`. Pickles hold the fields.

    The distribution is "gumbel" for `exp(-exp(z))`, "logistic" or "normal".
    """

    distribution: str
    scale: float
    shift: float


def get_quantile_type(quantile_levels: ArrayLike) -> OutputType:
    """Return the type of a quantile regression. The median is a robust estimate of the mean."""
    is_median = np.array_equal(np.ravel(quantile_levels), [0.5])
    return OutputType.MEAN if is_median else OutputType.QUANTILE
