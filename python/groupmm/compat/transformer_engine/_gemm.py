"""`general_grouped_gemm`: the GEMMs of two lists."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from ... import UnsupportedOptionError, rename_operands
from ..._pytorch import foreach_copy_
from ...torch import explain, list_mm
from ._launch import launch, launch_bias_gradient

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# The members of Transformer Engine's `DType`.
_DTYPES = {"kFloat32": torch.float32, "kFloat16": torch.float16, "kBFloat16": torch.bfloat16}


def _taking_older_calls(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Before 2.12, `out_dtype` came fourth. Before 2.10, `workspaces` followed it."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> _Result:
        keywords.pop("workspaces", None)  # the workspace comes from PyTorch
        if len(arguments) > 3 and isinstance(arguments[3], torch.dtype):
            has_workspaces = len(arguments) > 4 and not isinstance(arguments[4], str)
            arguments = *arguments[:3], None, arguments[3], *arguments[4 + has_workspaces :]
        return function(*arguments, **keywords)

    return call


def _listed(name: str, tensors: Any, length: int | None = None) -> list[Tensor]:
    if not isinstance(tensors, Sequence | torch.nn.ParameterList):
        raise TypeError(f"`{name}` is a {type(tensors).__name__}, but must be a list of tensors")
    if length is not None and len(tensors) != length:
        raise ValueError(f"`{name}` has {len(tensors)} tensors, but must have {length}")
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor) or tensor.dim() == 0:
            raise TypeError(f"`{name}[{index}]` must be a tensor that has a dimension")
    return list(tensors)


def _operand(tensor: Tensor, letter: str) -> Tensor:
    matrix = tensor if tensor.dim() == 2 else tensor.unsqueeze(0).flatten(0, -2)
    return matrix.T if letter == "T" else matrix


def _matrix_view(index: int, out: Tensor) -> Tensor:
    """A copy would lose the result, and so would the values that a quantized tensor hands out."""
    if hasattr(out, "quantize_"):
        raise UnsupportedOptionError(
            f"`out[{index}]` is a {type(out).__name__}, but output is not quantized"
        )
    try:
        return out if out.dim() == 2 else out.view(out.shape[:-1].numel(), out.shape[-1])
    except RuntimeError:
        raise ValueError(
            f"the leading dimensions of `out[{index}]` have no single stride"
        ) from None


def _outputs(out: list[Tensor], row_counts: list[int] | None) -> list[Tensor]:
    """A matrix for each group. `row_counts` divides a single output."""
    matrices = [_matrix_view(index, tensor) for index, tensor in enumerate(out)]
    if row_counts is None:
        return matrices
    if min(row_counts) < 0 or sum(row_counts) > len(matrices[0]):
        raise ValueError(
            f"`m_splits` is {row_counts}, but must be counts within the {len(matrices[0])} rows of "
            "`out[0]`"
        )
    return list(matrices[0][: sum(row_counts)].split_with_sizes(row_counts))


def _row_counts(m_splits: Any, lefts: list[Tensor]) -> list[int]:
    if m_splits is None or (isinstance(m_splits, Tensor) and not m_splits.is_cpu):
        return [len(left) for left in lefts]  # the same numbers, without a wait
    if len(m_splits) != len(lefts):
        raise ValueError(f"`m_splits` has {len(m_splits)} sizes, but `A` has {len(lefts)} tensors")
    return m_splits.tolist() if isinstance(m_splits, Tensor) else list(m_splits)


def _refuse_options(
    quantization_params: Any, layout: str, gelu: bool, grad: bool, accumulate: bool, use_bias: bool
) -> None:
    if layout not in ("TN", "NN", "NT"):
        raise UnsupportedOptionError("`layout` is {}, but must be TN, NN or NT", repr(layout))
    if any(quantizer is not None for quantizer in quantization_params or ()):
        raise UnsupportedOptionError(
            "`quantization_params` must all be None: output is not quantized"
        )
    if gelu and (grad or accumulate):
        other = "grad" if grad else "accumulate"
        raise UnsupportedOptionError(f"`gelu` together with `{other}` is not supported")
    if use_bias and grad and layout != "NT":
        raise UnsupportedOptionError(f"`use_bias` with `grad` needs `layout` NT, not {layout}")


def _multiply_with_gelu(
    lefts: list[Tensor], rights: list[Tensor], bias: list[Tensor] | None, outputs: list[Tensor]
) -> list[Tensor]:
    """Returns the inputs of GELU. It sees them in f32, so that its result is rounded once."""
    lengths = [output.numel() for output in outputs]

    def views(flat: Tensor) -> list[Tensor]:
        return [
            x.view(like.shape)
            for x, like in zip(flat.split_with_sizes(lengths), outputs, strict=True)
        ]

    # This refuses a bad `out`, which the GEMM itself never sees.
    explain(lefts, rights, bias=bias, out=outputs, function=list_mm)
    exact = outputs[0].new_empty(sum(lengths), dtype=torch.float32)
    launch(list_mm, lefts, rights, bias=bias, out=views(exact))
    foreach_copy_(outputs, views(functional.gelu(exact, approximate="tanh")))
    return views(exact.to(outputs[0].dtype))


@_taking_older_calls
@torch.no_grad()
def general_grouped_gemm(
    A: Sequence[Tensor],
    B: Sequence[Tensor],
    out: Sequence[Tensor],
    quantization_params: Sequence[None] | None = None,
    out_dtype: torch.dtype | None = None,
    layout: str = "TN",
    m_splits: Tensor | Sequence[int] | None = None,
    gelu: bool = False,
    grad: bool = False,
    accumulate: bool = False,
    bias: Sequence[Tensor] | None = None,
    use_bias: bool = False,
    use_split_accumulator: bool = False,
    D_dtype: Any = None,
    single_output: bool = False,
) -> tuple[Sequence[Tensor], list[Tensor], list[Tensor]]:
    """`out[i] = op(B[i]) @ op(A[i])`, where `layout` has a letter for A and then one for B.

    It returns `out`, the biases or their gradients, and GELU's inputs. Those that are not in use
    are empty tensors. As in Transformer Engine, the result has the type of `out` whatever
    `out_dtype` says, and accumulators are f32 whatever `use_split_accumulator` says.
    """
    _refuse_options(quantization_params, layout, gelu, grad, accumulate, use_bias)
    groups = len(_listed("A", A))
    rights = [_operand(x, layout[0]) for x in A]
    lefts = [_operand(x, layout[1]) for x in _listed("B", B, groups)]
    if groups == 0:
        return out, [], []
    tensors = _listed("out", out, 1 if single_output else groups)
    dtype = tensors[0].dtype
    if D_dtype is not None and _DTYPES.get(getattr(D_dtype, "name", ""), D_dtype) != dtype:
        raise UnsupportedOptionError(
            f"`D_dtype` is {D_dtype}, but must match `out`, which is {dtype}"
        )
    outputs = _outputs(tensors, _row_counts(m_splits, lefts) if single_output else None)
    added = _listed("bias", bias, groups) if use_bias and not grad else None

    # An empty operand may have any shape, and gives zeros even with a bias.
    for group, (left, right, output) in enumerate(zip(lefts, rights, outputs, strict=True)):
        if left.numel() == 0 or right.numel() == 0:
            rows, columns = output.shape
            lefts[group], rights[group] = left.new_empty(rows, 0), right.new_empty(0, columns)
            if added:
                added[group] = (added[group].new_zeros if rows else added[group].new_empty)(columns)

    biases = gelu_inputs = [tensors[0].new_empty(0)] * groups
    with rename_operands(mats_a="op(B)", mats_b="op(A)"):
        if gelu:
            gelu_inputs = _multiply_with_gelu(lefts, rights, added, outputs)
        else:
            launch(list_mm, lefts, rights, bias=added, out=outputs, accumulate=accumulate)
    if gelu and single_output:
        gelu_inputs = [torch.cat(gelu_inputs)]
    elif gelu:
        gelu_inputs = [x.view(like.shape) for x, like in zip(gelu_inputs, tensors, strict=True)]
    if use_bias and grad:
        biases = launch_bias_gradient([left.T for left in lefts], out_dtype=dtype)
    elif use_bias:
        biases = list(bias or ())
    return out, biases, gelu_inputs
