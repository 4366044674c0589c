"""The gradients of 16-bit calls whose result is f32, against f64."""

import pytest
import torch
from calls import layout_beside
from emulated_rocm import addresses_of
from forms import SIZES, as_list, twins_of
from reference import assert_exact, ends, integers, rows

from groupmm.torch import (
    WeightPointers,
    dds,
    dsd,
    grouped_mm,
    grouped_wgrad,
    list_mm,
    lora,
    moe,
    sdd,
    segment_mm,
)

F16, F32 = torch.float16, torch.float32
WIDE = {"out_dtype": F32}
# Neither 16-bit type holds this, and sums of it are exact in f32.
FINE = 1 + 2**-12
# A size of dy outside f16's range, and one of the operands that brings their gradients back.
EXTREMES = [(2.0**17, 2.0**-9), (2.0**-27, 2.0**7)]

BIASED = {
    "rows": ([(24, 16), (3, 16, 8)], lambda a, b, **k: grouped_mm(a, b, sizes=[8] * 3, **k)),
    "columns": ([(3, 8, 16), (16, 24)], lambda a, b, **k: grouped_mm(a, b, [8, 16, 24], **k)),
    "ragged k": ([(8, 24), (24, 8)], lambda a, b, **k: grouped_mm(a, b, [8, 16, 24], **k)),
    "batched": ([(3, 8, 16), (3, 16, 8)], grouped_mm),
    "list": ([(3, 8, 16), (3, 16, 8)], lambda a, b, **k: list_mm([*a], [*b], **k)),
}


def added(x, a, b):
    y = x.new_zeros(24, 8, dtype=F32)
    return lora(y, x, a, b, ids=[0, 2, 1] * 8)


def widely(function):
    return lambda *operands: function(*operands, **WIDE)


GEMMS = {name: (shapes, widely(function)) for name, (shapes, function) in BIASED.items()} | {
    "wgrad": ([(24, 16), (24, 8)], lambda x, dy: grouped_wgrad(x, dy, [8, 16, 24], **WIDE)),
    "segments": ([(24, 16), (3, 16, 8)], lambda x, w: segment_mm(x, w, ids=[2, 0] * 12, **WIDE)),
    "sdd": ([(32, 8), (8, 32)], lambda a, b: sdd(a, b, layout_beside(a), **WIDE)),
    "dsd": ([(3, 16, 16), (32, 8)], lambda a, b: dsd(a, b, layout_beside(a), **WIDE)),
    "dds": ([(8, 32), (3, 16, 16)], lambda a, b: dds(a, b, layout_beside(a), **WIDE)),
}


def gradients(results, leaves, size):
    results = as_list(results)
    return torch.autograd.grad(results, leaves, [torch.full_like(y, size) for y in results])


@pytest.mark.parametrize("size", [2.0**17 * FINE, 2.0**-27 * FINE, FINE])
@pytest.mark.parametrize("dtype", [F16, torch.bfloat16])
@pytest.mark.parametrize("form", BIASED)
def test_an_f32_bias_gets_an_unrounded_gradient(device, form, dtype, size):
    shapes, function = BIASED[form]
    operands = [integers(*shape, device=device, dtype=dtype) for shape in shapes]
    bias = torch.zeros(3, 8, device=device, requires_grad=True)
    [found] = gradients(function(*operands, bias=bias, **WIDE), [bias], size)
    assert_exact(found, torch.full_like(bias, 8 * size))


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(("size", "scale"), EXTREMES)
@pytest.mark.parametrize("form", GEMMS)
def test_gradients_that_fit_f16_are_right(device, form, size, scale, compiles):
    """They are linear in dy and in the other operand, and powers of two change no rounding."""
    torch.compiler.reset()
    shapes, function = GEMMS[form]
    plain = [integers(*shape, device=device, dtype=F32, grad=True) for shape in shapes]
    expected = gradients(function(*plain), plain, 1)
    leaves = [(scale * x).detach().half().requires_grad_() for x in plain]
    call = torch.compile(function, backend="aot_eager", fullgraph=True) if compiles else function
    for found, unscaled in zip(gradients(call(*leaves), leaves, size), expected, strict=True):
        assert_exact(found, unscaled * size * scale)


def test_groups_of_any_size_keep_their_own_gradients(device):
    x, w = (integers(*shape, device=device, dtype=F16) for shape in [(30, 16), (3, 16, 8)])
    dy = integers(30, 8, device=device, dtype=F32)
    for part, group, (size, scale) in zip([slice(5), slice(5, 24)], [0, 2], EXTREMES, strict=True):
        dy[part] *= size
        x[part] *= scale
        w[group] *= scale
    leaves, twins = [x.requires_grad_(), w.requires_grad_()], twins_of(x, w)
    expected = torch.autograd.grad(rows(*twins, SIZES), twins, dy.double())
    dy[24:] = torch.nan
    found = torch.autograd.grad(grouped_mm(x, w, ends(SIZES, device), **WIDE), leaves, dy)
    for ours, theirs in zip(found, expected, strict=True):
        assert_exact(ours, theirs)


@pytest.mark.parametrize(("size", "scale"), EXTREMES)
def test_pointers_give_x_its_gradient(device, size, scale):
    x = integers(8, 16, device=device, dtype=F16, grad=True)
    w = scale * integers(16, 8, device=device, dtype=F16)
    y = segment_mm(x, WeightPointers(addresses_of([w]), (16, 8), (8, 1)), [8], **WIDE)
    assert_exact(gradients(y, [x], size)[0], (size * w.double().sum(1)).expand(8, -1))


@pytest.mark.parametrize(("size", "scale"), EXTREMES)
def test_lora_keeps_the_range_between_its_gemms(device, size, scale):
    shapes = (24, 16), (3, 16, 4), (3, 4, 8)
    plain = [integers(*shape, device=device, dtype=F32, grad=True) for shape in shapes]
    x, a = ((scale * leaf).detach().half().requires_grad_() for leaf in plain[:2])
    expected = gradients(added(*plain), plain[:2], 1)
    found = gradients(added(x / 4, a, plain[2].detach().half()), [x, a], size)
    for ours, unscaled in zip(found, expected, strict=True):
        assert_exact(ours, (unscaled * size * scale / 4))


@pytest.mark.parametrize("size", [2.0**17 * FINE, 2.0**-27 * FINE, FINE])
@pytest.mark.parametrize("dtype", [F16, torch.bfloat16])
@pytest.mark.parametrize("is_lora", [False, True])
def test_scales_get_the_unrounded_gradient(device, is_lora, dtype, size):
    x, w = (integers(*shape, device=device, dtype=dtype) for shape in [(4, 8), (1, 8, 8)])
    scales = torch.ones(1, device=device, requires_grad=True)
    if is_lora:
        y = lora(x.new_zeros(4, 8, dtype=F32), x, w, w, [4], scales=scales)
    else:
        y = segment_mm(x, w, [4], scales=scales, **WIDE)
    assert y.sum() != 0
    assert_exact(gradients(y, [scales], size)[0], (size * y.detach().double().sum())[None])


def expert_layer(device, dtype, scale):
    """Every value is a power of two, so only the range and the rounding of dy can matter."""
    sizes = {"x": scale, "w_in": 1 / (8 * scale), "w_out": scale}
    shapes = {"x": (4, 8), "w_in": (2, 8, 8), "w_out": (2, 8, 8)}
    given = {name: torch.full(shapes[name], size).to(dtype) for name, size in sizes.items()}
    given |= {"bias_in": torch.zeros(2, 8), "bias_out": torch.full((2, 8), 8.0 * scale)}
    given["expert_weights"] = torch.tensor([[0.5, 0.25]] * 4)
    return {name: x.to(device) for name, x in given.items()}


def expert_loop(x, w_in, w_out, bias_in, bias_out, expert_weights):
    results = (x @ w_in + bias_in[:, None]).relu() @ w_out + bias_out[:, None]
    return (expert_weights.T[:, :, None] * results).sum(0)


@pytest.mark.parametrize(("size", "scale"), [(2.0**17, 2.0**-9), (2.0**-27, 2.0**7), (1, 1)])
@pytest.mark.parametrize("dtype", [F16, torch.bfloat16])
@pytest.mark.parametrize("frozen", [[], ["bias_in"], ["x"], ["w_in", "w_out", "bias_in"]])
def test_a_layer_of_experts(device, frozen, dtype, size, scale):
    given = expert_layer(device, dtype, scale)
    twins = dict(zip(given, twins_of(*given.values()), strict=True))
    names = [name for name in given if name not in frozen]
    leaves = [given[name].requires_grad_() for name in names]
    ids = torch.tensor([[0, 1]] * 4, device=device)
    y = moe(**given, expert_ids=ids, activation="relu", **WIDE)
    for name, ours in zip(names, gradients(y, leaves, size * FINE), strict=True):
        # All others come from a GEMM, whose operand dy is rounded to 16 bits of precision.
        dy = size * FINE if name == "bias_out" else size
        [theirs] = gradients(expert_loop(**twins), [twins[name]], dy)
        assert torch.equal(ours, theirs.to(ours.dtype)), name


@pytest.mark.parametrize("is_listed", [False, True])
def test_experts_keep_a_range_that_their_rows_lack(device, is_listed):
    """The first's rows would overflow f16, and the second's would vanish. One token has no dy."""
    given = expert_layer(device, F16, 1)
    given["w_in"] /= 2**10
    given["expert_weights"] = given["expert_weights"][:, :1]
    twins = dict(zip(given, twins_of(*given.values()), strict=True))
    ids, leaves = torch.tensor([[0], [0], [1], [1]], device=device), list(given.values())
    dy = torch.tensor([[2.0**18], [2.0**16], [2.0**-40], [0]], device=device).expand(4, 8)
    for leaf in leaves:
        leaf.requires_grad_()
    given |= {name: list(given[name]) for name in ("w_in", "w_out") if is_listed}
    y = moe(**given, expert_ids=ids, activation="relu", **WIDE)
    chosen = twins["expert_weights"] * (ids == torch.arange(2, device=device))
    expected = expert_loop(**twins | {"expert_weights": chosen})
    expected = torch.autograd.grad(expected, list(twins.values()), dy.double())
    for name, ours, theirs in zip(given, torch.autograd.grad(y, leaves, dy), expected, strict=True):
        assert torch.equal(ours, theirs.to(ours.dtype)), name


@pytest.mark.parametrize(("size", "gain"), [(2.0**12, 2.0**-15), (2.0**-12, 2.0**9)])
def test_a_loss_scale_that_fits_f16_is_kept(device, size, gain):
    """With a dy near 1, the rows between the GEMMs would vanish or overflow."""
    given = expert_layer(device, F16, 1)
    given["w_out"] *= gain
    given["expert_weights"] *= gain
    twins = dict(zip(given, twins_of(*given.values()), strict=True))
    x, ids = given["x"].requires_grad_(), torch.tensor([[0, 1]] * 4, device=device)
    [found] = gradients(moe(**given, expert_ids=ids, activation="relu", **WIDE), [x], size)
    assert_exact(found, gradients(expert_loop(**twins), [twins["x"]], size)[0])
