"""Gives a module with named inputs or several heads one tensor as its input and its output.

This module imports torch, so it is itself imported only for a model that is made with torch.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from sklearn_uxai._models.skorch.calls import (
    BareModule,
    call_with_input,
    copy_module,
    get_input_dtype,
    uses_library_predict,
)
from sklearn_uxai._models.skorch.heads import get_head, resolve_head
from sklearn_uxai._tables.named_inputs import NamedInput, split_columns


class FlatModule(torch.nn.Module):
    """Splits flat rows into any named `inputs` of `module`, and selects any head of its result.

    Pickles hold this class, so its name and its attributes are a stored format.
    """

    def __init__(
        self, module: Any, inputs: tuple[NamedInput, ...] = (), head_position: int | None = None
    ) -> None:
        super().__init__()
        self.inner = module
        self.inputs = inputs
        self.head_position = head_position
        self.takes_one_dict = bool(inputs) and _takes_one_dict(module, [x.name for x in inputs])

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """Keep the names of the parameters, by which skorch freezes and groups them."""
        return self.inner.named_modules(*args, **kwargs)

    def forward(self, rows: Any) -> Any:
        if not self.inputs:
            outputs = self.inner(rows)
        elif self.takes_one_dict:
            outputs = self.inner(self._split_rows(rows))
        else:
            outputs = self.inner(**self._split_rows(rows))
        return outputs if self.head_position is None else get_head(outputs, self.head_position)

    def _split_rows(self, rows: Any) -> dict[str, Any]:
        tensors = {}
        for named_input, block in zip(self.inputs, split_columns(self.inputs, rows), strict=True):
            dtype = block.dtype if named_input.is_float else getattr(torch, named_input.dtype)
            # A copy, so that the module may use `view` or work in place.
            tensors[named_input.name] = block.to(
                dtype, copy=True, memory_format=torch.contiguous_format
            )
        return tensors


def _takes_one_dict(module: Any, names: list[str]) -> bool:
    """Return whether `forward` takes its inputs as one dict, or raise if it cannot take them."""
    try:
        signature = inspect.signature(module.forward)
    except ValueError:  # TorchScript has no signature
        return False
    try:
        signature.bind(**dict.fromkeys(names))
    except TypeError as error:
        try:
            signature.bind(None)
        except TypeError:
            raise ValueError(
                f"X has the inputs {names}, which {type(module).__name__}.forward{signature} "
                f"cannot take: {error}."
            ) from None
        return True
    return False


@dataclass(frozen=True)
class FlatModuleFactory:
    """Replaces a module's class in a skorch net, which calls it with the `module__` options."""

    create_module: Callable[..., Any]
    inputs: tuple[NamedInput, ...]

    def __call__(self, **options: Any) -> FlatModule:
        return FlatModule(self.create_module(**options), self.inputs)


def flatten_net_inputs(net: Any, inputs: tuple[NamedInput, ...]) -> Any:
    """Return a copy of a skorch net, fitted or not, that takes flat rows."""
    if not uses_library_predict(net):
        raise ValueError(
            f"X is a dict of inputs, but {type(net).__name__} customizes how skorch predicts, so "
            "they cannot be passed to its module. Pass a function of one array as estimator."
        )
    # skorch's `__getstate__` and `__setattr__` both handle modules specially.
    flat_net = object.__new__(type(net))
    attributes = vars(flat_net)
    attributes.update(vars(net))
    is_instance = isinstance(net.module, torch.nn.Module)
    if is_instance and not net.get_params_for("module"):
        attributes["module"] = FlatModule(copy_module(net.module), inputs)
    else:  # given options, skorch replaces an instance by a new one of its class
        create_module = type(net.module) if is_instance else net.module
        attributes["module"] = FlatModuleFactory(create_module, inputs)
    if hasattr(net, "module_"):
        attributes["module_"] = FlatModule(copy_module(net.module_), inputs)
    return flat_net


def flatten_bare_module(
    model: BareModule, inputs: tuple[NamedInput, ...], rows: Any, target: Any
) -> tuple[BareModule, Any]:
    """Return a module of flat rows and one head, and the target among that head's columns."""
    module = model.model
    if target is None:
        return BareModule(FlatModule(module, inputs)) if inputs else model, None
    probe = FlatModule(model.module_, inputs).eval()
    with torch.no_grad():
        outputs = call_with_input(
            lambda array: probe(torch.as_tensor(array, device=model.device)),
            rows,
            get_input_dtype(probe),
        )
    head_position, target = resolve_head(outputs, rows.shape[0], target)
    if inputs or head_position is not None:
        model = BareModule(FlatModule(module, inputs, head_position))
    return model, target
