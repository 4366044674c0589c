"""Puts the question of `_probe.py`, and then the product itself, while Dynamo traces.

Dynamo cannot trace the question, so `comptime` runs it beside the trace. Only traced code imports
this module, since importing Dynamo takes seconds.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from torch._dynamo.variables.torch import get_overridable_functions
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode

from . import _probe
from ._call import PLAIN

# `comptime` returns nothing, so its functions leave their results here.
_found = threading.local()


def _stand_in(variable: Any) -> Any:
    """Dynamo's fake tensor has the subclass only if that wraps other tensors."""
    fake, kind = variable.as_fake(), variable.python_type()
    if type(fake) is not FakeTensor:
        return fake
    shape = [_probe.hint(length) for length in fake.shape]
    with _probe.only(()):
        zeros = torch.zeros((), dtype=fake.dtype, device=fake.device).expand(shape)
        return zeros if kind in (*PLAIN, FakeTensor) else zeros.as_subclass(kind)


def _ask(context: Any) -> None:
    a, b = (_stand_in(context.get_local(name)) for name in "ab")
    modes = context.get_local("modes")._i_will_not_complain_if_bc_breaks_VariableTracker().items
    is_cut = context.get_local("is_cut").as_python_constant()
    with torch._C._EnableTorchFunction():
        _found.answer = _probe.is_taken_over(a, b, is_cut, [mode.value for mode in modes])


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _answer() -> Any:
    return _found.answer


def is_taken_over(a: Tensor, b: Tensor, is_cut: bool, modes: list[TorchFunctionMode]) -> Any:
    comptime(_ask)
    return _answer()


def _show(context: Any) -> None:
    factors = [context.get_local(name) for name in "ab"]
    is_unwrapped = [
        type(x.as_fake()) is FakeTensor and x.python_type() not in PLAIN for x in factors
    ]
    _found.earlier = None
    if any(is_unwrapped) or context.get_local("has_modes").as_python_constant():
        _found.earlier = set(context.graph().nodes)
        get_overridable_functions().add(torch._grouped_mm)


def _hide(context: Any) -> None:
    if _found.earlier is None:
        return
    get_overridable_functions().discard(torch._grouped_mm)
    for node in set(context.graph().nodes) - _found.earlier:
        if node.target is torch._grouped_mm:  # a backend that runs it would ask them again
            node.target = torch.ops.aten._grouped_mm.default
    _found.earlier = None


def shown_to_all(product: Callable[[], Any], a: Tensor, b: Tensor, has_modes: bool) -> Any:
    """Dynamo shows `torch._grouped_mm` to no one, and the next stage only to wrapper subclasses."""
    comptime(_show)
    result = product()
    comptime(_hide)
    return result
