"""StableSHAP (Goldwasser and Hooker, UAI 2025), as the baseline for the cost of ranking."""

import numpy as np
from scipy.special import log_ndtr, ndtri

MIN_DRAWS = 100
MAX_DRAWS = 10_000
BACKGROUND_ROWS_PER_DRAW = 10
SAMPLE_SIZE_FACTOR = 1.1  # a safety margin on the estimated number of draws that a test needs


def draw_contributions(predict, row, background, feature, n_draws, rng):
    """Draw marginal contributions, each averaged over ten background rows, in one model call."""
    sort_keys = rng.random((n_draws, 1, len(row)))
    background_indices = rng.integers(len(background), size=(n_draws, BACKGROUND_ROWS_PER_DRAW))
    is_present = sort_keys < sort_keys[..., [feature]]
    masked_rows = np.stack([np.where(is_present, row, background[background_indices])] * 2)
    masked_rows[0, ..., feature] = row[feature]
    outputs = predict(masked_rows.reshape(-1, len(row))).reshape(2, n_draws, -1).mean(axis=2)
    return outputs[0] - outputs[1]


def find_first_failure(magnitudes, variances, order, k, alpha):
    """Return how many top ranks pass the selective test, and the competitor at the first failure.

    The competitor is None if all `k` ranks pass.
    """
    for rank in range(k):
        feature = order[rank]
        competitors = order[rank + 1 :]
        runner_up = competitors[0]
        variance_sums = variances[feature] + variances[competitors]
        with np.errstate(all="ignore"):
            means = (
                variances[competitors] * magnitudes[feature]
                + variances[feature] * magnitudes[competitors]
            ) / variance_sums
            scales = variances[feature] / np.sqrt(variance_sums)
            truncation_points = np.maximum(
                means, np.where(competitors == runner_up, -np.inf, magnitudes[runner_up])
            )
            log_tails = log_ndtr((means - magnitudes[feature]) / scales)
            log_pvalues = log_tails - log_ndtr((means - truncation_points) / scales)
        log_pvalues = np.nan_to_num(log_pvalues, nan=-np.inf)  # as in the original, NaN passes
        if log_pvalues.max() >= np.log(alpha):
            return rank, competitors[log_pvalues.argmax()]
    return k, None


def run_stableshap(predict, row, background, k, alpha, rng):
    """Return the top k features, how many of them are verified, and the number of evaluations."""
    means = np.zeros(len(row))
    draw_variances = np.zeros(len(row))
    draw_counts = np.zeros(len(row))
    features = list(range(len(row)))
    n_draws = MIN_DRAWS
    n_evaluations = 0
    capped_pairs = set()
    while True:
        for feature in features:
            draws = draw_contributions(predict, row, background, feature, n_draws, rng)
            means[feature] = draws.mean()
            draw_variances[feature] = draws.var(ddof=1)
            draw_counts[feature] = n_draws
            n_evaluations += 2 * BACKGROUND_ROWS_PER_DRAW * n_draws
        magnitudes = np.abs(means)
        order = np.argsort(-magnitudes)
        n_verified, competitor = find_first_failure(
            magnitudes, draw_variances / draw_counts, order, k, alpha
        )
        if competitor is None:
            break
        features = sorted([order[n_verified], competitor])
        difference = max(np.ptp(magnitudes[features]), 1e-99)
        required_draws = (
            SAMPLE_SIZE_FACTOR
            * (ndtri(alpha / 2) / difference) ** 2
            * draw_variances[features].sum()
        )
        if required_draws > MAX_DRAWS:
            if tuple(features) in capped_pairs:
                break
            capped_pairs.add(tuple(features))
        n_draws = int(np.ceil(np.clip(required_draws, MIN_DRAWS, MAX_DRAWS)))
    return order[:k], n_verified, n_evaluations
