"""Draws independent training sets, with a real data set as the population."""

from functools import cache

import numpy as np
import pandas as pd

from benchmarks.common import load_dataset
from tests.populations import draw_independent_rows


def encode_columns(X, encoding):
    """Return the rows in an `encoding`, and the column indices of each feature that has several."""
    if encoding == "frame":
        return X, None
    blocks = []
    for _, column in X.items():
        if column.dtype != "category":
            blocks.append(column.to_numpy()[:, None])
        elif encoding == "ordinal":
            blocks.append(column.cat.codes.to_numpy()[:, None] / len(column.cat.categories))
        else:
            blocks.append(pd.get_dummies(column).to_numpy())
    ends = np.cumsum([block.shape[1] for block in blocks])
    column_ranges = zip(X, ends, blocks, strict=True)
    groups = {name: list(range(end - x.shape[1], end)) for name, end, x in column_ranges}
    return np.hstack(blocks, dtype=float), groups


@cache
def load_population(data_directory, name):
    """Return a data set with standardized numbers and categorical labels."""
    X, y = load_dataset(data_directory, name)
    numbers = X.select_dtypes("number")
    labels = X.select_dtypes(exclude="number")
    X = X.assign(**(numbers - numbers.mean()) / numbers.std())
    return X.assign(**labels.fillna("missing").astype(str).astype("category")), y


def draw_rows(data_directory, population, n_rows, seed):
    """Draw rows with replacement. Ages get a little noise, so that no two rows are equal."""
    rng = np.random.default_rng(seed)
    if population == "synthetic":
        X, y, _ = draw_independent_rows(rng, n_rows)
        return pd.DataFrame(X).add_prefix("x"), y
    X, y = load_population(data_directory, population)
    indices = rng.integers(len(y), size=n_rows)
    X = X.iloc[indices].reset_index(drop=True)
    return X.assign(**{X.columns[0]: X.iloc[:, 0] + 0.05 * rng.random(n_rows)}), y[indices]
