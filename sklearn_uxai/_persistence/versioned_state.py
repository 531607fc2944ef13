"""Stores a version in the pickled state of estimators."""

from typing import Any, cast

from sklearn_uxai._persistence.migrations import STATE_VERSION, upgrade_state


class VersionedStateMixin:
    """Migrates older states when they are unpickled. It must precede `BaseEstimator`."""

    def __getstate__(self) -> dict[str, Any]:
        return {**cast(dict[str, Any], super().__getstate__()), "_state_version": STATE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgrade_state(type(self), state))  # type: ignore[misc]
