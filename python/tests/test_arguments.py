"""Signatures, arguments that must not be ignored, and sequences that are too long to walk."""

import subprocess
import sys
from pathlib import Path

import pytest
import reference
import torch
from calls import layout_beside
from forms import SIZES
from reference import assert_exact, ends, integers

from groupmm.compat.blocksparse import matmul
from groupmm.torch import explain, grouped_mm, sdd, segment_mm


def test_the_arguments_of_pytorch_have_their_places_and_names(device):
    x, w, bias = (integers(*shape, device=device) for shape in [(30, 16), (3, 16, 8), (3, 8)])
    offs = ends(SIZES, device)
    found = grouped_mm(x, w, offs, bias, torch.float32)
    assert found.dtype == torch.float32
    assert_exact(found, reference.rows(x, w, SIZES, bias))
    assert explain(x, w, offs, None, torch.float32) == explain(x, w, offs, out_dtype=torch.float32)
    for named in grouped_mm(input=x, mat2=w, offs=offs), grouped_mm(x, mat2=w, offs=offs):
        assert_exact(named, reference.rows(x, w, SIZES))
    with pytest.raises(TypeError, match="`mat_b` or `mat2`, not both"):
        grouped_mm(x, w, offs, mat2=w)


def test_a_flag_is_not_taken_for_the_device():
    with pytest.raises(TypeError, match="`device` is False"):
        matmul(torch.ones(1, 1, 1), 16, "sdd", False, True)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, alpha: segment_mm(x, x[None], [32], alpha=alpha),
        lambda x, alpha: grouped_mm(
            x.as_subclass(type("Other", (torch.Tensor,), {})), x[None], [32], alpha=alpha
        ),
        lambda x, alpha: sdd(x.to("meta"), x.to("meta"), layout_beside(x.to("meta")), alpha=alpha),
    ],
)
def test_an_operator_does_not_drop_the_gradient_of_alpha(call):
    with pytest.raises(TypeError, match="`alpha` must be a number, not a tensor"):
        call(torch.ones(32, 32, requires_grad=True), torch.ones((), requires_grad=True))


HUGE_SEQUENCES = """
import itertools, re, resource, signal, pytest, torch
from groupmm.compat import grouped_gemm, punica
from groupmm.torch import *

x, w, ids = torch.ones(8, 8), torch.ones(1, 8, 8), torch.zeros(8, 1, dtype=torch.int32)
takers = [
    lambda many: grouped_mm(x, w, many),
    lambda many: grouped_mm(x.to("meta"), w.to("meta"), sizes=many),
    lambda many: grouped_wgrad(x, x, many),
    lambda many: explain(x, w, many),
    lambda many: grouped_gemm.ops.gmm(x, w, many),
    lambda many: segment_mm(x, w, many),
    lambda many: segment_mm(x, w, ids=many),
    lambda many: segment_mm(x, w, [8], many),
    lambda many: segment_mm(x, w, [8], ranks=many),
    lambda many: segment_mm(x, w, [many]),
    lambda many: lora(x.clone(), x, w, w, [8], scales=many),
    lambda many: segment_mm(x, WeightPointers(many, (8, 8), (8, 1)), [8]),
    lambda many: punica.sgmv(x.clone(), x, [w.data_ptr()], many, 0),
    lambda many: BlockLayout(ids[0], ids[0], many, 16),
]
sequences = range(2**29), range(2**31), range(2**70), itertools.count()
calls = [lambda f=f, many=many: f(many) for f in takers for many in sequences]
tensors = [x] * 2**25
calls += [
    lambda: list_mm(tensors, tensors),
    lambda: grouped_mm(x, w, [8], tensors),
    lambda: grouped_wgrad(x, x, [8], out=tensors),
    lambda: moe(x, tensors, w, ids, x[:, :1]),
    lambda: segment_mm(x, tensors, [8]),
    lambda: lora(tensors, x, tensors, tensors, [8]),
    lambda: BlockLayout.from_mask(torch.ones(()).expand(2**20, 2**20), 16),
]
grouped_mm(x.to("meta"), w.to("meta"), [8])  # PyTorch imports much on the first such call
with open("/proc/self/status") as status:
    in_use = int(re.search(r"VmSize:\\s*(\\d+)", status.read())[1]) << 10
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**27,) * 2)
for index, call in enumerate(calls):
    print("call", index, flush=True)
    signal.setitimer(signal.ITIMER_VIRTUAL, 1)  # which ends the process
    with pytest.raises((TypeError, ValueError), match="`|limit"):
        call()
signal.setitimer(signal.ITIMER_VIRTUAL, 0)
"""


def test_a_huge_sequence_is_refused_before_it_is_walked_or_copied():
    command = [sys.executable, "-c", HUGE_SEQUENCES]
    subprocess.run(command, cwd=Path(__file__).parent, check=True, timeout=300)


def test_each_of_many_rows_may_have_a_listed_id():
    rows = 2**20 + 1
    x, w = torch.ones(rows, 1), torch.full((1, 1, 1), 2.0)
    assert segment_mm(x, w, ids=[0] * rows).sum() == 2 * rows
