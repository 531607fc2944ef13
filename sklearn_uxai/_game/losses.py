"""The loss functions, which compare a model's outputs with each row's label."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import gen_batches

from sklearn_uxai._compiled.losses import LOG_LOSS, MIN_PROBABILITY, NO_LOSS, SQUARED_ERROR
from sklearn_uxai._typing import Floats

# Bounds the memory of the losses of (label, background row) pairs, at 8 MB of floats.
_PAIRS_PER_CHUNK = 2**20


class Loss(ABC):
    """A function of a row's outputs and its label.

    For a loss with a `kernel_code`, the *labels* are the shifts of `_compiled/losses.py`.
    """

    name: str
    kernel_code = NO_LOSS

    @abstractmethod
    def compute_losses(self, outputs: Floats, labels: NDArray[Any]) -> Floats:
        """Return each row's loss, given its (row, output) outputs."""

    def compute_mean_losses(self, outputs: Floats, weights: Floats, labels: NDArray[Any]) -> Floats:
        """Return the weighted mean loss of the (row, output) `outputs` under each of `labels`."""
        distinct_labels, inverse = np.unique(labels, return_inverse=True)
        means = np.empty(len(distinct_labels))
        for chunk in gen_batches(len(means), _PAIRS_PER_CHUNK // outputs.size + 1):
            chunk_labels = distinct_labels[chunk]
            losses = self.compute_losses(
                np.tile(outputs, (len(chunk_labels), 1)), chunk_labels.repeat(len(outputs))
            )
            means[chunk] = losses.reshape(len(chunk_labels), -1) @ weights
        return means[inverse]


class LogLoss(Loss):
    """The negative logarithm of the probability of the row's class."""

    name = "log loss"
    kernel_code = LOG_LOSS

    def compute_losses(self, outputs: Floats, labels: Floats) -> Floats:
        return -np.log(np.maximum(np.abs(outputs[:, 0] + labels), MIN_PROBABILITY))


class SquaredError(Loss):
    """The square of the output's difference from the label."""

    name = "squared error"
    kernel_code = SQUARED_ERROR

    def compute_losses(self, outputs: Floats, labels: Floats) -> Floats:
        return np.square(outputs[:, 0] + labels)

    def compute_mean_losses(self, outputs: Floats, weights: Floats, labels: Floats) -> Floats:
        mean = weights @ outputs[:, 0]
        return np.square(mean + labels) + weights @ np.square(outputs[:, 0] - mean)


class MulticlassSquaredError(Loss):
    """The Brier score of more than two classes. The labels are class indices."""

    name = SquaredError.name

    def compute_losses(self, outputs: Floats, labels: NDArray[Any]) -> Floats:
        return np.square(outputs - (labels[:, None] == np.arange(outputs.shape[1]))).sum(axis=1)


@dataclass(frozen=True, eq=False)
class CallableLoss(Loss):
    """The user's `function(y_true, y_pred)`. If there are `classes`, the labels index them."""

    function: Callable[[Any, Any], Any]
    classes: NDArray[Any] | None

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"loss ({getattr(self.function, '__name__', type(self.function).__name__)})"

    def compute_losses(self, outputs: Floats, labels: NDArray[Any]) -> Floats:
        if not len(labels):
            return np.empty(0)
        # Copies, because the function may modify its arguments.
        y_true = labels.copy() if self.classes is None else self.classes[labels]
        y_pred = np.array(outputs[:, 0] if outputs.shape[1] == 1 else outputs)
        losses = np.asarray(self.function(y_true, y_pred), np.float64)
        if losses.shape != labels.shape:
            raise ValueError(
                "loss(y_true, y_pred) must return one loss for each row, and not their mean: "
                f"expected shape {labels.shape}, got {losses.shape} from loss={self.function!r}."
            )
        if not np.isfinite(losses).all():
            i = np.isfinite(losses).argmin()
            raise ValueError(
                f"loss={self.function!r} returned {losses[i]} for y_true={y_true[i]} and "
                f"y_pred={y_pred[i]}. It must be finite for every output of the model."
            )
        return losses
