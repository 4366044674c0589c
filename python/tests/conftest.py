import os

import pytest
import torch


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        # A job that names the GPU backend must not pass without one.
        assert os.environ.get("GROUPMM_BACKEND", "").lower() not in ("cuda", "cutlass")
        pytest.skip("it needs a GPU")
    return "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "cuda" else "cpu"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
