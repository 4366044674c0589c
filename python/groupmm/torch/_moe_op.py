"""The operation behind `moe`. Its backward pass is one more call, which has no gradient itself."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._errors import NotDifferentiableError
from .._pytorch import PLAIN, dense, is_plain_eager
from . import _moe_f32, _moe_lora, _overrides
from ._autocast import cast_bias, cast_operand
from ._call import OPTIONS_SCHEMA, Integers, Options, mapped, stack_shape, tensors_of
from ._gemm_gradients import copied_table
from ._op import Gradients, Op, refuse_out
from ._packed import Packed


class Layer(NamedTuple):
    # All fields before `lora_in_scale` may hold tensors.
    x: Tensor
    w_in: Any
    w_out: Any
    expert_ids: Any
    expert_weights: Any
    bias_in: Tensor | None
    bias_out: Tensor | None
    scale_in: Tensor | None
    scale_out: Tensor | None
    x_scale: Tensor | None = None
    expert_map: Tensor | None = None
    offs: Integers = None
    sizes: Integers = None
    counts: Integers = None
    out: Tensor | None = None
    lora_in_a: Tensor | None = None
    lora_in_b: Tensor | None = None
    lora_out_a: Tensor | None = None
    lora_out_b: Tensor | None = None
    lora_ids: Tensor | None = None
    lora_in_scale: float = 1.0
    lora_out_scale: float = 1.0
    activation: str = "swiglu"
    gate_alpha: float | None = None
    gate_limit: float | None = None
    gate_softcap: float | None = None
    up_softcap: float | None = None
    out_dtype: torch.dtype | None = None
    options: Options = Options()
    combine: bool = True
    # An operator gets only its size, since a compiler must be free to place and reuse memory.
    workspace: Tensor | None = None
    workspace_limit: int | None = None
    # Whether the forward pass also returns `saved`, the rows that the backward pass needs.
    saves: bool = False
    # Only the backward pass has these. `wanted` has a flag for each of the first `_INPUTS`.
    dy: Any = None
    saved: Any = None
    wanted: Sequence[bool] = ()


_ARGUMENTS = (
    "Tensor[] x, Tensor[] expert_weights, Tensor[] w_in, Tensor[] w_out, Tensor[] bias_in, "
    "Tensor[] bias_out, Tensor? expert_ids, Tensor? scale_in, Tensor? scale_out, int lists, "
    "str activation, float? gate_alpha, float? gate_limit, ScalarType? out_dtype, "
    f"{OPTIONS_SCHEMA}, Tensor? expert_map=None, bool combine=True, Tensor? offs=None, "
    "Tensor? sizes=None, Tensor? counts=None, SymInt[]? host_offs=None, SymInt[]? host_sizes=None, "
    "SymInt[]? host_counts=None, SymInt? workspace_limit=None, Tensor? x_scale=None, "
    f"float? gate_softcap=None, float? up_softcap=None, {_moe_lora.SCHEMA}, str? formats=None"
)
_INPUTS = "x", "expert_weights", "w_in", "w_out", "bias_in", "bias_out", *_moe_lora.FACTORS
_TABLES = "offs", "sizes", "counts"
_TENSORS = slice(Layer._fields.index("lora_in_scale"))


def _results(call: Layer) -> tuple[Tensor, Tensor]:
    x, slots = call.x, call.x.shape[:-1] if call.expert_ids is None else call.expert_ids.shape
    shape = x.shape if call.combine else (*slots, x.shape[-1])
    experts, *_, cols = stack_shape(call.w_in)
    cols += _moe_lora.saved_cols(call.lora_in_a, experts)
    saved_shape = (math.prod(slots), cols) if call.saves else (0,)
    usual = x.dtype if call.x_scale is None else torch.bfloat16
    return x.new_empty(shape, dtype=call.out_dtype or usual), x.new_empty(saved_shape)


def _autocast(call: Layer) -> Layer:
    if call.out is not None:  # as in PyTorch
        return call
    operands = {name: cast_operand(getattr(call, name)) for name in ("x", "w_in", "w_out")}
    may_be_f32 = "bias_in", "bias_out", *_moe_lora.FACTORS
    return call._replace(**operands, **{x: cast_bias(getattr(call, x)) for x in may_be_f32})


def _refuse_fp8_gradients(call: Layer) -> None:
    if call.x_scale is not None:
        raise NotDifferentiableError(
            "FP8 gradients are not supported, but `x` is FP8 and an argument requires grad; call "
            "under `torch.no_grad()`"
        )
    for name in "w_in", "w_out", "scale_in", "scale_out":
        if any(getattr(x, "requires_grad", False) for x in tensors_of(getattr(call, name))):
            raise NotDifferentiableError(
                "FP8 weights and their scales are frozen, but an argument requires grad; "
                f"detach `{name}`"
            )


def _for_training(call: Layer) -> Layer:
    _moe_lora.refuse_bank_gradients(call.lora_ids)
    if call.scale_in is not None and call.scale_out is not None:
        _refuse_fp8_gradients(call)
    return call._replace(saves=True)


def _save(ctx: Any, call: Layer, result: tuple[Tensor, Tensor]) -> None:
    if call.scale_out is not None:  # a traced program has not been through `_for_training`
        _refuse_fp8_gradients(call)
    _moe_lora.refuse_bank_gradients(call.lora_ids)
    # Saving the offsets catches a later change to them, and a list of them is copied.
    changes: dict[str, Any] = {"workspace": None, "workspace_limit": None}
    tables = []
    for name in _TABLES if call.expert_ids is None else ():
        table = getattr(call, name)
        tables.append(table if isinstance(table, Tensor) else None)
        changes[name] = None if isinstance(table, Tensor) else copied_table(table)
    if tables or call.workspace_limit is not None:
        call = call._replace(**changes)
    _FORWARD.save_call(ctx, call, result[1] if call.saves else None, *tables)


def _gradients(ctx: Any, wanted: list[str], dy: Tensor) -> Gradients:
    call, saved, *tables = _FORWARD.saved_call(ctx)
    for name, table in zip(_TABLES, tables, strict=False):
        call = call if table is None else call._replace(**{name: table})
    if saved is None:  # it was traced without gradients
        with torch.no_grad():
            saved = _FORWARD.run(call._replace(saves=True))[1]
    flags = [name in wanted for name in _INPUTS]
    found = iter(_BACKWARD.run(call._replace(dy=dense(dy), saved=saved, wanted=flags)))
    return {name: [next(found) for _ in tensors_of(getattr(call, name))] for name in wanted}


def _empty_gradients(call: Layer) -> Gradients:
    """Each has its input's layout, which autograd would otherwise copy it into."""
    wanted = [name for name, flag in zip(_INPUTS, call.wanted, strict=False) if flag]
    return {name: mapped(torch.empty_like, getattr(call, name)) for name in wanted}


def _flat(gradients: Gradients) -> list[Tensor]:
    return [tensor for operand in gradients.values() for tensor in tensors_of(operand)]


def _run_backward(call: Layer) -> list[Tensor]:
    gradients = _empty_gradients(call)
    if call.dy.dtype == call.saved.dtype:
        _native.moe_backward(call, gradients)
    else:
        _moe_f32.backward(call, gradients)
    return _flat(gradients)


def _refuse_second_derivatives(*_: Any) -> Gradients:
    raise NotImplementedError("`moe` has no second derivatives; `grouped_mm` does")


def _refuse_overrides(call: Layer) -> None:
    _overrides.refuse("`moe`", call.x, tensors_of(call.w_in) + tensors_of(call.w_out))


_FORWARD: Op = Op(
    name="moe",
    call=Layer,
    arguments=f"bool saves, {_ARGUMENTS}",
    returns="(Tensor, Tensor)",
    native=lambda call: _native.moe(call),
    results=_results,
    host_tables=_TABLES,
    take_over=_refuse_overrides,
    autocast=_autocast,
    inputs=_INPUTS,
    for_training=_for_training,
    save=_save,
    backward=_gradients,
    differentiated=refuse_out,
)
_BACKWARD: Op = Op(
    name="moe_backward",
    call=Layer,
    arguments=f"Tensor dy, Tensor saved, bool[] wanted, {_ARGUMENTS}",
    returns="Tensor[]",
    native=_run_backward,
    results=lambda call: _flat(_empty_gradients(call)),
    dry_run=lambda _: None,  # the forward pass has checked it
    host_tables=_TABLES,
    inputs=("dy", *_INPUTS),
    backward=_refuse_second_derivatives,
)


def _plainly_trains(call: Layer) -> bool | None:
    """Whether an eager call of plain tensors needs a gradient. It is None for any other call."""
    if not is_plain_eager() or type(call.x) not in PLAIN or call.x.is_meta:
        return None
    tensors: Any = call[_TENSORS]
    trains, may_train = False, torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is not None:
            tensor = tensor.packed if type(tensor) is Packed else tensor
            if type(tensor) not in PLAIN:
                return None
            trains = trains or (may_train and tensor.requires_grad)
    return trains


def run(call: Layer) -> Tensor:
    """A call of the user's. The usual eager one skips the dispatch of `Op`, to spare the host."""
    if (trains := _plainly_trains(call)) is False:
        result = _native.moe(call)[0]
        if call.out is not None:
            torch.autograd.graph.increment_version(result)
        return result
    found: Any
    if call.out is not None:
        found = [_FORWARD(call)]
    else:
        found = _FORWARD.with_node(_for_training(call)) if trains else _FORWARD(call)
    y: Tensor = found[0]
    return y


def as_it_would_run(call: Layer) -> Layer:
    """After autocast, and saving what the backward pass needs if there would be one."""
    call = _autocast(call)
    tensors = [x for x in _FORWARD.tensors(call) if isinstance(x, Tensor)]
    if not torch.is_grad_enabled() or not any(x.requires_grad for x in tensors):
        return call
    return _for_training(call) if call.out is None else refuse_out(call)
