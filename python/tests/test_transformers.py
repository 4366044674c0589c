"""The experts implementation against `eager`, in whole models and in single modules."""

import copy
import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version
from torch import nn
from torch.nn import functional
from transformers.activations import ACT2FN
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, FP8Experts
from transformers.integrations.moe import use_experts_implementation

import groupmm
from groupmm.torch import Routing

SHARED = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "eos_token_id": None,
}
MODELS = {
    "Mixtral": {"num_local_experts": 8},
    "Qwen3Moe": {"num_experts": 8, "moe_intermediate_size": 24},
    "Olmoe": {"num_experts": 8},
    "GptOss": {"num_local_experts": 8, "head_dim": 16, "swiglu_limit": 1.0},
}
E, H, INNER = 4, 16, 24
RECENT = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"), reason="it needs transformers 5.27"
)


@pytest.fixture(autouse=True)
def _registered():
    groupmm.transformers.register()


@pytest.fixture
def fused_calls(monkeypatch):
    """The activation of each call of `moe`."""
    calls, moe = [], groupmm.transformers.moe

    def record(*arguments, **options):
        calls.append(options["activation"])
        return moe(*arguments, **options)

    monkeypatch.setattr(groupmm.transformers, "moe", record)
    return calls


def assert_close(found, expected, roundings):
    """Each rounding moves a tensor by at most half of `eps` of its norm. Two paths double that."""
    assert found.keys() == expected.keys()
    for name, wanted in expected.items():
        bound = roundings * torch.finfo(found[name].dtype).eps * wanted.double().norm()
        assert (found[name].double() - wanted.double()).norm() <= bound, name


def tiny_model(name, device, dtype):
    # In 16 bits, one layer's rounding can send a token to another expert of the next.
    layers = {"num_hidden_layers": 2 if dtype == torch.float32 else 1}
    config = getattr(transformers, f"{name}Config")(**SHARED, **MODELS[name], **layers)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="groupmm")
    for key, parameter in model.named_parameters():
        if key.endswith("_bias"):
            nn.init.normal_(parameter, std=0.2)
    return model.to(device, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", MODELS)
def test_models_match_eager(device, name, dtype):
    def logits_and_gradients(implementation):
        model.set_experts_implementation(implementation)
        model.zero_grad()
        output = model(tokens, labels=tokens)
        output.loss.backward()
        return {"logits": output.logits} | {key: p.grad for key, p in model.named_parameters()}

    model, tokens = tiny_model(name, device, dtype), torch.randint(64, (2, 24), device=device)
    found, expected = logits_and_gradients("groupmm"), logits_and_gradients("eager")
    assert_close(found, expected, roundings=16)


@pytest.mark.parametrize("name", MODELS)
def test_known_gates_are_fused(name, fused_calls):
    tiny_model(name, "cpu", torch.bfloat16)(torch.tensor([[1, 2, 3]]))
    assert fused_calls == ["gpt_oss" if name == "GptOss" else "swiglu"]


@pytest.mark.parametrize("name", ["Qwen3Moe", "GptOss"])
def test_known_gates_are_fused_when_compiled(name):
    def backend(graph, _):
        operators.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    experts, operators = tiny_model(name, "cpu", torch.float32).model.layers[0].mlp.experts, []
    torch.compile(experts, backend=backend)(torch.ones(1, 32), torch.eye(1).long(), torch.eye(1))
    assert [x for x in operators if x.startswith("groupmm")] == ["groupmm.moe.default"]


def test_generation_matches_eager(device):
    model, prompt = tiny_model("Qwen3Moe", device, torch.float32), torch.tensor([[1, 2, 3]])
    found = model.generate(prompt.to(device), max_new_tokens=4, do_sample=False)
    model.set_experts_implementation("eager")
    assert torch.equal(found, model.generate(prompt.to(device), max_new_tokens=4, do_sample=False))


def make_experts(device, *, act_fn=None, **flags):
    """Its own `forward` is a loop over slots, written from the meaning of the flags."""

    @use_experts_implementation(**flags)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = E, act_fn or functional.silu
            self.first = "gate_up_proj" if flags.get("has_gate", True) else "up_proj"
            width = INNER * (1 + flags.get("has_gate", True))
            for name, shape in (self.first, (width, H)), ("down_proj", (H, INNER)):
                stored = shape[::-1] if flags.get("is_transposed") else shape
                setattr(self, name, nn.Parameter(torch.randn(E, *stored) / 4))
                setattr(self, f"{name}_bias", nn.Parameter(torch.randn(E, shape[0])))
            self.scales = nn.Parameter(torch.randn(E, H))

        if act_fn is None:

            def _apply_gate(self, h):
                gate, up = h.chunk(2, -1) if self.is_concatenated else (h[..., ::2], h[..., 1::2])
                return torch.cos(gate) + up  # no known gate, and not zero at zero

        def _apply_post_expert_norm(self, y, expert_ids):
            return y / y.norm(dim=-1, keepdim=True) * self.scales[expert_ids] + 1

        def linear(self, name, expert, x):
            weight, bias = getattr(self, name)[expert], getattr(self, f"{name}_bias")[expert]
            y = x @ (weight if self.is_transposed else weight.T)
            return y + bias if self.has_bias else y

        def forward(self, states, ids, weights):
            result = torch.zeros_like(states)
            for token, slot in (ids < E).nonzero().tolist():
                expert = ids[token, slot]
                h = self.linear(self.first, expert, states[token])
                h = self._apply_gate(h) if self.has_gate else self.act_fn(h)
                y = self.linear("down_proj", expert, h)
                if flags.get("has_post_expert_norm"):
                    y = self._apply_post_expert_norm(y, expert)
                result[token] += weights[token, slot] * y
            return result

    return Experts(transformers.PretrainedConfig(experts_implementation="groupmm")).to(device)


def result_and_gradients(module, states, ids, weights, call=None):
    module.zero_grad()
    states, weights = (x.detach().requires_grad_() for x in (states, weights))
    result = (module if call is None else call)(states, ids, weights)
    result.float().sin().sum().backward()
    grads = {key: p.grad for key, p in module.named_parameters() if p.grad is not None}
    return {"result": result, "states": states.grad, "weights": weights.grad} | grads


def eager_twin(module):
    twin = copy.deepcopy(module).double()
    twin.config._experts_implementation = "eager"
    return twin


def routed(tokens, device, experts=E):
    ids = torch.randint(experts, (tokens, 3), device=device)
    return torch.randn(tokens, H, device=device), ids, torch.rand(tokens, 3, device=device)


@pytest.mark.parametrize("is_expert_parallel", [False, True])
@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"has_gate": False, "has_bias": True},
        {"is_transposed": True, "is_concatenated": False, "has_bias": True},
        pytest.param({"has_post_expert_norm": True}, marks=RECENT),
    ],
    ids=str,
)
def test_flags_and_unknown_gates(device, flags, is_expert_parallel):
    module = make_experts(device, **flags)
    module._is_expert_parallel = is_expert_parallel
    states, ids, weights = routed(20, device, E + 2 * is_expert_parallel)
    found = result_and_gradients(module, states, ids, weights.masked_fill(ids >= E, torch.nan))
    expected = result_and_gradients(eager_twin(module), states.double(), ids, weights.double())
    assert_close(found, expected, roundings=16)
    assert not found["weights"][ids >= E].any()


@pytest.mark.parametrize(
    ("act_fn", "has_gate", "fused"),
    [
        (ACT2FN["silu"], True, "swiglu"),
        (ACT2FN["swish"], False, "silu"),
        (ACT2FN["gelu"], True, "geglu"),
        (nn.GELU(), False, "gelu"),
        (ACT2FN["gelu_pytorch_tanh"], True, "geglu_tanh"),
        (ACT2FN["gelu_new"], False, "gelu_tanh"),
        (nn.GELU("tanh"), False, "gelu_tanh"),
        (ACT2FN["relu"], False, "relu"),
        (ACT2FN["relu2"], False, "relu2"),
        (ACT2FN["relu"], True, "reglu"),
        (ACT2FN["relu2"], True, "reglu2"),
        (ACT2FN["relu6"], True, None),
        (ACT2FN["relu6"], False, None),
    ],
    ids=str,
)
def test_only_known_activations_are_fused(device, act_fn, has_gate, fused, fused_calls):
    module = make_experts(device, act_fn=act_fn, has_gate=has_gate, has_bias=True)
    states, ids, weights = routed(20, device, E + 1)
    weights /= 4  # The loss's sine would magnify the rounding of a squared gate's large results.
    found = result_and_gradients(module, states, ids, weights)
    expected = result_and_gradients(eager_twin(module), states.double(), ids, weights.double())
    assert_close(found, expected, roundings=16)
    assert fused_calls == ([fused] if fused else [])


@pytest.mark.parametrize("is_on_the_class", [False, True])
def test_a_replaced_gate_is_called(fused_calls, is_on_the_class):
    module, inputs = make_experts("cpu", act_fn=nn.SiLU()), routed(20, "cpu")

    @functools.wraps(type(module)._apply_gate)
    def gate(*arguments):
        return torch.zeros_like(arguments[-1][:, :INNER])

    (type(module) if is_on_the_class else module)._apply_gate = gate
    assert not module(*inputs).any()
    assert not fused_calls


def experts_classes():
    """Every class that calls an implementation, found with no model imported."""
    pattern = re.compile(r"^@use_experts_implementation.*\n(?:@.*\n)*class (\w+)", re.MULTILINE)
    files = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    return [
        pytest.param(f"transformers.models.{file.parent.name}.{file.stem}", name, id=name)
        for file in files
        for name in pattern.findall(file.read_text())
    ]


class AnyConfig(transformers.PretrainedConfig):
    """It answers to every model's words for the sizes. Its limits and caps all count."""

    hidden_act = hidden_activation = "silu"
    mlp_hidden_act, rms_norm_eps, post_norm_eps = "relu2", 1e-6, 1e-6
    swiglu_limit, swiglu_limits, swiglu_alpha, limit_after_act = 0.75, (0.5, 0), 1.5, True
    mlp_gate_softcap, mlp_up_softcap = 0.75, 1.25

    def __getattr__(self, name):
        for words, value in ("experts$", E), ("intermediate|ffn", INNER), ("_size$|_dim$", H):
            if re.search(words, name) and not name.startswith("_"):
                return value
        raise AttributeError(name)


def every_layer_of(kind):
    """One for each of the limits that a layer may have."""
    known = {"layer_idx": (0, 1), "intermediate_size": (INNER,)}
    others = [x for x in inspect.signature(kind.__init__).parameters if x in known]
    for options in [{name: value} for name in others for value in known[name]] or [{}]:
        yield kind(AnyConfig(experts_implementation="groupmm"), **options)


@RECENT
@pytest.mark.parametrize(("module_name", "name"), experts_classes())
def test_every_class_without_a_norm_is_fused_and_matches_eager(
    device, module_name, name, fused_calls
):
    for module in every_layer_of(getattr(importlib.import_module(module_name), name)):
        for parameter in module.to(device).parameters():
            nn.init.normal_(parameter, std=0.3)
        fused_calls.clear()
        inputs, twin = routed(20, device), copy.deepcopy(module)
        twin.config._experts_implementation = "eager"  # in f32, to which some cast
        assert_close(result_and_gradients(module, *inputs), result_and_gradients(twin, *inputs), 16)
        assert len(fused_calls) == (not module.has_post_expert_norm)


def fp8_experts(device, block, inner, scale_fmt="float", hidden_size=256, **settings):
    """A module with random weights, and what those stand for."""
    config = transformers.Qwen3MoeConfig(
        hidden_size=hidden_size, moe_intermediate_size=inner, num_experts=E, **settings
    )
    kind = use_experts_implementation(
        type("Experts", (FP8Experts,), {}), experts_interface=ALL_FP8_EXPERTS_FUNCTIONS
    )
    module, wide = kind(config, block, scale_fmt=scale_fmt).to(device), {}
    config._experts_implementation = "groupmm"
    for name in "gate_up_proj", "down_proj":
        weight, scale = getattr(module, name), getattr(module, f"{name}_scale_inv")
        weight.data = torch.randn(weight.shape, device=device).to(weight.dtype)
        scale.data = torch.randint(-6, -2, scale.shape, device=device).exp2().to(scale.dtype)
        spread = scale.float()
        for axis in 1, 2:
            spread = spread.repeat_interleave(weight.shape[axis] // scale.shape[axis], axis)
        wide[name] = weight.float() * spread
    return module, wide


@RECENT
@pytest.mark.parametrize(
    ("block", "inner", "settings", "fused"),
    [
        ((128, 128), 128, {}, "swiglu"),
        ((128, 128), 64, {}, "swiglu"),
        ((64, 64), 128, {}, "swiglu"),
        (None, 96, {}, "swiglu"),
        (None, 96, {"hidden_size": 128}, "swiglu"),
        ((1, 32), 64, {"scale_fmt": "ue8m0"}, "swiglu"),
        ((128, 128), 128, {"swiglu_limit": 0.5, "scale_fmt": "ue8m0"}, "swiglu"),
        ((128, 128), 128, {"swiglu_limit": 0.5, "limit_after_act": True}, "swiglu_step"),
        ((128, 128), 128, {"swiglu_limit": 0.5, "swiglu_alpha": 1.5}, "gpt_oss_halves"),
        ((128, 128), 128, {"mlp_gate_softcap": 0.5, "mlp_up_softcap": 2.0}, "swiglu_softcap"),
        ((128, 128), 128, {"hidden_act": "mish", "scale_fmt": "ue8m0"}, None),
    ],
    ids=str,
)
def test_fp8_experts_are_close_to_their_upcast_weights(
    device, block, inner, settings, fused, fused_calls
):
    module, wide = fp8_experts(device, block, inner, **settings)
    # FP8 holds these exactly. A clamp would magnify their rounding beside the result.
    states = torch.randint(-7, 8, (6, module.hidden_dim), device=device) / 4
    _, ids, weights = routed(6, device)
    states[:, ::32] = 7 / 4
    with torch.no_grad():
        found = module(states.bfloat16(), ids, weights)
    h = torch.einsum("th,tknh->tkn", states, wide["gate_up_proj"][ids])
    expected = torch.einsum(
        "tki,tkhi,tk->th", module._apply_gate(h), wide["down_proj"][ids], weights
    )
    # The second GEMM's rows are rounded to three bits.
    assert (found - expected).norm() <= 2**-4 * expected.norm()
    assert fused_calls == ([fused] if fused else [])


@RECENT
def test_fp8_blocks_that_a_shape_would_misname_are_refused():
    module, _ = fp8_experts("cpu", (128, 64), 128)
    with pytest.raises(NotImplementedError, match=r"blocks of \(128, 64\)"):
        module(torch.randn(6, 256).bfloat16(), *routed(6, "cpu")[1:])


@pytest.mark.parametrize("tokens", [0, 5])
def test_a_rank_with_no_local_slots_gets_zero_gradients(device, tokens):
    states, ids, weights = routed(tokens, device)
    found = result_and_gradients(make_experts(device, has_bias=True), states, ids + E, weights)
    assert {"gate_up_proj", "down_proj_bias"} < found.keys()
    assert not any(tensor.any() for tensor in found.values())


@pytest.mark.parametrize("compiles", [False, True])
def test_f32_weights_are_not_rounded_before_the_sum(device, compiles):
    module = make_experts(device).bfloat16().requires_grad_(False)
    if compiles:
        torch.compiler.reset()
        module.compile()
    states, _, _ = routed(9, device)
    ids = torch.zeros(9, 2, dtype=torch.int64, device=device)
    # Rounded to bf16 these would cancel.
    weights = torch.tensor([1 + 2**-10, -1], device=device).expand(9, 2)
    found = module(states.bfloat16(), ids, weights)
    assert torch.equal(found * 2**10, module(states.bfloat16(), ids[:, :1], -weights[:, 1:]))


def test_a_scaled_loss_does_not_overflow_the_router_s_gradient(device):
    ids, weights = torch.zeros(1, 1, device=device).long(), torch.ones(1, 1, device=device)
    y = torch.full((1, 8), 100, dtype=torch.float16, device=device)
    Routing(ids, E).combine(y, weights.requires_grad_()).backward(torch.full_like(y, 2048))
    assert weights.grad == 8 * 100 * 2048


@pytest.mark.parametrize("autocasts", [False, True])
def test_f16_results_are_weighted_before_they_are_rounded(device, autocasts, fused_calls):
    module = make_experts(device, act_fn=nn.LeakyReLU(), has_gate=False)
    module.to(torch.float32 if autocasts else torch.float16)
    module.up_proj.data.fill_(1)
    module.down_proj.data.fill_(256)
    states, ids = module.up_proj.new_ones(1, H), torch.tensor([[0, 1]], device=device)
    weights = torch.tensor([[0.25, 0]], device=device, requires_grad=True)
    with torch.autocast(device, torch.float16, enabled=autocasts):
        found = module(states.requires_grad_(), ids, weights)
    # Unweighted, each expert gives 98,304, and the gradient of each of its states is as large.
    found.backward(torch.ones_like(found))
    assert (found == H * INNER * 256 / 4).all()
    assert (states.grad == H * INNER * 256 / 4).all()
    assert (weights.grad == H * H * INNER * 256).all()
    assert not fused_calls


def test_weights_that_take_over_the_gemm_are_asked(device):
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is not torch._grouped_mm:
                return super().__torch_function__(func, types, args, kwargs or {})
            with torch._C.DisableTorchFunctionSubclass():
                return func(2 * args[0], args[1], offs=kwargs["offs"])

    module = make_experts(device, act_fn=nn.ReLU(), has_gate=False).requires_grad_(False)
    states, ids = torch.randn(4, H, device=device), torch.tensor([[0, 1]] * 4, device=device)
    plain = module(states, ids, states[:, :2])
    module.down_proj = nn.Parameter(module.down_proj.as_subclass(Doubling), requires_grad=False)
    torch.testing.assert_close(module(states, ids, states[:, :2]), 2 * plain)


def test_a_weight_below_the_range_of_f16_counts(device):
    ids, weights = (
        torch.zeros(1, 1, device=device).long(),
        torch.full((1, 1), 2**-30, device=device),
    )
    y = torch.full((1, 8), 2**15, dtype=torch.float16, device=device)
    assert (Routing(ids, E).combine(y, weights) == 2**-15).all()


def test_ids_may_fill_their_type(device):
    ids = torch.tensor([[255, 0]], dtype=torch.uint8, device=device)
    assert Routing(ids, 256).offs.tolist() == [1] * 255 + [2]


def test_an_exported_layer_has_its_gradients(device):
    module, inputs = make_experts(device), routed(20, device)
    exported = torch.export.export(module, inputs).module()
    expected = result_and_gradients(module, *inputs)
    assert_close(result_and_gradients(exported, *inputs), expected, roundings=4)


@pytest.mark.parametrize("act_fn", [None, nn.SiLU()], ids=["unknown", "fused"])
def test_activations_are_cast_and_autocast_is_followed(device, act_fn):
    module, (states, ids, weights) = make_experts(device, act_fn=act_fn), routed(20, device)
    with torch.autocast(device, torch.bfloat16):
        found = module(states, ids, weights)
    assert found.dtype == torch.float32
    assert torch.equal(found, module.bfloat16()(states, ids, weights))


@pytest.mark.parametrize("act_fn", [None, nn.SiLU()], ids=["unknown", "fused"])
def test_it_compiles_whole(device, act_fn):
    torch.compiler.reset()
    module = make_experts(device, act_fn=act_fn, has_bias=True)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    states, ids, weights = routed(20, device, E + 1)
    found = result_and_gradients(module, states, ids, weights, call=compiled)
    expected = result_and_gradients(eager_twin(module), states.double(), ids, weights.double())
    assert_close(found, expected, roundings=16)
    idle = result_and_gradients(module, *routed(0, device), call=compiled)
    assert idle.keys() == found.keys()
    assert not any(tensor.any() for tensor in idle.values())


def test_a_graph_replays_it_with_new_routing(gpu):
    module, inputs, graph = make_experts(gpu), routed(20, gpu), torch.cuda.CUDAGraph()
    with torch.no_grad():
        with torch.cuda.graph(graph):
            found = module(*inputs)
        inputs[1].random_(E)
        graph.replay()
        assert torch.equal(found, module(*inputs))
