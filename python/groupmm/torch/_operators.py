"""A call as a PyTorch operator, which is how compilers, modes and tensor subclasses see it.

Every form shares one schema, in which each operand is a list of tensors, and one bit of `lists`
says whether it is really a list.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _native
from ._call import Call, tensors_of
from ._shapes import empty_results

_ARGUMENTS = (
    "Tensor[] a, Tensor[] b, Tensor[] bias, Tensor? offs, Tensor? sizes, SymInt[]? host_offs, "
    "SymInt[]? host_sizes, str form, int lists, ScalarType? out_dtype, float alpha, "
    "bool accumulate, bool keep_tail, bool batch_invariant, bool? allow_tf32, int? max_sms, "
    "SymInt? rows_hint"
)


def to_arguments(call: Call) -> tuple[Any, ...]:
    """Those of `multiply`. `multiply_into` takes the tensors of `out` before them."""
    form, (a, b, offs, sizes, bias), (out, out_dtype), settings = call
    tensors = [cuts if isinstance(cuts, Tensor) else None for cuts in (offs, sizes)]
    hosts = [
        None if cuts is None or isinstance(cuts, Tensor) else [*cuts] for cuts in (offs, sizes)
    ]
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


def _multiply_into(out: list[Tensor], *arguments: Any) -> None:
    _native.multiply(to_call(arguments, out))
    torch.autograd.graph.increment_version(out)


def _multiply_into_fake(out: list[Tensor], *arguments: Any) -> None:
    empty_results(to_call(arguments, out))


for _name, _schema, _real, _fake in (
    ("multiply", f"({_ARGUMENTS}) -> Tensor[]", _multiply, _multiply_fake),
    (
        "multiply_into",
        f"(Tensor(a!)[] out, {_ARGUMENTS}) -> ()",
        _multiply_into,
        _multiply_into_fake,
    ),
):
    torch.library.define(f"groupmm::{_name}", _schema, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(f"groupmm::{_name}", "default", _real)
    torch.library.register_fake(f"groupmm::{_name}", _fake)


def multiply(call: Call) -> Any:
    form, (a, *_), (out, _), _ = call
    if out is not None:
        torch.ops.groupmm.multiply_into.default(tensors_of(out), *to_arguments(call))
        return out
    results = torch.ops.groupmm.multiply.default(*to_arguments(call))
    is_list = form == "list_mm" or (form == "column_sums" and isinstance(a, list))
    return results if is_list else results[0]
