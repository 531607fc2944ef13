"""Prevents the fit of a clone from modifying the user's files and callbacks."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any

from sklearn_uxai._models.callbacks import remove_file_writers
from sklearn_uxai._models.pipelines import get_unprefixed_name
from sklearn_uxai._models.registry import get_adapter

# Parameters and fit arguments that control file output, and that do not change the fitted model.
_FILE_OPTIONS = {
    "allow_writing_files",
    "log_cerr",
    "log_cout",
    "memory",
    "output_borders",
    "plot_file",
    "save_snapshot",
    "snapshot_file",
    "snapshot_interval",
    "train_dir",
}
# The parameters in which scikit-learn's searches hold their candidate values.
GRID_PARAMS = ("param_grid", "param_distributions")


def disable_file_output(estimators: list[Any], create_directory: Callable[[], str]) -> None:
    """Change the unfitted estimators of a clone, given outermost first, to write no user file."""
    for estimator in reversed(estimators):  # a search's grid depends on the callbacks that remain
        get_adapter(estimator).disable_file_output(estimator, create_directory)
        for name in vars(estimator).keys() & GRID_PARAMS:
            grids = getattr(estimator, name)
            params = estimator.estimator.get_params()
            if isinstance(grids, dict):
                setattr(estimator, name, _isolate_grid(grids, params))
            else:
                setattr(estimator, name, [_isolate_grid(grid, params) for grid in grids])


def _isolate_grid(grid: dict[str, Any], params: dict[str, Any]) -> dict[str, Any]:
    """Return a search's grid without the entries that would enable file output again."""
    isolated_grid = {}
    for name, values in grid.items():
        prefix, _, option = name.rpartition("__")
        if "callbacks__" in prefix:  # an option of a skorch callback
            is_removed = prefix in params and params[prefix] is None
            if is_removed or option in ("dirname", "fn_prefix") or option.startswith("f_"):
                continue
        if option == "callbacks":
            isolated_grid[name] = [remove_file_writers(x) if x else x for x in values]
        elif option not in _FILE_OPTIONS:
            isolated_grid[name] = values
    return isolated_grid


def isolate_fit_params(fit_params: dict[str, Any]) -> dict[str, Any]:
    """Drop the arguments that write files, and copy the callbacks, which hold state."""
    isolated_params = {}
    for name, value in fit_params.items():
        unprefixed_name = get_unprefixed_name(name)
        if unprefixed_name == "callbacks" and isinstance(value, list | tuple):
            isolated_params[name] = list(map(_copy_callback, remove_file_writers(value)))
        elif unprefixed_name not in _FILE_OPTIONS:
            isolated_params[name] = value
    return isolated_params


def _copy_callback(callback: Any) -> Any:
    with suppress(TypeError):  # it holds a lock or a connection, and so has to be shared
        return deepcopy(callback)
    return callback
