"""A call as the native module takes it: plain tuples, which cost the host least."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

Operand: TypeAlias = Tensor | list[Tensor]
Cuts: TypeAlias = Tensor | Sequence[int] | None
Form: TypeAlias = Literal["grouped_mm", "grouped_wgrad", "list_mm", "column_sums"]

# a, b, offs, sizes, bias
Operands: TypeAlias = tuple[Operand, Operand, Cuts, Cuts, Operand | None]
# out, out_dtype
Output: TypeAlias = tuple[Operand | None, torch.dtype | None]
# alpha, accumulate, keep_tail, batch_invariant, allow_tf32, max_sms, rows_hint
Settings: TypeAlias = tuple[float, bool, bool, bool, bool | None, int | None, int | None]
Call: TypeAlias = tuple[Form, Operands, Output, Settings]

_SEQUENCES = (list, tuple, torch.nn.ParameterList)


def tensors_of(operand: Operand | None) -> list[Tensor]:
    if isinstance(operand, list):
        return operand
    return [] if operand is None else [operand]


def listed(
    form: Form, operands: tuple[Any, ...], output: tuple[Any, Any], settings: Settings
) -> Call:
    """Makes each sequence of tensors a list. The native module names anything else."""
    (a, b, offs, sizes, bias), (out, out_dtype) = operands, output
    a, b, bias, out = (list(x) if isinstance(x, _SEQUENCES) else x for x in (a, b, bias, out))
    return form, (a, b, offs, sizes, bias), (out, out_dtype), settings
