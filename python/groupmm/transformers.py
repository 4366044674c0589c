"""An experts implementation for Hugging Face transformers.

Call `register()`, and then load a model with `experts_implementation="groupmm"`.
"""

from typing import Any

from torch import Tensor

from .torch import grouped_mm
from .torch._autocast import compute_dtype
from .torch._routing import route

__all__ = ["register"]


def register() -> None:
    """Make "groupmm" a name that `experts_implementation` takes. It may be called again."""
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register("groupmm", _forward)


def _project(module: Any, name: str, rows: Tensor, offs: Tensor) -> Tensor:
    weight = getattr(module, name)
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    rows = rows.to(compute_dtype(weight))
    return grouped_mm(rows, weight if module.is_transposed else weight.mT, offs, bias=bias)


def _forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """[T, H] activations and [T, k] ids and weights give [T, H].

    The products leave zeros for the slots of other ranks' experts, and take no gradient from them.
    """
    routing = route(top_k_index, module.num_experts)
    rows = routing.gather(hidden_states.to(compute_dtype(module.down_proj)))
    if module.has_gate:
        # Models override the gate, and only it knows whether its halves are interleaved.
        rows = _project(module, "gate_up_proj", rows, routing.offs)
        rows = module._apply_gate(rows)
    else:
        rows = _project(module, "up_proj", rows, routing.offs)
        rows = module.act_fn(rows)
    rows = _project(module, "down_proj", rows, routing.offs)

    if getattr(module, "has_post_expert_norm", False):
        is_foreign = (routing.experts == module.num_experts).unsqueeze(1)
        # A norm of zeros may be NaN, which would reach the gradient of its parameters.
        rows = rows.masked_fill(is_foreign, 1)
        expert_ids = routing.experts.clamp(max=module.num_experts - 1).long()
        rows = module._apply_post_expert_norm(rows, expert_ids).masked_fill(is_foreign, 0)
    return routing.combine(rows, top_k_weights).to(hidden_states.dtype)
