"""How the scripts of bench/ read a workloads file."""

import runpy
from pathlib import Path

import pytest

read = runpy.run_path(str(Path(__file__).parents[2] / "bench/workloads.py"))["read"]


def read_with(more, folder, dtype):
    path = folder / "w.json"
    path.write_text(f'[{{"name": "a", "suite": "train", "k": 8, "n": 4, "sizes": [1]{more}}}]')
    return read(path, "train", dtype)


@pytest.mark.parametrize("more", ["", ', "dtype": "f16"', ', "note": "", "_by": 1'])
def test_a_workload_is_timed_in_its_own_type(more, tmp_path):
    assert [workload["n"] for workload in read_with(more, tmp_path, "f16")] == [4]


@pytest.mark.parametrize(
    ("more", "cause"),
    [(', "dtype": "f16"', "`dtype` of f16"), (', "bias": 1', "`bias`"), (', "k": 9', "`k` twice")],
)
def test_what_a_script_would_ignore_is_refused(more, cause, tmp_path):
    with pytest.raises(SystemExit, match=cause):
        read_with(more, tmp_path, "bf16")
