"""Small seeded data sets."""

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder


def make_numeric_data(task="binary", n_rows=300, n_features=5, missing_fraction=0.0, seed=0):
    """Return interacting features, and a "binary", "multiclass" or "regression" target."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_features))
    X[:, 1] = X[:, 1].round()
    signal = X @ (1 / np.arange(1, n_features + 1)) + X[:, 0] * X[:, 1] + (X[:, -1] > X[:, 0])
    signal += rng.normal(scale=0.5, size=n_rows)
    X[rng.random(X.shape) < missing_fraction] = np.nan
    if task == "regression":
        return X, np.exp(signal / 4)
    thresholds = np.quantile(signal, [0.6] if task == "binary" else [0.3, 0.7])
    return X, np.searchsorted(thresholds, signal)


def make_people_frame(n_rows=300, seed=0):
    """Return a frame with strings, missing values and a shuffled string index, and labels."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "age": rng.integers(18, 70, n_rows),
            "job": rng.choice(["clerk", "cook", "müller", "pilot"], n_rows),
            "hours": rng.normal(40, 8, n_rows).round(1),
            "town": rng.choice(["north", "south", "east"], n_rows),
        },
        index=[f"id{i}" for i in rng.permutation(n_rows)],
    )
    signal = (X.age - 44) / 15 + 2 * (X.job == "pilot") + (X.hours - 40) / 8 * (X.town == "east")
    y = np.where(signal + rng.normal(size=n_rows) > 0.5, "rich", "poor")
    X.loc[rng.random(n_rows) < 0.1, "hours"] = np.nan
    X.loc[rng.random(n_rows) < 0.1, "job"] = np.nan
    return X, y


def add_encoder(model, **encoder_params):
    """Return a pipeline of an encoder for the columns of `make_people_frame`, and `model`."""
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["town", "job"]),
        (SimpleImputer(add_indicator=True), ["hours", "age"]),
        **encoder_params,
    )
    return make_pipeline(encoder, model)
