import pytest
import reference
import torch
from reference import assert_exact, ends, integers

from groupmm.torch import explain, grouped_mm, grouped_wgrad, list_mm

SIZES = [16, 0, 40, 8]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_ranks_select_the_form_as_in_pytorch(device, dtype):
    x, w, dy = (
        integers(*shape, device=device, dtype=dtype) for shape in [(64, 32), (4, 48, 32), (64, 48)]
    )
    offs, batch = ends(SIZES, device), x.view(4, 16, 32)
    for arguments in [(x, w.mT, offs), (w, x.T, offs), (dy.T, x, offs), (batch, w.mT)]:
        found = grouped_mm(*arguments)
        assert found.is_contiguous()
        torch.testing.assert_close(found, torch._grouped_mm(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["offs", "sizes"])
@pytest.mark.parametrize("kind", ["list", "numpy", "host", "int32", "int64", "strided"])
def test_groups_come_in_any_container(device, name, kind):
    x, w = integers(70, 32, device=device), integers(4, 32, 24, device=device)
    values = torch.tensor(SIZES) if name == "sizes" else ends(SIZES, "cpu").long()
    groups = {
        "list": values.tolist(),
        "numpy": values.numpy(),
        "host": values,
        "int32": values.int().to(device),
        "int64": values.to(device),
        "strided": values.to(device).repeat_interleave(3)[::3],
    }[kind]
    assert_exact(grouped_mm(x, w, **{name: groups}), reference.rows(x, w, SIZES))


def test_sizes_flatten_leading_dimensions_of_any_strides(device):
    w = integers(4, 32, 24, device=device)
    for x in integers(4, 16, 32, device=device), integers(16, 4, 32, device=device).transpose(0, 1):
        assert_exact(grouped_mm(x, w, sizes=SIZES), reference.rows(x, w, SIZES))
    many = integers(*[2] * 12, 32, device=device).permute(*reversed(range(12)), 12)
    assert_exact(grouped_mm(many, w, sizes=SIZES), reference.rows(many, w, SIZES))


def test_broadcast_operands_are_read_in_place(device):
    x, w = (
        integers(1, 32, device=device).expand(64, -1),
        integers(32, 24, device=device).expand(4, -1, -1),
    )
    assert_exact(grouped_mm(x, w, sizes=SIZES), reference.rows(x, w, SIZES))
    assert_exact(grouped_mm(x.contiguous(), w, sizes=SIZES), reference.rows(x, w, SIZES))


def test_weights_and_bias_may_be_any_sequence(device):
    x, w, bias = (integers(*shape, device=device) for shape in [(64, 32), (4, 32, 24), (4, 24)])
    expected = reference.rows(x, w, SIZES, bias, alpha=0.5)
    for container in list, tuple, torch.nn.ParameterList:
        weights = container([entry.clone() for entry in w])
        assert_exact(
            grouped_mm(x, weights, sizes=SIZES, bias=container([*bias]), alpha=0.5), expected
        )


def test_list_mm_keeps_leading_dimensions(device):
    a = [
        integers(2, 8, 64, device=device),
        integers(3, 5, 16, device=device),
        integers(7, device=device),
    ]
    b = [
        integers(64, 8, device=device),
        integers(16, 3, device=device),
        integers(7, 2, device=device),
    ]
    for found, left, right in zip(list_mm(a, b, out_dtype=torch.float32), a, b, strict=True):
        assert found.dtype == torch.float32
        assert_exact(found, left.double() @ right.double())


def test_zero_groups(device):
    assert list_mm([], []) == list_mm([], [], bias=torch.empty(0, 8, requires_grad=True)) == []
    x, none = integers(5, 8, device=device), torch.empty(0, dtype=torch.int32, device=device)
    assert_exact(grouped_mm(x, x.new_empty(0, 8, 3), none), x.new_zeros(5, 3))
    assert grouped_mm(x[:0], [], sizes=[]).shape == (0, 0)
    assert grouped_wgrad(x, x, none).shape == (0, 8, 8)
    assert grouped_wgrad(x, x, sizes=[], out=[]) == []


@pytest.mark.parametrize("accumulate", [False, True])
def test_weight_gradients_go_into_separate_f32_tensors(device, accumulate):
    x, dy = integers(2, 8, 32, device=device), integers(2, 8, 24, device=device)
    grads = [torch.full((32, 24), 7.0, device=device) for _ in range(3)]
    returned = grouped_wgrad(
        x, dy, sizes=torch.tensor([8, 0, 8], device=device), out=grads, accumulate=accumulate
    )
    expected = reference.ragged_k(x.view(16, 32).T, dy.view(16, 24), [8, 0, 8]) + 7 * accumulate
    assert_exact(torch.stack(grads), expected)
    assert all(a is b and a._version > 0 for a, b in zip(returned, grads, strict=True))


def test_keep_tail_leaves_the_last_rows(device):
    x, w = integers(70, 32, device=device), integers(4, 32, 24, device=device)
    out = x.new_full((70, 24), 9)
    assert grouped_mm(x, w, sizes=SIZES, out=out, keep_tail=True) is out
    assert_exact(out[:64], reference.rows(x[:64], w, SIZES))
    assert (out[64:] == 9).all()


def test_output_may_interleave_with_its_input(device):
    both, w = integers(64, 64, device=device), integers(4, 32, 32, device=device)
    expected = reference.rows(both[:, :32], w, SIZES)
    assert_exact(grouped_mm(both[:, :32], w, sizes=SIZES, out=both[:, 32:]), expected)


def test_inference_mode_takes_out(device):
    with torch.inference_mode():
        x, w = integers(64, 32, device=device), integers(4, 32, 24, device=device)
        assert_exact(
            grouped_mm(x, w, sizes=SIZES, out=x.new_empty(64, 24)), reference.rows(x, w, SIZES)
        )


def test_explain_writes_nothing(device):
    x, w = integers(64, 32, device=device), integers(4, 32, 24, device=device)
    out = x.new_full((64, 24), 9)
    choice = explain(x, w, sizes=SIZES, out=out)
    assert "bf16" in choice.kernel
    assert choice.kernel in str(choice)
    assert not choice.is_fallback
    assert (out == 9).all()


def test_many_outputs_may_be_column_slices_of_one_tensor(device):
    x, fused = integers(20_000, 2, device=device), torch.empty(2, 40_000, device=device)
    grouped_wgrad(x, x, sizes=[1] * 20_000, out=fused.split(2, dim=1))
    assert_exact(fused.view(2, -1, 2).transpose(0, 1), x[:, :, None] * x[:, None])
