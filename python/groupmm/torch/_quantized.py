"""`QuantizedWeights`, which makes a `Packed` operand of the tensors of a checkpoint."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _native, _pytorch
from .._errors import ArgumentTypeError, ArgumentValueError, NotDifferentiableError, rename_operands
from . import _int4_layouts as layouts
from ._call import as_list, require_tensors
from ._nearest import FORMATS
from ._op import Op, is_symbolic
from ._packed import Packed, grouped

_FIELDS = "packed", "scales", "global_scales", "zero_points"
_PLAIN_TYPES = torch.bfloat16, torch.float16, torch.float32


class Dequantize(NamedTuple):
    weights: Packed
    dtype: torch.dtype


def _empty(call: Dequantize) -> Tensor:
    """K is contiguous, as it is in the codes."""
    weights = call.weights
    if weights.is_transposed:
        return weights.packed.new_empty(weights.shape, dtype=call.dtype)
    return weights.packed.new_empty(weights.mT.shape, dtype=call.dtype).mT


def _dequantize(call: Dequantize) -> Tensor:
    _native.dequantize(call.weights, out := _empty(call))
    return out


_DEQUANTIZE = Op(
    name="dequantize",
    call=Dequantize,
    arguments="Tensor[] weights, ScalarType dtype, str? formats=None",
    returns="Tensor",
    native=_dequantize,
    dry_run=lambda call: _native.check_weights(call.weights),
    results=_empty,
)


def _frozen(**given: Any) -> list[Tensor]:
    """The tuned kernels need a stride of 1 along K."""
    require_tensors(**given)
    tensors = [x.detach() if x.requires_grad else x for x in given.values()]
    return [x if x.dim() < 3 or x.stride(-1) == 1 else x.contiguous() for x in tensors]


def _checked(weights: Packed) -> Packed:
    """While Dynamo traces, the operator that takes them does this."""
    if is_dynamo_compiling():
        return weights
    first = weights.packed
    for name in _FIELDS[1:]:
        if (other := getattr(weights, name)) is not None and other.device != first.device:
            raise ArgumentValueError(
                f"`{name}` is on {other.device}, but `packed` is on {first.device}"
            )
    if _pytorch.has_values(first):
        _native.check_weights(weights)
    elif not any(map(is_symbolic, weights.tensors)):
        _native.dry_run(lambda: _native.check_weights(weights))
    return weights


def _group_size(format: str, k: int, given: int | None) -> int:
    usual = FORMATS[format][1]
    if given is not None and type(given) is not int:
        kind = type(given).__name__
        raise ArgumentTypeError("`group_size` is a {}, but must be an integer", kind)
    size = next((x for x in usual if k % x == 0), usual[-1]) if given is None else given
    if size not in usual and (format != "int4" or size <= 0 or size % 32):
        rule = "a positive multiple of 32" if format == "int4" else usual[0]
        raise ArgumentValueError(f"`group_size` is {size}, but must be {rule} for {format}")
    if k % size and format != "fp8":
        raise ArgumentValueError(
            f"`weights` has K = {k}, which must be a multiple of {format}'s groups of {size}"
        )
    return size


class QuantizedWeights(_pytorch.ModuleOfBits):
    """Frozen weights in 4 bits or FP8, which stand for a stack [E, K, N] in `grouped_mm` and `moe`.

    Build them with the method that is named after their format. Each takes tensors as checkpoints
    store them, stacked over the experts, and shares their memory unless it says otherwise.

    A module that holds them moves them and saves them as its buffers, and never casts them.
    """

    packed: Tensor
    scales: Tensor
    global_scales: Tensor | None
    zero_points: Tensor | None
    format: str
    is_transposed: bool

    def __init__(self, weights: Packed, layout: str = "", index_type: Any = None) -> None:
        """`layout` and the type of any `g_idx` or unpacked zero points are for `tensors`."""
        if not isinstance(weights, Packed):
            raise ArgumentTypeError("build QuantizedWeights by a format's method, such as mxfp4()")
        super().__init__({name: getattr(weights, name) for name in _FIELDS})
        self.format, self.is_transposed = weights.format, weights.is_transposed
        self._origin = layout, index_type

    @classmethod
    def mxfp4(cls, packed: Tensor, scales: Tensor) -> QuantizedWeights:
        """E2M1 codes in bytes [E, N, K/2] or [E, N, K/32, 16], with E8M0 scales [E, N, K/32]."""
        packed, scales = _frozen(packed=packed, scales=scales)
        has_blocks = packed.dim() == 4 and packed.shape[3] == 16
        packed = packed.flatten(2) if has_blocks else packed
        return cls(_checked(Packed("mxfp4", packed, scales)), "blocks" if has_blocks else "")

    @classmethod
    def nvfp4(cls, packed: Tensor, scales: Tensor, global_scales: Tensor) -> QuantizedWeights:
        """E2M1 codes in bytes [E, N, K/2], with E4M3 scales [E, N, K/16].

        `global_scales` are f32 multipliers, [E] or [E, N]. compressed-tensors stores their inverse.
        """
        tensors = _frozen(packed=packed, scales=scales, global_scales=global_scales)
        return cls(_checked(Packed.from_tensors("nvfp4", tensors)))

    @classmethod
    def int4(
        cls, packed: Tensor, scales: Tensor, zero_points: Tensor | None = None
    ) -> QuantizedWeights:
        """Unsigned codes in int32 [E, N, K/8], with scales [E, N, K/g] for any multiple g of 32.

        A weight is `(code - zero) * scale`, and zero is 8 without `zero_points`. Those are int32
        [E, N/8, K/g], as compressed-tensors packs them, or integers [E, N, K/g], which it packs.
        """
        packed, scales = _frozen(packed=packed, scales=scales)
        unpacked = None
        if zero_points is not None:
            [zero_points] = _frozen(zero_points=zero_points)
            is_unpacked = zero_points.shape == scales.shape and scales.shape[1:2] != (1,)
            if is_unpacked or zero_points.dtype != torch.int32:
                _checked(Packed("int4", packed, scales))
                unpacked = zero_points.dtype
                zero_points = layouts.packed_zero_points(zero_points, scales.shape)
        weights = Packed("int4", packed, scales, None, zero_points)
        return cls(_checked(weights), "", unpacked)

    @classmethod
    def gptq(
        cls,
        qweight: Tensor,
        scales: Tensor,
        qzeros: Tensor,
        g_idx: Tensor | None = None,
        *,
        checkpoint_format: str = "gptq",
    ) -> QuantizedWeights:
        """Repacks GPTQ's int4 `qweight` [E, K/8, N], `scales` [E, K/g, N] and `qzeros`.

        `checkpoint_format` is that of its config: "gptq", which stores each zero point less one, or
        "gptq_v2". A `g_idx` [E, K] is checked, which waits for its device: act-order is refused.
        """
        if checkpoint_format not in ("gptq", "gptq_v2"):
            rule = '`checkpoint_format` is {}, but must be "gptq" or "gptq_v2"'
            raise ArgumentValueError(rule, repr(checkpoint_format))
        qweight, scales, qzeros = _frozen(qweight=qweight, scales=scales, qzeros=qzeros)
        layouts.check(qweight, scales, qzeros, is_awq=False)
        if g_idx is not None:
            require_tensors(g_idx=g_idx)
            layouts.refuse_act_order(g_idx, layouts.groups_in_order(qweight.mT, scales.mT))
        zeros = layouts.plus(qzeros, 1) if checkpoint_format == "gptq" else qzeros
        origin = checkpoint_format, None if g_idx is None else g_idx.dtype
        return cls(_repacked(qweight.mT, scales, zeros), *origin)

    @classmethod
    def awq(cls, qweight: Tensor, scales: Tensor, qzeros: Tensor) -> QuantizedWeights:
        """Repacks AWQ's int4 `qweight` [E, K, N/8], `scales` [E, K/g, N] and `qzeros`."""
        qweight, scales, qzeros = _frozen(qweight=qweight, scales=scales, qzeros=qzeros)
        layouts.check(qweight, scales, qzeros, is_awq=True)
        packed = layouts.transposed_codes(layouts.awq_words(qweight))
        return cls(_repacked(packed, scales, layouts.awq_words(qzeros)), "awq")

    @classmethod
    def fp8(cls, weights: Tensor, scales: Tensor) -> QuantizedWeights:
        """E4M3 `weights` [E, N, K], for activations that are not quantised.

        The shape of `scales` says what one covers, with quotients rounded up:

            [E, N/b, K/b]       b x b weights, where b is 128, 64 or 32
            [E, 2, N/2/b, K/b]  the same, where the halves of N have blocks apart
            [E, N, K/g]         g weights of an output channel, where g is a multiple of 32
            [E, N]              an output channel
            [E, 2]              a half of N
            [E]                 an expert's matrix
        """
        weights, scales = _frozen(weights=weights, scales=scales)
        with rename_operands(packed="weights"):
            return cls(_checked(Packed("fp8", weights, scales)))

    @classmethod
    def quantize(
        cls, weights: Tensor, format: str, *, group_size: int | None = None
    ) -> QuantizedWeights:
        """Rounds the stack [E, K, N] that it will stand for to the nearest values of `format`.

        That is "mxfp4", "nvfp4", "int4" or "fp8". Pass `w.mT` for weights stored as `nn.Linear`
        stores them. `group_size` is by default the largest of 128, 64 and 32 that divides K for
        int4, and is fixed for the others. It waits for the device, to refuse NaN and infinity.
        """
        require_tensors(weights=weights)
        if not isinstance(format, str) or format not in FORMATS:
            names = ", ".join(f'"{name}"' for name in FORMATS)
            raise ArgumentValueError(f"`format` is {{}}, but must be one of {names}", repr(format))
        if weights.dtype not in _PLAIN_TYPES:
            raise ArgumentTypeError(f"`weights` is {weights.dtype}, but must be bf16, f16 or f32")
        if weights.dim() != 3:
            shape = list(weights.shape)
            raise ArgumentValueError(f"`weights` has shape {shape}, but must be [E, K, N]")
        size, parts = _group_size(format, weights.shape[1], group_size), []
        # One expert at a time bounds the memory in f32.
        for index, expert in enumerate(torch.split(weights.detach().mT, 1)):
            if _pytorch.has_values(expert) and not expert.isfinite().all():
                raise ArgumentValueError(f"`weights[{index}]` has NaN or infinity")
            parts.append(FORMATS[format][0](expert.float().contiguous(), weights.dtype, size))
        found: QuantizedWeights = getattr(cls, format)(*map(torch.cat, zip(*parts, strict=True)))
        return found

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """The stack that it stands for, as activations of `dtype` are multiplied by it."""
        if dtype not in _PLAIN_TYPES:
            raise ArgumentTypeError("`dtype` is {}, but must be bf16, f16 or f32", dtype)
        stack: Tensor = _DEQUANTIZE(Dequantize(as_operand("weights", self), dtype))
        return stack

    def tensors(self) -> dict[str, Tensor]:
        """The tensors that it was built from, bit for bit, by the names of their arguments."""
        (layout, index_type), packed, scales = self._origin, self.packed, self.scales
        if layout in ("gptq", "gptq_v2", "awq"):
            zeros: Any = self.zero_points
            found = {"qweight": packed.mT, "scales": scales.mT, "qzeros": zeros.mT}
            if layout == "gptq":
                found["qzeros"] = layouts.plus(zeros.mT, -1)
            if layout == "awq":
                found["qweight"] = layouts.awq_words(layouts.transposed_codes(packed), inverse=True)
                found["qzeros"] = layouts.awq_words(zeros.mT, inverse=True)
            if index_type is not None:
                found["g_idx"] = layouts.groups_in_order(packed, scales).to(index_type)
            return {name: tensor.contiguous() for name, tensor in found.items()}
        if self.format == "fp8":
            return {"weights": packed, "scales": scales}
        found = dict(self.named_buffers(remove_duplicate=False))
        if layout == "blocks":
            found["packed"] = grouped(packed, 16)
        if index_type is not None:
            unpacked = layouts.unpacked_zero_points(found["zero_points"], packed.shape[1])
            found["zero_points"] = unpacked.to(index_type)
        return found

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._operand().shape)

    @property
    def device(self) -> torch.device:
        return self.packed.device

    @property
    def nbytes(self) -> int:
        """Of its codes, scales and zero points."""
        return sum(tensor.nbytes for tensor in self._operand().tensors)

    @property
    def mT(self) -> QuantizedWeights:
        """The same memory as the stack [E, N, K]."""
        return QuantizedWeights(self._operand().mT, *self._origin)

    def to(  # type: ignore[override]
        self, device: torch.device | str | int, non_blocking: bool = False
    ) -> QuantizedWeights:
        """The same weights on that device. As with a tensor, these stay where they are."""
        if not isinstance(device, (torch.device, str, int)):
            rule = "`device` is {}, but must be a device; dequantize() gives another type"
            raise ArgumentTypeError(rule, repr(device))
        moved = [x.to(device, non_blocking=non_blocking) for x in self._operand().tensors]
        return self._with(moved)

    def cpu(self) -> QuantizedWeights:
        return self.to("cpu")

    def cuda(self, device: torch.device | int | None = None) -> QuantizedWeights:
        return self._with([x.cuda(device) for x in self._operand().tensors])

    def __len__(self) -> int:
        return self.packed.shape[0]

    def __getitem__(self, experts: slice) -> QuantizedWeights:
        """A view of some experts."""
        if not isinstance(experts, slice):
            kind = type(experts).__name__
            raise ArgumentTypeError("QuantizedWeights take a slice of experts, not a {}", kind)
        return self._with([tensor[experts] for tensor in self._operand().tensors])

    def __repr__(self) -> str:
        return f"QuantizedWeights({self.format}, shape={list(self.shape)}, device={self.device})"

    def _with(self, tensors: list[Tensor]) -> QuantizedWeights:
        return QuantizedWeights(Packed.from_tensors(self._operand().label, tensors), *self._origin)

    def _operand(self) -> Packed:
        return Packed(self.format, is_transposed=self.is_transposed, **self._held())


def _repacked(packed: Tensor, scales: Tensor, qzeros: Tensor) -> Packed:
    parts = packed.contiguous(), scales.mT.contiguous(), None, qzeros.mT.contiguous()
    with rename_operands(packed="qweight", zero_points="qzeros"):
        return _checked(Packed("int4", *parts))


def as_operand(name: str, given: Any) -> Any:
    """A user's tensor, sequence of them or `QuantizedWeights`, as a call holds it."""
    if not isinstance(given, QuantizedWeights):
        return as_list(name, given)
    operand = given._operand()
    # Its methods detach them, so only a later change to one of its buffers gets here.
    for tensor in operand.tensors:
        if tensor.requires_grad and torch.is_grad_enabled():
            rule = "is quantised and so frozen, but one of its tensors requires grad"
            raise NotDifferentiableError(f"`{name}` {rule}")
    return operand
