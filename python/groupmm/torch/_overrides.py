"""Leaves a product to a tensor subclass or a function mode that takes over `torch._grouped_mm`.

That is how torchao trains in FP8. A call that PyTorch's cannot express is refused, since running
it here would drop their numerics.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _get_function_stack_at, _len_torch_function_stack
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .._errors import UnsupportedOptionError
from . import _probe
from ._call import PLAIN, Call, Cuts, as_matrix, is_traced, kind_of, tensors_of

# The dimension that the offsets cut in `a`, in `b` and in the result.
_RAGGED = {"rows": (0, None, 0), "columns": (None, 1, 1), "depth": (1, 0, None)}


def _is_foreign(kind: type) -> bool:
    """PyTorch's own subclasses and modes trace, shard or wait, and have no numerics."""
    return kind not in PLAIN and not kind.__module__.startswith("torch.")


def may_take_over(tensor: Tensor) -> bool:
    """Whether it is of a subclass that `grouped_mm` would ask."""
    return _is_foreign(type(tensor))


def _modes() -> list[TorchFunctionMode]:
    stack = [_get_function_stack_at(index) for index in range(_len_torch_function_stack())]
    return [mode for mode in stack if _is_foreign(type(mode))]


def _candidates(factors: list[Any]) -> list[str]:
    """The names of the subclasses and modes that may take a product over."""
    kinds = {type(x) for x in factors}
    if kinds.issubset(PLAIN) and not _len_torch_function_stack():
        return []
    names = [kind.__name__ for kind in kinds if issubclass(kind, Tensor) and _is_foreign(kind)]
    names += [type(mode).__name__ for mode in _modes()]
    return [] if names and not is_dynamo_compiling() and _probe.is_asking() else names


def _is_taken_over(a: Tensor, b: Tensor, is_cut: bool) -> Any:
    if is_dynamo_compiling():
        from ._probe_in_dynamo import is_taken_over

        return is_taken_over(a, b, is_cut, _modes())
    return _probe.is_taken_over(a, b, is_cut, _modes())


def _refusal(what: str, names: list[str]) -> UnsupportedOptionError:
    return UnsupportedOptionError(
        f"{' or '.join(names)} takes over `torch._grouped_mm`, which cannot express {what}; pass "
        "it to `grouped_mm` as one tensor with `offs` or `sizes`, or unwrap it to multiply plainly"
    )


def _one_of_each_type(operands: list[Any]) -> list[Tensor]:
    return list({type(x): x for x in operands if isinstance(x, Tensor) and x.dim() > 1}.values())


def refuse(what: str, lefts: list[Any], rights: list[Any]) -> None:
    """Raises an error that names `what` if a product of these factors is taken over."""
    for a in _one_of_each_type(lefts) if _candidates(lefts + rights) else ():
        for b in _one_of_each_type(rights):
            if (names := _candidates([a, b])) and _is_taken_over(a, b, True):
                raise _refusal(what, names)


def _without_tail(tensor: Tensor, offs: Tensor, dim: int) -> Tensor:
    """PyTorch's call leaves what lies past the last offset undefined, in gradients too."""
    is_within = torch.arange(tensor.shape[dim], device=offs.device) < offs[-1:].sum()
    return torch.where(is_within.unsqueeze(1 - dim), tensor, 0)


class _GradientWithoutTail(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, factor: Tensor, offs: Tensor, dim: int) -> Tensor:
        ctx.save_for_backward(offs)
        ctx.dim = dim
        return factor.view_as(factor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _without_tail(grad, ctx.saved_tensors[0], ctx.dim), None, None


def _guarded(factor: Tensor, offs: Tensor | None, dim: int | None) -> Any:
    if dim is None or may_take_over(factor) or not factor.requires_grad:
        return factor
    return _GradientWithoutTail.apply(factor, offs, dim)  # type: ignore[no-untyped-call]


def _inexpressible(call: Call) -> list[str]:
    _, (*_, bias), (out, _), (_, accumulate, keep_tail, invariant, tf32, max_sms, _) = call
    given = {
        "`out`": out is not None,
        "`accumulate`": accumulate,
        "`keep_tail`": keep_tail,
        "`batch_invariant`": invariant,
        "`allow_tf32`": tf32 is not None,
        "`max_sms`": max_sms is not None,
        "`bias` in this form": bias is not None and kind_of(call) != "rows",
    }
    return [name for name, is_given in given.items() if is_given]


def _check_host_offsets(call: Call, multiply: Callable[[Call], Any]) -> None:
    """PyTorch's call would take bad ones."""
    a: Any
    b: Any
    form, (a, b, offs, sizes, _), _, settings = call
    cuts: Cuts = sizes if offs is None else offs
    is_on_host = cuts is not None and (not isinstance(cuts, Tensor) or cuts.is_cpu)
    if is_on_host and not is_dynamo_compiling():
        left, right = (torch.empty(x.shape, device="meta") for x in (a, b))
        multiply((form, (left, right, offs, sizes, None), (None, None), settings))


def _as_offs(offs: Cuts, sizes: Cuts, device: torch.device) -> Tensor:
    """PyTorch's are int32 ends on the device."""
    cuts = sizes if offs is None else offs
    ends = (cuts if isinstance(cuts, Tensor) else torch.tensor(cuts, device="cpu")).to(device)
    return (ends if sizes is None else ends.cumsum(0)).int()


def _their_result(theirs: Callable[[], Any], a: Tensor, b: Tensor) -> Any:
    if is_dynamo_compiling():
        from ._probe_in_dynamo import shown_to_all

        return shown_to_all(theirs, a, b, len(_modes()) > 0)
    with _probe.asking():
        return theirs()


def product(call: Call, multiply: Callable[[Call], Any]) -> Tensor | None:
    """The result, or None if nothing takes the call over. `multiply` asks no one."""
    form, (a, b, offs, sizes, _), (_, out_dtype), _ = call
    if form == "column_sums" or not (names := _candidates(tensors_of(a) + tensors_of(b))):
        return None
    if form != "grouped_mm" or not isinstance(a, Tensor) or not isinstance(b, Tensor):
        refuse("a list" if form == "grouped_mm" else f"`{form}`", tensors_of(a), tensors_of(b))
        return None
    rows = a if sizes is None or not a.dim() else as_matrix(a)
    is_cut = offs is not None or sizes is not None
    ranks = [(3, 3)] if not is_cut else [(2, 3)] if offs is None else [(2, 3), (3, 2), (2, 2)]
    if (rows.dim(), b.dim()) not in ranks or (offs is not None and sizes is not None):
        return None  # the core names the fault

    # A call that is PyTorch's as it stands is put to them only once, and their answer is kept.
    is_pytorchs = not is_cut or (
        isinstance(offs, Tensor) and offs.dtype == torch.int32 and offs.device == a.device
    )
    _check_host_offsets(call, multiply)
    missing = _inexpressible(call)
    asks_once = is_pytorchs and not missing and not is_traced()
    if not asks_once and not _is_taken_over(rows, b, is_cut):
        return None
    if missing:
        raise _refusal(" or ".join(missing), names)
    ends: Any = offs if is_pytorchs else _as_offs(offs, sizes, a.device)
    of_a, of_b, of_result = _RAGGED.get(kind_of(call), (None,) * 3)
    operands = _guarded(rows, ends, of_a), _guarded(b, ends, of_b), ends
    options: dict[str, Any] = {} if out_dtype is None else {"out_dtype": out_dtype}

    def theirs() -> Any:
        return torch._grouped_mm(*operands[:2], offs=ends, **options)

    is_taken, result = _probe.ask(theirs, operands, True) if asks_once else (True, None)
    if not is_taken:
        return None
    result = _their_result(theirs, a, b) if result is None else result
    if not isinstance(result, Tensor):
        raise UnsupportedOptionError(
            f"{' or '.join(names)} takes over `torch._grouped_mm`, but gives no result for "
            f"{rows.dim()}-D x {b.dim()}-D"
        )
    result = result if of_result is None else _without_tail(result, ends, of_result)
    return _finished(call, result, multiply)


def _finished(call: Call, result: Tensor, multiply: Callable[[Call], Any]) -> Tensor:
    """Applies the options that follow the product. A subclass may ignore PyTorch's for them."""
    a: Any
    b: Any
    form, (a, b, offs, sizes, bias), (_, out_dtype), (alpha, *rest) = call
    dtype = result.dtype if out_dtype is None else out_dtype
    result = result if alpha == 1 else alpha * result.float()
    if bias is not None:
        # A product of zero depth is its bias.
        shapes = (result.shape[0], 0), (b.shape[0], 0, b.shape[2])
        left, right = (torch.empty(shape, dtype=a.dtype, device=a.device) for shape in shapes)
        settings: Any = 1.0, *rest
        operands = left, right, offs, sizes, bias
        result = result + multiply((form, operands, (None, torch.float32), settings))
    result = result.to(dtype)
    return result if sizes is None or a.dim() == 2 else result.view(*a.shape[:-1], b.shape[2])
