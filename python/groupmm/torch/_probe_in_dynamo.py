"""Puts the question of `_probe.py`, and then the GEMM itself, while Dynamo traces.

Dynamo cannot trace the question, so `comptime` runs it beside the trace. Only traced code imports
this module, since importing Dynamo takes seconds.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import _pytorch
from .._pytorch import PLAIN, FakeTensor, grouped_mm
from . import _probe

comptime, overridable_functions = _pytorch.dynamo_hooks()
# `comptime` returns nothing, so its functions leave their results here.
_found = threading.local()


def _stand_in(variable: Any) -> Any:
    """Dynamo's fake tensor has the subclass only if that wraps other tensors."""
    fake, kind = variable.as_fake(), variable.python_type()
    if type(fake) is not FakeTensor:
        return fake
    shape = [_pytorch.hint(length) for length in fake.shape]
    with _pytorch.only(()):
        zeros = torch.zeros((), dtype=fake.dtype, device=fake.device).expand(shape)
        return zeros if kind in (*PLAIN, FakeTensor) else zeros.as_subclass(kind)


def _ask(context: Any) -> None:
    a, b = (_stand_in(context.get_local(name)) for name in "ab")
    modes = _pytorch.objects_in(context.get_local("modes"))
    has_offs = context.get_local("has_offs").as_python_constant()
    with _pytorch.with_torch_function():
        _found.answer = _probe.is_taken_over(a, b, has_offs, modes)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _answer() -> Any:
    return _found.answer


def is_taken_over(a: Tensor, b: Tensor, has_offs: bool, modes: list[TorchFunctionMode]) -> Any:
    comptime(_ask)
    return _answer()


def _show(context: Any) -> None:
    operands = [context.get_local(name) for name in "ab"]
    is_unwrapped = [
        type(x.as_fake()) is FakeTensor and x.python_type() not in PLAIN for x in operands
    ]
    _found.earlier = None
    if any(is_unwrapped) or context.get_local("has_modes").as_python_constant():
        _found.earlier = set(context.graph().nodes)
        overridable_functions().add(grouped_mm)


def _hide(context: Any) -> None:
    if _found.earlier is None:
        return
    overridable_functions().discard(grouped_mm)
    for node in set(context.graph().nodes) - _found.earlier:
        if node.target is grouped_mm:  # a backend that runs it would ask them again
            node.target = _pytorch.grouped_mm_operator
    _found.earlier = None


def shown_to_all(gemm: Callable[[], Any], a: Tensor, b: Tensor, has_modes: bool) -> Any:
    """Dynamo shows `torch._grouped_mm` to no one, and the next stage only to wrapper subclasses."""
    comptime(_show)
    result = gemm()
    comptime(_hide)
    return result
