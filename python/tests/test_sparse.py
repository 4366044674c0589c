"""Block-sparse GEMMs, against dense ones in f64."""

import itertools
import pickle

import pytest
import torch
from reference import assert_exact, integers

import groupmm
from groupmm.compat.blocksparse import matmul
from groupmm.torch import BlockLayout, dds, dsd, sdd

MODES = "sdd", "dsd", "dds"
GEMMS = {"sdd": sdd, "dsd": dsd, "dds": dds}


def holed_mask():
    """An empty head, and an empty block row and block column in the other."""
    mask = torch.ones(2, 3, 4, dtype=torch.int64)
    mask[0] = mask[1, 1] = mask[1, :, 2] = mask[1, 2, 0] = 0
    return mask


def spread(blocks, mask):
    block, (heads, rows, cols) = blocks.shape[-1], mask.shape
    grid = blocks.new_zeros(len(blocks), heads, rows, cols, block, block)
    grid[:, mask.bool()] = blocks
    return grid.transpose(3, 4).reshape(len(blocks), heads, rows * block, cols * block)


def sample(dense, mask, block):
    grid = dense.unflatten(3, (-1, block)).unflatten(2, (-1, block)).transpose(3, 4)
    return grid[:, mask.bool()]


def operands(mode, mask, block, device, turns=(False,) * 3, free=24, dtype=torch.bfloat16, batch=2):
    heads, *sides = mask.shape
    rows, cols = (
        side * block for side in (sides[::-1] if turns["abc".index(sparse_of(mode))] else sides)
    )
    m, k, n = {"sdd": (rows, free, cols), "dsd": (rows, cols, free), "dds": (free, rows, cols)}[
        mode
    ]
    shapes = [
        (heads, *(s[::-1] if turn else s)) for s, turn in zip([(m, k), (k, n)], turns, strict=False)
    ]
    if mode != "sdd":
        shapes[mode == "dds"] = int(mask.sum()), block, block
    return [integers(batch, *shape, device=device, dtype=dtype, grad=True) for shape in shapes]


def sparse_of(mode):
    return {"sdd": "c", "dsd": "a", "dds": "b"}[mode]


def dense_gemm(mode, mask, block, a, b, turns=(False,) * 3):
    a, b, mask = a.double(), b.double(), mask.to(a.device)
    a, b = spread(a, mask) if mode == "dsd" else a, spread(b, mask) if mode == "dds" else b
    c = (a.mT if turns[0] else a) @ (b.mT if turns[1] else b)
    c = c.mT if turns[2] else c
    return sample(c, mask, block) if mode == "sdd" else c


def assert_same_with_gradients(found, expected, inputs):
    assert found.dtype == inputs[0].dtype
    dy = integers(*expected.shape, device=found.device, dtype=found.dtype)
    assert_exact(found, expected)
    wanted = torch.autograd.grad(expected, inputs, dy.double())
    for x, y in zip(torch.autograd.grad(found, inputs, dy), wanted, strict=True):
        assert_exact(x, y)


@pytest.mark.parametrize("turns", list(itertools.product([False, True], repeat=3)), ids=str)
@pytest.mark.parametrize("mode", MODES)
def test_every_transpose_of_a_layout_with_holes(device, mode, turns):
    mask = holed_mask()
    a, b = operands(mode, mask, 16, device, turns, batch=1)
    found = matmul(mask, 16, mode, None, *turns)(a, b)
    assert found.is_contiguous()
    assert_same_with_gradients(found, dense_gemm(mode, mask, 16, a, b, turns), (a, b))


@pytest.mark.parametrize("seed", range(24))
def test_random_layouts(device, seed):
    torch.manual_seed(seed)
    block, mode = [16, 32, 64, 128][seed % 4], MODES[seed % 3]
    longest = 500 if device == "cuda" else 70
    shape = [1 + int(torch.randint(most, ())) for most in (2, *[longest // block + 1] * 2)]
    mask = torch.rand(shape) < [0, 0.3, 0.5, 0.7, 1][seed % 5]
    turns, free = (torch.rand(3) < 0.5).tolist(), int(torch.randint(longest, ()))
    dtype = [torch.bfloat16, torch.float16, torch.float32][seed // 8]
    a, b = operands(mode, mask, block, device, turns, free + -free % 8 * (seed % 7 > 0), dtype)
    found = matmul(mask, block, mode, device, *turns)(a, b)
    assert_same_with_gradients(found, dense_gemm(mode, mask, block, a, b, turns), (a, b))


def test_there_are_exactly_as_many_blocks_as_the_layout_has(gpu):
    mask = torch.randint(2, (8, 64, 64))
    a, b = (integers(4, 8, 1024, 512, device=gpu, dtype=torch.float32) for _ in range(2))
    found = matmul(mask, 16, "sdd", gpu, trans_b=True)(a, b)
    assert found.shape == (4, mask.sum(), 16, 16)
    assert_exact(found, sample(a @ b.mT, mask.to(gpu), 16))


@pytest.mark.parametrize("mode", MODES)
def test_options(device, mode):
    mask = holed_mask()
    layout, gemm = BlockLayout.from_mask(mask.to(device), 16), GEMMS[mode]
    a, b = (x.detach() for x in operands(mode, mask, 16, device, batch=1))
    expected = dense_gemm(mode, mask, 16, a, b)
    out = gemm(a, b, layout, alpha=0.5, out_dtype=torch.float32, max_sms=1)
    assert out.dtype == torch.float32
    assert gemm(a, b, layout, out=out, accumulate=True) is out
    assert_exact(out, 1.5 * expected)
    assert_exact(gemm(a[0], b[0], layout), expected[0])
    with torch.autocast(device, torch.bfloat16):
        assert gemm(a.float(), b, layout).dtype == torch.bfloat16


@pytest.mark.parametrize("trains", [False, True])
def test_the_out_of_triton_is_overwritten(trains):
    mask = holed_mask()
    a, b = (x.requires_grad_(trains) for x in operands("dsd", mask, 16, "cpu"))
    expected, op = dense_gemm("dsd", mask, 16, a, b), matmul(mask, 16, "dsd")
    out = torch.full_like(expected, torch.nan, dtype=a.dtype)
    assert op(a, b, out=out) is out
    assert out.requires_grad == trains
    assert_exact(out, expected)
    with pytest.raises(ValueError, match="`out`"):
        op(a, b, out=out[..., 1:].detach())
    with pytest.raises(ValueError, match="`out`"):
        op(a[:1], b[:1], out=out[0].detach())
    with pytest.raises(TypeError, match="`out"):
        op(a, b, out=out.detach().half())


@pytest.mark.parametrize("mode", MODES)
def test_second_derivatives(mode):
    mask = holed_mask()
    a, b = operands(mode, mask, 16, "cpu", dtype=torch.float32)
    results = matmul(mask, 16, mode)(a, b), dense_gemm(mode, mask, 16, a, b)
    firsts = [torch.autograd.grad(y.square().sum(), a, create_graph=True)[0] for y in results]
    assert_exact(*(torch.autograd.grad(da.sum(), b)[0] for da in firsts))


@pytest.mark.parametrize("mode", MODES)
def test_compiling_with_the_layout_inside(mode):
    mask = holed_mask()
    starts, columns = torch.tensor([0, 0, 0, 0, 3, 3, 5]), torch.tensor([0, 1, 3, 1, 3])
    a, b = operands(mode, mask, 16, "cpu")

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(a, b, starts, columns):
        return GEMMS[mode](a, b, BlockLayout(starts, columns, (2, 3, 4), 16).mT.mT)

    found = step(a, b, starts, columns)
    assert_same_with_gradients(found, dense_gemm(mode, mask, 16, a, b), (a, b))


@pytest.mark.parametrize("kind", [torch.sparse_bsr, torch.sparse_bsc], ids=str)
@pytest.mark.parametrize("batch", [(), (2, 1)], ids=str)
def test_the_tensors_of_pytorch(device, kind, batch):
    mask = torch.tensor([[[1, 0, 1], [0, 0, 0]], [[0, 1, 0], [1, 0, 0]]], device=device)
    blocks = integers(1, 4, 16, 16, device=device, dtype=torch.float32) + 2
    dense = spread(blocks, mask)[0, : 1 + len(batch) // 2].reshape(*batch, 32, 48)
    sparse = dense.to_sparse(layout=kind, blocksize=(16, 16))
    a, b = (integers(*batch, *s, device=device, dtype=torch.float32) for s in [(32, 32), (32, 48)])
    assert_exact(dsd(sparse, b.mT), dense @ b.mT)
    assert_exact(dds(a, sparse, out=torch.empty_like(b)), a @ dense)
    sampled = sdd(a, b, sparse)
    assert sampled.layout == kind
    assert_exact(sampled.to_dense(), a @ b * (dense != 0))


def test_one_bsr_weight_serves_a_batch_and_gets_its_gradient():
    mask = holed_mask()[1:]
    blocks, x = integers(5, 16, 16, device="cpu", grad=True), integers(3, 2, 7, 48, device="cpu")
    indices = torch.tensor([0, 3, 3, 5]), torch.tensor([0, 1, 3, 1, 3])
    found = dds(x, torch.sparse_bsr_tensor(*indices, blocks, (48, 64), check_invariants=True))
    expected = x.double() @ spread(blocks.double()[None], mask)[0, 0]
    assert_same_with_gradients(found, expected, (blocks,))


def test_a_layout_says_where_its_blocks_are_and_survives_pickling():
    mask = holed_mask()
    layout = pickle.loads(pickle.dumps(BlockLayout.from_mask(mask, 32).mT))
    assert (layout.shape, layout.block, layout.blocks) == ((2, 4, 3), 32, 5)
    assert torch.equal(torch.stack(layout.indices(), 1), mask.nonzero()[:, [0, 2, 1]])


def test_a_layout_does_not_follow_later_changes_to_its_indices():
    starts, columns = torch.tensor([0, 1, 2]), torch.tensor([0, 2])
    layout = BlockLayout(starts, columns, (2, 3), 16)
    columns[0] = 1
    assert pickle.loads(pickle.dumps(layout)).indices()[2].tolist() == [0, 2]


def test_a_layout_from_inference_mode_serves_training(device):
    mask = holed_mask()
    a, b = operands("dsd", mask, 16, device)
    with torch.inference_mode():
        op = matmul(mask, 16, "dsd")
        op(a, b)
    assert_same_with_gradients(op(a, b), dense_gemm("dsd", mask, 16, a, b), (a, b))


def test_a_graph_replays_with_new_indices(gpu):
    starts, columns = torch.tensor([0, 1, 2], device=gpu), torch.tensor([0, 1], device=gpu)
    blocks, b = integers(1, 2, 64, 64, device=gpu), integers(1, 1, 128, 40, device=gpu)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = dsd(blocks.mT, b, BlockLayout(starts, columns, (2, 2), 64).mT)
    starts[1] = 0
    graph.replay()
    assert_exact(found, spread(blocks.double(), torch.tensor([[[0, 0], [1, 1]]])).mT @ b.double())
    columns[1] = 1 << 40
    graph.replay()
    with pytest.raises(ValueError, match="block indices"):
        groupmm.check_device(gpu)


def layout_of(starts, columns, shape=(2, 3), block=16):
    return BlockLayout(torch.tensor(starts), torch.tensor(columns), shape, block)


def zeros(*shape):
    return torch.zeros(shape)


SMALL = layout_of([0, 1, 2], [0, 2])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: matmul(torch.tensor([[[0, 1, 2]]]), 16, "sdd"),
            ValueError,
            r"`layout\[0, 0, 2\]` is 2",
        ),
        (lambda: matmul(torch.ones(1, 1, 1), 16, "ddd"), NotImplementedError, "'ddd'"),
        (lambda: matmul(torch.ones(1, 1, 1), 48, "sdd"), ValueError, "`block` is 48"),
        (lambda: matmul(torch.ones(3), 16, "sdd"), ValueError, r"`layout` has shape \[3\]"),
        (
            lambda: BlockLayout.from_mask(zeros().expand(1 << 20, 2, 1 << 20), 16),
            ValueError,
            "limit",
        ),
        (lambda: layout_of([0, 2, 1], [0, 1]), ValueError, r"`row_starts\[2\]` is 1"),
        (lambda: layout_of([0, 1, 1], [0, 1]), ValueError, "ends at 1, but `columns` has 2"),
        (lambda: layout_of([0, 2], [0, 1]), ValueError, "`row_starts` has 2 elements, but needs 3"),
        (lambda: layout_of([0, 1, 2], [0, 3]), ValueError, r"`columns\[1\]` is 3"),
        (lambda: layout_of([0, 1, 2], [0.0, 1.0]), TypeError, "`columns` is f32"),
        (lambda: layout_of([0, 1, 2], [0, 1], (2, -3)), ValueError, "`shape`"),
        (lambda: sdd(zeros(32, 8), zeros(9, 48), SMALL), ValueError, "inner dimensions"),
        (lambda: sdd(zeros(32, 8), zeros(8, 64), SMALL), ValueError, "32 x 48 by the layout"),
        (lambda: sdd(zeros(2, 32, 8), zeros(2, 8, 48), SMALL), ValueError, "has 2 heads"),
        (lambda: sdd(zeros(32), zeros(8, 48), SMALL), ValueError, r"`a` has shape \[32\]"),
        (lambda: sdd(zeros(32, 8), zeros(8, 48), torch.ones(2, 3)), TypeError, "from_mask"),
        (lambda: dsd(zeros(3, 16, 16), zeros(48, 8), SMALL), ValueError, "has 2 blocks of 16"),
        (lambda: dsd(zeros(2, 16, 16), zeros(3, 1, 48, 8), SMALL), ValueError, "batch of 3"),
        (lambda: dsd(zeros(2, 16, 16), zeros(48, 8).half(), SMALL), TypeError, "`b` is f16"),
        (lambda: dds(zeros(8, 48), zeros(2, 16, 16), SMALL), ValueError, "`b` is 32 x 48 by"),
        (lambda: dds(zeros(8, 8), torch.eye(8).to_sparse_csr()), TypeError, "must be BSR or BSC"),
        (lambda: dds(zeros(8, 32), torch.eye(32).to_sparse_bsr((16, 32))), ValueError, "square"),
        (
            lambda: sdd(zeros(2, 16, 8), zeros(2, 8, 16), torch.eye(16).to_sparse_bsr(16)),
            ValueError,
            r"`a` has shape \[2, 16, 8\]",
        ),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
