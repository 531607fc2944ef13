"""A `pytest.param` with the `slow` mark, for cases that only `make test-slow` runs."""

from functools import partial

import pytest

slow_param = partial(pytest.param, marks=pytest.mark.slow)
