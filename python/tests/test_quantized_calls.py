"""`grouped_mm` and `moe` with quantised weights, against the same calls with them widened."""

import pytest
import torch
from reference import assert_exact, ends, integers
from torch.utils.checkpoint import checkpoint

import groupmm
from groupmm.torch import QuantizedWeights, explain, explain_moe, grouped_mm, moe

FORMATS = "mxfp4", "nvfp4", "int4", "int4 with zeros", "fp8"
E, T, H, INNER, SIZES = 3, 12, 96, 32, [5, 0, 6]


def small(format, k, n, device):
    """Their values are a few bits wide, so that every order of summing gives the same result."""
    codes = torch.randint(256, (E, n, k // 2), device=device).to(torch.uint8)
    powers = torch.randint(-4, -2, (E, n, k // 16), device=device).float().exp2()
    if format == "mxfp4":
        return QuantizedWeights.mxfp4(codes, (powers[..., ::2].log2() + 127).to(torch.uint8))
    if format == "nvfp4":
        return QuantizedWeights.nvfp4(codes, powers.to(torch.float8_e4m3fn), 8 * powers[..., 0])
    if format == "fp8":
        values = integers(E, n, k, device=device, dtype=torch.float8_e4m3fn)
        return QuantizedWeights.fp8(values, powers[..., 0])
    zeros = codes[..., ::16] % 16 if format == "int4 with zeros" else None
    return QuantizedWeights.int4(codes.view(torch.int32), powers[..., ::2].bfloat16(), zeros)


def with_gradients(function, *inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    y = function(*leaves)
    dy = torch.arange(y.numel(), device=y.device).view(y.shape).remainder(3).to(y.dtype)
    return [y, *torch.autograd.grad(y, leaves, dy)]


# The shape of `x` and of the bias, and the call. The weights are [E, 96, 20].
GEMMS = {
    "offs": ((T, H), 20, lambda x, w, b: grouped_mm(x, w, ends(SIZES, x.device), b)),
    "sizes": ((2, 6, H), 20, lambda x, w, b: grouped_mm(x, w, sizes=SIZES, bias=b, alpha=0.5)),
    "f32": ((T, H), 20, lambda x, w, b: grouped_mm(x, w, [5, 5, 11], b, torch.float32)),
    "transposed": ((T, 20), H, lambda x, w, b: grouped_mm(x, w.mT, sizes=SIZES, bias=b)),
    "columns": ((20, T), H, lambda x, w, b: grouped_mm(w, x, ends(SIZES, x.device), b)),
    "batched": ((E, H, 4), 20, lambda x, w, b: grouped_mm(x.mT, w, bias=b)),
    "batched by columns": (
        (E, 4, H),
        20,
        lambda x, w, b: grouped_mm(x.mT.contiguous().mT, w) + b[:, None],
    ),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("form", GEMMS)
def test_gemms_and_their_gradients_are_exact(device, form, format, dtype):
    (shape, width, call), weights = GEMMS[form], small(format, H, 20, device)
    inputs = [integers(*x, device=device, dtype=dtype) for x in (shape, (E, width))]
    found, expected = (
        with_gradients(lambda x, b, w=w: call(x, w, b), *inputs)
        for w in (weights, weights.dequantize(dtype))
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_gemm_has_second_derivatives(device):
    def curvature(w):
        y = grouped_mm(x, w, sizes=SIZES)
        [dx] = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.sum(), x)[0]

    x, weights = integers(T, H, device=device, grad=True), small("nvfp4", H, 20, device)
    assert_exact(curvature(weights), curvature(weights.dequantize()))


def layer_forms(device):
    """The shape of `x` and of the routing weights, and the other arguments."""
    ids = torch.randint(-1, E + 1, (T, 2), device=device)
    routed, flipped = ((T, H), (T, 2)), torch.arange(E, device=device).flip(0)
    return {
        "ids": (*routed, {"expert_ids": ids}),
        "f32": (*routed, {"expert_ids": ids, "out_dtype": torch.float32}),
        "map": (*routed, {"expert_ids": ids, "expert_map": flipped, "activation": "gpt_oss"}),
        "unsummed": (*routed, {"expert_ids": ids, "combine": False, "batch_invariant": True}),
        "offs": ((T, H), (T,), {"offs": ends(SIZES, device)}),
        "sizes": ((T, H), (T,), {"sizes": SIZES, "out_dtype": torch.float32}),
        "counts": ((E, 6, H), (E, 6), {"counts": torch.tensor(SIZES, device=device)}),
    }


class Layer(torch.nn.Module):
    def __init__(
        self, device, formats=("mxfp4", "int4 with zeros"), form="ids", dtype=torch.bfloat16
    ):
        super().__init__()
        self.w_in = small(formats[0], H, 2 * INNER, device)
        self.w_out = small(formats[1], INNER, H, device)
        *shapes, self.options = layer_forms(device)[form]
        shapes += (E, 2 * INNER), (E, H)
        self.inputs = [torch.randn(shape, device=device).to(dtype) for shape in shapes]

    def forward(self, x, weights, bias_in, bias_out, call=moe, **changes):
        given = {"w_in": self.w_in, "w_out": self.w_out, "bias_in": bias_in, "bias_out": bias_out}
        return call(x, expert_weights=weights, **given | self.options | changes)

    def widened(self, *inputs):
        w_in, w_out = (w.dequantize(inputs[0].dtype) for w in (self.w_in, self.w_out))
        return self(*inputs, w_in=w_in, w_out=w_out)


def assert_close(found, expected, dtype=torch.bfloat16):
    """Other kernels may round each of a layer's steps the other way."""
    for one, other in zip(found, expected, strict=True):
        assert one.dtype == other.dtype
        assert (one - other).float().norm() <= 2 * torch.finfo(dtype).eps * other.float().norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "formats", list(zip(FORMATS, FORMATS[1:] + FORMATS[:1], strict=True)), ids=str
)
@pytest.mark.parametrize("form", layer_forms("cpu"))
def test_every_form_of_the_layer_has_its_gradients(device, form, formats, dtype):
    layer = Layer(device, formats, form, dtype)
    expected = with_gradients(layer.widened, *layer.inputs)
    assert_close(with_gradients(layer, *layer.inputs), expected, dtype)
    assert_close([layer(*layer.inputs)], expected[:1], dtype)


def test_a_layer_takes_out_and_a_workspace_and_is_explained(device):
    layer = Layer(device)
    size = layer(*layer.inputs, call=groupmm.torch.moe_workspace_bytes)
    out, workspace = layer.inputs[0].clone(), torch.empty(size, dtype=torch.uint8, device=device)
    assert layer(*layer.inputs, out=out, workspace=workspace) is out
    assert torch.equal(out, layer(*layer.inputs))
    assert layer(*layer.inputs, call=explain_moe).kernel
    assert explain(layer.inputs[0], layer.w_in, sizes=SIZES).kernel


def test_autocast_casts_the_activations_alone(device):
    layer = Layer(device)
    expected = with_gradients(layer, *layer.inputs)
    with torch.autocast(device, torch.bfloat16):
        found = with_gradients(layer, layer.inputs[0].float(), *layer.inputs[1:])
        rows = grouped_mm(layer.inputs[0].float(), layer.w_in, sizes=SIZES)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_dtype=False)
    assert torch.equal(rows, grouped_mm(layer.inputs[0], layer.w_in, sizes=SIZES))


WRAPPERS = {
    "compile": lambda layer: torch.compile(layer, fullgraph=True, dynamic=True),
    "export": lambda layer: torch.export.export(layer, tuple(layer.inputs)).module(),
    "checkpoint": lambda layer: lambda *x: checkpoint(layer, *x, use_reentrant=False),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_module_that_holds_them_is_wrapped(device, wrapper):
    torch.compiler.reset()
    layer = Layer(device)
    found = with_gradients(WRAPPERS[wrapper](layer), *layer.inputs)
    torch.testing.assert_close(found, with_gradients(layer, *layer.inputs), rtol=0, atol=0)


def test_the_backward_pass_keeps_no_widened_weights(device):
    layer, saved = Layer(device), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        layer(layer.inputs[0].requires_grad_(), *layer.inputs[1:])
    assert max(x.nbytes for x in saved) == layer.w_in.packed.nbytes


def test_a_graph_replays_a_step_with_new_routing(gpu):
    layer, graph = Layer(gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = with_gradients(layer, *layer.inputs)
    layer.options["expert_ids"].random_(E)
    graph.replay()
    torch.testing.assert_close(found, with_gradients(layer, *layer.inputs), rtol=0, atol=0)


def block_fp8(device):
    values = [torch.randn(E, n, k, device=device) for n, k in ((2 * INNER, H), (H, INNER))]
    weights = [QuantizedWeights.quantize(w.mT / 8, "fp8") for w in values]
    given = {"w_in": weights[0].packed.mT, "w_out": weights[1].packed.mT}
    return weights, given | {"scale_in": weights[0].scales.mT, "scale_out": weights[1].scales.mT}


@pytest.mark.parametrize("form", ["ids", "f32", "offs"])
def test_gradients_pass_through_a_layer_in_fp8(device, form):
    layer = Layer(device, form=form)
    (layer.w_in, layer.w_out), given = block_fp8(device)
    # FP8 holds these tokens exactly, so only the second GEMM of the forward pass rounds its rows.
    layer.inputs[0].random_(-7, 8).div_(4)[:, 0] = 7 / 4
    y, *found = with_gradients(lambda *inputs: layer(*inputs, **given), *layer.inputs)
    widened, *expected = with_gradients(layer.widened, *layer.inputs)
    assert (y - widened).norm() <= 2**-4 * widened.norm()
    assert_close(found, expected)


@pytest.mark.parametrize("name", ["w_in", "scale_out"])
def test_fp8_weights_have_no_gradient(name):
    layer, (_, given) = Layer("cpu"), block_fp8("cpu")
    with pytest.raises(groupmm.NotDifferentiableError, match=f"frozen.*`{name}`"):
        layer(*layer.inputs, **given | {name: given[name].requires_grad_()})


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_calls_that_cannot_take_them_refuse_them(device):
    x, w = torch.ones(T, H, device=device).bfloat16(), small("mxfp4", H, 20, "cpu").to(device)
    for call in (
        lambda: grouped_mm(x[:, :64], w, sizes=SIZES),
        lambda: grouped_mm(x, [w], sizes=[T]),
        lambda: grouped_mm(x, w, sizes=SIZES, bias=w),
        lambda: grouped_mm(w, w.mT),
        lambda: groupmm.torch.grouped_wgrad(x, w, sizes=SIZES),
        lambda: groupmm.torch.list_mm([x] * E, w),
        lambda: groupmm.torch.segment_mm(x, w, [5, 5, 11]),
        lambda: groupmm.torch.fp8_grouped_mm(x, w, x, x, sizes=SIZES, scaling="row"),
    ):
        with pytest.raises(groupmm.ArgumentError):
            call()


def test_scales_that_are_made_to_require_grad_are_refused():
    weights, x = QuantizedWeights.quantize(torch.randn(2, 32, 32), "int4"), torch.randn(3, 32)
    weights.scales.requires_grad_()
    for call in (
        weights.dequantize,
        lambda: grouped_mm(x, weights, sizes=[1, 2]),
        lambda: moe(x, weights, weights, sizes=[1, 2], activation="relu"),
    ):
        with pytest.raises(RuntimeError, match="is quantised and so frozen"):
            call()
        with torch.no_grad():
            call()
