"""A call on segments as the native module takes it, and as an operator's arguments."""

from collections.abc import Sequence, Sized
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias, cast

import torch
from torch import Tensor

from ._call import (
    Operand,
    Output,
    Settings,
    as_list,
    check_length,
    refuse_tensor,
    tensors_of,
    transposed,
)

# addresses, offset, shape, strides
Pointers: TypeAlias = tuple[Tensor, int, Sequence[int], Sequence[int]]
Weights: TypeAlias = Operand | Pointers
# offs, ids, ranks, scales
Tables: TypeAlias = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]
# The kind is "lora", or the dimension that a rank limits. `lora` has two weights for each output.
SegmentCall: TypeAlias = tuple[
    Literal["n", "k", "lora"], Tensor, list[Weights], Tables, Output, Settings
]

# An operator gets six integers for each operand. The first is a list's length, or one of these.
_STACK, _POINTERS = -1, -2
# An operator has two more kinds, for the expand of a `lora` with gradients. Both run as "k". The
# first's f32 result is added to a 16-bit `y`, so its gradient loses nothing in that type. The
# second rounds an f32 `x` to f16 itself, so that the gradient of `x` keeps the range of f32.
INTO_16_BITS, FROM_F32 = "k_into_16_bits", "k_from_f32"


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
            raise ValueError(
                f"`shape` is {self.shape} and `strides` {self.strides}, but both must be pairs"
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
        raise TypeError(f"`{name}` must be a tensor or a sequence of numbers: {error}") from None
    return table if name == "scales" or table.numel() else table.long()


def as_weights(name: str, given: Any) -> Weights:
    """The native module names anything that is not weights."""
    if isinstance(given, WeightPointers):
        return as_table("addresses", given.addresses), given.offset, given.shape, given.strides
    return as_list(name, given)  # type: ignore[no-any-return]


def tensors_in(weights: Weights) -> list[Tensor]:
    return [weights[0]] if isinstance(weights, tuple) else tensors_of(weights)


def shape_of(weights: Weights) -> Sequence[int]:
    """[S, K, N]"""
    if isinstance(weights, tuple):
        return weights[0].shape[0], *weights[2]
    if isinstance(weights, Tensor):
        return weights.shape
    return len(weights), *(weights[0].shape if weights else (0, 0))


def turned(weights: Weights) -> Weights:
    if isinstance(weights, tuple):
        addresses, offset, shape, strides = weights
        return addresses, offset, shape[::-1], strides[::-1]
    return transposed(weights)


def to_arguments(call: SegmentCall) -> tuple[Any, ...]:
    kind, x, operands, tables, (_, out_dtype), settings = call
    refuse_tensor("alpha", settings[0])
    layouts: list[int] = []
    for weights in operands:
        if isinstance(weights, tuple):
            layouts += [_POINTERS, weights[1], *weights[2], *weights[3]]
        else:
            layouts += [len(weights) if isinstance(weights, list) else _STACK, 0, 0, 0, 0, 0]
    tensors = [tensor for weights in operands for tensor in tensors_in(weights)]
    return x, tensors, *tables, layouts, kind, out_dtype, *settings


def to_call(arguments: tuple[Any, ...], outputs: list[Tensor]) -> SegmentCall:
    x, tensors, offs, ids, ranks, scales, layouts, kind, out_dtype = arguments[:9]
    x = x.half() if kind == FROM_F32 else x
    kind = "k" if kind in (INTO_16_BITS, FROM_F32) else kind
    rest = iter(tensors)
    operands: list[Weights] = []
    for first in range(0, len(layouts), 6):
        count, offset, *numbers = layouts[first : first + 6]
        if count == _POINTERS:
            operands.append((next(rest), offset, numbers[:2], numbers[2:]))
        else:
            operands.append(next(rest) if count == _STACK else [next(rest) for _ in range(count)])
    out = list(outputs) if kind == "lora" else next(iter(outputs), None)
    call = kind, x, operands, (offs, ids, ranks, scales), (out, out_dtype), arguments[9:]
    return cast(SegmentCall, call)
