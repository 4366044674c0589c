"""`moe` against the same layer written with PyTorch's own operators in f64."""

import pytest
import torch
from torch.nn import functional

from groupmm.torch import fp8_grouped_mm, moe, quantize_fp8

E, H, INNER, TOP_K = 4, 40, 24, 3
FUNCTIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda h: functional.gelu(h, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda h: functional.relu(h).square(),
}
GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}
GPT_OSS = {"gate_alpha": 1.5, "gate_limit": 1.25}
DIFFERENTIABLE = "x", "w_in", "w_out", "expert_weights", "bias_in", "bias_out"


def activate(h, activation):
    if activation in FUNCTIONS:
        return FUNCTIONS[activation](h)
    if activation in GATES:
        gate, up = h.chunk(2, -1)
        return FUNCTIONS[GATES[activation]](gate) * up
    alpha, limit = GPT_OSS.values()
    # At the limit itself, the gradient of `clamp` depends on PyTorch's version.
    gate, up = h[..., ::2], h[..., 1::2]
    gate = torch.where(gate > limit, limit, gate)
    up = torch.where(up.abs() > limit, limit * up.sign(), up)
    return gate * torch.sigmoid(alpha * gate) * (up + 1)


def reference(x, w_in, w_out, expert_ids, expert_weights, *, rounding, activation="swiglu", **more):
    y = 0 * x
    for expert in range(len(w_in)):
        h = x @ w_in[expert] + (more["bias_in"][expert] if "bias_in" in more else 0)
        # Otherwise the two could lie on either side of a kink.
        h = h + (h.to(rounding) - h).detach()
        rows = activate(h, activation) @ w_out[expert]
        rows = rows + (more["bias_out"][expert] if "bias_out" in more else 0)
        y = y + torch.where(expert_ids == expert, expert_weights, 0).sum(1, keepdim=True) * rows
    return y


def layer(device, dtype=torch.bfloat16, activation="swiglu", tokens=33, biased=True):
    """It has repeated ids, ids of other ranks with NaN for weights, and an expert with no token."""
    wide = INNER * (1 if activation in FUNCTIONS else 2)
    shapes = {"x": (tokens, H), "w_in": (E, wide, H), "w_out": (E, INNER, H)}
    shapes |= {"bias_in": (E, wide), "bias_out": (E, H)} if biased else {}
    given = {name: torch.randn(shape, device=device).to(dtype) for name, shape in shapes.items()}
    given["w_in"], given["w_out"] = given["w_in"].mT / 8, given["w_out"] / 4
    ids = torch.tensor([-1, 0, 1, 3, E], device=device)[torch.randint(5, (tokens, TOP_K))]
    weights = torch.rand(tokens, TOP_K, device=device).masked_fill(
        (ids < 0) | (ids == E), torch.nan
    )
    given |= GPT_OSS if activation == "gpt_oss" else {}
    return given | {"expert_ids": ids, "expert_weights": weights, "activation": activation}


def with_gradients(call, given, convert=lambda tensor: tensor, wanted=DIFFERENTIABLE):
    inputs = {name: convert(given[name]).detach() for name in DIFFERENTIABLE if name in given}
    leaves = {name: x.requires_grad_() for name, x in inputs.items() if name in wanted}
    y = call(**given | inputs)
    # Rows that repeated would repeat their roundings, which would then add up in a long sum.
    places = torch.arange(y.numel(), device=y.device, dtype=torch.float64).view_as(y)
    dy = places.square().sin().mul(3).round().to(y.dtype)
    return dict(
        zip(["y", *leaves], [y, *torch.autograd.grad(y, [*leaves.values()], dy)], strict=True)
    )


def assert_matches_reference(found, given):
    dtype = given["x"].dtype
    expected = with_gradients(
        lambda **inputs: reference(**inputs, rounding=dtype), given, torch.Tensor.double
    )
    # Three roundings of half an epsilon each. In f32, the sums' own roundings count too.
    bound = torch.finfo(dtype).eps * (8 if dtype == torch.float32 else 1.5)
    for name, tensor in found.items():
        assert (tensor - expected[name]).norm() <= bound * expected[name].norm(), name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("activation", [*GATES, *FUNCTIONS, "gpt_oss"])
def test_it_matches_f64_with_all_gradients(device, activation, dtype):
    given = layer(device, dtype, activation)
    found = with_gradients(moe, given)
    assert_matches_reference(found, given)
    assert not found["w_in"][2].any()
    assert found["w_in"].stride() == given["w_in"].stride()
    assert not found["expert_weights"][given["expert_weights"].isnan()].any()
    assert torch.equal(found["y"], moe(**given))


def test_gpt_oss_has_the_defaults_of_its_model():
    given = {
        name: x for name, x in layer("cpu", activation="gpt_oss").items() if name not in GPT_OSS
    }
    given["x"] *= 16  # so that the limit counts
    assert torch.equal(moe(**given), moe(**given, gate_alpha=1.702, gate_limit=7.0))
    assert not torch.equal(moe(**given), moe(**given, gate_limit=8.0))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_one_gradient_alone_has_the_same_bits(device, name):
    given = layer(device)
    alone = with_gradients(moe, given, wanted=[name])
    assert torch.equal(alone[name], with_gradients(moe, given)[name])


def test_no_tokens_give_zero_gradients(device):
    found = with_gradients(moe, layer(device, tokens=0))
    assert found["y"].shape == (0, H)
    assert found["w_out"].shape == (E, INNER, H)
    assert not any(tensor.any() for tensor in found.values())


def test_weights_may_be_lists(device):
    given = layer(device)
    lists = {name: [w.requires_grad_() for w in given[name]] for name in ("w_in", "w_out")}
    expected = with_gradients(moe, given)
    y = moe(**given | lists)
    assert torch.equal(y, expected["y"])
    y.sum().backward()
    moe(**given | {"w_out": (stack := given["w_out"].detach().requires_grad_())}).sum().backward()
    assert torch.equal(torch.stack([w.grad for w in lists["w_out"]]), stack.grad)


def test_it_keeps_only_the_first_gemm(device):
    given, kept = layer(device), []
    given["x"].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        moe(**given)
    new = [x for x in kept if not any(x is tensor for tensor in given.values())]
    assert [x.shape for x in new] == [(33 * TOP_K, 2 * INNER)]


def test_autocast_casts_the_operands_and_f32_is_not_rounded(device):
    given = layer(device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        found, wide = moe(**given), moe(**given, out_dtype=torch.float32)
    cast = {name: given[name].bfloat16() for name in ("x", "w_in", "w_out")}
    assert torch.equal(found, moe(**given | cast))
    assert torch.equal(found, wide.bfloat16())
    assert not torch.equal(found.float(), wide)


def test_it_compiles_whole(device):
    torch.compiler.reset()
    compiled = torch.compile(moe, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in 33, 5, 0:
        given = layer(device, tokens=tokens)
        found, expected = with_gradients(compiled, given), with_gradients(moe, given)
        assert all(torch.equal(found[name], expected[name]) for name in expected)


def test_a_layer_exported_without_gradients_has_them(device):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return moe(**given | {"x": x})

    given = layer(device)
    exported = torch.export.export(Layer(), (given["x"],)).module()
    found = with_gradients(lambda x, **_: exported(x), given, wanted=["x"])
    assert torch.equal(found["x"], with_gradients(moe, given)["x"])


def test_a_graph_replays_both_passes_with_new_routing(gpu):
    given, graph = layer(gpu, tokens=3000), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = with_gradients(moe, given)
    for _ in range(3):
        given["expert_ids"].random_(E)
        given["expert_weights"].uniform_()
        graph.replay()
        assert_matches_reference(found, given)
        assert all(torch.equal(found[name], x) for name, x in with_gradients(moe, given).items())


def test_hopper_activates_inside_its_gemms(gpu):
    if torch.cuda.get_device_capability() != (9, 0) or torch.version.hip:
        pytest.skip("it needs Hopper")
    shapes = {"x": (8192, 4096), "w_in": (8, 4096, 2048), "w_out": (8, 1024, 4096)}
    given = {name: torch.randn(shape, device=gpu).bfloat16() for name, shape in shapes.items()}
    given["expert_weights"], given["expert_ids"] = torch.rand(8192, 8, device=gpu).topk(2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        with_gradients(moe, given)
        torch.cuda.synchronize()
    assert sum("activated::gemm_kernel" in event.name for event in profile.events()) == 2


def test_second_derivatives_are_refused():
    given = layer("cpu")
    [dx] = torch.autograd.grad(
        moe(**given | {"x": given["x"].requires_grad_()}).sum(), given["x"], create_graph=True
    )
    with pytest.raises(NotImplementedError, match="second derivatives"):
        dx.sum().backward()


def fp8_layer(device, dtype=torch.float8_e4m3fn):
    """Weights and scales as a checkpoint stores them."""
    hidden, inner = 160, 136
    given = {"x": torch.randn(9, hidden, device=device).bfloat16()}
    for name, (n, k) in {"in": (2 * inner, hidden), "out": (hidden, inner)}.items():
        given[f"w_{name}"] = torch.randn(2, n, k, device=device).to(dtype).mT
        given[f"scale_{name}"] = torch.rand(2, -(-n // 128), -(-k // 128), device=device).mT / 8
    ids = torch.tensor([0] * 4 + [1] * 5, device=device).unsqueeze(1)
    return given | {"expert_ids": ids, "expert_weights": torch.ones(9, 1, device=device)}


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
def test_fp8_weights_meet_quantised_rows(device, dtype):
    def project(rows, name):
        small, scales = quantize_fp8(rows, scaling="block", dtype=dtype)
        weights, of_weights = given[f"w_{name}"], given[f"scale_{name}"]
        return fp8_grouped_mm(small, weights, scales, of_weights, sizes=[4, 5], scaling="block")

    given = fp8_layer(device, dtype)
    gate, up = project(given["x"], "in").double().chunk(2, 1)
    expected = project((functional.silu(gate) * up).bfloat16(), "out").float()
    assert (moe(**given) - expected).norm() <= 2**-8 * expected.norm()


def packed(dtype):
    return {"w_in": torch.zeros(E, H // 2, 2 * INNER, dtype=torch.uint8).view(dtype)}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"activation": "swish"}, ValueError, '"swish", but must be one of "swiglu", '),
        ({"activation": "relu"}, ValueError, "is 24 x 40, but must be 48 x 40"),
        ({"activation": "gpt_oss", "gate_limit": -1}, ValueError, "`limit` is -1"),
        ({"activation": "geglu", "gate_limit": 0.5}, ValueError, '0.5, but "geglu" does not take'),
        ({"activation": "geglu", "gate_alpha": 1.702}, ValueError, "`gate_alpha` is 1.702, but"),
        ({"activation": "gpt_oss", "gate_alpha": torch.ones(())}, TypeError, "not a tensor"),
        ({"w_in": torch.zeros(E, 2 * INNER, H).bfloat16()}, ValueError, "transpose `w_in`"),
        ({"w_out": torch.zeros(E, INNER, H)}, TypeError, "`w_out` is f32, but it must match `x`"),
        ({"expert_ids": torch.zeros(33, TOP_K)}, TypeError, "`expert_ids` is f32"),
        ({"expert_weights": torch.zeros(33, 2)}, ValueError, r"must be \[33, 3\]"),
        ({"expert_ids": [[0]]}, TypeError, "`expert_ids` is a list"),
        ({"bias_out": torch.zeros(H)}, ValueError, r"`bias_out` has shape \[40\], but must be"),
        ({"scale_in": torch.ones(E, 1, 1)}, ValueError, "both `scale_in` and `scale_out`"),
        ({"activation": torch.nn.SiLU()}, TypeError, "`activation` must be a string"),
        ({"expert_ids": torch.zeros(33, TOP_K).byte()}, TypeError, "must be int32 or int64"),
        ({"w_in": torch.zeros(E, H, 2 * INNER, device="meta")}, ValueError, "`w_in` is on meta"),
        (packed(torch.uint8), TypeError, "MXFP4"),
        (packed(torch.float4_e2m1fn_x2), TypeError, "MXFP4"),
        (packed(torch.float8_e4m3fn), TypeError, "FP8 weights need their block scales"),
    ],
)
@pytest.mark.parametrize("trains", [False, True])
def test_bad_arguments_are_named(change, error, message, trains):
    given = layer("cpu")
    given["x"].requires_grad_(trains)
    with pytest.raises(error, match=message):
        moe(**given | change)


def test_meta_tensors_are_checked_too():
    given = layer("cpu")
    meta = {name: x.to("meta") if torch.is_tensor(x) else x for name, x in given.items()}
    assert moe(**meta).shape == (33, H)
    with pytest.raises(ValueError, match="must be 48 x 40"):
        moe(**meta | {"activation": "relu"})
    with pytest.raises(ValueError, match="one operand is on meta, but another is on cpu"):
        moe(**meta | {"w_in": given["w_in"]})
