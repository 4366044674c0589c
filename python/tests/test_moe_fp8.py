"""`moe` with each kind of FP8 scales, against the same steps in PyTorch's own operators."""

import pytest
import torch

from groupmm.torch import moe, moe_workspace_bytes, quantize_fp8

E, T, FP8 = 3, 11, torch.float8_e4m3fn
ALL = 1 << 20  # the side of a block that covers a dimension


def blocks(length, side):
    return -(-length // side)


def spread(scales, extent, block, parts=1):
    """The scale of each element of matrices of that extent."""
    rows, cols = (torch.arange(length, device=scales.device) for length in extent)
    part = extent[1] // parts
    across = cols // part * blocks(part, block[1]) + cols % part // block[1]
    return scales.float()[..., rows // block[0], :][..., across]


def powers(*shape, device, dtype=torch.float32):
    return torch.randint(-4, 0, shape, device=device).float().exp2().to(dtype)


def through_fp8(rows, depth):
    def rounded(part):
        largest = part.abs().amax(1, keepdim=True)
        scale = (largest / torch.full_like(largest, 448)).clamp(min=2**-126)
        return (part / scale).to(FP8).double() * scale

    return torch.cat([rounded(part) for part in rows.float().split(depth, 1)], 1)


class Layer:
    """Weights as a checkpoint stores them. A block is its depth, its width and 2 if it is apart."""

    def __init__(self, device, hidden, inner, block_in, block_out, dtype=torch.float32):
        self.given, self.wide = {"activation": "reglu"}, []
        self.depths = block_in[0], block_out[0]
        sides = ("in", hidden, 2 * inner, block_in), ("out", inner, hidden, block_out)
        for name, k, n, (depth, width, *apart) in sides:
            parts = apart[0] if apart else 1
            weights = torch.randint(-2, 3, (E, n, k), device=device).to(FP8).mT
            shape = E, parts * blocks(n // parts, width), blocks(k, depth)
            scales = powers(*shape, device=device, dtype=dtype).mT
            self.given |= {f"w_{name}": weights, f"scale_{name}": scales}
            self.wide.append(weights.double() * spread(scales, (k, n), (depth, width), parts))
        self.ids = torch.randint(E, (T, 2), device=device)
        self.x = torch.randn(T, hidden, device=device).bfloat16()

    def __call__(self, x=None, call=moe, **changes):
        given = self.given | {"expert_ids": self.ids} | changes
        return call(self.x if x is None else x, **given)

    def assert_matches(self, found, tokens=None):
        """`tokens` are the values of quantised ones."""
        tokens = through_fp8(self.x, self.depths[0]) if tokens is None else tokens.double()
        dtype = torch.float16 if found.dtype == torch.float16 else torch.bfloat16
        hidden = torch.einsum("th,tkhn->tkn", tokens, self.wide[0][self.ids]).to(dtype)
        gate, up = hidden.float().flatten(0, 1).chunk(2, 1)
        rows = through_fp8((gate.relu() * up).to(dtype), self.depths[1]).unflatten(0, (T, 2))
        expected = torch.einsum("tki,tkih->th", rows, self.wide[1][self.ids])
        # Rounding to bf16, and a few activations that round to FP8 the other way. One wrong scale
        # is at least twice the right one.
        assert (found - expected).norm() <= 2**-6 * expected.norm()


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu], ids=str
)
@pytest.mark.parametrize(
    ("hidden", "inner", "block_in", "block_out"),
    [
        (256, 128, (128, 128), (128, 128)),
        (256, 64, (128, 128), (128, 128)),
        (256, 64, (128, 128, 2), (128, 128)),
        (272, 192, (128, 128, 2), (128, 128)),
        (256, 96, (128, 128), (128, 128)),
        (256, 192, (64, 64), (64, 64)),
        (256, 96, (32, 32), (64, 64)),
        (256, 96, (32, 1), (32, 1)),
        (272, 144, (ALL, 1), (ALL, 1)),
        (272, 144, (ALL, ALL, 2), (ALL, ALL)),
        (272, 144, (ALL, ALL), (128, 128)),
    ],
    ids=str,
)
def test_the_shape_says_what_a_scale_covers(device, hidden, inner, block_in, block_out, dtype):
    layer = Layer(device, hidden, inner, block_in, block_out, dtype)
    layer.assert_matches(layer())


@pytest.mark.parametrize(
    ("block_in", "block_out", "index"),
    [((ALL, 1), (ALL, 1), 0), ((ALL, ALL, 2), (ALL, ALL), 0), ((ALL, ALL), (ALL, ALL), (0, 0))],
)
def test_scales_need_no_dimensions_of_one(device, block_in, block_out, index):
    layer = Layer(device, 160, 48, block_in, block_out)
    short = {
        x: layer.given[x].movedim(0, -1)[index].movedim(-1, 0) for x in ("scale_in", "scale_out")
    }
    assert torch.equal(layer(**short), layer())


@pytest.mark.parametrize("inner", [96, 224, 256])
def test_four_dimensions_keep_gates_and_ups_apart(device, inner):
    layer = Layer(device, 256, inner, (128, 128, 2), (128, 128))
    layer.assert_matches(layer(scale_in=layer.given["scale_in"].unflatten(2, (2, -1))))


def test_e8m0_has_its_ends(device):
    layer = Layer(device, 256, 128, (128, 128), (128, 128))
    for code in 0, 255:
        scale = torch.full((E, 1, 2), code, dtype=torch.uint8).view(torch.float8_e8m0fnu)
        found, expected = (
            layer(layer.x * 2**30, scale_out=x.to(device)) for x in (scale, scale.float())
        )
        assert found.any()
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=code == 255)


@pytest.mark.parametrize("out_dtype", [None, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("block", "width", "shape", "dtype"),
    [
        ((128, 128), 128, (T, 3), torch.float32),
        ((64, 64), 128, (T, 3), torch.float8_e8m0fnu),
        ((32, 1), 32, (T, 9), torch.float8_e8m0fnu),
        ((128, 128), ALL, (T, 1), torch.bfloat16),
        ((ALL, 1), ALL, (T,), torch.float32),
        ((ALL, ALL), ALL, (), torch.float32),
        ((128, 128), ALL, (1,), torch.float32),
    ],
    ids=str,
)
def test_tokens_may_be_fp8_already(device, block, width, shape, dtype, out_dtype):
    layer = Layer(device, 272, 96, block, block)
    x, scales = (layer.x / 4).to(FP8), powers(*shape, device=device, dtype=dtype)
    of_rows = scales.float().reshape(*shape[:1] or [1], -1).expand(T, -1)
    found = layer(x, x_scale=scales, out_dtype=out_dtype)
    assert found.dtype == (out_dtype or torch.bfloat16)
    layer.assert_matches(found, x.float() * spread(of_rows, x.shape, (1, width)))


@pytest.mark.parametrize(("block", "scaling"), [((128, 128), "block"), ((ALL, 1), "row")])
def test_quantising_first_changes_no_bit_in_any_form(device, block, scaling):
    layer, options = Layer(device, 256, 128, block, block), {"batch_invariant": True}
    x, scales = quantize_fp8(layer.x, scaling=scaling)
    given = {"x": x, "x_scale": scales, **options}
    assert torch.equal(layer(**given), layer(**options))
    size = layer(**given, call=moe_workspace_bytes)
    chunked = layer(**given, workspace=torch.empty(size * 2 // 3, dtype=torch.uint8, device=device))
    assert torch.equal(chunked, layer(**options))
    compiled = torch.compile(moe, fullgraph=True, backend="aot_eager")
    assert torch.equal(layer(**given, call=compiled), layer(**options))

    options["expert_ids"] = given["expert_ids"] = None
    assert torch.equal(layer(**given, sizes=[4, 0, 6]), layer(**options, sizes=[4, 0, 6]))
    wide, x, scales = (rows[:9].unflatten(0, (E, 3)) for rows in (layer.x, x, scales))
    # As DeepEP has them, each expert's scales are column-major.
    scales = scales.mT.contiguous().mT if scaling == "block" else scales
    options["counts"] = torch.tensor([2, 0, 3], device=device)
    assert torch.equal(layer(x, x_scale=scales, **options), layer(wide, **options))


TOKENS = torch.zeros(T, 256).to(FP8)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"scale_in": torch.ones(E, 3, 2)},
            ValueError,
            r"needs \[3, 2, 3\] \(\[3, 2, 4\] with gates",
        ),
        ({"scale_out": torch.ones(E, 192)}, ValueError, r"each channel needs \[3, 256\]"),
        ({"scale_in": torch.ones(E, 2, 2, 2).mT}, ValueError, "stride of 1 from gates to ups"),
        ({"scale_in": torch.ones(E).double()}, TypeError, "float8_e8m0fnu"),
        (
            {"scale_in": torch.ones(E, 2), "activation": "gpt_oss"},
            ValueError,
            r"has shape \[3, 2\]",
        ),
        ({"x": TOKENS}, ValueError, "`x` is e4m3, so it needs `x_scale`"),
        ({"x_scale": torch.ones(T)}, TypeError, "`x` is bf16, but only an FP8 one takes `x_scale`"),
        ({"x": TOKENS, "x_scale": torch.ones(T, 4)}, ValueError, r"\[11, 2\] for blocks of 128$"),
        (
            {"x": TOKENS.view(torch.float8_e4m3fnuz), "x_scale": torch.ones(T)},
            TypeError,
            "match `x`",
        ),
        ({"x": TOKENS, "x_scale": torch.ones(T).requires_grad_()}, ValueError, "FP8 gradients"),
    ],
)
def test_a_wrong_scale_is_named(change, error, message):
    with pytest.raises(error, match=message):
        Layer("cpu", 256, 192, (128, 128), (128, 128))(**change)
