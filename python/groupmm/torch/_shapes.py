"""The results of a call whose tensors have no data, and perhaps symbolic shapes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .. import _native
from ._call import Call, Operand, kind_of, mapped, matrix_shape, tensors_of


def _stack_shape(operand: Operand) -> Sequence[int]:
    if isinstance(operand, Tensor):
        return operand.shape
    return (len(operand), *(matrix_shape(operand[0].shape) if operand else (0, 0)))


def _result_shapes(call: Call) -> list[Sequence[int]]:
    a: Any
    b: Any
    kind, (a, b, offs, sizes, _) = kind_of(call), call[1]
    cuts: Any = sizes if offs is None else offs
    groups = None if cuts is None else cuts.shape[0] if isinstance(cuts, Tensor) else len(cuts)
    if kind == "list":
        return [(*left.shape[:-1], right.shape[-1]) for left, right in zip(a, b, strict=True)]
    if kind == "column_sums" and isinstance(a, list):
        return [entry.shape[-1:] for entry in a]
    if kind == "column_sums":
        return [(a.shape[0] if groups is None else groups, a.shape[-1])]
    left, width = _stack_shape(a), _stack_shape(b)[-1]
    if kind == "rows" or groups is None:
        return [(*left[:-1], width)]
    if kind == "columns":
        return [(left[-2], width)]
    return [(groups, left[-1 if kind == "wgrad" else 0], width)]


def _check(call: Call) -> None:
    """Has the core refuse what it would on a device. Symbolic lengths wait for the real call."""
    form, operands, output, settings = call
    lengths: list[Any] = [settings[-1]]
    for operand in operands:
        for entry in tensors_of(operand):  # type: ignore[arg-type]
            lengths += entry.shape if isinstance(entry, Tensor) else [entry]
    if any(isinstance(length, torch.SymInt) for length in lengths):
        return

    def stand_in(tensor: Tensor) -> Tensor:
        return torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)

    with _disable_current_modes():
        a, b, offs, sizes, bias = (mapped(stand_in, operand) for operand in operands)
        _native.check((form, (a, b, offs, sizes, bias), output, settings))


def empty_results(call: Call) -> list[Tensor]:
    _, (a, b, _, _, bias), (out, out_dtype), _ = call
    first, *others = (tensor for operand in (a, b, bias, out) for tensor in tensors_of(operand))
    for other in others:
        if other.device != first.device:
            raise ValueError(f"one operand is on {first.device}, but another is on {other.device}")
    _check(call)
    return [first.new_empty(shape, dtype=out_dtype) for shape in _result_shapes(call)]
