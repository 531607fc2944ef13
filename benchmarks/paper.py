"""Reproduces Tables 1 to 4 and the sensitivity grid of Shaikhina et al."""

import time
import warnings

from sklearn.exceptions import ConvergenceWarning
from sklearn.frozen import FrozenEstimator

from benchmarks import common
from benchmarks.common import Report
from sklearn_uxai import ExplanationUncertainty, UncertainEnsembleClassifier, variance_curve
from sklearn_uxai.explainers import KernelShap

EXPLAINERS = {
    "Exact Shapley": ("boosted", "exact"),
    "TreeSHAP": ("boosted", "tree"),
    "KernelSHAP": ("boosted", KernelShap(max_coalitions=2048)),  # about shap's default
    "Integrated Gradients": ("network", "integrated_gradients"),
    "SmoothGrad": ("network", "smoothgrad"),
}
OPTIONS = {"background": "mean", "n_jobs": 2, "random_state": 0, "progress": False}


def make_network(n_rows):
    """Return an MLP. Early stopping needs more validation rows than Breast Cancer has."""
    return common.make_mlp_pipeline(early_stopping=n_rows > 1000)


def format_cohort_cells(comparison, scale=1):
    """Yield each row as "certain / uncertain", the latter in bold if significantly worse."""
    for name, row in comparison.iterrows():
        factor = 1000 if name == "variance" else scale
        uncertain_text = f"{row.mean_uncertain * factor:.2f}"
        if row.p_adjusted < 0.05:
            uncertain_text = f"**{uncertain_text}**"
        yield f"{row.mean_certain * factor:.2f} / {uncertain_text}"


def report_cohort_tables(data_directory, dataset_name):
    X, y = common.load_dataset(data_directory, dataset_name)
    X_train, X_test, y_train, _ = common.split_train_test(common.encode_ordinal(X), y)
    models = {"boosted": common.make_boosted_classifier(), "network": make_network(len(X))}
    ensembles = {
        name: UncertainEnsembleClassifier(
            model, rescale_members=False, n_jobs=2, random_state=0
        ).fit(X_train, y_train)
        for name, model in models.items()
    }
    report = Report(
        dataset_name,
        "Uncertain rows",
        "Variance × 1000",
        "Complexity",
        "Monotonicity",
        "Efficiency",
        "Faithfulness",
    )
    feature_cells = {}
    for label, (model_name, explainer) in EXPLAINERS.items():
        if dataset_name == "cancer" and explainer == "exact":  # 30 features: too many to enumerate
            continue
        estimator = ExplanationUncertainty(
            FrozenEstimator(ensembles[model_name]), explainer=explainer, **OPTIONS
        )
        quality = estimator.fit(X_train).evaluate(X_test)
        report.add_row(
            label,
            f"{quality.uncertain.sum()} of {len(quality)}",
            *format_cohort_cells(quality.compare_cohorts()),
        )
        feature_comparison = quality.compare_cohorts(by_feature=True)
        feature_cells[label] = list(format_cohort_cells(feature_comparison, scale=1000))
    if dataset_name == "adult":
        report = Report("Variance × 1000", *feature_cells)
        for cells in zip(X.columns, *feature_cells.values(), strict=True):
            report.add_row(*cells)


def report_sensitivity_grid(data_directory):
    X, y = common.load_dataset(data_directory, "adult")
    curve = variance_curve(
        UncertainEnsembleClassifier(make_network(len(X)), rescale_members=False),
        common.encode_ordinal(X),
        y,
        n_estimators=(10, 20, 40, 60, 80, 100),
        max_samples=(0.1, 0.3, 0.5, 0.7, 0.9),
        explainer="integrated_gradients",
        max_rows=len(X),
        **OPTIONS,
    )
    report = Report("Ratio: variance × 1000 (F1)", *(f"{n} members" for n in curve.n_estimators))
    for max_samples, variances, scores in zip(
        curve.max_samples, curve.variance, curve.scores, strict=True
    ):
        cells = (
            f"{1000 * variance:.2f} ({score:.2f})"
            for variance, score in zip(variances, scores, strict=True)
        )
        report.add_row(max_samples, *cells)


def main(data_directory):
    start_time = time.perf_counter()
    warnings.simplefilter("ignore", ConvergenceWarning)
    for dataset_name in ("adult", "compas", "cancer"):
        report_cohort_tables(data_directory, dataset_name)
    report_sensitivity_grid(data_directory)
    print(f"\n{(time.perf_counter() - start_time) / 60:.1f} minutes")


if __name__ == "__main__":
    main(common.parse_arguments(__doc__).data)
