"""A model that is given `experts_implementation="groupmm"` runs on it, or is named in an error."""

import types

import pytest
import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import Mxfp4GptOssExperts
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

import groupmm

SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
TOKENS = torch.tensor([[1, 2, 3]])


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Has an entry for each call of `moe`."""
    groupmm.transformers.register()
    found, moe = [], groupmm.transformers.moe
    monkeypatch.setattr(
        groupmm.transformers, "moe", lambda *a, **k: found.append(1) or moe(*a, **k)
    )
    return found


def multimodal(text):
    vision = transformers.CLIPVisionConfig(**SMALL, image_size=8, patch_size=4)
    return transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=63)


def build(config, **options):
    return transformers.LlavaForConditionalGeneration._from_config(config, **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Llama4ForCausalLM", {}),
        ("Llama4ForConditionalGeneration", {}),
        ("JetMoeForCausalLM", {}),
        ("DbrxForCausalLM", {"attn_config": {"rope_theta": 1e4}}),
        ("DogeForCausalLM", {"is_moe": True}),
        ("NllbMoeModel", {"encoder_layers": 4, "decoder_layers": 4, "num_experts": 2}),
        ("SwitchTransformersModel", {}),
    ],
)
def test_experts_outside_the_interface_are_refused(name, options):
    kind = getattr(transformers, name)
    with torch.device("meta"):
        with pytest.raises(ValueError, match=f"{name} cannot use .* never calls"):
            kind._from_config(kind.config_class(**options), experts_implementation="groupmm")
        with pytest.raises(ValueError, match="never calls"):
            kind(kind.config_class(**options, experts_implementation="groupmm"))
        model = kind(kind.config_class(**options))
    before = model.get_experts_implementation()
    with pytest.raises(ValueError, match=f"{name} cannot use .* never calls"):
        model.set_experts_implementation("groupmm")
    assert model.get_experts_implementation() == before


def test_a_checkpoint_of_such_a_model_is_refused(tmp_path):
    config = transformers.Llama4TextConfig(**SMALL, intermediate_size_mlp=32, head_dim=16)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"Llama4ForCausalLM .* is a Llama4TextExperts"):
        AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="groupmm")


@register_quantization_config("packing")
class PackingConfig(QuantizationConfigMixin):
    def __init__(self, is_late=False, **_):
        self.quant_method, self.is_late = "packing", is_late


@register_quantizer("packing")
class Packing(HfQuantizer):
    """Puts in the packed experts of MXFP4, whose own quantizer needs kernels from the Hub."""

    requires_calibration, is_trainable, is_serializable = False, False, lambda *_: False

    def _process_model_before_weight_loading(self, model, **_):
        if not self.quantization_config.is_late:
            self._process_model_after_weight_loading(model)

    def _process_model_after_weight_loading(self, model, **_):
        model.model.layers[-1].mlp.experts = Mxfp4GptOssExperts(model.config)


@pytest.mark.parametrize("is_late", [False, True])
def test_one_packed_layer_is_refused(tmp_path, is_late):
    config = transformers.GptOssConfig(**SMALL | {"num_hidden_layers": 2}, num_local_experts=4)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    options = {"experts_implementation": "groupmm", "quantization_config": PackingConfig(is_late)}
    with pytest.raises(ValueError, match=r"GptOssForCausalLM .*layers.1.* a Mxfp4GptOssExperts"):
        AutoModelForCausalLM.from_pretrained(tmp_path, **options)


def test_a_kernel_in_the_place_of_a_layer_is_refused():
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**SMALL))
    block = model.model.layers[0].mlp
    block.kernel_layer_name, block.forward = "MoE", types.MethodType(lambda _, x: x, block)
    with pytest.raises(ValueError, match=r"MixtralForCausalLM .* `use_kernels`"):
        model.set_experts_implementation("groupmm")


@pytest.mark.parametrize("is_set_later", [False, True])
@pytest.mark.parametrize("name", ["groupmm", {"text_config": "groupmm"}], ids=str)
def test_other_parts_need_no_experts(calls, name, is_set_later):
    options = {} if is_set_later else {"experts_implementation": name}
    model = build(multimodal(transformers.MixtralConfig(**SMALL)), **options)
    if is_set_later:
        model.set_experts_implementation(name)
    model(TOKENS)
    assert calls == [1]
    model.set_experts_implementation({"text_config": "eager"})
    model.set_experts_implementation(model.get_experts_implementation())
    model(TOKENS)
    assert calls == [1]


@pytest.mark.parametrize("key", ["", "vision_config", "language_model"])
def test_a_key_that_misses_all_experts_is_refused(tmp_path, key):
    config, name = multimodal(transformers.MixtralConfig(**SMALL)), {key: "groupmm"}
    model = build(config)
    model.save_pretrained(tmp_path)
    for call in (
        lambda: model.set_experts_implementation(name),
        lambda: build(config, experts_implementation=name),
        lambda: transformers.AutoModel.from_pretrained(tmp_path, experts_implementation=name),
    ):
        with pytest.raises(ValueError, match=r"Llava\w+ .* names no config that has experts"):
            call()


def test_a_model_without_experts_takes_the_name():
    config = transformers.DogeConfig(**SMALL, is_moe=False)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="groupmm")
    model.set_experts_implementation("groupmm")
    assert model(TOKENS).logits.shape == (1, 3, 64)


def test_a_model_of_the_user_s_own_is_switched(calls):
    class Experts(transformers.models.mixtral.modeling_mixtral.MixtralExperts):
        def forward(self, *arguments):
            return 2 * super().forward(*arguments)

    class Model(transformers.PreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.block = nn.ModuleDict({"experts": Experts(transformers.MixtralConfig(**SMALL))})
            self.post_init()

    model = Model(transformers.PretrainedConfig())
    for name in "groupmm", "eager":
        model.set_experts_implementation(name)
        model.block.experts(torch.ones(1, 32), torch.tensor([[0, 1]]), torch.ones(1, 2))
        assert calls == [1]

    Experts.forward = lambda _, x, ids, weights: x
    with pytest.raises(ValueError, match=r"Model cannot use .* `block.experts`"):
        model.set_experts_implementation("groupmm")
