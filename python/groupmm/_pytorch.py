"""Every private name of PyTorch that groupmm uses, so that a new release is checked in one place.

It imports nothing of groupmm's.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled as is_any_autocast_enabled
from torch._C import _is_tracing as is_jit_tracing
from torch._C import _len_torch_dispatch_stack, _len_torch_function_stack
from torch._compile import _disable_dynamo as without_dynamo
from torch._functorch import eager_transforms
from torch._subclasses import FakeTensor
from torch._subclasses.fake_tensor import is_fake
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._pytree import tree_leaves

__all__ = [
    "FakeTensor",
    "FunctionalTensorMode",
    "TorchDispatchMode",
    "is_any_autocast_enabled",
    "is_jit_tracing",
    "tree_leaves",
    "without_dispatch_modes",
    "without_dynamo",
]

PLAIN = Tensor, torch.nn.Parameter

grouped_mm = torch._grouped_mm
grouped_mm_operator = torch.ops.aten._grouped_mm.default
foreach_copy_, foreach_zero_ = torch._foreach_copy_, torch._foreach_zero_
any_requires_grad, below_autograd = torch._C._any_requires_grad, torch._C._AutoDispatchBelowAutograd
count_function_modes = _len_torch_function_stack
with_torch_function = torch._C._EnableTorchFunction


def is_foreign(kind: type) -> bool:
    """PyTorch's own subclasses and modes trace, shard or wait, and have no numerics."""
    return kind not in PLAIN and not kind.__module__.startswith("torch.")


def function_modes() -> list[TorchFunctionMode]:
    return [torch._C._get_function_stack_at(index) for index in range(_len_torch_function_stack())]


def is_traced() -> bool:
    return bool(is_dynamo_compiling() or _len_torch_dispatch_stack() or is_jit_tracing())


def is_watched() -> bool:
    """Whether anything sees operators. The mode behind `torch.set_default_device` does not."""
    if is_dynamo_compiling() or _len_torch_dispatch_stack() or is_jit_tracing():
        return True
    return _len_torch_function_stack() > 0 and any(
        type(mode) is not DeviceContext for mode in function_modes()
    )


def is_plain_eager() -> bool:
    """Whether nothing watches operators, and neither autocast nor forward mode is on."""
    return not (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or is_jit_tracing()
        or is_any_autocast_enabled()
        or forward_ad._current_level >= 0
        or (_len_torch_function_stack() and is_watched())
    )


@contextlib.contextmanager
def only(modes: Sequence[TorchFunctionMode]) -> Iterator[None]:
    """Hides operators from every tracer and mode but these."""
    others = [torch._C._pop_torch_function_stack() for _ in range(_len_torch_function_stack())]
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)
    tracer = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with without_dispatch_modes():
            yield
    finally:
        torch._C._set_tracing_state(tracer)  # type: ignore[attr-defined]
        for _ in modes:
            torch._C._pop_torch_function_stack()
        for mode in reversed(others):
            torch._C._push_on_torch_function_stack(mode)


def has_dual_level() -> bool:
    """Whether forward-mode differentiation is on."""
    return forward_ad._current_level >= 0


def is_in_jvp() -> bool:
    return bool(eager_transforms.JVP_NESTING)


def applying(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`Function.apply` without its wrapper for `torch.func`, which costs a tenth of a call."""
    apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    is_transformed = torch._C._are_functorch_transforms_active

    def differentiable(*arguments: Any) -> Any:
        if is_transformed():
            raise NotImplementedError("groupmm's gradients do not work under `torch.func`")
        return apply(*arguments)

    return differentiable


def dense(dy: Tensor) -> Tensor:
    """A gradient from autograd, which may be sparse, broadcast or without memory, made plain."""
    if is_dynamo_compiling():
        return dy  # its layout is not known yet
    dy = dy if dy.layout == torch.strided else dy.to_dense()
    if dy._is_zerotensor():
        return torch.zeros(dy.shape, dtype=dy.dtype, device=dy.device)
    # A gradient of `sum()` has stride 0, which only the fallback kernels take.
    return dy.contiguous() if 0 in dy.stride() else dy


def has_values(tensor: Tensor) -> bool:
    """Whether its elements can be read now."""
    if is_dynamo_compiling() or tensor.is_meta:
        return False
    return type(tensor) in PLAIN or not is_fake(tensor)


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))


class ModuleOfBits(torch.nn.Module):
    """Its buffers follow a module that holds it to a device, but not to another type."""

    def __init__(self, buffers: dict[str, Tensor | None]) -> None:
        super().__init__()
        self._buffers.update(buffers)

    def _held(self) -> dict[str, Any]:
        """Reading them as attributes would take a microsecond each."""
        return self._buffers

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return super()._apply(lambda x: fn(_bits(x)).view(x.dtype), recurse)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *rest: Any
    ) -> None:
        """PyTorch would convert another type's values, and so change the bits of E8M0 scales."""
        errors, is_assigned = rest[-1], local_metadata.get("assign_to_params_buffers")
        for name, own in () if is_assigned else self.named_buffers(remove_duplicate=False):
            if (given := getattr(state_dict.get(prefix + name), "dtype", own.dtype)) != own.dtype:
                errors.append(f"`{prefix}{name}` is {given}, but must be {own.dtype}")
                return
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)

    def __getstate__(self) -> dict[str, Any]:
        """PyTorch cannot unpickle an FP8 tensor."""
        held = {name: x if x is None else (_bits(x), x.dtype) for name, x in self._buffers.items()}
        return vars(self) | {"_buffers": held}

    def __setstate__(self, state: dict[str, Any]) -> None:
        held = {name: x and x[0].view(x[1]) for name, x in state["_buffers"].items()}
        super().__setstate__(state | {"_buffers": held})  # type: ignore[no-untyped-call]


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: Tensor) -> int:
    return tensor._version


def storage_id(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def hint(length: Any) -> int:
    """An example of a length that may be symbolic. Taking it adds no guard."""
    return length if isinstance(length, int) else int(length.node.hint or 1)


def raw_stream_getter() -> Callable[[int], int] | None:
    """For the native module. A build without GPUs has none."""
    return getattr(torch._C, "_cuda_getCurrentRawStream", None)


def active_ddp() -> tuple[Any, list[Tensor]]:
    """The process group and parameters of the `DistributedDataParallel` that is running, if any."""
    ddp: Any = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()  # type: ignore[no-untyped-call]
    return (None, []) if ddp is None else (ddp.process_group, ddp._module_parameters)


def dynamo_hooks() -> tuple[Any, Callable[[], set[Any]]]:
    """`comptime`, and the getter of what Dynamo shows to subclasses. The import takes seconds."""
    from torch._dynamo.comptime import comptime
    from torch._dynamo.variables.torch import get_overridable_functions

    return comptime, get_overridable_functions


def objects_in(variable: Any) -> list[Any]:
    """The real entries of a list that `comptime` sees."""
    return [x.value for x in variable._i_will_not_complain_if_bc_breaks_VariableTracker().items]
