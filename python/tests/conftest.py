import os

import emulated_rocm
import pytest
import torch

GPU_BACKENDS = ("cuda", "cutlass", "ck", "hip", "rocm")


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


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
