import contextlib
import copy
import sys
import types

import pytest
import reference
import torch
from forms import assert_same_gradients, twins_of
from reference import assert_exact, integers

from groupmm.compat.transformer_engine import GroupedLinear

SPLITS, K, N = [12, 0, 18], 16, 24


def make(device, dtype=torch.bfloat16, **options):
    layer = GroupedLinear(3, K, N, device=device, params_dtype=dtype, **options)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.copy_(integers(*parameter.shape, device=device))
    return layer


def weights_of(layer):
    return [layer.weight0, layer.weight1, layer.weight2]


def with_main_grads(layer):
    for weight in weights_of(layer):
        weight.main_grad = torch.full_like(weight, 7, dtype=torch.float32)
    return layer


def main_grads(layer):
    return torch.stack([weight.main_grad for weight in weights_of(layer)])


def step(layer, splits=SPLITS, **options):
    """Returns the gradients that the weights and the biases should get."""
    device = next(layer.parameters()).device
    x, dy = integers(30, K, device=device, grad=True), integers(30, N, device=device)
    layer(x, splits, **options).backward(dy)
    splits = splits.tolist() if isinstance(splits, torch.Tensor) else splits
    sums = torch.stack([rows.double().sum(0) for rows in dy.split(splits)])
    return reference.ragged_k(dy.T, x.detach(), splits), sums


def assert_matches_loop(layer, x, splits, found):
    leaves = [x, *layer.parameters()]
    twins = twins_of(*leaves)
    named = dict(zip(dict(layer.named_parameters()), twins[1:], strict=True))
    weights, biases = (
        named[kind] if kind in named else [named.get(f"{kind}{i}") for i in range(3)]
        for kind in ("weight", "bias")
    )
    expected = reference.rows(
        twins[0], [w.T for w in weights], splits, biases if layer.use_bias else None
    )
    assert_same_gradients(found, expected, leaves, twins)


@pytest.mark.parametrize("kind", [list, torch.tensor])
@pytest.mark.parametrize(
    ("shape", "splits"), [((5, 6, K), SPLITS), ((30, K), [3, 4, 5]), ((0, K), [0, 0, 0])]
)
@pytest.mark.parametrize(
    "options", [{}, {"bias": False}, {"single_grouped_weight": True, "single_grouped_bias": True}]
)
def test_each_pass_matches_a_loop(device, te_launches, options, shape, splits, kind):
    layer, x = make(device, **options), integers(*shape, device=device, grad=True)
    found = layer(x, splits if kind is list else torch.tensor(splits, device=device))
    assert_matches_loop(layer, x, splits, found)
    te_launches.assert_passes(3, groups=3)


def test_weights_and_main_grads_are_used_where_they_lie(device, te_launches):
    layer = with_main_grads(make(device, fuse_wgrad_accumulation=True))
    step(layer)
    addresses = {
        tensor.data_ptr()
        for call in te_launches.gemms
        for operand in (call.b, call.out)
        if isinstance(operand, list)
        for tensor in operand
    }
    assert addresses >= {x.data_ptr() for w in weights_of(layer) for x in (w, w.main_grad)}


def test_no_layers_at_all(device):
    x = integers(0, K, device=device, grad=True)
    y = GroupedLinear(0, K, N, device=device, params_dtype=x.dtype)(x, [])
    y.sum().backward()
    assert (y.shape, x.grad.shape) == ((0, N), (0, K))


@pytest.mark.parametrize("bias", [False, True])
def test_a_returned_bias_is_not_added(device, bias):
    layer, x = make(device, bias=bias, return_bias=True), integers(30, K, device=device)
    y, biases = layer(x, SPLITS)
    assert_exact(y, reference.rows(x, [w.T for w in weights_of(layer)], SPLITS))
    assert [entry.numel() for entry in biases] == [N * bias] * 3
    assert not bias or biases[2] is layer.bias2


def test_a_stacked_bias_is_returned_as_the_parameter(device):
    layer = make(device, torch.float32, return_bias=True, single_grouped_bias=True)
    with torch.autocast(device, torch.bfloat16):
        assert layer(integers(30, K, device=device), SPLITS)[1] is layer.bias


def test_given_buffers_keep_their_tails(device, te_launches):
    layer, x = make(device, bias=False), integers(30, K, device=device, grad=True)
    out, dgrad_out, weights = x.new_full((30, N), 7), x.new_full((30, K), 7), weights_of(layer)
    dy, splits = integers(30, N, device=device), [3, 4, 5]
    y = layer(x, splits, out=out, dgrad_out=dgrad_out)
    y.backward(dy)
    assert y.data_ptr() == out.data_ptr()
    assert not out.requires_grad
    assert_exact(out[:12], reference.rows(x, [w.T for w in weights], splits)[:12])
    assert_exact(dgrad_out[:12], reference.rows(dy, weights, splits)[:12])
    assert (out[12:] == 7).all()
    assert (dgrad_out[12:] == 7).all()


def test_main_grads_are_added_to_unless_told_otherwise(device, te_launches):
    layer = with_main_grads(make(device, fuse_wgrad_accumulation=True))
    first, _ = step(layer, is_first_microbatch=False)
    assert_exact(main_grads(layer), 7 + first)
    second, _ = step(layer, is_first_microbatch=True)
    assert_exact(main_grads(layer), second)
    layer.weight2.overwrite_main_grad = True
    third, _ = step(layer)
    assert_exact(main_grads(layer), torch.cat([(second + third)[:2], third[2:]]))
    assert all(weight.grad is None for weight in weights_of(layer))


def test_placeholders_fire_the_hooks_of_megatron(device):
    layer, seen = with_main_grads(make(device, fuse_wgrad_accumulation=True)), []
    layer.weight0.zero_out_wgrad = True
    for weight in weights_of(layer):
        weight.grad_added_to_main_grad = False
        weight.register_post_accumulate_grad_hook(lambda w: seen.append(w.grad_added_to_main_grad))
    expected, _ = step(layer)
    assert seen == [True] * 3
    assert not layer.weight0.grad.any()
    assert_exact(main_grads(layer), 7 + expected)


def test_the_flags_of_fsdp_are_followed(device, monkeypatch):
    monkeypatch.setattr(torch, "empty_like", torch.ones_like)
    layer, buffers = make(device, fuse_wgrad_accumulation=True), torch.zeros(3, N, K, device=device)
    for weight, buffer in zip(weights_of(layer), buffers, strict=True):
        weight.get_main_grad = lambda buffer=buffer: buffer
        weight.grad_added_to_main_grad, weight.zero_tensor_dummy_wgrad = False, True
    expected, _ = step(layer)
    assert not layer.weight2.grad.any()
    assert_exact(main_grads(layer), expected)


@pytest.mark.parametrize("fuses", [False, True])
def test_a_frozen_weight_among_trained_ones(device, fuses):
    layer = with_main_grads(make(device, fuse_wgrad_accumulation=fuses))
    del layer.weight0.requires_grad_(False).main_grad
    expected, _ = step(layer)
    assert layer.weight0.grad is None
    assert_exact(layer.weight2.main_grad - 7 if fuses else layer.weight2.grad, expected[2])


@pytest.mark.parametrize("fuses", [False, True])
def test_delayed_gradients_of_two_microbatches_add_up(device, fuses):
    layer = with_main_grads(make(device, delay_wgrad_compute=True, fuse_wgrad_accumulation=fuses))
    hooked, splits = [], torch.tensor(SPLITS, device=device)
    layer.register_wgrad_accumulation_and_reduce_hooks(lambda: hooked.append(True))
    steps = [step(layer, splits), step(layer, splits.copy_(splits.flip(0)))]
    assert all(p.grad is None and p.skip_backward_post_hook for p in layer.parameters())
    assert (main_grads(layer) == 7).all()

    for done in 1, 2, 2:
        layer.backward_dw()
        weights, biases = (sum(grads) for grads in zip(*steps[:done], strict=True))
        found = main_grads(layer) - 7 if fuses else torch.stack([w.grad for w in weights_of(layer)])
        assert_exact(found, weights)
        assert_exact(layer.bias2.grad, biases[2])
        assert len(hooked) == done


@pytest.mark.parametrize("stacks", [False, True])
@pytest.mark.parametrize("argument", [True, None])
def test_grouped_tensors_delay_only_the_weights(device, monkeypatch, argument, stacks):
    monkeypatch.setenv("NVTE_GROUPED_LINEAR_USE_FUSED_GROUPED_GEMM", "0" if argument else "1")
    layer = make(
        device, delay_wgrad_compute=True, use_grouped_tensor=argument, single_grouped_bias=stacks
    )
    weights, biases = step(layer)
    assert layer.weight2.grad is None
    for _ in range(2):
        assert_exact(layer.bias.grad[2] if stacks else layer.bias2.grad, biases[2])
        layer.backward_dw()
        assert_exact(layer.weight2.grad, weights[2])


def test_a_delayed_gradient_notices_a_changed_input(device):
    layer, x = make(device, delay_wgrad_compute=True), integers(30, K, device=device)
    layer(x, SPLITS).sum().backward()
    x.zero_()
    with pytest.raises(RuntimeError, match="modified in place before `backward_dw`"):
        layer.backward_dw()


def test_autocast_trains_f32_parameters(device):
    layer = make(device, torch.float32)
    x = integers(30, K, device=device, dtype=torch.float32, grad=True)
    with torch.autocast(device, torch.bfloat16):
        found = layer(x, SPLITS)
    assert found.dtype == torch.bfloat16
    assert_matches_loop(layer, x, SPLITS, found)


def test_it_compiles_whole(device):
    torch.compiler.reset()
    layer = make(device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for splits in SPLITS, [0, 0, 0]:
        layer.zero_grad()
        x = integers(sum(splits), K, device=device, grad=True)
        assert_matches_loop(layer, x, splits, compiled(x, torch.tensor(splits, device=device)))


def test_an_import_does_not_recompile_it(monkeypatch):
    torch.compiler.reset()
    compiled = torch.compile(make("cpu"), fullgraph=True, backend="eager")
    x = integers(30, K, device="cpu")
    expected = compiled(x, SPLITS)
    monkeypatch.setitem(sys.modules, "imported_later", types.ModuleType("imported_later"))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(x, SPLITS), expected)


@pytest.mark.parametrize("delays", [False, True])
def test_a_compiled_layer_adds_to_slices_of_one_buffer(device, te_launches, delays):
    torch.compiler.reset()
    layer = make(device, bias=False, fuse_wgrad_accumulation=True, delay_wgrad_compute=delays)
    layer.compile()
    for _ in range(2):
        buffer = torch.ones(3, N, K, device=device)
        for weight, main_grad in zip(weights_of(layer), buffer, strict=True):
            weight.main_grad = main_grad
        expected, _ = step(layer)
        layer.backward_dw()
        assert_exact(buffer, 1 + expected)


def test_a_compiled_layer_may_loop(device, te_launches):
    torch.compiler.reset()
    layer, x = make(device), integers(30, K, device=device, grad=True)
    assert_matches_loop(layer, x, SPLITS, torch.compile(layer, backend="aot_eager")(x, SPLITS))


def test_a_graph_replays_a_step_with_new_splits(gpu):
    layer = with_main_grads(make(gpu, bias=False, fuse_wgrad_accumulation=True))
    x, dy = integers(30, K, device=gpu, grad=True), integers(30, N, device=gpu)
    splits, graph, weights = (
        torch.tensor(SPLITS, device=gpu),
        torch.cuda.CUDAGraph(),
        weights_of(layer),
    )
    with torch.cuda.graph(graph):
        y = layer(x, splits, is_first_microbatch=True)
        y.backward(dy)
    for sizes in [0, 30, 0], [9, 10, 11]:
        splits.copy_(torch.tensor(sizes))
        graph.replay()
        assert_exact(y, reference.rows(x, [w.T for w in weights], sizes))
        assert_exact(x.grad, reference.rows(dy, weights, sizes))
        assert_exact(main_grads(layer), reference.ragged_k(dy.T, x, sizes))


def test_parameters_start_as_in_transformer_engine():
    layer = GroupedLinear(2, 256, 128, device="cpu")
    assert list(layer.state_dict()) == ["weight0", "bias0", "weight1", "bias1", "_extra_state"]
    assert (layer.weight1.shape, layer.weight1.dtype) == ((128, 256), torch.float32)
    assert layer.weight1.std().item() == pytest.approx(0.023, rel=0.02)
    assert not layer.bias1.any()
    extra = layer.state_dict()["_extra_state"]
    assert (extra.shape, extra.dtype) == ((0,), torch.uint8)
    assert "bias0" not in GroupedLinear(2, 8, 8, bias=False).state_dict()


def test_initialisation_can_wait_and_use_a_tracker():
    forks = []
    tracker = types.SimpleNamespace(
        fork=lambda name: forks.append(name) or contextlib.nullcontext()
    )
    options = {"get_rng_state_tracker": lambda: tracker, "rng_tracker_name": "experts"}
    layer = GroupedLinear(2, K, N, init_method=torch.nn.init.ones_, device="meta", **options)
    assert layer(torch.empty(5, K, device="meta"), [2, 3]).shape == (5, N)
    layer.to_empty(device="cpu").reset_parameters()
    assert forks == ["experts"] * 2
    assert (layer.weight1 == 1).all()


@pytest.mark.parametrize(("mode", "shape", "dim"), [("column", (6, K), 0), ("row", (N, 4), 1)])
def test_tensor_parallel_shapes(mode, shape, dim):
    weight = GroupedLinear(2, K, N, bias=False, tp_size=4, parallel_mode=mode).weight1
    assert (weight.shape, weight.partition_dim, weight.tensor_model_parallel) == (shape, dim, True)
    options = {"tp_size": 4, "parallel_mode": mode, "single_grouped_weight": True}
    assert GroupedLinear(2, K, N, bias=False, **options).weight.partition_dim == 1 + dim


def test_a_gradient_can_be_differentiated(device, te_launches):
    layer, x = make(device), integers(30, K, device=device, grad=True)
    [dx] = torch.autograd.grad(layer(x, SPLITS).sum(), x, create_graph=True)
    dx.sum().backward()
    assert [weight.grad.unique().item() for weight in weights_of(layer)] == SPLITS


@pytest.mark.parametrize("option", ["fuse_wgrad_accumulation", "delay_wgrad_compute"])
def test_a_gradient_that_autograd_does_not_see_cannot(option):
    layer, x = (
        with_main_grads(make("cpu", **{option: True})),
        integers(30, K, device="cpu", grad=True),
    )
    with pytest.raises(NotImplementedError, match="`create_graph`"):
        torch.autograd.grad(layer(x, SPLITS).sum(), x, create_graph=True)
    assert (main_grads(layer) == 7).all()


def test_state_loads_between_separate_and_stacked_parameters():
    separate, stacked = (
        make("cpu"),
        make("cpu", single_grouped_weight=True, single_grouped_bias=True),
    )
    state = separate.state_dict()
    stacked.load_state_dict(state)
    assert list(stacked.state_dict()) == ["weight", "bias", "_extra_state"]
    back = make("cpu")
    back.load_state_dict(stacked.state_dict())
    torch.testing.assert_close(back.state_dict(), state, rtol=0, atol=0)
    torch.testing.assert_close(copy.deepcopy(back).state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("stacks", [False, True])
@pytest.mark.parametrize("form", ["rows", "grouped tensors", "both"])
def test_the_other_forms_of_stored_state_load(form, stacks):
    options = {"single_grouped_weight": stacks, "single_grouped_bias": stacks}
    source = make("cpu", single_grouped_weight=True, single_grouped_bias=True)
    expected, found, state = make("cpu", **options), make("cpu", **options), source.state_dict()
    expected.load_state_dict(state)
    state["bias"] = state["bias"].unsqueeze(1)
    if form == "grouped tensors":
        for kind in "weight", "bias":
            state[kind] = types.SimpleNamespace(split_into_quantized_tensors=state[kind].unbind)
    elif form == "both":
        other = {"single_grouped_weight": not stacks, "single_grouped_bias": not stacks}
        state = make("cpu", **other).state_dict() | expected.state_dict()
    found.load_state_dict(state)
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_fp8_state_is_kept_with_a_warning():
    layer, scales = make("cpu"), torch.arange(9, dtype=torch.uint8)
    with pytest.warns(UserWarning, match="FP8"):
        layer.load_state_dict(layer.state_dict() | {"_extra_state": scales})
    assert torch.equal(layer.state_dict()["_extra_state"], scales)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ub_overlap_rs": True}, "ub_overlap_rs"),
        ({"ub_overlap_ag": True}, "ub_overlap_ag"),
        ({"tp_size": 2}, "`bias` is not supported"),
        ({"parallel_mode": "diagonal"}, "`parallel_mode` is 'diagonal'"),
        ({"tp_size": 5, "parallel_mode": "row", "bias": False}, "`in_features` is 16"),
        ({"tp_size": 0}, "`tp_size` is 0"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        make("cpu", **options)


def test_bad_calls_are_named(device, te_launches):
    layer, x = make(device, fuse_wgrad_accumulation=True), integers(30, K, device=device)
    for message, call in {
        "a size for each of the 3": lambda: layer(x, [30]),
        r"`m_splits\[1\]` is -1": lambda: layer(x, [3, -1, 3]),
        "past the 30 that `inp` has": lambda: layer(x, [30, 0, 1]),
        "but `in_features` is 16": lambda: layer(x.T, SPLITS),
        r"`dgrad_out` is \[30, 8\]": lambda: layer(x, SPLITS, dgrad_out=x[:, :8]),
        "weight 0 has no `main_grad`": lambda: step(layer),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match=r"`weight\[0\]` is bf16, but it must match `inp`"):
        layer(x.float(), SPLITS)


def test_shards_of_distributed_weights_are_refused(device):
    layer = make(device, bias=False)
    for weight in weights_of(layer):
        weight.data, weight.is_distributed_weight = weight.data[: N // 2], True
    with pytest.raises(NotImplementedError, match="`is_distributed_weight`"):
        layer(integers(30, K, device=device), SPLITS)


def set_global_state(monkeypatch, module, **answers):
    """Stands for Transformer Engine's `FP8GlobalStateManager`."""
    manager = types.SimpleNamespace(**{name: lambda x=x: x for name, x in answers.items()})
    holder = types.SimpleNamespace(FP8GlobalStateManager=manager)
    monkeypatch.setitem(sys.modules, f"transformer_engine.pytorch.{module}", holder)


@pytest.mark.parametrize("module", ["quantization", "fp8"], ids=["2.21", "2.8"])
@pytest.mark.parametrize(
    ("question", "message"),
    [
        ("is_fp8_enabled", "FP8 `autocast`"),
        ("is_fp8_calibration", "`calibrating`"),
        ("with_fp8_parameters", "`fp8_model_init`"),
    ],
)
def test_the_quantizing_contexts_are_refused(monkeypatch, module, question, message):
    set_global_state(monkeypatch, module, **{question: False})
    step(make("cpu"))
    set_global_state(monkeypatch, module, **{question: True})
    with pytest.raises(NotImplementedError, match=message):
        step(make("cpu"))


def test_the_debug_api_is_refused(monkeypatch):
    debug = types.SimpleNamespace(TEDebugState=types.SimpleNamespace(debug_enabled=True))
    monkeypatch.setitem(sys.modules, "transformer_engine.debug.pytorch.debug_state", debug)
    with pytest.raises(NotImplementedError, match="`nvdlfw_inspect`"):
        step(make("cpu"))


@pytest.mark.parametrize("captures", [False, True])
def test_a_graph_for_all_microbatches_adds_to_main_grads(monkeypatch, captures):
    answers = {"get_skip_fp8_weight_update_tensor": torch.zeros(1), "fp8_graph_capturing": captures}
    set_global_state(monkeypatch, "quantization", **answers)
    layer = with_main_grads(make("cpu", fuse_wgrad_accumulation=True))
    expected, _ = step(layer, is_first_microbatch=True)
    assert_exact(main_grads(layer), expected + 7 * captures)
