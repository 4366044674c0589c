"""A call of `segment_mm` or `lora`, and the weights and tables that it holds."""

from collections.abc import Sequence, Sized
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._errors import ArgumentTypeError, ArgumentValueError
from ._call import Options, as_list, check_length, stack_shape, transposed

STACK, POINTERS = -1, -2
LAYOUT_LEN = 6
# The expand of a `lora` with gradients has two kinds of its own, which both run as "k". The
# first's f32 result is added to a 16-bit `y`, so its gradient loses nothing in that type. The
# second rounds an f32 `x` to f16 itself, so that the gradient of `x` keeps the range of f32.
INTO_16_BITS, FROM_F32 = "k_into_16_bits", "k_from_f32"


class Segmented(NamedTuple):
    # "lora", or the dimension that a rank limits: "n" or "k".
    kind: str
    x: Tensor
    # The tensors of one operand, or for "lora" of each output's `lora_a` and `lora_b` in turn.
    weights: list[Tensor]
    # Six integers for each operand: a list's length, STACK or POINTERS, and then the offset, shape
    # and strides of pointers.
    layouts: list[int]
    offs: Tensor | None = None
    ids: Tensor | None = None
    ranks: Tensor | None = None
    scales: Tensor | None = None
    out: Any = None
    out_dtype: torch.dtype | None = None
    options: Options = Options()


@dataclass(frozen=True)
class WeightPointers:
    """Adapters that are separate allocations, each a matrix of `shape` [K, N] in the type of `x`.

    `addresses` holds a 64-bit address for each, on the host or the device. A matrix begins `offset`
    elements further on, and `strides` count elements too. Nothing checks that the memory is there:
    the part within its rank of each matrix that a row uses must be, and stay unchanged, until
    the call and its backward pass have run. No output may overlap it.
    """

    addresses: Tensor | Sequence[int]
    shape: tuple[int, int]
    strides: tuple[int, int]
    _: KW_ONLY
    offset: int = 0

    def __post_init__(self) -> None:
        check_length("shape", self.shape)
        check_length("strides", self.strides)
        if len(self.shape) != 2 or len(self.strides) != 2:
            raise ArgumentValueError(
                "`shape` is {} and `strides` {}, but both must be pairs", self.shape, self.strides
            )


def as_table(name: str, values: Any, rows: Any = None) -> Any:
    """`rows` is the operand whose rows may each have a value."""
    if values is None or isinstance(values, Tensor):
        return values
    check_length(name, values, rows.shape[:-1].numel() if isinstance(rows, Tensor) else 0)
    try:
        kinds = {type(value) for value in values}
        if any(issubclass(kind, Tensor) for kind in kinds):
            return torch.stack(list(values))  # which keeps their gradients
        if kinds - {int, float} and any(isinstance(value, Sized) for value in values):
            raise TypeError("an entry is a sequence itself")
        table = torch.tensor(
            values, dtype=torch.float32 if name == "scales" else None, device="cpu"
        )
    except (TypeError, ValueError, RuntimeError) as error:
        rule = f"`{name}` must be a tensor or a sequence of numbers: {{}}"
        raise ArgumentTypeError(rule, error) from None
    return table if name == "scales" or table.numel() else table.long()


Weights: TypeAlias = Tensor | Sequence[Tensor] | WeightPointers


def packed(name: str, given: Any) -> tuple[list[Tensor], list[int]]:
    """One operand's `weights` and `layouts`. The native module names what is not weights."""
    if isinstance(given, WeightPointers):
        layout = [POINTERS, given.offset, *given.shape, *given.strides]
        return [as_table("addresses", given.addresses)], layout
    if isinstance(given := as_list(name, given), list):
        return given, [len(given), 0, 0, 0, 0, 0]
    return [given], [STACK, 0, 0, 0, 0, 0]


def unpacked(call: Segmented) -> list[Any]:
    """The `Weights` of each operand."""
    operands: list[Weights] = []
    rest = iter(call.weights)
    for first in range(0, len(call.layouts), LAYOUT_LEN):
        count, offset, k, n, k_stride, n_stride = call.layouts[first : first + LAYOUT_LEN]
        if count == POINTERS:
            operands.append(WeightPointers(next(rest), (k, n), (k_stride, n_stride), offset=offset))
        else:
            operands.append(next(rest) if count == STACK else [next(rest) for _ in range(count)])
    return operands


def with_weights(call: Segmented, operand: Weights, **changes: Any) -> Segmented:
    weights, layouts = packed("weights", operand)
    return call._replace(weights=weights, layouts=layouts, **changes)


def shape_of(weights: Any) -> Sequence[int]:
    """[S, K, N]"""
    if isinstance(weights, WeightPointers):
        addresses: Any = weights.addresses
        return addresses.shape[0], *weights.shape
    return stack_shape(weights)


def turned(weights: Any) -> Weights:
    if isinstance(weights, WeightPointers):
        shape, strides = weights.shape[::-1], weights.strides[::-1]
        return WeightPointers(weights.addresses, shape, strides, offset=weights.offset)
    return transposed(weights)
