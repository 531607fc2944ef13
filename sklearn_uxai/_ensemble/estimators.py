"""Ensembles whose members measure the variance due to retraining."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from sklearn_uxai._ensemble.base import BaseUncertainEnsemble
from sklearn_uxai._models.multilabel import check_label_indicators
from sklearn_uxai._models.outputs import has_probabilities
from sklearn_uxai._models.survival import compute_somers_d, find_survival_scale
from sklearn_uxai._models.tagged_classifier import add_classifier_tag
from sklearn_uxai._statistics.members import compute_confidence, renormalize_probabilities
from sklearn_uxai._typing import Floats


def _has_probabilities(ensemble: BaseUncertainEnsemble) -> bool:
    model = ensemble.estimators_[0] if hasattr(ensemble, "estimators_") else ensemble.estimator
    return model is None or has_probabilities(add_classifier_tag(model))


class UncertainEnsembleClassifier(ClassifierMixin, BaseUncertainEnsemble):
    """One classifier, retrained on subsamples, each with its own seed.

    Any labels work with any model. XGBoost and CatBoost members are trained on the labels'
    indices in ``classes_``. Class weights, ``class_names`` and the labels in ``eval_set`` are
    converted to match. If ``y`` has a column of 0 and 1 for each of several labels, the outputs
    are those labels' probabilities, and there is no ``classes_``.

    Parameters
    ----------
    estimator : classifier or Pipeline, default=None
        The model to retrain. The default is histogram gradient boosting that takes
        strings, categories and missing values.
    n_estimators : int, default=30
        The number of members.
    max_samples : float or int, default=0.5
        The fraction, or the number, of rows in each member's subsample. A subsample is extended
        if it lacks a class, or if the fit fails without a few more rows of a rare one.
    bootstrap : bool, default=False
        Whether rows are drawn with replacement. Without it, and with at most half of
        the rows each, members are drawn in pairs with disjoint subsamples. A model that holds out
        validation rows is never given repeated ones, but a subsample of the same variance.
    rescale_members : bool, default=True
        Whether a member emulates a fit on all rows: its penalties and minimum row counts are
        scaled to its subsample. False trains ``estimator`` unchanged, as the paper does.
    block_size : int or "auto", default="auto"
        The number of consecutive rows that are resampled together. "auto" estimates it from
        the data, and 1 treats every row as independent. Otherwise, duplicate rows are
        resampled together too.
    group_by : str or int, default=None
        The column or index level with group labels, such as patient ids. A group's rows are
        resampled together. Unlike ``groups`` in ``fit``, it works inside a search without
        metadata routing. X is passed to the model unchanged.
    weighting : {"uniform", "oob"}, default="uniform"
        "oob" weights members by their out-of-bag accuracy.
    n_jobs : int, default=None
        The number of members to fit, or to predict with, in parallel.
    random_state : int, RandomState or Generator, default=None
        Controls the subsamples and the members' seeds.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels.
    estimators_ : list of estimators
        The members.
    reference_estimator_ : estimator or None
        ``estimator`` fitted on all rows. Intervals widen where the members differ from it, and
        it has no part in predictions. None if every member is fitted on all rows, or if they
        are not rescaled and together have fewer rows than X.
    estimators_samples_ : list of ndarray
        The indices of each member's training rows.
    weights_ : ndarray of shape (n_estimators,)
        The members' weights, which sum to 1.
    block_size_ : int
        The length of the blocks that were used.
    uncertainty_fence_ : float
        Q3 + 1.5 IQR of :meth:`predict_uncertainty`, over a sample of out-of-bag rows.
    n_features_in_ : int
        The number of columns seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_columns,)
        Their names, if they are all strings.

    References
    ----------
    Shaikhina, Bhatt, Zhang, Georgatzis, Xiang and Weller (2021). Effects of Uncertainty
    on the Quality of Feature Importance Explanations.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> from sklearn_uxai import UncertainEnsembleClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> ensemble = UncertainEnsembleClassifier(DecisionTreeClassifier(), random_state=0)
    >>> ensemble.fit(X, y).predict_members(X[:2]).shape
    (30, 2, 3)
    """

    def _encode_targets(self, y: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any] | None]:
        if y.ndim == 2:
            check_label_indicators(y, "y")
            return y.astype(np.float64), None
        try:
            check_classification_targets(y)
        except ValueError as error:
            raise ValueError(f"{error} For regression, use UncertainEnsembleRegressor.") from None
        classes, codes = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(
                f"y must have at least two classes, but has only one class: {classes[0]}."
            )
        return codes, classes

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the class with the highest mean probability, or else the most votes.

        Members vote if they have no probabilities, or a custom decision rule such as a threshold.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            The rows.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_labels)
            The labels, or for a multi-label model, whether each is more probable than not.
        """
        scores = self._predict_class_scores(X)
        if not hasattr(self, "classes_"):
            return (scores > 0.5).astype(int)
        return self.classes_[scores.argmax(axis=1)]

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> Floats:
        """Return the members' weighted mean probabilities.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            The rows.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            In the order of ``classes_``.
        """
        return renormalize_probabilities(self._predict_mean_output(X))

    def predict_members(self, X: Any) -> Floats:
        """Return each member's probabilities, or its one-hot vote if it has none.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            The rows.

        Returns
        -------
        ndarray of shape (n_estimators, n_samples, n_classes)
            In the order of ``classes_``.
        """
        return self._predict_member_outputs(X)

    def predict_confidence(self, X: Any) -> Floats:
        """Return the highest mean probability minus ``1 / n_classes``.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            The rows.

        Returns
        -------
        ndarray of shape (n_samples,)
            From 0, for uniform probabilities, to ``1 - 1 / n_classes``.
        """
        probabilities = self._predict_mean_output(X)
        if not hasattr(self, "classes_"):
            raise ValueError("predict_confidence needs classes, but y had several labels per row.")
        return compute_confidence(probabilities)


class UncertainEnsembleRegressor(RegressorMixin, BaseUncertainEnsemble):
    """One regressor, retrained on subsamples, each with its own seed.

    It also takes an outlier detector, which needs no targets, a learning-to-rank model, whose
    queries are resampled as groups, and a survival model, each of whose subsamples holds events.
    ``predict`` then returns the members' mean score.

    Parameters
    ----------
    estimator : regressor or Pipeline, default=None
        The model to retrain. The default is histogram gradient boosting that takes
        strings, categories and missing values.
    n_estimators : int, default=30
        The number of members.
    max_samples : float or int, default=0.5
        The fraction, or the number, of rows in each member's subsample.
    bootstrap : bool, default=False
        Whether rows are drawn with replacement. Without it, and with at most half of
        the rows each, members are drawn in pairs with disjoint subsamples. A model that holds out
        validation rows is never given repeated ones, but a subsample of the same variance.
    rescale_members : bool, default=True
        Whether a member emulates a fit on all rows: its penalties and minimum row counts are
        scaled to its subsample. False trains ``estimator`` unchanged, as the paper does.
    block_size : int or "auto", default="auto"
        The number of consecutive rows that are resampled together. "auto" estimates it from
        the data, and 1 treats every row as independent. Otherwise, duplicate rows are
        resampled together too.
    group_by : str or int, default=None
        The column or index level with group labels, such as patient ids. A group's rows are
        resampled together. Unlike ``groups`` in ``fit``, it works inside a search without
        metadata routing. X is passed to the model unchanged.
    weighting : {"uniform", "oob"}, default="uniform"
        "oob" weights members by their out-of-bag R², floored at 0.
    n_jobs : int, default=None
        The number of members to fit, or to predict with, in parallel.
    random_state : int, RandomState or Generator, default=None
        Controls the subsamples and the members' seeds.

    Attributes
    ----------
    estimators_ : list of estimators
        The members.
    reference_estimator_ : estimator or None
        ``estimator`` fitted on all rows. Intervals widen where the members differ from it, and
        it has no part in predictions. None if every member is fitted on all rows, or if they
        are not rescaled and together have fewer rows than X.
    estimators_samples_ : list of ndarray
        The indices of each member's training rows.
    weights_ : ndarray of shape (n_estimators,)
        The members' weights, which sum to 1.
    block_size_ : int
        The length of the blocks that were used.
    uncertainty_fence_ : float
        Q3 + 1.5 IQR of :meth:`predict_uncertainty`, over a sample of out-of-bag rows.
    n_features_in_ : int
        The number of columns seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_columns,)
        Their names, if they are all strings.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from sklearn_uxai import UncertainEnsembleRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> UncertainEnsembleRegressor(Ridge()).fit(X, y).predict_members(X[:2]).shape
    (30, 2)
    """

    def predict(self, X: Any) -> Floats:
        """Return the members' weighted mean prediction.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            The rows.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_outputs)
            The predictions.
        """
        means = self._predict_mean_output(X)
        return means if means.shape[1] > 1 else means[:, 0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R², or for a survival model Harrell's concordance index.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            The rows.
        y : array-like of shape (n_samples,)
            Their targets.
        sample_weight : array-like of shape (n_samples,), default=None
            The rows' weights.

        Returns
        -------
        float
            The score of :meth:`predict`.
        """
        check_is_fitted(self)
        if scale := find_survival_scale(self.estimators_[0]):
            return (1 + compute_somers_d(scale, y, self.predict(X), sample_weight)) / 2
        return float(super().score(X, y, sample_weight))

    def predict_members(self, X: Any) -> Floats:
        """Return each member's predictions.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            The rows.

        Returns
        -------
        ndarray of shape (n_estimators, n_samples), and then n_outputs if there are several
            The predictions.
        """
        outputs = self._predict_member_outputs(X)
        return outputs if outputs.shape[2] > 1 else outputs[:, :, 0]
