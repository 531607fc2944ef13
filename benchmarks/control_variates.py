"""Measures ControlSHAP's variance reduction for the five largest values, over repeated seeds."""

from functools import partial
from itertools import product

import numpy as np
from joblib import Parallel, delayed
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks import common
from benchmarks.ranking import DATASET_NAMES
from sklearn_uxai import ExplanationUncertainty
from sklearn_uxai.explainers import KernelShap, SamplingShapley

N_ROWS = 8
N_RUNS = 20
MODELS = {
    "logistic": make_pipeline(StandardScaler(), LogisticRegression()),
    "neural": common.make_mlp_pipeline((50,), early_stopping=False, max_iter=50),
    "forest": RandomForestClassifier(30, max_depth=8, random_state=0),
}
SAMPLING_DESIGNS = {
    "Plain sampling": partial(SamplingShapley, paired=False, max_permutations=1),
    "Default design": partial(SamplingShapley, max_permutations=1),
    "Kernel": partial(KernelShap, max_coalitions=1),
}


def measure_variance_reduction(data_directory, dataset_name, model_name):
    """Return the table row for one data set and model."""
    X, y = common.load_dataset(data_directory, dataset_name)
    X_train, X_test, y_train, _ = common.split_train_test(common.encode_ordinal(X), y)
    model = FrozenEstimator(MODELS[model_name].fit(X_train, y_train))
    rows = X_test[:N_ROWS]
    values = ExplanationUncertainty(model, random_state=0).fit(X_train).transform(rows)
    top_features = np.argsort(-np.abs(values))[:, :5]

    def compute_variances(explainer):
        """Return each row's variance over seeds, summed over its top features."""
        estimator = ExplanationUncertainty(model, explainer=explainer, background=X_train[:100])
        runs = [
            estimator.set_params(random_state=seed).fit(X_train).transform(rows)
            for seed in range(N_RUNS)
        ]
        return np.take_along_axis(np.var(runs, axis=0), top_features, axis=1).sum(axis=1)

    designs = SAMPLING_DESIGNS.values()
    baseline_variances = [compute_variances(design()) for design in designs]
    controlled_variances = [compute_variances(design(control_variate=True)) for design in designs]
    reductions = np.median(1 - np.divide(controlled_variances, baseline_variances), axis=1)
    plain_variances, default_variances = baseline_variances[:2]
    design_reduction = np.median(1 - default_variances / plain_variances)
    return dataset_name, model_name, *(f"{x:.0%}" for x in (*reductions, design_reduction))


def main(data_directory):
    report = common.Report("Data", "Model", *SAMPLING_DESIGNS, "Default design against plain")
    for cells in Parallel(2, return_as="generator")(
        delayed(measure_variance_reduction)(data_directory, dataset_name, model_name)
        for dataset_name, model_name in product(DATASET_NAMES, MODELS)
    ):
        report.add_row(*cells)


if __name__ == "__main__":
    main(common.parse_arguments(__doc__).data)
