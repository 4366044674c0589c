"""bench/hunt.py on the CPU, with its problems shrunk."""

import importlib
import json
import random
from collections import Counter
from pathlib import Path

import pytest
import torch


@pytest.fixture
def hunt(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    # It sets this for each problem.
    matmul = torch.backends.cuda.matmul
    was_allowed = matmul.allow_tf32
    yield importlib.import_module("hunt")
    matmul.allow_tf32 = was_allowed


def run(hunt, folder, suite, *options):
    report = folder / "report.json"
    quick = ["--device", "cpu", "--shrink", "64", "--rounds", "1", "--least-us", "0"]
    hunt.main([suite, *quick, "--json", str(report), *options])
    return json.loads(report.read_text())["results"][suite]


def test_every_cliff_is_checked_and_timed(hunt, tmp_path):
    rows = {row["name"]: row for row in run(hunt, tmp_path, "cliffs")}
    assert rows.keys() == hunt.CLIFFS.keys()
    assert {"groupmm", "loop", "aligned"} <= rows["odd-k"]["us"].keys()
    assert "aligned" not in rows["f32"]["us"]


def test_each_kind_has_an_equal_share_and_a_name_repeats_its_problem(hunt, tmp_path):
    count = ["--count", str(2 * len(hunt.KINDS))]
    rows = run(hunt, tmp_path, "drawn", *count)
    assert Counter(tuple(row["name"].split(".")[:2]) for row in rows) == dict.fromkeys(
        hunt.KINDS, 2
    )
    [again] = run(hunt, tmp_path, "drawn", *count, "--only", rows[-1]["name"])
    assert again["problem"] == rows[-1]["problem"]


def test_draws_vary_in_all_that_makes_an_input_awkward(hunt):
    rng = random.Random(0)
    problems = [hunt.draw(rng, "rows", "bf16") for _ in range(200)]
    assert len({problem.skew for problem in problems}) == 4
    assert len({problem.k % 8 for problem in problems}) == 8
    for field in "by_columns", "before", "after", "step":
        assert len({getattr(problem.a, field) for problem in problems}) > 1


def test_a_wrong_result_is_not_timed(hunt, tmp_path, monkeypatch):
    ours = importlib.import_module("hunt_cases").ours
    right = ours.grouped_mm
    monkeypatch.setattr(ours, "grouped_mm", lambda *given, **named: right(*given, **named) * 1.001)
    with pytest.raises(SystemExit, match=r"failed: f32$"):
        run(hunt, tmp_path, "cliffs", "--only", "f32")
    row = json.loads((tmp_path / "report.json").read_text())["results"]["cliffs"][0]
    assert "groupmm is wrong" in row["failure"]


def test_the_summary_counts_from_the_worst_on(hunt):
    def row(name, speed, **more):
        us = {"groupmm": 1.0, "loop": speed}
        return {"name": name, "problem": "", "us": us, "peer": "loop", "speed": speed, **more}

    rows = [row("a", 8, over_aligned=1.5), row("b", 0.5), row("c", 1, over_aligned=3), row("d", 4)]
    mean, shares, aligned, _, worst = hunt.summary([*rows, {"failure": ""}], 1)
    assert mean == "4 problems over PyTorch's best way: 2.000x (from 0.500 to 8.000)"
    assert shares == "1 are under 0.8x, and 75.0% reach 0.97x"
    assert aligned == "at most 3.00x the aligned time (c)"
    assert worst.split()[0] == "b"
