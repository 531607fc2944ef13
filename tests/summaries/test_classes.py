"""Summaries never aggregate rows that explain different classes."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression

from sklearn_uxai import ExplanationUncertainty, StableRanker


@cache
def fit_dose_model():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(400, 2)), columns=["dose", "noise"])
    margins = np.column_stack([-2.5 * X.dose, np.ones(400), 2.5 * X.dose])
    y = np.array(["mild", "moderate", "severe"])[(margins + rng.gumbel(size=(400, 3))).argmax(1)]
    return ExplanationUncertainty(LogisticRegression(), background=20, random_state=0).fit(X, y), X


def test_importance_and_dependence_are_computed_per_class():
    explainer, X = fit_dose_model()
    result = explainer.explain(X)
    importance = result.importance()
    table = result.dependence("dose")
    assert list(importance.subgroups) == list(explainer.classes_)
    for label, values in zip(importance.subgroups, importance.values, strict=True):
        class_result = result[result.target == label]
        np.testing.assert_allclose(values, class_result.importance().values)
        curve = table[table.target == label]
        expected_mean = class_result.values[:, 0].mean()
        assert np.average(curve.value, weights=curve.n_rows) == pytest.approx(expected_mean)
    assert table[table.target == "severe"].value.is_monotonic_increasing
    assert table[table.target == "mild"].value.is_monotonic_decreasing
    legend = result.plot(feature="dose").ax_.get_legend()
    assert [text.get_text() for text in legend.get_texts()] == list(explainer.classes_)


def test_summaries_without_per_class_form_raise_for_mixed_targets():
    explainer, X = fit_dose_model()
    ranker = StableRanker(FrozenEstimator(explainer.estimator_), background=20).fit(X)
    summaries = [
        lambda result: result.plot(kind="beeswarm"),
        lambda result: result.importance(by=X.noise > 0),
        lambda result: result.dependence("dose", by=X.noise > 0),
    ]
    for summarize in summaries:
        with pytest.raises(ValueError, match=r"mix the 3 classes.*Set target"):
            summarize(explainer.explain(X))
        assert summarize(explainer.explain_targets(X)["severe"]) is not None
    for summarize in (
        explainer.explain_interactions(X).importance,
        lambda: ranker.explain_global(X),
    ):
        with pytest.raises(ValueError, match=r"mix the 3 classes.*Set target"):
            summarize()
    assert ranker.set_params(target="severe").fit(X).explain_global(X).order[0, 0] == 0


def test_report_has_importance_section_per_class(tmp_path):
    explainer, X = fit_dose_model()
    result = explainer.explain(X)
    result.to_html(tmp_path / "report.html", groups=np.arange(400) // 2)
    for label in explainer.classes_:
        heading = f"For the {(result.target == label).sum()} rows predicted as “{label}”"
        assert heading in (tmp_path / "report.html").read_text()


def test_signed_means_are_not_taken_over_different_classes():
    explainer, X = fit_dose_model()
    result = explainer.explain(X)
    with pytest.raises(ValueError, match="mix the 3 classes"):
        result.compare_means()
    assert result.compare(result).summarize_features().mean_difference.isna().all()
    class_result = result[result.target == "mild"]
    assert (class_result.compare(class_result).summarize_features().mean_difference == 0).all()
