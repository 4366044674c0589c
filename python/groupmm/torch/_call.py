"""A call as the native module takes it: plain tuples, which cost the host least."""

import math
from collections.abc import Callable, Sequence, Sized
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

from .._native import MAX_DIMENSION, MAX_GROUPS

Operand: TypeAlias = Tensor | list[Tensor]
Cuts: TypeAlias = Tensor | Sequence[int] | None
Form: TypeAlias = Literal["grouped_mm", "grouped_wgrad", "list_mm", "column_sums"]
Kind: TypeAlias = Literal["rows", "columns", "depth", "wgrad", "batched", "list", "column_sums"]

# a, b, offs, sizes, bias
Operands: TypeAlias = tuple[Operand, Operand, Cuts, Cuts, Operand | None]
# out, out_dtype
Output: TypeAlias = tuple[Operand | None, torch.dtype | None]
# alpha, accumulate, keep_tail, batch_invariant, allow_tf32, max_sms, rows_hint
Settings: TypeAlias = tuple[float, bool, bool, bool, bool | None, int | None, int | None]
Call: TypeAlias = tuple[Form, Operands, Output, Settings]

PLAIN = Tensor, torch.nn.Parameter
SEQUENCES = (list, tuple, torch.nn.ParameterList)
_FACTORS = {"grouped_wgrad": ("x", "dy"), "list_mm": ("mats_a", "mats_b")}


def is_traced() -> bool:
    return bool(is_dynamo_compiling() or _len_torch_dispatch_stack() or _is_tracing())


def check_length(name: str, values: Any, rows: int = 0) -> None:
    """Comes before anything walks or copies a sequence, which may be huge, or endless."""
    if not isinstance(values, Sized):
        raise TypeError(f"`{name}` must be a tensor or a sequence, not a {type(values).__name__}")
    try:
        length = len(values)
    except OverflowError:
        raise ValueError(f"`{name}` has too many entries to count, past any limit") from None
    if length > MAX_GROUPS and (length != rows or rows > MAX_DIMENSION):
        limit = (
            f"{MAX_GROUPS} (2^20)"
            + f", or one for each of up to 2^30 rows, and `x` has {rows}" * bool(rows)
        )
        raise ValueError(f"`{name}` has {length} entries; the limit is {limit}")


def refuse_tensor(name: str, number: Any) -> None:
    """An operator's schema would read it, which waits for a GPU and loses its gradient."""
    if isinstance(number, Tensor):
        raise TypeError(f"`{name}` must be a number, not a tensor")


def as_list(name: str, operand: Any) -> Any:
    """Makes a sequence of tensors a list. The native module names anything else."""
    if not isinstance(operand, SEQUENCES):
        return operand
    if len(operand) > MAX_GROUPS:
        check_length(name, operand)
    return list(operand)


def listed(
    form: Form, operands: tuple[Any, ...], output: tuple[Any, Any], settings: Settings
) -> Call:
    (a, b, offs, sizes, bias), (out, out_dtype) = operands, output
    a_name, b_name = _FACTORS.get(form, ("mat_a", "mat_b"))
    operands = as_list(a_name, a), as_list(b_name, b), offs, sizes, as_list("bias", bias)
    return form, operands, (as_list("out", out), out_dtype), settings


def tensors_of(operand: Operand | None) -> list[Tensor]:
    if isinstance(operand, list):
        return operand
    return [] if operand is None else [operand]


def mapped(convert: Callable[[Tensor], Any], operand: Any) -> Any:
    """Converts a tensor, or each in a list. Anything else is left for the native module to name."""
    if isinstance(operand, list):
        return [convert(entry) if isinstance(entry, Tensor) else entry for entry in operand]
    return convert(operand) if isinstance(operand, Tensor) else operand


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """Rows x last dimension."""
    return math.prod(shape[:-1]), shape[-1]


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(matrix_shape(tensor.shape))


def transposed(operand: Operand) -> Operand:
    if isinstance(operand, Tensor):
        return operand.mT
    return [as_matrix(entry).t() for entry in operand]


def kind_of(call: Call) -> Kind:
    """What the core takes a valid call for, which may depend on its ranks."""
    form, (a, b, offs, sizes, _), _, _ = call
    if form == "column_sums":
        return form
    if form == "grouped_wgrad":
        return "wgrad"
    if offs is None and sizes is None:
        return "list" if form == "list_mm" else "batched"
    if sizes is not None or isinstance(b, list) or b.dim() != 2:
        return "rows"
    return "depth" if isinstance(a, Tensor) and a.dim() == 2 else "columns"
