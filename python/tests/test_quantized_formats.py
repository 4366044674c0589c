"""`QuantizedWeights` against each format's own decoder, and as an object that users keep."""

import copy
import io
import math
import pathlib
import pickle
import zlib

import pytest
import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import groupmm
from groupmm.torch import QuantizedWeights, fp8_to_fnuz

FP8, FNUZ, E8M0 = torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e8m0fnu
FORMATS = "mxfp4", "nvfp4", "int4", "fp8"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
BYTES = torch.arange(256, dtype=torch.uint8)


def bits(tensor):
    return tensor.cpu().contiguous().flatten().view(torch.uint8)


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(bits(found[name]), bits(tensor)), name


def assert_decodes(weights, device, expected, roundings=0):
    """`expected` is [E, N, K]. A GPU may flush what is subnormal in f32."""
    found = weights.to(device).dequantize(expected.dtype).mT.cpu()
    is_flushed = (found == 0) & (expected.float().abs() < 2**-123) & (device != "cpu")
    tolerance = roundings * torch.finfo(expected.dtype).eps
    found = torch.where(is_flushed, expected, found)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=0, equal_nan=True)


def decompressed(preset, tensors, **changes):
    """One expert's, by compressed-tensors."""
    library = pytest.importorskip("compressed_tensors")
    scheme = library.quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    format = library.compressors.format.infer_module_format(torch.nn.Linear, scheme)
    compressor = library.BaseCompressor.get_value_from_registry(format.value)
    return compressor.decompress({f"weight{x}": y for x, y in tensors.items()}, scheme)["weight"]


def test_mxfp4_is_gpt_oss_s_for_every_code_and_scale(device):
    blocks = BYTES.view(16, 16).repeat(1, 255, 1, 1)
    scales = BYTES[:255].view(1, 255, 1).repeat(1, 1, 16)
    weights = QuantizedWeights.mxfp4(blocks, scales)
    assert_decodes(weights, device, convert_moe_packed_tensors(blocks, scales).mT)
    assert_same_tensors(weights.tensors(), {"packed": blocks, "scales": scales})
    assert weights.packed.data_ptr() == blocks.data_ptr()
    assert QuantizedWeights.mxfp4(blocks, scales | 255).to(device).dequantize().isnan().all()


def test_mxfp4_is_deepseek_v4_s_and_compressed_tensors(device):
    packed, scales = BYTES.repeat(1, 255, 1), BYTES[:255].view(1, 255, 1).repeat(1, 1, 16)
    given = packed.view(torch.int8), scales.view(E8M0)
    expected = Fp8Dequantize(None)._dequantize_one(*given, torch.float32)
    assert_decodes(QuantizedWeights.mxfp4(*given), device, expected)
    expected = decompressed("MXFP4A16", {"_packed": packed[0], "_scale": scales[0]})
    assert_decodes(QuantizedWeights.mxfp4(packed, scales), device, expected[None])


@pytest.mark.parametrize("divisor", [2.0**-100, 3.7, 2.0**100])
def test_nvfp4_is_compressed_tensors_for_every_code_and_scale(device, divisor):
    packed, scales = BYTES.repeat(256, 1), BYTES.view(256, 1).repeat(1, 32).view(FP8)
    whole = torch.tensor([divisor])
    expected = decompressed(
        "NVFP4A16", {"_packed": packed, "_scale": scales, "_global_scale": whole}
    )
    for multipliers in 1 / whole, (1 / whole).repeat(1, 256):
        weights = QuantizedWeights.nvfp4(packed[None], scales[None], multipliers)
        assert_decodes(weights, device, expected[None], roundings=divisor == 3.7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("preset", "group"), [("W4A16", 32), ("W4A16_ASYM", 128)])
def test_int4_is_compressed_tensors_for_every_code_and_zero(device, preset, group, dtype):
    pack = pytest.importorskip("compressed_tensors.compressors.pack_quantized").pack_to_int32
    limits, n = torch.finfo(dtype), 21
    packed = BYTES.repeat(n, 1).view(torch.int32)
    extremes = torch.tensor([limits.tiny, -0.37, 1.1, limits.max / 8], dtype=dtype)
    scales, zeros = extremes.repeat(n, 128 // group), torch.arange(n).view(n, 1).repeat(1, 4) % 16
    tensors = {"_packed": packed, "_scale": scales, "_shape": torch.tensor([n, 512])}
    choices = [{}]
    if preset == "W4A16_ASYM":
        tensors["_zero_point"] = words = pack((zeros - 8).to(torch.int8), 4, packed_dim=0)
        choices = [{"zero_points": x[None]} for x in (words, zeros.int(), zeros.to(torch.uint8))]
    for choice in choices:
        given = {"packed": packed[None], "scales": scales[None]} | choice
        weights = QuantizedWeights.int4(**given)
        assert_decodes(weights, device, decompressed(preset, tensors, group_size=group)[None])
        assert_same_tensors(weights.tensors(), given)


@pytest.mark.parametrize("grid", [(2, 2), (4, 4), (256, 8), (256, 1), (1, 1)])
def test_fp8_is_transformers_for_every_code(device, grid):
    values = BYTES.repeat(2, 256, 1).view(FP8)
    scales = torch.rand(2, *grid).add(1) * torch.randint(-110, 120, (2, *grid)).float().exp2()
    expected = Fp8Dequantize(None)._dequantize_one(values, scales, torch.bfloat16)
    assert_decodes(QuantizedWeights.fp8(values, scales), device, expected)


def words_of(codes, order=range(8)):
    """Packs the last dimension. Nibble i of a word has its element `order[i]`."""
    eights = codes.unflatten(-1, (-1, 8))
    return sum(eights[..., element] << 4 * i for i, element in enumerate(order)).int()


def gptq_or_awq(layout, k=192, n=24, group=64):
    codes, zeros = torch.randint(16, (2, k, n)), torch.arange(2 * 3 * n).view(2, 3, n) % 16
    scales, groups = torch.randn(2, 3, n).half(), torch.arange(k) // group
    values = (codes - zeros[:, groups]) * scales[:, groups]
    if layout == "awq":
        order = 0, 2, 4, 6, 1, 3, 5, 7
        tensors = {"qweight": words_of(codes, order), "qzeros": words_of(zeros, order)}
    else:
        stored = (zeros - 1) % 16 if layout == "gptq" else zeros
        tensors = {"qweight": words_of(codes.mT).mT.contiguous(), "qzeros": words_of(stored)}
        tensors["g_idx"] = groups.int().repeat(2, 1)
    return tensors | {"scales": scales}, values


@pytest.mark.parametrize("layout", ["gptq", "gptq_v2", "awq"])
def test_gptq_and_awq_are_repacked_and_given_back(device, layout):
    tensors, values = gptq_or_awq(layout)
    given = {name: tensor.to(device) for name, tensor in tensors.items()}
    if layout == "awq":
        weights = QuantizedWeights.awq(**given)
    else:
        weights = QuantizedWeights.gptq(**given, checkpoint_format=layout)
    assert_decodes(weights, device, values.mT)
    assert_same_tensors(weights.tensors(), tensors)
    assert weights.nbytes == sum(x.nbytes for name, x in tensors.items() if name != "g_idx")


def test_act_order_is_refused_by_name():
    tensors, _ = gptq_or_awq("gptq")
    with pytest.raises(groupmm.UnsupportedOptionError, match=r"`g_idx`.*act-order \(desc_act\)"):
        QuantizedWeights.gptq(**tensors | {"g_idx": tensors["g_idx"].flip(1)})


def candidates(weights):
    """Every value that each weight [E, N, K] could have had with its scale, in f64."""
    scales = weights.scales.cpu().double()
    if weights.format == "fp8":
        codes = BYTES.view(FP8).double().nan_to_num()
        scales = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
        return scales[:, : weights.shape[2], : weights.shape[1], None] * codes
    codes = torch.arange(-8.0, 8) if weights.format == "int4" else torch.cat([E2M1, -E2M1])
    if weights.format == "mxfp4":
        scales = (scales - 127).exp2()
    if weights.format == "nvfp4":
        scales = scales * weights.global_scales.cpu().view(-1, 1, 1)
    return scales.repeat_interleave(weights.shape[1] // scales.shape[2], 2)[..., None] * codes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("format", "error"), [("mxfp4", 0.14), ("nvfp4", 0.11), ("int4", 0.11), ("fp8", 0.03)]
)
def test_quantize_gives_the_nearest_value(device, format, error, dtype):
    sizes = torch.tensor([1e-20, 1, 1e15]).view(3, 1, 1)
    plain = (torch.randn(3, 160, 13) * sizes).to(dtype)
    plain[:, :32, 0] = 0
    weights = QuantizedWeights.quantize(plain.to(device), format)
    assert (weights.shape, weights.format) == (plain.shape, format)
    exact = plain.double().mT
    distance = (weights.dequantize(torch.float32).cpu().mT - exact).abs()
    least = (candidates(weights) - exact[..., None]).abs().amin(-1)
    assert (distance <= least + 2**-20 * exact.abs()).all()
    assert (distance.norm(dim=(1, 2)) < error * exact.norm(dim=(1, 2))).all()


def test_quantize_rounds_ties_to_even_and_clips_nothing():
    column = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -6] * 4).view(1, 32, 1)
    found = QuantizedWeights.quantize(column, "mxfp4").dequantize()
    assert found.flatten().tolist() == [0, 1, 1, 2, 2, 4, 4, -6] * 4
    assert QuantizedWeights.quantize(column * 1.3, "mxfp4").dequantize().min() == -8


@pytest.mark.parametrize("format", FORMATS)
def test_quantize_takes_empty_zero_and_huge_weights(format):
    for shape in (0, 32, 8), (2, 0, 8), (2, 32, 0), (2, 32, 8):
        found = QuantizedWeights.quantize(torch.zeros(shape), format).dequantize()
        assert torch.equal(found, torch.zeros(shape))
    huge = torch.full((1, 32, 8), 60000, dtype=torch.float16)
    assert QuantizedWeights.quantize(huge, format).dequantize(huge.dtype).isfinite().all()


@pytest.mark.parametrize("format", FORMATS)
def test_they_are_copied_sliced_and_transposed(format):
    weights = QuantizedWeights.quantize(torch.randn(4, 64, 24), format)
    stack, file = weights.dequantize(), io.BytesIO()
    torch.save(weights, file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    rebuilt = getattr(QuantizedWeights, format)(**weights.tensors())
    for same in saved, rebuilt, copy.deepcopy(weights), pickle.loads(pickle.dumps(weights)):
        assert torch.equal(same.dequantize(), stack)
    assert torch.equal(weights[1:3].mT.dequantize(), stack[1:3].mT)
    assert (len(weights), weights.mT.shape) == (4, (4, 24, 64))
    assert repr(weights) == f"QuantizedWeights({format}, shape=[4, 64, 24], device=cpu)"
    assert weights.to("meta").dequantize().shape == stack.shape
    assert weights.device.type == "cpu"


@pytest.mark.parametrize("format", FORMATS)
def test_a_module_moves_and_saves_them_but_never_casts_them(device, format):
    first, second = torch.nn.Module(), torch.nn.Module()
    for module in first, second:
        module.w = QuantizedWeights.quantize(torch.randn(2, 64, 8), format)
    tensors = first.w.tensors()
    second.to(device, torch.float16).load_state_dict(first.bfloat16().state_dict())
    assert second.w.device.type == device
    assert_same_tensors(second.w.tensors(), tensors)
    assert not list(second.parameters())


def test_a_state_dict_of_another_type_is_refused_and_not_converted():
    weights, other = (QuantizedWeights.quantize(torch.randn(2, 64, 8), "mxfp4") for _ in range(2))
    before, state = weights.dequantize(), other.state_dict()
    state["scales"] = state["scales"].view(torch.float8_e8m0fnu)
    with pytest.raises(RuntimeError, match=r"`scales` is torch\.float8_e8m0fnu, but must be"):
        weights.load_state_dict(state)
    assert torch.equal(weights.dequantize(), before)
    weights.load_state_dict(state, assign=True)
    assert torch.equal(weights.dequantize(), other.dequantize())


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype)


WORDS, SCALES = zeros(2, 16, 8, dtype=torch.int32), torch.ones(2, 16, 2)
PLAIN, Q = torch.ones(2, 48, 8), QuantizedWeights


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Q.mxfp4(zeros(2, 16, 32), zeros(2, 2, 16)), ValueError, r"`scales`.*\[2, 16, 2\]"),
        (lambda: Q.mxfp4(zeros(2, 16, 32), SCALES), TypeError, "`scales`"),
        (lambda: Q.mxfp4(zeros(16, 32), zeros(16, 2)), ValueError, "`packed`"),
        (lambda: Q.mxfp4([zeros(16, 32)], zeros(1, 16, 2)), TypeError, "`packed` is a list"),
        (lambda: Q.int4(WORDS, SCALES.to("meta")), ValueError, "`scales` is on meta"),
        (lambda: Q.int4(WORDS, SCALES, zeros(2, 16, 2) + 16), ValueError, "from 0 to 15"),
        (lambda: Q.int4(WORDS, SCALES, -SCALES.to(torch.int8)), ValueError, "add 8"),
        (lambda: Q.int4(WORDS, SCALES, SCALES), TypeError, "must hold integers"),
        (lambda: Q.int4(WORDS, SCALES, WORDS), ValueError, r"`zero_points`.*\[2, 2, 2\]"),
        (
            lambda: Q.int4(WORDS, SCALES, zeros(2, 2, 16)),
            ValueError,
            r"`zero_points`.*\[2, 16, 2\]",
        ),
        (lambda: Q.fp8(PLAIN, torch.ones(2)), TypeError, "`weights`"),
        (lambda: Q.gptq(WORDS.mT, SCALES, WORDS), ValueError, r"\[2, 64/g, 16\]"),
        (lambda: Q.gptq(WORDS.mT, SCALES.mT, WORDS), ValueError, r"`qzeros`.*\[2, 2, 2\]"),
        (lambda: Q.gptq(WORDS, SCALES, WORDS, checkpoint_format="x"), ValueError, "gptq_v2"),
        (lambda: Q.awq(WORDS[0], SCALES, WORDS), ValueError, r"\[E, K, N/8\]"),
        (lambda: Q.quantize(PLAIN, "mxfp4"), ValueError, "K = 48"),
        (lambda: Q.quantize(PLAIN, "int8"), ValueError, '"nvfp4"'),
        (lambda: Q.quantize(PLAIN, "int4", group_size=16), ValueError, "multiple of 32"),
        (lambda: Q.quantize(PLAIN, "nvfp4", group_size=48), ValueError, "must be 16"),
        (lambda: Q.quantize(PLAIN / 0, "fp8"), ValueError, r"`weights\[0\]` has NaN or infinity"),
        (lambda: Q.quantize(PLAIN[0], "fp8"), ValueError, r"\[E, K, N\]"),
        (lambda: Q.quantize(PLAIN, "fp8").to(torch.float16), TypeError, "dequantize"),
        (lambda: Q.quantize(PLAIN, "fp8")[0], TypeError, "a slice"),
    ],
)
def test_a_wrong_argument_is_named(build, error, message):
    with pytest.raises(error, match=message) as caught:
        build()
    assert isinstance(caught.value, groupmm.ArgumentError)


def words(*shape):
    """As in tests/conversions.rs."""
    index = torch.arange(math.prod(shape))
    return (index * index % 65521 * 2654435761 + index * 40503).int().view(shape)


def converted(name):
    if name in FORMATS:
        # Each row of 32 has its own magnitude, and many weights are ties.
        exponents = words(2, 160, 8, 1) % 40 - 30
        weights = (words(2, 160, 8, 32) % 255 - 127) * torch.exp2(exponents) * (exponents != 0)
        return QuantizedWeights.quantize(weights.flatten(2).mT.bfloat16(), name)
    scales, qzeros = words(2, 2, 160).float(), words(2, 2, 20)
    if name == "awq":
        return QuantizedWeights.awq(words(2, 256, 20), scales, qzeros)
    return QuantizedWeights.gptq(words(2, 32, 160), scales, qzeros, checkpoint_format=name)


@pytest.mark.parametrize("name", [*FORMATS, "gptq", "gptq_v2", "awq"])
def test_conversions_give_the_bytes_that_the_core_s_give(name):
    recorded = pathlib.Path(__file__).parents[2] / "tests/conversions.txt"
    if not recorded.exists():
        pytest.skip("it needs the repository")
    sums = [f"{zlib.crc32(bytes(bits(x).tolist())):08x}" for x in converted(name).buffers()]
    assert " ".join([name, *sums]) in recorded.read_text().splitlines()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, E8M0, torch.uint8])
def test_fnuz_has_the_same_values_for_every_code_and_scale(device, dtype):
    if dtype.itemsize == 1:
        scales, overflows = BYTES.view(dtype), BYTES == 254
    else:
        scales = (
            torch.arange(2**16)
            .short()
            .view(torch.float16 if dtype == torch.float16 else torch.bfloat16)
        )
        scales = scales.float() * (1 + 2**-20) if dtype == torch.float32 else scales
        overflows = scales.isfinite() & (scales.abs() > torch.finfo(dtype).max / 2)

    def values(tensor):
        return tensor.cpu().view(E8M0 if tensor.dtype == torch.uint8 else tensor.dtype).double()

    def some(chosen):
        return scales.view(torch.uint8).view(len(scales), -1)[chosen].view(dtype).to(device)

    weights, fitting = BYTES.view(FP8).view(16, 16).mT.to(device), some(~overflows)
    halved, doubled = fp8_to_fnuz(weights, fitting)
    assert (halved.dtype, halved.stride(), doubled.dtype) == (FNUZ, weights.stride(), dtype)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(2 * values(halved), values(weights), **exactly)
    torch.testing.assert_close(values(doubled), 2 * values(fitting), **exactly)
    for scale in some(overflows)[:: max(int(overflows.sum()) // 7, 1)]:
        with pytest.raises(ValueError, match=r"`scales\[0\]` is too large to be doubled"):
            fp8_to_fnuz(weights, scale)
    with pytest.raises(TypeError, match=r"`weights` is torch.float8_e4m3fnuz"):
        fp8_to_fnuz(halved, doubled)
