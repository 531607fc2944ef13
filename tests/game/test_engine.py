"""Background weights and multiple outputs, passed directly to the game and its solvers."""

import numpy as np
import pytest
import shap
from sklearn.base import clone
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier

from sklearn_uxai import explainers
from sklearn_uxai._background.base import FixedBackground
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.builder import build_game
from sklearn_uxai._game.member import Member
from sklearn_uxai._game.output import OutputSpec
from sklearn_uxai._statistics.members import MemberWeights
from sklearn_uxai._tables import as_table
from sklearn_uxai._tasks.ranking.sampling import (
    AnalysisSchedule,
    SharedCoalitionSampler,
    draw_contributions,
)
from tests.datasets import make_numeric_data
from tests.ranking.scenarios import make_black_box_plan
from tests.reference import enumerate_shapley_values, make_masked_rows, make_output_function

X, y = make_numeric_data("multiclass", n_features=4)
ROWS = X[:3]
BACKGROUND = X[3:15]
FREQUENCY_WEIGHTS = np.array([9, 1, 1, 0, 2, 1, 7, 1, 1, 1, 3, 1])
REPEATED_BACKGROUND = BACKGROUND.repeat(FREQUENCY_WEIGHTS, axis=0)
MODELS = {
    "forest": RandomForestClassifier(3, random_state=0),
    "boosted": GradientBoostingClassifier(n_estimators=4, random_state=0),
    "linear": LogisticRegression(),
    "dense": MLPClassifier((5,), max_iter=30, random_state=0),
    "black_box": GaussianNB(),
}


def make_game(model, rows=BACKGROUND, weights=FREQUENCY_WEIGHTS, *, is_raw=False):
    member = Member((), model, np.arange(3))
    background = FixedBackground(as_table(rows), weights)
    output = OutputSpec(is_raw=is_raw, target_index=1)
    return build_game([member], MemberWeights(np.ones(1)), background, output, np.arange(4), seed=0)


def solve_every_class(explainer, game):
    batch = Batch(game, as_table(ROWS), targets=np.tile([2, 0, 1], (len(ROWS), 1)))
    return explainer.prepare(game).estimate_conditional_attributions(batch)


@pytest.mark.parametrize("model_name", MODELS)
@pytest.mark.parametrize(
    "explainer",
    [
        explainers.Shapley(),
        explainers.SamplingShapley(),
        explainers.SamplingShapley(paired=False, control_variate=True),
        explainers.KernelShap(),
    ],
    ids=["exact", "sampling", "control_variate", "kernel"],
)
def test_weighted_background_equals_repeated_rows_for_shapley_values_of_every_class(
    model_name, explainer
):
    model = clone(MODELS[model_name]).fit(X, y)
    solution = solve_every_class(explainer, make_game(model))
    for output_index, target in enumerate([2, 0, 1]):
        predict = make_output_function(model, target)
        differences = solution.member_values[0, :, output_index] - enumerate_shapley_values(
            predict, ROWS, REPEATED_BACKGROUND
        )
        assert (np.abs(differences) <= 4.5 * solution.standard_error[:, output_index] + 1e-9).all()
        np.testing.assert_allclose(
            solution.base_values[0, :, output_index], predict(REPEATED_BACKGROUND).mean()
        )
    assert solution.standard_error.max() < 0.02


@pytest.mark.parametrize(
    ("model_name", "explainer", "is_raw", "atol"),
    [
        ("linear", explainers.Shapley(), True, 1e-9),
        ("boosted", explainers.TreeShap(), True, 1e-9),
        ("dense", explainers.IntegratedGradients(), False, 1e-9),
        ("dense", explainers.IntegratedGradients(baseline="background"), False, 1e-9),
        ("black_box", explainers.KernelShap(conditional="gaussian"), False, 1e-6),
        ("linear", explainers.Lime(n_samples=50_000), False, 0.06),
        ("linear", explainers.FromShap(shap.LinearExplainer), True, 0.25),
    ],
    ids=lambda value: type(value).__name__,
)
def test_weighted_background_equals_repeated_rows_and_differs_from_unweighted(
    model_name, explainer, is_raw, atol
):
    """LIME's quartiles and explainers without weight support use rows repeated by weight."""
    model = clone(MODELS[model_name]).fit(X, y)
    games = (
        make_game(model, is_raw=is_raw),
        make_game(model, REPEATED_BACKGROUND, weights=None, is_raw=is_raw),
        make_game(model, weights=None, is_raw=is_raw),
    )
    weighted_values, repeated_values, unweighted_values = (
        solve_every_class(explainer, game).member_values for game in games
    )
    np.testing.assert_allclose(weighted_values, repeated_values, atol=atol)
    assert np.abs(unweighted_values - repeated_values).max() > 1.5 * atol


@pytest.mark.parametrize("model_name", ["boosted", "black_box"])
def test_weighted_background_equals_repeated_rows_for_ranking_samplers_and_value_function(
    model_name,
):
    model = clone(MODELS[model_name]).fit(X, y)
    game = make_game(model)
    predict = make_output_function(model, 1)
    batch = Batch(game, as_table(ROWS))
    expected = enumerate_shapley_values(predict, ROWS, REPEATED_BACKGROUND)
    sampler = SharedCoalitionSampler(
        AnalysisSchedule(game, make_black_box_plan(game), 10**6), batch
    )
    sampler.extend_samples(np.arange(3), 2400)
    assert (
        np.abs(sampler.member_values[0] - expected) < 4.5 * np.sqrt(sampler.variances) + 1e-9
    ).all()
    contributions = draw_contributions(batch, 0, np.arange(4), 4000, np.random.default_rng(0))[0]
    assert (
        np.abs(contributions.mean(axis=1) - expected[0])
        <= 4.5 * contributions.std(axis=1) / 4000**0.5
    ).all()
    coalition_masks = np.array([[True, False, True, False]])
    solver = explainers.Shapley().prepare(game)
    coalition_value = solver.create_value_function(batch, 0)(np.array([1]), coalition_masks)
    np.testing.assert_allclose(
        coalition_value,
        predict(make_masked_rows(ROWS[1:2], REPEATED_BACKGROUND, coalition_masks)).mean(),
    )
