"""How an experts module of transformers holds quantised weights.

A projection such as `down_proj` stays a parameter under its own name, so that PEFT finds it. It
holds the codes, with N before K. Its scales and the rest are parameters beside it, such as
`down_proj_scale`, and their types say which format it is. Or else it is a tensor of torchao's.
"""

from typing import Any

import torch
from torch import Tensor, nn

from . import UnsupportedOptionError
from .torch import QuantizedWeights

PROJECTIONS = "gate_up_proj", "up_proj", "down_proj"
# As compressed-tensors, gpt-oss and block FP8 name them.
_SCALES = "_scale", "_scales", "_scale_inv"
_FP8 = torch.float8_e4m3fn, torch.float8_e4m3fnuz
_FP8_BLOCKS = (), (128, 128), (64, 64), (32, 32), (1, 32)
# A tensor of torchao's has one of these if it also changes the activations.
_OF_ACTIVATIONS = "act_quant_kwargs", "activation_quantization", "act_pre_scale"


def projections(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _scales(module: Any, name: str) -> Tensor | None:
    for suffix in _SCALES:
        scales: Tensor | None = getattr(module, name + suffix, None)
        if scales is not None:
            return scales
    return None


def _is_of_torchao(weight: Tensor) -> bool:
    return type(weight).__module__.startswith("torchao.") and hasattr(weight, "qdata")


def is_quantized(module: Any, name: str) -> bool:
    return _scales(module, name) is not None or _is_of_torchao(getattr(module, name))


def is_packed_here(module: nn.Module) -> bool:
    """Whether groupmm put its codes there, which no other implementation can read."""
    return "has_halves_apart" in vars(module)


def plain_shape(module: Any, name: str) -> tuple[int, ...]:
    """The shape that the parameter would have in bf16."""
    if (scales := _scales(module, name)) is None:
        return tuple(getattr(module, name).shape)
    experts, k, n = _packed(module, name, scales).shape
    return (experts, k, n) if module.is_transposed else (experts, n, k)


def hold(module: Any, tensors: dict[str, Tensor], has_halves_apart: bool) -> None:
    """`has_halves_apart` says that no FP8 scale covers both gates and ups."""
    for name, tensor in tensors.items():
        setattr(module, name, nn.Parameter(tensor, requires_grad=False))
    module.has_halves_apart = has_halves_apart


def by_parameter(name: str, weights: QuantizedWeights) -> dict[str, Tensor]:
    """What `hold` takes for them."""
    tensors = {name: weights.packed, f"{name}_scale": weights.scales}
    if weights.global_scales is not None:
        tensors[f"{name}_scale_2"] = weights.global_scales
    return tensors


def check_fp8_config(blocks: Any, activation_scheme: str) -> None:
    """The blocks are read from the scales' shape, which could stand for others than these."""
    if tuple(blocks or ()) not in _FP8_BLOCKS or activation_scheme != "dynamic":
        raise UnsupportedOptionError(
            f"FP8 experts have blocks of {blocks} and {activation_scheme} activation scales, but "
            "the scales must be dynamic, and any blocks 128 x 128, 64 x 64, 32 x 32 or 1 x 32"
        )


def _fp8(module: Any, name: str, values: Tensor, scales: Tensor) -> QuantizedWeights:
    if is_packed_here(module):
        is_apart = module.has_halves_apart
    else:  # it is transformers' `FP8Experts`
        check_fp8_config(module.block_size, module.activation_scheme)
        is_apart = module.block_size is None
    if is_apart and name == "gate_up_proj" and scales.dim() == 3:
        # In a small model, their shape would also be that of blocks which span both halves.
        if scales.shape[1:] == (2, 1):
            scales = scales.flatten(1)
        elif scales.shape[1] != values.shape[1]:
            scales = torch.unflatten(scales, 1, (2, -1))
    return QuantizedWeights.fp8(values, scales)


def _multipliers(divisors: Tensor, n: int) -> Tensor:
    """compressed-tensors has a divisor for each of an expert's gate, up and down projections."""
    experts, parts = divisors.shape
    if parts == 1:
        return divisors.flatten().reciprocal()
    return divisors.unsqueeze(2).expand(experts, parts, n // parts).reciprocal().flatten(1)


def refuse_cast(name: str, tensor: Tensor) -> None:
    """For a tensor of 8-bit numbers, which `to(dtype)` widens as it does any other."""
    if tensor.dtype.itemsize > 1:
        rule = "{} must have an 8-bit type, and not {}; do not cast a quantised model"
        raise UnsupportedOptionError(rule, name, tensor.dtype)


def _packed(module: Any, name: str, scales: Tensor) -> QuantizedWeights:
    """It is made for each call, since offloading and sharding replace the parameters."""
    values = getattr(module, name)
    if values.dtype == torch.int32:
        return QuantizedWeights.int4(values, scales, getattr(module, f"{name}_zero_point", None))
    if values.dtype in _FP8:
        return _fp8(module, name, values, scales)
    refuse_cast(name, values)
    refuse_cast(f"{name}'s scales", scales)
    if scales.dtype not in _FP8:
        return QuantizedWeights.mxfp4(values, scales)
    if (multipliers := getattr(module, f"{name}_scale_2", None)) is None:
        multipliers = _multipliers(getattr(module, f"{name}_global_scale"), values.shape[1])
    return QuantizedWeights.nvfp4(values, scales, multipliers)


def _is_weight_only(weight: Any) -> bool:
    if getattr(weight, "activation_dtype", None) in _FP8:
        return False
    return all(getattr(weight, name, None) is None for name in _OF_ACTIVATIONS)


def _shared_with_torchao(weight: Any) -> QuantizedWeights | None:
    """The transpose of a weight-only tensor, in its own memory, if the kernels take its format."""
    kind, codes, scales = type(weight).__name__, weight.qdata, weight.scale
    if codes.stride(-1) != 1 or getattr(weight, "is_swizzled_scales", False):
        return None
    experts, n, k = weight.shape
    if kind == "Float8Tensor" and codes.dtype in _FP8:
        block = tuple(weight.block_size[1:])
        if block in _FP8_BLOCKS or block in ((1, k), (n, k)):
            return QuantizedWeights.fp8(codes, scales.expand(experts, -1, -1))
    if kind == "NVFP4Tensor":
        whole = weight.per_tensor_scale
        whole = codes.new_ones(1, dtype=torch.float32) if whole is None else whole.flatten()
        return QuantizedWeights.nvfp4(codes, scales, whole.expand(experts))
    if kind == "MXTensor" and weight.block_size == 32:
        if weight.elem_dtype == torch.float4_e2m1fn_x2:
            return QuantizedWeights.mxfp4(codes, scales.view(experts, n, -1))
        if weight.elem_dtype in _FP8:
            return QuantizedWeights.fp8(codes, scales.view(experts, n, -1))
    return None


def _widened_from_torchao(weight: Any) -> Tensor:
    """As torchao's own layers do for each call."""
    if type(weight).__name__ == "Int4Tensor":  # which has no method for it
        pairs = weight.qdata.view(torch.int8)
        codes = torch.stack((pairs << 4 >> 4, pairs >> 4), -1)
        scales, offsets = (x.mT.float().unsqueeze(-1) for x in (weight.scale, weight.zero_point))
        groups: Tensor = codes.view(*scales.shape[:-1], -1) * scales + offsets
        return groups.flatten(-2).to(weight.dtype)
    # Every tensor has PyTorch's own method of that name, which is for other types.
    if type(weight).dequantize is Tensor.dequantize:
        rule = "experts cannot be torchao's {}, whose layout is that of one kernel"
        raise UnsupportedOptionError(rule, type(weight).__name__)
    widened: Tensor = weight.dequantize()
    return widened


def stack_of(module: Any, name: str) -> Tensor | QuantizedWeights:
    """The projection as [E, K, N]."""
    if (scales := _scales(module, name)) is not None:
        return _packed(module, name, scales)
    weight: Tensor = getattr(module, name)
    if _is_of_torchao(weight) and _is_weight_only(weight):
        if (shared := _shared_with_torchao(weight)) is not None:
            return shared.mT if module.is_transposed else shared
        weight = _widened_from_torchao(weight)
    return weight if module.is_transposed else weight.mT
