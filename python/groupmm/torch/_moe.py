"""A whole layer of experts. Its backward pass is one more call, which has no gradient itself."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._errors import ArgumentValueError
from .._pytorch import dense
from . import _moe_f32, _overrides
from ._autocast import cast_bias, cast_operand
from ._call import OPTIONS_SCHEMA, Options, as_list, mapped, stack_shape, tensors_of
from ._fp8 import refuse_fp8
from ._op import Gradients, Op


class Layer(NamedTuple):
    x: Tensor
    w_in: Any
    w_out: Any
    expert_ids: Tensor
    expert_weights: Tensor
    bias_in: Tensor | None
    bias_out: Tensor | None
    scale_in: Tensor | None
    scale_out: Tensor | None
    activation: str
    gate_alpha: float | None
    gate_limit: float | None
    out_dtype: torch.dtype | None
    options: Options
    # Whether the forward pass also returns `saved`, the rows that the backward pass needs.
    saves: bool = False
    # Only the backward pass has these. `wanted` has a flag for each of `_INPUTS`.
    dy: Any = None
    saved: Any = None
    wanted: Sequence[bool] = ()


_ARGUMENTS = (
    "Tensor[] x, Tensor[] expert_weights, Tensor[] w_in, Tensor[] w_out, Tensor[] bias_in, "
    "Tensor[] bias_out, Tensor expert_ids, Tensor? scale_in, Tensor? scale_out, int lists, "
    f"str activation, float? gate_alpha, float? gate_limit, ScalarType? out_dtype, {OPTIONS_SCHEMA}"
)
_INPUTS = "x", "expert_weights", "w_in", "w_out", "bias_in", "bias_out"


def _results(call: Layer) -> tuple[Tensor, Tensor]:
    saved_shape = (call.expert_ids.numel(), stack_shape(call.w_in)[-1]) if call.saves else (0,)
    return call.x.new_empty(call.x.shape, dtype=call.out_dtype), call.x.new_empty(saved_shape)


def _autocast(call: Layer) -> Layer:
    operands = {name: cast_operand(getattr(call, name)) for name in ("x", "w_in", "w_out")}
    biases = {name: cast_bias(getattr(call, name)) for name in ("bias_in", "bias_out")}
    return call._replace(**operands, **biases)


def _for_training(call: Layer) -> Layer:
    if call.scale_in is not None and call.scale_out is not None:
        refuse_fp8(call)
    return call._replace(saves=True)


def _save(ctx: Any, call: Layer, result: tuple[Tensor, Tensor]) -> None:
    if call.scale_out is not None:  # a traced program has not been through `_for_training`
        refuse_fp8(call)
    _FORWARD.save_call(ctx, call, result[1] if call.saves else None)


def _gradients(ctx: Any, wanted: list[str], dy: Tensor) -> Gradients:
    call, saved = _FORWARD.saved_call(ctx)
    if saved is None:  # it was traced without gradients
        with torch.no_grad():
            saved = _FORWARD.run(call._replace(saves=True))[1]
    flags = [name in wanted for name in _INPUTS]
    found = iter(_BACKWARD.run(call._replace(dy=dense(dy), saved=saved, wanted=flags)))
    return {name: [next(found) for _ in tensors_of(getattr(call, name))] for name in wanted}


def _empty_gradients(call: Layer) -> Gradients:
    """Each has its input's layout, which autograd would otherwise copy it into."""
    wanted = [name for name, flag in zip(_INPUTS, call.wanted, strict=True) if flag]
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
    take_over=_refuse_overrides,
    autocast=_autocast,
    inputs=_INPUTS,
    for_training=_for_training,
    save=_save,
    backward=_gradients,
)
_BACKWARD: Op = Op(
    name="moe_backward",
    call=Layer,
    arguments=f"Tensor dy, Tensor saved, bool[] wanted, {_ARGUMENTS}",
    returns="Tensor[]",
    native=_run_backward,
    results=lambda call: _flat(_empty_gradients(call)),
    dry_run=lambda _: None,  # the forward pass has checked it
    inputs=("dy", *_INPUTS),
    backward=_refuse_second_derivatives,
)


def moe(
    x: Tensor,
    w_in: Tensor | Sequence[Tensor],
    w_out: Tensor | Sequence[Tensor],
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str = "swiglu",
    bias_in: Tensor | None = None,
    bias_out: Tensor | None = None,
    scale_in: Tensor | None = None,
    scale_out: Tensor | None = None,
    gate_alpha: float | None = None,
    gate_limit: float | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
    allow_tf32: bool | None = None,
    max_sms: int | None = None,
    rows_hint: int | None = None,
) -> Tensor:
    """Each token's weighted sum, over its experts, of `activation(x @ w_in) @ w_out`.

    `x` is [T, H], and `expert_ids` and `expert_weights` are [T, top_k]. `w_in` is [E, H, 2I] with
    the gate first, or [E, H, I] without one, and `w_out` is [E, I, H]. Either may be a list. Pass
    `w.mT` for weights stored as `nn.Linear` stores them. `bias_in` and `bias_out` have a row for
    each expert. An id that is negative, or E or more, adds nothing; a repeated one counts twice.

    `activation` is one of these:

    - With a gate: "swiglu", "geglu" or "geglu_tanh".
    - Without: "silu", "gelu", "gelu_tanh", "relu" or "relu2".
    - "gpt_oss", whose even columns are gates and whose odd ones are ups. Both are clamped by
      `gate_limit`, and give `gate * sigmoid(gate_alpha * gate) * (up + 1)`. They are 7 and 1.702
      by default, and no other activation takes them.

    For inference, the weights may be FP8, with block scales in `scale_in` and `scale_out` as
    `fp8_grouped_mm` takes them. Each GEMM's rows are then quantised as by `quantize_fp8`.
    """
    # The operator takes them with any activation, since exported programs hold the defaults.
    if activation != "gpt_oss" and (gate_alpha is not None or gate_limit is not None):
        name = "gate_limit" if gate_alpha is None else "gate_alpha"
        rule = f'`{name}` is {{}}, but only "gpt_oss" takes it, and `activation` is "{{}}"'
        raise ArgumentValueError(rule, gate_limit if gate_alpha is None else gate_alpha, activation)
    call = Layer(
        x,
        as_list("w_in", w_in),
        as_list("w_out", w_out),
        expert_ids,
        expert_weights,
        bias_in,
        bias_out,
        scale_in,
        scale_out,
        activation,
        gate_alpha,
        gate_limit,
        out_dtype,
        Options(1.0, False, False, batch_invariant, allow_tf32, max_sms, rows_hint),
    )
    result: Tensor = _FORWARD(call)[0]
    return result
