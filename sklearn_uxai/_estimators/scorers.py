"""Scorers and a refit rule, for choosing between models by their explanations."""

import inspect
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import get_scorer, get_scorer_names
from sklearn.pipeline import Pipeline
from sklearn.utils import check_scalar
from sklearn.utils.metadata_routing import MetadataRequest

from sklearn_uxai._engine.executor import ExecutionOptions
from sklearn_uxai._engine.state import FittedModels, FittedState
from sklearn_uxai._estimators.base import BaseExplainingEstimator
from sklearn_uxai._estimators.explanation import ExplanationUncertainty, warn_if_stability_is_nan
from sklearn_uxai._estimators.validation import sample_rows_to_score, validate_rows
from sklearn_uxai._fitting.options import FitOptions
from sklearn_uxai._models.adapter import apply_steps
from sklearn_uxai._models.pipelines import split_pipeline
from sklearn_uxai._results.attributions import Attributions
from sklearn_uxai._statistics.candidates import create_shortlist
from sklearn_uxai._statistics.quality import METRIC_SIGNS
from sklearn_uxai._tables import Table
from sklearn_uxai._tasks.quality import ScoringTask

Metric = str | Callable[[Attributions], float]


def make_explanation_scorer(
    metric: Metric | Sequence[Metric] = "stability", **explainer_options: Any
) -> Callable[..., Any]:
    """Make a ``scoring=`` callable that scores a model by its explanations.

    It accepts this package's estimators, alone or as the last step of a Pipeline, and explains a
    fixed sample of 200 of the rows being scored. An ensemble by itself stores no training rows, so
    its background is selected from the scored rows. Use it with :func:`most_stable`: by any of
    these metrics alone, a useless model can score best.

    Parameters
    ----------
    metric : str, callable or list of these, default="stability"
        "stability"; one of the five in :mod:`sklearn_uxai.metrics`; or a function of
        :class:`Attributions`. Greater is always better, so "variance" and "complexity"
        are negated. A list explains once, and returns a dict by name. It may also hold
        scikit-learn's scorers, by name or from ``make_scorer``. Only those use ``sample_weight``.
    **explainer_options : dict
        Options of :class:`ExplanationUncertainty`, which override the estimator's own.
        With ``n_retrains``, a plain model is retrained on halves of the rows being scored.

    Returns
    -------
    callable
        The scorer.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from sklearn.model_selection import cross_validate
    >>> from sklearn_uxai import UncertainEnsembleRegressor, make_explanation_scorer
    >>> X, y = load_diabetes(return_X_y=True)
    >>> scorer = make_explanation_scorer(["r2", "stability", "faithfulness"])
    >>> scores = cross_validate(UncertainEnsembleRegressor(Ridge()), X, y, scoring=scorer, cv=2)
    >>> scores["test_faithfulness"].round(2)
    array([1., 1.])
    """
    is_list = isinstance(metric, list | tuple)
    metrics: Any = metric if is_list else [metric]
    known_names = ["stability", *METRIC_SIGNS]
    for entry in metrics or [None]:  # an empty list is invalid too
        if not (
            callable(entry) or entry in known_names or (is_list and entry in get_scorer_names())
        ):
            raise ValueError(
                f"metric must be one of {known_names}, a function or a list, but has {entry!r}."
            )
    metric_by_name = {_get_metric_name(x): x for x in metrics}
    if len(metric_by_name) < len(metrics):  # two scorers of one function differ in their options
        metric_by_name = {
            repr(x) if _is_model_scorer(x) else _get_metric_name(x): x for x in metrics
        }
    if len(metric_by_name) < len(metrics):
        raise ValueError(
            f"The entries of metric must have distinct names, but its {len(metrics)} entries have "
            f"only {list(metric_by_name)}."
        )
    ExplanationUncertainty().set_params(**explainer_options)  # raises on an unknown name
    return _ExplanationScorer(metric_by_name, gives_dict=is_list, options=explainer_options)


def _is_model_scorer(metric: Any) -> bool:
    """Return whether a metric is a callable of (estimator, X, y), and not of attributions."""
    if not callable(metric):
        return False
    signature = inspect.signature(metric)
    try:
        signature.bind(None)
    except TypeError:
        return True
    return next(iter(signature.parameters)) == "estimator"


def _get_metric_name(metric: Any) -> str:
    if isinstance(metric, str):
        return metric
    match = re.match(r"make_scorer\((\w+)[,)]", repr(metric))
    if match is None:
        return getattr(metric, "__name__", repr(metric))
    function_name = match[1]
    return f"neg_{function_name}" if "greater_is_better=False" in repr(metric) else function_name


class _ScoredRowsExplainer(ExplanationUncertainty):
    """Retrains a model on held-out rows, from which no refit could reproduce it."""

    def _create_fit_options(self) -> FitOptions:
        return replace(super()._create_fit_options(), verifies_reproduction=False)


class _StabilityExplainer(_ScoredRowsExplainer):
    """Measures neither the variances nor the thresholds that only intervals and flags need."""

    def _create_fit_options(self) -> FitOptions:
        return replace(super()._create_fit_options(), measures_variances=False)

    def _extend_state(self, state: FittedState, models: FittedModels, table: Table) -> FittedState:
        return state


@dataclass(frozen=True)
class _ExplanationScorer:
    """The callable that `make_explanation_scorer` returns. Its fields are stored in pickles."""

    metrics: dict[str, Any]
    gives_dict: bool
    options: dict[str, Any]

    def __call__(
        self, estimator: Any, X: Any, y: Any = None, sample_weight: Any = None
    ) -> float | dict[str, float]:
        with config_context(enable_metadata_routing=False, transform_output="default"):
            explainer, rows = self._prepare_explainer(estimator, X, y)
        scores = self._score_explanations(explainer, rows)
        score_params = {} if sample_weight is None else {"sample_weight": sample_weight}
        for name, metric in self.metrics.items():
            if name not in scores:
                scores[name] = get_scorer(metric)(estimator, X, y, **score_params)
        if "stability" in self.metrics.values():
            warn_if_stability_is_nan(scores["stability"], explainer.__uxai_engine__())
        ordered_scores = {name: scores[name] for name in self.metrics}
        return ordered_scores if self.gives_dict else next(iter(ordered_scores.values()))

    def _score_explanations(self, explainer: ExplanationUncertainty, rows: Any) -> dict[str, float]:
        """Return the metrics that are not scikit-learn's scorers, by name."""
        if not self._needs_attributions:
            has_stability = "stability" in self.metrics.values()
            return {"stability": explainer.__uxai_stability__(rows)} if has_stability else {}
        engine = explainer.__uxai_engine__()
        attributions, quality = ScoringTask(engine, self.metrics).run(
            engine,
            sample_rows_to_score(explainer, engine, rows),
            ExecutionOptions(explainer.n_jobs, explainer.progress),
        )
        scores = {}
        for name, metric in self.metrics.items():
            if callable(metric) and not _is_model_scorer(metric):
                scores[name] = float(metric(attributions))
            elif metric == "stability":
                scores[name] = attributions.stability
            elif metric in METRIC_SIGNS:
                scores[name] = -METRIC_SIGNS[metric] * quality.mean(metric)
                if np.isnan(scores[name]):
                    warnings.warn(f"{metric} is {quality.notes[metric]}.", stacklevel=3)
        return scores

    @property
    def _needs_attributions(self) -> bool:
        """Whether a metric needs more than the stability and the model's predictions."""
        return any(
            not _is_model_scorer(metric) if callable(metric) else metric in METRIC_SIGNS
            for metric in self.metrics.values()
        )

    def _prepare_explainer(
        self, estimator: Any, X: Any, y: Any
    ) -> tuple[ExplanationUncertainty, Any]:
        """Return a fitted explainer of `estimator`, and `X` transformed to its input."""
        steps, final_step = (
            split_pipeline(estimator) if isinstance(estimator, Pipeline) else ((), estimator)
        )
        defaults: dict[str, Any] = {"random_state": 0, "progress": False}
        explainer_type = _ScoredRowsExplainer if self._needs_attributions else _StabilityExplainer
        if not isinstance(final_step, BaseExplainingEstimator):
            explainer = explainer_type(FrozenEstimator(estimator), **defaults | self.options)
            return explainer.fit(X, y), X
        rows = apply_steps(steps, X)
        if isinstance(final_step, ExplanationUncertainty) and not self.options:
            return final_step, rows
        engine = final_step.__uxai_engine__()
        background = engine.state.background
        rows = validate_rows(final_step, engine, rows).native
        for name in ("output", "target", "feature_groups", "n_jobs"):
            defaults[name] = getattr(final_step, name)
        if isinstance(final_step, ExplanationUncertainty):
            defaults["explainer"] = final_step.explainer_
            if not background.is_subsampled:
                defaults["background"] = "all"
        frozen_models = [
            model if isinstance(model, FrozenEstimator) else FrozenEstimator(model)
            for model in engine.models.models
        ]
        model = frozen_models if isinstance(final_step.estimator_, list) else frozen_models[0]
        is_retraining = bool(self.options.get("n_retrains"))
        if final_step.retrained_ is not None and not is_retraining:
            model = FrozenEstimator(final_step.retrained_)
        explainer = explainer_type(model, **defaults | self.options)
        if "background" in self.options or is_retraining:
            return explainer.fit(rows, y), rows
        return explainer.fit(background.rows.native, sample_weight=background.weights), rows

    def _accept_sample_weight(self) -> bool:
        """Return True. scikit-learn's searches call this on every scorer in a dict."""
        return True

    def get_metadata_routing(self) -> MetadataRequest:
        request = MetadataRequest(owner=self)
        request.score.add_request(param="sample_weight", alias=True)
        return request


def most_stable(
    performance: str | None = None, stability: str = "stability", within: float | None = None
) -> Callable[[Mapping[str, Any]], int]:
    """Make a ``refit=`` rule: the most stable candidate among those near the best performance.

    A candidate whose stability is NaN ranks below all others. If every stability is NaN, the
    candidate that performs best is selected. With a callable ``refit``, a search's own ``score``
    fails, so use its ``best_estimator_``.

    Parameters
    ----------
    performance : str, default=None
        The name of the metric that must be near its best. By default, the search's only other
        one. Use log loss or R², since AUC is insensitive to nearly constant probabilities.
    stability : str, default="stability"
        The name of the metric to maximize.
    within : float, default=None
        How far below the best a candidate's performance may be. By default, one
        cross-validation standard error of the best.

    Returns
    -------
    callable
        Takes ``cv_results_`` and returns a candidate's index.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from sklearn.model_selection import GridSearchCV
    >>> from sklearn_uxai import UncertainEnsembleRegressor, make_explanation_scorer, most_stable
    >>> search = GridSearchCV(
    ...     UncertainEnsembleRegressor(Ridge(), random_state=0),
    ...     {"estimator__alpha": [1e-6, 0.05, 1000]},
    ...     scoring=make_explanation_scorer(["r2", "stability"]),
    ...     refit=most_stable("r2"),
    ... )
    >>> search.fit(*load_diabetes(return_X_y=True)).best_params_
    {'estimator__alpha': 0.05}
    """
    if within is not None:
        check_scalar(within, "within", Real, min_val=0)
    return _MostStable(performance, stability, within)


@dataclass(frozen=True)
class _MostStable:
    """The callable that `most_stable` returns. Its fields are stored in pickles."""

    performance: str | None
    stability: str
    within: float | None

    def __call__(self, cv_results: Mapping[str, Any]) -> int:
        prefix = "mean_test_"
        metric_names = [key.removeprefix(prefix) for key in cv_results if key.startswith(prefix)]
        other_names = [name for name in metric_names if name != self.stability]
        performance = self.performance
        if performance is None and len(other_names) == 1:
            (performance,) = other_names
        if performance not in metric_names or self.stability not in metric_names:
            raise ValueError(
                f"performance={performance!r} and stability={self.stability!r} must both be among "
                f"the search's metrics, which are {metric_names}."
            )
        scores = np.asarray(cv_results[f"{prefix}{performance}"])
        stabilities = np.asarray(cv_results[f"{prefix}{self.stability}"])
        is_scored = np.isfinite(scores)
        if not is_scored.any():
            raise ValueError(f"Every candidate has NaN for performance={performance!r}.")
        if not np.isfinite(stabilities[is_scored]).any():
            warnings.warn(
                f"stability={self.stability!r} is NaN for every scored candidate, so "
                f"performance={performance!r} decides.",
                stacklevel=2,
            )
        keys = [f"split{i}_test_{performance}" for i in range(len(cv_results))]
        split_scores = [cv_results[key] for key in keys if key in cv_results]
        fold_scores = np.reshape(split_scores, (len(split_scores), len(scores))).T
        shortlist = create_shortlist(scores, stabilities, fold_scores, self.within)
        return shortlist.select_most_stable(stabilities)
