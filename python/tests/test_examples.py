"""The examples in the docs and in examples/, each in a process of its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ranks import run_on_ranks

ROOT = Path(__file__).parents[2]


def python(*arguments):
    return subprocess.check_output([sys.executable, *arguments], text=True, timeout=600)


def script_in(page):
    [script] = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return script


def test_the_readme():
    assert python("-c", script_in("README.md")).startswith("torch.Size([512, 256])")


@pytest.mark.parametrize(
    "page",
    sorted({path.stem for path in ROOT.glob("docs/moving/*.md")} - {"c"}),
)
def test_the_pages_on_moving(page):
    script = script_in(f"docs/moving/{page}.md")
    assert "\nassert " in script
    python("-c", script)


@pytest.mark.parametrize(
    "page", ["serving", "adapters", "experts", "quantized", "frameworks", "sparse", "python"]
)
def test_the_other_pages(page):
    python("-c", script_in(f"docs/{page}.md"))


def test_training_matches_a_plain_loop():
    lines = python(ROOT / "examples/train_moe.py").splitlines()
    first, last = (float(line.split()[2]) for line in (lines[1], lines[-2]))
    assert last < 0.9 * first
    assert ("graph" in lines[0]) == torch.cuda.is_available()


def test_serving_matches_merged_weights():
    how = "replayed" if torch.cuda.is_available() else "eager"
    assert python(ROOT / "examples/serve_lora.py").count(f"merged weights, {how}") == 2


def test_sparse_attention_matches_masked_dense_attention():
    assert python(ROOT / "examples/sparse_attention.py").count("matches dense attention") == 4


@pytest.mark.usefixtures("megatron")
def test_megatron_matches_its_sequential_experts():
    assert "8 updated parameters match" in python(ROOT / "examples/megatron_experts.py")


def test_expert_parallel_training():
    ranks = min(torch.cuda.device_count(), 2) or 2
    output = run_on_ranks(ranks, ROOT / "examples/expert_parallel.py")
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    first, last = map(float, re.findall(rf"{backend}, step \d+: loss (\S+)", output))
    assert last < 0.5 * first
