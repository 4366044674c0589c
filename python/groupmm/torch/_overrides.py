"""Leaves a GEMM to a tensor subclass or a function mode that takes over `torch._grouped_mm`.

That is how torchao trains in FP8. A call that PyTorch's cannot express is refused, since running
it here would drop their numerics.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .. import _pytorch
from .._errors import UnsupportedOptionError
from .._pytorch import is_foreign
from . import _probe
from ._call import Gemm, as_matrix, kind_of, tensors_of
from ._packed import Packed

# The dimension that the offsets divide in `a`, in `b` and in the result.
_RAGGED = {"rows": (0, None, 0), "columns": (None, 1, 1), "k": (1, 0, None)}


def _modes() -> list[TorchFunctionMode]:
    return [mode for mode in _pytorch.function_modes() if is_foreign(type(mode))]


def _candidates(operands: list[Any]) -> list[str]:
    """The names of the subclasses and modes that may take a GEMM over."""
    kinds = {type(x) for x in operands}
    if kinds.issubset(_pytorch.PLAIN) and not _pytorch.count_function_modes():
        return []  # every call under autocast asks
    names = [kind.__name__ for kind in kinds if issubclass(kind, Tensor) and is_foreign(kind)]
    names += [type(mode).__name__ for mode in _modes()]
    return [] if names and not is_dynamo_compiling() and _probe.is_asking() else names


def _is_taken_over(a: Tensor, b: Tensor, has_offs: bool) -> Any:
    if is_dynamo_compiling():
        from ._probe_in_dynamo import is_taken_over

        return is_taken_over(a, b, has_offs, _modes())
    return _probe.is_taken_over(a, b, has_offs, _modes())


def _refusal(names: list[str], what: str, *values: str) -> UnsupportedOptionError:
    return UnsupportedOptionError(
        f"{{}} takes over `torch._grouped_mm`, which cannot express {what}; pass it to "
        "`grouped_mm()` as one tensor with `offs` or `sizes`, or unwrap it to multiply plainly",
        " or ".join(names),
        *values,
    )


def _one_of_each_type(operands: list[Any]) -> list[Tensor]:
    return list({type(x): x for x in operands if isinstance(x, Tensor) and x.dim() > 1}.values())


def refuse(what: str, left: Any, right: Any) -> None:
    """Raises an error that names `what` if a GEMM of these operands is taken over."""
    lefts, rights = tensors_of(left), tensors_of(right)
    for a in _one_of_each_type(lefts) if _candidates(lefts + rights) else ():
        for b in _one_of_each_type(rights):
            if (names := _candidates([a, b])) and _is_taken_over(a, b, True):
                raise _refusal(names, "{}", what)


def _without_tail(tensor: Tensor, offs: Tensor, dim: int) -> Tensor:
    """PyTorch's call leaves what lies past the last offset undefined, in gradients too."""
    is_within = torch.arange(tensor.shape[dim], device=offs.device) < offs[-1:].sum()
    return torch.where(is_within.unsqueeze(1 - dim), tensor, 0)


class _GradientWithoutTail(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operand: Tensor, offs: Tensor, dim: int) -> Tensor:
        ctx.save_for_backward(offs)
        ctx.dim = dim
        return operand.view_as(operand)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _without_tail(grad, ctx.saved_tensors[0], ctx.dim), None, None


def _guarded(operand: Tensor, offs: Tensor | None, dim: int | None) -> Any:
    if dim is None or is_foreign(type(operand)) or not operand.requires_grad:
        return operand
    return _GradientWithoutTail.apply(operand, offs, dim)  # type: ignore[no-untyped-call]


def _inexpressible(call: Gemm) -> list[str]:
    options = call.options
    given = {
        "`out`": call.out is not None,
        "`accumulate`": options.accumulate,
        "`keep_tail`": options.keep_tail,
        "`batch_invariant`": options.batch_invariant,
        "`allow_tf32`": options.allow_tf32 is not None,
        "`max_sms`": options.max_sms is not None,
        "`bias` in this form": call.bias is not None and kind_of(call) != "rows",
    }
    return [name for name, is_given in given.items() if is_given]


def _check_host_offsets(call: Gemm, multiply: Callable[[Gemm], Any]) -> None:
    """PyTorch's call would take bad ones."""
    table = call.sizes if call.offs is None else call.offs
    is_on_host = table is not None and (not isinstance(table, Tensor) or table.is_cpu)
    if is_on_host and not is_dynamo_compiling():
        a, b = (torch.empty(x.shape, device="meta") for x in (call.a, call.b))
        multiply(Gemm(call.form, a, b, call.offs, call.sizes, options=call.options))


def _as_offs(offs: Any, sizes: Any, device: torch.device) -> Tensor:
    """PyTorch's are int32 ends on the device."""
    table = sizes if offs is None else offs
    ends = (table if isinstance(table, Tensor) else torch.tensor(table, device="cpu")).to(device)
    return (ends if sizes is None else ends.cumsum(0)).int()


def _their_result(theirs: Callable[[], Any], a: Tensor, b: Tensor) -> Any:
    if is_dynamo_compiling():
        from ._probe_in_dynamo import shown_to_all

        return shown_to_all(theirs, a, b, len(_modes()) > 0)
    with _probe.asking():
        return theirs()


def take_over(call: Gemm, multiply: Callable[[Gemm], Any]) -> Tensor | None:
    """The result, or None if nothing takes the call over. `multiply` asks no one."""
    form, a, b, offs, sizes = call.form, call.a, call.b, call.offs, call.sizes
    if form == "column_sums" or not (names := _candidates(tensors_of(a) + tensors_of(b))):
        return None
    if form != "grouped_mm" or not isinstance(a, Tensor) or not isinstance(b, Tensor):
        is_quantized = isinstance(a, Packed) or isinstance(b, Packed)
        operand = "quantised weights" if is_quantized else "a list"
        refuse(operand if form == "grouped_mm" else f"`{form}`", a, b)
        return None
    rows = a if sizes is None or not a.dim() else as_matrix(a)
    has_offs = offs is not None or sizes is not None
    ranks = [(3, 3)] if not has_offs else [(2, 3)] if offs is None else [(2, 3), (3, 2), (2, 2)]
    if (rows.dim(), b.dim()) not in ranks or (offs is not None and sizes is not None):
        return None  # the core names the fault

    # A call that is PyTorch's as it stands is put to them only once, and their answer is kept.
    is_pytorchs = not has_offs or (
        isinstance(offs, Tensor) and offs.dtype == torch.int32 and offs.device == a.device
    )
    _check_host_offsets(call, multiply)
    missing = _inexpressible(call)
    asks_once = is_pytorchs and not missing and not _pytorch.is_traced()
    if not asks_once and not _is_taken_over(rows, b, has_offs):
        return None
    if missing:
        raise _refusal(names, " or ".join(missing))
    ends: Any = offs if is_pytorchs else _as_offs(offs, sizes, a.device)
    of_a, of_b, of_result = _RAGGED.get(kind_of(call), (None,) * 3)
    operands = _guarded(rows, ends, of_a), _guarded(b, ends, of_b), ends
    options: dict[str, Any] = {} if call.out_dtype is None else {"out_dtype": call.out_dtype}

    def theirs() -> Any:
        return _pytorch.grouped_mm(*operands[:2], offs=ends, **options)

    is_taken, result = _probe.ask(theirs, operands, True) if asks_once else (True, None)
    if not is_taken:
        return None
    result = _their_result(theirs, a, b) if result is None else result
    if not isinstance(result, Tensor):
        raise UnsupportedOptionError(
            "{} takes over `torch._grouped_mm`, but gives no result for {}",
            " or ".join(names),
            f"{rows.dim()}-D x {b.dim()}-D",
        )
    result = result if of_result is None else _without_tail(result, ends, of_result)
    return _finished(call, result, multiply)


def _finished(call: Gemm, result: Tensor, multiply: Callable[[Gemm], Any]) -> Tensor:
    """Applies the options that follow the GEMM. A subclass may ignore PyTorch's for them."""
    a, b, alpha = call.a, call.b, call.options.alpha
    dtype = result.dtype if call.out_dtype is None else call.out_dtype
    result = result if alpha == 1 else alpha * result.float()
    if call.bias is not None:
        # A GEMM with K = 0 gives its bias.
        shapes = (result.shape[0], 0), (b.shape[0], 0, b.shape[2])
        left, right = (torch.empty(shape, dtype=a.dtype, device=a.device) for shape in shapes)
        options = call.options._replace(alpha=1.0)
        of_bias = call._replace(a=left, b=right, out_dtype=torch.float32, options=options)
        result = result + multiply(of_bias)
    result = result.to(dtype)
    return result if call.sizes is None or a.dim() == 2 else result.view(*a.shape[:-1], b.shape[2])
