"""The parts of PyTorch that an operator must get along with."""

import io

import pytest
import reference
import torch
from forms import FORMS, SIZES, as_list, assert_same_gradients, leaves_and_twins, twins_of
from reference import assert_exact, ends, integers
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from groupmm.torch import explain, grouped_mm, grouped_wgrad, list_mm


@pytest.fixture(autouse=True)
def _no_earlier_compilations():
    torch.compiler.reset()


@pytest.fixture
def layer(device):
    x, w = integers(30, 16, device=device, grad=True), integers(3, 16, 8, device=device, grad=True)
    return x, w, ends(SIZES, device)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "groupmm":
            self.calls.append((operator, arguments))
        return operator(*arguments, **(keywords or {}))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_compiles_whole(device, form):
    _, ours, loop = FORMS[form]
    leaves, twins = leaves_and_twins(form, device)
    found = torch.compile(ours, fullgraph=True, backend="aot_eager")(ends(SIZES, device), *leaves)
    assert_same_gradients(found, loop(*twins), leaves, twins)


@pytest.mark.parametrize("on_host", [False, True])
def test_token_counts_may_change_and_fall_to_zero(device, on_host):
    compiled = torch.compile(
        lambda x, w, sizes: 2 * grouped_mm(x, w.mT, sizes=sizes), fullgraph=True, dynamic=True
    )
    steps = ([5, 2, 19, 3], "default"), ([40, 9, 7, 2], "fail_on_recompile"), ([0] * 4, "default")
    for sizes, stance in steps:
        shapes = (sum(sizes), 64), (4, 32, 64)
        x, w = leaves = [integers(*shape, device=device, grad=True) for shape in shapes]
        twins = twins_of(x, w)
        with torch.compiler.set_stance(stance):
            found = compiled(x, w, sizes if on_host else torch.tensor(sizes, device=device))
        expected = 2 * reference.rows(twins[0], twins[1].mT, sizes)
        assert_same_gradients(found, expected, leaves, twins)


def test_a_token_count_may_depend_on_data(layer):
    def kept(x, w, offs):
        return grouped_mm(x[x[:, 0] != 9], w, offs).sum(0)

    x, w, offs = layer
    twins = twins_of(x, w)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        found = torch.compile(kept, fullgraph=True, backend="aot_eager")(x, w, offs)
    assert_same_gradients(found, reference.rows(*twins, SIZES).sum(0), [x, w], twins)


@pytest.mark.parametrize("first_shares_a_buffer", [False, True])
def test_compiled_code_accumulates_into_a_list(device, first_shares_a_buffer):
    x, dy = integers(30, 16, device=device), integers(30, 8, device=device)
    old = integers(3, 16, 8, device=device, dtype=torch.float32)

    @torch.compile(fullgraph=True)
    def step(x, dy, offs, grads):
        grouped_wgrad(x, dy, offs, out=grads, accumulate=True)

    # Dynamo has no guard on storage offsets, so the code for one layout also gets the other.
    torch.compiler.reset()
    for shares_a_buffer in (first_shares_a_buffer, not first_shares_a_buffer):
        grads = list(old.clone()) if shares_a_buffer else [grad.clone() for grad in old]
        step(x, dy, ends(SIZES, device), grads)
        assert_exact(torch.stack(grads), old + reference.ragged_k(x.T, dy, SIZES))


def test_compiled_code_accumulates_into_a_slice_that_it_still_reads(layer):
    @torch.compile(fullgraph=True)
    def change(x, w, offs, out):
        old = out.clone()
        return grouped_mm(x, w, offs, out=out, accumulate=True) - old

    x, w, offs = (tensor.detach() for tensor in layer)
    out = integers(2, 30, 8, device=x.device, dtype=torch.float32)[1]
    assert_exact(change(x, w, offs, out), reference.rows(x, w, SIZES))


@pytest.mark.parametrize("form", ["rows", "rows with lists", "columns", "ragged k", "list"])
def test_the_operators_pass_opcheck(device, form):
    def leaf(x):
        return x.detach().requires_grad_() if x.is_floating_point() else x

    leaves, _ = leaves_and_twins(form, device, torch.float32)
    with Recorder() as recorder:
        sum(y.sum() for y in as_list(FORMS[form][1](ends(SIZES, device), *leaves))).backward()
    # The GEMM, the gradients of its operands, and that of its bias.
    assert len(recorder.calls) == 4
    for operator, arguments in recorder.calls[::3]:
        arguments = torch.utils._pytree.tree_map_only(torch.Tensor, leaf, arguments)
        torch.library.opcheck(operator, arguments)


def test_the_writing_operator_passes_opcheck(layer):
    x, w, offs = (tensor.detach() for tensor in layer)
    with Recorder() as recorder:
        grouped_mm(x, w, offs, out=x.new_ones(30, 8), accumulate=True)
    [(operator, arguments)] = recorder.calls
    torch.library.opcheck(operator, arguments)


def test_traced_and_exported_programs_follow_their_inputs(layer):
    class Layer(torch.nn.Module):
        def forward(self, x, w, offs):
            return grouped_mm(x, w, offs)

    x, w, offs = (tensor.detach() for tensor in layer)
    saved = io.BytesIO()
    torch.export.save(torch.export.export(Layer(), (x, w, offs)), saved)
    programs = [torch.export.load(saved).module()]
    if hasattr(torch.jit, "trace"):  # newer releases have none
        programs.append(torch.jit.trace(Layer(), (x, w, offs)))
    for program in programs:
        found = program(-x, w, ends([10] * 3, x.device))
        assert_exact(found, reference.rows(-x, w, [10] * 3))


def test_a_tensor_subclass_sees_the_operator(layer):
    x, w, offs = (tensor.detach() for tensor in layer)
    found = grouped_mm(TwoTensor(x, -x), w, offs)
    assert_exact(found.a, reference.rows(x, w, SIZES))
    assert_exact(found.b, -found.a)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_casts_the_operands(device, dtype, compiles):
    def gemm(x, w, bias):
        with torch.autocast(device, dtype):
            return grouped_mm(x, list(w), sizes=SIZES, bias=bias)

    shapes = (30, 16), (3, 16, 8), (3, 8)
    leaves = [integers(*shape, device=device, dtype=torch.float32, grad=True) for shape in shapes]
    x, w, bias = twins = twins_of(*leaves)
    call = torch.compile(gemm, fullgraph=True, backend="aot_eager") if compiles else gemm
    found = call(*leaves)
    assert found.dtype == dtype
    assert_same_gradients(found, reference.rows(x, w, SIZES, bias), leaves, twins)


def test_autocast_leaves_a_call_whose_type_is_fixed(device):
    a, b = torch.full((1, 4, 4), 1 + 2**-10, device=device), torch.eye(4, device=device)[None]
    with torch.autocast(device, torch.bfloat16):
        assert "bf16" in explain(a, b).kernel
        assert_exact(grouped_mm(a, b, out_dtype=torch.float32), torch.ones_like(a))
        assert_exact(grouped_mm(a, b, out=torch.empty_like(a)), a)
        assert_exact(grouped_mm(a.half(), b.half(), out_dtype=torch.float16), a)


@pytest.mark.parametrize("kind", ["reentrant", "plain", "selective"])
def test_activations_can_be_recomputed(layer, kind):
    def contexts():
        return checkpoint.create_selective_checkpoint_contexts([torch.ops.groupmm.multiply.default])

    x, w, offs = layer
    twins = twins_of(x, w)
    options = {"context_fn": contexts} if kind == "selective" else {}
    found = checkpoint.checkpoint(
        lambda x, w: grouped_mm(-x, w, offs).abs(),
        *(x, w),
        use_reentrant=kind == "reentrant",
        **options,
    )
    expected = reference.rows(-twins[0], twins[1], SIZES).abs()
    assert_same_gradients(found, expected, [x, w], twins)


def test_inference_mode(layer):
    x, w, offs = layer
    with torch.inference_mode():
        y = grouped_mm(x.clone(), w, offs.clone())
        grouped_mm(x, w, offs, out=y, accumulate=True)
    assert y.is_inference()
    assert_exact(y, 2 * reference.rows(x, w, SIZES))


def test_deterministic_mode(layer):
    x, w, offs = layer
    twins = twins_of(x, w)
    torch.use_deterministic_algorithms(True)  # which also fills new tensors with NaN
    try:
        found = grouped_mm(x, w, offs)
        found.sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    expected = reference.rows(*twins, SIZES)
    expected.sum().backward()
    for ours, theirs in (found, expected), (x.grad, twins[0].grad), (w.grad, twins[1].grad):
        assert_exact(ours, theirs)


@pytest.mark.parametrize("form", FORMS)
def test_meta_tensors_get_the_real_shapes(form):
    _, ours, loop = FORMS[form]
    _, twins = leaves_and_twins(form, "cpu")
    leaves = [twin.detach().to("meta", torch.bfloat16).requires_grad_() for twin in twins]
    found = as_list(ours(ends(SIZES, "meta"), *leaves))
    assert [y.shape for y in found] == [y.shape for y in as_list(loop(*twins))]
    sum(y.sum() for y in found).backward()
    assert all(leaf.grad.is_meta for leaf in leaves)


def test_meta_tensors_are_checked_as_real_ones_are():
    x, w = torch.empty(30, 16, device="meta"), torch.empty(3, 8, 16, device="meta")
    with pytest.raises(ValueError, match="16 columns, but `mat_b` has 8 rows"):
        grouped_mm(x, w, sizes=SIZES)
    with pytest.raises(ValueError, match="past the 30"):
        grouped_mm(x, w.mT, sizes=[30, 0, 1])
    with pytest.raises(ValueError, match="on meta, but another is on cpu"):
        list_mm([x], [torch.empty(16, 8)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("by_columns", [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("ranks", [(2, 3), (3, 2), (2, 2), (3, 3)])
def test_the_calls_of_pytorch_give_its_results(device, ranks, by_columns, dtype):
    def operand(rank, is_by_columns):
        padded = integers(*[3, 48, 56][-rank:], device=device, dtype=dtype)[..., :48]
        return padded.mT if is_by_columns else padded

    a, b = map(operand, ranks, by_columns)
    offs = None if ranks == (3, 3) else ends([16, 0, 32], device)
    arguments = {"mat_a": torch._neg_view(a), "mat_b": b, "offs": offs, "bias": None}
    theirs = getattr(functional, "grouped_mm", None)  # PyTorch 2.9 has only the private name
    expected = (
        theirs(**arguments, out_dtype=dtype)
        if theirs
        else torch._grouped_mm(*arguments.values(), dtype)
    )
    torch.testing.assert_close(grouped_mm(**arguments, out_dtype=dtype), expected, rtol=0, atol=0)


@pytest.mark.parametrize("ks", [(16, 24), (24, 16)])
def test_a_ragged_k_may_be_longer_in_one_operand(device, ks):
    shapes = (8, ks[0]), (ks[1], 8)
    leaves = [integers(*shape, device=device, grad=True) for shape in shapes]
    a, b = twins = twins_of(*leaves)
    found = grouped_mm(*leaves, ends([8, 8], device))
    assert_same_gradients(found, reference.ragged_k(a[:, :16], b[:16], [8, 8]), leaves, twins)


def test_a_gradient_that_is_known_to_be_zero(layer):
    x, w, offs = layer
    grouped_mm(x, w, offs).sgn().sum().backward()
    assert not w.grad.any()
