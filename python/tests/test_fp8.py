"""FP8 GEMMs against an f64 loop, and quantising against PyTorch's own conversion."""

import pytest
import torch
from reference import assert_exact, ends, integers, rows

from groupmm.torch import explain, fp8_grouped_mm, grouped_mm, quantize_fp8

SIZES, T, K, N = [70, 0, 3], 76, 272, 136
FORMATS = [torch.float8_e4m3fn, torch.float8_e4m3fnuz]
SHAPES = {"tensor": [(), (3,)], "row": [(T,), (3, N)], "block": [(T, 3), (3, 3, 2)]}


def gemm(device, scaling, dtype=torch.float8_e4m3fn):
    a, b = integers(T, K, device=device, dtype=dtype), integers(3, N, K, device=device, dtype=dtype)
    scales = [2.0 ** torch.randint(-2, 3, shape, device=device) for shape in SHAPES[scaling]]
    return a, b.mT, *scales, ends(SIZES, device)


def per_element(scales, scaling, shape):
    if scaling != "block":
        is_of_b = len(shape) == 3
        return scales.view(len(scales), 1, -1) if is_of_b else scales.view(-1, 1)
    for dim in range(1, len(shape)):
        scales = scales.repeat_interleave(128, dim).narrow(dim, 0, shape[dim])
    return scales


def expected(given, scaling, **options):
    a, b = (
        operand.double() * per_element(scales, scaling, operand.shape)
        for operand, scales in zip(given[:2], given[2:4], strict=True)
    )
    return rows(a, b, SIZES, **options)


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("scaling", SHAPES)
def test_small_integers_are_exact(device, scaling, dtype):
    given = gemm(device, scaling, dtype)
    found = fp8_grouped_mm(*given, scaling=scaling)
    assert found.dtype == torch.bfloat16
    assert_exact(found, expected(given, scaling))


def test_listed_weights_with_no_single_stride_are_packed(device):
    a, b, *rest = given = gemm(device, "row")
    apart = b.new_empty(3, 2, K, N)[:, :, : K // 2].copy_(b.unflatten(1, (2, -1)))
    assert_exact(fp8_grouped_mm(a, list(apart), *rest, scaling="row"), expected(given, "row"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_options(device, dtype):
    given, bias = gemm(device, "block"), integers(3, N, device=device)
    wanted, options = expected(given, "block", bias=bias, alpha=2), {"bias": bias, "alpha": 2}
    assert_exact(fp8_grouped_mm(*given, scaling="block", out_dtype=dtype, **options), wanted)
    out = torch.ones(T, N, device=device, dtype=dtype)
    assert fp8_grouped_mm(*given, scaling="block", out=out, accumulate=True, **options) is out
    assert_exact(out, wanted + 1)


def test_row_scales_are_pytorch_s(gpu):
    if torch.cuda.get_device_capability() != (9, 0) or torch.version.hip:
        pytest.skip("PyTorch has this GEMM only on Hopper")
    a, b, scale_a, scale_b, _ = gemm(gpu, "row")
    given = a, b[..., :128], scale_a, scale_b[:, :128].contiguous(), ends([64, 0, 12], gpu)
    theirs = torch._scaled_grouped_mm(*given, out_dtype=torch.bfloat16)
    assert torch.equal(fp8_grouped_mm(*given, scaling="row"), theirs)


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("scaling", SHAPES)
def test_quantising_is_a_division_and_one_rounding(device, scaling, dtype):
    x = torch.randn(T, K, device=device).mul(torch.logspace(-6, 6, K, device=device)).bfloat16()
    x[5, 128:256] = x[6] = 0
    found, scales = quantize_fp8(x, scaling=scaling, dtype=dtype)

    sizes = x.float().abs().cpu()
    blocks = torch.stack([block.amax(1) for block in sizes.split(128, 1)], 1)
    largest = {"tensor": sizes.amax(), "row": sizes.amax(1), "block": blocks}[scaling]
    wanted = (largest / torch.finfo(dtype).max).clamp(min=torch.finfo(torch.float32).tiny)
    assert torch.equal(scales.cpu(), wanted)
    quotients = x.float().cpu() / per_element(wanted, scaling, x.shape).expand(x.shape).contiguous()
    assert torch.equal(found.view(torch.uint8).cpu(), quotients.to(dtype).view(torch.uint8))


def test_explain_says_where_it_upcasts(device):
    a, b, scale_a, scale_b, offs = gemm(device, "block", torch.float8_e4m3fnuz)
    b = b.contiguous()  # no matrix cores take FP8 weights by rows
    choice = explain(a, b, offs, scale_a=scale_a, scale_b=scale_b, scaling="block")
    is_native = choice.kernel.startswith("gfx942_e4m3fnuz")
    assert ("upcasts e4m3fnuz to" in choice.reason) != is_native
    assert not is_native or "repacks the right operand" in choice.reason


@pytest.mark.parametrize("scaling", SHAPES)
def test_it_compiles_whole(device, scaling):
    def project(x, out):
        a, scale_a = quantize_fp8(x, scaling=scaling)
        fp8_grouped_mm(a, b, scale_a, scale_b, offs, scaling=scaling, out=out)
        return fp8_grouped_mm(a, b, scale_a, scale_b, offs, scaling=scaling) + out

    torch.compiler.reset()
    _, b, _, scale_b, offs = gemm(device, scaling)
    x, out = torch.randn(T, K, device=device), torch.empty(T, N, device=device)
    compiled = torch.compile(project, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, out), project(x, out.clone()))


@pytest.mark.parametrize(
    ("scaling", "given", "message"),
    [
        ("row", "block", r"`scale_a` has shape \[76, 3\], but row scaling needs \[76\]"),
        ("block", "row", r"`scale_a` has shape \[76\], but block scaling needs \[76, 3\]"),
        ("tensor", "row", r"but tensor scaling needs \[\]"),
        ("rows", "row", '"rows", but must be one of "tensor", "row", "block"'),
    ],
)
@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_wrong_scales_are_told_the_right_shape(scaling, given, message, where):
    with pytest.raises(ValueError, match=message):
        fp8_grouped_mm(*gemm(where, given), scaling=scaling)


def test_other_bad_arguments_are_named():
    a, b, scale_a, scale_b, offs = gemm("cpu", "block")
    with pytest.raises(ValueError, match=r"`scale_b` .* needs \[3, 3, 2\]"):
        fp8_grouped_mm(a, b, scale_a, scale_b.mT, offs, scaling="block")
    with pytest.raises(TypeError, match="`mat_b` is e4m3fnuz, but it must match `mat_a`"):
        fp8_grouped_mm(a, b.view(FORMATS[1]), scale_a, scale_b, offs, scaling="block")
    with pytest.raises(TypeError, match="MXFP4"):
        fp8_grouped_mm(a, b.view(torch.uint8), scale_a, scale_b, offs, scaling="block")
    with pytest.raises(TypeError, match="an FP8 GEMM needs its scales"):
        grouped_mm(a, b, offs)
    with pytest.raises(TypeError, match="`out_dtype` is i32, but must be bf16, f16 or f32"):
        fp8_grouped_mm(a, b, scale_a, scale_b, offs, scaling="block", out_dtype=torch.int32)
    with pytest.raises(TypeError, match=r"`scale_a` is torch\.float64, but must be float32"):
        fp8_grouped_mm(a, b, scale_a.double(), scale_b, offs, scaling="block")
    with pytest.raises(TypeError, match="`dtype` is bf16"):
        quantize_fp8(a.float(), scaling="row", dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="FP8 gradients"):
        fp8_grouped_mm(a.requires_grad_(), b, scale_a, scale_b, offs, scaling="block")
