import pytest

from tests.datasets import make_people_frame


@pytest.fixture
def people_dataset():
    """A pandas frame with strings and missing values, and string labels."""
    return make_people_frame()
