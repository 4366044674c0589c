"""Reads torchao's weight-only tensors as `QuantizedWeights`, where a format fits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from . import UnsupportedOptionError
from ._pytorch import is_traced, version_of
from .torch import QuantizedWeights

FP8 = torch.float8_e4m3fn, torch.float8_e4m3fnuz
FP8_BLOCKS = (), (128, 128), (64, 64), (32, 32), (1, 32)
# A tensor has one of these if it also changes the activations.
_OF_ACTIVATIONS = "act_quant_kwargs", "activation_quantization", "act_pre_scale"
_UP_TO_4_BITS = tuple(getattr(torch, f"int{bits}") for bits in range(1, 5))
# For the codes of each integer tensor: the state of its parts, and what they were repacked to.
_REPACKED: Any = WeakIdKeyDictionary()


class Weights(NamedTuple):
    """It stands for `stack + a @ b`, where `offsets` has any such factors."""

    stack: Any
    offsets: tuple[Tensor, Tensor] | None = None

    @property
    def mT(self) -> "Weights":
        return Weights(self.stack.mT, self.offsets and (self.offsets[1].mT, self.offsets[0].mT))


def is_of_torchao(weight: Tensor) -> bool:
    return type(weight).__module__.startswith("torchao.") and hasattr(weight, "qdata")


def is_weight_only(weight: Any) -> bool:
    if getattr(weight, "activation_dtype", None) in FP8:
        return False
    return all(getattr(weight, name, None) is None for name in _OF_ACTIVATIONS)


def _shared(weight: Any) -> QuantizedWeights | None:
    """Its transpose, in its own memory."""
    kind, codes, scales = type(weight).__name__, weight.qdata, weight.scale
    if codes.stride(-1) != 1 or getattr(weight, "is_swizzled_scales", False):
        return None
    experts, n, k = weight.shape
    if kind == "Float8Tensor" and codes.dtype in FP8:
        block = tuple(weight.block_size[1:])
        if block in FP8_BLOCKS or block in ((1, k), (n, k)):
            return QuantizedWeights.fp8(codes, scales.expand(experts, -1, -1))
    if kind == "NVFP4Tensor":
        whole = weight.per_tensor_scale
        whole = codes.new_ones(1, dtype=torch.float32) if whole is None else whole.flatten()
        return QuantizedWeights.nvfp4(codes, scales, whole.expand(experts))
    if kind == "MXTensor" and weight.block_size == 32:
        if weight.elem_dtype == torch.float4_e2m1fn_x2:
            return QuantizedWeights.mxfp4(codes, scales.view(experts, n, -1))
        if weight.elem_dtype in FP8:
            return QuantizedWeights.fp8(codes, scales.view(experts, n, -1))
    return None


def _is_int4(weight: Any) -> bool:
    is_narrow = getattr(weight, "target_dtype", None) in _UP_TO_4_BITS
    if type(weight).__name__ != "Int4Tensor" and not is_narrow:
        return False
    return tuple(weight.block_size[:2]) == (1, 1) and weight.block_size[2] % 32 == 0


def _repack(weight: Any) -> Weights:
    """Its transpose. torchao's codes are signed, and its zero points may be any numbers."""
    codes, scales, zeros = weight.qdata.view(torch.uint8), weight.scale, weight.zero_point
    if type(weight).__name__ == "Int4Tensor":
        scales, offsets = scales.mT, zeros.mT
    else:
        codes = codes[..., ::2] & 15 | codes[..., 1::2] << 4
        offsets = -zeros.float() * scales.float() if zeros.is_floating_point() else None
    packed = (codes ^ 0x88).contiguous().view(torch.int32)
    if offsets is None:
        return Weights(QuantizedWeights.int4(packed, scales, zeros + 8 if zeros.any() else None))
    # Each offset multiplies the sum of its group's activations.
    groups = torch.eye(offsets.shape[2], dtype=offsets.dtype, device=offsets.device)
    sums = groups.repeat_interleave(weight.block_size[2], 1).expand(len(packed), -1, -1)
    return Weights(QuantizedWeights.int4(packed, scales), (sums.mT, offsets.contiguous().mT))


def _repacked(weight: Any) -> Weights:
    """It is kept until the tensor changes."""
    parts = weight.qdata, weight.scale, weight.zero_point
    state = [(id(x), x.is_inference() or version_of(x)) for x in (weight, *parts)]
    known: tuple[Any, Weights] | None = _REPACKED.get(weight.qdata)
    if known is None or known[0] != state:
        # A later call may train, and could not save a tensor of inference mode.
        with torch.inference_mode(False):
            known = _REPACKED[weight.qdata] = state, _repack(weight)
    return known[1]


def _widened(weight: Any) -> Tensor:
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


def transpose_of(weight: Any) -> Weights:
    """Of a weight-only tensor."""
    if (shared := _shared(weight)) is not None:
        return Weights(shared)
    # A traced program must follow its parameters, so it cannot hold a copy.
    if _is_int4(weight) and not is_traced():
        return _repacked(weight)
    return Weights(_widened(weight).mT)
