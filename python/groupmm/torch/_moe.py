"""The public functions that make a `Layer`."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._errors import ArgumentValueError
from . import _moe_lora
from ._call import Options, require_tensors
from ._grouped import Explanation
from ._moe_op import Layer, as_it_would_run, run
from ._quantized import QuantizedWeights, as_operand


def _bytes_of(workspace: Tensor, x: Tensor) -> int:
    require_tensors(x=x, workspace=workspace)
    if workspace.device != x.device:
        raise ArgumentValueError(f"`workspace` is on {workspace.device}, but `x` is on {x.device}")
    if not workspace.is_contiguous():
        raise ArgumentValueError("`workspace` has gaps or repeats, but must be contiguous")
    return workspace.numel() * workspace.element_size()


def _checked(call: Layer) -> Layer:
    """What only a user's call needs. The operators hold the outcome."""
    alpha, activation = call.gate_alpha, call.activation
    # The operator takes it with any activation, since exported programs hold its default.
    if alpha is not None and activation not in ("gpt_oss", "gpt_oss_halves"):
        rule = (
            '`gate_alpha` is {}, but "{}" does not take it; it is for "gpt_oss", "gpt_oss_halves"'
        )
        raise ArgumentValueError(rule, alpha, activation)
    if not (isinstance(call.w_in, Tensor) and isinstance(call.w_out, Tensor)):
        w_in, w_out = as_operand("w_in", call.w_in), as_operand("w_out", call.w_out)
        call = call._replace(w_in=w_in, w_out=w_out)
    if call.workspace is None:
        return call
    return call._replace(workspace_limit=_bytes_of(call.workspace, call.x))


def moe(
    x: Tensor,
    w_in: Tensor | Sequence[Tensor] | QuantizedWeights,
    w_out: Tensor | Sequence[Tensor] | QuantizedWeights,
    expert_ids: Tensor | None = None,
    expert_weights: Tensor | None = None,
    *,
    expert_map: Tensor | None = None,
    combine: bool = True,
    offs: Tensor | Sequence[int] | None = None,
    sizes: Tensor | Sequence[int] | None = None,
    counts: Tensor | Sequence[int] | None = None,
    activation: str = "swiglu",
    bias_in: Tensor | None = None,
    bias_out: Tensor | None = None,
    scale_in: Tensor | None = None,
    scale_out: Tensor | None = None,
    x_scale: Tensor | None = None,
    lora_in: Sequence[Tensor] | None = None,
    lora_out: Sequence[Tensor] | None = None,
    lora_scale: float | Sequence[float] | None = None,
    lora_ids: Tensor | None = None,
    gate_alpha: float | None = None,
    gate_limit: float | None = None,
    gate_softcap: float | None = None,
    up_softcap: float | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    workspace: Tensor | None = None,
    keep_tail: bool = False,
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

    Without `expert_weights`, each is 1. With `expert_map`, id i names the expert `expert_map[i]`,
    and one that is negative or past the map adds nothing. With `combine=False` the result is
    [T, top_k, H]: each slot's weighted row, or zeros.

    Tokens that are already in their experts' order take one of these in place of `expert_ids`:

    - `offs` or `sizes`, which divide the rows of `x` as for `grouped_mm`.
    - `counts`, with `x` of [E, capacity, H]. Expert e has its first `counts[e]` rows.

    Any `expert_weights` then have one entry for each row. Rows of no expert may hold anything, and
    give zeros, or with `keep_tail` leave `out` alone.

    `lora_in` and `lora_out` are low-rank adapters, each a pair of A [E, K, r] and B [E, r, N]. That
    GEMM then gains `lora_scale * rows @ A @ B`, and no weight is merged. The scale is 1 by default,
    and may be a pair. A factor has the type of `x` or is f32, and is shared if it has 1 for E.
    A pair may also be as PEFT stores it: A of [E * r, K] and B of [N, r * E].
    For inference, `lora_ids` of [T] gives each token its adapter, or none if it is negative. Each
    factor is then a bank of S adapters: [S, E, K, r] or [S, E, r, N].

    `workspace` is a contiguous tensor of any type that the forward pass uses for its scratch.
    `moe_workspace_bytes` gives a size for it. With less, the tokens go through in more chunks.

    `activation` is one of these, and refuses a parameter that it does not take:

    - With a gate: "swiglu", "geglu", "geglu_tanh", "reglu" or "reglu2". With `gate_limit`, "swiglu"
      first clamps its gates to at most that, and its ups to within it.
    - "swiglu_step", which needs `gate_limit` and clamps its gates after SiLU.
    - "swiglu_softcap": `c * tanh(gate / c) * sigmoid(gate) * up`, where c is `gate_softcap`. With
      `up_softcap`, the ups are capped likewise.
    - "gpt_oss", whose even columns are gates and whose odd ones are ups. Both are clamped by
      `gate_limit`, and give `gate * sigmoid(gate_alpha * gate) * (up + 1)`. They are 7 and 1.702
      by default. "gpt_oss_halves" is the same with the gates first.
    - Without a gate: "silu", "gelu", "gelu_tanh", "relu" or "relu2".

    Either stack of weights may be `QuantizedWeights`. Those are frozen, and gradients pass through.

    Frozen weights of [E, K, N] may also be FP8, with `scale_in` and `scale_out` in f32, bf16,
    f16 or E8M0. The shape of each says what one scale covers, with quotients rounded up:

        [E, K/b, N/b]       b x b weights, where b is 128, 64 or 32
        [E, K/b, 2, I/b]    the same, where gates and ups have blocks apart
        [E, K/32, N]        32 weights of a column
        [E, N]              a column
        [E, 2]              an expert's gates, or its ups
        [E]                 an expert's matrix

    Each GEMM's rows are then quantised as by `quantize_fp8`. `x` may be FP8 already, with an
    `x_scale` of [], [T] or [T, H/b]. The result is then bf16, unless `out_dtype` is f16 or f32,
    and has no gradient.
    """
    call = Layer(
        x,
        w_in,
        w_out,
        expert_ids,
        expert_weights,
        bias_in,
        bias_out,
        scale_in,
        scale_out,
        x_scale,
        expert_map,
        offs,
        sizes,
        counts,
        out,
        *_moe_lora.fields(lora_in, lora_out, lora_ids, lora_scale),
        activation,
        gate_alpha,
        gate_limit,
        gate_softcap,
        up_softcap,
        out_dtype,
        Options(1.0, False, keep_tail, batch_invariant, allow_tf32, max_sms, rows_hint),
        combine,
        workspace,
    )
    return run(_checked(call))


_SIGNATURE = inspect.signature(moe)


def _call_of(arguments: Sequence[Any], keywords: dict[str, Any]) -> Layer:
    """The call that `moe` would run for these."""
    bound = _SIGNATURE.bind(*arguments, **keywords)
    bound.apply_defaults()
    named = bound.arguments
    options = Options(**{name: named.pop(name) for name in Options._fields if name in named})
    given = [named.pop(f"lora_{name}") for name in ("in", "out", "ids", "scale")]
    named.update(zip(_moe_lora.FIELDS, _moe_lora.fields(*given), strict=True))
    return as_it_would_run(_checked(Layer(**named, options=options)))


def explain_moe(*arguments: Any, **keywords: Any) -> Explanation:
    """Which kernels the forward pass of `moe` would run for these arguments, which are its own.

    `kernel`, `reason` and `is_tuned` are those of the first GEMM. `is_fallback` and `report` cover
    every step. It refuses what the call would refuse, and writes nothing.
    """
    return Explanation(*_native.explain_moe(_call_of(arguments, keywords)))


def moe_workspace_bytes(*arguments: Any, **keywords: Any) -> int:
    """How many bytes of `workspace` the forward pass of `moe` takes for these arguments.

    It reads no tensor on a device, and allocates no result. Without gradients, a workspace of that
    size serves a layer with `expert_ids` at other numbers of tokens too.
    """
    return _native.moe_workspace_bytes(_call_of(arguments, keywords))
