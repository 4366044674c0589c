"""Tiny quantised checkpoints, each beside a plain one with the weights that it stands for."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

SHARED = {
    "vocab_size": 64,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "num_experts_per_tok": 2,
    "initializer_range": 0.05,
    "eos_token_id": None,
}
MODELS = {
    "GptOss": {"num_local_experts": 2, "intermediate_size": 96},
    "Qwen3Moe": {"num_experts": 2, "moe_intermediate_size": 128},
    "Mixtral": {"num_local_experts": 2, "intermediate_size": 128},
    "DeepseekV4": {
        "n_routed_experts": 2,
        "moe_intermediate_size": 128,
        "q_lora_rank": 128,
        "o_lora_rank": 64,
        "o_groups": 2,
        "num_attention_heads": 4,
        "hc_sinkhorn_iters": 2,
        "mlp_layer_types": ["moe", "moe"],
    },
}
EXPERTS, ATTENTION = r".*\.experts\.\d+\.", r".*attn\.(\w_proj|wq_a|wo_a)"


class Checkpoint(NamedTuple):
    packed: Path
    widened: Path


def plain_model(name, **changes):
    """Every token goes to both experts, so that no rounding can send it to another."""
    config = getattr(transformers, f"{name}Config")(**SHARED | MODELS[name] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for key, parameter in model.named_parameters():
        if key.endswith("proj_bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def tensors_in(folder):
    return load_file(folder / "model.safetensors")


def write(folder, model, quantization_config, pattern, convert):
    """`convert(key, weight)` gives the stored tensors, and the weight that they stand for."""
    found = Checkpoint(folder / "packed", folder / "widened")
    for place in found:
        model.save_pretrained(place)
    packed, widened = {}, {}
    for key, tensor in tensors_in(found.packed).items():
        stored, widened[key] = (
            convert(key, tensor) if re.match(pattern, key) else ({key: tensor}, tensor)
        )
        packed |= stored
    for place, tensors in zip(found, (packed, widened), strict=True):
        tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
        save_file(tensors, place / "model.safetensors", {"format": "pt"})
    config = json.loads((found.packed / "config.json").read_text())
    (found.packed / "config.json").write_text(
        json.dumps(config | {"quantization_config": quantization_config})
    )
    return found


def random_mxfp4(*shape):
    codes = torch.randint(256, (*shape[:-1], shape[-1] // 32, 16)).to(torch.uint8)
    return codes, torch.randint(119, 123, codes.shape[:-1]).to(torch.uint8)


def gpt_oss(folder, layers=r"\d"):
    def convert(key, weight):
        blocks, scales = random_mxfp4(*weight.mT.shape)
        stored = {f"{key}_blocks": blocks, f"{key}_scales": scales}
        return stored, convert_moe_packed_tensors(blocks, scales)

    pattern = rf".*\.{layers}\.mlp\.experts\.\w+_proj$"
    return write(folder, plain_model("GptOss"), {"quant_method": "mxfp4"}, pattern, convert)


def block_fp8(folder, name="Qwen3Moe", scale_dtype=torch.float32, **changes):
    """With DeepSeek-V4's experts in FP4."""
    is_v4 = name == "DeepseekV4"
    options = {"scale_fmt": "ue8m0", "expert_dtype": "fp4"} if is_v4 else {}
    config = transformers.FineGrainedFP8Config(**options)
    quantizer = transformers.quantizers.AutoHfQuantizer.from_config(config)

    def convert(key, weight):
        n, k = weight.shape
        if is_v4 and re.match(EXPERTS, key):
            codes, scales = random_mxfp4(n, k)
            values, scales = codes.flatten(1).view(torch.int8), scales.view(torch.float8_e8m0fnu)
        else:
            whole = torch.nn.functional.pad(
                weight * torch.rand(()).add(0.5), (0, -k % 128, 0, -n % 128)
            )
            values, scales = Fp8Quantize(quantizer).convert({key: whole}).values()
            scales = scales if is_v4 else scales.to(scale_dtype)
        widened = Fp8Dequantize(quantizer)._dequantize_one(values, scales, weight.dtype)
        scale_key = key.removesuffix("weight") + ("scale" if is_v4 else "weight_scale_inv")
        return {key: values[:n, :k], scale_key: scales}, widened[:n, :k]

    pattern = f"({EXPERTS}\\w+|{ATTENTION}).weight"
    return write(folder, plain_model(name, **changes), config.to_dict(), pattern, convert)


def compressed(folder, preset, targets=EXPERTS, name="Qwen3Moe"):
    """By compressed-tensors' own compressor, with a scale of its own for every group."""
    library = pytest.importorskip("compressed_tensors")
    scheme = library.quantization.preset_name_to_scheme(preset, [f"re:{targets}"])
    largest = {"int": 2 ** (scheme.weights.num_bits - 1), "float": 6}[scheme.weights.type]

    def convert(key, weight):
        linear = torch.nn.Linear(*weight.T.shape, bias=False, dtype=weight.dtype)
        library.quantization.initialize_module_for_quantization(linear, scheme)
        with torch.no_grad():
            for tensor_name, tensor in linear.named_parameters():
                is_zero = tensor_name.endswith("zero_point") and scheme.weights.symmetric
                tensor.copy_(torch.randint(1, 4, tensor.shape) * (not is_zero))
            linear.weight.copy_(weight)
            whole = getattr(linear, "weight_global_scale", torch.ones(1)).item()
            powers = torch.randint(-3, -1, linear.weight_scale.shape).float().exp2()
            linear.weight_scale.copy_(powers * 2.0 ** -int(largest - 1).bit_length() * whole)
        library.compressors.compress_module(linear)
        stored = {key.removesuffix("weight") + x: y.clone() for x, y in linear.state_dict().items()}
        library.compressors.decompress_module(linear)
        return stored, linear.weight.detach().to(weight.dtype)

    scheme.format = library.compressors.format.infer_module_format(torch.nn.Linear, scheme)
    config = library.quantization.QuantizationConfig(
        config_groups={"group_0": scheme}, format=scheme.format, quantization_status="compressed"
    )
    described = json.loads(config.model_dump_json())
    return write(folder, plain_model(name), described, f"({targets}).*weight", convert)
