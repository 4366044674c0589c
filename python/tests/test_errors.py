import pytest
import torch
from emulated_rocm import on_host
from reference import integers

from groupmm.torch import grouped_mm, grouped_wgrad, list_mm

SIZES = [16, 16]


def freed(tensor):
    copy = tensor.clone()
    view = copy[1:]
    copy.untyped_storage().resize_(0)
    return view


# Given x [32, 64], w [2, 64, 8] and out [32, 8]: the error, its message, and the call.
REFUSALS = [
    (
        ValueError,
        "64 columns, but `mat_b` has 8 rows; did you mean",
        lambda x, w, o: grouped_mm(x, w.mT, sizes=SIZES),
    ),
    (ValueError, "not both", lambda x, w, o: grouped_mm(x, w, [16, 32], sizes=SIZES, out=o)),
    (ValueError, "without `offs` or `sizes`", lambda x, w, o: grouped_mm(x, w, out=o)),
    (
        ValueError,
        "3-D and `mat_b` is 3-D",
        lambda x, w, o: grouped_mm(x.view(2, 16, 64), w, [16, 32]),
    ),
    (ValueError, "needs `offs` or `sizes`", lambda x, w, o: grouped_wgrad(x, x)),
    (
        ValueError,
        "`x` has 32 rows, but `dy` has 3",
        lambda x, w, o: grouped_wgrad(x, x[:3], sizes=[1]),
    ),
    (
        ValueError,
        "2 groups, but `sizes` has 3",
        lambda x, w, o: grouped_mm(x, w, sizes=[1, 2, 3], out=o),
    ),
    (ValueError, r"`sizes\[1\]` is -1", lambda x, w, o: grouped_mm(x, w, sizes=[4, -1], out=o)),
    (
        ValueError,
        r"`offs\[1\]` is 3 after 4",
        lambda x, w, o: grouped_mm(x, w, on_host(torch.tensor([4, 3])), out=o),
    ),
    (ValueError, "at 33, past the 32", lambda x, w, o: grouped_mm(x, w, sizes=[16, 17], out=o)),
    (ValueError, "64-bit integers", lambda x, w, o: grouped_mm(x, w, sizes=[1 << 70, 0], out=o)),
    (ValueError, "must be 1-D", lambda x, w, o: grouped_mm(x, w, torch.tensor([[16, 32]]), out=o)),
    (
        ValueError,
        r"\[32, 4\], but the result",
        lambda x, w, o: grouped_mm(x, w, sizes=SIZES, out=o[:, :4]),
    ),
    (ValueError, "overlaps `mat_a`", lambda x, w, o: grouped_mm(o, w[:, :8], sizes=SIZES, out=o)),
    (
        ValueError,
        "overlaps itself",
        lambda x, w, o: grouped_mm(x, w, sizes=SIZES, out=o[:1].expand(32, 8)),
    ),
    (
        ValueError,
        r"`out\[1\]` overlaps `out\[0\]`",
        lambda x, w, o: list_mm([x, x], [*w], out=[o, o]),
    ),
    (ValueError, "need `out`", lambda x, w, o: grouped_mm(x, w, sizes=SIZES, accumulate=True)),
    (ValueError, "`max_sms` is 0", lambda x, w, o: grouped_mm(x, w, sizes=SIZES, out=o, max_sms=0)),
    (
        ValueError,
        "`max_sms` must be",
        lambda x, w, o: grouped_mm(x, w, sizes=SIZES, out=o, max_sms=-1),
    ),
    (
        ValueError,
        "must be one row of 8",
        lambda x, w, o: grouped_mm(x, w, sizes=SIZES, bias=x[:2], out=o),
    ),
    (
        ValueError,
        r"`mat_b\[1\]` has shape",
        lambda x, w, o: grouped_mm(x, [w[0], w[1, :, :4]], sizes=SIZES),
    ),
    (ValueError, "on meta", lambda x, w, o: grouped_mm(x, w.to("meta"), sizes=SIZES, out=o)),
    (
        ValueError,
        r"2\^20",
        lambda x, w, o: grouped_mm(x, w[:1].expand(2**20 + 1, -1, -1), sizes=SIZES),
    ),
    (ValueError, r"2\^20", lambda x, w, o: grouped_mm(x, [w[0]] * (2**20 + 1), sizes=SIZES)),
    (ValueError, r"2\^30", lambda x, w, o: grouped_mm(x[:1].expand(2**30 + 1, -1), w, sizes=SIZES)),
    (ValueError, "negated", lambda x, w, o: grouped_mm(x, w, sizes=SIZES, out=torch._neg_view(o))),
    (
        TypeError,
        "`mat_b` is f16, but it must match `mat_a`",
        lambda x, w, o: grouped_mm(x, w.half(), sizes=SIZES),
    ),
    (
        TypeError,
        "`mat_a` is torch.float64",
        lambda x, w, o: grouped_mm(x.double(), w.double(), sizes=SIZES),
    ),
    (
        TypeError,
        "`offs` is f32",
        lambda x, w, o: grouped_mm(x, w, torch.tensor([16.0, 32.0]), out=o),
    ),
    (TypeError, "`sizes` must be", lambda x, w, o: grouped_mm(x, w, sizes=[1.5, 2.0], out=o)),
    (
        TypeError,
        "`out_dtype` is f16",
        lambda x, w, o: grouped_mm(x, w, sizes=SIZES, out_dtype=torch.float16),
    ),
    (
        TypeError,
        "`out_dtype` is f32",
        lambda x, w, o: grouped_mm(x, w, sizes=SIZES, out=o, out_dtype=torch.float32),
    ),
    (
        TypeError,
        r"`mat_b\[1\]` is a NoneType",
        lambda x, w, o: grouped_mm(x, [w[0], None], sizes=SIZES),
    ),
    (TypeError, "not a tensor", lambda x, w, o: grouped_mm(x, w, sizes=SIZES, alpha=x[0, 0])),
    (TypeError, "`out` is f16", lambda x, w, o: grouped_mm(x, w, sizes=SIZES, out=o.half())),
    (ValueError, r"`mats_a\[0\]` has 64 columns", lambda x, w, o: list_mm([x], [o])),
    (ValueError, "null address", lambda x, w, o: grouped_mm(freed(x), w, sizes=[1, 1])),
    (
        ValueError,
        "`out` overlaps itself",
        lambda x, w, o: list_mm([x, x], [w[0, :, :4]] * 2, out=[o[:, :4], o[:, 3:7]]),
    ),
    (TypeError, "must be lists", lambda x, w, o: list_mm(x, w)),
    (
        TypeError,
        "`alpha` must be a number",
        lambda x, w, o: grouped_mm(x, w, sizes=SIZES, alpha="2", out=o),
    ),
    (TypeError, "dense tensor", lambda x, w, o: grouped_mm(x.to_sparse(), w, sizes=SIZES, out=o)),
]


@pytest.mark.parametrize(("error", "message", "call"), REFUSALS, ids=[row[1] for row in REFUSALS])
def test_bad_arguments_are_named_before_any_write(device, error, message, call):
    x, w = integers(32, 64, device=device), integers(2, 64, 8, device=device)
    out = x.new_full((32, 8), 9)
    with pytest.raises(error, match=message):
        call(x, w, out)
    assert (out == 9).all()


@pytest.mark.parametrize(
    ("variable", "message"),
    [
        ("GROUPMM_KERNEL", "names `nonsense`, but the kernels of"),
        ("GROUPMM_BACKEND", "is `nonsense`"),
    ],
)
def test_bad_settings_are_named(device, monkeypatch, variable, message):
    monkeypatch.setenv(variable, "nonsense")
    with pytest.raises(ValueError, match=message):
        grouped_mm(integers(2, 3, 4, device=device), integers(2, 4, 5, device=device))
