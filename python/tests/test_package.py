import json
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

import groupmm

ROOT = Path(__file__).parents[2]


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_wheel_installs_the_command():
    command = Path(sysconfig.get_path("scripts"), "groupmm")
    assert json.loads(output_of(command, "devices", "--json")) == groupmm.devices()
    assert groupmm.__version__ in output_of(command, "--version")
    assert subprocess.run([command, "run", "missing", "-o", "out"], check=False).returncode == 1


def test_pytorch_is_imported_on_demand():
    script = "import sys, groupmm; print('torch' in sys.modules, groupmm.torch.list_mm([], []))"
    assert output_of(sys.executable, "-c", script) == "False []\n"


def test_devices_are_named_as_in_pytorch(device):
    for name in device, torch.device(device), torch.empty(0, device=device).device, None:
        groupmm.init(name)
        groupmm.check_device(name)
    with pytest.raises(ValueError, match="tpu"):
        groupmm.init("tpu")
    with pytest.raises((ValueError, RuntimeError), match=r"CUDA|HIP"):
        groupmm.init(99)


def test_the_wheel_and_the_script_pin_one_toolchain():
    def pins(path):
        return re.findall(r"(?:nvidia|amd)-[\w-]+==[\w.]+", (ROOT / path).read_text())

    fetched = pins("ci/cuda-toolchain.txt") + pins("ci/ck_tile-toolchain.txt")
    assert pins("pyproject.toml") == fetched != []


def test_a_forked_child_can_use_the_cpu():
    script = """
import os, signal, torch, groupmm.torch
ones = torch.ones(4, 8, 8)
groupmm.torch.grouped_mm(ones, ones)
if os.fork() == 0:
    signal.alarm(30)
    os._exit(int(groupmm.torch.grouped_mm(ones, ones)[3, 7, 7]))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert output_of(sys.executable, "-c", script) == "8\n"
