"""`segment_mm` and `lora`, against a loop over rows in f64."""

import pytest
import torch
from emulated_rocm import addresses_of
from forms import assert_same_gradients, twins_of
from reference import assert_exact, integers

import groupmm
from groupmm.torch import WeightPointers, lora, segment_mm

RANKS, SCALES = [8, 3, 16], [0.5, 2.0, -1.0]
# The arguments, and then each of seven rows' adapters.
ROUTINGS = {
    "offs": ({"offs": [2, 2, 6]}, [0, 0, 2, 2, 2, 2, -1]),
    "offs and ids": ({"offs": [1, 3, 4, 7], "ids": [2, -1, 1, 2]}, [2, -1, -1, 1, 2, 2, 2]),
    "ids": ({"ids": [1, 0, -1, 2, 0, 1, -5]}, [1, 0, -1, 2, 0, 1, -1]),
}


def on(device, **tables):
    return {name: torch.tensor(values, device=device) for name, values in tables.items()}


def loop(x, weights, ids, ranks=None, rank_dim="n", scales=None):
    rows = []
    for row, adapter in zip(x.double(), ids, strict=True):
        k, n = weights[0].shape
        rank = max(k, n) if ranks is None else ranks[adapter]
        used_k, cols = (k, min(n, rank)) if rank_dim == "n" else (min(k, rank), n)
        sums = row[:used_k] @ weights[adapter][:used_k, : cols * (adapter >= 0)].double()
        scale = 1 if scales is None else scales[adapter]
        rows.append(torch.cat([scale * sums, sums.new_zeros(n - len(sums))]))
    return torch.stack(rows)


def lora_loop(x, a, b, ids, scales=SCALES):
    return loop(loop(x, a, ids, RANKS), b, ids, RANKS, "k", scales)


@pytest.mark.parametrize("is_on_host", [False, True])
@pytest.mark.parametrize("rank_dim", ["n", "k"])
@pytest.mark.parametrize("routing", ROUTINGS)
def test_a_gemm_and_its_gradients(device, routing, rank_dim, is_on_host):
    tables, ids = ROUTINGS[routing]
    tables = tables | {"ranks": RANKS} if is_on_host else on(device, **tables, ranks=RANKS)
    x, w = integers(7, 16, device=device, grad=True), integers(3, 16, 24, device=device, grad=True)
    scales = torch.tensor(SCALES, device="cpu" if is_on_host else device, requires_grad=True)
    leaves = [x, w, scales]
    twins = twins_of(*leaves)
    found = segment_mm(x, w, **tables, rank_dim=rank_dim, scales=scales)
    assert_same_gradients(found, loop(*twins[:2], ids, RANKS, rank_dim, twins[2]), leaves, twins)


def test_a_list_of_weights_and_leading_dimensions(device):
    leaves = [
        integers(*shape, device=device, grad=True) for shape in [(2, 2, 16)] + [(2, 8, 8)] * 3
    ]
    x, *weights = twins = twins_of(*leaves)
    found = segment_mm(leaves[0], tuple(leaves[1:]), ids=[2, 0, 1, 2])
    expected = loop(x.flatten(0, 1), [w.flatten(0, 1) for w in weights], [2, 0, 1, 2]).view(2, 2, 8)
    assert_same_gradients(found, expected, leaves, twins)


def test_adapters_of_mixed_ranks_need_no_padding(device):
    a, b = ([integers(rank, width, device=device) for rank in RANKS] for width in (40, 24))
    x, y = integers(7, 40, device=device), integers(7, 24, device=device)
    tables, ids = ROUTINGS["ids"]
    expected = y.double()
    for row, at in enumerate(ids):
        expected[row] += (at >= 0) * (x[row].double() @ a[at].T.double() @ b[at].double())
    shrinks = WeightPointers(addresses_of(a), (40, 16), (1, 40))
    expands = WeightPointers(addresses_of(b), (16, 24), (24, 1))
    assert lora(y, x, shrinks, expands, **on(device, **tables, ranks=RANKS)) is y
    assert_exact(y, expected)


def add_to_slices(qkv, x, a, b, **tables):
    lora([qkv[:, :16], qkv[:, 16:24], qkv[:, 24:]], x, a, b, **tables)
    return qkv


def qkv_operands(device, grad=False):
    shapes = [(7, 32), (7, 24)] + [(3, 24, 16)] * 3 + [(3, 16, width) for width in (16, 8, 8)]
    return [integers(*shape, device=device, grad=grad) for shape in shapes]


def qkv_loop(base, x, *weights, ids):
    pairs = zip(weights[:3], weights[3:], strict=True)
    return base + torch.cat([lora_loop(x, a, b, ids) for a, b in pairs], 1)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("routing", ROUTINGS)
def test_lora_adds_into_slices(device, routing, compiles):
    torch.compiler.reset()
    (tables, ids), (qkv, x, *weights) = ROUTINGS[routing], qkv_operands(device)
    expected = qkv_loop(qkv, x, *weights, ids=ids)
    call = torch.compile(add_to_slices, fullgraph=True) if compiles else add_to_slices
    call(qkv, x, weights[:3], weights[3:], **on(device, **tables, ranks=RANKS, scales=SCALES))
    assert_exact(qkv, expected)


@pytest.mark.parametrize("is_base_frozen", [False, True])
@pytest.mark.parametrize("compiles", [False, True])
def test_lora_trains_many_adapters(device, compiles, is_base_frozen):
    torch.compiler.reset()
    (tables, ids), leaves = ROUTINGS["offs and ids"], qkv_operands(device, grad=True)
    (qkv, x, *weights), twins = leaves, twins_of(*leaves)
    options = {"fullgraph": True, "backend": "aot_eager"}
    call = torch.compile(add_to_slices, **options) if compiles else add_to_slices
    tables = on(device, **tables, ranks=RANKS, scales=SCALES)
    base = qkv.detach() if is_base_frozen else qkv
    found, expected = (
        call(base.clone(), x, weights[:3], weights[3:], **tables),
        qkv_loop(*twins, ids=ids),
    )
    assert_same_gradients(found, expected, leaves[is_base_frozen:], twins[is_base_frozen:])


def test_what_no_row_uses_may_be_nan_in_training(device):
    x, w = integers(2, 8, device=device), integers(2, 8, 8, device=device)
    w[1], w[0, :, 4:] = torch.nan, torch.nan
    scales = [x.new_tensor(s, dtype=torch.float32, requires_grad=True) for s in (2, torch.nan)]
    y = segment_mm(x, w.requires_grad_(), ids=[0, 0], ranks=[4, 8], scales=scales)
    y.sum().backward()
    assert [scale.grad.item() for scale in scales] == [y.float().sum().item() / 2, 0]
    assert not w.grad[1].any()
    assert not w.grad[0, :, 4:].any()


def test_listed_scales_are_f32_whatever_the_default_type():
    x, w = torch.ones(1, 1), torch.ones(1, 1, 1)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert segment_mm(x, w, ids=[0], scales=[1 + 2**-10]).item() == 1 + 2**-10
    finally:
        torch.set_default_dtype(torch.float32)


def test_autocast_casts_f32_adapters(device):
    x, y = (integers(7, 16, device=device) for _ in range(2))
    a, b = (integers(3, 16, 16, device=device, dtype=torch.float32, grad=True) for _ in range(2))
    tables, ids = ROUTINGS["ids"]
    expected = y + lora_loop(x, a, b, ids, None)
    with torch.autocast(device, torch.bfloat16):
        lora(y, x, a, b, **tables, ranks=RANKS).sum().backward()
    assert_exact(y, expected)
    assert a.grad.dtype == torch.float32


def test_the_operator_passes_opcheck(device):
    x, w = (
        integers(*s, device=device, dtype=torch.float32, grad=True) for s in [(2, 8), (3, 8, 4)]
    )
    ids, settings = (
        torch.tensor([2, 0], device=device),
        (1.0, False, False, False, None, None, None),
    )
    arguments = x, [w], None, ids, None, None, [-1, 0, 0, 0, 0, 0], "n", None, *settings
    torch.library.opcheck(torch.ops.groupmm.segments.default, arguments)


def test_no_rows_and_no_adapters(device):
    x, w = integers(2, 8, device=device), integers(3, 8, 4, device=device)
    assert segment_mm(x[:0], w, ids=[]).shape == (0, 4)
    assert_exact(segment_mm(x, w[:0], ids=[-1, -1]), torch.zeros(2, 4, device=device))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"ids": None}, ValueError, "pass `offs`, `ids` or both"),
        ({"ids": [0, 3]}, ValueError, r"`ids\[1\]` is 3, but `lora_a` has 3 adapters"),
        ({"ids": [0]}, ValueError, "`ids` has 1 values, .* the 2 rows of `x`"),
        ({"ids": [0.0, 1.0]}, TypeError, "`ids` is f32, but must be i32 or i64"),
        ({"ids": "01"}, TypeError, "`ids` must be a tensor or a sequence"),
        ({"ids": None, "offs": [2]}, ValueError, "`lora_a` has 3 adapters, but without `ids`"),
        ({"ranks": [1, 5, 1]}, ValueError, r"`ranks\[1\]` is 5, but must be 0 to the 4 columns"),
        ({"scales": [1.0]}, ValueError, "`scales` has 1 values, .* the 3 adapters of `lora_a`"),
        ({"lora_b": torch.ones(3, 5, 6)}, ValueError, "`lora_a` has 4 columns, but `lora_b` has 5"),
        ({"lora_b": torch.ones(2, 4, 6)}, ValueError, "`lora_b` has 2 adapters"),
        ({"lora_b": torch.ones(3, 4, 1)}, ValueError, r"`y` has shape \[2, 6\]"),
        ({"lora_a": WeightPointers([0] * 3, (8, 4), (4, 1))}, ValueError, "its address is 0x0"),
    ],
)
@pytest.mark.parametrize("trains", [False, True])
def test_a_bad_argument_is_named_before_any_write(changes, error, message, trains):
    y, x = torch.zeros(2, 6), torch.ones(2, 8, requires_grad=trains)
    arguments = {"lora_a": torch.ones(3, 8, 4), "lora_b": torch.ones(3, 4, 6), "ids": [0, 1]}
    with pytest.raises(error, match=message):
        lora(y, x, **arguments | changes)
    assert not y.any()


@pytest.mark.parametrize("trains", [False, True])
def test_outputs_must_match_and_not_overlap(trains):
    y, x, b = torch.zeros(2, 6), torch.ones(2, 8), torch.ones(1, 4, 6)
    a = torch.ones(1, 8, 4, requires_grad=trains)
    with pytest.raises(ValueError, match="sequence of 2, so `lora_b` must be one too"):
        lora([y, y.clone()], x, [a, a], [b], ids=[0, 0])
    with pytest.raises(ValueError, match=r"`y\[1\]`.*`y\[0\]`|`y\[0\]`.*`y\[1\]`"):
        lora([y, y], x, [a, a], [b, b], ids=[0, 0])
    with pytest.raises(TypeError, match=r"`y\[0\]`"):
        lora([[y, y.clone()]], x, [a], [b], ids=[0, 0])


def test_bad_ids_on_a_gpu_are_skipped_and_reported(gpu):
    x, w = integers(2, 8, device=gpu), integers(3, 8, 8, device=gpu)
    groupmm.check_device(gpu)
    assert_exact(segment_mm(x, w, **on(gpu, ids=[1, 3])), loop(x, w, [1, -1]))
    with pytest.raises(ValueError, match="an id, rank or address"):
        groupmm.check_device(gpu)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_gradients_of_gradients_with_host_tables(device, routing):
    def first_order(y, inputs):
        return list(torch.autograd.grad(y.square().sum(), inputs, create_graph=True))

    (tables, ids), shapes = ROUTINGS[routing], [(7, 16), (3, 16, 16)]
    leaves = [integers(*shape, device=device, dtype=torch.float32, grad=True) for shape in shapes]
    twins = twins_of(*leaves)
    found = first_order(segment_mm(*leaves, **tables, ranks=RANKS, scales=SCALES), leaves)
    expected = first_order(loop(*twins, ids, RANKS, "n", SCALES), twins)
    assert_same_gradients(found, expected, leaves, twins)
