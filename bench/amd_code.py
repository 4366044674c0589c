"""Finds the AMD code objects in a binary, and reads their instructions from LLVM's listing."""

import functools
import os
import re
import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
TOOLCHAIN = Path(os.environ.get("GROUPMM_TOOLCHAIN_DIR") or CACHE / "groupmm/toolchain")
HIP = TOOLCHAIN / "hip/usr"

# The magic string and a 64-bit count. The shim's own code has the string too.
BUNDLE = re.compile(rb"__CLANG_OFFLOAD_BUNDLE__([^\0])\0{7}")
INSTRUCTION = re.compile(r"^\t(\w+) ?(.*?) *// ([0-9A-F]+):", re.MULTILINE)
REGISTERS = re.compile(r"\b([vas])(?:(\d+)\b|\[(\d+):(\d+)\])|\b(vcc)(_lo|_hi)?\b|\b(m0)\b")
NO_RESULT = re.compile(r"s_(cmp|bitcmp|cbranch)|\w+_store_|ds_(write|add_u)")
TWO_RESULTS = re.compile(r"v_(\w+_co_|div_scale|mad_[iu]64)")
READS_ITS_RESULT = re.compile(r"v_(fmac|mac|writelane|fma_mix(lo|hi))|s_(addk|mulk)")
# Where these go is not in the listing, so no path through them could be checked.
INDIRECT_BRANCHES = ("s_setpc", "s_swappc", "s_call")

Registers = frozenset[str]


class Instruction(NamedTuple):
    address: int
    name: str
    text: str
    operands: tuple[Registers, ...]
    writes: Registers
    reads: Registers
    # The indices of those that may come next.
    successors: tuple[int, ...]

    def __str__(self) -> str:
        return f"`{self.name} {self.text}` at {self.address:#x}"

    @property
    def is_vector_memory(self) -> bool:
        return self.name.startswith(("global_", "buffer_", "flat_", "scratch_"))

    @property
    def loads_into_lds(self) -> bool:
        return self.text.endswith(" lds")


def llvm(tool: str, *arguments: str | Path) -> str:
    libraries = f"{HIP}/lib/{os.uname().machine}-linux-gnu:{HIP}/lib/llvm-22/lib"
    return subprocess.check_output(
        [HIP / "lib/llvm-22/bin" / tool, *arguments],
        text=True,
        env={**os.environ, "LD_LIBRARY_PATH": libraries},
    )


def code_objects(binary: bytes) -> Iterator[tuple[str, bytes]]:
    """Each architecture's part of each offload bundle."""
    for bundle in BUNDLE.finditer(binary):
        count, at = ord(bundle[1]), bundle.end()
        for _ in range(count):
            offset, size, length = struct.unpack_from("<3Q", binary, at)
            at += 24 + length
            if target := re.search(rb"gfx\w+", binary[at - length : at]):
                yield target[0].decode(), binary[bundle.start() + offset :][:size]


@functools.cache
def _registers(operand: str) -> Registers:
    match = REGISTERS.search(operand)
    if not match:
        return frozenset()
    bank, only, first, last, vcc, half, m0 = match.groups()
    if m0:
        return frozenset([m0])
    if vcc:
        return frozenset([vcc + half] if half else ["vcc_lo", "vcc_hi"])
    return frozenset(f"{bank}{i}" for i in range(int(only or first), int(only or last) + 1))


@functools.cache
def _effects(name: str, text: str) -> tuple[tuple[Registers, ...], Registers, Registers]:
    operands = tuple(map(_registers, text.split(", ")))
    if text.endswith(" lds"):
        return operands, frozenset(), _registers("m0").union(*operands)
    is_silent_atomic = "_atomic_" in name and not re.search(r"\b(glc|sc0)\b", text)
    results = 0 if is_silent_atomic or NO_RESULT.match(name) else 1 + bool(TWO_RESULTS.match(name))
    sources = operands if READS_ITS_RESULT.match(name) else operands[results:]
    if name.startswith(("s_cbranch_vcc", "v_div_fmas")):
        sources += (_registers("vcc"),)
    return operands, frozenset().union(*operands[:results]), frozenset().union(*sources)


def instructions(listing: str) -> list[Instruction]:
    """Those of one kernel."""
    lines = [(int(address, 16), name, text) for name, text, address in INSTRUCTION.findall(listing)]
    index_of = {address: index for index, (address, _, _) in enumerate(lines)}
    code = []
    for index, (address, name, text) in enumerate(lines):
        if name.startswith(INDIRECT_BRANCHES):
            raise ValueError(f"`{name}` at {address:#x} is an indirect branch")
        ends = name in ("s_branch", "s_endpgm") or index + 1 == len(lines)
        successors = () if ends else (index + 1,)
        if name.startswith(("s_cbranch", "s_branch")):
            words = (int(text) ^ 0x8000) - 0x8000  # it is printed without its sign
            successors += (index_of[address + 4 * (words + 1)],)
        code.append(Instruction(address, name, text, *_effects(name, text), successors))
    return code


def listings(code_object: Path) -> dict[str, str]:
    """Each kernel's, by its symbol."""
    parts = re.split(r"^\w+ <(.+)>:$", llvm("llvm-objdump", "-d", code_object), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))
