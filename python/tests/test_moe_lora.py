"""Adapters in `moe`, against merged weights in f64."""

import pytest
import torch
from test_moe import DIFFERENTIABLE, INNER, TOP_K, E, H, layer, reference

import groupmm
from groupmm.torch import Routing, explain_moe, moe, moe_workspace_bytes

FACTORS = "a_in", "b_in", "a_out", "b_out"
SCALES = 0.5, -1.5


def factors(device, dtype, rank=8, outer=((E,),) * 4):
    shapes = (H, rank), (rank, 2 * INNER), (INNER, rank), (rank, H)
    return {
        name: (torch.randn(*lead, *shape, device=device) * max(shape[0], 1) ** -0.5).to(dtype)
        for name, lead, shape in zip(FACTORS, outer, shapes, strict=True)
    }


def adapted(a_in, b_in, a_out, b_out, **given):
    return moe(**given, lora_in=(a_in, b_in), lora_out=(a_out, b_out), lora_scale=SCALES)


def merged(a_in, b_in, a_out, b_out, w_in, w_out, **given):
    w_in, w_out = w_in + SCALES[0] * a_in @ b_in, w_out + SCALES[1] * a_out @ b_out
    return reference(w_in=w_in, w_out=w_out, **given, rounding=torch.float64)


def results(call, given, convert=lambda tensor: tensor, wanted=DIFFERENTIABLE + FACTORS):
    inputs = {k: convert(given[k]).detach() for k in DIFFERENTIABLE + FACTORS if k in given}
    leaves = {name: x.requires_grad_() for name, x in inputs.items() if name in wanted}
    y = call(**given | inputs)
    dy = torch.randint(-3, 4, y.shape, generator=torch.Generator().manual_seed(0)).to(y)
    found = torch.autograd.grad(y, [*leaves.values()], dy)
    return {"y": y, **dict(zip(leaves, found, strict=True))}


def assert_close(found, expected, dtype):
    # Each GEMM rounds its factors, its shrink, its own result and the sum, by half an epsilon each.
    bound = torch.finfo(dtype).eps * (8 if dtype == torch.float32 else 3)
    for name, tensor in found.items():
        assert tensor.shape == expected[name].shape, name
        assert (tensor - expected[name]).norm() <= bound * expected[name].norm(), name


def assert_matches_merged(found, given):
    assert_close(found, results(merged, given, torch.Tensor.double), given["x"].dtype)


@pytest.mark.parametrize("rank", [0, 1, 16, 70])
@pytest.mark.parametrize(
    ("dtype", "of_factors"),
    [
        (torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, torch.float32),
        (torch.float16, torch.float32),
        (torch.float32, torch.float32),
    ],
)
def test_it_matches_merged_weights_with_all_gradients(device, dtype, of_factors, rank):
    given = layer(device, dtype) | factors(device, of_factors, rank)
    found = results(adapted, given)
    assert found["a_in"].dtype == of_factors
    assert_matches_merged(found, given)


@pytest.mark.parametrize("name", ["x", *FACTORS])
def test_each_gradient_alone(device, name):
    given = layer(device) | factors(device, torch.float32)
    assert_matches_merged(results(adapted, given, wanted=[name]), given)


@pytest.mark.parametrize("side", ["in", "out"])
def test_one_adapter_alone(device, side):
    def call(**given):
        pair = {name: given.pop(name) for name in FACTORS}
        lora = {f"lora_{side}": (pair[f"a_{side}"], pair[f"b_{side}"])}
        return moe(**given, **lora, lora_scale=SCALES[side == "out"])

    given = layer(device) | factors(device, torch.bfloat16)
    given["b_out" if side == "in" else "b_in"].zero_()
    assert_matches_merged(results(call, given, wanted=["x", f"a_{side}", f"b_{side}"]), given)


@pytest.mark.parametrize("out_dtype", [None, torch.float32])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_experts_may_share_factors(device, dtype, out_dtype):
    given = layer(device, dtype) | factors(device, torch.float32, outer=[(1,), (E,), (E,), (1,)])
    assert_matches_merged(results(adapted, given | {"out_dtype": out_dtype}), given)


def test_gradients_have_the_layout_of_pefts_factors(device):
    given = layer(device) | factors(device, torch.float32)
    for name in FACTORS:
        order = (0, 2, 1) if name[0] == "a" else (2, 1, 0)
        given[name] = given[name].permute(order).contiguous().permute(order)
    found = results(adapted, given, wanted=FACTORS)
    assert all(found[name].stride() == given[name].stride() for name in FACTORS)
    assert_matches_merged(found, given)


@pytest.mark.parametrize("form", ["unsummed", "sorted"])
def test_other_forms(device, form):
    def call(x, expert_ids, expert_weights, **given):
        if form == "unsummed":
            slots = {"expert_ids": expert_ids, "expert_weights": expert_weights}
            return adapted(x=x, **slots, combine=False, **given).sum(1)
        routing = Routing(expert_ids, E)
        rows = adapted(x=routing.gather(x), offs=routing.offs, **given)
        return routing.combine(rows, expert_weights)

    given = layer(device, torch.float32) | factors(device, torch.float32)
    assert_matches_merged(results(call, given), given)


def test_autocast_leaves_f32_factors_as_they_are(device):
    given = layer(device, torch.float32) | factors(device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        found = results(adapted, given)
    assert (found["y"].dtype, found["b_in"].dtype) == (torch.bfloat16, torch.float32)
    assert not torch.equal(found["b_in"], found["b_in"].bfloat16().float())
    assert_close(found, results(merged, given, torch.Tensor.double), torch.bfloat16)


def as_peft_stores_them(given):
    a = {name: given[name].mT.flatten(0, 1) for name in given.keys() & FACTORS[::2]}
    b = {name: given[name].permute(2, 1, 0).flatten(1) for name in given.keys() & FACTORS[1::2]}
    return given | a | b


@pytest.mark.parametrize("way", ["eager", "compiled", "f16 with an f32 result"])
def test_factors_may_be_as_peft_stores_them(device, way):
    dtype = torch.float16 if "f16" in way else torch.bfloat16
    given = layer(device, dtype) | factors(device, torch.float32)
    extra = {"out_dtype": torch.float32} if "f16" in way else {}
    call = adapted
    if way == "compiled":
        call = torch.compile(adapted, fullgraph=True, backend="aot_eager")
    expected = as_peft_stores_them(results(merged, given, torch.Tensor.double))
    assert_close(results(call, as_peft_stores_them(given) | extra), expected, dtype)
    with pytest.raises(ValueError, match=rf"or \[{E} \* r, {H}\] and .* as PEFT stores them"):
        adapted(**given | {"a_in": given["a_in"][0]})


def test_it_compiles_with_the_same_bits(device):
    given = layer(device) | factors(device, torch.float32)
    found = results(torch.compile(adapted, fullgraph=True, backend="aot_eager"), given)
    torch.testing.assert_close(found, results(adapted, given), rtol=0, atol=0)


def bank(device, count=3, dtype=torch.bfloat16, experts=(E, E, E, E), tokens=33):
    ids = torch.randint(-1, count, (tokens,), device=device)
    banks = factors(device, dtype, outer=[(count, it) for it in experts])
    return layer(device, tokens=tokens) | banks | {"lora_ids": ids}


def expected_of_bank(lora_ids, **given):
    doubled = {k: given[k].double() for k in DIFFERENTIABLE + FACTORS}
    y = merged(**given | doubled | {name: 0 * doubled[name][0] for name in FACTORS})
    for index in range(len(given["a_in"])):
        own = merged(**given | doubled | {name: doubled[name][index] for name in FACTORS})
        y = torch.where((lora_ids == index).unsqueeze(1), own, y)
    return {"y": y}


@pytest.mark.parametrize("tokens", [3, 33])
@pytest.mark.parametrize("experts", [(E, E, E, E), (1, E, E, 1)], ids=["own", "shared"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_each_token_has_its_own_adapter(device, dtype, experts, tokens):
    given = bank(device, 3, dtype, experts, tokens)
    assert_close({"y": adapted(**given)}, expected_of_bank(**given), torch.bfloat16)


def test_a_bank_may_have_any_strides(device):
    given = bank(device)
    for name in FACTORS:
        given[name] = given[name].transpose(0, 1).contiguous().transpose(0, 1)
    assert_close({"y": adapted(**given)}, expected_of_bank(**given), torch.bfloat16)


def test_an_id_past_the_bank_has_no_adapter_on_a_gpu(gpu):
    given = bank(gpu)
    given["lora_ids"][:4] = torch.tensor([3, 2**32, -(2**63), 2**63 - 1])
    assert_close({"y": adapted(**given)}, expected_of_bank(**given), torch.bfloat16)
    with pytest.raises(ValueError, match="id"):
        groupmm.check_device(gpu)


@pytest.mark.parametrize("form", ["sizes", "counts"])
def test_the_cpu_refuses_such_an_id_unless_its_row_has_no_expert(form):
    given = bank("cpu", tokens=2 * E)
    with pytest.raises(ValueError, match="`lora_ids` has 3, but the banks have 3 adapters"):
        adapted(**given | {"lora_ids": torch.full([2 * E], 3)})
    del given["expert_ids"], given["expert_weights"]
    given["lora_ids"][-1] = 3
    if form == "counts":
        given |= {name: given[name].unflatten(0, (E, 2)) for name in ("x", "lora_ids")}
    assert not adapted(**given, **{form: [2, 2, 2, 1]}).flatten(0, -2)[-1].any()
    with pytest.raises(ValueError, match="`lora_ids` has 3"):
        adapted(**given, **{form: [2, 2, 2, 2]})


def test_a_token_keeps_its_bits_in_any_batch(device):
    given = bank(device, tokens=200)
    given["lora_ids"][0] = 1
    first = {k: given[k][:1] for k in ("x", "expert_ids", "expert_weights", "lora_ids")}
    alone, among = (adapted(**given | it, batch_invariant=True) for it in (first, {}))
    assert torch.equal(alone[0], among[0])


def test_a_graph_follows_new_ids(gpu):
    given, graph = bank(gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = adapted(**given)
    given["lora_ids"].copy_(given["lora_ids"].roll(1))
    graph.replay()
    assert_close({"y": y}, expected_of_bank(**given), torch.bfloat16)


def test_no_workspace_has_room_for_a_merged_weight():
    like = {"dtype": torch.bfloat16}
    w, a, b = (torch.zeros(8, *shape, **like) for shape in ((512, 512), (512, 4), (4, 512)))
    arguments = torch.zeros(4, 512, **like), w, w, torch.zeros(4, TOP_K, dtype=torch.int32)
    keywords = {"activation": "relu", "lora_in": (a.requires_grad_(), b), "lora_out": (a, b)}
    assert moe_workspace_bytes(*arguments, **keywords) < w.nbytes / 16
    assert "n = 4, k = 512" in explain_moe(*arguments, **keywords).report


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        (lambda a, b: {"lora_in": a}, TypeError, "`lora_in` is a Tensor, but must be a pair"),
        (lambda a, b: {"lora_in": (a, None)}, TypeError, "must be a pair of tensors"),
        (lambda a, b: {"lora_in": (a, b[:, :3])}, ValueError, r"`lora_in\[1\]`.*\[4, 8, 48\]"),
        (lambda a, b: {"lora_in": (a[:2], b)}, ValueError, r"or \[1, 40, 8\] for all experts"),
        (lambda a, b: {"lora_out": (a, b)}, ValueError, r"`lora_out\[0\]`.*\[4, 24, 8\]"),
        (lambda a, b: {"lora_in": (a.half(), b)}, TypeError, "is f16, but it must be bf16 or f32"),
        (lambda a, b: {"lora_in": (a[None], b[None])}, ValueError, "without `lora_ids`"),
        (lambda a, b: {"lora_scale": 2.0}, ValueError, "`lora_scale` is set"),
        (lambda a, b: {"lora_in": (a, b), "lora_scale": torch.ones(())}, TypeError, "a number"),
        (lambda a, b: {"lora_in": (a, b), "lora_scale": "2"}, TypeError, "`lora_scale`"),
        (lambda a, b: {"lora_in": (a, b), "lora_scale": torch.inf}, ValueError, "finite"),
        (lambda a, b: {"lora_ids": torch.zeros(33).int()}, ValueError, "`lora_ids` is set"),
        (
            lambda a, b: {"lora_in": (a[None], b[None]), "lora_ids": torch.zeros(3).int()},
            ValueError,
            r"`lora_ids` has shape \[3\], but must be \[33\]",
        ),
        (
            lambda a, b: {
                "lora_in": (a[None].requires_grad_(), b[None]),
                "lora_ids": torch.zeros(33).int(),
            },
            groupmm.NotDifferentiableError,
            "banks of adapters have no gradients",
        ),
    ],
)
def test_bad_adapters_are_refused(change, error, text):
    a, b, *_ = factors("cpu", torch.bfloat16).values()
    with pytest.raises(error, match=text):
        moe(**layer("cpu"), **change(a, b))
