"""What is particular to PyTorch for ROCm, whose tensors `emulated_rocm` stands in for."""

import ctypes
import os
import subprocess
import sys

import pytest
import reference
import torch
from emulated_rocm import check, hip
from reference import assert_exact, ends, integers

import groupmm
from groupmm.torch import explain, grouped_mm

SIZES = [100, 0, 156]


@pytest.fixture
def layer(rocm):
    return integers(256, 64, device="cpu"), integers(3, 64, 128, device="cpu"), ends(SIZES, "cpu")


def test_cuda_tensors_get_the_kernels_of_their_runtime(layer):
    x, w, offs = layer
    architecture = groupmm.devices()[1]["devices"][0]["architecture"]
    assert explain(x, w, offs).kernel.startswith(f"{architecture}_bf16_rr")
    assert "K padded" in explain(x.repeat(32, 1)[:, :60], w[:, :60], offs).reason
    odd = explain(x[:8, :4], w[:1, :4, :8], [8])
    assert odd.is_fallback
    assert odd.reason.endswith("the left operand's contiguous dimension is not a multiple of 8")


def test_work_goes_on_the_tensors_device_and_its_current_stream(rocm, layer):
    x, w, offs = layer
    stream, current = ctypes.c_void_p(), ctypes.c_int(-1)
    check(hip.hipSetDevice(1))
    check(hip.hipStreamCreateWithFlags(ctypes.byref(stream), 1))
    check(hip.hipSetDevice(0))
    rocm.ordinal, rocm.stream = 1, stream.value
    assert_exact(grouped_mm(x, w, offs), reference.rows(x, w, SIZES))
    assert "on hip:1" in str(explain(x, w, offs))
    check(hip.hipGetDevice(ctypes.byref(current)))
    assert current.value == 0


@pytest.mark.parametrize("name", [0, "cuda", "cuda:0", torch.device("cuda", 0), "hip:0"])
def test_bad_offsets_are_reported_under_any_name_of_the_device(layer, name):
    x, w, offs = layer
    assert_exact(grouped_mm(x, w, offs.new_tensor([100, 50, 999])), reference.rows(x, w, SIZES))
    groupmm.check_device("cuda:1")
    with pytest.raises(ValueError, match=r"hip:0.*clamped"):
        groupmm.check_device(name)


def test_the_nvidia_backend_does_not_serve_them(layer, monkeypatch):
    monkeypatch.setenv("GROUPMM_BACKEND", "cuda")
    with pytest.raises(RuntimeError, match="the tensors are on hip:0"):
        grouped_mm(*layer)


def test_the_runtime_of_pytorch_wins_even_before_its_import(rocm, tmp_path):
    """This PyTorch's runtime is too old, so the reason shows that it was the one taken."""
    (tmp_path / "torch/lib").mkdir(parents=True)
    (tmp_path / "torch/__init__.py").touch()
    source = "int hipRuntimeGetVersion(int* version) { *version = 50400000; return 0; }"
    compiler = ["cc", "-shared", "-xc", "-", "-o", tmp_path / "torch/lib/libamdhip64.so"]
    subprocess.run(compiler, input=source, text=True, check=True)
    script = "import groupmm; print(groupmm.devices()[1]['reason'])"
    variables = {**os.environ, "PYTHONPATH": str(tmp_path)}
    assert b"HIP 5.4" in subprocess.check_output([sys.executable, "-c", script], env=variables)
