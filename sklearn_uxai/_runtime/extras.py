"""Imports optional dependencies."""

from importlib import import_module
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an ImportError that names the `extra` that provides it."""
    try:
        return import_module(module)
    except ImportError as error:
        package_name = module.partition(".")[0]
        raise ImportError(
            f"This call requires the package {package_name!r}, which could not be imported. "
            f"Install sklearn_uxai with its '{extra}' extra."
        ) from error
