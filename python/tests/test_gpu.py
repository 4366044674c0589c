"""What only a GPU has: streams, graphs, contexts and offsets that the host never sees."""

import ctypes
import subprocess
import sys
from pathlib import Path

import pytest
import reference
import torch
from reference import assert_exact, ends, integers

import groupmm
from groupmm.torch import explain, grouped_mm, grouped_wgrad, lora, moe

SIZES = [100, 0, 156]

has_contexts = pytest.mark.skipif(bool(torch.version.hip), reason="only CUDA has contexts")


@pytest.fixture
def layer(gpu):
    return integers(256, 64, device=gpu), integers(3, 64, 128, device=gpu), ends(SIZES, gpu)


def run_fresh(script):
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, check=True)


def test_work_goes_on_the_current_stream(layer):
    x, w, offs = layer
    late, stream = torch.zeros_like(x), torch.cuda.Stream()
    # The first call loads the kernels, which waits for the device.
    grouped_mm(late, w, offs).clone()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        y = grouped_mm(late.copy_(x), w, offs).clone()
        assert not stream.query(), "the call waited for the device"
    stream.synchronize()
    assert_exact(y, reference.rows(x, w, SIZES))


def test_the_first_call_of_a_process_can_be_captured(gpu):
    run_fresh("""
import torch, reference, groupmm.torch
x, dy = reference.integers(640, 64, device="cuda"), reference.integers(640, 32, device="cuda")
sizes, graph = torch.full((64,), 10, device="cuda"), torch.cuda.CUDAGraph()
grads = [torch.zeros(64, 32, device="cuda") for _ in range(64)]
with torch.cuda.graph(graph):
    groupmm.torch.grouped_wgrad(x, dy, sizes=sizes, out=list(grads), accumulate=True)
sizes.copy_(torch.tensor([20, 0] * 32))
graph.replay(), graph.replay()
reference.assert_exact(torch.stack(grads), 2 * reference.ragged_k(x.T, dy, [20, 0] * 32))
""")


@has_contexts
def test_listing_devices_creates_no_context(gpu):
    run_fresh("""
import ctypes, groupmm, groupmm.torch
assert groupmm.devices()[0]["devices"][0]["device"] == "cuda:0"
flags, active = ctypes.c_uint(), ctypes.c_int(1)
ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active))
assert active.value == 0
""")


@has_contexts
def test_a_new_thread_keeps_its_current_context(gpu):
    run_fresh("""
import ctypes, concurrent.futures, groupmm
def current_after_use():
    groupmm.init("cuda:0"), groupmm.check_device("cuda:0")
    context = ctypes.c_void_p(1)
    ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))
    return context.value
assert concurrent.futures.ThreadPoolExecutor().submit(current_after_use).result() is None
""")


def test_tensors_may_be_on_a_device_that_is_not_current(layer):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    x, w, offs = (tensor.to("cuda:1") for tensor in layer)
    assert_exact(grouped_mm(x, w, offs), reference.rows(x, w, SIZES))
    assert torch.cuda.current_device() == 0


def test_a_warm_call_allocates_only_through_pytorch(layer):
    """It reads the whole GPU's free memory, so no other process may be using that GPU."""
    grouped_mm(*layer)
    free = torch.cuda.mem_get_info()[0]
    for _ in range(100):
        grouped_mm(*layer)
    assert torch.cuda.mem_get_info()[0] == free
    assert 0 < explain(*layer).workspace_bytes < 1 << 20


def test_bad_device_offsets_are_clamped_and_reported_once(layer):
    x, w, offs = layer
    groupmm.check_device(x.device)
    y = grouped_mm(x, w, offs.new_tensor([100, 50, 999]))
    assert_exact(y, reference.rows(x, w, SIZES))
    with pytest.raises(ValueError, match="clamped"):
        groupmm.check_device(x.device)
    groupmm.check_device(x.device)


def test_the_report_of_bad_offsets_waits_for_nothing_and_spares_a_capture(layer):
    x, w, offs = layer
    bad, graph = offs.new_tensor([9, 3, 4]), torch.cuda.CUDAGraph()
    grouped_mm(x, w, offs)
    torch.cuda.synchronize()
    torch.cuda._sleep(400_000_000)
    grouped_mm(x, w, bad)
    grouped_mm(x, w, offs)
    assert not torch.cuda.current_stream().query(), "a call waited for the device"
    with torch.cuda.graph(graph):  # which synchronises first
        y = grouped_mm(x, w, offs)
    graph.replay()
    assert_exact(y, reference.rows(x, w, SIZES))
    with pytest.raises(ValueError, match=r"an earlier call .* had bad offsets"):
        grouped_mm(x, w, offs)
    with pytest.raises(ValueError, match="clamped"):
        groupmm.check_device(x.device)


def test_a_race_on_the_offsets_corrupts_only_its_own_replay(gpu):
    x, w = integers(16384, 512, device=gpu), integers(64, 512, 1024, device=gpu)
    sizes, racer, graph = [256] * 64, torch.cuda.Stream(), torch.cuda.CUDAGraph()
    offs, versions = ends(sizes, gpu), [ends([257] * 63 + [193], gpu), ends(sizes, gpu)]
    expected = reference.rows(x, w, sizes)
    with torch.cuda.graph(graph):
        y = grouped_mm(x, w, offs)
    for version in versions * 500:
        graph.replay()
        with torch.cuda.stream(racer):
            offs.copy_(version)
    torch.cuda.synchronize()
    y.fill_(float("nan"))
    graph.replay()
    assert_exact(y, expected)
    assert_exact(grouped_mm(x, w, offs), expected)


def driver_call(name, *arguments):
    assert getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments) == 0, name


def edge_types(work):
    """The graph is never launched. Type 1 is a programmatic edge."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(keep_graph=True)):
        work()
    count, data = ctypes.c_size_t(64), (ctypes.c_uint8 * 8 * 64)()
    nodes = [(ctypes.c_void_p * 64)() for _ in range(2)]
    handle = ctypes.c_void_p(graph.raw_cuda_graph())
    driver_call("cuGraphGetEdges_v2", handle, *nodes, data, ctypes.byref(count))
    return {edge[2] for edge in data[: count.value]}


@has_contexts
def test_a_graph_has_programmatic_edges_only_on_request(layer, monkeypatch):
    x, w, offs = layer
    ids, y = torch.zeros(256, 1, dtype=torch.int32, device=x.device), x.new_zeros(256, 64)

    def work():
        grouped_mm(x + 1, list(w), [100, 100, 256])
        moe(x, w, w[:, :, :64], ids, ids.float())
        lora(y, x, w, w.mT, offs)

    assert edge_types(work) == {0}
    monkeypatch.setenv("GROUPMM_PROGRAMMATIC_EDGES", "1")
    assert (1 in edge_types(work)) == (torch.cuda.get_device_capability() >= (9, 0))
    monkeypatch.setenv("GROUPMM_PROGRAMMATIC_EDGES", "yes")
    with pytest.raises(ValueError, match="GROUPMM_PROGRAMMATIC_EDGES is `yes`"):
        work()


@pytest.fixture
def small_stream(gpu):
    """That of a green context which ignores co-scheduling, and so holds clusters of only two."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper's kernels have larger clusters")
    whole, part, count = *(ctypes.create_string_buffer(1024) for _ in range(2)), ctypes.c_uint(1)
    description, context, stream = (ctypes.c_void_p() for _ in range(3))
    driver_call("cuDeviceGetDevResource", 0, whole, 1)
    driver_call("cuDevSmResourceSplitByCount", part, ctypes.byref(count), whole, None, 1, 4)
    driver_call("cuDevResourceGenerateDesc", ctypes.byref(description), part, 1)
    driver_call("cuGreenCtxCreate", ctypes.byref(context), description, 0, 1)
    driver_call("cuGreenCtxStreamCreate", ctypes.byref(stream), context, 1, 0)
    return torch.cuda.ExternalStream(stream.value)


@has_contexts
@pytest.mark.parametrize(("rows", "k", "n"), [(2, 4096, 16), (2, 14336, 16), (256, 6144, 128)])
def test_a_context_gets_only_the_clusters_that_it_holds(small_stream, monkeypatch, rows, k, n):
    sizes = [rows] * (32 if rows == 2 else 16)
    x, w = integers(sum(sizes), k, device="cuda"), integers(len(sizes), n, k, device="cuda").mT
    offs, expected = ends(sizes, "cuda"), reference.rows(x, w, sizes)
    kernel = explain(x, w, offs).kernel
    assert int(kernel.rpartition("_split")[2]) > 2
    torch.cuda.synchronize()
    with torch.cuda.stream(small_stream):
        y = grouped_mm(x, w, offs)
        monkeypatch.setenv("GROUPMM_KERNEL", kernel)
        with pytest.raises(ValueError, match="context holds 2"):
            grouped_mm(x, w, offs)
    small_stream.synchronize()
    assert_exact(y, expected.to(y.dtype))


def test_operands_must_share_a_device(layer):
    x, w, offs = layer
    with pytest.raises(ValueError, match=r"`mat_b` is on cpu, but `mat_a` is on (cuda|hip):0"):
        grouped_mm(x, w.cpu(), offs)
    with pytest.raises(ValueError, match=r"`offs` is on (cuda|hip):0"):
        grouped_mm(x.cpu(), w.cpu(), offs)


def test_a_named_backend_must_serve_gpu_tensors(layer, monkeypatch):
    monkeypatch.setenv("GROUPMM_BACKEND", "CPU")
    with pytest.raises(RuntimeError, match="GROUPMM_BACKEND names cpu"):
        grouped_mm(*layer)


def test_a_fallback_can_be_seen_and_a_forced_kernel_can_refuse(layer, monkeypatch):
    x, w, offs = layer
    tuned, odd = explain(x, w, offs), explain(x[:8, 57:], w[:1, 57:, :8], [8])
    if not tuned.kernel.startswith(("sm", "gfx")):
        pytest.skip("this GPU has no tuned kernel")
    assert (tuned.is_fallback, odd.is_fallback) == (False, True)
    assert "multiples of 2 bytes, not of 16" in odd.reason
    monkeypatch.setenv("GROUPMM_KERNEL", tuned.kernel)
    with pytest.raises(ValueError, match=f"GROUPMM_KERNEL forces {tuned.kernel}"):
        grouped_mm(x[:, 1:], w[:, 1:], offs)


def test_a_large_misaligned_view_is_repacked(gpu):
    x, w = integers(1024, 1028, device=gpu)[:, 4:], integers(2, 1024, 512, device=gpu)
    offs = ends([300, 724], gpu)
    choice = explain(x, w, offs)
    assert choice.is_tuned
    assert "it repacks the left operand" in choice.reason
    assert_exact(grouped_mm(x, w, offs), grouped_mm(x.contiguous(), w, offs))


def test_tf32_follows_the_option_and_then_pytorch(gpu, monkeypatch):
    a, b = torch.full((1, 16, 16), 1 + 2**-15, device=gpu), torch.eye(16, device=gpu)[None]
    rounded = a if torch.version.hip else torch.ones_like(a)  # no AMD kernel uses TF32
    assert_exact(grouped_mm(a, b), a)
    assert_exact(grouped_mm(a, b, allow_tf32=True), rounded)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert_exact(grouped_mm(a, b), rounded)
    assert_exact(grouped_mm(a, b, allow_tf32=False), a)


def test_lists_that_reuse_a_workspace_reach_their_own_tensors(gpu):
    """Each call's tables lie where the last one's did, and growing groups are taken backwards."""
    sizes = [64, 128, 192]
    x, dy = integers(384, 256, device=gpu), integers(384, 256, device=gpu)
    offs, grads = ends(sizes, gpu), x.new_zeros(50, 3, 256, 256, dtype=torch.float32)
    lists, graph = [list(layer) for layer in grads], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for out in lists:
            grouped_wgrad(x, dy, offs, out=out, accumulate=True, max_sms=2)
    graph.replay()
    assert_exact(grads, reference.ragged_k(x.T, dy, sizes).expand_as(grads))


def test_repeats_give_identical_bits(gpu):
    x, dy = (torch.randn(1024, width, device=gpu).bfloat16() for width in (768, 2048))
    offs = ends([128] * 8, gpu)
    first = grouped_wgrad(x, dy, offs)
    assert not torch.stack([(grouped_wgrad(x, dy, offs) != first).any() for _ in range(2000)]).any()
