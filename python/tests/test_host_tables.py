"""Offsets, sizes, ids, ranks, scales and addresses on the host, beside tensors on a device."""

import contextlib

import pytest
import torch
from calls import (
    CALLS,
    DIFFERENTIABLE,
    TABLES,
    WITHOUT_GRADIENTS,
    Program,
    assert_same,
    result_and_gradients,
)
from reference import integers
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_leaves

from groupmm.compat.transformer_engine import GroupedLinear
from groupmm.torch import WeightPointers, grouped_mm, sdd, segment_mm

ALL = CALLS | WITHOUT_GRADIENTS
WITH_TABLES = [name for name, case in ALL.items() if case.tables]
# A graph is recorded in the second step, and first replayed in the third.
STEPS = range(5)


@pytest.fixture(autouse=True)
def _no_earlier_compilations():
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # before the graphs are destroyed
    torch.compiler.reset()


def capturable_operators(function, leaves, tables):
    """Whether Inductor may capture each of our operators, in both passes."""
    found = []

    def record(graph, _):
        for node in graph.graph.nodes:
            for target in tree_leaves([node.target, node.args[:1]]):  # a writing one is an argument
                if getattr(target, "namespace", None) == "groupmm":
                    found.append(torch.Tag.cudagraph_unsafe not in target.tags)
        return graph

    backend = aot_autograd(fw_compiler=record)
    result_and_gradients(torch.compile(function, backend=backend, fullgraph=True), leaves, tables)
    return found


@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
@pytest.mark.parametrize("is_exported", [False, True])
@pytest.mark.parametrize("name", WITH_TABLES)
def test_only_operators_with_host_tables_are_kept_out_of_graphs(name, is_exported):
    case = ALL[name]
    leaves, function = case.leaves("meta", case.is_differentiable), case.function
    if is_exported:
        function = torch.export.export(Program(function), (*leaves, *case.values("meta"))).module()
    assert set(capturable_operators(function, leaves, case.values("meta"))) == {True}
    found = capturable_operators(function, leaves, case.values("cpu"))
    # With ids, a weight gradient is a sort, two gathers and a GEMM, on tables made on the device.
    gradients = {"segments": 1, "rows": 1, "lora": 2}.get(name, 0)
    assert found.count(True) == 4 * gradients < len(found)


class Buffered(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case
        for name, table in zip(case.tables, case.values("cpu"), strict=True):
            self.register_buffer(name, table)

    def forward(self, *leaves):
        return 2 * self.case.function(*[-leaf for leaf in leaves], *self.buffers())


def assert_follows_eager(compiled, eager, leaves, tables_at):
    for step in STEPS:
        torch.compiler.cudagraph_mark_step_begin()
        tables = tables_at(step)
        assert_same(*(result_and_gradients(f, leaves, tables) for f in (compiled, eager)))


@pytest.mark.parametrize("way", ["buffer", "argument", "exported", "unpartitioned"])
@pytest.mark.parametrize("name", WITH_TABLES)
def test_compiled_graphs_follow_host_tables(gpu, name, way):
    case = ALL[name]
    leaves, module = case.leaves(gpu, case.is_differentiable), Buffered(case)

    def tables_at(step):
        if way in ("argument", "exported"):
            return case.values("cpu", step)
        torch._foreach_copy_(list(module.buffers()), case.values("cpu", step))
        return []

    def with_arguments(*inputs):
        return 2 * case.function(-inputs[0], *inputs[1:])

    eager = program = with_arguments if way in ("argument", "exported") else module
    if way == "exported":
        program = torch.export.export(Program(eager), (*leaves, *tables_at(0))).module()
    with torch._inductor.config.patch(graph_partition=way != "unpartitioned"):
        compiled = torch.compile(program, mode="reduce-overhead", fullgraph=True)
        assert_follows_eager(compiled, eager, leaves, tables_at)


@pytest.mark.parametrize("name", ["sizes", "segments", "lora"])
def test_compiled_graphs_follow_lists(gpu, name):
    case = CALLS[name]
    compiled = torch.compile(case.function, mode="reduce-overhead")

    def tables_at(step):
        return [TABLES[table][step % 2] for table in case.tables]

    assert_follows_eager(compiled, case.function, case.leaves(gpu, True), tables_at)


def test_compiled_graphs_follow_host_addresses(gpu):
    def gemm(x, offs, addresses):
        return 2 * segment_mm(-x, WeightPointers(addresses, (16, 16), (16, 1)), offs)

    x, w = CALLS["sizes"].leaves(gpu)
    offs, addresses = torch.tensor([8, 8, 30], device=gpu), torch.tensor([a.data_ptr() for a in w])
    compiled = torch.compile(gemm, mode="reduce-overhead")
    assert_follows_eager(compiled, gemm, [x.requires_grad_()], lambda i: [offs, addresses.roll(i)])


def test_compiled_graphs_follow_the_splits_of_a_grouped_linear(gpu):
    linear = GroupedLinear(3, 16, 16, params_dtype=torch.bfloat16, device=gpu)
    compiled, x = torch.compile(linear, mode="reduce-overhead"), integers(32, 16, device=gpu)
    tables_at = lambda step: CALLS["sizes"].values("cpu", step)  # noqa: E731
    assert_follows_eager(compiled, linear, [x.requires_grad_()], tables_at)


def test_compiled_graphs_refuse_bad_host_offsets_and_keep_device_ones(gpu):
    compiled = torch.compile(lambda x, w, offs: -grouped_mm(-x, w, offs), mode="reduce-overhead")
    x, w = CALLS["sizes"].leaves(gpu)
    counters.clear()
    for device in gpu, "cpu":
        for _ in STEPS:
            compiled(x, w, torch.tensor([8, 8, 30], device=device))
        assert not counters["inductor"]["cudagraph_skips"]
    with pytest.raises(ValueError, match=r"`offs\[1\]` is 3 after 9"):
        compiled(x, w, torch.tensor([9, 3, 4]))


@contextlib.contextmanager
def refusing_waits(device):
    set_mode = torch.cuda.set_sync_debug_mode if device == "cuda" else lambda _: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_no_pass_waits_and_a_graph_keeps_host_tables_by_value(gpu, name, dtype):
    case, graph = CALLS[name], torch.cuda.CUDAGraph()
    leaves, tables = case.leaves(gpu, True, dtype), case.values("cpu")
    expected = result_and_gradients(case.function, leaves, case.values(gpu))
    expected = [tensor.detach() for tensor in expected]
    with refusing_waits(gpu):
        found = result_and_gradients(case.function, leaves, tables)
    assert_same(found, expected)

    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    with torch.cuda.graph(graph):
        found = result_and_gradients(case.function, leaves, tables)
    for table in tables:
        table.zero_()
    graph.replay()
    torch.cuda.synchronize()
    assert_same(found, expected)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize("layout", [torch.sparse_bsr, torch.sparse_bsc])
def test_the_gradient_of_a_sparse_result_does_not_wait(device, layout, is_dense):
    mask = torch.ones(2, 3, device=device).triu().kron(torch.ones(16, 16, device=device))
    a, b = integers(32, 8, device=device, grad=True), integers(8, 48, device=device, grad=True)
    dy = integers(32, 48, device=device)
    expected = torch.autograd.grad(a @ b, [a, b], dy * mask)
    y = sdd(a, b, mask.to_sparse(layout=layout, blocksize=(16, 16)))
    if not is_dense:
        stored = ((dy + 2) * mask).to_sparse(layout=layout, blocksize=(16, 16)).values() - 2
        y, dy = y.values(), stored
    with refusing_waits(device):
        found = torch.autograd.grad(y, [a, b], dy)
    assert_same(found, expected)


def test_sizes_that_are_listed_tensors_are_not_read_again(device):
    x, w = CALLS["sizes"].leaves(device, True)
    sizes = torch.tensor([8, 0, 22], device=device)
    found, expected = grouped_mm(x, w, sizes=list(sizes)), grouped_mm(x, w, sizes=[8, 0, 22])
    sizes.fill_(1)
    assert_same(*(torch.autograd.grad(y.sum(), [x, w]) for y in (found, expected)))
