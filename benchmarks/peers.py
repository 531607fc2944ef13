"""The peer libraries' explainers, each as a function of a model, a background and rows."""

import math
import warnings
from functools import partial

import lightshap
import numpy as np
import pandas as pd
import shap
import shapiq
import xgboost
from catboost import Pool
from lime.lime_tabular import LimeTabularExplainer
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, is_classifier
from woodelf import WoodelfExplainer

COALITIONS_PER_CHUNK = 128  # in one model call of the OddSHAP game


def predict_output(model, rows):
    """Return the output that every benchmark explains: class 1's probability, or the prediction."""
    return model.predict_proba(rows)[:, 1] if is_classifier(model) else model.predict(rows)


def convert_to_dense(X):
    return X.toarray() if sparse.issparse(X) else X


class OrdinalDecodingClassifier(ClassifierMixin, BaseEstimator):
    """Decodes ordinal codes to strings for a classifier, because some peers pass only numbers."""

    def __init__(self, model, frame):
        self.model = model
        self.empty_frame = frame[:0]
        # A missing value has code -1, which selects the appended NaN.
        self.categories = {
            name: np.append(pd.Categorical(frame[name]).categories, np.nan)
            for name in frame.select_dtypes(exclude="number")
        }

    def predict_proba(self, X):
        rows = pd.DataFrame(X, columns=self.empty_frame.columns)
        decoded_columns = {
            name: categories[rows[name].astype(int)] for name, categories in self.categories.items()
        }
        rows = rows.assign(**decoded_columns).astype(self.empty_frame.dtypes)
        return self.model.predict_proba(rows)


def run_catboost(model, background, rows, output="Raw"):
    row_pool = Pool(rows, np.zeros(len(rows)))
    background_pool = Pool(background, np.zeros(len(background)))
    options = {"reference_data": background_pool, "model_output": output}
    return model.get_feature_importance(row_pool, "ShapValues", **options)[:, :-1]


def run_shap_tree(model, background, rows, output="raw", enable_experimental=True):
    """Run TreeExplainer, by default with the fast interventional algorithm of shap 0.55."""
    explainer = shap.TreeExplainer(
        model, background, model_output=output, enable_experimental=enable_experimental
    )
    values = explainer.shap_values(rows, check_additivity=False)
    return values[..., 1] if values.ndim == 3 else values


def run_shap_linear(model, background, rows):
    """Run LinearExplainer. For a Pipeline, sum the one-hot columns' values by original feature."""
    if not hasattr(model, "steps"):
        return shap.LinearExplainer(model, background).shap_values(rows)
    encoder = model[0]
    explainer = shap.LinearExplainer(model[-1], encoder.transform(background))
    values = explainer.shap_values(encoder.transform(rows))
    feature_names = [name.split("__")[1].split("_")[0] for name in encoder.get_feature_names_out()]
    return values @ (np.array(feature_names)[:, None] == np.array(background.columns))


def run_shap_exact(model, background, rows):
    explainer = shap.ExactExplainer(partial(predict_output, model), background)
    return explainer(rows, silent=True).values


def run_shap_permutation(model, background, rows, n_permutations=8, seed=0):
    background = convert_to_dense(background)
    rows = convert_to_dense(rows)
    explainer = shap.PermutationExplainer(partial(predict_output, model), background, seed=seed)
    return explainer(rows, max_evals=n_permutations * (2 * rows.shape[1] + 2), silent=True).values


def run_shap_kernel(model, background, rows, n_coalitions=2048, seed=0):
    np.random.seed(seed)
    return shap.KernelExplainer(partial(predict_output, model), background).shap_values(
        rows, nsamples=n_coalitions, l1_reg=False, silent=True
    )


def run_odd_shap(model, background, rows, n_coalitions=512, seed=0):
    """Run shapiq's OddSHAP on a game that predicts many coalitions in one call."""
    background = convert_to_dense(background)
    rows = convert_to_dense(rows)

    def evaluate_coalitions(row, coalitions):
        outputs = []
        for chunk in np.array_split(coalitions, math.ceil(len(coalitions) / COALITIONS_PER_CHUNK)):
            masked_rows = np.where(chunk[:, None], row, background).reshape(-1, len(row))
            outputs.append(predict_output(model, masked_rows))
        return np.concatenate(outputs).reshape(len(coalitions), -1).mean(axis=1)

    with warnings.catch_warnings(action="ignore"):
        make_approximator = partial(shapiq.approximator.OddSHAP, rows.shape[1], random_state=seed)
        results = [
            make_approximator().approximate(n_coalitions, partial(evaluate_coalitions, row))
            for row in rows
        ]
    return np.array([result.get_n_order_values(1) for result in results])


def run_lightshap(model, background, rows, **options):
    with warnings.catch_warnings(action="ignore"):
        options = {"verbose": False, "random_state": 0} | options
        return lightshap.explain_any(
            partial(predict_output, model), rows, background, **options
        ).shap_values


def run_xgboost(model, background, rows):
    """Return XGBoost's built-in values, which are path-dependent and so ignore `background`."""
    return model.get_booster().predict(xgboost.DMatrix(rows), pred_contribs=True)[:, :-1]


def run_woodelf(model, background, rows):
    rows = pd.DataFrame(rows).add_prefix("f")
    background = pd.DataFrame(background).add_prefix("f")
    values = WoodelfExplainer(model, background).shap_values(rows, verbose=False)
    # For a forest classifier, woodelf explains class 0.
    return -values if hasattr(model, "estimators_") and is_classifier(model) else values


def run_shapiq_tree(model, background, rows):
    options = {"mode": "interventional", "index": "SV", "max_order": 1, "class_index": 1}
    explainer = shapiq.TreeExplainer(model, reference_dataset=background, **options)
    return np.array([result.get_n_order_values(1) for result in explainer.explain_X(rows)])


def run_lime(model, background, rows, **options):
    explainer = LimeTabularExplainer(
        background, feature_selection="none", random_state=0, **options
    )
    explanations = [
        explainer.explain_instance(row, model.predict_proba, num_features=len(row)) for row in rows
    ]
    return np.array([[value for _, value in sorted(x.local_exp[1])] for x in explanations])
