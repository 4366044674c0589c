"""What frameworks need of `moe`. Each form is compared with the plain layer that it stands for."""

import pytest
import torch
from test_moe import TOP_K, E, H, fp8_layer, layer, with_gradients

from groupmm import NotDifferentiableError
from groupmm.torch import explain_moe, moe, moe_workspace_bytes

SIZES, CAPACITY = [5, 0, 9, 2], 9
# Ids 1, 2, 4 and 6 are local. Reading it at -1 would find an expert.
MAP = [-1, 3, 0, E, 1, -7, 2]


def mapped(given):
    ids, table = given["expert_ids"], torch.tensor(MAP, device=given["x"].device)
    others = torch.tensor([-1, 0, 3, 5, len(MAP)])[torch.randint(5, ids.shape)].to(ids.device)
    local = (ids.unsqueeze(2) == table).int().argmax(2)
    ids = torch.where((ids >= 0) & (ids < E), local, others)
    return given | {"expert_ids": ids, "expert_map": table}, lambda **inputs: moe(
        **inputs | {"expert_ids": given["expert_ids"], "expert_map": None}
    )


def unweighted(given):
    ones = torch.ones_like(given.pop("expert_weights"))
    return given, lambda **inputs: moe(**inputs, expert_weights=ones)


def unsummed(given):
    def plain(x, expert_ids, expert_weights, combine, **rest):
        rows = x.float().repeat_interleave(TOP_K, 0).to(x.dtype)
        ids, weights = expert_ids.view(-1, 1), expert_weights.view(-1, 1)
        return moe(rows, expert_ids=ids, expert_weights=weights, **rest).view(-1, TOP_K, H)

    return given | {"combine": False}, plain


def presorted(name, on_host=False, is_weighted=True):
    """Rows of no expert are NaN, and so are their weights."""
    room = [CAPACITY] * E if name == "counts" else [*SIZES[:-1], SIZES[-1] + 3]
    ids = [e if row < SIZES[e] else -1 for e in range(E) for row in range(room[e])]
    table = torch.tensor(SIZES).cumsum(0).tolist() if name == "offs" else SIZES

    def form(given):
        x, shape = given["x"], (E, CAPACITY) if name == "counts" else (len(ids),)
        expert_ids = torch.tensor(ids, device=x.device).unsqueeze(1)

        def rows(cols, dtype):
            values = torch.randn(len(ids), cols, device=x.device).to(dtype)
            return values.masked_fill(expert_ids < 0, torch.nan)

        def plain(x, expert_weights=None, **rest):
            weights = None if expert_weights is None else expert_weights.view(-1, 1)
            rest |= {name: None, "expert_ids": expert_ids, "expert_weights": weights}
            return moe(x.view(-1, H), **rest).view(x.shape)

        del given["expert_ids"], given["expert_weights"]
        given |= {"expert_weights": rows(1, torch.float32).view(shape)} if is_weighted else {}
        groups = list(table) if on_host else torch.tensor(table, device=x.device)
        return given | {"x": rows(H, x.dtype).view(*shape, H), name: groups}, plain

    return form


FORMS = {
    "mapped": mapped,
    "unweighted": unweighted,
    "unsummed": unsummed,
    "offs": presorted("offs", is_weighted=False),
    "sizes": presorted("sizes"),
    "host sizes": presorted("sizes", on_host=True, is_weighted=False),
    "counts": presorted("counts"),
    "host counts": presorted("counts", on_host=True, is_weighted=False),
}
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def assert_close(found, expected, dtype):
    """Kernels may differ, and an unsummed layer rounds the gradient of `x` once less."""
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].shape == tensor.shape, name
        error = (found[name].double() - tensor.double()).norm()
        assert error <= 2 * torch.finfo(dtype).eps * tensor.double().norm(), name


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@each_form
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("out_dtype", [None, torch.float32])
def test_a_form_matches_its_plain_layer_with_all_gradients(device, form, dtype, out_dtype):
    given, plain = form(layer(device, dtype) | {"out_dtype": out_dtype})
    assert_close(with_gradients(moe, given), with_gradients(plain, given), dtype)


@each_form
def test_a_form_compiles_whole(device, form):
    torch.compiler.reset()
    given, _ = form(layer(device))
    compiled = torch.compile(moe, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_equal(with_gradients(compiled, given), with_gradients(moe, given))


@each_form
def test_a_form_has_its_shape_on_meta_tensors(form):
    given, _ = form(layer("cpu"))
    meta = {name: x.to("meta") if torch.is_tensor(x) else x for name, x in given.items()}
    assert moe(**meta).shape == moe(**given).shape


@each_form
@pytest.mark.parametrize("compiles", [False, True])
def test_out_and_a_workspace_give_the_same_bits(device, form, compiles):
    torch.compiler.reset()
    given, _ = form(layer(device))
    expected = moe(**given)
    out = expected.new_full((*expected.shape[:-1], H + 8), torch.nan)[..., :H]
    size = moe_workspace_bytes(**given, out=out)
    workspace = torch.full((size,), 255, dtype=torch.uint8, device=device)
    call = torch.compile(moe, fullgraph=True, backend="aot_eager") if compiles else moe
    assert call(**given, out=out, workspace=workspace).data_ptr() == out.data_ptr()
    assert_equal(out, expected)
    assert compiles or (workspace != 255).any()


@each_form
def test_a_graph_replays_a_form_with_new_tokens(gpu, form):
    (given, _), graph = form(layer(gpu)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = with_gradients(moe, given)
    given["x"].normal_()
    if "expert_map" in given:  # The new map makes some foreign slots local.
        given["expert_weights"].nan_to_num_(0.5)
    for name in {"expert_map", "sizes", "counts"} & given.keys():
        if torch.is_tensor(given[name]):
            given[name].clamp_(max=2)
    graph.replay()
    assert_equal(found, with_gradients(moe, given))


def test_with_out_and_a_workspace_nothing_is_allocated(gpu):
    given = layer(gpu)
    out, workspace = moe(**given), torch.empty(moe_workspace_bytes(**given), device=gpu)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    moe(**given, out=out, workspace=workspace)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


@pytest.mark.parametrize("name", ["offs", "counts"])
def test_keep_tail_leaves_the_rows_of_no_expert(device, name):
    given, _ = FORMS[name](layer(device))
    out = moe(**given, out=torch.full_like(given["x"], 7), keep_tail=True)
    assert_equal(out, moe(**given).masked_fill(given["x"].isnan(), 7))


def test_writing_out_is_seen_by_autograd():
    given, factor = layer("cpu"), torch.ones((), requires_grad=True)
    product = (out := moe(**given)) * factor
    moe(**given, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_the_backward_pass_has_the_sizes_of_the_forward_one():
    given, _ = FORMS["host sizes"](layer("cpu"))
    expected = with_gradients(moe, given)

    def changing(**inputs):
        y = moe(**inputs)
        inputs["sizes"][0] -= 1
        return y

    assert_equal(with_gradients(changing, given), expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        with_gradients(changing, given | {"sizes": torch.tensor(SIZES)})


@pytest.mark.parametrize("is_fp8", [False, True])
def test_a_small_workspace_makes_chunks_with_the_same_bits(device, is_fp8):
    given = (fp8_layer(device) if is_fp8 else layer(device)) | {"batch_invariant": True}
    given |= {name: given[name].repeat(8, 1) for name in ("x", "expert_ids", "expert_weights")}
    size, expected = moe_workspace_bytes(**given) * 2 // 3, moe(**given)
    steps = explain_moe(**given).report.count(", on ")
    memory = torch.full((size + 512,), 255, dtype=torch.uint8, device=device)
    given["workspace"] = memory[1 : size + 1]
    assert explain_moe(**given).report.count(", on ") > steps
    assert_equal(moe(**given), expected)
    assert (memory[size + 1 :] == 255).all()


def test_the_workspace_of_the_largest_batch_serves_the_others(device):
    given = layer(device) | {"batch_invariant": True}
    workspace = torch.empty(moe_workspace_bytes(**given), dtype=torch.uint8, device=device)
    expected = moe(**given)
    for tokens in 1, 4, len(expected) - 1:
        fewer = {name: given[name][:tokens] for name in ("x", "expert_ids", "expert_weights")}
        assert_equal(moe(**given | fewer, workspace=workspace), expected[:tokens])


def test_a_workspace_serves_training_if_it_is_large_enough():
    given = layer("cpu")
    given["x"].requires_grad_()
    workspace = torch.empty(moe_workspace_bytes(**given), dtype=torch.uint8)
    assert_equal(with_gradients(moe, given | {"workspace": workspace}), with_gradients(moe, given))
    with pytest.raises(ValueError, match=f"but the layer needs {len(workspace)}"):
        moe(**given, workspace=workspace[1:])


def qwen3(tokens, device, is_fp8=False):
    """Only one expert's weights and one token have memory."""
    like = {"device": device, "dtype": torch.float8_e4m3fn if is_fp8 else torch.bfloat16}
    given = {
        "x": torch.empty(1, 2048, device=device, dtype=torch.bfloat16).expand(tokens, -1),
        "expert_ids": torch.empty(1, 8, device=device, dtype=torch.int32).expand(tokens, -1),
    }
    for name, (n, k) in {"in": (1536, 2048), "out": (2048, 768)}.items():
        given[f"w_{name}"] = torch.empty(n, k, **like).T.expand(128, -1, -1)
        if is_fp8:
            given[f"scale_{name}"] = torch.empty(128, k // 128, n // 128, device=device)
    return given


@pytest.mark.parametrize("is_fp8", [False, True])
def test_many_tokens_need_a_bounded_workspace(device, is_fp8):
    assert moe_workspace_bytes(**qwen3(81_920, device, is_fp8)) < 2**30
    assert moe_workspace_bytes(**qwen3(819_200, device, is_fp8)) < 2**30
    assert explain_moe(**qwen3(81_920, device, is_fp8)).report.count("combining") <= 10
    assert explain_moe(**qwen3(8192, device, is_fp8)).report.count("combining") == 1


def test_chunks_leave_each_expert_many_rows():
    given = qwen3(81_920, "cpu") | {"expert_map": torch.zeros(256, dtype=torch.int32)}
    assert explain_moe(**given).report.count("combining") == 81_920 * 8 // 256 // 800


def test_a_layer_explains_each_step(device):
    given = layer(device)
    explanation = explain_moe(**given)
    steps = [line for line in str(explanation).splitlines() if not line.startswith(" ")]
    assert explanation.kernel in str(explanation)
    assert len(steps) >= 2
    assert explanation.workspace_bytes == moe_workspace_bytes(**given) > 0
    with pytest.raises(ValueError, match="must be 48 x 40"):
        explain_moe(**given | {"activation": "relu"})


def test_aligned_sorted_rows_are_neither_gathered_nor_combined(device):
    report = str(explain_moe(**FORMS["offs"](layer(device))[0]))
    assert "ragged rows" in report
    assert "gathering" not in report
    assert "combining" not in report


SORTED = {"expert_ids": None, "expert_weights": None, "sizes": SIZES}
BATCHED = SORTED | {"x": torch.zeros(E, 8, H).bfloat16(), "sizes": None}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"expert_ids": None}, ValueError, "exactly one of `expert_ids`, `offs`"),
        ({"sizes": SIZES}, ValueError, "exactly one of `expert_ids`, `offs`"),
        ({"expert_map": torch.zeros(2, 2).int()}, ValueError, "`expert_map` .* must be 1-D"),
        ({"expert_map": torch.zeros(2)}, TypeError, "`expert_map` is f32, but it must be i32"),
        ({"expert_map": MAP}, TypeError, "`expert_map` is a list"),
        (SORTED | {"expert_map": torch.tensor(MAP)}, ValueError, "`expert_map` needs `expert_ids`"),
        (SORTED | {"combine": False}, ValueError, "`combine` is false"),
        (SORTED | {"sizes": [1, 2]}, ValueError, "`sizes` has 2 experts, but `w_in` has 4"),
        (SORTED | {"sizes": [30, 4, 0, 0]}, ValueError, "past the 33 that `x` has"),
        (SORTED | {"expert_weights": torch.ones(33, 1)}, ValueError, r"must be \[33\]"),
        (SORTED | {"keep_tail": True}, ValueError, "need `out`"),
        (BATCHED | {"counts": SIZES}, ValueError, r"`counts\[2\]` is 9, past the capacity of 8"),
        (BATCHED | {"counts": [-1] * E}, ValueError, "cannot be negative"),
        (BATCHED | {"counts": SIZES, "x": torch.zeros(4, H)}, ValueError, "must be 3-D"),
        ({"out": torch.zeros(33, H), "keep_tail": True}, ValueError, "has no tail"),
        ({"out": torch.zeros(3, H)}, ValueError, r"`out` has shape \[3, 40\]"),
        ({"out": torch.zeros(33, H).half()}, TypeError, "`out` is f16"),
        ({"out": [torch.zeros(33, H)]}, TypeError, "`out` must be a tensor"),
        ({"workspace": 1 << 20}, TypeError, "`workspace` is a int"),
        ({"workspace": torch.empty(9)}, ValueError, "limited to 36 bytes"),
        ({"workspace": torch.empty(1 << 16)[::2]}, ValueError, "must be contiguous"),
        ({"workspace": torch.empty(9, device="meta")}, ValueError, "`workspace` is on meta"),
    ],
)
def test_bad_forms_are_named(change, error, message):
    with pytest.raises(error, match=message):
        moe(**layer("cpu") | change)


@pytest.mark.parametrize("name", ["x", "out", "bias_out"])
def test_a_workspace_overlaps_nothing(name):
    given = layer("cpu") | {"out": torch.empty(33, H)}
    workspace = given[name].new_empty(1 << 16)
    given[name] = workspace[-given[name].numel() :].view_as(given[name])
    with pytest.raises(ValueError, match=f"`workspace` overlaps `{name}`"):
        moe(**given, workspace=workspace)


def test_out_has_no_gradient_and_is_no_input():
    given = layer("cpu")
    with pytest.raises(ValueError, match="`out` overlaps `x`"):
        moe(**given, out=given["x"])
    given["w_in"].requires_grad_()
    with pytest.raises(NotDifferentiableError, match="`out` does not support"):
        moe(**given, out=torch.empty(33, H))


@pytest.mark.parametrize("is_fp8", [False, True])
def test_a_few_tokens_are_two_launches_on_nvidia(gpu, is_fp8):
    if torch.version.hip:
        pytest.skip("AMD has no slot GEMM")

    def steps(tokens, **options):
        report = explain_moe(**qwen3(tokens, gpu, is_fp8), **options).report
        return [line for line in report.splitlines() if not line.startswith(" ")]

    assert ["_slots_" in step for step in steps(1)] == [True, True]
    for others in steps(17), steps(1, batch_invariant=True):
        assert len(others) > 2
        assert not any("_slots_" in step for step in others)
