"""Finds an AMD kernel's main loops, and checks that they are those of a tuned kernel."""

import re
from collections.abc import Iterator

from amd_code import Instruction

Loop = list[Instruction]

# The K of each architecture's fastest 16 x 16 MFMA, for operands of so many bits. A 32 x 32 MFMA
# with half that K is as fast.
FULL_RATE_K = {
    "gfx90a": {32: 4, 16: 16},
    "gfx942": {32: 4, 16: 16, 8: 32},
    "gfx950": {32: 4, 16: 32, 8: 128},
}
MFMA = re.compile(r"v_mfma_(?:scale_)?f32_(16|32)x\1x(\d+)_?(f32|b?f16|fp8|f8f6f4)")
BITS = {"f32": 32, "f16": 16, "bf16": 16, "fp8": 8, "f8f6f4": 8}


def is_mfma(instruction: Instruction) -> bool:
    return instruction.name.startswith("v_mfma")


def is_load(instruction: Instruction) -> bool:
    return instruction.is_vector_memory and "_load_" in instruction.name


def _cycles(code: list[Instruction], within: set[int]) -> Iterator[set[int]]:
    """The strongly connected parts of some of the code, by Kosaraju's method."""
    finished, seen = [], set()
    before: dict[int, list[int]] = {index: [] for index in within}
    stack = [(index, False) for index in within]
    while stack:
        index, is_finished = stack.pop()
        if is_finished:
            finished.append(index)
        elif index not in seen:
            seen.add(index)
            stack.append((index, True))
            for successor in within.intersection(code[index].successors):
                before[successor].append(index)
                stack.append((successor, False))
    for last in reversed(finished):
        part, pending = set(), [last]
        while pending:
            if (index := pending.pop()) in seen:
                seen.remove(index)
                part.add(index)
                pending += before[index]
        if len(part) > 1:
            yield part


def main_loops(code: list[Instruction]) -> list[Loop]:
    """The innermost loops that both load from global memory and multiply.

    A branch backwards need not close a loop, since the compiler may put rare blocks anywhere.
    """
    # The padding that aligns a loop may never run, and is then no way into it.
    reached, pending = set(), [0]
    while pending:
        if (index := pending.pop()) not in reached:
            reached.add(index)
            pending += code[index].successors

    def innermost(within: set[int]) -> Iterator[Loop]:
        for cycle in sorted(_cycles(code, within), key=min):
            loop = [code[index] for index in sorted(cycle)]
            if any(map(is_mfma, loop)) and any(map(is_load, loop)):
                entries = {0}.union(*(code[index].successors for index in reached - cycle))
                yield from list(innermost(cycle - entries)) or [loop]

    return list(innermost(reached))


def _has_full_rate(name: str, architecture: str, operand_bits: int) -> bool:
    match, rates = MFMA.match(name), FULL_RATE_K[architecture]
    # gfx90a has no FP8, so 16 bits are the best that it can do.
    if not match or BITS[match[3]] != max(operand_bits, min(rates)):
        return False
    return int(match[1]) * int(match[2]) == 16 * rates[BITS[match[3]]]


def slow_mfmas(code: list[Instruction], architecture: str, operand_bits: int) -> Iterator[str]:
    for name in sorted({it.name for it in code if is_mfma(it)}):
        if not _has_full_rate(name, architecture, operand_bits):
            yield f"{name} is not the fastest MFMA for operands of {operand_bits} bits"


def slow_loads(loop: Loop) -> Iterator[str]:
    where = f"the main loop at {loop[0].address:#x}"
    if not any(is_load(it) and it.name.endswith("dwordx4") for it in loop):
        yield f"{where} has no 16-byte load"
    # The compiler takes each lane's descriptor in turn, if it does not know that they are the same.
    descriptors = [it.operands[-2] for it in loop if it.name.startswith("buffer_load")]
    of_one_lane = [it.writes for it in loop if it.name.startswith("v_readfirstlane")]
    loops_over_lanes = any(
        it.name == "s_xor_b64" and it.text.startswith("exec, exec") for it in loop
    )
    if loops_over_lanes and frozenset().union(*descriptors) & frozenset().union(*of_one_lane):
        yield f"{where} has a buffer load whose descriptor is not known to be uniform"


def loads_through_registers(loop: Loop) -> Iterator[str]:
    """For a loop whose operands should go straight into LDS."""
    writes_lds = any(it.name.startswith("ds_write") for it in loop)
    if writes_lds or not any(it.loads_into_lds for it in loop):
        yield f"the main loop at {loop[0].address:#x} does not load straight into LDS"
