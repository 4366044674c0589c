"""The public calls from which an integration builds a layer of its own."""

import pytest
import torch
from reference import assert_exact, integers

from groupmm.torch import (
    Routing,
    bias_gradient,
    compute_dtype,
    explain,
    grouped_mm,
    grouped_wgrad,
    list_mm,
    lora,
    moe,
)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("compiles", [False, True])
def test_a_layer_from_its_steps_matches_moe(device, compiles, dtype):
    def steps(x, w_in, w_out, ids, weights):
        routing = Routing(ids, 3)
        rows = grouped_mm(routing.gather(x), w_in, routing.offs).relu()
        return routing.combine(grouped_mm(rows, w_out, routing.offs), weights)

    shapes = (5, 4), (3, 4, 2), (3, 2, 4), (5, 2)
    leaves = [integers(*shape, device=device, dtype=dtype, grad=True) for shape in shapes]
    ids = torch.tensor([[0, 2], [2, 2], [-1, 0], [3, 7], [2, 0]], device=device)
    arguments = *leaves[:3], ids, leaves[3]
    call = torch.compile(steps, backend="aot_eager", fullgraph=True) if compiles else steps
    results = call(*arguments), moe(*arguments, activation="relu")
    found, expected = ([y, *torch.autograd.grad(y.sum(), leaves)] for y in results)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_the_sort_is_stable_and_puts_other_ids_last():
    routing = Routing(torch.tensor([[2, 0], [-1, 2], [0, 3]]), 3)
    assert routing.offs.tolist() == [2, 2, 4]
    assert routing.row_experts.tolist() == [0, 0, 2, 2, 3, 3]
    assert routing.offs.dtype == routing.row_experts.dtype == torch.int32
    assert routing.gather(torch.arange(3.0)[:, None])[:, 0].tolist() == [0, 2, 0, 1, 0, 0]
    assert routing.row_of_slot.tolist() == [[2, 0], [4, 3], [1, 5]]


def test_a_map_renames_the_ids_and_leaves_negative_ones_foreign(device):
    ids, table = (torch.tensor(x, device=device) for x in ([[2, -1], [0, 3], [1, 2]], [1, -1, 0]))
    routing = Routing(ids, 2, expert_map=table)
    assert routing.offs.tolist() == [2, 3]
    assert routing.row_experts[routing.row_of_slot].tolist() == [[0, 2], [1, 2], [2, 0]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_steps_have_two_derivatives_and_ignore_foreign_slots(device, dtype):
    ids = torch.tensor([[0, 2], [-1, 7], [1, -1]], device=device)
    routing, is_local = Routing(ids, 3), (ids >= 0) & (ids < 3)

    def ours(x, before, after):
        rows = routing.gather(x, before.where(is_local, torch.nan))
        is_tail = (routing.row_experts == 3).unsqueeze(1)
        return routing.combine(
            rows.masked_fill(is_tail, torch.nan), after.where(is_local, torch.nan)
        )

    def derivatives(function):
        y = function(*leaves)
        first = torch.autograd.grad(y, leaves, torch.ones_like(y), create_graph=True)
        return y, first, torch.autograd.grad(sum(g.sum() for g in first), leaves)

    leaves = [integers(3, n, device=device, dtype=dtype, grad=True) for n in (2, 2, 2)]
    expected = derivatives(lambda x, a, b: x * (a * b * is_local).sum(1, keepdim=True))
    torch.testing.assert_close(derivatives(ours), expected, rtol=0, atol=0)


def test_a_gather_keeps_no_tokens():
    kept, x = [], torch.ones(4, 8, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        routing = Routing(torch.zeros(4, 2, dtype=torch.int32), 1)
        routing.combine(routing.gather(x))
    assert {tensor.dtype for tensor in kept} == {torch.int32}


def test_a_graph_replays_the_steps_with_new_ids(gpu):
    def steps():
        routing = Routing(ids, 3)
        y = routing.combine(routing.gather(x), weights)
        return y, *torch.autograd.grad(y.sum(), [x, weights])

    ids, graph = torch.zeros(700, 2, dtype=torch.int64, device=gpu), torch.cuda.CUDAGraph()
    x, weights = (integers(700, n, device=gpu, grad=True) for n in (24, 2))
    with torch.cuda.graph(graph):
        found = steps()
    ids.random_(-1, 4)
    graph.replay()
    torch.testing.assert_close(found, steps(), rtol=0, atol=0)


@pytest.mark.parametrize(("tokens", "top_k", "experts"), [(0, 2, 2), (3, 0, 2), (3, 2, 0)])
def test_a_routing_may_be_empty(tokens, top_k, experts):
    routing = Routing(torch.zeros(tokens, top_k, dtype=torch.int32), experts)
    x = torch.ones(tokens, 4, requires_grad=True)
    y = routing.combine(routing.gather(x), torch.ones(tokens, top_k))
    for found in y, *torch.autograd.grad(y.sum(), x):
        assert_exact(found, torch.zeros_like(x))


X, IDS = torch.ones(4, 8), torch.zeros(4, 2, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Routing(IDS.float(), 2), TypeError, "`expert_ids` is torch.float32"),
        (lambda: Routing(IDS[0], 2), ValueError, "`expert_ids` has shape"),
        (lambda: Routing(IDS, -1), ValueError, "`experts` is -1"),
        (lambda: Routing(IDS, 2).gather(X.T), ValueError, r"`x` .* must be \[4, 4\]"),
        (lambda: Routing(IDS, 2).combine(X, X[:, :2]), ValueError, r"`y` .* must be \[8, 8\]"),
        (lambda: Routing(IDS, 2).combine(X.T, X[:, :1]), ValueError, "`expert_weights` has"),
        (lambda: bias_gradient(X), ValueError, "`dy`"),
        (lambda: bias_gradient([X], [4]), ValueError, "`dy` is a list"),
        (lambda: explain(X, X, function=moe), ValueError, "`function` is"),
        (lambda: explain([X], [X.T], [4], function=list_mm), ValueError, "takes no `offs`"),
        (lambda: explain(X, X, [4], scaling="row", function=grouped_wgrad), ValueError, "`scal"),
        (lambda: explain(X, X, [4], X[:1], function=grouped_wgrad), ValueError, "takes no `bias`"),
        (lambda: explain(X, X[:3], [3], function=grouped_wgrad), ValueError, "`dy` has 3"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_bias_gradient_in_each_form(device):
    dy = integers(2, 6, 8, device=device, grad=True)
    rows = dy.detach().double().view(12, 8)
    expected = torch.stack([part.sum(0) for part in rows[:9].split([5, 0, 4])])
    assert_exact(bias_gradient(dy, [5, 5, 9]), expected)
    assert_exact(bias_gradient(dy), dy.double().sum(1))
    assert_exact(torch.stack(bias_gradient(dy.unbind())), dy.double().sum(1))
    with torch.autocast(device, torch.float16):
        assert bias_gradient(dy).dtype == torch.bfloat16
    found = bias_gradient(dy, sizes=[5, 0, 4], out_dtype=torch.float32)
    assert found.dtype == torch.float32
    found.sum().backward()
    assert dy.grad.view(12, 8)[:, 0].tolist() == [1] * 9 + [0] * 3


def test_other_functions_are_explained_and_write_nothing(device):
    x, dy = integers(32, 16, device=device), integers(32, 8, device=device)
    out = x.new_full((1, 16, 8), 7)
    found = explain(x, dy, [32], out=out, function=grouped_wgrad)
    assert found.kernel == explain(x.T, dy, [32], out=out).kernel
    assert "list" in explain([x.T], [dy], out=list(out), function=list_mm).report
    assert (out == 7).all()


@pytest.mark.parametrize("trains", [False, True])
def test_alpha_scales_what_lora_adds(device, trains):
    x, a = integers(4, 8, device=device, grad=trains), integers(1, 8, 8, device=device)
    y = torch.ones(4, 8, device=device)
    lora(y, x, a, a, [4], scales=[3.0], alpha=0.5)
    assert_exact(y, 1 + 1.5 * x.double() @ a[0].double() @ a[0].double())


def test_the_type_of_a_gemm_follows_autocast():
    assert compute_dtype(X) == torch.float32
    with torch.autocast("cpu", torch.float16):
        assert [compute_dtype(x) for x in (X, X.double(), IDS)] == [
            torch.half,
            torch.double,
            IDS.dtype,
        ]
