"""What Transformer Engine's contexts ask of its modules, if the program has imported it."""

import sys
from typing import Any

from ... import UnsupportedOptionError


def _manager() -> Any:
    """`FP8GlobalStateManager` or None. Up to 2.8 it was in the second module.

    The names are literals, since for any other key Dynamo guards on all of `sys.modules`.
    """
    for module in (
        sys.modules.get("transformer_engine.pytorch.quantization"),
        sys.modules.get("transformer_engine.pytorch.fp8"),
    ):
        if module is not None and hasattr(module, "FP8GlobalStateManager"):
            return module.FP8GlobalStateManager
    return None


def _ask(manager: Any, question: str) -> Any:
    """The answer of a method of the manager, or None if there is no such method."""
    return getattr(manager, question)() if hasattr(manager, question) else None


def _refuse(feature: str) -> None:
    raise UnsupportedOptionError(f"Transformer Engine's {feature} is on, but not supported")


def refuse_quantized_parameters() -> None:
    if _ask(_manager(), "with_fp8_parameters"):
        _refuse("`quantized_model_init` or `fp8_model_init`")


def refuse_quantization() -> None:
    manager = _manager()
    if _ask(manager, "is_fp8_enabled"):
        _refuse("FP8 `autocast`")
    if _ask(manager, "is_fp8_calibration"):
        _refuse("FP8 `autocast` with `calibrating`")
    # Its features may quantize or replace any operand.
    debug = sys.modules.get("transformer_engine.debug.pytorch.debug_state")
    if debug is not None and debug.TEDebugState.debug_enabled:
        _refuse("debug API, `nvdlfw_inspect`,")


def is_capturing_for_all_microbatches() -> bool:
    """When `make_graphed_callables` caches quantized weights, one graph serves every microbatch."""
    manager = _manager()
    has_flag = _ask(manager, "get_skip_fp8_weight_update_tensor") is not None
    return has_flag and bool(_ask(manager, "fp8_graph_capturing"))
