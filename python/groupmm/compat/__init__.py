"""The interfaces of other libraries, on groupmm: `grouped_gemm` and `transformer_engine`."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name in ("grouped_gemm", "transformer_engine"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
