"""Grouped GEMM: many matrix products of different sizes in one launch.

The GEMMs are in `groupmm.torch` and `groupmm.jax`. Importing this package creates no GPU context.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import json
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, TypedDict

from . import _native
from ._errors import (
    ArgumentError,
    ArgumentTypeError,
    ArgumentValueError,
    NotDifferentiableError,
    UnsupportedOptionError,
    rename_operands,
)

if TYPE_CHECKING:
    from torch import device as TorchDevice

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "ArgumentValueError",
    "BackendInfo",
    "DeviceInfo",
    "NotDifferentiableError",
    "UnsupportedOptionError",
    "__version__",
    "check_device",
    "devices",
    "init",
    "rename_operands",
]
__version__ = _native.VERSION


class DeviceInfo(TypedDict):
    """One device. `unusable` is None, or says why this build cannot serve it.

    `profile` is None, or the file from `groupmm tune` by which its kernels are chosen.
    """

    device: str
    name: str
    architecture: str
    sms: int
    memory_bytes: int | None
    profile: str | None
    unusable: str | None


class BackendInfo(TypedDict):
    """One backend. `reason` is None, or says why it is unavailable and what to install."""

    backend: str
    runtime: str
    available: bool
    reason: str | None
    devices: list[DeviceInfo]


def devices() -> list[BackendInfo]:
    """Every backend with its devices, in order of preference, as `groupmm devices --json`."""
    backends: list[BackendInfo] = json.loads(_native.devices_json())
    return backends


def init(device: TorchDevice | str | int | None = None) -> None:
    """Load the device's kernels now, instead of in the first call. It is never required.

    A GPU without an index is PyTorch's current one. So is None, once PyTorch uses a GPU; until
    then it is the device that `GROUPMM_BACKEND` picks.
    """
    _native.init(_device_name(device))


def check_device(device: TorchDevice | str | int | None = None) -> None:
    """Wait for the device, and raise ValueError if a call since the last check had bad offsets.

    Sizes, offsets, ids and ranks on a GPU cannot be refused without a wait, so bad ones are clamped
    and set a flag. This reads and clears it. Without a check, bad sizes and offsets make the next
    eager call after their work raise once. `device` is as for `init`.
    """
    _native.check_device(_device_name(device))


def _device_name(device: TorchDevice | str | int | None) -> str | None:
    name = None if device is None else f"cuda:{device}" if isinstance(device, int) else str(device)
    pytorch = sys.modules.get("torch")
    if name in (None, "cuda") and pytorch and pytorch.cuda.is_initialized():
        name = f"cuda:{pytorch.cuda.current_device()}"
    # PyTorch for ROCm calls its GPUs `cuda` too.
    return name.replace("cuda", "hip") if name and pytorch and pytorch.version.hip else name


def _load_hip_runtime_of_pytorch() -> None:
    """PyTorch for ROCm brings its own, and its streams mean nothing to any other.

    The core takes the one that the process has, so that must be it even before `import torch`.
    """
    pytorch = None if "torch" in sys.modules else importlib.util.find_spec("torch")
    if pytorch and pytorch.origin:
        packages = Path(pytorch.origin).parents[1]
        for package in "torch", "_rocm_sdk_core":
            for runtime in (packages / package).glob("lib/libamdhip64.so*"):
                with contextlib.suppress(OSError):
                    ctypes.CDLL(str(runtime))


def __getattr__(name: str) -> ModuleType:
    if name in ("compat", "distributed", "jax", "torch", "transformers"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_load_hip_runtime_of_pytorch()
