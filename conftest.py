"""Pytest configuration shared by the tests and the doctests."""

import gc
import re
from importlib.util import find_spec

import matplotlib
import pytest
from matplotlib import pyplot

matplotlib.use("Agg")
# With torch and numba loaded, collections at the default threshold take about 7% of the time.
gc.set_threshold(50_000)


def pytest_ignore_collect(collection_path):
    """Ignore the files that import torch if skorch is not installed."""
    if collection_path.suffix == ".py" and not find_spec("skorch"):
        torch_import_pattern = r"^(\s*>>> )?(import|from) (torch|skorch|captum|tests\.networks)\b"
        if re.search(torch_import_pattern, collection_path.read_text("utf-8"), re.MULTILINE):
            return True
    return None  # False would prevent pytest from consulting other hooks


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")
