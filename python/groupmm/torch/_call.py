"""What calls are made of. A call is a named tuple, which the native module reads by field."""

import math
from collections.abc import Callable, Sequence, Sized
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._errors import ArgumentTypeError, ArgumentValueError
from .._native import MAX_DIMENSION, MAX_GROUPS
from ._packed import Packed

Operand: TypeAlias = Tensor | list[Tensor]
Integers: TypeAlias = Tensor | Sequence[int] | None
# Exported programs hold these strings. The last is the bias gradient.
Form: TypeAlias = Literal["grouped_mm", "grouped_wgrad", "list_mm", "column_sums"]
Kind: TypeAlias = Literal["rows", "columns", "k", "wgrad", "batched", "list", "bias_gradient"]

SEQUENCES = (list, tuple, torch.nn.ParameterList)


class Options(NamedTuple):
    alpha: float = 1.0
    accumulate: bool = False
    keep_tail: bool = False
    batch_invariant: bool = False
    allow_tf32: bool | None = None
    max_sms: int | None = None
    rows_hint: int | None = None


OPTIONS_SCHEMA = (
    "float alpha, bool accumulate, bool keep_tail, bool batch_invariant, bool? allow_tf32, "
    "int? max_sms, SymInt? rows_hint"
)


class Gemm(NamedTuple):
    """A grouped GEMM of any form. Its operands are unchecked until the core has seen them."""

    form: Form
    a: Any
    b: Any
    offs: Integers = None
    sizes: Integers = None
    bias: Any = None
    out: Any = None
    out_dtype: torch.dtype | None = None
    options: Options = Options()
    scale_a: Tensor | None = None
    scale_b: Tensor | None = None
    scaling: str | None = None


def kind_of(call: Gemm) -> Kind:
    """What the core takes a valid call for, which may depend on its ranks."""
    if call.form == "column_sums":
        return "bias_gradient"
    if call.form == "grouped_wgrad":
        return "wgrad"
    if call.offs is None and call.sizes is None:
        return "list" if call.form == "list_mm" else "batched"
    if call.sizes is not None or isinstance(call.b, list) or call.b.dim() != 2:
        return "rows"
    return "k" if isinstance(call.a, Tensor) and call.a.dim() == 2 else "columns"


def plain_operand(call: Gemm) -> Any:
    """The first operand that is not quantised, whose type the GEMM has."""
    return call.b if isinstance(call.a, Packed) else call.a


def check_length(name: str, values: Any, rows: int = 0) -> None:
    """Comes before anything walks or copies a sequence, which may be huge, or endless."""
    if not isinstance(values, Sized):
        kind = type(values).__name__
        raise ArgumentTypeError(f"`{name}` must be a tensor or a sequence, not a {{}}", kind)
    try:
        length = len(values)
    except OverflowError:
        raise ArgumentValueError(
            f"`{name}` has too many entries to count, past any limit"
        ) from None
    if length > MAX_GROUPS and (length != rows or rows > MAX_DIMENSION):
        others = f", or one for each of up to 2^30 rows, and `x` has {rows}" if rows else ""
        raise ArgumentValueError(
            f"`{name}` has {length} entries; the limit is {MAX_GROUPS} (2^20){others}"
        )


def require_tensors(**given: Any) -> None:
    for name, value in given.items():
        if not isinstance(value, Tensor):
            kind = type(value).__name__
            raise ArgumentTypeError(f"`{name}` is a {{}}, but must be a tensor", kind)


def as_list(name: str, operand: Any) -> Any:
    """Makes a sequence of tensors a list. The native module names anything else."""
    if not isinstance(operand, SEQUENCES):
        return operand
    if len(operand) > MAX_GROUPS:
        check_length(name, operand)
    return list(operand)


def tensors_of(operand: Operand | Packed | None) -> list[Tensor]:
    if isinstance(operand, list):
        return operand
    if isinstance(operand, Packed):
        return operand.tensors
    return [] if operand is None else [operand]


def mapped(convert: Callable[[Tensor], Any], operand: Any) -> Any:
    """Converts a tensor, or each in a list. Anything else is left for the native module to name."""
    if isinstance(operand, list):
        return [convert(entry) if isinstance(entry, Tensor) else entry for entry in operand]
    return convert(operand) if isinstance(operand, Tensor) else operand


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """Rows x last dimension."""
    return math.prod(shape[:-1]), shape[-1]


def stack_shape(operand: Operand | Packed) -> Sequence[int]:
    if not isinstance(operand, list):
        return operand.shape
    return (len(operand), *(matrix_shape(operand[0].shape) if operand else (0, 0)))


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(matrix_shape(tensor.shape))


def transposed(operand: Operand) -> Operand:
    if not isinstance(operand, list):
        return operand.mT
    return [as_matrix(entry).t() for entry in operand]
