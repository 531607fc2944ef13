"""Seeds, random streams, and the global generators for libraries that accept no other."""

import os
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from enum import IntEnum
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

# The exclusive upper bound of seeds, which some libraries store as signed 32-bit integers.
SEED_LIMIT = 2**31 - 1

# The global generators are shared by all threads, so access to them is serialized.
_LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit a lock that another thread holds
    os.register_at_fork(after_in_child=lambda: globals().update(_LOCK=threading.RLock()))


def draw_seed(random_state: Any) -> int:
    """Draw a seed. Unlike in scikit-learn, `random_state=None` avoids NumPy's global generator."""
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(SEED_LIMIT))
    return int(check_random_state(random_state).randint(SEED_LIMIT))


def get_global_generator_lock() -> AbstractContextManager[bool]:
    """Return the lock to hold while using a process-wide random generator."""
    return _LOCK


@contextmanager
def seed_global_generators(seed: int) -> Iterator[None]:
    """Seed Python's, NumPy's and torch's global generators for a block, then restore them."""
    with _LOCK, ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            gpu_indices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
            stack.enter_context(torch.random.fork_rng(devices=gpu_indices))
            for generator in (torch.default_generator, *torch.cuda.default_generators):
                generator.manual_seed(seed)
        yield


class RandomStream(IntEnum):
    """The independent random streams of a game. Changing a number changes seeded results."""

    GAUSSIAN_IMPUTATION = 1
    BACKGROUND_SUBSAMPLES = 2
    BACKGROUND_VARIANCE_PILOT = 3
    FIXED_BACKGROUND_SUBSAMPLE = 4
    MEMBER_VARIANCE_PILOT = 5
    LOW_BUDGET_PERMUTATIONS = 6
    INTERACTION_SUBSAMPLES = 7
    INTERACTION_COALITIONS = 8

    def create_generator(self, seed: int, *substreams: int) -> np.random.Generator:
        """Return this stream's generator for a game's `seed`."""
        return np.random.default_rng([seed, self.value, *substreams])
