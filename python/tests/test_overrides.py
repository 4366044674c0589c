"""Tensor subclasses and function modes that take over `torch._grouped_mm`, and others."""

import contextlib

import pytest
import reference
import torch
from calls import CALLS, Program, assert_same, result_and_gradients
from forms import SIZES, assert_same_gradients, twins_of
from reference import assert_exact, ends, integers
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from groupmm.compat import grouped_gemm
from groupmm.torch import grouped_mm


@pytest.fixture(autouse=True)
def _no_earlier_compilations():
    torch.compiler.reset()
    # In PyTorch 2.11 this check fails on any operator of a subclass that wraps nothing.
    config, check = torch._functorch.config, "check_custom_op_aliasing"
    with config.patch({check: False} if hasattr(config, check) else {}):
        yield


class Passing(torch.Tensor):
    """It has PyTorch's own `__torch_function__`."""


class Before(torch.Tensor):
    """Doubles the rows, as a recipe would quantise them."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func.__name__ != "_grouped_mm":
            return super().__torch_function__(func, types, args, kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return func(2 * args[0], args[1], offs=kwargs["offs"])


class After(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return 2 * result if func is torch._grouped_mm else result


class Wrapper(torch.Tensor):
    """Stores its values negated, so it has work to do for every operator."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    scale = 1

    @staticmethod
    def __new__(cls, inner):
        like = {"strides": inner.stride(), "dtype": inner.dtype, "device": inner.device}
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, **like)

    def __init__(self, inner):
        self.inner = inner

    def __repr__(self):
        return type(self).__name__

    def __tensor_flatten__(self):
        return ["inner"], None

    @classmethod
    def __tensor_unflatten__(cls, tensors, *_):
        return cls(tensors["inner"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func.is_view:
            views = func(args[0].inner, *args[1:], **kwargs or {})
            return tree_map_only(torch.Tensor, cls, views)
        scale = cls.scale if func is torch.ops.aten._grouped_mm.default else 1
        return func(*tree_map_only(cls, lambda x: -scale * x.inner, args), **kwargs or {})


class Dispatching(Wrapper):
    scale = 2


class PassingMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


class TakingMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        args = (2 * args[0], *args[1:]) if func is torch._grouped_mm else args
        return func(*args, **kwargs or {})


TAKING, PASSING = [Before, After, Dispatching, TakingMode], [Passing, Wrapper, PassingMode]


def wrapped(kind, weights):
    """The weights, and the context to multiply them in."""
    if issubclass(kind, TorchFunctionMode):
        return weights, kind()
    wrap = (lambda w: kind(-w)) if issubclass(kind, Wrapper) else lambda w: w.as_subclass(kind)
    return wrap(weights), contextlib.nullcontext()


def plain(tensor):
    return tensor.as_subclass(torch.Tensor)


def maybe_compiled(function, backend):
    return torch.compile(function, backend=backend, fullgraph=True) if backend else function


@pytest.fixture
def layer():
    return integers(30, 16, device="cpu"), integers(3, 16, 8, device="cpu"), ends(SIZES, "cpu")


SPELLINGS = {
    "offs": lambda x, w, offs, bias: grouped_mm(x, w, offs),
    "sizes": lambda x, w, offs, bias: grouped_mm(x.view(5, 6, 16), w, sizes=SIZES).view(30, 8),
    "options": lambda x, w, offs, bias: grouped_mm(x, w, offs.long(), bias, alpha=3),
    "gmm": lambda x, w, offs, bias: grouped_gemm.ops.gmm(x, w, torch.tensor(SIZES)),
}


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager"])
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("kind", TAKING + PASSING)
def test_what_takes_the_gemm_over_is_asked(layer, kind, spelling, backend):
    (x, w, offs), bias = layer, integers(3, 8, device="cpu")
    weights, context = wrapped(kind, w)
    with context:
        found = maybe_compiled(SPELLINGS[spelling], backend)(x, weights, offs, bias)
    bias, alpha = (bias, 3) if spelling == "options" else (None, 1)
    assert_exact(plain(found), reference.rows(x, w, SIZES, bias, alpha * (1 + (kind in TAKING))))


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager"])
@pytest.mark.parametrize("kind", PASSING)
def test_the_rest_keep_any_alignment_and_one_rounding(kind, backend):
    x, w = torch.randn(30, 13).bfloat16(), torch.randn(3, 13, 5).bfloat16()
    offs, bias = ends(SIZES, "cpu"), torch.randn(3, 5)
    weights, context = wrapped(kind, w)
    with context:
        found = maybe_compiled(grouped_mm, backend)(x, weights, offs, bias)
    assert_same(plain(found), grouped_mm(x, w, offs, bias))


@pytest.mark.parametrize("is_autocast", [False, True])
def test_it_is_asked_once_and_its_tail_is_zeros(layer, is_autocast):
    class Looping(torch.Tensor):
        calls = 0

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                if func is not torch._grouped_mm:
                    return func(*args, **kwargs or {})
                cls.calls += 1
                # The tail gets values, and so does its gradient.
                return 2 * reference.rows(*args, [*SIZES[:2], 25]).bfloat16()

    x, w, offs = layer
    leaves, twins = [x.requires_grad_(), w.requires_grad_()], twins_of(x, w)
    with torch.autocast("cpu", torch.float16, enabled=is_autocast):
        found = grouped_mm(x, w.as_subclass(Looping), offs)
    assert Looping.calls == 1
    assert_same_gradients(found, 2 * reference.rows(*twins, SIZES), leaves, twins)


def test_a_subclass_may_answer_with_groupmm(layer):
    class Forwarding(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is torch._grouped_mm:
                return grouped_mm(*args, **kwargs, alpha=2)
            return super().__torch_function__(func, types, args, kwargs or {})

    x, w, offs = layer
    found = grouped_mm(x, w.as_subclass(Forwarding), offs)
    assert_exact(plain(found), 2 * reference.rows(x, w, SIZES))


def test_an_exported_program_has_their_gemm_and_no_question(layer):
    x, w, _ = layer
    with TakingMode():
        program = torch.export.export(Program(grouped_mm), layer)
    assert "unknown" not in str(program.graph)
    assert_exact(program.module()(*layer), 2 * reference.rows(x, w, SIZES))


@pytest.mark.parametrize(
    "name", ["sizes", "wgrad", "list", "segments", "lora", "moe", "dsd", "out"]
)
@pytest.mark.parametrize("kind", [Before, Dispatching, Passing, Wrapper])
def test_other_calls_refuse_it_by_name(kind, name):
    case = CALLS[name]
    leaves, tables = case.leaves("cpu"), case.values("cpu")
    place = 2 if name in ("lora", "out") else 1
    given = [wrapped(kind, x)[0] if i == place else x for i, x in enumerate(leaves)]
    if kind in TAKING:
        with pytest.raises(NotImplementedError, match=f"{kind.__name__} takes over `torch._gr"):
            case.function(*given, *tables)
    else:
        [found] = result_and_gradients(case.function, given, tables)
        assert_same(plain(found), case.function(*leaves, *tables))


@pytest.mark.parametrize("name", ["list", "lora", "moe", "sdd", "dsd"])
def test_other_calls_refuse_a_mode_by_name(name):
    case = CALLS[name]
    given = [*case.leaves("cpu"), *case.values("cpu")]
    with TakingMode(), pytest.raises(NotImplementedError, match="TakingMode takes over `torch"):
        case.function(*given)


def test_bad_host_sizes_are_still_errors(layer):
    x, w, _ = layer
    with pytest.raises(ValueError, match="past the 30"):
        grouped_mm(x, w.as_subclass(Before), sizes=[30, 0, 1])


def test_one_compiled_graph_has_an_answer_for_each_call(layer):
    def both(x, first, second, offs):
        return [grouped_mm(x, w.mT, offs) for w in (first, second, first)]

    x, w, offs = layer
    weights = [wrapped(kind, w.mT.contiguous())[0] for kind in (Dispatching, Wrapper)]
    found = torch.compile(both, backend="aot_eager", fullgraph=True, dynamic=True)(
        x, *weights, offs
    )
    for y, scale in zip(found, [2, 1, 2], strict=True):
        assert_exact(y, scale * reference.rows(x, w, SIZES))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_bad_host_offsets_are_refused_before_a_subclass_gets_them(dtype):
    x, w = integers(4, 16, device="cpu"), integers(2, 16, 16, device="cpu").as_subclass(After)
    with pytest.raises(ValueError, match=r"`offs\[1\]`"):
        grouped_mm(x, w, torch.tensor([3, 1], dtype=dtype))
