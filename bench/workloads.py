"""Read a workloads file, in the format that `groupmm bench` takes."""

import json
from pathlib import Path
from typing import Any

DEFAULT = Path(__file__).with_name("workloads.json")
KEYS = ["name", "suite", "k", "n", "sizes", "dtype"]
NOTES = ["comment", "description", "model", "note", "notes", "source"]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise SystemExit(f"a workload has `{repeated[0]}` twice")
    return dict(pairs)


def read(path: Path, suite: str, dtype: str, only: str = "") -> list[dict[str, Any]]:
    """Those of a suite whose name contains `only`, for a script that times them in `dtype`."""
    workloads = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    keys = [key for workload in workloads for key in workload if not key.startswith("_")]
    if unknown := [key for key in keys if key not in KEYS + NOTES]:
        raise SystemExit(f"{path}: a workload has `{unknown[0]}`, but the keys are {KEYS}")
    chosen = [w for w in workloads if w.get("suite") == suite and only in w["name"]]
    for workload in chosen:
        if (own := workload.get("dtype")) not in (None, dtype):
            raise SystemExit(
                f"{path}: {workload['name']} has a `dtype` of {own}, but this times only {dtype}"
            )
    return chosen
