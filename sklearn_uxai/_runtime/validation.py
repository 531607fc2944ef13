"""Parameter validation and rollback for the estimators' `fit` methods."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import numpy as np


def check_choice(value: Any, name: str, choices: Sequence[str | bool | None]) -> None:
    """Raise a ValueError unless `value`, of the parameter `name`, is one of `choices`."""
    if not isinstance(value, str | bool | np.bool_ | None) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {name}={value!r}.")


@contextmanager
def restore_on_failure(estimator: Any) -> Iterator[None]:
    """Restore the attributes of `estimator` if the block raises or is interrupted."""
    previous_attributes = dict(vars(estimator))
    try:
        yield
    except BaseException:
        estimator.__dict__ = previous_attributes
        raise


def check_block_size(block_size: Any) -> None:
    """Raise unless `block_size` is "auto" or a positive integer."""
    if isinstance(block_size, Integral) and not isinstance(block_size, bool):
        is_valid = int(block_size) >= 1
    else:
        is_valid = isinstance(block_size, str) and block_size == "auto"
    if not is_valid:
        raise ValueError(
            f"block_size must be 'auto' or at least 1 row, got block_size={block_size!r}."
        )
