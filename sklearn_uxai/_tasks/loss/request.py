"""Turns the `loss` and `y` of `explain_loss` into a loss function and per-row arrays."""

import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_array

from sklearn_uxai._ensemble.member_set import MemberSet
from sklearn_uxai._game.game import Game
from sklearn_uxai._game.losses import (
    CallableLoss,
    LogLoss,
    Loss,
    MulticlassSquaredError,
    SquaredError,
)
from sklearn_uxai._models.adapter import get_model_name
from sklearn_uxai._models.fixed import FixedModel
from sklearn_uxai._models.outputs import check_predicts_mean, has_probabilities
from sklearn_uxai._runtime.validation import check_choice
from sklearn_uxai._typing import Floats, Indices

# Shared by every error about a model whose outputs a named loss cannot read.
_CALLABLE_REMEDY = "Pass a function of y_true and y_pred as loss."
# A probability may leave the range from 0 to 1 by float32 rounding error.
_PROBABILITY_TOLERANCE = 1e-6


class LossRequest(NamedTuple):
    """A loss, with the (row, output) outputs that it reads and each row's label."""

    loss: Loss
    targets: Indices
    labels: NDArray[Any]


def resolve_loss(loss: Any, member_set: MemberSet) -> str | Callable[..., Any]:
    """Replace "auto" by the loss that suits the model, and raise if a named loss does not."""
    if member_set.has_offsets:
        raise ValueError(
            "explain_loss cannot compare y with predictions at offset zero, and the model was "
            "fitted with offsets. Model the rate, with the exposure as sample_weight."
        )
    if callable(loss):
        return loss
    check_choice(loss, "loss", ("auto", "log_loss", "squared_error"))
    computation = f"loss={loss!r}"
    for member in member_set.representative_members:
        model_name = get_model_name(member.model)
        is_untyped = isinstance(member.model, FixedModel)
        if is_untyped and loss == "auto":
            raise ValueError(
                f"loss='auto' cannot tell whether {model_name} returns probabilities. Pass "
                "loss='log_loss' if it does, or else loss='squared_error'."
            )
        if member_set.classes is not None:
            if not has_probabilities(member.model):
                raise ValueError(
                    f"{computation} needs probabilities, but {model_name} has no predict_proba "
                    f"that returns them. {_CALLABLE_REMEDY}"
                )
        elif loss == "log_loss" and not (is_untyped or member_set.is_multilabel):
            raise ValueError(
                f"loss='log_loss' needs a classifier, but got {model_name}. Use loss='auto'."
            )
        else:
            check_predicts_mean(member.model, computation, _CALLABLE_REMEDY)
    if loss != "auto":
        return str(loss)
    is_regression = member_set.classes is None and not member_set.is_multilabel
    return "squared_error" if is_regression else "log_loss"


def create_loss_request(
    loss: str | Callable[..., Any], y: Any, member_set: MemberSet, game: Game, row_count: int
) -> LossRequest:
    """Encode `y` for a loss that `resolve_loss` has accepted."""
    y = _to_label_array(y, row_count)
    n_outputs = game.base_values.shape[1]
    classes = member_set.classes
    target_index = game.output.target_index or 0
    if loss == "log_loss" and member_set.is_multilabel:
        indicators = _find_class_indices(_to_numbers(y, target_index, n_outputs), np.arange(2))
        return LossRequest(LogLoss(), np.full((row_count, 1), target_index), indicators - 1.0)
    if loss == "log_loss":
        if classes is None:
            _check_probabilities(game.background_outputs)
        all_classes = np.arange(max(n_outputs, 2)) if classes is None else classes
        class_indices = _find_class_indices(y, all_classes)
        if n_outputs == 1:
            return LossRequest(LogLoss(), np.zeros((row_count, 1), np.intp), class_indices - 1.0)
        return LossRequest(LogLoss(), class_indices[:, None], np.zeros(row_count))

    is_multiclass = classes is not None and len(classes) > 2
    targets = np.tile(np.arange(n_outputs) if is_multiclass else target_index, (row_count, 1))
    if callable(loss) and y.dtype.names:  # such as scikit-survival's events and times
        return LossRequest(CallableLoss(loss, y), targets, np.arange(row_count))
    if classes is None:
        numbers = _to_numbers(y, target_index, n_outputs)
        if callable(loss):
            return LossRequest(CallableLoss(loss, None), targets, numbers)
        return LossRequest(SquaredError(), targets, -numbers)
    class_indices = _find_class_indices(y, classes)
    if callable(loss):
        return LossRequest(CallableLoss(loss, classes), targets, class_indices)
    if is_multiclass:
        return LossRequest(MulticlassSquaredError(), targets, class_indices)
    return LossRequest(SquaredError(), targets, -1.0 * (class_indices == target_index))


def _to_label_array(y: Any, row_count: int) -> NDArray[Any]:
    labels = np.asarray(y)
    if labels.ndim not in (1, 2) or len(labels) != row_count:
        raise ValueError(
            f"y must have a label for each of the {row_count:,} rows of X, but has shape "
            f"{labels.shape}."
        )
    return labels[:, 0] if labels.shape[1:] == (1,) else labels


def _find_class_indices(y: NDArray[Any], classes: NDArray[Any]) -> Indices:
    if y.ndim > 1:
        raise ValueError(f"y must hold one class for each row, but has shape {y.shape}.")
    index_by_class = {label: i for i, label in enumerate(classes.tolist())}
    indices = np.array([index_by_class.get(label, -1) for label in y.tolist()], np.intp)
    if (indices < 0).any():
        unknown_labels = list(dict.fromkeys(map(repr, y[indices < 0].tolist())))
        raise ValueError(
            f"y has labels that the model does not know, such as {', '.join(unknown_labels[:3])}. "
            f"Its classes are {reprlib.repr(classes.tolist())}."
        )
    return indices


def _to_numbers(y: NDArray[Any], target_index: int, n_outputs: int) -> Floats:
    """Return the labels of the explained output. `y` has one column, or one for each output."""
    if y.ndim == 2:
        if y.shape[1] != n_outputs:
            raise ValueError(
                f"y has {y.shape[1]} columns, but the model has {n_outputs} output(s)."
            )
        y = y[:, target_index]
    try:
        return check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
    except (TypeError, ValueError) as error:
        raise ValueError(f"y must hold a finite number for each row: {error}") from error


def _check_probabilities(outputs: Floats) -> None:
    if outputs.min() < -_PROBABILITY_TOLERANCE or outputs.max() > 1 + _PROBABILITY_TOLERANCE:
        raise ValueError(
            "loss='log_loss' needs probabilities, but the model's outputs range from "
            f"{outputs.min():.3g} to {outputs.max():.3g}. Use loss='squared_error'."
        )
