"""The problems of `hunt.py`, as plain data: a named suite of awkward inputs, and drawn ones."""

import itertools
import math
import random
from dataclasses import dataclass, fields, replace

from random_workloads import routed

FORMS = ["rows", "columns", "wgrad", "batched", "list_mm", "segments", "lora", "moe", "dsd"]
# Only ragged rows take FP8, and `lora` has no `allow_tf32`.
KINDS = [
    *(
        kind
        for kind in itertools.product(FORMS, ["bf16", "f16", "f32", "tf32"])
        if kind != ("lora", "tf32")
    ),
    ("rows", "e4m3"),
]
# The share of the rows that one group takes, and how even the others are.
SKEWS = {"mild": (0.0, 30.0), "uneven": (0.0, 0.7), "hot": (0.9, 30.0), "one": (1.0, 30.0)}
TOP_K, SPARSE_BLOCK, DENSITY = 2, 64, 0.1
# So many elements are whole vectors in every type.
VECTOR = 16
MOST_MACS, MOST_ELEMENTS = 1 << 38, 1 << 28


@dataclass(frozen=True)
class Storage:
    """How a matrix lies in memory. Each number counts elements."""

    by_columns: bool = False
    before: int = 0  # each line, as in the view `x[:, 4:]`
    after: int = 0
    step: int = 1

    def __str__(self) -> str:
        parts = [f"{it.name}={getattr(self, it.name)}" for it in fields(self)[1:]]
        unusual = [part for part in parts if part not in ("before=0", "after=0", "step=1")]
        return ",".join(["columns" if self.by_columns else "rows", *unusual])


ROWS, COLUMNS = Storage(), Storage(by_columns=True)


@dataclass(frozen=True)
class Problem:
    """`rows` x `k` meets a `k` x `n` matrix for each group, whatever the form calls those.

    `n` is the rank of `lora` and the I of `moe`, whose results are `k` wide. The sparse operand of
    `dsd` is `rows` x `k`. In a batch, each group has `rows // groups`.
    """

    form: str
    dtype: str = "bf16"
    groups: int = 32
    rows: int = 32768
    k: int = 2048
    n: int = 2048
    skew: str = "mild"
    a: Storage = ROWS
    b: Storage = ROWS
    out: Storage = ROWS
    # The weights of ragged rows are a list, with one off by 4 bytes. A list gets a tiny product.
    has_odd_entry: bool = False
    seed: int = 0

    def __str__(self) -> str:
        shape = f"{self.groups} groups ({self.skew}), {self.rows} x {self.k} x {self.n}"
        odd = ", an odd entry" if self.has_odd_entry else ""
        return f"{self.form} {self.dtype}, {shape}, a {self.a}, b {self.b}, out {self.out}{odd}"

    def sizes(self) -> list[int]:
        rng, (share, evenness) = random.Random(self.seed), SKEWS[self.skew]
        hot = int(share * self.rows)
        sizes = routed(rng, self.rows - hot, self.groups, evenness)
        sizes[rng.randrange(self.groups)] += hot
        return sizes

    def aligned(self) -> "Problem":
        """The nearest problem in the same layouts that no tuned kernel finds awkward."""

        def whole(length: int) -> int:
            return max(round(length / VECTOR), 1) * VECTOR

        a, b, out = (Storage(it.by_columns) for it in (self.a, self.b, self.out))
        # FP8 weights are not usually stored any other way.
        a, b = (ROWS, COLUMNS) if self.dtype == "e4m3" else (a, b)
        are_rows_contiguous = a.by_columns or out.by_columns
        unit = self.groups if self.form == "batched" else 1
        rows = whole(self.rows // unit) * unit if are_rows_contiguous else self.rows
        k, n = whole(self.k), whole(self.n)
        return replace(self, rows=rows, k=k, n=n, a=a, b=b, out=out, has_odd_entry=False)

    def shrunk(self, factor: int) -> "Problem":
        """With each long dimension divided, and as far from a whole vector as it was."""

        def divided(length: int, unit: int = VECTOR) -> int:
            return min(max(length // unit // factor, 1) * unit + length % unit, length)

        groups = max(self.groups // factor**2, min(self.groups, 3))
        unit = SPARSE_BLOCK if self.form == "dsd" else VECTOR
        rows = divided(self.rows, unit)
        if self.form == "batched":
            rows = divided(self.rows // self.groups) * groups
        return replace(self, groups=groups, rows=rows, k=divided(self.k, unit), n=divided(self.n))


_FP8 = Problem("rows", "e4m3", b=COLUMNS)

# Each is one step off the tuned path.
CLIFFS = {
    "odd-k": Problem("rows", k=2052, b=COLUMNS),
    "odd-n": Problem("rows", n=2052),
    "shifted-view": Problem("rows", a=Storage(before=4), b=COLUMNS),
    "odd-wgrad": Problem("wgrad", n=2052),
    "one-shifted-weight": Problem("rows", b=COLUMNS, has_odd_entry=True),
    "one-tiny-product": Problem("list_mm", groups=16, k=4096, has_odd_entry=True),
    "odd-columns": Problem("columns", rows=32769, a=COLUMNS, b=COLUMNS, out=COLUMNS),
    "fp8-by-rows": replace(_FP8, b=ROWS),
    "fp8-odd-k": replace(_FP8, k=2056),
    "hot-wgrad": Problem("wgrad", groups=256, rows=1 << 20, k=256, n=256, skew="hot"),
    "one-live-group": Problem("rows", groups=1024, rows=16384, k=1024, n=1024, skew="one"),
    "long-batch": Problem("batched", groups=1, rows=16, k=65536, n=256),
    "tiny-batches": Problem("batched", groups=1 << 20, rows=4 << 20, k=8, n=8),
    "f32": Problem("rows", "f32"),
    "tf32": Problem("rows", "tf32"),
    "f32-segments": Problem("segments", "f32"),
    "odd-moe": Problem("moe", k=1028, b=COLUMNS),
    "odd-rank": Problem("lora", rows=16384, k=4096, n=12, b=COLUMNS),
    "odd-dsd": Problem("dsd", groups=1, rows=4096, k=4096, n=4100),
}


def _log_uniform(rng: random.Random, least: int, most: int) -> int:
    return round(math.exp(rng.uniform(math.log(least), math.log(most))))


def _length(rng: random.Random, least: int, most: int) -> int:
    unit = rng.choice([64, 64, 8, 1])
    return max(_log_uniform(rng, least, most) // unit, 1) * unit


def _storage(rng: random.Random, share_by_columns: float) -> Storage:
    storage = Storage(rng.random() < share_by_columns)
    changes = [{"before": rng.randint(1, 8)}, {"after": rng.randint(1, 64)}, {"step": 2}, {}]
    return replace(storage, **rng.choices(changes, [3, 3, 1, 17])[0])


def draw(rng: random.Random, form: str, dtype: str) -> Problem:
    """Most operands are stored as usual, and half of the dimensions are whole k-blocks."""
    while True:
        groups, rows = _log_uniform(rng, 1, 512), _length(rng, 64, 1 << 17)
        k, n = _length(rng, 16, 8192), _length(rng, *((4, 256) if form == "lora" else (16, 8192)))
        if form == "batched":
            groups = _log_uniform(rng, 1, 8192)
            rows = groups * _length(rng, 1, 4096)
        if form == "dsd":
            groups, rows, k = 1, *(SPARSE_BLOCK * _log_uniform(rng, 4, 128) for _ in range(2))
        macs = rows * k * n * (16 if dtype == "f32" else 1) * (3 if form == "moe" else 1)
        if macs <= MOST_MACS and max(rows * k, rows * n, groups * k * n) <= MOST_ELEMENTS:
            break
    usual = 0.9 if form == "columns" else 0.1
    a, b, out = _storage(rng, usual), _storage(rng, 0.5), _storage(rng, usual)
    has_odd_entry = form in ("rows", "list_mm") and dtype != "e4m3" and rng.random() < 0.15
    skew, seed = rng.choices(list(SKEWS), [4, 4, 1, 1])[0], rng.randrange(1 << 31)
    return Problem(form, dtype, groups, rows, k, n, skew, a, b, out, has_odd_entry, seed)
