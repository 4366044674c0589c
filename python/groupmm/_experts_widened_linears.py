"""The other layers of a compressed-tensors checkpoint, which are widened while the model runs."""

from typing import Any

import torch
from torch import Tensor, nn


def _having(status: str, model: nn.Module) -> dict[str, Any]:
    modules = model.named_modules()
    return {path: x for path, x in modules if getattr(x, "quantization_status", None) == status}


def leave_activations_plain(model: nn.Module) -> None:
    """compressed-tensors would round them without a gradient, and so cut off all layers below."""
    for module in _having("compressed", model).values():
        module.quantization_enabled = False


def widen(model: Any) -> None:
    from compressed_tensors.compressors import decompress_module

    for module in _having("compressed", model).values():
        if (codes := getattr(module, "weight_packed", None)) is not None:
            module.stored_codes = codes.data.cpu() if codes.dtype == torch.uint8 else None
        decompress_module(module)
        # FP4 becomes bf16, whatever the model's type is.
        if (
            weight := getattr(module, "weight", None)
        ) is not None and weight.dtype == torch.bfloat16:
            weight.data = weight.data.to(model.config.dtype)


def _compressed(module: Any, widened: dict[str, Tensor]) -> dict[str, Tensor] | None:
    """Its tensors as the checkpoint has them, unless its scales no longer give its weights."""
    from compressed_tensors.compressors import BaseCompressor

    scheme, weight = module.quantization_scheme, widened["weight"]
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    packed: dict[str, Tensor] = compressor.compress(widened, scheme)
    # Of all codes, only FP4's negative zero does not come back.
    if (codes := getattr(module, "stored_codes", None)) is not None:
        packed["weight_packed"] = codes.to(weight.device)
    is_same = compressor.decompress(packed, scheme)["weight"].to(weight.dtype).equal(weight)
    return packed if is_same else None


def state_to_save(model: nn.Module, config: Any) -> dict[str, Tensor]:
    """A layer that has changed stays widened, and `config` ignores it from then on.

    Its old scales would round away what it has learnt, or an adapter that was merged into it.
    """
    state, config.ignore = model.state_dict(), list(config.ignore or ())
    for path, module in _having("decompressed", model).items():
        if module.quantization_scheme.weights is None:
            continue
        names = [name for name, _ in module.named_parameters(recurse=False)]
        widened = {name: state.pop(f"{path}.{name}") for name in names}
        if path in config.ignore or (saved := _compressed(module, widened)) is None:
            saved = {name: widened[name] for name in ("weight", "bias") if name in widened}
            config.ignore += [] if path in config.ignore else [path]
        state |= {f"{path}.{name}": x for name, x in saved.items()}
    return state
