"""Registers PyTorch operators, with the variants that its compilers and tracers need."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _pytorch
from ._schema import Schema

_Function: TypeAlias = Callable[..., Any]
# Registers how autograd treats the operator of that name.
_Autograd: TypeAlias = Callable[[str], None]


def refuse_tangents(tensors: list[Tensor], may_be_dropped: bool = False) -> None:
    """`torch.func.jvp` drops them before it calls an operator's kernel."""
    tangents = [forward_ad.unpack_dual(x).tangent for x in tensors]  # type: ignore[no-untyped-call]
    if any(x is not None for x in tangents) or (may_be_dropped and _pytorch.is_in_jvp()):
        raise NotImplementedError("groupmm has no forward-mode differentiation")


def _tensors_in(arguments: Sequence[Any]) -> list[Tensor]:
    return [leaf for leaf in _pytorch.tree_leaves(arguments) if isinstance(leaf, Tensor)]


def _operator(name: str) -> Any:
    return getattr(torch.ops.groupmm, name).default


def with_gradients(backward: _Function, save: _Function | None = None) -> _Autograd:
    return lambda name: torch.library.register_autograd(
        _operator(name), backward, setup_context=save
    )


def when_differentiated(instead: _Function) -> _Autograd:
    """Runs `instead` of the operator if an argument needs a gradient.

    A traced or exported program holds the operator, and may get such arguments only later.
    """

    def register(name: str) -> None:
        operator = _operator(name)

        def kernel(*arguments: Any) -> Any:
            if _pytorch.any_requires_grad(*arguments) and torch.is_grad_enabled():
                return instead(*arguments)
            with _pytorch.below_autograd():
                return operator(*arguments)

        torch.library.impl(f"groupmm::{name}", "Autograd", kernel)

    return register


def define(
    name: str,
    signature: str,
    real: _Function,
    fake: _Function,
    autograd: _Autograd | None,
    *tags: torch.Tag,
) -> Any:
    def kernel(*arguments: Any) -> Any:
        if _pytorch.has_dual_level():
            refuse_tangents(_tensors_in(arguments), may_be_dropped=True)
        return real(*arguments)

    torch.library.define(f"groupmm::{name}", signature, tags=[torch.Tag.pt2_compliant_tag, *tags])
    torch.library.impl(f"groupmm::{name}", "default", kernel)
    torch.library.register_fake(f"groupmm::{name}", fake)
    if autograd is not None:
        autograd(name)
    return _operator(name)


def keep_host_tables_out_of_graphs(operator: Any, uncaptured: Any, schema: Schema) -> None:
    """A CUDA graph would replay the values that a host table had when it was captured.

    So such a call on a device becomes `uncaptured`, which Inductor leaves out of its graphs.
    Functionalisation picks it, since every compiled program passes through that with its real
    devices, however it was traced, and so does its backward pass.
    """

    def functionalize(mode: Any, _: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        is_on_host = {tensor.device.type == "cpu" for tensor in _tensors_in(arguments)}
        may_change = True in is_on_host or schema.has_symbolic_table(arguments)
        chosen = uncaptured if False in is_on_host and may_change else operator
        return mode.__torch_dispatch__(chosen, types, arguments, keywords)

    torch.library.register_torch_dispatch(operator, _pytorch.FunctionalTensorMode, functionalize)


def _composite(name: str, signature: str, function: _Function) -> Any:
    torch.library.define(f"groupmm::{name}", signature)
    torch.library.impl(f"groupmm::{name}", "CompositeImplicitAutograd", function)
    return _operator(name)


def define_writer(name: str, arguments: str) -> _Function:
    """The caller of the operator `name`, which writes to the list that is its first argument.

    Inductor may copy what an operator writes to, as it does for inputs that share a buffer. In
    PyTorch 2.11 that copy reads the wrong memory unless the input begins its storage.
    """
    plain = _operator(name)

    def write_safely(out: list[Tensor], *rest: Any) -> None:
        if all(_pytorch.base_of(tensor).storage_offset() == 0 for tensor in out):
            plain(out, *rest)
            return
        copies = [_copy(tensor) for tensor in out]
        plain(copies, *rest)
        for tensor, copy in zip(out, copies, strict=True):
            tensor.copy_(copy)

    def written_copies(out: list[Tensor], *rest: Any) -> list[Tensor]:
        copies = [tensor.clone() for tensor in out]
        plain(copies, *rest)
        return copies

    def call(out: list[Tensor], *rest: Any) -> None:
        if torch.compiler.is_compiling():
            compiled(out, *rest)
        elif _pytorch.is_jit_tracing():
            for tensor, copy in zip(out, traced(out, *rest), strict=True):
                tensor.view_as(tensor).copy_(copy)  # an older view may pass for a leaf
        else:
            plain(out, *rest)

    # Dynamo cannot read a storage offset, but the compiler's next stage can, and it expands this.
    compiled = _composite(f"compiled_{name}", f"({arguments}) -> ()", write_safely)
    # TorchScript removes an operator that only writes to a list.
    functional = f"({arguments.replace('(a!)', '')}) -> Tensor[]"
    traced = _composite(f"traced_{name}", functional, written_copies)
    return call


def _contiguous(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


# As an operator, it is a copy that a compiler cannot remove.
_copy = define(
    "copy", "(Tensor tensor) -> Tensor", _contiguous, _contiguous, with_gradients(lambda _, dy: dy)
)
