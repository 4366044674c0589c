"""What makes an AMD kernel a tuned one, on short listings."""

import importlib
from pathlib import Path

import pytest

# The mangled names of a kernel for bf16, for FP8, and of a fallback.
BF16, FP8 = "_ZN7groupmm5trial4gemmIDF16bEEvv", "_ZN7groupmm5trial4gemmINS_4E4m3ILb0EEEDF16bEEvv"
FALLBACK = "_ZN7groupmm8fallback4gemmIDF16bEEvv"
WIDE, NARROW = (
    "buffer_load_dwordx4 v[8:11], v1, s[4:7], 0 offen",
    "global_load_dword v8, v[2:3], off",
)
PER_LANE = ["v_readfirstlane_b32 s4, v2", "s_nop 4", WIDE, "s_xor_b64 exec, exec, s[0:1]"]


def mfma(shape):
    return f"v_mfma_f32_{shape} a[0:3], v[4:5], v[6:7], a[0:3]"


def loop(*body):
    return [*body, f"s_cbranch_scc1 {0x10000 - len(body) - 1}"]


FAST = loop(WIDE, mfma("16x16x16_bf16"))


@pytest.fixture
def checks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    return importlib.import_module("disassembly")


@pytest.fixture
def kernel(checks):
    def of(lines, architecture="gfx942", name=BF16, **changes):
        listing = "".join(f"\t{it} // {4 * i:X}: 0\n" for i, it in enumerate([*lines, "s_endpgm"]))
        metadata = {"name": name, "vgpr_count": 128, "max_flat_workgroup_size": 512}
        for field in "vgpr_spill_count", "sgpr_spill_count":
            metadata[field] = 0
        for field in "private_segment_fixed_size", "group_segment_fixed_size":
            metadata[field] = 0
        return checks.Kernel(architecture, metadata | changes, checks.instructions(listing))

    return of


@pytest.mark.parametrize(
    ("architecture", "name", "fastest", "slower"),
    [
        ("gfx90a", BF16, "32x32x8bf16_1k", "32x32x4bf16"),
        ("gfx90a", FP8, "16x16x16bf16_1k", "16x16x4f32"),
        ("gfx942", BF16, "16x16x16_bf16", "16x16x4_f32"),
        ("gfx942", FP8, "16x16x32_fp8_fp8", "16x16x16_bf16"),
        ("gfx950", BF16, "16x16x32_bf16", "16x16x16_bf16"),
        ("gfx950", BF16, "32x32x16_f16", "32x32x8_f16"),
        ("gfx950", FP8, "32x32x64_f8f6f4", "32x32x16_fp8_fp8"),
    ],
)
def test_only_the_fastest_mfma_passes(checks, kernel, architecture, name, fastest, slower):
    assert not [*checks.faults_of(kernel(loop(WIDE, mfma(fastest)), architecture, name))]
    [fault] = checks.faults_of(kernel(loop(WIDE, mfma(slower)), architecture, name))
    assert f"{slower} is not the fastest" in fault


@pytest.mark.parametrize(
    ("lines", "changes", "cause"),
    [
        (loop(NARROW, mfma("16x16x16_bf16")), {}, "no 16-byte load"),
        # The loop over tiles has one, but the loop over K does not.
        (loop(WIDE, *loop(NARROW, mfma("16x16x16_bf16"))), {}, "no 16-byte load"),
        # One of two main loops lacks it.
        ([*FAST, *loop(NARROW, mfma("16x16x16_bf16"))], {}, "at 0xc has no 16-byte load"),
        ([WIDE, *loop(mfma("16x16x16_bf16"))], {}, "no main loop"),
        (loop(*loop(*PER_LANE), mfma("16x16x16_bf16")), {}, "not known to be uniform"),
        (FAST, {"private_segment_fixed_size": 4}, "spills to memory"),
        (FAST, {"vgpr_spill_count": 1}, "spills vector"),
        (loop("v_readlane_b32 s9, v3, 0", *FAST[:-1]), {"sgpr_spill_count": 1}, "spills scalar"),
        (FAST, {"vgpr_count": 264}, "CTAs on a CU"),
    ],
)
def test_a_slow_kernel_fails_unless_it_is_a_fallback(checks, kernel, lines, changes, cause):
    [fault] = checks.faults_of(kernel(lines, **changes))
    assert cause in fault
    as_fallback = [*checks.faults_of(kernel(lines, name=FALLBACK, **changes))]
    assert as_fallback == ([fault] if cause == "spills to memory" else [])


def test_padding_is_no_way_into_a_loop(kernel):
    [found] = kernel(loop(NARROW, "s_branch 1", "s_nop 0", *FAST)).loops
    assert len(found) == len(FAST)


def test_a_loop_may_be_a_tenth_longer_than_the_baseline(checks, kernel):
    def padded(length):
        return kernel(loop(*["s_nop 0"] * (length - len(FAST)), *FAST[:-1]))

    assert not [*checks.slower_than(padded(22), padded(20))]
    [fault] = checks.slower_than(padded(23), padded(20))
    assert "23.00 instructions for each MFMA, against 20.00" in fault


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ([WIDE], "straight into LDS"),
        ([f"{WIDE} lds", "ds_write_b32 v0, v1"], "straight into LDS"),
        ([f"{WIDE} lds", *["s_nop 0"] * 3], "2.25 instructions"),
    ],
)
def test_the_pipelined_loop_of_gfx950(checks, kernel, body, cause):
    def faults(*lines):
        name = "_ZN7groupmm9pipelined11gemm_kernelIDF16bLb1ELb1EEEvv"
        return [
            *checks.faults_of(kernel(loop(*lines, *[mfma("16x16x32_bf16")] * 4), "gfx950", name))
        ]

    assert faults(f"{WIDE} lds") == []
    [fault] = faults(*body)
    assert cause in fault
