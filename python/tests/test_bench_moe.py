"""bench/moe.py on small layers, with the CPU and a made-up clock in place of a GPU."""

import importlib
import json
from pathlib import Path

import pytest
import torch

SMALL = {
    "hidden": 256,
    "intermediate": 128,
    "experts": 4,
    "top_k": 2,
    "skew": 0.5,
    "tokens": [1, 9],
}


@pytest.fixture
def bench(monkeypatch):
    pytest.importorskip("numpy")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    module = importlib.import_module("moe")
    monkeypatch.setattr(module, "DEVICE", "cpu")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "CPU")
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 0)

    def clock(candidates, _):
        return {name: 10.0 * place for place, name in enumerate(candidates, 1)}

    monkeypatch.setattr(module.timing, "gpu_microseconds", clock)
    return module


def run(bench, folder, suite, activation, *options):
    layers, report = folder / "layers.json", folder / "report.json"
    layers.write_text(
        json.dumps([{"suite": suite, "name": "a", "activation": activation, **SMALL}])
    )
    bench.main([suite, "--layers", str(layers), "--json", str(report), *options])
    return json.loads(report.read_text())["rows"]


@pytest.mark.parametrize("activation", ["swiglu", "gpt_oss"])
@pytest.mark.parametrize(("suite", "cases"), [("bf16", 2), ("fp8", 2), ("training", 4)])
def test_groupmm_passes_the_check(bench, tmp_path, suite, cases, activation):
    rows = run(bench, tmp_path, suite, activation, "--peers", "--under", "A=1 B=2")
    assert [list(row["us"]) for row in rows] == [["groupmm", "A=1 B=2"]] * cases


@pytest.mark.parametrize(
    ("suite", "bits"), [("mxfp4", 4.25), ("nvfp4", 4.5), ("int4", 4.125), ("fp8-weights", 8)]
)
def test_quantised_weights_are_timed_beside_a_plain_read(bench, tmp_path, capsys, suite, bits):
    one_token, _ = run(bench, tmp_path, suite, "gpt_oss", "--peers")
    weights = SMALL["top_k"] * 3 * SMALL["hidden"] * SMALL["intermediate"]
    assert one_token["live_bytes"] == pytest.approx(weights * bits / 8, rel=0.05)
    assert "200% of read" in capsys.readouterr().out


@pytest.mark.parametrize(("suite", "activation"), [("bf16", "gpt_oss"), ("training", "swiglu")])
def test_a_peer_is_checked_and_compared(bench, tmp_path, capsys, suite, activation):
    pytest.importorskip("transformers")
    if not hasattr(torch.nn.functional, "grouped_mm"):
        pytest.skip("this PyTorch has no grouped GEMM for the CPU")
    run(bench, tmp_path, suite, activation, "--peers", "transformers", "--tokens", "5")
    assert "at worst 2.000x (a x 5)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("suite", "activation"), [("fp8", "swiglu"), ("mxfp4", "gpt_oss"), ("training", "swiglu")]
)
def test_pytorch_s_layers_pass_the_check(bench, tmp_path, suite, activation):
    peers = ["torch-loop", *["torch-grouped-mm"] * hasattr(torch.nn.functional, "grouped_mm")]
    for row in run(bench, tmp_path, suite, activation, "--peers", *peers, "--tokens", "5"):
        assert set(peers) < row["us"].keys()


@pytest.mark.parametrize("clock", ["wall", "process"])
def test_the_cpu_needs_no_gpu_s_clock(bench, tmp_path, monkeypatch, clock):
    monkeypatch.undo()
    options = "--cpu", clock, "--rounds", "1", "--tokens", "5", "--peers", "torch-loop"
    rows = run(bench, tmp_path, "training", "swiglu", *options)
    assert [list(row["us"]) for row in rows] == [["groupmm", "torch-loop"]] * 2


def test_a_wrong_gradient_is_not_timed(bench, tmp_path, monkeypatch):
    def wrong(case):
        return lambda: bench.ours(case)() + (case.x - case.x.detach())

    monkeypatch.setitem(bench.moe_peers.PEERS, "wrong", wrong)
    with pytest.raises(SystemExit, match="wrong"):
        run(bench, tmp_path, "training", "swiglu", "--peers", "wrong", "--tokens", "5")
    forward, backward = json.loads((tmp_path / "report.json").read_text())["rows"]
    assert "wrong" in forward["us"]
    assert "wrong" not in backward["us"]
    assert "dx is wrong" in backward["failures"]["wrong"]


def test_every_suite_has_layers(bench):
    shapes = bench.moe_cases.read(bench.moe_cases.DEFAULT)
    assert {shape.suite for shape in shapes} == set(bench.moe_cases.SUITES)
