"""A program that an earlier release exported holds our operators, with their arguments by name."""

from pathlib import Path

import pytest
import torch

from groupmm.torch import moe

RECORDED = (Path(__file__).parents[2] / "api/operators.txt").read_text().splitlines()


@pytest.mark.parametrize("line", RECORDED, ids=lambda line: line.partition(":")[0])
def test_an_operator_keeps_its_arguments(line):
    name, _, arguments = line.partition(": ")
    schema = getattr(torch.ops.groupmm, name).default._schema
    assert [argument.name for argument in schema.arguments] == arguments.split()


def test_a_layer_takes_the_gate_options_that_were_recorded_for_any_activation():
    x, w, ids = torch.randn(4, 8), torch.randn(1, 8, 8), torch.zeros(4, 1, dtype=torch.int32)
    inputs, settings = [[x], [x[:, :1]], [w], [w], [], []], [1.0, *[False] * 3, *[None] * 3]
    gate = "relu", 1.702, 7.0
    y, _ = torch.ops.groupmm.moe(False, *inputs, ids, None, None, 0, *gate, None, *settings)
    assert torch.equal(y, moe(x, w, w, ids, x[:, :1], activation="relu"))


def test_the_bits_of_lists_keep_their_operands():
    """They are those of `a`, `b`, `bias` and `out`."""
    x, w, out = torch.ones(2, 4, 8), torch.ones(2, 8, 8), torch.zeros(2, 4, 8)
    rest = None, None, None, None, "grouped_mm", 0b1010, None, 1.0, *[False] * 3, *[None] * 3
    torch.ops.groupmm.multiply_into(list(out), [x], list(w), [w[:, 0]], *rest)
    assert (out == 9).all()
