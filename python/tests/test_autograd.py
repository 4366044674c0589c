import pytest
import torch
from forms import FORMS, SIZES, as_list, assert_same_gradients, leaves_and_twins, wgrad_loop
from reference import assert_exact, ends, integers
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef

from groupmm import _native
from groupmm.torch import grouped_mm


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("frozen", [None, 0, 1])
@pytest.mark.parametrize("form", FORMS)
def test_gradients_match_a_loop(device, form, frozen, dtype):
    _, ours, loop = FORMS[form]
    leaves, twins = leaves_and_twins(form, device, dtype, frozen)
    assert_same_gradients(ours(ends(SIZES, device), *leaves), loop(*twins), leaves, twins)


@pytest.mark.parametrize("form", FORMS)
def test_gradients_of_gradients_match_a_loop(device, form):
    def first_order(results, inputs):
        squares = sum(y.square().sum() for y in as_list(results))
        return list(torch.autograd.grad(squares, inputs, create_graph=True))

    _, ours, loop = FORMS[form]
    leaves, twins = leaves_and_twins(form, device, torch.float32)
    found = first_order(ours(ends(SIZES, device), *leaves), leaves)
    assert_same_gradients(found, first_order(loop(*twins), twins), leaves, twins)


def test_gradients_are_laid_out_as_their_weights(device):
    x, w = integers(30, 16, device=device), integers(3, 8, 16, device=device, grad=True)
    for weights in w.mT, [entry.T for entry in w.unbind()]:
        first = weights if isinstance(weights, torch.Tensor) else weights[0]
        [grad] = torch.autograd.grad(grouped_mm(x, weights, sizes=SIZES).sum(), first)
        assert grad.stride() == first.stride()


def test_no_groups_give_zero_gradients(device):
    x = integers(30, 16, device=device, grad=True)
    grouped_mm(x, [], sizes=[]).sum().backward()
    assert_exact(x.grad, torch.zeros_like(x))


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


def test_an_f32_result_rounds_its_gradient_for_the_operands_only(device):
    x, w = integers(8, 16, device=device, grad=True), integers(1, 16, 8, device=device)
    bias = torch.zeros(1, 8, device=device, requires_grad=True)
    y = grouped_mm(x, w, sizes=[8], bias=bias, out_dtype=torch.float32)
    y.backward(torch.full_like(y, 1 + 2**-10))
    assert_exact(x.grad, w[0].double().sum(1).expand(8, -1))
    assert_exact(bias.grad, torch.full_like(bias, 8 + 2**-7))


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


def test_activations_are_freed_before_their_gradient_is_made(device, monkeypatch):
    x, w = integers(30, 16, device=device, grad=True), integers(3, 16, 8, device=device, grad=True)
    rows, native, alive = -x, _native.multiply, []
    y, storage = grouped_mm(rows, w, sizes=SIZES), StorageWeakRef(rows.untyped_storage())
    del rows
    monkeypatch.setattr(
        _native, "multiply", lambda c: alive.append(not storage.expired()) or native(c)
    )
    y.sum().backward(retain_graph=True)
    y.sum().backward()
    assert alive == [True, True, True, False]


def test_out_is_not_differentiable(device):
    x, w = integers(30, 16, device=device, grad=True), integers(3, 16, 8, device=device)
    out = x.new_empty(30, 8)
    with pytest.raises(ValueError, match="`out` does not support automatic differentiation"):
        grouped_mm(x, w, sizes=SIZES, out=out)
    scaled = out * x[:, :8]
    with torch.no_grad():
        grouped_mm(x, w, sizes=SIZES, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        scaled.sum().backward()


def test_derivatives_that_are_not_supported_raise(device):
    x, w = integers(30, 16, device=device, grad=True), integers(3, 16, 8, device=device)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda x: grouped_mm(x, w, sizes=SIZES).sum())(x)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        grouped_mm(x.detach(), forward_ad.make_dual(w, w), sizes=SIZES)


@pytest.mark.parametrize("disguise", [torch.Tensor.to_sparse, lambda dy: torch._neg_view(-dy)])
def test_any_kind_of_gradient_is_taken(device, disguise):
    x, w = integers(30, 16, device=device), integers(3, 16, 8, device=device, grad=True)
    dy = integers(30, 8, device=device)
    grouped_mm(x, w, sizes=SIZES).backward(disguise(dy))
    assert_exact(w.grad, wgrad_loop(x, dy))
