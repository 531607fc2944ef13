"""Finds the members of a fitted model, ensemble or list."""

import reprlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import is_classifier

from sklearn_uxai._ensemble.summary import EnsembleInfo
from sklearn_uxai._game.member import Member
from sklearn_uxai._game.output import OutputSpec
from sklearn_uxai._game.row_independence import IndexUsage, with_index
from sklearn_uxai._models.adapter import get_model_name
from sklearn_uxai._models.model_types import is_unsupervised
from sklearn_uxai._models.multilabel import MultiLabelModel
from sklearn_uxai._models.output_type import OutputType, SurvivalScale
from sklearn_uxai._models.outputs import find_output_type, has_probabilities
from sklearn_uxai._models.pipelines import split_pipeline
from sklearn_uxai._models.survival import find_survival_scale
from sklearn_uxai._models.tagged_classifier import is_clusterer
from sklearn_uxai._statistics.members import MemberWeights, compute_mean_prediction
from sklearn_uxai._statistics.resampling import ResamplingDesign
from sklearn_uxai._typing import Floats

# Keeps the sum of the proxy members' weights above zero if each of them has zero weight.
_MIN_PROXY_WEIGHT = 1e-9


@dataclass(frozen=True, eq=False)
class MemberSet:
    """The fitted models that are explained together."""

    members: list[Member]
    design: ResamplingDesign
    classes: NDArray[Any] | None
    ensemble: EnsembleInfo | None = None
    has_offsets: bool = False
    shared_steps: tuple[Any, ...] = ()  # the Pipeline steps that run before the ensemble

    @classmethod
    def from_model(cls, model: Any) -> "MemberSet":
        """Return the members of a fitted model, or of a list of them."""
        if isinstance(model, list):
            return cls._from_models(model)
        shared_steps, final_model = split_pipeline(model)
        # This package's ensembles and explaining estimators supply their members themselves.
        if not hasattr(type(final_model), "__uxai_members__"):
            return cls._from_models([model])
        inner_set: MemberSet = final_model.__uxai_members__()
        members = [replace(x, steps=(*shared_steps, *x.steps)) for x in inner_set.members]
        shared_steps = (*shared_steps, *inner_set.shared_steps)
        return replace(inner_set, members=members, shared_steps=shared_steps)

    def with_retrained(self, ensemble: Any) -> "MemberSet":
        """Return this set's one deployed model, followed by the members of its `ensemble`."""
        retrained_set = self.from_model(ensemble)
        class_order = [0]
        if self.classes is not None:
            labels = retrained_set.labels.tolist()
            if set(labels) != set(self.classes.tolist()):
                raise ValueError(
                    f"y must hold the model's classes {self.classes}, but holds "
                    f"{retrained_set.classes}."
                )
            class_order = [labels.index(label) for label in self.classes.tolist()]
        members = [
            replace(member, class_columns=member.class_columns[class_order])
            for member in retrained_set.members
        ]
        # The intervals of an earlier release's retrained models ignore their bias.
        has_reference = not np.isnan(retrained_set.design.residual_kurtosis)
        design = replace(retrained_set.design, is_deployed=True, has_reference=has_reference)
        return replace(
            retrained_set, members=[*self.members, *members], design=design, classes=self.classes
        )

    @classmethod
    def _from_models(cls, models: list[Any]) -> Self:
        classes = np.asarray(models[0].classes_) if is_classifier(models[0]) else None
        if classes is not None and len(classes) < 2:
            raise ValueError(f"estimator must have at least two classes, got classes_={classes}.")
        members = []
        for model in models:
            columns = [0]
            if classes is not None:
                model_classes = list(model.classes_)
                if set(model_classes) != set(classes):
                    raise ValueError(
                        f"The models' classes differ in estimator: {classes} and {model.classes_}."
                    )
                columns = [model_classes.index(label) for label in classes]
            members.append(Member(*split_pipeline(model), np.array(columns)))
        return cls(members, ResamplingDesign(np.full(len(models), 1 / len(models))), classes)

    @property
    def member_weights(self) -> MemberWeights:
        """The members' weights in the mean and in the variance."""
        return self.design.member_weights

    @property
    def explained_members(self) -> list[Member]:
        """The members without a trailing reference model, which changes no value."""
        return self.members[: len(self.members) - self.member_weights.has_trailing_reference]

    def with_index_usage(self, index_usage: IndexUsage) -> Self:
        """Return this set with a default index for the members, if they read row positions."""
        if index_usage is IndexUsage.POSITIONS:
            return replace(self, members=with_index(self.members, label=None))
        return self

    def with_outputs(self, output: OutputSpec) -> Self:
        """Return this set with the outputs that `output` specifies for each member."""
        members = self.members
        if output.survival_outputs:
            pairs = zip(members, output.survival_outputs, strict=True)
            members = [replace(member, survival=survival) for member, survival in pairs]
        elif self.classes is None and output.n_outputs > 1:
            columns = np.arange(output.n_outputs)
            members = [replace(member, class_columns=columns) for member in members]
        return replace(self, members=members, has_offsets=self.has_offsets or output.has_offsets)

    @cached_property
    def survival_scale(self) -> SurvivalScale | None:
        """The scale of the members' predictions, if they are survival models."""
        return find_survival_scale(self.members[0].model)

    def count_outputs(self, X: Any) -> int:
        """Return the number of outputs that the models predict for each row."""
        counts = {member.predict_rows(X).shape[1] for member in self.representative_members}
        if len(counts) > 1:
            raise ValueError(
                "The models in estimator must have equally many outputs, but have "
                f"{sorted(counts)}."
            )
        return counts.pop()

    @property
    def has_several_outputs(self) -> bool:
        """Whether the models are multi-output regressors."""
        return self.classes is None and len(self.members[0].class_columns) > 1

    @property
    def is_multilabel(self) -> bool:
        """Whether each output is the probability of one of several labels."""
        return isinstance(self.members[0].model, MultiLabelModel)

    def take_first_members(self, n_members: int) -> Self:
        """Return the first `n_members`, or only a deployed model, as a cheap proxy for the mean."""
        member_count = 1 if self.design.is_deployed else n_members
        weights = self.member_weights.for_mean[:member_count] + _MIN_PROXY_WEIGHT
        design = ResamplingDesign(weights / weights.sum())
        return replace(self, members=self.members[: len(weights)], design=design)

    @property
    def labels(self) -> NDArray[Any]:
        """The label of each column of the outputs: None for a single-output regressor."""
        if self.has_several_outputs:
            return self.members[0].class_columns
        return np.array([None]) if self.classes is None else self.classes

    def get_output_name(self, raw: bool) -> str:
        """Return the name of the explained output."""
        model = self.members[0].model
        if self.classes is None:
            name = "score" if is_unsupervised(model) else "prediction"
            if self.is_multilabel:
                name = "probability"
        elif is_clusterer(model):
            name = "cluster membership"
        else:
            name = "probability" if has_probabilities(model) else "vote"
        if raw:
            name = "raw"
        if survival := self.members[0].survival:
            name = f"survival probability at time {survival.time:g}"
        elif self.survival_scale:
            name = self.survival_scale.get_output_name(raw)
        return f"{name} at offset zero" if self.has_offsets else name

    def predict_outputs(self, X: Any, raw: bool = False) -> Floats:
        """Return the members' probabilities or predictions, as (member, row, class)."""
        return np.array([member.predict_rows(X, raw) for member in self.members], np.float64)

    def predict_mean(self, X: Any, raw: bool = False) -> Floats:
        """Return the weighted mean of `predict_outputs`."""
        return compute_mean_prediction(self.predict_outputs(X, raw), self.member_weights.for_mean)

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the mean prediction or most probable class, or the vote under a custom rule."""
        outputs = self.predict_outputs(X)
        weights = self.member_weights.for_mean
        if self.classes is None:
            means = compute_mean_prediction(outputs, weights)
            if self.is_multilabel:
                return (means > 0.5).astype(int)
            return means if means.shape[1] > 1 else means[:, 0]
        votes = np.array([member.predict_votes(X) for member in self.members])
        has_custom_rule = ((outputs * votes).sum(axis=2) < outputs.max(axis=2)).any(axis=0)
        class_scores = np.where(has_custom_rule[:, None], votes, outputs)
        return self.classes[compute_mean_prediction(class_scores, weights).argmax(axis=1)]

    def check_groups(self, group_by: Any) -> None:
        """Raise if `group_by` is set, but the members were fitted without groups."""
        if group_by is not None and self.ensemble is not None and self.design.unit_type == "rows":
            raise ValueError(
                f"group_by={group_by!r} cannot apply: the frozen ensemble was fitted without "
                "groups, so its subsamples split them. Give group_by to the ensemble itself."
            )

    @property
    def default_output(self) -> str:
        """The output that "auto" explains: "raw" where `predict_proba` returns margins."""
        has_classes = self.classes is not None
        has_margins = has_classes and find_output_type(self.members[0].model) is OutputType.SCORE
        return "raw" if has_margins else "auto"

    def check_output(self, output: str) -> None:
        """Raise unless every member has the output that is to be explained."""
        if output == "raw" and (survival := self.members[0].survival):
            raise ValueError(
                f"time={survival.time:g} explains a probability, so output='raw' is impossible. "
                "Use output='auto', or time=None."
            )
        if self.classes is None:
            return
        for member in self.representative_members:
            name = get_model_name(member.model)
            has_margin_objective = find_output_type(member.model) is OutputType.SCORE
            if output != "raw" and has_margin_objective:
                raise ValueError(
                    f"{name} has an objective that gives margins and no probabilities, so "
                    f"output={output!r} is impossible. Use output='raw'."
                )
            if has_margin_objective or hasattr(member.model, "predict_proba"):
                continue
            has_decision_function = hasattr(member.model, "decision_function")
            if has_decision_function and output != "raw":
                raise ValueError(
                    f"{name} has no predict_proba, which output={output!r} needs. Use output='raw' "
                    "to explain its decision_function, or wrap it in CalibratedClassifierCV."
                )
            if not has_decision_function and output == "raw":
                raise ValueError(
                    f"{name} predicts labels only, so output='raw' is impossible. Use "
                    "output='auto' to explain whether it predicts the class."
                )

    def get_target_index(self, target: Any) -> int | None:
        """Return the explained column of the outputs, or None for each row's predicted class."""
        if self.has_several_outputs:
            if target is not None and (np.ndim(target) or target not in self.labels.tolist()):
                raise ValueError(
                    f"target must be the index of an output, from 0 to {self.labels[-1]}, but "
                    f"is {target!r}."
                )
            return int(target or 0)
        if self.classes is None:
            if target is not None:
                raise ValueError(f"target must be None for a regressor, but is {target!r}.")
            return 0
        labels = self.classes.tolist()
        if target is None:
            is_binary = len(labels) == 2 and not is_clusterer(self.members[0].model)
            return labels.index(max(labels)) if is_binary else None
        if np.ndim(target) or target not in labels:
            raise ValueError(f"target must be one of the classes {labels}, but is {target!r}.")
        return labels.index(target)

    @property
    def representative_members(self) -> list[Member]:
        """One member for each model configuration: an ensemble's members all share one."""
        if self.ensemble is None:
            return self.members
        return self.members[: 2 if self.design.is_deployed else 1]

    def check_sparsity(self, X: Any, training_rows: Any, name: str) -> None:
        """Raise if converting `X` between sparse and dense would change its meaning."""
        is_absent_missing = any(member.adapter.absent_is_missing for member in self.members)
        if is_absent_missing and sparse.issparse(X) != sparse.issparse(training_rows):
            raise ValueError(
                f"{name} must be sparse if and only if the rows passed to fit were, got "
                f"{type(X).__name__}: XGBoost treats an entry that a sparse matrix does not store "
                "as a missing value, and not as zero."
            )

    def check_column_order(self, names: list[Any] | None) -> None:
        """Raise for reordered columns, which some libraries silently match by index."""
        if not names:
            return
        for member in self.members:
            if member.steps:
                continue
            expected_names = list(getattr(member.model, "feature_names_in_", []))
            actual_names = list(map(member.adapter.get_stored_name, names))
            if actual_names != expected_names and sorted(actual_names) == sorted(expected_names):
                raise ValueError(
                    "The feature names should match those that were passed during fit.\n"
                    "Feature names must be in the same order as they were in fit.\n"
                    f"X has {reprlib.repr(list(map(str, actual_names)))}, but estimator was "
                    f"fitted on {reprlib.repr(list(map(str, expected_names)))}.\n"
                )
