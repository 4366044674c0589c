"""PEFT's `target_parameters` on our experts, against stock PEFT on `eager` ones."""

import copy
import runpy
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from test_transformers import MODELS, SHARED, assert_close, tiny_model
from torch.nn.utils import parametrize

import groupmm
from groupmm import _experts_peft
from groupmm._experts_weights import weights_of

peft = pytest.importorskip("peft")
ParamWrapper = peft.tuners.lora.ParamWrapper
BOTH = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.fixture(autouse=True)
def _registered():
    groupmm.transformers.register()


def config(targets=BOTH, **options):
    options = {"r": 4, "lora_alpha": 6, "init_lora_weights": False} | options
    return peft.LoraConfig(target_modules=[], target_parameters=targets, **options)


def adapted(name="Qwen3Moe", device="cpu", dtype=torch.float32, **options):
    return peft.get_peft_model(tiny_model(name, device, dtype), config(**options))


def step(model, implementation=None):
    if implementation:
        model.set_experts_implementation(implementation)
    model.zero_grad()
    tokens = torch.arange(48, device=model.device).view(2, 24)
    output = model(tokens, labels=tokens)
    if output.loss.requires_grad:
        output.loss.backward()
    trained = {key: p.grad for key, p in model.named_parameters() if p.grad is not None}
    return {"logits": output.logits} | trained


def assert_matches_stock(model, gradients):
    found = step(model, "groupmm")
    assert len(found) == 1 + gradients
    assert_close(found, step(model, "eager"), roundings=32)


@pytest.mark.parametrize("name", ["Qwen3Moe", "GptOss"])
def test_it_matches_stock_peft_and_merges_nothing(device, name, monkeypatch):
    model = adapted(name, device)
    assert_matches_stock(model, gradients=8)
    monkeypatch.delattr(parametrize, "register_parametrization")
    step(model, "groupmm")


def test_f32_factors_on_a_bf16_model(device):
    model = adapted("Mixtral", device, torch.bfloat16)
    found, expected = step(model, "groupmm"), step(model, "eager")
    assert {tensor.dtype for key, tensor in found.items() if "lora" in key} == {torch.float32}
    assert_close({key: tensor.bfloat16() for key, tensor in found.items()}, expected, roundings=16)


@pytest.mark.parametrize(
    ("options", "gradients"),
    [
        ({"targets": BOTH[:1]}, 4),
        ({"targets": BOTH[1:]}, 4),
        ({"use_rslora": True}, 8),
        ({"rank_pattern": {BOTH[1]: 3}, "alpha_pattern": {BOTH[0]: 1}}, 8),
        ({"name": "GptOss", "targets": [*BOTH, "experts.down_proj_bias"]}, 12),
    ],
)
def test_pefts_options(options, gradients):
    assert_matches_stock(adapted(**options), gradients)


def test_several_adapters_at_once_and_in_turn():
    model = adapted()
    model.add_adapter("other", config(r=3))
    model.base_model.set_adapter(["default", "other"])
    assert_matches_stock(model, gradients=16)
    model.set_adapter("other")
    assert_matches_stock(model, gradients=8)


def test_disabling_and_merging():
    base = tiny_model("Qwen3Moe", "cpu", torch.float32)
    plain = step(base)["logits"]
    model = peft.get_peft_model(base, config())
    with torch.no_grad():
        with model.disable_adapter():
            assert torch.equal(step(model)["logits"], plain)
        expected = step(model)
        assert not torch.allclose(expected["logits"], plain, atol=0.1)
        model.merge_adapter()
        assert_close(step(model), expected, roundings=64)
        model.unmerge_adapter()
        assert_close(step(model.merge_and_unload()), expected, roundings=64)


def test_a_gate_of_the_modules_own():
    model = adapted()
    for layer in model.base_model.model.model.layers:
        layer.mlp.experts.get_base_layer().act_fn = torch.nn.Tanh()
    assert_matches_stock(model, gradients=8)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing(use_reentrant):
    model = adapted().train()
    expected = step(model)
    model.activation_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_close(step(model), expected, roundings=0)


def test_it_compiles():
    wrapper = adapted().base_model.model.model.layers[0].mlp.experts
    given = torch.randn(5, 32), torch.randint(8, (5, 2)), torch.rand(5, 2)
    found = torch.compile(wrapper, fullgraph=True, backend="aot_eager")(*given)
    assert torch.equal(found, wrapper(*given))


def test_an_adapter_for_more_experts_than_a_rank_holds_is_refused():
    wrapper = adapted().base_model.model.model.layers[0].mlp.experts
    for weight in wrapper.get_base_layer().parameters():
        weight.data = weight.data[:4]
    with pytest.raises(NotImplementedError, match="for 8 experts, but this rank holds 4"):
        wrapper(torch.randn(5, 32), torch.randint(4, (5, 2)), torch.rand(5, 2))


def test_its_files_load_in_stock_peft(tmp_path):
    base = tiny_model("GptOss", "cpu", torch.float32)
    stock = copy.deepcopy(base)
    stock.set_experts_implementation("eager")
    model = peft.get_peft_model(base, config())
    model.save_pretrained(tmp_path)
    with torch.no_grad():
        assert_close(step(model), step(peft.PeftModel.from_pretrained(stock, tmp_path)), 32)


def test_experts_that_bypass_groupmm_do_not_drop_their_adapter():
    model = adapted()
    experts = model.base_model.model.model.layers[0].mlp.experts.get_base_layer()
    experts.forward = lambda x, *_: x
    with pytest.raises(groupmm.UnsupportedOptionError, match="without its adapter"):
        step(model)


def test_a_hook_that_is_bypassed_is_an_error(monkeypatch):
    monkeypatch.setattr(ParamWrapper, "_activate_lora", ParamWrapper._activate_lora.__wrapped__)
    with pytest.raises(groupmm.UnsupportedOptionError, match="a way that groupmm does not know"):
        step(adapted())


@pytest.mark.parametrize("change", ["hook", "layout"])
def test_a_peft_that_has_changed_is_an_error(monkeypatch, change):
    def reordered(self, name):
        left, right, scale = theirs(self, name)
        return left.flip(0), right, scale

    model, theirs = adapted(), ParamWrapper.get_delta_factors
    monkeypatch.setattr(ParamWrapper, "forward", ParamWrapper.forward)  # so that it is put back
    if change == "hook":
        monkeypatch.delattr(ParamWrapper, "_activate_lora")
    else:
        monkeypatch.setattr(ParamWrapper, "get_delta_factors", reordered)
    _experts_peft.serve_peft.__wrapped__()
    text = "has no _activate_lora" if change == "hook" else "a layout"
    with pytest.raises(groupmm.UnsupportedOptionError, match=text):
        step(model)


@pytest.mark.parametrize("name", ["Qwen3Moe", "GptOss"])
@pytest.mark.parametrize("form", ["mxfp4", "fp8"])
def test_quantised_experts_match_stock_peft_on_the_same_values(device, name, form, tmp_path):
    widths = {"intermediate_size": 64, "moe_intermediate_size": 64, "num_hidden_layers": 1}
    layout = getattr(transformers, f"{name}Config")(**SHARED | MODELS[name] | widths)
    base = transformers.AutoModelForCausalLM.from_config(
        layout, experts_implementation="groupmm", dtype=torch.bfloat16
    ).to(device)
    stock = copy.deepcopy(base)
    groupmm.transformers.quantize_experts(base, form)
    packed, plain = (model.model.layers[0].mlp.experts for model in (base, stock))
    for weight in "gate_up_proj", "down_proj":
        values = weights_of(packed, weight).stack.dequantize(torch.bfloat16)
        getattr(plain, weight).data.copy_(values if plain.is_transposed else values.mT)

    model = peft.get_peft_model(base, config())
    model.save_pretrained(tmp_path)
    expected = step(peft.PeftModel.from_pretrained(stock, tmp_path, is_trainable=True), "eager")
    assert len(expected) == 5
    assert_close({key: x.bfloat16() for key, x in step(model).items()}, expected, roundings=16)
    with pytest.raises(groupmm.UnsupportedOptionError, match="is quantised"):
        model.merge_adapter()


def test_the_example_learns_saves_and_generates(tmp_path, monkeypatch, capsys):
    example = runpy.run_path(Path(__file__).parents[2] / "examples/finetune_4bit.py")
    words = sorted({"<end>", *" ".join(example["TEXTS"]).split()})
    splitter = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}, "<end>")
    )
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, eos_token="<end>")
    widths = {"moe_intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": len(words)}
    layout = transformers.Qwen3MoeConfig(**SHARED | MODELS["Qwen3Moe"] | widths)
    for part in tokenizer, transformers.AutoModelForCausalLM.from_config(layout):
        part.save_pretrained(tmp_path / "model")

    flags = ["--output", str(tmp_path / "adapter"), "--steps", "30", "--learning-rate", "0.01"]
    monkeypatch.setattr(sys, "argv", ["finetune_4bit.py", str(tmp_path / "model"), *flags])
    example["main"]()
    assert capsys.readouterr().out.splitlines()[-1].startswith(example["TEXTS"][0])
