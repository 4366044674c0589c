"""Starts a program on several ranks of this machine."""

import subprocess
import sys


def run_on_ranks(ranks, *command):
    """Returns what they printed."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return subprocess.check_output([*torchrun, *options, *command], text=True, timeout=600)
