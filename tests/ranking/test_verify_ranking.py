import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from sklearn_uxai import verify_ranking


@pytest.mark.parametrize(("difference", "expected"), [(1.95, 0), (1.97, 2)])
def test_two_features_are_compared_with_two_sided_test(difference, expected):
    assert verify_ranking([10 + difference, 10], [0.5, 0.5]).n_verified == expected


def test_effect_of_correlation_depends_on_signs_of_estimates():
    covariance = [[1, 0.99], [0.99, 1]]
    assert verify_ranking([11, 10], covariance).n_verified == 2
    assert verify_ranking([11, -10], covariance).n_verified == 0


def test_value_near_zero_is_tested_with_both_signs():
    covariance = [[1, 0.999], [0.999, 1]]
    assert verify_ranking([0.5, 0.1], covariance).n_verified == 0
    assert verify_ranking([0.5, 0.1], covariance, absolute=False).n_verified == 2


def test_degrees_of_freedom_give_paired_t_test():
    replicates = np.random.default_rng(0).normal([11, 10], size=(5, 2))
    p_value = stats.ttest_rel(*replicates.T).pvalue
    for alpha, expected in ((p_value * 1.01, 2), (p_value * 0.99, 0)):
        ranking = verify_ranking(
            replicates.mean(0), np.cov(replicates.T) / 5, alpha=alpha, degrees_of_freedom=4
        )
        assert ranking.n_verified == expected


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(-4, 4), min_size=3, max_size=7), st.sampled_from(["order", "set"]))
def test_exact_values_are_verified_up_to_first_tie(values, guarantee):
    ranking = verify_ranking(values, np.zeros(len(values)), guarantee=guarantee)
    # The sentinel -1 is below every magnitude, so the last feature is never tied with it.
    magnitudes = [*sorted(np.abs(values), reverse=True), -1]
    is_above_next = [magnitudes[i] > magnitudes[i + 1] for i in range(3)]
    if guarantee == "set":
        expected = 3 if is_above_next[2] else 0
    else:
        expected = 3 if all(is_above_next) else is_above_next.index(False)
    assert ranking.n_verified == expected
    if ranking.n_verified < 3:
        assert len(set(np.abs(values)[ranking.blocking[0]])) == 1


def test_pandas_labels_are_preserved_and_validated():
    estimates = pd.Series({"a": 1, "b": 5})
    variances = pd.Series(0, index=estimates.index)
    assert list(verify_ranking(estimates, variances).to_frame().feature) == ["b", "a"]
    with pytest.raises(ValueError, match="same order"):
        verify_ranking(estimates, estimates[::-1])


@pytest.mark.parametrize(
    ("estimates", "covariance", "options", "message"),
    [
        ([1, 2], [1, 2, 3], {}, "shapes"),
        ([1, np.nan], [1, 1], {}, "NaN"),
        ([1, 2], [1, -1], {}, "negative variance"),
        ([1, 2], [[1, 2], [2, 1]], {}, "negative variance"),
        ([1, 2], [[1, 0.5], [0, 1]], {}, "symmetric"),
        ([1, 2], [1, 1], {"k": 3}, "k must be"),
        ([1, 2], [1, 1], {"alpha": 0}, "alpha must be"),
    ],
)
def test_invalid_verify_ranking_arguments_raise(estimates, covariance, options, message):
    with pytest.raises(ValueError, match=message):
        verify_ranking(estimates, covariance, **options)
