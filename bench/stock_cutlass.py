"""CUTLASS's stock sm80 grouped GEMM, as a peer.

Run this file once, to build it with the toolchain of `ci/fetch-toolchain.sh cuda`.
"""

import ctypes
import os
import subprocess
from collections.abc import Callable
from pathlib import Path

import torch
from peers import Spans
from torch import Tensor

SOURCE = Path(__file__).resolve().with_suffix(".cu")
LIBRARY = SOURCE.parents[1] / "target/stock_cutlass.so"


def build() -> None:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cuda = Path(os.environ.get("GROUPMM_TOOLCHAIN_DIR") or cache / "groupmm/toolchain") / "cuda"
    [nvcc] = cuda.glob("**/bin/nvcc")
    flags = [
        "-shared",
        "-std=c++17",
        "-O3",
        "-DNDEBUG",
        "--expt-relaxed-constexpr",
        "-Xcompiler=-fPIC",
    ]
    flags += [f"-gencode=arch=compute_{number},code=sm_{number}" for number in (80, 90)]
    flags += [f"-I{cuda}/cutlass_library/source/include", f"-L{nvcc.parents[1]}/lib"]
    LIBRARY.parent.mkdir(exist_ok=True)
    subprocess.run([nvcc, *flags, "-cudadevrt=none", SOURCE, "-o", LIBRARY], check=True)


def gemm(a: Tensor, b: Tensor, spans: Spans, out: Tensor, is_large: bool) -> Callable[[], Tensor]:
    """Ragged K if `b` is a matrix, otherwise ragged rows. Making the tables is not timed."""
    kernel = ctypes.CDLL(str(LIBRARY)).stock_grouped_gemm
    kernel.restype = ctypes.c_bool
    if b.dim() == 2:
        groups = [
            (a[:, start:end], b[start:end], d) for (start, end), d in zip(spans, out, strict=True)
        ]
    else:
        groups = [
            (a[start:end], w, out[start:end]) for (start, end), w in zip(spans, b, strict=True)
        ]
    # It cannot take K = 0, and balances best with the groups of largest K first.
    groups = sorted((group for group in groups if group[0].numel()), key=lambda g: -len(g[1]))
    shapes = [[*d.shape, len(right)] for _, right, d in groups]
    columns = [[x.data_ptr() for x in g] + [max(x.stride()) for x in g] for g in groups]
    tables = (
        a.new_tensor(shapes, dtype=torch.int32),
        a.new_tensor(columns, dtype=torch.int64).T.contiguous(),
    )

    def run() -> Tensor:
        pointers = *(table.data_ptr() for table in tables), torch.cuda.current_stream().cuda_stream
        layouts = a.stride(-1) != 1, b.stride(-1) != 1
        if not kernel(is_large, *layouts, len(groups), *map(ctypes.c_void_p, pointers)):
            raise RuntimeError("CUTLASS's kernel did not launch")
        return out

    return run


if __name__ == "__main__":
    build()
