"""Prevents the callbacks of a cloned skorch net from modifying the user's files."""

import os
import sys
from collections.abc import Callable
from typing import Any

from sklearn_uxai._models.callbacks import should_remove_callback


def isolate_callbacks(net: Any, create_directory: Callable[[], str]) -> None:
    """Remove the callbacks that write files, except a checkpoint that restores the best epoch."""
    skorch_callbacks = sys.modules["skorch"].callbacks
    checkpoint_types = skorch_callbacks.Checkpoint, skorch_callbacks.TrainEndCheckpoint
    callbacks = _instantiate_callbacks(net)
    checkpoints = [x for x in callbacks.values() if isinstance(x, checkpoint_types)]
    checkpoint_locations = list(map(_get_checkpoint_location, checkpoints))
    for name, callback in callbacks.items():
        if isinstance(callback, skorch_callbacks.Checkpoint) and callback.load_best:
            _redirect_checkpoint(callback, create_directory())
            is_removed = should_remove_callback(callback, custom_code_only=True)
            _replace_callback(net, name, None if is_removed else callback)
        elif isinstance(callback, skorch_callbacks.LoadInitState):
            # Resuming from the net's own checkpoint would start every clone from trained weights.
            if _get_checkpoint_location(callback.checkpoint) in checkpoint_locations:
                _replace_callback(net, name, None)
        elif isinstance(callback, checkpoint_types) or should_remove_callback(callback):
            _replace_callback(net, name, None)


def _instantiate_callbacks(net: Any) -> dict[str, Any]:
    """Return the callbacks by name, as `initialize_callbacks` would, but create no directory."""
    if net.callbacks == "disable":
        return {}
    callbacks = {}
    for name, declared_callback in net._uniquely_named_callbacks():
        callback = getattr(net, f"callbacks__{name}", declared_callback)
        params = net.get_params_for(f"callbacks__{name}")
        if isinstance(callback, type):
            callbacks[name] = callback(**params)
        elif callback is not None:
            callback.set_params(**params)
            callbacks[name] = callback
    return callbacks


def _replace_callback(net: Any, name: str, callback: Any) -> None:
    for param in net.get_params_for(f"callbacks__{name}"):
        delattr(net, f"callbacks__{name}__{param}")
    setattr(net, f"callbacks__{name}", callback)


def _get_checkpoint_location(checkpoint: Any) -> tuple[str, str, str]:
    return os.fspath(checkpoint.dirname), checkpoint.fn_prefix, str(checkpoint.f_params)


def _redirect_checkpoint(checkpoint: Any, directory: str) -> None:
    # The file names are replaced too, since an absolute one overrides the directory.
    file_params = [name for name, x in vars(checkpoint).items() if name.startswith("f_") and x]
    checkpoint.set_params(dirname=directory, fn_prefix="", **{name: name for name in file_params})
