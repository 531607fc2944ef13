"""Training sets that hold less evidence than their row count suggests.

A function returns X, y and a mask of the columns that affect y, unless it says otherwise.
"""

import numpy as np
from imblearn.over_sampling import SMOTE


def _add_flags(rng, n_rows, frequency, n_flags):
    return np.c_[rng.normal(size=(n_rows, 2)), rng.random((n_rows, n_flags)) < frequency]


def _apply_slopes(X, slopes):
    """Return the linear signal of the first columns, and the mask of those columns."""
    return X[:, : len(slopes)] @ slopes, np.arange(X.shape[1]) < len(slopes)


def draw_rare_flags(rng, n_flags=8):
    """Return 1% flags, of which only the first has an effect, and an outcome with 4% positives."""
    X = _add_flags(rng, 2000, 0.01, n_flags)
    signal, is_relevant = _apply_slopes(X, [1, 1, 1])
    return X, (signal + rng.logistic(size=len(X)) > 4).astype(int), is_relevant


def draw_rare_outcome(rng):
    """Return about 20 positives in 1,000 rows."""
    X = _add_flags(rng, 1000, 0.2, 6)
    signal, is_relevant = _apply_slopes(X, [1, 1, 1])
    return X, (signal + rng.logistic(size=len(X)) > 5.1).astype(int), is_relevant


def draw_counts(rng):
    """Return overdispersed counts, of which most are zero."""
    X = _add_flags(rng, 1000, 0.03, 6)
    signal, is_relevant = _apply_slopes(X, [0.6, 0.6, 0.6])
    return X, rng.poisson(np.exp(signal - 2.5) * rng.exponential(size=len(X))), is_relevant


def draw_skewed_noise(rng):
    X = _add_flags(rng, 300, 0.05, 6)
    signal, is_relevant = _apply_slopes(X, [2, 2, 2])
    return X, signal + rng.lognormal(0, 1.5, len(X)), is_relevant


def draw_heavy_tails(rng):
    """Return log-normal columns, and noise with 2.5 degrees of freedom."""
    X = rng.lognormal(0, 1.5, (500, 8))
    signal, is_relevant = _apply_slopes(X, [0.3, 0.3, 0.1])
    return X, signal + rng.standard_t(2.5, len(X)), is_relevant


def draw_wide_rows(rng, n_rows=150, n_columns=2000):
    X = rng.normal(size=(n_rows, n_columns))
    signal, is_relevant = _apply_slopes(X, [3, 2, 1.5])
    return X, signal + rng.normal(size=len(X)), is_relevant


def draw_adjacent_clusters(rng, n_clusters, has_cluster_column=True):
    """Return clusters with their own intercepts. The last column is constant or similar in each."""
    sizes = rng.multinomial(1000, rng.dirichlet(np.full(n_clusters, 20)))
    clusters = np.arange(n_clusters).repeat(sizes)
    X = rng.normal(size=(len(clusters), 4))
    X[:, 3] = rng.normal(size=n_clusters)[clusters] + (0 if has_cluster_column else X[:, 3])
    signal, is_relevant = _apply_slopes(X, [1, 1])
    return X, signal + rng.normal(size=n_clusters)[clusters] + rng.normal(size=len(X)), is_relevant


def draw_duplicates_with_ids(rng):
    """Return five copies of each row. The last column is an id, which the model must drop."""
    X = rng.normal(size=(200, 6))
    y = (X[:, 0] + rng.logistic(size=len(X)) > 0).astype(int)
    indices = rng.permutation(np.arange(len(X)).repeat(5))
    return np.c_[X[indices], np.arange(len(indices))], y[indices], np.arange(7) == 0


def draw_smote_rows(rng, is_shuffled=False, is_integer=False):
    X = rng.normal(size=(1000, 6))
    y = (X[:, 0] + rng.logistic(size=len(X)) > 3.3).astype(int)
    if is_integer:
        X = np.round(20 * X + 100).astype(int)
    X, y = SMOTE(random_state=int(rng.integers(2**31))).fit_resample(X, y)
    order = rng.permutation(len(y)) if is_shuffled else np.arange(len(y))
    return X[order], y[order], np.arange(6) == 0


def draw_strong_rare_flag(rng):
    """Return X and y, where the last column adds 10 to 26 of the 1,000 rows."""
    X = np.c_[rng.normal(size=(1000, 2)), rng.permutation(1000) < 26]
    return X, X @ [1, 0.5, 10] + rng.normal(size=1000)
