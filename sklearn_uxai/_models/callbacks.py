"""Finds the training callbacks that write files, which a clone must not run."""

import inspect
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from sklearn_uxai._models.introspection import TREE_LIBRARIES

# The names of the functions through which Python and the model libraries write files.
_WRITE_CALL = re.compile(
    r"open|dump|dump_model|tofile|write(_\w+|lines)?|save(z|z_compressed|txt|fig)?"
    r"|save_(model|params|weights|file|pretrained|checkpoint)|copy(file|tree|2)|unlink|rmtree"
    r"|to_(csv|json|parquet|pickle|feather|excel)|add_scalars?|log_(metrics?|scalar|artifact)"
)
# In a function that refers to one of these, `write` is assumed to write to the console.
_CONSOLE_NAMES = {"stdout", "stderr", "tqdm"}
# These libraries' file-writing callbacks do not affect training, so removing them needs no warning.
_MODEL_LIBRARIES = {*TREE_LIBRARIES, "skorch"}
# A module outside these directories is the user's code, whose bytecode is searched too.
_INSTALLATION_PATHS = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


def remove_file_writers(callbacks: Iterable[Any]) -> list[Any]:
    """Return the callbacks that a clone may run."""
    return [callback for callback in callbacks if not should_remove_callback(callback)]


def should_remove_callback(callback: Any, *, custom_code_only: bool = False) -> bool:
    """Return whether a callback writes files. Warn if it is custom: it may also affect training.

    A callback can build its path anywhere and write from compiled code, so neither redirecting
    parameters nor intercepting `open` would protect the file. Its bytecode names what it calls.
    """
    for function in _iter_functions(callback):
        is_custom = (function.__module__ or "").partition(".")[0] not in _MODEL_LIBRARIES
        if custom_code_only and not is_custom:
            continue
        names = set(_iter_names(function.__code__))
        if names & _CONSOLE_NAMES:
            names.discard("write")
        if write_calls := sorted(filter(_WRITE_CALL.fullmatch, names)):
            if is_custom:
                warnings.warn(
                    f"Retrained models are fitted without the callback {function.__qualname__}, "
                    f"which calls {write_calls[0]!r} and so could overwrite your files. If it also "
                    "affects training, move that code into a separate callback.",
                    stacklevel=2,
                )
            return True
    return False


def _iter_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names in a code object and in its nested functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_names(constant)


def _iter_functions(callback: Any) -> Iterator[Any]:
    """Yield a callback's functions and methods, and the user's code that they refer to."""
    pending = [callback]
    visited_ids = set()
    while pending:
        value = pending.pop()
        if id(value) in visited_ids:
            continue
        visited_ids.add(id(value))
        if isinstance(value, partial):
            pending.append(value.func)
        elif inspect.ismethod(value) or isinstance(value, staticmethod | classmethod):
            pending.append(value.__func__)
        elif inspect.isfunction(value):
            yield value
            pending += _get_helpers(value)
        else:
            classes = (value if isinstance(value, type) else type(value)).__mro__
            namespaces = [vars(cls) for cls in classes] + [getattr(value, "__dict__", {})]
            pending += [
                attribute
                for namespace in namespaces
                for attribute in namespace.values()
                if isinstance(attribute, FunctionType | partial | staticmethod | classmethod)
                or _is_user_code(type(attribute).__module__)
            ]


def _get_helpers(function: Any) -> list[Any]:
    """Return the same-module functions, and the user's objects, that a function refers to."""
    names = set(_iter_names(function.__code__))
    values = [function.__globals__.get(name) for name in names]
    values += inspect.getclosurevars(function).nonlocals.values()
    user_modules = [x for x in values if inspect.ismodule(x) and _is_user_code(x.__name__)]
    values += [getattr(module, name, None) for module in user_modules for name in names]
    helpers = []
    for value in values:
        is_definition = inspect.isfunction(value) or inspect.isclass(value)
        module_name = (value if is_definition else type(value)).__module__
        is_local_function = inspect.isfunction(value) and module_name == function.__module__
        if is_local_function or _is_user_code(module_name):
            helpers.append(value)
    return helpers


def _is_user_code(module_name: str | None) -> bool:
    path = getattr(sys.modules.get(module_name or ""), "__file__", None)
    return module_name == "__main__" or bool(path and not path.startswith(_INSTALLATION_PATHS))
