"""The static checks of the AMD kernels' machine code, on short listings."""

import importlib
from pathlib import Path

import pytest

LOAD, STORE = "global_load_dword v1, v[2:3], off", "global_store_dword v[2:3], v4, off"
USE = "v_add_u32_e32 v5, v1, v1"
MFMA = "v_mfma_f32_16x16x16_f16 v[4:7], v[0:1], v[2:3], v[8:11]"
TO_LDS = "buffer_load_dwordx4 v1, s[4:7], 0 offen lds"
FP8_MFMA = "v_mfma_f32_16x16x128_f8f6f4 v[4:7], v[8:15], v[8:15], 0"
READ_RESULT = "v_mov_b32_e32 v0, v5"


@pytest.fixture
def faults(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    reader, waits, hazards = (
        importlib.import_module(f"amd_{name}") for name in ("code", "waits", "hazards")
    )

    def of(lines, architecture):
        code = reader.instructions(
            "".join(f"\t{line} // {4 * i:X}: 0\n" for i, line in enumerate([*lines, "s_endpgm"]))
        )
        return [*waits.missing_waits(code), *hazards.missing_wait_states(code, architecture)]

    return of


@pytest.mark.parametrize(
    ("architecture", "before", "enough", "too_little", "after"),
    [
        ("gfx942", [LOAD, STORE], "s_waitcnt vmcnt(1)", "s_waitcnt vmcnt(2)", [USE]),
        ("gfx942", [LOAD], "s_waitcnt vmcnt(0)", "s_waitcnt lgkmcnt(0)", ["v_mov_b32_e32 v1, 0"]),
        # One path skips the store.
        (
            "gfx942",
            [LOAD, "s_cbranch_scc1 1", STORE],
            "s_waitcnt vmcnt(0)",
            "s_waitcnt vmcnt(1)",
            [USE],
        ),
        # The use is in the loop's next round.
        ("gfx942", [USE, LOAD], "s_waitcnt vmcnt(0)", "s_nop 0", ["s_cbranch_scc1 65532"]),
        (
            "gfx942",
            ["ds_read_b32 v1, v0", "s_load_dword s0, s[2:3], 0x0"],
            "s_waitcnt lgkmcnt(0)",
            "s_waitcnt lgkmcnt(1)",
            [USE],
        ),
        (
            "gfx942",
            ["flat_load_dword v1, v[2:3]"],
            "s_waitcnt vmcnt(0) lgkmcnt(0)",
            "s_waitcnt vmcnt(0)",
            [USE],
        ),
        ("gfx942", ["ds_write_b32 v0, v1"], "s_waitcnt lgkmcnt(0)", "s_nop 0", ["s_barrier"]),
        ("gfx950", [TO_LDS, USE], "s_waitcnt vmcnt(0)", "s_waitcnt lgkmcnt(0)", ["s_barrier"]),
        ("gfx950", [], "s_mov_b32 s0, 0", "s_mov_b32 m0, 0", [TO_LDS]),
        ("gfx950", [FP8_MFMA], "s_nop 11", "s_nop 10", [READ_RESULT]),
        ("gfx90a", [MFMA.replace("_f16", "f16")], "s_nop 10", "s_nop 9", [READ_RESULT]),
        ("gfx942", [MFMA], "s_nop 6", "s_nop 5", [READ_RESULT]),
        ("gfx950", [MFMA], "s_nop 7", "s_nop 6", [READ_RESULT]),
        # One path skips the long wait.
        ("gfx942", [MFMA, "s_cbranch_execz 1", "s_nop 7"], "s_nop 5", "s_nop 4", [READ_RESULT]),
        ("gfx942", [MFMA], "s_nop 2", "s_nop 1", ["v_mov_b32_e32 v9, 0"]),
        (
            "gfx942",
            [LOAD],
            "s_nop 0",
            "global_load_dword v6, v[8:9], off",
            [LOAD.replace("v1", "v2")],
        ),
        ("gfx942", ["v_mov_b32_e32 v1, 0"], "s_nop 1", "s_nop 0", [MFMA]),
        ("gfx942", ["global_store_dwordx4 v[8:9], v[4:7], off"], "s_nop 1", "s_nop 0", [USE]),
        (
            "gfx90a",
            ["v_readfirstlane_b32 s0, v0"],
            "s_nop 4",
            "s_nop 3",
            ["global_load_dword v1, v2, s[0:1]"],
        ),
    ],
)
def test_a_wait_that_is_too_short_is_found(faults, architecture, before, enough, too_little, after):
    assert faults([*before, enough, *after], architecture) == []
    assert len(faults([*before, too_little, *after], architecture)) == 1


@pytest.mark.parametrize(("architecture", "needed"), [("gfx90a", 8), ("gfx942", 5), ("gfx950", 6)])
def test_accumulating_part_of_a_result(faults, architecture, needed):
    second = "v_mfma_f32_16x16x16_f16 v[12:15], v[0:1], v[2:3], v[6:9]"
    assert faults([MFMA, f"s_nop {needed - 1}", second], architecture) == []
    [fault] = faults([MFMA, f"s_nop {needed - 2}", second], architecture)
    assert "part of an MFMA's result" in fault


def test_only_the_last_mfma_to_write_a_register_counts(faults):
    def mfma(d, c):
        return f"v_mfma_f32_16x16x4f32 v[{d}:{d + 3}], v0, v1, v[{c}:{c + 3}]"

    assert faults([mfma(4, 4), mfma(2, 4), mfma(2, 2)], "gfx90a") == []
    assert len(faults([mfma(4, 4), mfma(10, 4), mfma(2, 2)], "gfx90a")) == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("s_setpc_b64 s[0:1]", "an indirect branch"),
        (MFMA.replace("16x16x16", "4x4x4"), "not known"),
    ],
)
def test_code_that_cannot_be_checked_is_refused(faults, line, message):
    with pytest.raises(ValueError, match=message):
        faults([line], "gfx942")
