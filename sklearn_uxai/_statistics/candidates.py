"""Statistics that compare candidate models: their errors, usefulness, agreement and selection."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit, stdtrit

from sklearn_uxai._statistics.importance import RowSample
from sklearn_uxai._statistics.members import compute_member_variance
from sklearn_uxai._statistics.resampling import ResamplingDesign
from sklearn_uxai._statistics.retraining_error import RetrainingDeviations
from sklearn_uxai._typing import Floats, Mask

# The one-sided error rate of the test that a candidate's predictions follow y. It is low because
# each of many candidates is tested. benchmarks/candidates.py checks the errors and the power.
_SLOPE_TEST_ALPHA = 0.005
# In cross-validation a pair of rows counts twice: each trains the model that predicts the other.
# That doubles the variance of a covariance between predictions and targets that are unrelated.
_CROSS_VALIDATION_VARIANCE_FACTOR = 2
# Predictions that vary by a tenth of what y supports achieve under a fifth of their possible R².
# A forest on many noise columns is shrunk too, but less; benchmarks/candidates.py checks both.
_MAX_CALIBRATION_SLOPE = 10
# Predictions whose variance is below this fraction of that of y differ only by rounding.
_CONSTANT_VARIANCE_FRACTION = 1e-14
# A variance from n units has the relative variance 2 / n for a mean, and 8 / n for one coefficient
# of a regression. Several coefficients lie between. benchmarks/candidates.py checks the coverage.
_TRAINING_SET_VARIANCE_FACTOR = 4

# The values of `ModelComparison.why_useless`. Stored results hold this exact text.
_LOW_SCORE_REASON = "scores no better than a constant"
_UNRELATED_REASON = "predicts no better than chance"
_COLLAPSED_REASON = "predicts almost a constant"


class StabilityEstimate(NamedTuple):
    """A stability, with its standard error and that error's degrees of freedom."""

    value: float
    standard_error: float
    degrees_of_freedom: float


def compute_score_standard_errors(fold_scores: Floats, test_to_train_ratio: float) -> Floats:
    """Return the standard error of the mean of each row of (candidate, split) `fold_scores`.

    Training sets overlap, so the scores are correlated, and more splits do not remove their shared
    error. This is Nadeau and Bengio's correction for that.
    """
    split_count = fold_scores.shape[1]
    return np.sqrt(fold_scores.var(axis=1, ddof=1) * (1 / split_count + test_to_train_ratio))


def estimate_stability(
    values: Floats, member_values: Floats, design: ResamplingDesign, rows: RowSample
) -> StabilityEstimate:
    """Return the stability of (row, feature) `values`, with its error over new training sets.

    The error is that of log(variance / signal), from four sources that are taken as independent.
    """
    row_signals = np.square(values).sum(axis=1)
    row_variances = compute_member_variance(member_values, design.weights).sum(axis=1)
    stability = design.compute_stability(
        np.sqrt(rows.weights * row_signals), rows.weights * row_variances
    )
    if not 0 < stability < 1:  # it is NaN, or there is no signal or no variance
        return StabilityEstimate(stability, np.nan if np.isnan(stability) else 0.0, np.inf)
    signal = rows.weights @ row_signals
    variance = signal * (1 - stability) / stability
    deviations = RetrainingDeviations.from_members(member_values, design, "data").deviations
    signal_deviations = 2 * np.einsum("kij,ij,i->k", deviations, values, rows.weights)
    row_terms = row_variances / (rows.weights @ row_variances) - row_signals / signal
    training_degrees = max(design.n_units - 1, 1)
    member_degrees = design.compute_deviation_degrees_of_freedom("data")
    log_variances, degrees = np.transpose(
        [
            # Other subsamples would give another variance.
            (_estimate_variance_of_squares(deviations, rows.weights) / variance**2, member_degrees),
            # So would another training set.
            (_TRAINING_SET_VARIANCE_FACTOR / training_degrees, np.inf),
            # It would also give another signal.
            (np.square(signal_deviations).sum() / signal**2, member_degrees),
            # Other explained rows would change both.
            (np.square(rows.compute_influence(row_terms[:, None])).sum(), max(rows.n_units - 1, 1)),
        ]
    )
    log_variance = log_variances.sum()
    return StabilityEstimate(
        stability,
        standard_error=float(stability * (1 - stability) * np.sqrt(log_variance)),
        # The Welch-Satterthwaite approximation.
        degrees_of_freedom=float(log_variance**2 / (np.square(log_variances) / degrees).sum()),
    )


def _estimate_variance_of_squares(deviations: Floats, row_weights: Floats) -> float:
    """Return the variance of the weighted sum of squares of (replicate, row, feature) `deviations`.

    A few replicates often understate the variance of their own squares. For normal deviations it is
    twice the mean squared product of two replicates, of which there are many more.
    """
    products = np.einsum("kij,lij,i->kl", deviations, deviations, row_weights)
    cross_products = products[np.triu_indices_from(products, 1)]
    return len(products) * max(products.diagonal().var(ddof=1), 2 * np.mean(cross_products**2))


def compute_stability_intervals(
    stabilities: Floats, standard_errors: Floats, degrees_of_freedom: Floats, probability: float
) -> tuple[Floats, Floats]:
    """Return intervals that are symmetric in log-odds, and so lie between 0 and 1."""
    scales = stabilities * (1 - stabilities)
    log_errors = np.divide(standard_errors, scales, out=np.zeros_like(scales), where=scales > 0)
    half_widths = stdtrit(degrees_of_freedom, probability) * log_errors
    return expit(logit(stabilities) - half_widths), expit(logit(stabilities) + half_widths)


def describe_uselessness(
    score: float, constant_score: float, predictions: Floats, targets: Floats, rows: RowSample
) -> str:
    """Return the reason why a candidate is useless, or "" if it is useful.

    `predictions` and `targets` are held-out (row, output) values. A score alone is not enough: AUC
    is blind to predictions that barely vary, and a model of noise beats a constant's F1.
    """
    predictions = predictions - rows.weights @ predictions
    targets = targets - rows.weights @ targets
    prediction_variance = rows.weights @ np.square(predictions).sum(axis=1)
    target_variance = rows.weights @ np.square(targets).sum(axis=1)
    if prediction_variance <= _CONSTANT_VARIANCE_FRACTION * target_variance:
        return _COLLAPSED_REASON
    slope = rows.weights @ (predictions * targets).sum(axis=1) / prediction_variance
    if slope > _MAX_CALIBRATION_SLOPE:
        return _COLLAPSED_REASON
    row_terms = (predictions * (targets - slope * predictions)).sum(axis=1, keepdims=True)
    slope_variance = np.square(rows.compute_influence(row_terms / prediction_variance)).sum()
    quantile = stdtrit(max(rows.n_units - 1, 1), 1 - _SLOPE_TEST_ALPHA)
    if slope <= quantile * np.sqrt(_CROSS_VALIDATION_VARIANCE_FACTOR * slope_variance):
        return _UNRELATED_REASON
    return _LOW_SCORE_REASON if score <= constant_score else ""


def compute_attribution_products(values: Floats, classes: NDArray[Any], weights: Floats) -> Floats:
    """Return the (candidate, candidate, feature) mean products of two candidates' attributions.

    `values` are (candidate, row, feature), and `classes` are the (candidate, row) explained
    classes. A row for which two candidates explain different classes adds nothing.
    """
    pair_weights = (classes[:, None] == classes) * weights
    return np.einsum("abi,aij,bij->abj", pair_weights, values, values)


def compute_pair_agreement(products: Floats) -> Floats:
    """Return 2ab / (a² + b²) for each pair of candidates, summed over rows and features."""
    total_products = products.sum(axis=2)
    squares = total_products.diagonal()
    return _divide_or_nan(2 * total_products, np.add.outer(squares, squares))


def compute_feature_agreement(products: Floats) -> Floats:
    """Return 2ab / (a² + b²) for each feature, summed over rows and pairs of candidates."""
    squares = products.trace()
    return _divide_or_nan(products.sum(axis=(0, 1)) - squares, (len(products) - 1) * squares)


def _divide_or_nan(numerators: Floats, denominators: Floats) -> Floats:
    ratios = np.full_like(numerators, np.nan)
    return np.divide(numerators, denominators, out=ratios, where=denominators > 0)


class Shortlist(NamedTuple):
    """The candidates that score well enough to be selected, and the lowest score that does."""

    is_included: Mask
    min_score: float

    def select_most_stable(self, stabilities: Floats) -> int:
        """Return the index of the most stable of these candidates."""
        indices = np.flatnonzero(self.is_included)
        return int(indices[stabilities[indices].argmax()])


def create_shortlist(
    scores: Floats, stabilities: Floats, fold_scores: Floats, within: float | None
) -> Shortlist:
    """Return the candidates from which `most_stable` selects.

    They are within `within` of the best score, or else within the uncorrected standard error of its
    (candidate, split) `fold_scores`. If no scored candidate has a stability, the best is the only
    one.
    """
    is_eligible = np.isfinite(scores)
    if not is_eligible.any():
        return Shortlist(is_eligible, np.nan)
    if np.isfinite(stabilities[is_eligible]).any():
        is_eligible &= np.isfinite(stabilities)
    else:
        within = 0.0
    best_index = np.where(is_eligible, scores, -np.inf).argmax()
    if within is None:
        split_count = fold_scores.shape[1]
        has_variance = split_count > 1
        within = fold_scores[best_index].std(ddof=1) / np.sqrt(split_count) if has_variance else 0.0
    min_score = float(scores[best_index] - within)
    return Shortlist(is_eligible & (scores >= min_score), min_score)
