"""Specifies which of a model's outputs is explained."""

from dataclasses import dataclass

from sklearn_uxai._models.survival import SurvivalOutput


@dataclass(frozen=True, kw_only=True)
class OutputSpec:
    """The explained output.

    Attributes
    ----------
    is_raw : bool
        Whether margins are explained, instead of probabilities or predictions.
    target_index : int or None
        The index of the explained class or output. None selects each row's predicted class.
    has_classes : bool
        Whether the outputs are a classifier's, and not unrelated numbers.
    n_outputs : int
        The number of outputs of a model that is not a classifier.
    requires_target : bool
        Whether the model has several such outputs, and the user selected none.
    has_offsets : bool
        Whether the model was fitted with offsets, and so is explained at an offset of zero.
    survival_outputs : tuple of SurvivalOutput
        One for each member, if a survival probability is explained.
    """

    is_raw: bool
    target_index: int | None
    has_classes: bool = True
    n_outputs: int = 1
    requires_target: bool = False
    has_offsets: bool = False
    survival_outputs: tuple[SurvivalOutput, ...] = ()
