"""For functions that ignore autograd or autocast in the library that they stand in for."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from .._pytorch import is_any_autocast_enabled, is_watched

_F = TypeVar("_F", bound=Callable[..., Any])


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


def without_gradients(function: _F) -> _F:
    """`torch.no_grad`, which `jit.trace` and `make_fx` do not record. They do record `detach`."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and is_watched():
            arguments = tuple(map(_detached, arguments))
            keywords = {name: _detached(value) for name, value in keywords.items()}
        with torch.no_grad():
            return function(*arguments, **keywords)

    return cast(_F, call)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if is_any_autocast_enabled() and device.type != "meta":
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()
