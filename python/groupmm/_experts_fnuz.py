"""Holds block FP8 experts in FNUZ where the matrix cores take only that, and saves them in OCP.

FNUZ has no sign for a zero or a NaN, so the places of the negative ones are kept on the host.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from . import ArgumentValueError
from ._experts_weights import projections
from ._pytorch import PLAIN
from .torch import fp8_to_fnuz

_OCP, _FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def tuned_fp8_type(device: torch.device) -> torch.dtype | None:
    """The type for which the device has tuned kernels that quantise the activations too."""
    if device.type != "cuda":
        return None
    if not torch.version.hip:
        return _OCP if torch.cuda.get_device_capability(device)[0] == 9 else None
    architecture = torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0]
    return {"gfx942": _FNUZ, "gfx950": _OCP}.get(architecture)


def _lost_signs(weights: Tensor) -> Tensor:
    codes = weights.detach().view(torch.uint8).flatten()
    return ((codes == 0x80) | (codes == 0xFF)).nonzero().flatten().cpu()


def _convert_loaded(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """PyTorch would convert the codes' values, of which half are out of FNUZ's range."""
    for name in module.fnuz_signs:
        keys = prefix + name, f"{prefix}{name}_scale_inv"
        weights, scales = map(state.get, keys)
        if weights is None or scales is None:
            if weights is not scales:
                raise ArgumentValueError("{} and {} must be loaded together", *keys)
        elif weights.dtype == _OCP:
            state.update(zip(keys, fp8_to_fnuz(weights, scales), strict=True))
            module.fnuz_signs[name] = _lost_signs(weights)


def convert(module: Any) -> None:
    """If that suits its device, and is exact. Sharded and offloaded experts are left alone."""
    keys = {name: (name, f"{name}_scale_inv") for name in projections(module)}
    given = {name: [getattr(module, key, None) for key in pair] for name, pair in keys.items()}
    for weights, scales in given.values():
        if weights is None or scales is None or type(weights) not in PLAIN:
            return
        if weights.dtype != _OCP or tuned_fp8_type(weights.device) != _FNUZ:
            return
    with contextlib.suppress(ArgumentValueError):  # a scale would overflow
        converted = {name: fp8_to_fnuz(*pair) for name, pair in given.items()}  # type: ignore[arg-type]
        module.fnuz_signs = {name: _lost_signs(getattr(module, name)) for name in keys}
        for name, pair in keys.items():
            for key, tensor in zip(pair, converted[name], strict=True):
                setattr(module, key, nn.Parameter(tensor, requires_grad=False))
        module.register_load_state_dict_pre_hook(_convert_loaded)


def _halved(scales: Tensor) -> Tensor:
    if scales.itemsize > 1:
        return torch.where(scales.isnan(), scales, scales / 2)
    exponents = scales.view(torch.uint8)
    return torch.where(exponents == 255, exponents, exponents - 1).view(scales.dtype)


def restore(model: nn.Module, state: dict[str, Tensor]) -> None:
    """Puts the checkpoint's own bytes in the model's `state`, as copies on the host."""
    for path, module in model.named_modules():
        for name, signs in vars(module).get("fnuz_signs", {}).items():
            key = f"{path}.{name}"
            given = state[key].view(torch.uint8).cpu()
            codes = given.flatten().masked_fill(given.flatten() == 0x80, 0x7F)
            # Other codes may have been loaded since.
            codes[signs[(codes[signs] == 0) | (codes[signs] == 0x7F)]] |= 0x80
            state[key] = codes.view(given.shape).view(_OCP)
            state[f"{key}_scale_inv"] = _halved(state[f"{key}_scale_inv"])
