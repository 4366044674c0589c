"""Has `from_pretrained` take the quantizers that keep experts packed.

transformers picks a quantizer by a checkpoint's method alone, so the function that does so is
wrapped. Only a checkpoint that needs those quantizers imports them, or depends on their hooks.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ._experts_selection import NAME, is_requested

_METHODS = "mxfp4", "compressed-tensors", "fp8", "mxfp8", NAME
# The methods of a quantizer that ours extend, with the parameters that they rely on.
_HOOKS = {
    "preprocess_model": ("model", "dtype"),
    "update_weight_conversions": ("weight_conversions", "model"),
    "update_parallel_plan": ("model", "plan"),
    "postprocess_model": ("model",),
    "get_state_dict_and_metadata": ("model",),
    "get_modules_to_not_convert": ("model",),
    "_process_model_before_weight_loading": ("model",),
    "_process_model_after_weight_loading": ("model",),
}


def _changed(what: object) -> RuntimeError:
    version = importlib.import_module("transformers").__version__
    return RuntimeError(
        f"groupmm cannot keep experts packed with transformers {version}, where a hook has "
        f"changed: {what}. Use transformers 5.27, or a `quantization_config` with `dequantize=True`"
    )


def _require(owner: Any, name: str, parameters: tuple[str, ...]) -> None:
    function = getattr(owner, name, None)
    if function is None or not set(parameters) <= inspect.signature(function).parameters.keys():
        raise _changed(f"`{name}` must take {', '.join(parameters)}")


def quantizers() -> ModuleType:
    from transformers.quantizers.base import HfQuantizer

    for name, parameters in _HOOKS.items():
        _require(HfQuantizer, name, parameters)
    try:
        return importlib.import_module("._experts_quantizers", __package__)
    except (AttributeError, ImportError) as error:
        raise _changed(error) from error


def _option(config: Any, name: str) -> Any:
    return config.get(name) if isinstance(config, dict) else getattr(config, name, None)


def _stored_config(config: Any) -> Any:
    """The checkpoint's quantization config, if its experts may be kept packed."""
    stored = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(decoder=True), "quantization_config", None
    )
    method = _option(stored, "quant_method")
    return stored if method == NAME or (method in _METHODS and is_requested(config)) else None


def _choosing(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def get_hf_quantizer(config: Any, given: Any, *arguments: Any, **keywords: Any) -> Any:
        method = _option(stored := _stored_config(config), "quant_method")
        if stored is None or (method != NAME and _option(given, "dequantize")):
            return original(config, given, *arguments, **keywords)
        named = inspect.signature(original).bind(config, given, *arguments, **keywords).arguments
        if "device_map" not in named:
            raise _changed("`get_hf_quantizer` must take device_map")
        if (quantizer := quantizers().quantizer_for(config, method, stored, given)) is None:
            return original(config, given, *arguments, **keywords)
        quantizer.validate_environment(device_map=named["device_map"])
        quantizer.is_chosen_by_groupmm = True
        return quantizer, config, named["device_map"]

    return get_hf_quantizer


def _noticing_others(preprocess: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(preprocess)
    def preprocess_model(self: Any, model: Any, *arguments: Any, **keywords: Any) -> Any:
        is_packed = self.pre_quantized and not _option(self.quantization_config, "dequantize")
        is_other = is_packed and not hasattr(self, "is_chosen_by_groupmm")
        if is_other and _stored_config(model.config) is not None:
            raise _changed("`from_pretrained` must call `modeling_utils.get_hf_quantizer`")
        return preprocess(self, model, *arguments, **keywords)

    return preprocess_model


@functools.cache
def keep_experts_packed() -> None:
    """From now on, in each checkpoint that is loaded for groupmm."""
    from transformers import modeling_utils
    from transformers.quantizers.base import HfQuantizer

    loader: Any = modeling_utils
    quantizer: Any = HfQuantizer
    if hasattr(loader, "get_hf_quantizer"):
        loader.get_hf_quantizer = _choosing(loader.get_hf_quantizer)
    quantizer.preprocess_model = _noticing_others(quantizer.preprocess_model)
