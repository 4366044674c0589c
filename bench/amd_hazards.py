"""Checks that on every path of an AMD kernel, dependent instructions are far enough apart.

For some pairs the hardware does not stall, so the code must have wait states between them. An
instruction is one wait state, and `s_nop n` is n + 1. LLVM inserts those, but misses some paths.
The numbers are those of its GCNHazardRecognizer.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from amd_code import Instruction, Registers

TRANSCENDENTAL = re.compile(r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_")
WRITES_PARTS = re.compile(r"dst_sel:(BYTE|WORD)|op_sel_hi:\[1|^v_pk_(?!.*op_sel_hi)")
LANE_ACCESSES = ("v_readlane", "v_writelane")


class Hazard(NamedTuple):
    """What an instruction asks of those after it."""

    what: str
    wait_states: int
    registers: Registers
    # The registers of a later instruction that count, if any do.
    of: Callable[[Instruction], Registers | None]


def _is_mfma(it: Instruction) -> bool:
    return it.name.startswith("v_mfma")


def _is_valu(it: Instruction) -> bool:
    return it.name.startswith("v_") and not _is_mfma(it)


def _valu_writes(it: Instruction) -> Registers | None:
    return it.writes if _is_valu(it) else None


def _valu_reads(it: Instruction) -> Registers | None:
    return it.reads if _is_valu(it) else None


def _reads_of(*prefixes: str) -> Callable[[Instruction], Registers | None]:
    return lambda it: it.reads if it.name.startswith(prefixes) else None


def _of_mfma(mfma: Instruction, architecture: str) -> Iterator[Hazard]:
    match = re.fullmatch(r"v_mfma_f32_(16x16|32x32)x\d+_?(\w+)", mfma.name)
    if not match or (match[2] == "f8f6f4" and re.search("cbsz|blgp", mfma.text)):
        raise ValueError(f"the passes of {mfma} are not known")
    is_f32 = match[2] == "f32"
    is_slow = is_f32 or architecture == "gfx90a" or match[2] == "f8f6f4"
    passes = (8 if match[1] == "32x32" else 4) * (2 if is_slow else 1)
    delay = 3 if architecture == "gfx90a" else 2 if is_f32 else 3 + (architecture == "gfx950")
    partial_delay = 0 if is_f32 or architecture == "gfx90a" else 1 + (architecture == "gfx950")

    def other_use(it: Instruction) -> Registers:
        return it.operands[1] | it.operands[2] if _is_mfma(it) else it.reads | it.writes

    def partial_accumulation(it: Instruction) -> Registers | None:
        return it.operands[3] if _is_mfma(it) and it.operands[3] != mfma.writes else None

    yield Hazard("an MFMA's result", passes + delay, mfma.writes, other_use)
    yield Hazard(
        "part of an MFMA's result", passes + partial_delay, mfma.writes, partial_accumulation
    )
    yield Hazard("an MFMA's C operand", passes - 1, mfma.operands[3], _valu_writes)


def _of_valu(valu: Instruction, architecture: str) -> Iterator[Hazard]:
    scalars = frozenset(it for it in valu.writes if it.startswith(("s", "vcc")))
    if scalars:
        what = "a VALU's scalar result"
        yield Hazard(what, 5, scalars, lambda it: it.reads if it.is_vector_memory else None)
        yield Hazard(what, 4, scalars & {"vcc_lo", "vcc_hi"}, _reads_of("v_div_fmas"))
        yield Hazard(
            what,
            4,
            scalars,
            lambda it: it.operands[2] if it.name.startswith(LANE_ACCESSES) else None,
        )
        if architecture != "gfx90a":
            yield Hazard(what, 2, scalars, _valu_reads)
    if vectors := valu.writes - scalars:
        yield Hazard("a VALU's result", 2, vectors, _reads_of("v_mfma"))
        if architecture == "gfx90a":
            return
        yield Hazard("a VALU's result", 1, vectors, _reads_of("v_readlane", "v_readfirstlane"))
        if WRITES_PARTS.search(f"{valu.name} {valu.text}"):
            yield Hazard("a result that is written in parts", 1, vectors, _valu_reads)
        if TRANSCENDENTAL.match(valu.name):
            yield Hazard(
                "a transcendental's result",
                1,
                vectors,
                lambda it: None if TRANSCENDENTAL.match(it.name) else _valu_reads(it),
            )


def _hazards(it: Instruction, architecture: str) -> Iterator[Hazard]:
    if _is_mfma(it):
        yield from _of_mfma(it, architecture)
    elif _is_valu(it):
        yield from _of_valu(it, architecture)
    elif "m0" in it.writes:
        yield Hazard("a new M0", 1, it.writes, _reads_of("buffer_"))
    elif it.is_vector_memory and it.name.endswith(("store_dwordx3", "store_dwordx4")):
        data = it.operands[0 if it.name.startswith("buffer_") else 1]
        yield Hazard(
            "a wide store's data", 1 if architecture == "gfx90a" else 2, data, _valu_writes
        )


def _within(code: list[Instruction], source: int, limit: int) -> dict[tuple[int, Registers], int]:
    """The instructions that can come fewer than so many wait states later, with the fewest.

    Each comes with what MFMAs have written on the way, since only a register's last writer counts.
    """
    fewest: dict[tuple[int, Registers], int] = {}
    paths = [(successor, Registers(), 0) for successor in code[source].successors]
    while paths:
        index, written, gap = paths.pop()
        if gap < fewest.get((index, written), limit):
            fewest[index, written], it = gap, code[index]
            gap += int(it.text) + 1 if it.name == "s_nop" else 1
            written |= it.writes & code[source].writes if _is_mfma(it) else Registers()
            paths += [(successor, written, gap) for successor in it.successors]
    return fewest


def _unbroken_clauses(code: list[Instruction]) -> Iterator[str]:
    """A page fault replays a whole run of loads, so none may overwrite what one of them reads."""

    def memory_of(it: Instruction) -> str | None:
        return "vector" if it.is_vector_memory else "scalar" if "s_load" in it.name else None

    for memory, run in itertools.groupby(code, memory_of):
        first, *others = run
        reads, writes = first.reads, first.writes
        for it in others if memory else ():
            if writes and (reads | it.reads) & (writes | it.writes):
                yield f"{it} needs a wait state to end the clause that begins with {first}"
                break
            reads, writes = reads | it.reads, writes | it.writes


def missing_wait_states(code: list[Instruction], architecture: str) -> Iterator[str]:
    yield from _unbroken_clauses(code)
    for source, first in enumerate(code):
        hazards = list(_hazards(first, architecture))
        if not hazards:
            continue
        longest = max(it.wait_states for it in hazards)
        for (index, written), gap in _within(code, source, longest).items():
            for what, needed, registers, of in hazards:
                if gap < needed and not (registers - written).isdisjoint(of(code[index]) or ()):
                    yield (
                        f"{code[index]} meets {what} after {gap} wait states of {needed}, "
                        f"from {first}"
                    )
