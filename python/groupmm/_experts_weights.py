"""How an experts module of transformers holds quantised weights.

A projection such as `down_proj` stays a parameter under its own name, so that PEFT finds it. It
holds the codes, with N before K. Its scales and the rest are parameters beside it, such as
`down_proj_scale`, and their types say which format it is. Or else it is a tensor of torchao's.
"""

from typing import Any

import torch
from torch import Tensor, nn

from . import UnsupportedOptionError
from ._experts_torchao import FP8, FP8_BLOCKS, Weights, is_of_torchao, is_weight_only, transpose_of
from .torch import QuantizedWeights

PROJECTIONS = "gate_up_proj", "up_proj", "down_proj"
# As compressed-tensors, gpt-oss and block FP8 name them.
_SCALES = "_scale", "_scales", "_scale_inv"


def projections(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _scales(module: Any, name: str) -> Tensor | None:
    for suffix in _SCALES:
        scales: Tensor | None = getattr(module, name + suffix, None)
        if scales is not None:
            return scales
    return None


def is_quantized(module: Any, name: str) -> bool:
    return _scales(module, name) is not None or is_of_torchao(getattr(module, name))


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
    if tuple(blocks or ()) not in FP8_BLOCKS or activation_scheme != "dynamic":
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
    if values.dtype in FP8:
        return _fp8(module, name, values, scales)
    refuse_cast(name, values)
    refuse_cast(f"{name}'s scales", scales)
    if scales.dtype not in FP8:
        return QuantizedWeights.mxfp4(values, scales)
    if (multipliers := getattr(module, f"{name}_scale_2", None)) is None:
        multipliers = _multipliers(getattr(module, f"{name}_global_scale"), values.shape[1])
    return QuantizedWeights.nvfp4(values, scales, multipliers)


def weights_of(module: Any, name: str) -> Weights:
    """The projection as [E, K, N]."""
    if (scales := _scales(module, name)) is not None:
        return Weights(_packed(module, name, scales))
    weight: Tensor = getattr(module, name)
    if is_of_torchao(weight) and is_weight_only(weight):
        return transpose_of(weight).mT if module.is_transposed else transpose_of(weight)
    return Weights(weight if module.is_transposed else weight.mT)


def is_frozen(module: Any, key: str) -> bool:
    """Whether the parameter of that name is part of a quantised projection."""
    names = [x for x in projections(module) if key.startswith(x) and key != f"{x}_bias"]
    return bool(names) and is_quantized(module, names[0])
