"""Checks the AMD kernels' machine code, and counts the tuned ones' registers, LDS and instructions.

    python bench/disassembly.py target/release/groupmm [--stock]

It fails if any kernel lacks a wait or a wait state, or if a tuned one spills or has less occupancy
than its launch assumes. With `--stock` it also builds ck_tile's own kernel for each tile, which
takes minutes, and fails if our loop is longer.
It uses the toolchain of `ci/fetch-toolchain.sh hip`.
"""

import argparse
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from amd_code import HIP, TOOLCHAIN, Instruction, code_objects, instructions, listings, llvm
from amd_hazards import missing_wait_states
from amd_waits import missing_waits

REPOSITORY = Path(__file__).resolve().parents[1]

# The mangled arguments of `cdna::Config`.
CONFIG = re.compile(
    r"6ConfigI(DF16[b_]|DB8_)\w+?LayoutsE(\d)ELi(\d+)ELi(\d+)ELi(\d+)ELb(\d)ELi(\d)E"
)
# What the FP8 instances read. On gfx90a they are empty, and the shim does not list them.
NATIVE_FP8 = {"gfx942": "e4m3fnuz", "gfx950": "e4m3"}
KINDS = {"v_mfma": "mfma", "buffer_load": "load", "ds_": "lds"}
REGISTERS_PER_SIMD = 512

# A kernel's architecture, metadata and code.
Disassembled = tuple[str, dict[str, str], list[Instruction]]


@dataclass(frozen=True)
class Kernel:
    architecture: str
    input: str
    tile: str
    ctas_per_cu: int
    registers: int
    lds_bytes: int
    spills: int
    loop: Counter[str]

    @property
    def occupancy(self) -> int:
        """CTAs on a CU. Each has one wave on each of its four SIMDs."""
        lds_bytes = (160 if self.architecture == "gfx950" else 64) * 1024
        return min(REGISTERS_PER_SIMD // (-(-self.registers // 8) * 8), lds_bytes // self.lds_bytes)


def main_loop(code: list[Instruction]) -> Counter[str]:
    """The instructions of the shortest loop that multiplies, by kind."""
    loops = [
        Counter(kind_of(it.name) for it in code[start : end + 1])
        for end, last in enumerate(code)
        for start in last.successors
        if start <= end
    ]
    return min((loop for loop in loops if loop["mfma"] and loop["load"]), key=Counter.total)


def kind_of(name: str) -> str:
    return next((kind for start, kind in KINDS.items() if name.startswith(start)), "other")


def every_kernel(binary: Path) -> Iterator[Disassembled]:
    for architecture, code_object in code_objects(binary.read_bytes()):
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(code_object)
            listing_of = listings(Path(file.name))
            for notes in llvm("llvm-readelf", "--notes", file.name).split("- .agpr_count")[1:]:
                fields = dict(re.findall(r"^    \.(\w+): +(\S+)$", notes, re.MULTILINE))
                yield architecture, fields, instructions(listing_of[fields["name"]])


def tuned_kernels(kernels: Iterable[Disassembled]) -> Iterator[Kernel]:
    for architecture, fields, code in kernels:
        config = CONFIG.search(fields["name"])
        if config and (config[1] != "DB8_" or architecture in NATIVE_FP8):
            yield describe(architecture, config, fields, code)


def describe(
    architecture: str, config: re.Match[str], fields: dict[str, str], code: list[Instruction]
) -> Kernel:
    dtype, layouts, m, n, k, padded, ctas = config.groups()
    spills = ("sgpr_spill_count", "vgpr_spill_count", "private_segment_fixed_size")
    return Kernel(
        architecture,
        {"DF16b": "bf16", "DF16_": "f16"}.get(dtype) or NATIVE_FP8[architecture],
        f"{('rc', 'rr', 'cr')[int(layouts)]}_{m}x{n}x{k}{'_padded' * int(padded)}",
        int(ctas),
        int(fields["vgpr_count"]),
        int(fields["group_segment_fixed_size"]),
        sum(int(fields[name]) for name in spills),
        main_loop(code),
    )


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
        return list(tuned_kernels(every_kernel(bundle)))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "binary", type=Path, help="a program or library that embeds the AMD kernels"
    )
    parser.add_argument("--stock", action="store_true", help="compare with ck_tile's own kernels")
    arguments = parser.parse_args()
    disassembled = list(every_kernel(arguments.binary))
    kernels = sorted(tuned_kernels(disassembled), key=lambda k: (k.architecture, k.input))
    architectures = {kernel.architecture for kernel in kernels if arguments.stock}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        built = pool.map(stock_kernels, architectures)
        stock = {(k.architecture, k.tile): k.loop.total() for some in built for k in some}

    faults = [] if kernels else [f"{arguments.binary} has no tuned AMD kernel"]
    for architecture, fields, code in disassembled:
        for fault in *missing_waits(code), *missing_wait_states(code, architecture):
            faults.append(f"{architecture} {fields['name']}: {fault}")
    print(
        "| Kernel | Registers | LDS KiB | Occupancy | MFMA | Loads | LDS | Other | Loop | Stock |"
    )
    print("|---" * 10 + "|")
    for kernel in kernels:
        name, loop = f"{kernel.architecture}_{kernel.input}_{kernel.tile}", kernel.loop
        theirs = stock.get((kernel.architecture, kernel.tile))
        columns = [name, kernel.registers, kernel.lds_bytes // 1024, kernel.occupancy]
        columns += [
            loop["mfma"],
            loop["load"],
            loop["lds"],
            loop["other"],
            loop.total(),
            theirs or "",
        ]
        print("".join(f"| {cell} " for cell in columns) + "|")
        if kernel.spills:
            faults.append(f"{name} spills")
        if kernel.occupancy < kernel.ctas_per_cu:
            faults.append(f"{name} is launched with {kernel.ctas_per_cu} CTAs on a CU")
        if theirs and loop.total() > theirs:
            faults.append(f"{name} has a longer loop than stock ck_tile")
    sys.stderr.writelines(f"{fault}\n" for fault in faults)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
