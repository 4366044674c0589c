"""Block-sparse products. Their names say whether the result, `a` and `b` are sparse or dense."""

from typing import Any, TypedDict

import torch
from torch import Tensor
from typing_extensions import Unpack

from . import _overrides
from ._autocast import cast_factor, compute_dtype
from ._block_layout import BlockLayout, require_tensors
from ._call import PLAIN
from ._sparse_dispatch import Call, multiply, multiply_into


class _Options(TypedDict, total=False):
    alpha: float
    out: Tensor | None
    out_dtype: torch.dtype | None
    accumulate: bool
    allow_tf32: bool | None
    max_sms: int | None


def _run(
    mode: str,
    a: Tensor,
    b: Tensor,
    layout: Any,
    *,
    alpha: float = 1.0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    accumulate: bool = False,
    allow_tf32: bool | None = None,
    max_sms: int | None = None,
) -> Tensor:
    require_tensors(a=a, b=b, out=a if out is None else out)
    if not isinstance(layout, BlockLayout):
        kind = type(layout).__name__
        raise TypeError(f"`layout` is a {kind}, but must be a BlockLayout; see its `from_mask`")
    if type(a) not in PLAIN or type(b) not in PLAIN:
        _overrides.refuse(f"`{mode}`", [a], [b])
    if out is None and out_dtype in (None, torch.float32, compute_dtype(a)):
        a, b = cast_factor(a), cast_factor(b)
    if out_dtype not in (None, *((a.dtype, torch.float32) if out is None else [out.dtype])):
        rule = f"f32 or the inputs' {a.dtype}" if out is None else f"that of `out`, {out.dtype}"
        raise TypeError(f"`out_dtype` is {out_dtype}, but must be {rule}")
    call = Call(mode, layout._sizes, layout._is_transposed, out_dtype, alpha, allow_tf32, max_sms)
    if out is not None:
        return multiply_into(out, accumulate, a, b, layout._table, call)
    if accumulate:
        raise ValueError("`accumulate` needs `out`")
    return multiply(a, b, layout._table, call)


def _is_compressed(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.layout != torch.strided


def _as_heads(name: str, dense: Tensor, sparse: Tensor, shares: bool = True) -> Tensor:
    """The batch dimensions of a BSR tensor are heads. A batch `shares` one that has none."""
    require_tensors(**{name: dense})
    leading = sparse.shape[:-2]
    if dense.dim() < 2 or ((leading or not shares) and dense.shape[:-2] != leading):
        raise ValueError(
            f"`{name}` has shape {list(dense.shape)}, but must be a matrix for each of the sparse "
            f"tensor's {list(leading)}"
        )
    batch = 1 if leading else dense.shape[:-2].numel()
    return dense.reshape(batch, leading.numel(), *dense.shape[-2:])


def _with_compressed(mode: str, sparse: Tensor, dense: Tensor, options: _Options) -> Tensor:
    layout = BlockLayout.from_sparse(sparse)
    heads = _as_heads("b" if mode == "dsd" else "a", dense, sparse)
    blocks = sparse.values().flatten(0, -3).expand(len(heads), -1, -1, -1)
    factors = (blocks, heads) if mode == "dsd" else (heads, blocks)
    if (out := options.get("out")) is None:
        result = _run(mode, *factors, layout, **options)
        return result.view(*dense.shape[:-2], *result.shape[-2:])
    options["out"] = out.view(_as_heads("out", out, sparse).shape)
    _run(mode, *factors, layout, **options)
    return out


def _indices(sparse: Tensor) -> tuple[Tensor, Tensor]:
    if sparse.layout == torch.sparse_bsr:
        return sparse.crow_indices(), sparse.col_indices()
    return sparse.ccol_indices(), sparse.row_indices()


def _pattern(sparse: Tensor) -> list[Any]:
    """Equal ones share their indices, which is known without reading them."""
    return [sparse.layout, *[(x.data_ptr(), x.shape, x.stride()) for x in _indices(sparse)]]


class _Compress(torch.autograd.Function):
    """The gradient of PyTorch's own constructor waits for a GPU."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, like: Tensor, layout: BlockLayout) -> Tensor:
        ctx.like, ctx.layout = like, layout
        return torch.sparse_compressed_tensor(
            *_indices(like), values, like.shape, layout=like.layout, check_invariants=False
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if grad.layout == ctx.like.layout and _pattern(grad) == _pattern(ctx.like):
            return grad.values(), None, None
        (heads, rows, cols), block = ctx.layout.shape, ctx.layout.block
        grid = grad.to_dense().reshape(heads, rows, block, cols, block).transpose(2, 3)
        return grid[ctx.layout.indices()].reshape(ctx.like.values().shape), None, None


def sdd(a: Tensor, b: Tensor, layout: BlockLayout | Tensor, **options: Unpack[_Options]) -> Tensor:
    """Those blocks of `a @ b` that the layout has: `[batch, blocks, block, block]`.

    A dense tensor is `[batch, heads, rows, cols]`, and may lack the first one or two of those. A
    sparse result then lacks the batch too. The options are `alpha`, `out`, `out_dtype`,
    `accumulate`, `allow_tf32` and `max_sms`.

    `layout` may be a BSR or BSC tensor, whose values are ignored. The result is then one too.
    """
    if not isinstance(layout, Tensor) or not _is_compressed(layout):
        return _run("sdd", a, b, layout, **options)
    if options.get("out") is not None:
        raise ValueError("`out` needs a BlockLayout, and receives its blocks")
    plan = BlockLayout.from_sparse(layout)
    a, b = _as_heads("a", a, layout, shares=False), _as_heads("b", b, layout, shares=False)
    values = _run("sdd", a, b, plan, **options).reshape(layout.values().shape)
    result: Tensor = _Compress.apply(values, layout.detach(), plan)  # type: ignore[no-untyped-call]
    return result


def dsd(
    a: Tensor, b: Tensor, layout: BlockLayout | None = None, **options: Unpack[_Options]
) -> Tensor:
    """Sparse `a` times dense `b`, as `sdd` describes them. An empty block row gives zeros.

    `a` is blocks with their `layout`, or a BSR or BSC tensor without one.
    """
    if layout is None and _is_compressed(a):
        return _with_compressed("dsd", a, b, options)
    return _run("dsd", a, b, layout, **options)


def dds(
    a: Tensor, b: Tensor, layout: BlockLayout | None = None, **options: Unpack[_Options]
) -> Tensor:
    """Dense `a` times sparse `b`, as in `dsd`. An empty block column gives zeros."""
    if layout is None and _is_compressed(b):
        return _with_compressed("dds", b, a, options)
    return _run("dds", a, b, layout, **options)
