"""What Transformer Engine's contexts ask of its modules, if the program has imported it."""

import sys
from typing import Any

from ... import UnsupportedOptionError

# Up to 2.8 the manager was in the second module.
_MANAGER_MODULES = "transformer_engine.pytorch.quantization", "transformer_engine.pytorch.fp8"


def _ask(question: str) -> Any:
    """The answer of a method of `FP8GlobalStateManager`, or None if there is no such method."""
    for module in _MANAGER_MODULES:
        manager = getattr(sys.modules.get(module), "FP8GlobalStateManager", None)
        if hasattr(manager, question):
            return getattr(manager, question)()
    return None


def _refuse(feature: str) -> None:
    raise UnsupportedOptionError(f"Transformer Engine's {feature} is on, but not supported")


def refuse_quantized_parameters() -> None:
    if _ask("with_fp8_parameters"):
        _refuse("`quantized_model_init` or `fp8_model_init`")


def refuse_quantization() -> None:
    if _ask("is_fp8_enabled"):
        _refuse("FP8 `autocast`")
    if _ask("is_fp8_calibration"):
        _refuse("FP8 `autocast` with `calibrating`")
    # Its features may quantize or replace any operand.
    debug = sys.modules.get("transformer_engine.debug.pytorch.debug_state")
    if debug is not None and debug.TEDebugState.debug_enabled:
        _refuse("debug API, `nvdlfw_inspect`,")


def is_capturing_for_all_microbatches() -> bool:
    """When `make_graphed_callables` caches quantized weights, one graph serves every microbatch."""
    has_flag = _ask("get_skip_fp8_weight_update_tensor") is not None
    return has_flag and bool(_ask("fp8_graph_capturing"))
