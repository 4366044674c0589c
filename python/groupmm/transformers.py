"""An experts implementation for Hugging Face transformers.

Call `register()`, and then load a model with `experts_implementation="groupmm"`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from ._experts_selection import NAME, check_models
from ._pytorch import is_foreign
from .torch import Routing, compute_dtype, fp8_grouped_mm, grouped_mm, moe, quantize_fp8

__all__ = ["register"]

# These are known by name, so that no model has to be imported. A subclass has a name of its own.
_FUNCTIONS = {
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "transformers.activations.ReLUSquaredActivation": "relu2",
    "torch.nn.modules.activation.SiLU": "silu",
    "torch.nn.modules.activation.ReLU": "relu",
}
_GATED = {
    "silu": "swiglu",
    "gelu": "geglu",
    "gelu_tanh": "geglu_tanh",
    "relu": "reglu",
    "relu2": "reglu2",
}
_BLOCKS = (), (128, 128), (64, 64), (32, 32), (1, 32)
# Those of `moe` for an activation, or None if it has no such one.
_Arguments: TypeAlias = dict[str, Any] | None


def register() -> None:
    """Make "groupmm" a name that `experts_implementation` takes. It may be called again.

    A model whose experts would not call it then refuses that name.
    """
    from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(NAME, _forward)
    FP8ExpertsInterface.register(NAME, _forward)
    check_models()


def _name(definition: Any) -> str:
    if hasattr(definition, "__wrapped__"):  # whose name it has taken
        return ""
    return f"{definition.__module__}.{definition.__qualname__}"


def _function(act_fn: Any) -> str | None:
    if type(act_fn) is nn.GELU:
        return "gelu" if act_fn.approximate == "none" else "gelu_tanh"
    return "silu" if act_fn is functional.silu else _FUNCTIONS.get(_name(type(act_fn)))


def _gated(module: Any, limit: float | None = None, activation: str = "swiglu") -> _Arguments:
    """`act_fn(gate) * up`. With a limit, it is that activation if `act_fn` is SiLU."""
    found = _GATED.get(_function(module.act_fn) or "")
    if limit is None:
        return None if found is None else {"activation": found}
    return {"activation": activation, "gate_limit": limit} if found == "swiglu" else None


def _clamped_before(module: Any) -> _Arguments:
    return _gated(module, module.limit)


def _clamped_after(module: Any) -> _Arguments:
    return _gated(module, module.limit, "swiglu_step")


def _clamped_swiglu(module: Any) -> _Arguments:
    return {"activation": "swiglu", "gate_limit": module.swiglu_limit}


def _gpt_oss(alpha: float, limit: float, activation: str = "gpt_oss_halves") -> _Arguments:
    return {"activation": activation, "gate_alpha": alpha, "gate_limit": limit}


def _soft_capped(gate: float, up: float) -> _Arguments:
    return {"activation": "swiglu_softcap", "gate_softcap": gate, "up_softcap": up}


def _inkling(module: Any) -> _Arguments:
    function = module.act_fn
    if _name(type(function)) != _name(type(module)).replace("Experts", "SoftcappedSwiGLU"):
        return None
    return _soft_capped(function.gate_softcap.softcap, function.up_softcap.softcap)


def _fp8(module: Any) -> _Arguments:
    """One class stands in for every model's experts. Earlier releases lack some attributes."""
    if getattr(module, "gate_softcap", None) is not None:
        return _soft_capped(module.gate_softcap, module.up_softcap)
    if getattr(module, "swiglu_alpha", None) is not None:
        return _gpt_oss(module.swiglu_alpha, module.limit)
    activation = "swiglu_step" if getattr(module, "limit_after_act", False) else "swiglu"
    return _gated(module, getattr(module, "limit", None), activation)


# The classes that have their own `_apply_gate`, by their models' folders.
_MODEL_GATES: dict[tuple[str, str], Callable[[Any], _Arguments]] = {
    ("bailing_hybrid", "BailingHybridExperts"): _clamped_after,
    ("beam", "BeamExperts"): _gated,
    ("deepseek_v4", "DeepseekV4Experts"): _clamped_before,
    ("glm5_next", "Glm5NextTextExperts"): _clamped_swiglu,
    ("gpt_oss", "GptOssExperts"): lambda m: _gpt_oss(m.alpha, m.limit, "gpt_oss"),
    ("hy_v4", "HYV4Experts"): _clamped_swiglu,
    ("hy_v4_vl", "HYV4VLExperts"): _clamped_swiglu,
    ("inkling2", "Inkling2Experts"): _inkling,
    ("inkling2_loop", "Inkling2LoopExperts"): _inkling,
    ("minimax_m3_vl", "MiniMaxM3VLExperts"): lambda m: _gpt_oss(m.swiglu_alpha, m.swiglu_limit),
    ("openai_privacy_filter", "OpenAIPrivacyFilterExperts"): lambda m: _gpt_oss(m.alpha, m.limit),
    ("step3p7", "Step3p7Experts"): _clamped_after,
}
_GATES: dict[str, Callable[[Any], _Arguments]] = {
    "transformers.integrations.moe._default_apply_gate": _gated,
    "transformers.integrations.finegrained_fp8.FP8Experts._apply_gate": _fp8,
    **{
        f"transformers.models.{model}.modeling_{model}.{kind}._apply_gate": read
        for (model, kind), read in _MODEL_GATES.items()
    },
}


def _activation(module: Any) -> _Arguments:
    if not module.has_gate:
        found = _function(module.act_fn)
        return None if found is None else {"activation": found}
    read = None if "_apply_gate" in vars(module) else _GATES.get(_name(type(module)._apply_gate))
    return None if read is None else read(module)


class _Projection(NamedTuple):
    weight: Tensor  # [E, K, N]
    bias: Tensor | None
    scale: Tensor | None

    def apply(self, rows: Tensor, offs: Tensor, out_dtype: torch.dtype) -> Tensor:
        options: dict[str, Any] = {"bias": self.bias, "out_dtype": out_dtype}
        if self.scale is None:
            return grouped_mm(rows.to(compute_dtype(self.weight)), self.weight, offs, **options)
        small, scales = quantize_fp8(rows, scaling="block", dtype=self.weight.dtype)
        return fp8_grouped_mm(
            small, self.weight, scales, self.scale.float(), offs, scaling="block", **options
        )


def _projection(module: Any, name: str) -> _Projection:
    weight, scale = getattr(module, name), getattr(module, f"{name}_scale_inv", None)
    if scale is not None:
        if weight.dtype == torch.int8:
            raise NotImplementedError("MXFP4 weights are not supported")
        # `moe` reads the blocks from the scales' shape, which could stand for others than these.
        if tuple(module.block_size or ()) not in _BLOCKS or module.activation_scheme != "dynamic":
            raise NotImplementedError(
                f"FP8 experts have blocks of {module.block_size} and {module.activation_scheme} "
                "activation scales, but the scales must be dynamic, and any blocks 128 x 128, "
                "64 x 64, 32 x 32 or 1 x 32"
            )
        # They are parameters that require grad, though nothing trains them.
        weight, scale = weight.detach(), scale.detach().mT
        if module.block_size is None:  # In a small model, its shape would be that of blocks.
            scale = scale[:, 0]
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    return _Projection(weight if module.is_transposed else weight.mT, bias, scale)


def _forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """[T, H] activations and [T, k] ids and weights give [T, H]."""
    first = _projection(module, "gate_up_proj" if module.has_gate else "up_proj")
    second = _projection(module, "down_proj")
    x = hidden_states.to(compute_dtype(second.weight if second.scale is None else hidden_states))
    activation = _activation(module)
    # Such weights, as torchao's are, can be asked for one GEMM at a time, but not for a layer.
    is_wrapped = is_foreign(type(first.weight)) or is_foreign(type(second.weight))
    if activation is None or is_wrapped or getattr(module, "has_post_expert_norm", False):
        y = _step_by_step(module, (first, second), x, top_k_index, top_k_weights)
    else:
        y = moe(
            x,
            first.weight,
            second.weight,
            top_k_index if top_k_index.dtype == torch.int32 else top_k_index.long(),
            top_k_weights,
            bias_in=first.bias,
            bias_out=second.bias,
            scale_in=first.scale,
            scale_out=second.scale,
            out_dtype=x.dtype if x.dtype == hidden_states.dtype else torch.float32,
            **activation,
        )
    return y.to(hidden_states.dtype)


def _step_by_step(
    module: Any, projections: tuple[_Projection, ...], x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """For a module with a gate, a norm or GEMMs of its own.

    The GEMMs leave zeros for the slots of other ranks' experts, and take no gradient from them.
    """
    routing = Routing(ids, module.num_experts)
    rows = projections[0].apply(routing.gather(x), routing.offs, x.dtype)
    rows = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
    # A norm is the module's own code, which takes the module's own type.
    has_norm = getattr(module, "has_post_expert_norm", False)
    # Weighting may bring a result into the range of f16, so it stays in f32 until then.
    unweighted = torch.float32 if x.dtype == torch.float16 else x.dtype
    rows = projections[1].apply(rows, routing.offs, x.dtype if has_norm else unweighted)

    if has_norm:
        is_elsewhere = (routing.row_experts == module.num_experts).unsqueeze(1)
        # A norm of zeros may be NaN, which would reach the gradient of its parameters.
        rows = rows.masked_fill(is_elsewhere, 1)
        expert_ids = routing.row_experts.clamp(max=module.num_experts - 1).long()
        rows = module._apply_post_expert_norm(rows, expert_ids).masked_fill(is_elsewhere, 0)
    return routing.combine(rows.float() if rows.dtype == torch.float16 else rows, weights)
