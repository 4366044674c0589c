"""A whole layer of experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._autocast import cast_bias, cast_factor
from ._call import as_list
from ._moe_dispatch import refuse_overrides, run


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
    `fp8_grouped_mm` takes them. Each product's rows are then quantised as by `quantize_fp8`.
    """
    # The operator takes them with any activation, since exported programs hold the defaults.
    if activation != "gpt_oss" and (gate_alpha is not None or gate_limit is not None):
        name, value = (
            ("gate_limit", gate_limit) if gate_alpha is None else ("gate_alpha", gate_alpha)
        )
        raise ValueError(
            f'`{name}` is {value}, but only "gpt_oss" takes it, and `activation` is "{activation}"'
        )
    first: Any = as_list("w_in", w_in)
    second: Any = as_list("w_out", w_out)
    is_autocast = torch._C._is_any_autocast_enabled()
    if is_autocast:
        refuse_overrides(x, first, second)  # before a cast can unwrap a subclass
        x, first, second = (cast_factor(factor) for factor in (x, first, second))
        bias_in, bias_out = cast_bias(bias_in), cast_bias(bias_out)
    inputs = x, expert_weights, first, second, bias_in, bias_out
    settings = 1.0, False, False, batch_invariant, allow_tf32, max_sms, rows_hint
    gate = activation, gate_alpha, gate_limit
    layer = inputs, (expert_ids, scale_in, scale_out), gate, out_dtype, settings
    result: Tensor = run(layer, not is_autocast)
    return result
