"""Meta and fake tensors are checked as real ones are."""

import contextlib

import pytest
import torch
from calls import CALLS
from torch._subclasses import FakeTensorMode

from groupmm.torch import (
    BlockLayout,
    WeightPointers,
    dsd,
    grouped_mm,
    grouped_wgrad,
    lora,
    moe,
    quantize_fp8,
    sdd,
    segment_mm,
)


@pytest.fixture(params=["meta", "fake"])
def without_memory(request):
    """A context in which new tensors have none."""
    return lambda: torch.device("meta") if request.param == "meta" else FakeTensorMode()


def corrupted(leaves):
    """Each tensor in turn gets another length, rank or type."""
    changes = [lambda x: x[..., 1:], lambda x: x[1:], lambda x: x[0], torch.Tensor.half]
    for place in range(len(leaves)):
        for change in [*changes, torch.Tensor.double]:
            yield lambda xs, p=place, c=change: [c(x) if i == p else x for i, x in enumerate(xs)]


def outcome(call, *arguments):
    try:
        result = call(*arguments)
    except (TypeError, ValueError) as error:
        return type(error), str(error)
    except (IndexError, RuntimeError):  # from the test's own use of PyTorch
        return None
    return result.shape, result.dtype


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_every_call_has_the_same_outcome(without_memory, name, trains):
    case = CALLS[name]

    def call(change):
        leaves = [torch.zeros(s, dtype=torch.bfloat16, requires_grad=trains) for s in case.shapes]
        tables = [torch.zeros(shape, dtype=dtype) for shape, dtype in descriptions]
        return case.function(*change(leaves + tables))

    descriptions = [(table.shape, table.dtype) for table in case.values("cpu")]
    for change in list, *corrupted(case.shapes + case.tables):
        expected = outcome(call, change)
        with without_memory():
            assert outcome(call, change) == expected


def table(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def layout(starts=3):
    return BlockLayout(table(starts), table(0), (2, 2), 16)


# Given x [32, 32] and w [2, 32, 32].
REFUSALS = {
    "overlaps `mat_a`": lambda x, w: grouped_mm(x, w, table(2), out=x),
    "overlaps itself": lambda x, w: grouped_mm(x, w, table(2), out=x[0].clone().expand(32, 32)),
    "`max_sms` is 0": lambda x, w: grouped_wgrad(x, x, table(2), max_sms=0),
    "`max_sms` is 0,": lambda x, w: moe(
        x, w, w, table(32, 1), x[:, :1], activation="relu", max_sms=0
    ),
    "`y`.* overlaps `x`": lambda x, w: lora(x, x, w, w, table(2)),
    "32 columns, but `weights` has 8 rows": lambda x, w: segment_mm(
        x, WeightPointers(table(2).long(), (8, 8), (8, 1)), table(2)
    ),
    "inner dimensions": lambda x, w: sdd(x, x[:8], layout()),
    "the layout has 0 blocks": lambda x, w: dsd(w, x, layout()),
    "`row_starts` has 4 elements": lambda x, w: layout(4),
    "limit": lambda x, w: quantize_fp8(x[:1].expand(2**30 + 1, -1), scaling="row"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_outputs_options_and_layouts_are_checked(without_memory, message):
    for context in contextlib.nullcontext, without_memory:
        with context(), pytest.raises(ValueError, match=message):
            REFUSALS[message](torch.zeros(32, 32), torch.zeros(2, 32, 32))


def test_the_values_of_a_real_host_table_are_checked():
    x, w = torch.empty(2, 8, device="meta"), torch.empty(3, 8, 8, device="meta")
    with pytest.raises(ValueError, match=r"`ids\[1\]` is 3"):
        segment_mm(x, w, ids=[0, 3])


def test_a_forced_kernel_waits_for_the_real_device(monkeypatch):
    monkeypatch.setenv("GROUPMM_KERNEL", "one_of_a_gpu")
    assert grouped_mm(*torch.empty(2, 3, 8, 8, device="meta")).shape == (3, 8, 8)
