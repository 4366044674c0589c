"""Errors hold their operands as data, which wrappers rename."""

import pickle

import pytest
import torch

import groupmm
from groupmm import ArgumentError, rename_operands
from groupmm.compat import grouped_gemm
from groupmm.torch import grouped_mm, moe, segment_mm

X, W, IDS = torch.ones(4, 8), torch.ones(2, 8, 8), torch.zeros(4, 1, dtype=torch.int32)


def error_of(call, **names):
    with pytest.raises(ArgumentError) as caught, rename_operands(**names):
        call()
    return caught.value


# From the core, the binding and Python.
@pytest.mark.parametrize(
    ("call", "kinds", "operands"),
    [
        (lambda: grouped_mm(X, W, sizes=[4, -1]), [ValueError], ("sizes",)),
        (lambda: grouped_mm(X, W.half(), [2, 4]), [TypeError], ("mat_b", "mat_a")),
        (lambda: grouped_mm(X, [W[0], 3], [2, 4]), [TypeError], ("mat_b",)),
        (lambda: segment_mm(X, W, [2, 4], rank_dim="m"), [ValueError], ("rank_dim",)),
        (
            lambda: grouped_mm(X.clone().requires_grad_(), W, [2, 4], out=X.clone()),
            [groupmm.NotDifferentiableError, ValueError, RuntimeError],
            ("out", "out"),
        ),
    ],
)
def test_an_error_has_its_operands_and_pickles(call, kinds, operands):
    error = error_of(call)
    assert all(isinstance(error, kind) for kind in kinds)
    assert error.operands == operands
    renamed = error_of(call, **{name: f"op({name})" for name in operands})
    for found in renamed, pickle.loads(pickle.dumps(renamed)):
        assert type(found) is type(error)
        assert found.operands == tuple(f"op({name})" for name in operands)
        assert found.parts[::2] == error.parts[::2]
        assert str(found) == "".join(found.parts)


def test_names_are_swapped_at_once_and_wrappers_nest():
    error = error_of(lambda: grouped_gemm.ops.gmm(X, W.half(), [2, 2]), a="b", b="a")
    assert str(error).startswith("`a` is f16, but it must match `b`")


@pytest.mark.parametrize(
    "call",
    [
        lambda text: moe(X, W, W, IDS, X[:, :1], activation=text),
        lambda text: moe(X, W, W, IDS, X[:, :1], activation=text, gate_limit=1.0),
        lambda text: segment_mm(X, W, [2, 4], rank_dim=text),
        lambda text: grouped_mm(type(text, (), {})(), W, [2, 4]),
        lambda text: groupmm.init(text),
    ],
)
def test_the_text_of_a_user_is_not_renamed(call):
    error = error_of(lambda: call("`x` {}"), x="other")
    assert "`x` {}" in str(error)
    assert "other" not in error.operands


@pytest.mark.parametrize("variable", ["GROUPMM_KERNEL", "GROUPMM_BACKEND"])
def test_the_value_of_a_variable_is_not_renamed(monkeypatch, variable):
    monkeypatch.setenv(variable, "a")
    error = error_of(lambda: grouped_mm(X, W, [2, 4]))
    assert "`a`" in str(error)
    assert error.operands == ()
