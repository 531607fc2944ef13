"""One of the fitted models that are explained together, with its preprocessing steps."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._models.adapter import Adapter, Submodel, apply_steps, get_model_name
from sklearn_uxai._models.introspection import has_custom_code
from sklearn_uxai._models.registry import get_adapter
from sklearn_uxai._models.survival import SurvivalOutput
from sklearn_uxai._runtime.parallel import raise_if_interrupted
from sklearn_uxai._tables import Table
from sklearn_uxai._typing import Indices, Mask


@dataclass(frozen=True, eq=False)
class Member:
    """Transformers, the model that follows them, and the model's output column for each class."""

    steps: tuple[Any, ...]
    model: Any
    class_columns: Indices  # [0] for a regressor
    gives_margins: bool | None = None  # set for a submodel whose scale is independent of the game's
    survival: SurvivalOutput | None = None  # replaces the model's prediction

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the fields, and not the cached properties, which another release may have set."""
        vars(self).update({x.name: state.get(x.name, x.default) for x in fields(self)})

    @property
    def estimators(self) -> tuple[Any, ...]:
        """The steps and the model."""
        return (*self.steps, self.model)

    @cached_property
    def adapter(self) -> Adapter:
        """The adapter of the model's library."""
        return get_adapter(self.model)

    @cached_property
    def has_custom_code(self) -> bool:
        """Whether a component is from no known library, so that its use of rows is unknown."""
        return has_custom_code(self.estimators)

    def returns_margins(self, raw: bool) -> bool:
        """Return whether the member's outputs are margins, given whether the game's are `raw`."""
        return raw if self.gives_margins is None else self.gives_margins

    def create_submodel_member(self, submodel: Submodel, is_term: bool) -> "Member":
        """Return `submodel` as a member. A term of a sum has the same outputs as this member."""
        steps = (*self.steps, *submodel.steps)
        if is_term:
            return replace(self, steps=steps, model=submodel.model)
        n_classes = len(getattr(submodel.model, "classes_", [0]))
        return Member(steps, submodel.model, np.arange(n_classes), submodel.is_raw)

    def predict_votes(self, rows: Any) -> Mask:
        """Return the one-hot encoding of the class that the model's `predict` gives each row."""
        labels = self.adapter.predict_labels(self.model, apply_steps(self.steps, rows))
        is_network = self.adapter.is_network
        classes = np.arange(len(self.class_columns)) if is_network else self.model.classes_
        return labels[:, None] == np.asarray(classes)[self.class_columns]

    def predict_rows(self, rows: Any, raw: bool = False) -> NDArray[Any]:
        """Return (n_rows, n_classes) outputs, for rows of the user's columns."""
        return self.predict(apply_steps(self.steps, rows), raw)

    def predict_familiar_rows(self, transformed_rows: Table, raw: bool) -> NDArray[Any]:
        """Return the outputs of `predict`, for rows that are known to be valid."""
        if self.survival:
            return self.predict(transformed_rows.native, raw)
        raw = self.returns_margins(raw)
        outputs = self.adapter.predict_valid_rows(self.model, transformed_rows, raw)
        return outputs.take(self.class_columns, axis=1)

    def predict(self, transformed_rows: Any, raw: bool) -> NDArray[Any]:
        """Return (n_rows, n_classes) outputs, for rows that `steps` have transformed."""
        raise_if_interrupted()
        raw = self.returns_margins(raw)
        if self.survival:
            outputs = self.survival.predict(self.model, transformed_rows)
        else:
            outputs = self.adapter.predict_outputs(self.model, transformed_rows, raw)
        if not np.isfinite(outputs).all():
            remedy = (
                "A probability of 0 or 1 has no log-odds: use output='auto'."
                if raw
                else "Impute missing values, or clip its input, in a preceding step."
            )
            raise ValueError(
                f"{get_model_name(self.model)} returned NaN or infinity for a row of X, a "
                f"background row, or a masked row that combines the two. {remedy}"
            )
        is_sorted = (np.diff(self.class_columns) > 0).all()
        return outputs if is_sorted else outputs[:, self.class_columns]
