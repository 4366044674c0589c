"""An experts implementation for Hugging Face transformers.

Call `register()`, and then load a model with `experts_implementation="groupmm"`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import ArgumentValueError, UnsupportedOptionError
from ._experts_fnuz import tuned_fp8_type
from ._experts_frozen import refusing_gradients
from ._experts_loading import keep_experts_packed, quantizers
from ._experts_peft import Adapter, joined, lora_arguments, serve_peft, take_adapter
from ._experts_selection import NAME, check_models, experts_of
from ._experts_weights import by_parameter, hold, is_frozen, is_quantized, projections, weights_of
from ._pytorch import PLAIN, has_values, is_foreign
from .torch import QuantizedWeights, Routing, compute_dtype, grouped_mm, moe

__all__ = ["quantize_experts", "register", "set_options"]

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
# Those of `moe` for an activation, or None if it has no such one.
_Arguments: TypeAlias = dict[str, Any] | None


def register() -> None:
    """Make "groupmm" a name that `experts_implementation` takes. It may be called again.

    A model whose experts would not call it then refuses that name. Quantised experts that are
    loaded with it stay packed, and PEFT's adapters on experts are never merged.
    """
    from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(NAME, _forward)
    FP8ExpertsInterface.register(NAME, _forward)
    check_models()
    keep_experts_packed()
    serve_peft()


def _experts_in(model: nn.Module) -> dict[str, Any]:
    if not (found := {path: module for path, (module, _) in experts_of(model).items()}):
        rule = "`model` is a {}, which has no experts that call an experts implementation"
        raise ArgumentValueError(rule, type(model).__name__)
    return found


def set_options(
    model: nn.Module,
    *,
    batch_invariant: bool = False,
    allow_tf32: bool | None = None,
    max_sms: int | None = None,
    rows_hint: int | None = None,
) -> None:
    """Give these options of `moe` to all experts in `model`, in place of any earlier ones."""
    options: dict[str, Any] = {
        "batch_invariant": batch_invariant,
        "allow_tf32": allow_tf32,
        "max_sms": max_sms,
        "rows_hint": rows_hint,
    }
    x = torch.empty(0, 8, device="meta")
    grouped_mm(x, x.new_empty(1, 8, 8), sizes=[0], **options)  # which refuses bad ones
    for path, (_, wanted) in experts_of(model).items():
        if wanted != NAME:
            rule = 'the experts {} have the implementation "{}", which takes no such options'
            raise ArgumentValueError(rule, path, wanted)
    for module in _experts_in(model).values():
        module.groupmm_options = options


def quantize_experts(model: nn.Module, format: str, *, group_size: int | None = None) -> None:
    """Replace the experts' weights with `QuantizedWeights.quantize` of them, and select groupmm.

    They are then frozen. `save_pretrained` writes them packed, and after `register()`,
    `from_pretrained` reads that.
    """
    from transformers import PreTrainedModel

    def quantized(stack: Any) -> QuantizedWeights:
        return QuantizedWeights.quantize(stack, format, group_size=group_size)

    register()
    root: Any = next((x for x in model.modules() if isinstance(x, PreTrainedModel)), model)
    experts = _experts_in(root)
    weights = [(path, x, name) for path, x in experts.items() for name in projections(x)]
    for path, module, name in weights:  # so that a refusal leaves the model as it was
        weight = getattr(module, name)
        is_elsewhere = type(weight) not in PLAIN or (weight.is_meta and hasattr(module, "_hf_hook"))
        if is_quantized(module, name) or is_elsewhere:
            rule = "{}.{} is quantised, sharded or offloaded, but must be a plain parameter"
            raise UnsupportedOptionError(rule, path, name)
        if has_values(weight) and not weight.isfinite().all():
            raise ArgumentValueError("{}.{} has NaN or infinity", path, name)
        quantized(weights_of(module, name).stack[:0])
    if isinstance(root, PreTrainedModel):
        root.set_experts_implementation(NAME)
    held: dict[str, Tensor] = {}
    for path, module, name in weights:
        tensors = by_parameter(name, quantized(weights_of(module, name).stack))
        hold(module, tensors, has_halves_apart=False)
        module.config._experts_implementation = NAME
        held |= {f"{path}.{key}": tensor.to("meta") for key, tensor in tensors.items()}
    if isinstance(root, PreTrainedModel):
        quantizers().mark_as_quantized(root, format, held)


# Dynamo would misread a function's `__qualname__`.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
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
    weight: Any  # a stack [E, K, N], which may be quantised
    bias: Tensor | None
    adapter: Adapter | None

    def apply(self, rows: Tensor, offs: Tensor, **options: Any) -> Tensor:
        if isinstance(self.weight, Tensor):
            rows = rows.to(compute_dtype(self.weight))
        result = grouped_mm(rows, self.weight, offs, self.bias, **options)
        if self.adapter is None:
            return result
        a, b, scale, _ = self.adapter.stacked()
        of_shrink: dict[str, Any] = options | {"out_dtype": rows.dtype, "alpha": scale}
        shrunk = grouped_mm(rows, a.to(rows.dtype), offs, **of_shrink)
        return result + grouped_mm(shrunk, b.to(rows.dtype), offs, **options)


def _projection(module: Any, name: str) -> _Projection:
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    (stack, offsets), adapter = weights_of(module, name), take_adapter(module, name)
    # PEFT's matrices would pass for those of fewer experts, with a higher rank.
    if adapter is not None and adapter.experts != stack.shape[0]:
        rule = "{} has an adapter for {} experts, but this rank holds {}"
        raise UnsupportedOptionError(rule, name, adapter.experts, stack.shape[0])
    if offsets is not None:
        adapter = joined([Adapter(*offsets, 1.0, len(stack)), *([adapter] if adapter else [])])
    return _Projection(stack, bias, adapter)


def _has_fp8_units(x: Tensor, weights: QuantizedWeights) -> bool:
    """The tuned FP8 kernels take scales for 128 elements of K, or more."""
    is_coarse = weights.scales.dim() < 3 or weights.scales.shape[-1] <= -(-x.shape[-1] // 128)
    return is_coarse and weights.packed.dtype == tuned_fp8_type(x.device)


def _weights(module: Any, first: Any, second: Any, x: Tensor) -> dict[str, Any]:
    """Block FP8 is meant for FP8 activations. Those are less exact, so they must be faster."""
    formats = [isinstance(it, QuantizedWeights) and it.format for it in (first, second)]
    is_block_fp8 = formats == ["fp8", "fp8"] and hasattr(module, "down_proj_scale_inv")
    if not (is_block_fp8 and _has_fp8_units(x, first)):
        return {"w_in": first, "w_out": second}
    arguments: dict[str, Any] = {}
    for side, weights in ("in", first), ("out", second):
        scales = weights.scales.movedim(-1, 1)
        scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
        arguments |= {f"w_{side}": weights.packed.mT, f"scale_{side}": scales}
    return arguments


def _forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """[T, H] activations and [T, k] ids and weights give [T, H]."""
    first, second = (_projection(module, name) for name in projections(module))
    plain = [x.weight for x in (first, second) if isinstance(x.weight, Tensor)]
    x = hidden_states.to(compute_dtype(plain[-1] if plain else hidden_states))
    activation, options = _activation(module), vars(module).get("groupmm_options", {})
    # Such weights, as torchao's for training are, can be asked for a GEMM, but not for a layer.
    is_wrapped = any(is_foreign(type(weight)) for weight in plain)
    if activation is None or is_wrapped or getattr(module, "has_post_expert_norm", False):
        y = _step_by_step(module, (first, second), x, top_k_index, top_k_weights, options)
    else:
        y = moe(
            x,
            **_weights(module, first.weight, second.weight, x),
            expert_ids=top_k_index if top_k_index.dtype == torch.int32 else top_k_index.long(),
            expert_weights=top_k_weights,
            bias_in=first.bias,
            bias_out=second.bias,
            out_dtype=x.dtype if x.dtype == hidden_states.dtype else torch.float32,
            **lora_arguments(first.adapter, second.adapter, x.dtype),
            **activation,
            **options,
        )
    if len(plain) < 2 or any(type(getattr(module, x)) not in PLAIN for x in projections(module)):
        y = refusing_gradients(y, module, lambda key: is_frozen(module, key))
    return y if y.dtype == hidden_states.dtype else y.to(hidden_states.dtype)


def _step_by_step(
    module: Any,
    gemms: tuple[_Projection, ...],
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    options: dict[str, Any],
) -> Tensor:
    """For a module with a gate, a norm or GEMMs of its own.

    The GEMMs leave zeros for the slots of other ranks' experts, and take no gradient from them.
    """
    routing = Routing(ids, module.num_experts)
    rows = gemms[0].apply(routing.gather(x), routing.offs, out_dtype=x.dtype, **options)
    rows = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
    # A norm is the module's own code, which takes the module's own type.
    has_norm = getattr(module, "has_post_expert_norm", False)
    # Weighting may bring a result into the range of f16, so it stays in f32 until then.
    unweighted = torch.float32 if x.dtype == torch.float16 else x.dtype
    out_dtype = x.dtype if has_norm else unweighted
    rows = gemms[1].apply(rows.to(x.dtype), routing.offs, out_dtype=out_dtype, **options)

    if has_norm:
        is_elsewhere = (routing.row_experts == module.num_experts).unsqueeze(1)
        # A norm of zeros may be NaN, which would reach the gradient of its parameters.
        rows = rows.masked_fill(is_elsewhere, 1)
        expert_ids = routing.row_experts.clamp(max=module.num_experts - 1).long()
        rows = module._apply_post_expert_norm(rows, expert_ids).masked_fill(is_elsewhere, 0)
    return routing.combine(rows.float() if rows.dtype == torch.float16 else rows, weights)
