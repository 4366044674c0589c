"""The gates that have parameters, against their formulas in PyTorch's own operators in f64."""

import pytest
import torch
from torch.nn.functional import silu

from groupmm.torch import moe


def cap(x, at):
    return at * torch.tanh(x / at)


def gpt_oss(gate, up, alpha, limit):
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)


# No input lies at a limit, where the gradient of `clamp` depends on PyTorch's version.
GATES = [
    ("swiglu", {}, lambda g, u: silu(g) * u),
    ("swiglu", {"gate_limit": 1.3}, lambda g, u: silu(g.clamp(max=1.3)) * u.clamp(-1.3, 1.3)),
    ("swiglu_step", {"gate_limit": 1.3}, lambda g, u: silu(g).clamp(max=1.3) * u.clamp(-1.3, 1.3)),
    ("gpt_oss_halves", {}, lambda g, u: gpt_oss(g, u, 1.702, 7)),
    ("gpt_oss_halves", {"gate_alpha": 0.5, "gate_limit": 2}, lambda g, u: gpt_oss(g, u, 0.5, 2)),
    ("swiglu_softcap", {"gate_softcap": 50.0}, lambda g, u: cap(g, 50) * g.sigmoid() * u),
    (
        "swiglu_softcap",
        {"gate_softcap": 1.5, "up_softcap": 4.0},
        lambda g, u: cap(g, 1.5) * g.sigmoid() * cap(u, 4),
    ),
    ("reglu", {}, lambda g, u: g.relu() * u),
    ("reglu2", {}, lambda g, u: g.relu().square() * u),
]
EACH_GATE = pytest.mark.parametrize(
    ("activation", "parameters", "formula"), GATES, ids=[f"{a}{list(p)}" for a, p, _ in GATES]
)


def pairs(device, dtype):
    sizes = torch.tensor([0.001, 0.25, 1, 1.5, 2.5, 6, 8, 30], device=device)
    values = torch.cat([-sizes, sizes])
    return torch.cartesian_prod(values, values).to(dtype).requires_grad_()


def gated(x, call=moe, **options):
    """A layer whose tokens are a gate and an up, and whose first column is their activation."""
    eye = torch.eye(2, device=x.device, dtype=x.dtype)[None]
    ids = torch.zeros(len(x), 1, device=x.device, dtype=torch.int32)
    return call(x, eye, eye[:, :1], ids, torch.ones_like(ids, dtype=x.dtype), **options)[:, 0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@EACH_GATE
def test_each_value_and_derivative(device, dtype, activation, parameters, formula):
    x = pairs(device, dtype)
    found, expected = gated(x, activation=activation, **parameters), formula(*x.double().T)
    eps = torch.finfo(dtype).eps * (16 if dtype == torch.float32 else 1)
    torch.testing.assert_close(found.double(), expected, rtol=eps, atol=1e-7)
    [found], [expected] = (torch.autograd.grad(y.sum(), x) for y in (found, expected))
    # A slope may be the small difference of terms near 1, and is multiplied by up to 30.
    torch.testing.assert_close(found, expected, rtol=2 * eps, atol=2e-5)


@EACH_GATE
def test_a_nan_is_not_clamped_away(device, activation, parameters, formula):
    eye = torch.eye(2, device=device)[None]
    x, ids = torch.ones(1, 2, device=device), torch.zeros(1, 1, device=device).int()
    for bias in [torch.nan, 0], [0, torch.nan]:
        options = parameters | {"activation": activation, "bias_in": x.new_tensor([bias])}
        assert moe(x, eye, eye[:, :1], ids, x[:, :1], **options).isnan().all()
        assert formula(*(x + x.new_tensor(bias)).T).isnan().all()


@EACH_GATE
def test_an_operator_keeps_the_parameters(activation, parameters, formula):
    torch.compiler.reset()
    x, compiled = (
        pairs("cpu", torch.float32),
        torch.compile(moe, fullgraph=True, backend="aot_eager"),
    )
    found, expected = (
        gated(x, call, activation=activation, **parameters) for call in (compiled, moe)
    )
    assert torch.equal(found, expected)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (found, expected)))


def test_a_program_that_recorded_the_defaults_of_gpt_oss_is_not_clamped():
    def stored(x, w_in, w_out, ids, weights):
        inputs, settings = (
            [[x], [weights], [w_in], [w_out], [], []],
            [1.0, *[False] * 3, *[None] * 3],
        )
        gate = "swiglu", 1.702, 7.0
        return torch.ops.groupmm.moe(False, *inputs, ids, None, None, 0, *gate, None, *settings)[0]

    x = pairs("cpu", torch.float32).detach()
    assert torch.equal(gated(x, stored), gated(x))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"activation": "swiglu_step"}, ValueError, '"swiglu_step" needs `gate_limit`'),
        ({"activation": "swiglu_softcap"}, ValueError, "needs `gate_softcap`"),
        ({"activation": "swiglu_softcap", "gate_softcap": -1}, ValueError, "`gate_softcap` is -1"),
        ({"gate_limit": 0}, ValueError, "`limit` is 0"),
        ({"gate_alpha": 1.702, "gate_limit": 7}, ValueError, "`gate_alpha` is 1.702, but"),
        ({"up_softcap": 2}, ValueError, '`up_softcap` is 2, but "swiglu" does not take it'),
        ({"gate_softcap": torch.ones(())}, TypeError, "not a tensor"),
    ],
)
def test_a_parameter_is_used_or_refused(options, error, message):
    with pytest.raises(error, match=message):
        gated(pairs("cpu", torch.float32), **options)
