"""Training sets sampled from known populations, with independent, weighted or dependent rows."""

from itertools import cycle

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from scipy.special import logit, ndtr
from scipy.stats import zscore

N_ROWS = 1000
N_BURN_IN_ROWS = 100  # discarded so that an autoregressive series starts near stationarity


def make_classification_data(latent_values, intercept=-0.3):
    """Transform seven standard normal columns into six features and a binary label.

    The features are strong, weak, interacting, binary, skewed and null (without effect).
    """
    X = latent_values[:, :6].copy()
    X[:, 3] = X[:, 3] > 0.8
    X[:, 4] = np.exp(X[:, 4] / 2) - 1
    margin = X @ [1.5, 0.3, 0.5, 1, 0.5, 0] + 0.7 * X[:, 0] * X[:, 2] + intercept
    return X, (margin > logit(ndtr(latent_values[:, 6]))).astype(int)


def draw_independent_rows(rng, n_rows=N_ROWS):
    return *make_classification_data(rng.normal(size=(n_rows, 7))), {}


def draw_imbalanced_rows(rng):
    return *make_classification_data(rng.normal(size=(N_ROWS, 7)), intercept=-4), {}


def draw_weighted_rows(rng):
    X, y, _ = draw_independent_rows(rng)
    return X, y, {"sample_weight": np.exp(0.5 * X[:, 1] + 0.7 * rng.normal(size=N_ROWS) - 0.4)}


def draw_duplicated_rows(rng):
    X, y, _ = draw_independent_rows(rng, N_ROWS // 2)
    row_indices = rng.permutation(np.arange(len(y)).repeat(3))
    return X[row_indices], y[row_indices], {}


def draw_oversampled_rows(rng):
    X, y = make_classification_data(rng.normal(size=(N_ROWS, 7)), intercept=-3)
    row_indices = np.append(np.arange(N_ROWS), rng.choice(np.flatnonzero(y), N_ROWS - 2 * y.sum()))
    return X[row_indices], y[row_indices], {}


def draw_autoregressive_rows(rng, correlation):
    innovations = rng.normal(size=(N_ROWS + N_BURN_IN_ROWS, 7)) * np.sqrt(1 - correlation**2)
    series = lfilter([1], [1, -correlation], innovations, axis=0)
    return *make_classification_data(series[N_BURN_IN_ROWS:]), {}


def _draw_clustered_rows(rng):
    """Return rows in about 40 clusters of unequal size, with an intraclass correlation of 0.5."""
    groups = np.cumsum(rng.permutation(N_ROWS) < 40)
    latent_values = rng.normal(size=(41, 7))[groups] + rng.normal(size=(N_ROWS, 7))
    return *make_classification_data(latent_values / np.sqrt(2)), groups


def draw_adjacent_clusters(rng):
    X, y, _ = _draw_clustered_rows(rng)
    return X, y, {}


def draw_shuffled_groups(rng):
    X, y, groups = _draw_clustered_rows(rng)
    order = rng.permutation(N_ROWS)
    return pd.DataFrame(X[order], index=pd.Index(groups[order], name="patient")), y[order], {}


def draw_rows_with_weak_binary_feature(rng, n_rows=N_ROWS):
    """Return a strong, a moderate, a skewed, an interacting, a weak binary and a null feature."""
    X = rng.normal(size=(n_rows, 6))
    X[:, 2] = np.exp(X[:, 2] / 2) - 1
    X[:, 4] = X[:, 4] > 0
    margin = X @ [1.5, 0.7, 0.8, 0.4, 0.6, 0] + 0.7 * X[:, 0] * X[:, 3] - 0.5
    return X, (margin + rng.logistic(size=n_rows) > 0).astype(int)


def draw_rows_with_null_features(rng, design, task, n_rows=600, n_columns=20):
    """Return a frame, the targets, a mask of the informative columns, and the fit parameters."""
    latent_values = rng.normal(size=(n_rows, n_columns))
    noise = rng.normal(size=n_rows)
    fit_params = {}
    if design == "correlated":
        latent_values = lfilter([np.sqrt(1 - 0.7**2)], [1, -0.7], latent_values, axis=1)
    if design == "grouped":
        groups = rng.permutation(n_rows) % (n_rows // 6)
        row_effects = rng.normal(size=latent_values.shape)
        latent_values = 0.9 * latent_values[groups] + np.sqrt(1 - 0.9**2) * row_effects
        noise = 0.7 * noise[groups] + 0.7 * rng.normal(size=n_rows)
        fit_params = {"groups": groups}
    X = pd.DataFrame(latent_values).add_prefix("x")
    coefficients = np.zeros(n_columns)
    coefficients[:15:3] = 0 if design == "all useless" else [0.6, -0.45, 0.35, -0.3, 0.25]
    if design == "categorical":
        for j, n_levels in zip(range(0, n_columns, 2), cycle([2, 4, 12])):
            codes = (ndtr(latent_values[:, j]) * n_levels).astype(int)
            X[f"x{j}"] = np.array(list("dkaghbjelcif"))[codes]
            latent_values[:, j] = zscore(codes)
    y = latent_values @ coefficients + noise
    if task != "regression":
        y = (y > 0.3).astype(int)
    return X, y, coefficients != 0, fit_params


def draw_survival_rows(rng, n_rows, censoring_rate, n_columns=4):
    """Return rows, events and times. The log hazard is `X[:, 0] - 0.6 * X[:, 1]`."""
    X = rng.normal(size=(n_rows, n_columns))
    event_times = rng.exponential(np.exp(0.6 * X[:, 1] - X[:, 0]))
    censoring_times = rng.exponential(1 / censoring_rate, n_rows)
    return X, event_times <= censoring_times, np.minimum(event_times, censoring_times)


def mark_covering_intervals(values, low, high):
    """Return whether each interval covers the mean of `values` over the other training sets.

    All arrays have shape (n_training_sets, n_rows, n_features).
    """
    leave_one_out_mean = (values.sum(axis=0) - values) / (len(values) - 1)
    return (low <= leave_one_out_mean) & (leave_one_out_mean <= high)
