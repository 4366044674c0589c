"""Grouped GEMMs of PyTorch tensors, on the CPU or a GPU, with gradients.

Each group gets `alpha * a @ b + bias`, accumulated in f32 and rounded once. Work goes on PyTorch's
current stream without waiting for it, so a CUDA graph can capture any call, and `torch.compile`
traces it. Under autocast the operands are cast as those of `torch.mm` are.

Each function takes those of these keyword options that apply to it:

- `alpha`: scales `a @ b`, but not the bias.
- `out`: receives the result and is returned. It is not differentiable.
- `out_dtype`: the inputs' type, which is the default, or `torch.float32`.
- `accumulate`: adds to `out` instead of overwriting it.
- `keep_tail`: leaves the rows of `out` past the last offset alone instead of zeroing them.
- `batch_invariant`: makes each ragged row's bits independent of all other rows.
- `allow_tf32`: lets a GPU round f32 inputs to TF32. None follows PyTorch's own setting.
- `max_sms`: occupies at most this many of a GPU's multiprocessors.
- `rows_hint`: how many rows a non-empty group usually has. It only guides the choice of kernel.
"""

from ._autocast import compute_dtype
from ._block_layout import BlockLayout
from ._fnuz import fp8_to_fnuz
from ._fp8 import fp8_grouped_mm, quantize_fp8
from ._grouped import Explanation, bias_gradient, explain, grouped_mm, grouped_wgrad, list_mm
from ._moe import explain_moe, moe, moe_workspace_bytes
from ._quantized import QuantizedWeights
from ._routing import Routing
from ._segment_call import WeightPointers
from ._segments import lora, segment_mm
from ._sparse import dds, dsd, sdd

__all__ = [
    "BlockLayout",
    "Explanation",
    "QuantizedWeights",
    "Routing",
    "WeightPointers",
    "bias_gradient",
    "compute_dtype",
    "dds",
    "dsd",
    "explain",
    "explain_moe",
    "fp8_grouped_mm",
    "fp8_to_fnuz",
    "grouped_mm",
    "grouped_wgrad",
    "list_mm",
    "lora",
    "moe",
    "moe_workspace_bytes",
    "quantize_fp8",
    "sdd",
    "segment_mm",
]
