"""Print workloads of every suite that are drawn at random, for `compare.py`."""

import argparse
import json
import random
from collections import Counter
from typing import Any

# K and N of experts in public models.
EXPERTS = [
    (4096, 14336),
    (14336, 4096),
    (7168, 4096),
    (2048, 7168),
    (2880, 5760),
    (2880, 2880),
    (4096, 3072),
    (1536, 4096),
    (2048, 2048),
    (1024, 2048),
    (2048, 1536),
    (768, 2048),
]
HIDDEN, RANKS = [2048, 4096, 5120, 8192, 14336], [16, 32, 64, 128, 256]
MOST_WEIGHTS = 1 << 30


def routed(rng: random.Random, rows: int, groups: int, evenness: float) -> list[int]:
    shares = [rng.gammavariate(evenness, 1) for _ in range(groups)]
    owners = Counter(rng.choices(range(groups), shares, k=rows))
    return [owners[group] for group in range(groups)]


def draw(rng: random.Random, kind: str) -> dict[str, Any]:
    if kind == "experts":
        k, n = rng.choice(EXPERTS)
        groups = rng.choice([g for g in (8, 16, 32, 64, 128, 256) if g * k * n <= MOST_WEIGHTS])
        rows = rng.choice([1 << bits for bits in range(1, 14) if 1 << bits <= 32 * groups])
        suite, evenness = "decode", rng.choice([2, 8, 30])
    elif kind == "layer":
        k, n = rng.choice(EXPERTS)
        groups = rng.choice([g for g in (8, 16, 32, 64, 128) if g * k * n <= MOST_WEIGHTS])
        rows = groups * rng.choice([r for r in (256, 512, 1024, 2048) if groups * r <= 1 << 16])
        suite, evenness = "train", rng.choice([1, 2, 8])
    else:
        hidden, rank = rng.choice(HIDDEN), rng.choice(RANKS)
        k, n = (hidden, rank) if kind == "shrink" else (rank, hidden)
        groups, rows = 1 << rng.randint(2, 7), 1 << rng.randint(3, 12)
        suite, evenness = "lora", rng.choice([0.7, 2])
    name = f"{kind}.{k}x{n}.g{groups}.b{rows}"
    sizes = routed(rng, rows, groups, evenness)
    return {"suite": suite, "name": name, "k": k, "n": n, "sizes": sizes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--each", type=int, default=16, help="of each kind")
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    kinds = ["experts", "shrink", "expand", "layer"]
    print(json.dumps([draw(rng, kind) for kind in kinds for _ in range(arguments.each)]))


if __name__ == "__main__":
    main()
