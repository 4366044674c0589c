"""The expert layers of PyTorch, vLLM 0.36, SonicMoE 0.1.2, transformers 5.27 and aiter 0.1.7.

Each function gives a forward pass on the case's own tensors, or None if the peer has no such layer.
"""

import importlib.util
import os
from collections.abc import Callable
from typing import Any

import torch
from moe_cases import BLOCK, FORMATS, Case, Forward, Projection
from torch import Tensor


def _vllm_arguments(case: Case) -> tuple[dict[str, Any], Any]:
    """What both of vLLM's layers are called with, and the scales and biases."""
    # Otherwise the rows' scales are rounded to powers of two, which no other candidate does.
    os.environ.setdefault("VLLM_USE_DEEP_GEMM_E8M0", "0")
    from vllm.model_executor.layers.fused_moe import config
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    biases = {"w1_bias": case.up.bias, "w2_bias": case.down.bias}
    if case.shape.suite == "fp8":
        scales = case.up.scale, case.down.scale
        quant = config.fp8_w8a8_moe_quant_config(*scales, block_shape=[BLOCK, BLOCK], **biases)
    else:
        quant = config.biased_moe_quant_config(**biases)
    activations = {"swiglu": MoEActivation.SILU, "gpt_oss": MoEActivation.SWIGLUOAI}
    arguments = {
        "hidden_states": case.x,
        "w1": case.up.weight,
        "w2": case.down.weight,
        "topk_weights": case.weights,
        "topk_ids": case.ids,
        "activation": activations[case.shape.activation],
        "global_num_experts": case.shape.experts,
        "expert_map": None,
        "apply_router_weight_on_input": False,
    }
    return arguments, quant


def vllm_triton(case: Case) -> Forward | None:
    if case.backward or case.shape.suite in FORMATS:
        return None
    arguments, quant = _vllm_arguments(case)
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    return lambda: fused_experts(**arguments, quant_config=quant)


def vllm_deepgemm(case: Case) -> Forward | None:
    shape = case.shape
    # It has no biases, and vLLM does not use it for fewer tokens than a tile has rows.
    if shape.suite != "fp8" or shape.activation != "swiglu" or len(case.x) < BLOCK:
        return None
    arguments, quant = _vllm_arguments(case)
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.fused_moe import config, modular_kernel
    from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmExperts
    from vllm.model_executor.layers.fused_moe.prepare_finalize import no_dp_ep
    from vllm.utils.deep_gemm import is_deep_gemm_supported
    from vllm.v1.worker import workspace

    if not is_deep_gemm_supported():
        return None
    if not workspace.is_workspace_manager_initialized():
        workspace.init_workspace_manager(case.x.device)
    with set_current_vllm_config(VllmConfig()):
        layer = config.FusedMoEConfig(
            num_experts=shape.experts,
            experts_per_token=shape.top_k,
            hidden_dim=shape.hidden,
            intermediate_size=shape.intermediate,
            num_local_experts=shape.experts,
            num_logical_experts=shape.experts,
            activation=arguments["activation"],
            device=case.x.device,
            routing_method=config.RoutingMethodType.Renormalize,
            moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
            in_dtype=case.x.dtype,
        )
        kernel = modular_kernel.FusedMoEKernel(
            no_dp_ep.MoEPrepareAndFinalizeNoDPEPModular(), DeepGemmExperts(layer, quant)
        )
    return lambda: kernel.apply(**arguments)


def sonicmoe(case: Case) -> Forward | None:
    """The steps of its top-k layer that follow the router.

    Its one public call that takes ids lets `top_k` vary by token, which costs it another kernel.
    """
    if case.shape.suite != "training" or case.shape.activation != "swiglu":
        return None
    from sonicmoe import functional
    from sonicmoe.enums import ActivationType

    (tokens, top_k), slots, experts = case.ids.shape, case.ids.numel(), case.shape.experts

    def forward() -> Tensor:
        counts, offsets = case.ids.new_empty(experts), case.ids.new_empty(experts + 1)
        order = [case.ids.new_empty(slots) for _ in range(3)]
        functional.TC_topk_router_metadata_triton(case.ids, experts, counts, offsets, *order)
        w_in, w_out = case.up.weight.permute(1, 2, 0), case.down.weight.permute(1, 2, 0)
        shared = top_k, *order, None, False, ActivationType.SWIGLU
        is_inference, gates_first = not case.backward, True
        rows = functional._UpProjection.apply(
            case.x, w_in, None, offsets, slots, *shared, is_inference, gates_first
        )
        return functional._DownProjection.apply(
            *rows, w_out, None, case.weights, offsets, tokens, *shared
        )

    return forward


def transformers_grouped_mm(case: Case) -> Forward | None:
    shape = case.shape
    if shape.suite in ("fp8", *FORMATS):
        return None
    import transformers
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    is_gpt_oss = shape.activation == "gpt_oss"
    config = (transformers.GptOssConfig if is_gpt_oss else transformers.MixtralConfig)(
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_local_experts=shape.experts,
    )
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        module = (GptOssExperts if is_gpt_oss else MixtralExperts)(config)
    # The case's tensors are no `Parameter`s, so they replace those as plain attributes.
    module._parameters.clear()
    module.gate_up_proj, module.down_proj = case.up.weight, case.down.weight
    module.gate_up_proj_bias, module.down_proj_bias = case.up.bias, case.down.bias
    module.is_transposed = False
    ids = case.ids.long()
    return lambda: module(case.x, ids, case.weights)


def _in_bf16(projection: Projection) -> Tensor:
    """PyTorch gets quantised weights widened, and that is not timed."""
    if projection.scale is None:
        return projection.weight
    return torch.stack([projection.widened(e).bfloat16() for e in range(len(projection.weight))])


def torch_loop(case: Case) -> Forward:
    """A loop over the experts that have rows. It waits for the device, so it needs `--eager`."""
    stacks, top_k = (_in_bf16(case.up), _in_bf16(case.down)), case.shape.top_k

    def forward() -> Tensor:
        (ids, slots), y = case.ids.flatten().sort(), torch.zeros_like(case.x, dtype=torch.float32)
        live, counts = ids.unique_consecutive(return_counts=True)
        (w_in, w_out), sizes, tokens = (x.unbind() for x in stacks), counts.tolist(), slots // top_k
        rows = []
        for expert, x in zip(live.tolist(), case.x[tokens].split(sizes), strict=True):
            h = case.experts.activate(case.up.biased(x @ w_in[expert].T, expert))
            rows.append(case.down.biased(h @ w_out[expert].T, expert))
        weighted = torch.cat(rows) * case.weights.view(-1, 1)[slots]
        return y.index_add(0, tokens, weighted).bfloat16()

    return forward


def torch_grouped_mm(case: Case) -> Forward:
    w_in, w_out = _in_bf16(case.up), _in_bf16(case.down)
    experts = torch.arange(len(w_in), dtype=torch.int32, device=w_in.device)

    def forward() -> Tensor:
        (ids, slots), y = case.ids.flatten().sort(), torch.zeros_like(case.x, dtype=torch.float32)
        offs = torch.searchsorted(ids, experts, right=True, out_int32=True)
        tokens = slots // case.shape.top_k
        h = case.up.biased(torch._grouped_mm(case.x[tokens], w_in.mT, offs), ids)
        rows = case.down.biased(torch._grouped_mm(case.experts.activate(h), w_out.mT, offs), ids)
        return y.index_add(0, tokens, rows * case.weights.view(-1, 1)[slots]).bfloat16()

    return forward


def aiter_fused_moe(case: Case) -> Forward | None:
    """Its kernels read weights that were shuffled beforehand."""
    if case.shape.suite not in ("bf16", "fp8") or case.shape.activation != "swiglu":
        return None
    from aiter import QuantType
    from aiter.fused_moe import fused_moe
    from aiter.ops.shuffle import shuffle_weight

    weights = [shuffle_weight(it.weight.detach(), layout=(16, 16)) for it in (case.up, case.down)]
    scales = {"w1_scale": case.up.scale, "w2_scale": case.down.scale}
    kind = QuantType.No if case.up.scale is None else QuantType.per_128x128
    return lambda: fused_moe(case.x, *weights, case.weights, case.ids, quant_type=kind, **scales)


# Each name begins with that of the package it needs.
PEERS: dict[str, Callable[[Case], Forward | None]] = {
    "vllm-triton": vllm_triton,
    "vllm-deepgemm": vllm_deepgemm,
    "sonicmoe": sonicmoe,
    "transformers": transformers_grouped_mm,
    "aiter": aiter_fused_moe,
    "torch-loop": torch_loop,
    "torch-grouped-mm": torch_grouped_mm,
}


def installed() -> list[str]:
    """PyTorch's own are timed only when they are named. Without ROCm, aiter is another package."""
    left_out = ("torch",) if torch.version.hip else ("torch", "aiter")
    names = [name for name in PEERS if not name.startswith(left_out)]
    return [name for name in names if importlib.util.find_spec(name.partition("-")[0])]
