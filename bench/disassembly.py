"""Checks the AMD kernels' machine code, and counts the tuned ones' registers, LDS and instructions.

    python bench/disassembly.py target/release/groupmm [--stock] [--baseline OTHER]

It fails if any kernel lacks a wait or a wait state, or spills to memory. Every kernel with an MFMA
is a tuned one, unless it is in the namespace `fallback`. It must then use only the fastest MFMA for
its operands, have 16-byte loads and no spill in its main loops, and have the occupancy that its
launch assumes. It uses the toolchain of `ci/fetch-toolchain.sh hip`.
"""

import argparse
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from amd_code import HIP, TOOLCHAIN, Instruction, code_objects, instructions, listings, llvm
from amd_hazards import missing_wait_states
from amd_loops import (
    Loop,
    is_load,
    is_mfma,
    loads_through_registers,
    main_loops,
    slow_loads,
    slow_mfmas,
)
from amd_waits import missing_waits

REPOSITORY = Path(__file__).resolve().parents[1]

# The mangled arguments of `cdna::Config`.
CONFIG = re.compile(
    r"6ConfigI(DF16[b_]|DB8_)\w+?LayoutsE(\d)ELi(\d+)ELi(\d+)ELi(\d+)ELb(\d)ELi(\d)E"
)
# What its FP8 instances read. On gfx90a they are empty, and the shim does not list them.
NATIVE_FP8 = {"gfx942": "e4m3fnuz", "gfx950": "e4m3"}
# A kernel's first template argument of such a type is that of A. Without one, it is f32.
INPUT = re.compile(r"(?P<sixteen>DF16[b_])|DB8_|4E4m3")
REGISTERS_PER_SIMD, THREADS_PER_CU_WAVE = 512, 4 * 64
# How much longer than the baseline's a kernel's main loops may be.
TOLERANCE = 1.1
# Instructions for each MFMA in gfx950's 16-bit loop for 256 rows, with both operands K-major.
K_MAJOR_GEMM, MOST_PER_MFMA = re.compile(r"9pipelined11gemm_kernelIDF16[b_]Lb1ELb1E"), 2


@dataclass(frozen=True)
class Kernel:
    architecture: str
    metadata: dict[str, str]
    code: list[Instruction]

    @property
    def symbol(self) -> str:
        return self.metadata["name"]

    @property
    def is_tuned(self) -> bool:
        return any(map(is_mfma, self.code)) and "8fallback" not in self.symbol

    @property
    def operand_bits(self) -> int:
        found = INPUT.search(self.symbol)
        return 32 if not found else 16 if found["sixteen"] else 8

    @cached_property
    def tile(self) -> str | None:
        """Only ck_tile's kernels have it in their symbols."""
        if not (config := CONFIG.search(self.symbol)):
            return None
        _, layouts, m, n, k, padded, _ = config.groups()
        return f"{('rc', 'rr', 'cr')[int(layouts)]}_{m}x{n}x{k}{'_padded' * int(padded)}"

    @cached_property
    def name(self) -> str:
        if config := CONFIG.search(self.symbol):
            dtype = {"DF16b": "bf16", "DF16_": "f16"}.get(config[1]) or NATIVE_FP8[
                self.architecture
            ]
            return f"{self.architecture}_{dtype}_{self.tile}"
        name = llvm("llvm-cxxfilt", "--no-params", self.symbol).strip()
        return f"{self.architecture} " + re.sub(
            r"groupmm::|std::|\(anonymous namespace\)::", "", name
        )

    @cached_property
    def loops(self) -> list[Loop]:
        return main_loops(self.code)

    @property
    def instructions_per_mfma(self) -> float:
        """In the main loops. Unlike their length, it does not depend on how they are unrolled."""
        return sum(map(len, self.loops)) / sum(is_mfma(it) for loop in self.loops for it in loop)

    def count(self, field: str) -> int:
        return int(self.metadata[field])

    @property
    def occupancy(self) -> int:
        """CTAs on a CU, whose four SIMDs share a CTA's waves."""
        lds_bytes = (160 if self.architecture == "gfx950" else 64) * 1024
        waves = REGISTERS_PER_SIMD // (-(-self.count("vgpr_count") // 8) * 8)
        by_registers = waves * THREADS_PER_CU_WAVE // self.count("max_flat_workgroup_size")
        return min(by_registers, lds_bytes // max(self.count("group_segment_fixed_size"), 1))


def every_kernel(binary: Path) -> Iterator[Kernel]:
    for architecture, code_object in code_objects(binary.read_bytes()):
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(code_object)
            listing_of = listings(Path(file.name))
            for notes in llvm("llvm-readelf", "--notes", file.name).split("- .agpr_count")[1:]:
                fields = dict(re.findall(r"^    \.(\w+): +(\S+)$", notes, re.MULTILINE))
                yield Kernel(architecture, fields, instructions(listing_of[fields["name"]]))


def faults_of(kernel: Kernel) -> Iterator[str]:
    yield from missing_waits(kernel.code)
    yield from missing_wait_states(kernel.code, kernel.architecture)
    if kernel.count("private_segment_fixed_size"):
        yield "it spills to memory"
    if not kernel.is_tuned:
        return
    yield from slow_mfmas(kernel.code, kernel.architecture, kernel.operand_bits)
    of_loops = [list(slow_loads(loop)) for loop in kernel.loops] or [["it has no main loop"]]
    # The small-M kernel is a fallback too, with a further loop for any strides.
    if "7small_m" not in kernel.symbol or all(of_loops):
        yield from (fault for faults in of_loops for fault in faults)
    if kernel.architecture == "gfx950" and "9pipelined" in kernel.symbol:
        yield from (fault for loop in kernel.loops for fault in loads_through_registers(loop))
        fewest = min(len(loop) / sum(map(is_mfma, loop)) for loop in kernel.loops or [kernel.code])
        if K_MAJOR_GEMM.search(kernel.symbol) and fewest > MOST_PER_MFMA:
            yield f"its main loop has {fewest:.2f} instructions for each MFMA"
    if kernel.count("vgpr_spill_count"):
        yield "it spills vector registers"
    config = CONFIG.search(kernel.symbol)
    # Scalar registers spill into the lanes of a vector register.
    in_loops = {it.name for loop in kernel.loops for it in loop}
    if kernel.count("sgpr_spill_count") and (
        config or {"v_readlane_b32", "v_writelane_b32"} & in_loops
    ):
        yield "it spills scalar registers"
    if kernel.occupancy < (ctas := int(config[7]) if config else 1):
        yield f"it is launched with {ctas} CTAs on a CU"


def slower_than(kernel: Kernel, baseline: Kernel | None) -> Iterator[str]:
    if not baseline:
        yield "the baseline lacks it"
    elif kernel.loops and kernel.instructions_per_mfma > TOLERANCE * baseline.instructions_per_mfma:
        ours, theirs = kernel.instructions_per_mfma, baseline.instructions_per_mfma
        yield f"its main loops have {ours:.2f} instructions for each MFMA, against {theirs:.2f}"


def stock_kernels(architecture: str) -> list[Kernel]:
    lines = (REPOSITORY / "ck-shim/flags.txt").read_text().splitlines()
    flags = [flag for line in lines if not line.startswith("#") for flag in line.split()]
    ck_tile = TOOLCHAIN / "ck_tile/aiter_meta/3rdparty/composable_kernel/include"
    flags += [f"-isystem{ck_tile}", f"-isystem{HIP}/include", f"--rocm-path={HIP}"]
    flags += [f"--rocm-device-lib-path={TOOLCHAIN}/hip/amdgcn/bitcode"]
    flags += [f"-I{REPOSITORY / folder}" for folder in ("ck-shim", "shim-common", "include")]
    flags += [f"--offload-arch={architecture}", "--offload-device-only"]
    flags += ["-DGROUPMM_DEVICES={}"]  # the registry needs it, though no kernel is registered
    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder, "stock")
        llvm("clang++", *flags, REPOSITORY / "bench/stock_ck_tile.hip", "-o", bundle)
        return [kernel for kernel in every_kernel(bundle) if kernel.is_tuned]


def kind_of(instruction: Instruction) -> str:
    if is_mfma(instruction) or is_load(instruction):
        return "mfma" if is_mfma(instruction) else "load"
    return "lds" if instruction.name.startswith("ds_") else "other"


def row(kernel: Kernel, stock_length: int | None) -> str:
    """Of several main loops, it shows the shortest with the most MFMAs."""
    counts = [Counter(map(kind_of, loop)) for loop in kernel.loops]
    loop = max(counts, key=lambda it: (it["mfma"], -it.total()), default=Counter())
    cells = [kernel.name, kernel.count("vgpr_count")]
    cells += [kernel.count("group_segment_fixed_size") // 1024, kernel.occupancy]
    cells += [loop[kind] for kind in ("mfma", "load", "lds", "other")]
    return "".join(f"| {cell} " for cell in (*cells, loop.total(), stock_length or "")) + "|"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "binary", type=Path, help="a program or library that embeds the AMD kernels"
    )
    parser.add_argument(
        "--stock",
        action="store_true",
        help="build ck_tile's own kernels, which takes minutes, and fail if our loop is longer",
    )
    parser.add_argument(
        "--baseline",
        type=Path,
        help="fail if main loops are over 10%% longer than in this build by another compiler",
    )
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    kernels = list(every_kernel(arguments.binary))
    tuned = [kernel for kernel in kernels if kernel.is_tuned]
    tuned.sort(key=lambda kernel: (kernel.architecture, kernel.name))
    architectures = {kernel.architecture for kernel in tuned if arguments.stock}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        built = pool.map(stock_kernels, architectures)
        stock = {(k.architecture, k.tile): min(map(len, k.loops)) for some in built for k in some}

    faults = [] if tuned else [f"{arguments.binary} has no tuned AMD kernel"]
    faults += [f"{kernel.name}: {fault}" for kernel in kernels for fault in faults_of(kernel)]
    if arguments.baseline:
        baseline = {k.name: k for k in every_kernel(arguments.baseline) if k.is_tuned}
        faults += [
            f"{k.name}: {why}" for k in tuned for why in slower_than(k, baseline.get(k.name))
        ]
    print(
        "| Kernel | Registers | LDS KiB | Occupancy | MFMA | Loads | LDS | Other | Loop | Stock |"
    )
    print("|---" * 10 + "|")
    for kernel in tuned:
        theirs = stock.get((kernel.architecture, kernel.tile))
        print(row(kernel, theirs))
        if theirs and min(map(len, kernel.loops)) > theirs:
            faults.append(f"{kernel.name}: its loop is longer than stock ck_tile's")
    sys.stderr.writelines(f"{fault}\n" for fault in faults)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
