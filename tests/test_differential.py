import pytest

from tests.differential import EXPECTED_METHODS, run_case


def test_random_cases_equal_enumeration_and_cover_every_method():
    results = {seed: run_case(seed) for seed in range(150)}
    assert not {seed: result for seed, result in results.items() if not result.error <= 1}
    assert set().union(*(result.methods for result in results.values())) == EXPECTED_METHODS


@pytest.mark.slow
def test_random_cases_with_additional_seeds_equal_enumeration():
    results = {seed: run_case(seed) for seed in range(150, 250)}
    assert not {seed: result for seed, result in results.items() if not result.error <= 1}
