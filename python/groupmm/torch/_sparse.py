"""Block-sparse GEMMs. Their names say whether the result, `a` and `b` are sparse or dense.

Each gradient is one more such GEMM.
"""

from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor
from typing_extensions import Unpack

from .. import _native
from .._errors import ArgumentTypeError, ArgumentValueError
from .._pytorch import dense
from . import _overrides
from ._autocast import cast_operand, may_cast
from ._block_layout import BlockLayout
from ._call import Options, require_tensors
from ._op import Gradients, Op, refuse_out
from ._rounding import allows_tf32, rounded


class SparseGemm(NamedTuple):
    mode: str
    a: Any
    b: Any
    table: Tensor
    sizes: list[int]  # heads, rows, cols, block and blocks, before any transposing
    is_transposed: bool  # of the layout, and not of each block
    out_dtype: torch.dtype | None
    options: Options
    out: Tensor | None = None


def _result_shape(call: SparseGemm) -> tuple[int, ...]:
    """Of a valid call. For any other it gives something, and the core names the fault."""
    a, b, (heads, rows, cols, block, blocks) = call.a, call.b, call.sizes
    rows, cols = (cols, rows) if call.is_transposed else (rows, cols)
    batch = next((x.shape[:1] for x in (a, b) if x.dim() == 4), ())
    if call.mode == "sdd":
        return *batch, blocks, block, block
    leading = (*batch, heads) if batch else (b if call.mode == "dsd" else a).shape[:-2]
    if call.mode == "dsd":
        return *leading, rows * block, *b.shape[-1:]
    return *leading, *a.shape[-2:-1], cols * block


def _autocast(call: SparseGemm) -> SparseGemm:
    if call.out is not None or not may_cast(call.a, call.out_dtype):
        return call
    return call._replace(a=cast_operand(call.a), b=cast_operand(call.b))


def _save(ctx: Any, call: SparseGemm, _: Tensor) -> None:
    """Each operand is needed only for the other's gradient."""
    a, b, ctx.dtype = call.a, call.b, call.a.dtype
    ctx.layouts = [(x.shape, x.stride(-2) == 1 and x.stride(-1) != 1) for x in (a, b)]
    left, right = a if b.requires_grad else None, b if a.requires_grad else None
    _MULTIPLY.save_call(ctx, call._replace(a=left, b=right, out_dtype=None))


def _gradient(call: SparseGemm, shape: torch.Size, is_by_columns: bool) -> Tensor:
    """It has its input's layout, which autograd would otherwise copy it into."""
    if is_by_columns:
        result, left, right = tuple(call.mode)
        mode, is_transposed = result + right + left, not call.is_transposed
        call = call._replace(mode=mode, a=call.b.mT, b=call.a.mT, is_transposed=is_transposed)
    found: Tensor = _MULTIPLY.run(call)
    return (found.mT if is_by_columns else found).reshape(shape)


def _gradients(ctx: Any, wanted: list[str], dy: Tensor) -> Gradients:
    [call], dy = _MULTIPLY.saved_call(ctx), rounded(dense(dy), ctx.dtype)
    options, (result, left, right) = (
        allows_tf32(call.options, dy.dtype, ctx.dtype),
        tuple(call.mode),
    )

    def gemm(mode: str, a: Tensor, b: Tensor, transposes: bool) -> Any:
        is_transposed = call.is_transposed != transposes
        return call._replace(mode=mode, a=a, b=b, is_transposed=is_transposed, options=options)

    found: Gradients = {}
    if "a" in wanted:
        of_a = gemm(left + result + right, dy, call.b.to(dy.dtype).mT, right == "s")
        found["a"] = _gradient(of_a, *ctx.layouts[0])
    if "b" in wanted:
        of_b = gemm(right + left + result, call.a.to(dy.dtype).mT, dy, left == "s")
        found["b"] = _gradient(of_b, *ctx.layouts[1])
    return found


_MULTIPLY: Op = Op(
    name="sparse_multiply",
    call=SparseGemm,
    arguments=(
        "Tensor a, Tensor b, Tensor table, str mode, int[] sizes, bool is_transposed, "
        "ScalarType? out_dtype, float alpha, bool? allow_tf32, int? max_sms"
    ),
    into_arguments="bool accumulate, ",
    returns="Tensor",
    native=lambda call: _native.sparse_multiply(call, _result_shape(call)),
    results=lambda call: call.a.new_empty(_result_shape(call), dtype=call.out_dtype),
    take_over=lambda call: _overrides.refuse(f"`{call.mode}`", call.a, call.b),
    autocast=_autocast,
    inputs=("a", "b"),
    save=_save,
    backward=_gradients,
    differentiated=refuse_out,
)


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
        rule = "`layout` is a {}, but must be a BlockLayout; see `BlockLayout.from_mask`"
        raise ArgumentTypeError(rule, kind)
    if accumulate and out is None:
        raise ArgumentValueError("`accumulate` needs `out`")
    options = Options(alpha, accumulate, False, False, allow_tf32, max_sms)
    described = layout._table, layout._sizes, layout._is_transposed
    result: Tensor = _MULTIPLY(SparseGemm(mode, a, b, *described, out_dtype, options, out))
    return result


def _is_compressed(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.layout != torch.strided


def _as_heads(name: str, other: Tensor, sparse: Tensor, shares: bool = True) -> Tensor:
    """The batch dimensions of a BSR tensor are heads. A batch `shares` one that has none."""
    require_tensors(**{name: other})
    leading = sparse.shape[:-2]
    if other.dim() < 2 or ((leading or not shares) and other.shape[:-2] != leading):
        raise ArgumentValueError(
            f"`{name}` has shape {list(other.shape)}, but must be a matrix for each of the sparse "
            f"tensor's {list(leading)}"
        )
    batch = 1 if leading else other.shape[:-2].numel()
    return other.reshape(batch, leading.numel(), *other.shape[-2:])


def _with_compressed(mode: str, sparse: Tensor, other: Tensor, options: _Options) -> Tensor:
    layout = BlockLayout.from_sparse(sparse)
    heads = _as_heads("b" if mode == "dsd" else "a", other, sparse)
    blocks = sparse.values().flatten(0, -3).expand(len(heads), -1, -1, -1)
    operands = (blocks, heads) if mode == "dsd" else (heads, blocks)
    if (out := options.get("out")) is None:
        result = _run(mode, *operands, layout, **options)
        return result.view(*other.shape[:-2], *result.shape[-2:])
    options["out"] = out.view(_as_heads("out", out, sparse).shape)
    _run(mode, *operands, layout, **options)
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
        raise ArgumentValueError("`out` needs a BlockLayout, and receives its blocks")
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
