import pytest
import reference
import torch
from reference import assert_exact, ends, integers
from torch.autograd import forward_ad

from groupmm.torch import grouped_mm, grouped_wgrad, list_mm

SIZES = [5, 0, 19]  # of 30 rows


def wgrad_loop(x, dy):
    return reference.depth(x.flatten(0, -2).T, dy.flatten(0, -2), SIZES)


def lists_loop(a0, a1, b0, b1, bias0, bias1):
    return [2 * a0 @ b0 + bias0, 2 * a1 @ b1.flatten(0, 1) + bias1]


# The shapes of the leaves, our call given `offs`, and the f64 loop.
FORMS = {
    "rows": (
        [(30, 16), (3, 8, 16), (3, 8)],
        lambda offs, x, w, bias: grouped_mm(x, w.mT, offs, bias=bias, alpha=2),
        lambda x, w, bias: reference.rows(x, w.mT, SIZES, bias, 2),
    ),
    "rows of any rank": (
        [(5, 6, 16), (3, 16, 8), (3, 8)],
        lambda offs, x, w, bias: grouped_mm(x.transpose(0, 1), w, sizes=SIZES, bias=bias),
        lambda x, w, bias: reference.rows(x.transpose(0, 1), w, SIZES, bias),
    ),
    "rows with lists": (
        [(30, 16), *[(8, 16)] * 3, *[(8,)] * 3],
        lambda offs, x, *rest: grouped_mm(x, [w.T for w in rest[:3]], offs, bias=rest[3:]),
        lambda x, *rest: reference.rows(x, [w.T for w in rest[:3]], SIZES, rest[3:]),
    ),
    "columns": (
        [(3, 8, 16), (16, 30), (3, 8)],
        lambda offs, w, x, bias: grouped_mm(w, x, offs, bias=bias),
        lambda w, x, bias: reference.rows(x.T, w.mT, SIZES, bias).T,
    ),
    "depth": (
        [(30, 16), (30, 8), (3, 8)],
        lambda offs, x, dy, bias: grouped_mm(x.T, dy, offs, bias=bias),
        lambda x, dy, bias: wgrad_loop(x, dy) + bias[:, None],
    ),
    "wgrad": ([(5, 6, 16), (2, 15, 8)], lambda offs, x, dy: grouped_wgrad(x, dy, offs), wgrad_loop),
    "batched": (
        [(3, 7, 16), (3, 16, 8), (3, 8)],
        lambda offs, a, b, bias: grouped_mm(a, b, bias=bias),
        lambda a, b, bias: a @ b + bias[:, None],
    ),
    "list": (
        [(2, 8, 16), (0, 6), (16, 8), (2, 3, 5), (8,), (5,)],
        lambda offs, *leaves: list_mm(leaves[:2], leaves[2:4], bias=leaves[4:], alpha=2),
        lists_loop,
    ),
    "list with a stacked bias": (
        [(4, 16), (16, 8), (2, 8)],
        lambda offs, a, b, bias: list_mm([a, a[:2]], [b, b], bias=bias),
        lambda a, b, bias: [a @ b + bias[0], a[:2] @ b + bias[1]],
    ),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("frozen", [None, 0, 1])
@pytest.mark.parametrize("form", FORMS)
def test_gradients_match_a_loop(device, form, frozen, dtype):
    shapes, ours, loop = FORMS[form]
    leaves = [
        integers(*shape, device=device, dtype=dtype, grad=i != frozen)
        for i, shape in enumerate(shapes)
    ]
    twins = [leaf.detach().double().requires_grad_() for leaf in leaves]
    found, expected = ours(ends(SIZES, device), *leaves), loop(*twins)
    found, expected = (each if isinstance(each, list) else [each] for each in (found, expected))
    upstream = [integers(*y.shape, device=device, dtype=dtype) for y in found]
    torch.autograd.backward(found, upstream)
    torch.autograd.backward(expected, [dy.double() for dy in upstream])
    for y, twin in zip(found, expected, strict=True):
        assert_exact(y, twin)
    for leaf, twin in zip(leaves, twins, strict=True):
        if leaf.requires_grad:
            assert_exact(leaf.grad, twin.grad)


def test_no_tokens_give_zero_gradients(device):
    x, w = integers(0, 64, device=device, grad=True), integers(4, 64, 64, device=device, grad=True)
    y = grouped_mm(x, w.mT, ends([0] * 4, device))
    y.sum().backward()
    assert y.shape == x.grad.shape == (0, 64)
    assert_exact(w.grad, torch.zeros_like(w))


def test_the_tail_is_zero_in_every_step(device):
    x, w = integers(64, 64, device=device, grad=True), integers(2, 64, 64, device=device, grad=True)
    for _ in range(2):
        del x.grad
        [x.new_full((64, 64), torch.nan) for _ in range(8)]  # what the allocator hands out next
        y = grouped_mm(x, w, ends([16, 24], device))
        y.sum().backward()
        assert not y[40:].any()
        assert not x.grad[40:].any()


def test_an_f32_result_rounds_its_gradient_first(device):
    x, w = integers(8, 16, device=device, grad=True), integers(1, 16, 8, device=device)
    bias = torch.zeros(1, 8, device=device, requires_grad=True)
    y = grouped_mm(x, w, sizes=[8], bias=bias, out_dtype=torch.float32)
    y.backward(torch.full_like(y, 1 + 2**-10))
    assert_exact(x.grad, w[0].double().sum(1).expand(8, -1))
    assert_exact(bias.grad, torch.full_like(bias, 8))


def test_later_changes_to_the_groups_cannot_corrupt_gradients(device):
    x, w = integers(30, 16, device=device), integers(3, 16, 8, device=device, grad=True)
    sizes, offs = list(SIZES), ends(SIZES, device)
    from_list, from_tensor = grouped_mm(x, w, sizes=sizes), grouped_mm(x, w, offs)
    sizes.reverse()
    offs.zero_()
    from_list.sum().backward()
    assert_exact(w.grad, wgrad_loop(x, torch.ones_like(from_list)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        from_tensor.sum().backward()


def test_frozen_weights_save_no_activations(device):
    x, w, saved = integers(30, 16, device=device, grad=True), integers(3, 16, 8, device=device), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.shape) or t, lambda t: t
    ):
        grouped_mm(x, w, sizes=SIZES)
    assert saved == [w.shape]


def test_out_is_not_differentiable(device):
    x, w = integers(30, 16, device=device, grad=True), integers(3, 16, 8, device=device)
    out = x.new_empty(30, 8)
    with pytest.raises(ValueError, match="`out` does not support automatic differentiation"):
        grouped_mm(x, w, sizes=SIZES, out=out)
    product = out * x[:, :8]
    with torch.no_grad():
        grouped_mm(x, w, sizes=SIZES, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_derivatives_that_are_not_supported_raise(device):
    x, w = integers(30, 16, device=device, grad=True), integers(3, 16, 8, device=device)
    with pytest.raises(NotImplementedError, match="double backward"):
        torch.autograd.grad(grouped_mm(x, w, sizes=SIZES).sum(), x, create_graph=True)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        grouped_mm(x.detach(), forward_ad.make_dual(w, w), sizes=SIZES)


@pytest.mark.parametrize("disguise", [torch.Tensor.to_sparse, lambda dy: torch._neg_view(-dy)])
def test_any_kind_of_gradient_is_taken(device, disguise):
    x, w = integers(30, 16, device=device), integers(3, 16, 8, device=device, grad=True)
    dy = integers(30, 8, device=device)
    grouped_mm(x, w, sizes=SIZES).backward(disguise(dy))
    assert_exact(w.grad, wgrad_loop(x, dy))
