"""A call as a PyTorch operator, which is how compilers, modes and tensor subclasses see it.

Every form shares one schema, in which each operand is a list of tensors, and one bit of `lists`
says whether it is really a list.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from .. import _native
from ._call import Call, check_length, refuse_tensor, tensors_of
from ._refusals import refuse_dropped_tangents, refuse_out
from ._shapes import empty_results

_Function: TypeAlias = Callable[..., Any]
# Registers how autograd treats the operator of that name.
_Autograd: TypeAlias = Callable[[str], None]

SETTINGS = (
    "float alpha, bool accumulate, bool keep_tail, bool batch_invariant, bool? allow_tf32, "
    "int? max_sms, SymInt? rows_hint"
)
ARGUMENTS = (
    "Tensor[] a, Tensor[] b, Tensor[] bias, Tensor? offs, Tensor? sizes, SymInt[]? host_offs, "
    f"SymInt[]? host_sizes, str form, int lists, ScalarType? out_dtype, {SETTINGS}"
)


def _host_list(name: str, cuts: Any) -> list[int] | None:
    if cuts is None or isinstance(cuts, Tensor):
        return None
    check_length(name, cuts)
    return [*cuts]


def to_arguments(call: Call) -> tuple[Any, ...]:
    """Those of `multiply`. `multiply_into` takes the tensors of `out` before them."""
    form, (a, b, offs, sizes, bias), (out, out_dtype), settings = call
    tensors = [cuts if isinstance(cuts, Tensor) else None for cuts in (offs, sizes)]
    hosts = _host_list("offs", offs), _host_list("sizes", sizes)
    refuse_tensor("alpha", settings[0])
    lists = sum(1 << bit for bit, x in enumerate((a, b, bias, out)) if isinstance(x, list))
    operands = tensors_of(a), tensors_of(b), tensors_of(bias)
    return *operands, *tensors, *hosts, form, lists, out_dtype, *settings


def to_call(arguments: tuple[Any, ...], outputs: list[Tensor]) -> Call:
    offs, sizes, host_offs, host_sizes, form, lists, out_dtype = arguments[3:10]
    operands: list[Any] = [
        list(tensors) if lists >> bit & 1 else next(iter(tensors), None)
        for bit, tensors in enumerate((*arguments[:3], outputs))
    ]
    a, b, bias, out = operands
    offs, sizes = host_offs if offs is None else offs, host_sizes if sizes is None else sizes
    return form, (a, b, offs, sizes, bias), (out, out_dtype), arguments[10:]


def _multiply(*arguments: Any) -> list[Tensor]:
    return tensors_of(_native.multiply(to_call(arguments, [])))


def _multiply_fake(*arguments: Any) -> list[Tensor]:
    return empty_results(to_call(arguments, []))


def _real_into(out: list[Tensor], *arguments: Any) -> None:
    _native.multiply(to_call(arguments, out))


def _fake_into(out: list[Tensor], *arguments: Any) -> None:
    empty_results(to_call(arguments, out))


def _copy(tensor: Tensor) -> Tensor:
    """As an operator, it is a copy that a compiler cannot remove."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _tensors_in(arguments: Sequence[Any]) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]


def with_gradients(backward: _Function, save: _Function | None = None) -> _Autograd:
    return lambda name: torch.library.register_autograd(name, backward, setup_context=save)


def when_differentiated(instead: _Function) -> _Autograd:
    """Runs `instead` of the operator if an argument needs a gradient.

    A traced or exported program holds the operator, and may get such arguments only later.
    """

    def register(name: str) -> None:
        operator = getattr(torch.ops.groupmm, name.partition("::")[2]).default

        def kernel(*arguments: Any) -> Any:
            if torch._C._any_requires_grad(*arguments) and torch.is_grad_enabled():
                return instead(*arguments)
            with torch._C._AutoDispatchBelowAutograd():
                return operator(*arguments)

        torch.library.impl(name, "Autograd", kernel)

    return register


def _register(
    name: str, schema: str, real: _Function, fake: _Function, autograd: _Autograd | None, *tags: Any
) -> Any:
    def kernel(*arguments: Any) -> Any:
        if forward_ad._current_level >= 0:
            refuse_dropped_tangents(_tensors_in(arguments))
        return real(*arguments)

    torch.library.define(f"groupmm::{name}", schema, tags=[torch.Tag.pt2_compliant_tag, *tags])
    torch.library.impl(f"groupmm::{name}", "default", kernel)
    torch.library.register_fake(f"groupmm::{name}", fake)
    if autograd is not None:
        autograd(f"groupmm::{name}")
    return getattr(torch.ops.groupmm, name).default


def _reads_the_host(operator: Any, arguments: Sequence[Any]) -> bool:
    """Whether a call on a device has a table on the host whose values may change."""
    is_on_host = {tensor.device.type == "cpu" for tensor in _tensors_in(arguments)}
    named = zip(operator._schema.arguments, arguments, strict=True)
    listed = tree_leaves([value for given, value in named if given.name.startswith("host_")])
    is_symbolic = any(isinstance(value, torch.SymInt) for value in listed)
    return False in is_on_host and (True in is_on_host or is_symbolic)


def define(
    name: str,
    schema: str,
    real: _Function,
    fake: _Function,
    autograd: _Autograd | None = None,
    *,
    has_tables: bool = False,
) -> None:
    """A CUDA graph would replay the values that a host table had when it was captured.

    So an operator that `has_tables` gets a second name, which Inductor leaves out of its graphs.
    Functionalisation picks that one, since every compiled program passes through it with its real
    devices, however it was traced, and so does its backward pass.
    """
    operator = _register(name, schema, real, fake, autograd)
    if not has_tables:
        return
    unsafe = torch.Tag.cudagraph_unsafe
    uncaptured = _register(f"{name}_with_host_tables", schema, real, fake, autograd, unsafe)

    def functionalize(mode: Any, _: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        chosen = uncaptured if _reads_the_host(operator, arguments) else operator
        return mode.__torch_dispatch__(chosen, types, arguments, keywords)

    torch.library.register_torch_dispatch(operator, FunctionalTensorMode, functionalize)


def _composite(name: str, schema: str, function: _Function) -> Any:
    torch.library.define(f"groupmm::{name}", schema)
    torch.library.impl(f"groupmm::{name}", "CompositeImplicitAutograd", function)
    return getattr(torch.ops.groupmm, name).default


def define_writing(
    name: str,
    arguments: str,
    real: _Function,
    fake: _Function,
    differentiated: _Function = refuse_out,
    *,
    has_tables: bool = False,
) -> _Function:
    """An operator that writes to a list of tensors before its `arguments`. Returns its caller.

    Inductor may copy what an operator writes to, as it does for inputs that share a buffer. In
    PyTorch 2.11 that copy reads the wrong memory unless the input begins its storage.
    """

    def write(out: list[Tensor], *rest: Any) -> None:
        real(out, *rest)
        torch.autograd.graph.increment_version(out)

    def write_safely(out: list[Tensor], *rest: Any) -> None:
        if all((x if x._base is None else x._base).storage_offset() == 0 for x in out):
            plain(out, *rest)
            return
        copies = [torch.ops.groupmm.copy.default(tensor) for tensor in out]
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
        elif torch._C._is_tracing():
            for tensor, copy in zip(out, traced(out, *rest), strict=True):
                tensor.view_as(tensor).copy_(copy)  # an older view may pass for a leaf
        else:
            plain(out, *rest)

    schema = f"(Tensor(a!)[] out, {arguments}) -> ()"
    # Functionalisation fails on a writing operator that has an argument named `mode`.
    renamed = schema.replace(" mode,", " form,")
    define(name, renamed, write, fake, when_differentiated(differentiated), has_tables=has_tables)
    plain = getattr(torch.ops.groupmm, name).default
    # Dynamo cannot read a storage offset, but the compiler's next stage can, and it expands this.
    compiled = _composite(f"compiled_{name}", schema, write_safely)
    # TorchScript removes an operator that only writes to a list.
    traced = _composite(
        f"traced_{name}", f"(Tensor[] out, {arguments}) -> Tensor[]", written_copies
    )
    return call


def define_multiply(autograd: _Autograd) -> None:
    define(
        "multiply",
        f"({ARGUMENTS}) -> Tensor[]",
        _multiply,
        _multiply_fake,
        autograd,
        has_tables=True,
    )


define("copy", "(Tensor tensor) -> Tensor", _copy, _copy, with_gradients(lambda _, grad: grad))
_multiply_into = define_writing("multiply_into", ARGUMENTS, _real_into, _fake_into, has_tables=True)


def multiply(call: Call) -> Any:
    form, (a, *_), (out, _), _ = call
    if out is not None:
        _multiply_into(tensors_of(out), *to_arguments(call))
        return out
    results = torch.ops.groupmm.multiply.default(*to_arguments(call))
    is_list = form == "list_mm" or (form == "column_sums" and isinstance(a, list))
    return results if is_list else results[0]
