"""Transformer Engine's `GroupedLinear` and `general_grouped_gemm`, for bf16, f16 and f32.

These variables are read at each call, and mean the same on every device:

- `NVTE_USE_CUTLASS_GROUPED_GEMM`: 1 or unset is one launch for each pass. 0 is a launch for each
  group, which waits for sizes that are on a GPU.
- `NVTE_CUTLASS_GROUPED_GEMM_WARN_FALLBACK` or `NVTE_CK_GROUPED_GEMM_WARN_FALLBACK`: 1 warns, once
  for each reason, when a GPU's tuned kernels cannot serve a call.
- `NVTE_EXT_MARGIN_SM`: how many multiprocessors to leave free.
"""

from ._gemm import general_grouped_gemm
from ._linear import GroupedLinear

__all__ = ["GroupedLinear", "general_grouped_gemm"]
