"""The `grouped_gemm` package that MegaBlocks uses: `ops.gmm` and `backend.gmm`."""

import sys

from . import backend, ops

__all__ = ["backend", "install", "ops"]


def install() -> None:
    """Make `import grouped_gemm` give this package. Call it before importing MegaBlocks."""
    ours = sys.modules[__name__]
    if sys.modules.setdefault("grouped_gemm", ours) is not ours:
        raise RuntimeError(
            "another `grouped_gemm` is already imported; call `install()` before importing it or "
            "MegaBlocks"
        )
    sys.modules.update({"grouped_gemm.backend": backend, "grouped_gemm.ops": ops})
