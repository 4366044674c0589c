"""The adapters of `moe`, as the fields of a `Layer`."""

from typing import Any

from torch import Tensor

from .._errors import ArgumentTypeError, ArgumentValueError, NotDifferentiableError
from ._call import SEQUENCES

FACTORS: tuple[str, ...] = "lora_in_a", "lora_in_b", "lora_out_a", "lora_out_b"
FIELDS = *FACTORS, "lora_ids", "lora_in_scale", "lora_out_scale"
SCHEMA: str = (
    ", ".join(f"Tensor? {name}=None" for name in (*FACTORS, "lora_ids"))
    + ", float lora_in_scale=1.0, float lora_out_scale=1.0"
)
_NONE = None, None, None, None, None, 1.0, 1.0
# As the core has it.
_SAVED_MULTIPLE = 64


def _factors(name: str, given: Any) -> tuple[Any, Any]:
    if given is None:
        return None, None
    is_pair = isinstance(given, SEQUENCES) and len(given) == 2
    if not is_pair or not (isinstance(given[0], Tensor) and isinstance(given[1], Tensor)):
        rule = "but must be a pair of tensors: A of [E, K, r] and B of [E, r, N]"
        raise ArgumentTypeError(f"`{name}` is a {{}}, {rule}", type(given).__name__)
    return given[0], given[1]


def fields(
    lora_in: Any, lora_out: Any, lora_ids: Any, lora_scale: Any
) -> tuple[Any, Any, Any, Any, Any, Any, Any]:
    """The values of `FIELDS`."""
    if lora_in is None and lora_out is None and lora_ids is None and lora_scale is None:
        return _NONE
    if lora_in is None and lora_out is None and lora_scale is not None:
        raise ArgumentValueError("`lora_scale` is set, but `lora_in` and `lora_out` are not")
    scales = 1.0 if lora_scale is None else lora_scale
    scales = scales if isinstance(scales, SEQUENCES) else (scales, scales)
    if len(scales) != 2 or any(isinstance(scale, Tensor) for scale in scales):
        raise ArgumentTypeError(
            "`lora_scale` must be a number, or one for `lora_in` and one for `lora_out`"
        )
    return *_factors("lora_in", lora_in), *_factors("lora_out", lora_out), lora_ids, *scales


def refuse_bank_gradients(lora_ids: Tensor | None) -> None:
    if lora_ids is not None:
        raise NotDifferentiableError(
            "`lora_ids` is set and an argument requires grad, but banks of adapters have no "
            "gradients; call under `torch.no_grad()`"
        )


def stacked(name: str, factor: Any, experts: int) -> Any:
    """A view with a matrix for each expert, if it is one of `FACTORS` as PEFT stores them."""
    if name not in FACTORS or factor is None or factor.dim() != 2:
        return factor
    rows, cols = factor.shape
    if name.endswith("_a"):
        return factor.view(experts, rows // max(experts, 1), cols).mT
    return factor.view(rows, cols // max(experts, 1), experts).permute(2, 1, 0)


def saved_cols(lora_in_a: Tensor | None, experts: int) -> int:
    """What the first GEMM's adapter adds to each saved row."""
    rank: int = 0 if lora_in_a is None else stacked("lora_in_a", lora_in_a, experts).shape[-1]
    return (rank + _SAVED_MULTIPLE - 1) // _SAVED_MULTIPLE * _SAVED_MULTIPLE
