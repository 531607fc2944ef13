"""Checks the candidates of `compare_models`, and cross-validates each."""

import reprlib
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from joblib import effective_n_jobs
from sklearn.base import is_classifier, is_regressor
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.utils import get_tags

from sklearn_uxai._ensemble.base import BaseUncertainEnsemble
from sklearn_uxai._ensemble.fit_params import (
    has_group_splitter,
    needs_class_codes,
    prefix_final_step_params,
)
from sklearn_uxai._ensemble.member_set import MemberSet
from sklearn_uxai._ensemble.network_member import adapt_network
from sklearn_uxai._fitting.candidate_splits import LabeledRows, Split
from sklearn_uxai._fitting.model_resolution import create_ensemble
from sklearn_uxai._models.introspection import is_estimator, iter_nested_params
from sklearn_uxai._models.model_types import as_estimator, get_final_step
from sklearn_uxai._models.output_type import OutputType
from sklearn_uxai._models.outputs import (
    find_output_type,
    has_probabilities,
    predict_sorted_outputs,
    predict_sorted_votes,
)
from sklearn_uxai._models.training import clone_model, fit_model, limit_to_one_thread, seed_model
from sklearn_uxai._runtime.parallel import run_tasks
from sklearn_uxai._typing import Floats

# The rows on which each split's model is centered. They are the same for all splits, so their
# sampling error is a common offset, and few suffice.
_CENTERING_ROW_COUNT = 100


class CrossValidation(NamedTuple):
    """The score of each split, and the (row, output) predictions for all their test rows.

    Each model's predictions are centered. Otherwise the intercept, which varies between splits,
    would make a constant model seem to vary.
    """

    scores: Floats
    predictions: Floats


def clone_candidates(candidates: Any, has_groups: bool) -> dict[str, Any]:
    """Return unfitted clones by name, or raise unless all are classifiers or all regressors."""
    if not isinstance(candidates, Mapping):
        raise TypeError(
            f"candidates must be a dict of models by name, got {reprlib.repr(candidates)}."
        )
    if not candidates:
        raise ValueError("candidates must hold at least one model, but is empty.")
    models = {name: _clone_candidate(name, model, has_groups) for name, model in candidates.items()}
    classifier_names = [name for name, model in models.items() if is_classifier(model)]
    regressor_names = [name for name in models if name not in classifier_names]
    if classifier_names and regressor_names:
        raise TypeError(
            f"candidates must be all classifiers or all regressors, but {classifier_names} are "
            f"classifiers and {regressor_names} are regressors."
        )
    return models


def _clone_candidate(name: Any, candidate: Any, has_groups: bool) -> Any:
    if not isinstance(name, str):
        raise TypeError(f"The keys of candidates must be strings, got {name!r}.")
    subject = f"candidates[{name!r}]"
    model = as_estimator(candidate) if is_estimator(candidate) else None
    if model is None or not (is_classifier(model) or is_regressor(model)):
        raise TypeError(
            f"{subject} must be a scikit-learn classifier or regressor that can be fitted, got "
            f"{reprlib.repr(candidate)}."
        )
    frozen_models = (x for x in iter_nested_params(model) if isinstance(x, FrozenEstimator))
    if any(is_classifier(x) or is_regressor(x) for x in frozen_models):
        raise TypeError(
            f"{subject} is or holds a frozen model, which cannot be retrained. Pass it unfrozen."
        )
    if hasattr(get_final_step(model), "__uxai_engine__"):
        raise TypeError(f"{subject} is an explainer. Pass its estimator instead.")
    if get_tags(model).input_tags.pairwise:
        raise ValueError(f"{subject} takes a precomputed kernel, whose rows cannot be subsampled.")
    model = clone_model(model)
    final_model = get_final_step(model)
    if isinstance(final_model, BaseUncertainEnsemble) and final_model.group_by is not None:
        if not has_groups:
            raise ValueError(
                f"{subject} has group_by={final_model.group_by!r}, but groups=None. Pass those "
                "labels as groups, so that the folds keep them whole too."
            )
        final_model.set_params(group_by=None)  # it receives `groups` instead
    return model


@dataclass(frozen=True)
class CrossValidator:
    """Scores models on the same splits. `scorer` has the signature of scikit-learn's scorers."""

    data: LabeledRows
    splits: list[Split]
    scorer: Callable[..., float]
    seed: int
    n_jobs: int | None

    def cross_validate(self, model: Any) -> CrossValidation:
        """Fit a clone of `model` on each split, or raise if a score is undefined."""
        tasks = [(model, split_index) for split_index in range(len(self.splits))]
        scores, predictions = zip(*run_tasks(self._run_split, tasks, self.n_jobs), strict=True)
        for split_index, score in enumerate(scores):
            if not np.isfinite(score):
                raise ValueError(
                    f"scoring gave {score} on split {split_index} of cv. Use larger test folds, or "
                    "another scoring."
                )
        return CrossValidation(np.array(scores, np.float64), np.concatenate(predictions))

    def score_constant(self) -> float:
        """Return the mean score of the training rows' mean or class frequencies.

        It is NaN where the scorer needs more of a model than its predictions.
        """
        scores = []
        for split in self.splits:
            training, test = map(self.data.take_rows, split)
            model = DummyRegressor() if self.data.classes is None else DummyClassifier()
            model.fit(training.X, training.y, training.sample_weight)
            try:
                with warnings.catch_warnings(action="ignore"):  # such as for undefined precision
                    scores.append(self.scorer(model, test.X, test.y, **test.weight_params))
            except Exception:  # the scorer is valid, since it has scored the candidates
                return np.nan
        return float(np.mean(scores))

    def _run_split(self, task: tuple[Any, int]) -> tuple[float, Floats]:
        template, split_index = task
        train_indices, test_indices = self.splits[split_index]
        model = self._fit_clone(template, self.data.take_rows(train_indices), split_index)
        centering_indices = self.splits[0].train[:_CENTERING_ROW_COUNT]
        # Each call gets a copy of the rows, since a step may modify its input.
        predictions = _predict_all_classes(model, self.data.take_rows(test_indices))
        predictions -= _predict_all_classes(model, self.data.take_rows(centering_indices)).mean(
            axis=0
        )
        test = self.data.take_rows(test_indices)
        return self.scorer(model, test.X, test.y, **test.weight_params), predictions

    def _fit_clone(self, template: Any, training: LabeledRows, split_index: int) -> Any:
        model = adapt_network(clone_model(template))
        if _needs_label_encoding(model, training):  # an ensemble of one member encodes them
            model = create_ensemble(model, n_estimators=1, max_samples=1.0, block_size=1)
        seed_model(model, np.random.default_rng([self.seed, split_index]), overwrite=False)
        fit_params = training.weight_params
        is_ensemble = isinstance(get_final_step(model), BaseUncertainEnsemble)
        if training.groups is not None and (is_ensemble or has_group_splitter(model)):
            fit_params["groups"] = training.groups
        fit_params = prefix_final_step_params(model, fit_params)
        with limit_to_one_thread(model) if effective_n_jobs(self.n_jobs) > 1 else nullcontext():
            fit_model(model, training.X, training.y, fit_params, self.seed)
        return model


def _needs_label_encoding(model: Any, training: LabeledRows) -> bool:
    if training.classes is None or isinstance(get_final_step(model), BaseUncertainEnsemble):
        return False
    labels = np.unique(training.y).tolist()
    return needs_class_codes(model) and labels != list(range(len(labels)))


def _predict_all_classes(model: Any, test: LabeledRows) -> Floats:
    """Return (row, output) predictions, with zeros for the classes that `model` has not seen."""
    if test.classes is None:
        output_type = find_output_type(MemberSet.from_model(model).members[0].model)
        if output_type not in (OutputType.MEAN, OutputType.QUANTILE):
            raise ValueError(
                f"compare_models needs predictions of y, but the model predicts {output_type}."
            )
        return np.reshape(model.predict(test.X), (len(test.y), -1)).astype(np.float64)
    predict = predict_sorted_outputs if has_probabilities(model) else predict_sorted_votes
    predictions = np.zeros((len(test.y), len(test.classes)))
    predictions[:, np.isin(test.classes, model.classes_)] = predict(model, test.X)
    return predictions
