"""In f16, a layer overflows only where its weighted values do."""

import pytest
import torch
from torch.nn import functional

from groupmm.torch import moe


@pytest.mark.parametrize("out_dtype", [None, torch.float32])
def test_an_experts_result_is_weighted_before_it_is_rounded(device, out_dtype):
    ones = torch.ones(1, 64, 64, dtype=torch.float16, device=device)
    ids = torch.zeros(64, 1, dtype=torch.int32, device=device)
    y = moe(ones[0], ones, 32 * ones, ids, ids + 0.25, activation="relu", out_dtype=out_dtype)
    assert (y == 32768).all()


def loop(x, w_in, w_out, ids, weights):
    y = torch.zeros_like(x)
    for expert in range(len(w_in)):
        gate, up = (x @ w_in[expert]).chunk(2, 1)
        share = (weights * (ids == expert)).sum(1, keepdim=True)
        y = y + share * ((functional.silu(gate) * up) @ w_out[expert])
    return y


@pytest.mark.parametrize(("weight", "loss_scale"), [(2**-7, 16384), (0, 32768)])
def test_a_scaled_loss_overflows_no_gradient_that_fits(device, weight, loss_scale):
    x, w_in, w_out = torch.randn(24, 64) / 4, torch.randn(16, 64, 32) / 8, torch.randn(16, 16, 64)
    ids, dy = torch.randn(24, 16).topk(8).indices, torch.randn(24, 64).sign() * loss_scale
    inputs = x.half(), w_in.half(), w_out.half(), torch.full((24, 8), float(weight))
    assert (dy @ inputs[2].float().mT).abs().max() > torch.finfo(torch.float16).max

    exact = [tensor.double().requires_grad_() for tensor in inputs]
    given = [tensor.to(device).requires_grad_() for tensor in inputs]
    loop(*exact[:3], ids, exact[3]).backward(dy.double())
    moe(*given[:3], ids.to(device), given[3]).backward(dy.to(device, torch.float16))
    for found, expected in zip(given, exact, strict=True):
        error = (found.grad.cpu().double() - expected.grad).norm()
        assert error <= 2e-3 * expected.grad.norm()
