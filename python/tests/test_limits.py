"""Inputs at and past the limits, and a process that has run out of memory or been forked."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import reference
import torch
from reference import assert_exact, ends, integers

import groupmm
from groupmm.torch import grouped_mm, grouped_wgrad

PRELUDE = """
import re, resource, pytest, torch
from groupmm.torch import *

def wide(*shape, dtype=torch.bfloat16):
    return torch.zeros((), dtype=dtype).expand(shape)

def leave_room_for(more):
    with open("/proc/self/status") as status:
        in_use = int(re.search(r"VmSize:\\s*(\\d+)", status.read())[1]) << 10
    resource.setrlimit(resource.RLIMIT_AS, (in_use + more,) * 2)

I32, F32, FP8 = torch.int32, torch.float32, torch.float8_e4m3fn
"""

PAST_THE_LIMITS = """
G, D = 2**20 + 1, 2**30 + 1
one, layout = wide(1, dtype=I32), BlockLayout.from_mask(torch.ones(1, 1), 16)
calls = [
    lambda: grouped_mm(wide(8, 8), wide(G, 8, 8), wide(G, dtype=I32)),
    lambda: grouped_mm(wide(G, 512, 8), wide(G, 8, 512)),
    lambda: grouped_mm(wide(D, 8), wide(1, 8, 8), one),
    lambda: grouped_mm(wide(8, D), wide(1, D, 8), one),
    lambda: grouped_mm(wide(8, 8), wide(1, 8, D), one),
    lambda: grouped_mm(wide(2**16, 2**15, 8), wide(1, 8, 8), sizes=one),
    lambda: grouped_wgrad(wide(8, 512), wide(8, 512), wide(G, dtype=I32)),
    lambda: grouped_wgrad(wide(8, 8), wide(8, 8), wide(2**40, dtype=I32)),
    lambda: list_mm([wide(8, 8)] * G, [wide(8, 8)] * G),
    lambda: segment_mm(wide(8, 8), wide(G, 8, 8), ids=wide(8, dtype=I32)),
    lambda: segment_mm(wide(D, 8), wide(1, 8, 8), ids=wide(D, dtype=I32)),
    lambda: lora(wide(D, 8), wide(D, 8), wide(1, 8, 8), wide(1, 8, 8), one),
    lambda: moe(wide(8, 8), wide(G, 8, 16), wide(G, 8, 8), wide(8, 1, dtype=I32), wide(8, 1)),
    lambda: moe(
        wide(2**28, 8), wide(2, 8, 16), wide(2, 8, 8), wide(2**28, 5, dtype=I32), wide(2**28, 5)
    ),
    lambda: quantize_fp8(wide(D, 8), scaling="row"),
    lambda: fp8_grouped_mm(
        wide(D, 16, dtype=FP8), wide(1, 16, 8, dtype=FP8), wide(D, dtype=F32),
        wide(1, 8, dtype=F32), one, scaling="row",
    ),
    lambda: dsd(wide(1, 16, 16), wide(16, D), layout),
    lambda: sdd(wide(16, D), wide(D, 16), layout),
    lambda: BlockLayout.from_mask(wide(1, G, 4096, dtype=I32), 16),
    lambda: BlockLayout.from_mask(wide(1, 4096, G, dtype=I32), 16),
]
leave_room_for(2**30)
for index, call in enumerate(calls):
    print("call", index, flush=True)
    with pytest.raises(ValueError, match="limit"):
        call()
"""

SHORT_OF_MEMORY = """
def segments(rows):
    x, weights = wide(1, 1).add(2).expand(rows, 1), wide(1, 1, 1).add(3)
    return segment_mm(x, weights, ids=wide(rows, dtype=I32))

segments(2**20).sum()  # starts all threads
leave_room_for(2**28)
assert segments(2**24).min() == 6
with pytest.raises(MemoryError, match="536870912 bytes"):
    segments(2**26)
with pytest.raises(MemoryError):
    list_mm(*[[wide(1, 1)] * 2**20] * 2)
with pytest.raises(MemoryError):
    lora([wide(0, 1)] * 2**19, wide(0, 1), *[[wide(1, 1, 1)] * 2**19] * 2, [0])
codes, scales = quantize_fp8(wide(1, 1).add(896).expand(1, 2**26), scaling="row")
assert scales.item() == 2 and codes[0, -1].item() == 448
"""


def run_apart(script):
    command = [sys.executable, "-c", PRELUDE + script]
    subprocess.run(command, cwd=Path(__file__).parent, check=True, timeout=300)


def test_inputs_past_a_limit_are_refused_within_one_more_gibibyte():
    run_apart(PAST_THE_LIMITS)


def test_a_host_that_is_short_of_memory_gives_the_result_or_an_error():
    run_apart(SHORT_OF_MEMORY)


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_a_very_long_weight_gradient_keeps_its_small_terms(place, request):
    place = request.getfixturevalue("gpu") if place == "cuda" else place
    x, dy = torch.rand(2, 500_000, 256, device=place).bfloat16()
    found = grouped_wgrad(x, dy, ends([500_000], place), out_dtype=torch.float32)[0, ::16]
    expected = x[:, ::16].double().T @ dy.double()
    assert ((found - expected) / expected).abs().max() < 5e-4


def test_the_call_after_running_out_of_memory_works(gpu):
    x, w, offs = integers(8, 8, device=gpu), integers(1, 8, 8, device=gpu), ends([8], gpu)
    with pytest.raises(torch.OutOfMemoryError):
        grouped_mm(x[:1].expand(2**30, 8), w[:, :, :1].expand(1, 8, 2**10), offs)
    assert_exact(grouped_mm(x, w, offs), reference.rows(x, w, [8]))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("vendor", ["cuda", "rocm"])
def test_a_forked_child_is_told_why_it_has_no_gpu(vendor, request):
    request.getfixturevalue("gpu" if vendor == "cuda" else vendor)
    groupmm.init(0)
    if (child := os.fork()) == 0:
        signal.alarm(30)
        try:
            groupmm.check_device(0)
        except RuntimeError as error:
            os._exit(3 if "was forked" in str(error) else 2)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
