"""Bad offsets on a device are clamped, and the next eager call there says so."""

import contextlib

import pytest
import torch
from reference import assert_exact, integers

import groupmm
from groupmm.torch import (
    BlockLayout,
    fp8_grouped_mm,
    grouped_mm,
    grouped_wgrad,
    lora,
    moe,
    quantize_fp8,
    segment_mm,
)

REPORT = "an earlier call .* had bad offsets"


@pytest.fixture(params=["cuda", "rocm"])
def place(request):
    """Where tensors are made, and what waits for them. The flag is clear before and after."""
    request.getfixturevalue("gpu" if request.param == "cuda" else "rocm")
    groupmm.check_device(0)
    yield ("cuda", torch.cuda.synchronize) if request.param == "cuda" else ("cpu", lambda: None)
    with contextlib.suppress(ValueError):
        groupmm.check_device(0)


def in_fp8(x, w, offs):
    a, b = (operand.to(torch.float8_e4m3fn) for operand in (x, w))
    ones = torch.ones(3, device=x.device)
    return fp8_grouped_mm(a, b, ones[0], ones, offs, scaling="tensor")


BAD_CALLS = {
    "offs": grouped_mm,
    "sizes": lambda x, w, offs: grouped_mm(x, w, sizes=2 * offs),
    "wgrad": lambda x, w, offs: grouped_wgrad(x, x, offs),
    "fp8": in_fp8,
    "segments": segment_mm,
    "layout": lambda x, w, offs: BlockLayout(offs, offs[:2] * 0, (2, 2), 16),
}


@pytest.mark.parametrize("bad_call", BAD_CALLS.values(), ids=BAD_CALLS)
def test_the_next_call_fails_once_and_writes_nothing(place, bad_call):
    device, wait = place
    x, w = integers(16, 32, device=device), integers(3, 32, 32, device=device)
    good, out = torch.tensor([16, 16, 16], device=device), x.new_full((16, 32), 7)
    bad_call(x, w, torch.tensor([9, 3, 4], device=device))
    wait()
    with pytest.raises(ValueError, match=REPORT):
        grouped_mm(x, w, good, out=out)
    assert (out == 7).all()
    assert_exact(grouped_mm(x, w, good, out=out), x.double() @ w[0].double())


LATER_CALLS = {
    "moe": lambda x, w, ids: moe(x, w, w, ids[:, None], x[:, :1], activation="relu"),
    "lora": lambda x, w, ids: lora(x.clone(), x, w, w, ids=ids),
    "quantize": lambda x, w, ids: quantize_fp8(x, scaling="row"),
}


@pytest.mark.parametrize("later_call", LATER_CALLS.values(), ids=LATER_CALLS)
def test_any_call_reports_them(place, later_call):
    device, wait = place
    x, w = integers(16, 32, device=device), integers(3, 32, 32, device=device)
    ids = torch.zeros(16, dtype=torch.int32, device=device)
    grouped_mm(x, w, torch.tensor([9, 3, 4], device=device))
    wait()
    with pytest.raises(ValueError, match=REPORT):
        later_call(x, w, ids)
    later_call(x, w, ids)


def test_bad_ids_and_ranks_wait_for_a_check(place):
    device, wait = place
    x, w = integers(3, 32, device=device), integers(3, 32, 32, device=device)
    bad = torch.tensor([0, 99, 1], device=device)
    for tables in {"ids": bad}, {"ids": bad % 3, "ranks": bad + 40}:
        for _ in range(2):
            segment_mm(x, w, **tables)
            wait()
        with pytest.raises(ValueError, match="clamped"):
            groupmm.check_device(0)
