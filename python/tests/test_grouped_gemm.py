import subprocess
import sys

import pytest
import reference
import torch
from emulated_rocm import on_host
from forms import assert_same_gradients
from reference import assert_exact, integers

from groupmm.compat.grouped_gemm import backend, ops


@pytest.mark.parametrize("sizes", [[16, 0, 9], [0, 0, 0]])
@pytest.mark.parametrize("are_on_host", [False, True])
@pytest.mark.parametrize("trans_b", [False, True])
def test_the_differentiable_gemm(device, trans_b, are_on_host, sizes):
    shapes = (sum(sizes), 16), (3, 8, 16) if trans_b else (3, 16, 8)
    leaves = [integers(*shape, device=device, grad=True) for shape in shapes]
    a, b = twins = [leaf.detach().double().requires_grad_() for leaf in leaves]
    counts = on_host(torch.tensor(sizes)) if are_on_host else torch.tensor(sizes, device=device)
    expected = reference.rows(a, b.mT if trans_b else b, sizes)
    assert_same_gradients(ops.gmm(*leaves, counts, trans_b), expected, leaves, twins)


def test_a_given_output_is_overwritten_but_for_its_tail(device):
    a, b = integers(30, 16, device=device, grad=True), integers(3, 8, 16, device=device)
    sizes, c = torch.tensor([5, 0, 19], device=device), a.new_full((30, 8), 7).requires_grad_()
    assert backend.gmm(a, b, sizes, trans_b=True, c=c) is c
    assert_exact(c[:24], reference.rows(a, b.mT, [5, 0, 19])[:24])
    assert (c[24:] == 7).all()

    stack = a.new_full((3, 16, 8), 7)
    backend.gmm(a, c, sizes, trans_a=True, c=stack)
    assert_exact(stack, reference.ragged_k(a.T, c, [5, 0, 19]))
    assert not backend.gmm(a, c, sizes, True).requires_grad


def test_errors_use_its_names(device):
    a, b, sizes = integers(8, 16, device=device), integers(2, 16, 4, device=device), [4, 4]
    for message, arguments in {
        "cannot both": (a, b, sizes, True, True),
        r"`b` has shape \[2, 16, 4\], but must be 2-D": (a, b, sizes, True),
        "`a` has 16 columns, but `b.mT` has 4 rows": (a, b, sizes, False, True),
        "`b` has 2 groups, but `batch_sizes` has 1": (a, b, [8]),
        "`c` has shape": (a, b, sizes, False, False, a.clone()),
    }.items():
        with pytest.raises(ValueError, match=message):
            backend.gmm(*arguments)


def test_install_stands_in_for_the_package():
    script = """
import sys, types, pytest, groupmm
ours = groupmm.compat.grouped_gemm
sys.modules["grouped_gemm"] = types.ModuleType("grouped_gemm")
pytest.raises(RuntimeError, ours.install).match("already imported")
del sys.modules["grouped_gemm"]
ours.install(), ours.install()
import grouped_gemm
from grouped_gemm.ops import gmm
assert grouped_gemm.backend is ours.backend and gmm is ours.ops.gmm
"""
    subprocess.run([sys.executable, "-c", script], check=True)
