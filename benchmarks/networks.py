"""Times Integrated Gradients and SmoothGrad against captum at its fastest batch setting."""

from functools import partial

import numpy as np
import torch
from captum import attr
from sklearn.datasets import load_digits
from sklearn.frozen import FrozenEstimator
from sklearn.preprocessing import StandardScaler
from torch import nn

from benchmarks import common
from benchmarks.common import Report, compute_relative_error, time_call, time_peer
from sklearn_uxai import ExplanationUncertainty
from sklearn_uxai.explainers import SmoothGrad
from tests.networks import Convolutional, CustomDense, Residual, make_classifier, make_sequential

N_SMOOTHGRAD_SAMPLES = 20
SMOOTHGRAD_NOISE = 0.1
DENSE_TARGET_SPEEDUP = 20  # for dense ReLU networks, the only ones also timed with SmoothGrad


def convert_to_module(model):
    """Return the torch module that computes a model's class probabilities."""
    if hasattr(model, "module_"):
        module = model.module_.eval()
        return module if isinstance(module, CustomDense) else nn.Sequential(module, nn.Softmax(-1))
    module = make_sequential(
        nn.Tanh if model.activation == "tanh" else nn.ReLU,
        (model.n_features_in_, *model.hidden_layer_sizes, len(model.classes_)),
    )
    for layer, weights, bias in zip(module[::2], model.coefs_, model.intercepts_, strict=True):
        padding = (layer.out_features - len(bias), 0)  # a zero logit for the first class
        state = {"weight": np.pad(weights.T, (padding, (0, 0))), "bias": np.pad(bias, padding)}
        layer.load_state_dict({key: torch.tensor(array) for key, array in state.items()})
    return nn.Sequential(module, nn.Softmax(-1))


def run_captum(module, baseline, rows, *, is_smoothgrad, rows_per_call, is_batched_by_step):
    """Return captum's attributions. `is_batched_by_step` runs one integration step at a time."""
    method = attr.IntegratedGradients(module)
    options = {"baselines": torch.tensor(baseline), "target": 1}
    samples_per_row = 1
    if is_smoothgrad:
        method = attr.NoiseTunnel(method)
        options |= {"nt_samples": N_SMOOTHGRAD_SAMPLES, "stdevs": SMOOTHGRAD_NOISE}
        samples_per_row = N_SMOOTHGRAD_SAMPLES
    values = []
    for chunk in torch.tensor(rows).split(rows_per_call):
        batch_size = len(chunk) * samples_per_row if is_batched_by_step else None
        values.append(method.attribute(chunk, internal_batch_size=batch_size, **options).detach())
    return torch.cat(values).numpy()


def time_fastest_captum(model, rows, background, is_smoothgrad):
    """Try batches of rows and of steps, in two threads and in two processes.

    Return the fastest run's values, and its time scaled to all of `rows`.
    """
    baseline = background.mean(axis=0, keepdims=True).astype(np.float32)
    samples_per_row = N_SMOOTHGRAD_SAMPLES if is_smoothgrad else 1
    timed_rows = rows[: len(rows) // samples_per_row].astype(np.float32)
    batch_settings = [(16, False), (64, False), (256, False), (512, True), (len(rows), True)]
    runs = []
    for batch_size, is_batched_by_step in batch_settings:
        explain_rows = partial(
            run_captum,
            convert_to_module(model),
            baseline,
            is_smoothgrad=is_smoothgrad,
            rows_per_call=max(1, batch_size // samples_per_row),
            is_batched_by_step=is_batched_by_step,
        )
        for use_processes in (False, True):
            runs.append(time_peer(explain_rows, timed_rows, use_processes=use_processes))
    values, seconds = common.get_fastest_run(runs)
    return values, seconds * len(rows) / len(timed_rows)


def compare_with_captum(model, rows, background, is_smoothgrad, target_speedup):
    """Return the table cells of one network and method, and whether they meet the targets."""
    method = "integrated_gradients"
    if is_smoothgrad:
        method = SmoothGrad(n_samples=N_SMOOTHGRAD_SAMPLES, noise=SMOOTHGRAD_NOISE)
    explainer = ExplanationUncertainty(
        FrozenEstimator(model),
        explainer=method,
        background=background,
        target=1,
        n_jobs=2,
        progress=False,
    )
    explainer.fit(background).explain(rows[:32])  # warm-up
    result, seconds = time_call(lambda: explainer.fit(background).explain(rows), n_repeats=5)
    captum_values, captum_seconds = time_fastest_captum(model, rows, background, is_smoothgrad)
    error = compute_relative_error(result.values[: len(captum_values)], captum_values)
    speedup = captum_seconds / seconds
    cells = (
        "SmoothGrad" if is_smoothgrad else "IG",
        f"{seconds:.3g}",
        f"{captum_seconds:.3g}",
        f"{speedup:.1f}×",
        f"{target_speedup}×" if target_speedup else "",
        f"{error:.1g}",
    )
    max_error = 0.1 if is_smoothgrad else 1e-3
    return cells, speedup >= (target_speedup or 1) and error < max_error


def main(data_directory):
    X, y = common.load_dataset(data_directory, "adult")
    X_scaled = StandardScaler().fit_transform(common.encode_ordinal(X))
    X_train, X_test, y_train, _ = common.split_train_test(X_scaled, y)
    n_training_rows = len(X_train) // 2
    X_train = X_train[:n_training_rows]
    y_train = y_train[:n_training_rows]
    X_digits, y_digits = load_digits(return_X_y=True)
    X_digits = X_digits / 16
    torch.manual_seed(0)

    def fit_network(module, X=X_train, y=y_train, **options):
        return make_classifier(module, lr=0.003, **options).fit(X.astype(np.float32), y)

    # Each fitted model, and its target speedup.
    jobs = {
        "scikit-learn MLP": (
            common.make_mlp_pipeline()[-1].fit(X_train, y_train),
            DENSE_TARGET_SPEEDUP,
        ),
        "`nn.Sequential`": (
            fit_network(make_sequential(widths=(12, 64, 64, 2))),
            DENSE_TARGET_SPEEDUP,
        ),
        "Module with a `forward`": (
            fit_network(CustomDense(12, 2, 64), criterion=nn.NLLLoss),
            DENSE_TARGET_SPEEDUP,
        ),
        "`nn.Sequential`, tanh": (fit_network(make_sequential(nn.Tanh, (12, 64, 64, 2))), None),
        "Residual": (fit_network(Residual(12, 64)), 2),
        "Convolutional, digits": (fit_network(Convolutional(10, 16), X_digits, y_digits), 2),
    }
    report = Report(
        "Network", "Method", "Ours (s)", "captum (s)", "Ratio", "Target", "Relative gap"
    )
    for name, (model, target_speedup) in jobs.items():
        rows = X_digits if "digits" in name else X_test
        background = X_digits[:100] if "digits" in name else X_train[:100]
        smoothgrad_modes = [False, True] if target_speedup == DENSE_TARGET_SPEEDUP else [False]
        for is_smoothgrad in smoothgrad_modes:
            cells, is_target_met = compare_with_captum(
                model, rows, background, is_smoothgrad, target_speedup
            )
            report.add_row(name, *cells, is_target_met=is_target_met)
    common.exit_on_missed_targets(report)


if __name__ == "__main__":
    main(common.parse_arguments(__doc__).data)
