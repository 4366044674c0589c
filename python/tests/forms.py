"""Every form of call with its f64 loop, for the tests that take gradients or trace."""

import reference
import torch
from reference import assert_exact, integers

from groupmm.torch import grouped_mm, grouped_wgrad, list_mm

SIZES = [5, 0, 19]  # of 30 rows


def wgrad_loop(x, dy):
    return reference.ragged_k(x.flatten(0, -2).T, dy.flatten(0, -2), SIZES)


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
    "ragged k": (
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
    "batched lists, by columns": (
        [(16, 7), (16, 7), (2, 8, 16)],
        lambda offs, a0, a1, b: grouped_mm([a0.T, a1.T], b.mT),
        lambda a0, a1, b: torch.stack([a0.T, a1.T]) @ b.mT,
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


def twins_of(*leaves):
    return [leaf.detach().double().requires_grad_() for leaf in leaves]


def leaves_and_twins(form, device, dtype=torch.bfloat16, frozen=None):
    leaves = [
        integers(*shape, device=device, dtype=dtype, grad=i != frozen)
        for i, shape in enumerate(FORMS[form][0])
    ]
    return leaves, [leaf.detach().double().requires_grad_() for leaf in leaves]


def as_list(results):
    return results if isinstance(results, list) else [results]


def assert_same_gradients(found, expected, leaves, twins):
    found, expected = as_list(found), as_list(expected)
    upstream = [integers(*y.shape, device=y.device, dtype=y.dtype) for y in found]
    torch.autograd.backward(found, upstream)
    torch.autograd.backward(expected, [dy.double() for dy in upstream])
    for y, twin in zip(found, expected, strict=True):
        assert_exact(y, twin)
    for leaf, twin in zip(leaves, twins, strict=True):
        if leaf.requires_grad:
            assert_exact(leaf.grad, twin.grad)
