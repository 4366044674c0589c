import os

import emulated_rocm
import pytest
import torch

from groupmm import _native

GPU_BACKENDS = ("cuda", "cutlass", "ck", "hip", "rocm")

# Inductor's cache outlives a run, and its key leaves out storage offsets and what our operators
# expand to. With it, a test may run code that was compiled for other inputs or another groupmm.
os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = "0"


def pytest_itemcollected(item):
    """`pytest -m gpu` runs the tests that need one."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if "gpu" in item.fixturenames or parameters.get("device") == "cuda":
        item.add_marker("gpu")


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        # A job that names a GPU backend must not pass without one.
        assert os.environ.get("GROUPMM_BACKEND", "").lower() not in GPU_BACKENDS
        pytest.skip("it needs a GPU")
    return "cuda"


@pytest.fixture
def rocm(monkeypatch):
    """The tensors of this test are CPU tensors to PyTorch, and ROCm ones to groupmm."""
    if not emulated_rocm.IS_AVAILABLE:
        pytest.skip("it needs ci/with-emulator.sh")
    return emulated_rocm.Presenter(monkeypatch)


@pytest.fixture(params=["cpu", "rocm" if emulated_rocm.IS_AVAILABLE else "cuda"])
def device(request):
    if request.param == "cuda":
        return request.getfixturevalue("gpu")
    if request.param == "rocm":
        request.getfixturevalue("rocm")
    return "cpu"


@pytest.fixture
def megatron():
    """The pinned release imports only with `jit.script`, and later ones need Python 3.12."""
    if not hasattr(torch.jit, "script"):
        pytest.skip("Megatron-Core 0.16.1 needs `torch.jit.script`, which this PyTorch lacks")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Launches:
    def __init__(self, is_grouped):
        self.is_grouped, self.gemms = is_grouped, []

    def assert_passes(self, passes, groups):
        assert len(self.gemms) == passes * (1 if self.is_grouped else groups)


@pytest.fixture(params=["1", "0"], ids=["grouped", "looped"])
def te_launches(request, monkeypatch):
    """Runs a test in both modes of the Transformer Engine layer, and records its GEMMs."""
    monkeypatch.setenv("NVTE_USE_CUTLASS_GROUPED_GEMM", request.param)
    launches, native = Launches(request.param == "1"), _native.multiply

    def multiply(call):
        if call.form != "column_sums":
            launches.gemms.append(call)
        return native(call)

    monkeypatch.setattr(_native, "multiply", multiply)
    return launches
