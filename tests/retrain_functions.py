"""Training functions for models that scikit-learn cannot clone, as `retrain=` takes them."""

import lightgbm
import numpy as np
import statsmodels.api as sm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.naive_bayes import GaussianNB


def draw_rows(rng, n_rows):
    X = rng.normal(size=(n_rows, 3))
    return X, (X @ [1.5, 0.7, 0] + rng.logistic(size=n_rows) > 0).astype(int)


def train_booster(X, y, sample_weight, seed):
    params = {"objective": "binary", "num_leaves": 6, "verbose": -1, "num_threads": 1}
    return lightgbm.train(params, lightgbm.Dataset(X, y, weight=sample_weight), 15)


def train_glm(X, y, sample_weight, seed):
    return sm.GLM(y, X, family=sm.families.Binomial(), freq_weights=sample_weight).fit()


def calibrate_frozen_model(X, y, sample_weight, seed):
    """Calibrate one fixed model. Without a penalty, the weights would change nothing."""
    frozen_model = FrozenEstimator(GaussianNB().fit(*draw_rows(np.random.default_rng(999), 100)))
    return CalibratedClassifierCV(frozen_model).fit(X, y)


RETRAIN_CASES = {
    "LightGBM booster": train_booster,
    "statsmodels GLM": train_glm,
    "calibrated frozen model": calibrate_frozen_model,
}
