"""Programs that were recorded without gradients, and backward passes that are compiled alone."""

import pytest
import torch
from calls import (
    CALLS,
    DIFFERENTIABLE,
    WITHOUT_GRADIENTS,
    Program,
    assert_same,
    result_and_gradients,
)
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")


def exported(function, inputs, **options):
    return torch.export.export(Program(function), inputs, **options)


TRACERS = {
    "export": lambda f, inputs: exported(f, inputs).module(),
    "strict": lambda f, inputs: exported(f, inputs, strict=True).module(),
    "decomposed": lambda f, inputs: exported(f, inputs).run_decompositions({}).module(),
    "jit": lambda f, inputs: torch.jit.trace(Program(f), inputs, check_trace=False),
    # Without a table, newer releases turn `detach` into `alias`.
    "make_fx": lambda f, inputs: make_fx(Program(f), decomposition_table={})(*inputs),
    "pre_dispatch": lambda f, inputs: make_fx(Program(f), pre_dispatch=True)(*inputs),
}


def recorded(case, tracer):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no `jit.trace`")
    return TRACERS[tracer](case.function, (*case.leaves("cpu"), *case.values("cpu")))


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", CALLS)
def test_a_program_has_the_gradients_of_eager_or_its_error(name, tracer):
    case = CALLS[name]
    program, tables = recorded(case, tracer), case.values("cpu", 1)
    for grad in (False, True) if case.is_differentiable else (False,):
        leaves = case.leaves("cpu", grad)
        assert_same(*(result_and_gradients(f, leaves, tables) for f in (program, case.function)))
    if not case.is_differentiable:
        with pytest.raises(RuntimeError, match="an argument requires grad"):
            program(*case.leaves("cpu", True), *tables)


@pytest.mark.parametrize("tracer", ["export", "jit", "make_fx"])
@pytest.mark.parametrize("name", WITHOUT_GRADIENTS)
def test_a_drop_in_without_gradients_stays_so(name, tracer):
    case = WITHOUT_GRADIENTS[name]
    *leaves, weights = case.leaves("cpu")
    inputs = *leaves, weights.requires_grad_(), *case.values("cpu")
    found = recorded(case, tracer)(*inputs)
    assert not found.requires_grad
    assert_same(found, case.function(*inputs))


@pytest.mark.parametrize("name", CALLS)
def test_a_program_refuses_tangents(name):
    case = CALLS[name]
    program, leaves = recorded(case, "make_fx"), case.leaves("cpu")
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(leaf, torch.ones_like(leaf)) for leaf in leaves]
        with pytest.raises(NotImplementedError, match="forward-mode"):
            program(*duals, *case.values("cpu"))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda *xs: program(*xs, *case.values("cpu")), (*leaves,), (*leaves,))


@pytest.mark.parametrize("is_listed", [False, True])
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_compiled_autograd_follows_an_eager_forward_pass(device, name, is_listed):
    torch.compiler.reset()
    case = CALLS[name]
    for setting in range(2):
        leaves, tables = case.leaves(device, True), case.values(device, setting)
        tables = [table.tolist() for table in tables] if is_listed else tables
        expected = torch.autograd.grad(case.function(*leaves, *tables).sum(), leaves)
        loss = case.function(*leaves, *tables).sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            loss.backward()
        assert_same([leaf.grad for leaf in leaves], list(expected))
