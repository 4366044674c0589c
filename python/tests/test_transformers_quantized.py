"""Quantised checkpoints in transformers: loaded packed, run, trained around and saved."""

import copy
import functools
import json

import pytest
import torch
import transformers
from checkpoints import ATTENTION, EXPERTS, block_fp8, compressed, gpt_oss, plain_model, tensors_in
from ranks import run_on_ranks
from safetensors.torch import load_file, save_file
from test_quantized_formats import FORMATS, assert_same_tensors
from transformers import AutoModelForCausalLM
from transformers.quantizers.base import HfQuantizer
from transformers.trainer_utils import validate_quantization_for_training

import groupmm
from groupmm import _experts_torchao
from groupmm._experts_weights import weights_of
from groupmm.torch import QuantizedWeights
from groupmm.transformers import quantize_experts, set_options

TOKENS = torch.arange(24).view(2, 12) * 5 % 64
BLOCK_FP8 = "FP8", "FP8 with part blocks"
WRITERS = {
    "gpt-oss": gpt_oss,
    "gpt-oss with a plain layer": functools.partial(gpt_oss, layers="1"),
    "DeepSeek-V4": functools.partial(block_fp8, name="DeepseekV4"),
    "FP8": block_fp8,
    "FP8 with part blocks": functools.partial(
        block_fp8, scale_dtype=torch.bfloat16, moe_intermediate_size=96
    ),
    **{
        preset: functools.partial(compressed, preset=preset)
        for preset in ("W4A16_ASYM", "MXFP4", "NVFP4", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8")
    },
    "static FP8": functools.partial(compressed, preset="FP8", name="Mixtral"),
    "W4A16 with a plain layer": functools.partial(
        compressed, preset="W4A16", targets=r".*\.1\.mlp\.experts\.\d+\."
    ),
    **{
        f"{preset} everywhere": functools.partial(
            compressed, preset=preset, targets=f"{EXPERTS}|{ATTENTION}"
        )
        for preset in ("W4A16_ASYM", "NVFP4", "FP8_DYNAMIC")
    },
}


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    groupmm.transformers.register()
    # transformers would fetch it from the Hub.
    monkeypatch.setattr("groupmm._experts_fp8_linears._has_fp8_kernel", lambda: False)


def load(folder, implementation="groupmm", **options):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation=implementation, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def last_experts(model):
    return model.model.layers[-1].mlp.experts


def logits_and_gradients(model, device):
    tokens = TOKENS.to(device)
    output = model.to(device)(tokens, labels=tokens)
    output.loss.backward()
    trained = "embed_tokens.weight", "mlp.gate.weight", "router.weight", "proj_bias"
    found = {name: x.grad for name, x in model.named_parameters() if name.endswith(trained)}
    return found | {"logits": output.logits}


def assert_close(found, expected, bound=2**-5):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name] - tensor).float().norm() <= bound * tensor.float().norm(), name


@pytest.mark.parametrize("name", WRITERS)
def test_a_checkpoint_stays_packed_matches_and_saves_its_bytes(device, name, tmp_path):
    folders = WRITERS[name](tmp_path)
    model, widened = load(folders.packed), load(folders.widened, "eager")
    packed, plain = (last_experts(x).down_proj for x in (model, widened))
    assert 2 * packed.nbytes <= plain.nbytes
    assert not packed.requires_grad
    # Hopper rounds the activations of block FP8 to three bits.
    bound = 2**-3 if name in BLOCK_FP8 and device != "cpu" else 2**-5
    assert_close(logits_and_gradients(model, device), logits_and_gradients(widened, device), bound)
    validate_quantization_for_training(model)

    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(tensors_in(tmp_path / "saved"), tensors_in(folders.packed))
    tokens = TOKENS.to(device)
    assert torch.equal(load(tmp_path / "saved").to(device)(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("name", ["gpt-oss", "FP8", "NVFP4"])
def test_a_packed_model_compiles_generates_and_is_copied(device, name, tmp_path):
    torch.compiler.reset()
    model = load(WRITERS[name](tmp_path).packed).to(device)
    tokens, experts = TOKENS.to(device), last_experts(model)
    assert model.generate(tokens[:1], max_new_tokens=2).shape == (1, 14)
    assert torch.equal(copy.deepcopy(model)(tokens).logits, model(tokens).logits)
    x, ids = torch.randn(12, 128, device=device).bfloat16(), tokens.T % 2
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, ids, x[:, :2]), experts(x, ids, x[:, :2]))


@pytest.mark.parametrize("name", BLOCK_FP8)
def test_block_fp8_has_fp8_activations_on_hopper(name, tmp_path, monkeypatch):
    folders, native, scales = WRITERS[name](tmp_path), groupmm._native.moe, []
    monkeypatch.setattr(groupmm.transformers, "tuned_fp8_type", lambda _: torch.float8_e4m3fn)
    monkeypatch.setattr(groupmm._native, "moe", lambda x: scales.append(x.scale_in) or native(x))
    found = logits_and_gradients(load(folders.packed), "cpu")
    assert_close(found, logits_and_gradients(load(folders.widened, "eager"), "cpu"), 2**-3)
    assert [scale is not None for scale in scales] == [True, True]


@pytest.fixture
def on_mi300(monkeypatch):
    for module in "_experts_fnuz", "transformers":
        monkeypatch.setattr(f"groupmm.{module}.tuned_fp8_type", lambda _: torch.float8_e4m3fnuz)


def change_checkpoint(folder, key, change):
    [file] = folder.glob("*.safetensors")
    tensors = {name: x.clone() for name, x in load_file(file).items()}
    change(tensors[f"model.layers.1.mlp.experts.1.down_proj.{key}"].flatten())
    save_file(tensors, file, {"format": "pt"})


@pytest.mark.usefixtures("on_mi300")
@pytest.mark.parametrize("name", BLOCK_FP8)
def test_block_fp8_becomes_fnuz_on_an_mi300_and_saves_its_bytes(name, tmp_path, monkeypatch):
    folders, native, scales = WRITERS[name](tmp_path), groupmm._native.moe, []
    monkeypatch.setattr(groupmm._native, "moe", lambda x: scales.append(x.scale_in) or native(x))
    model = load(folders.packed)
    expected = logits_and_gradients(load(folders.widened, "eager"), "cpu")
    assert_close(logits_and_gradients(model, "cpu"), expected, 2**-3)
    assert [scale is not None for scale in scales] == [True, True]

    every_code = torch.arange(256, dtype=torch.uint8)
    change_checkpoint(
        folders.packed, "weight", lambda x: x.view(torch.uint8)[:256].copy_(every_code)
    )
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("groupmm._experts_fnuz.tuned_fp8_type", lambda _: None)
        model.load_state_dict(load(folders.packed).state_dict())
    for index, converted in enumerate([load(folders.packed), model]):
        assert last_experts(converted).down_proj.dtype == torch.float8_e4m3fnuz
        converted.save_pretrained(tmp_path / str(index))
        assert_same_tensors(tensors_in(tmp_path / str(index)), tensors_in(folders.packed))


@pytest.mark.usefixtures("on_mi300")
def test_experts_whose_scales_would_overflow_stay_as_they_are(tmp_path):
    folder = block_fp8(tmp_path).packed
    change_checkpoint(folder, "weight_scale_inv", lambda x: x.fill_(2.0**127))
    layers = [layer.mlp.experts for layer in load(folder).model.layers]
    assert [x.gate_up_proj.dtype for x in layers] == [torch.float8_e4m3fnuz, torch.float8_e4m3fn]


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("FP8", "mlp.experts.down_proj"),
        ("FP8", "mlp.experts.gate_up_proj_scale_inv"),
        ("FP8", "self_attn.q_proj.weight"),
        ("NVFP4", "mlp.experts.down_proj_global_scale"),
    ],
)
def test_a_quantised_parameter_refuses_its_gradient(name, key, tmp_path):
    model = load(WRITERS[name](tmp_path).packed)
    expected = model(TOKENS).logits
    model.model.layers[0].get_parameter(key).requires_grad_()
    found = model(TOKENS).logits
    assert torch.equal(found, expected)
    torch.autograd.grad(found.sum(), model.model.embed_tokens.weight, retain_graph=True)
    with pytest.raises(groupmm.NotDifferentiableError, match=key.rpartition(".")[2]):
        found.sum().backward()


@pytest.mark.parametrize("name", ["gpt-oss", "FP8"])
def test_a_layer_is_offloaded(name, tmp_path):
    pytest.importorskip("accelerate")
    folder, parts = (
        WRITERS[name](tmp_path).packed,
        ("embed_tokens", "layers.0", "norm", "rotary_emb"),
    )
    places = {f"model.{x}": "cpu" for x in parts} | {"lm_head": "cpu", "model.layers.1": "disk"}
    model = load(folder, device_map=places, offload_folder=tmp_path / "disk")
    assert last_experts(model).down_proj.is_meta
    assert torch.equal(model(TOKENS).logits, load(folder)(TOKENS).logits)


ON_TWO_RANKS = """
import sys, groupmm, torch, transformers
groupmm.transformers.register()
torch.distributed.init_process_group("gloo")
config = transformers.distributed.DistributedConfig(ep_size=2, tp_size=2, tp_plan={})
for folder in sys.argv[1:]:
    whole, model = (
        transformers.AutoModelForCausalLM.from_pretrained(
            folder, experts_implementation="groupmm", distributed_config=x
        )
        for x in (None, config)
    )
    codes = model.model.layers[0].mlp.experts.down_proj.to_local()
    expected, found = (x(torch.arange(24).view(2, 12)).logits for x in (whole, model))
    assert (len(codes), codes.itemsize) == (1, 1)
    assert (found - expected).norm() < 2**-5 * expected.norm()
"""


def test_expert_parallelism_shards_scales_with_their_codes(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    folders = [WRITERS[name](tmp_path / name).packed for name in ("gpt-oss", "FP8", "NVFP4")]
    (tmp_path / "program.py").write_text(ON_TWO_RANKS)
    run_on_ranks(2, tmp_path / "program.py", *folders)


def test_a_base_model_and_another_type_load(tmp_path):
    options = {"experts_implementation": "groupmm", "dtype": torch.float32}
    folders = gpt_oss(tmp_path)
    found, expected = (transformers.AutoModel.from_pretrained(x, **options) for x in folders)
    assert found.layers[0].mlp.experts.down_proj.dtype == torch.uint8
    torch.testing.assert_close(found(TOKENS)[0], expected(TOKENS)[0], rtol=1e-4, atol=1e-4)


def test_widened_layers_have_the_model_s_type(tmp_path):
    folders = WRITERS["NVFP4 everywhere"](tmp_path)
    found, expected = (load(x, dtype=torch.float32) for x in folders)
    assert_close(logits_and_gradients(found, "cpu"), logits_and_gradients(expected, "cpu"))
    found.save_pretrained(tmp_path / "saved")
    assert tensors_in(tmp_path / "saved").keys() == tensors_in(folders.packed).keys()


@pytest.mark.parametrize("preset", ["W4A16_ASYM", "NVFP4"])
def test_a_widened_layer_that_has_changed_is_saved_as_it_is(preset, tmp_path):
    model = load(WRITERS[f"{preset} everywhere"](tmp_path).packed)
    weight = model.model.layers[0].self_attn.q_proj.weight.data
    for folder, values in ("changed", weight + 2**-9), ("changed back", weight.clone()):
        weight.copy_(values)
        model.save_pretrained(tmp_path / folder)
        assert torch.equal(load(tmp_path / folder)(TOKENS).logits, model(TOKENS).logits)
        assert "model.layers.0.self_attn.k_proj.weight_packed" in tensors_in(tmp_path / folder)


@pytest.mark.parametrize("name", ["FP8", "FP8_BLOCK", "NVFP4"])
def test_a_cast_is_named_as_the_fault(name, tmp_path):
    with pytest.raises(ValueError, match="do not cast"):
        load(WRITERS[name](tmp_path).packed).to(torch.bfloat16)(TOKENS)


def test_a_request_to_widen_is_followed(tmp_path):
    folders, config = gpt_oss(tmp_path), transformers.Mxfp4Config(dequantize=True)
    found, expected = load(folders.packed, quantization_config=config), load(folders.widened)
    assert torch.equal(last_experts(found).down_proj, last_experts(expected).down_proj)


def test_another_format_is_widened_with_a_warning(tmp_path):
    folders = compressed(tmp_path, "W8A16")
    with pytest.warns(UserWarning, match="leaves the checkpoint to transformers"):
        found = load(folders.packed)
    assert torch.equal(last_experts(found).down_proj, last_experts(load(folders.widened)).down_proj)


def test_another_implementation_is_left_alone_and_cannot_take_packed_experts(tmp_path):
    folder = compressed(tmp_path, "W4A16").packed
    assert last_experts(load(folder, "eager")).down_proj.dtype == torch.bfloat16
    with pytest.raises(ValueError, match=r"packed experts model.layers.0.mlp.experts run only"):
        load(folder).set_experts_implementation("eager")


@pytest.mark.parametrize("hook", ["signature", "choice", "conversions"])
def test_a_changed_hook_is_an_error(hook, tmp_path, monkeypatch):
    folder, loader = gpt_oss(tmp_path).packed, transformers.modeling_utils
    if hook == "signature":
        monkeypatch.setattr(HfQuantizer, "update_weight_conversions", lambda self, other: other)
    if hook == "choice":
        monkeypatch.setattr(loader, "get_hf_quantizer", loader.get_hf_quantizer.__wrapped__)
        stock = transformers.quantizers.quantizer_mxfp4.Mxfp4HfQuantizer
        monkeypatch.setattr(stock, "validate_environment", lambda *_, **__: None)
    if hook == "conversions":
        monkeypatch.setattr(loader, "get_model_conversion_mapping", lambda *_: [])
    with pytest.raises(RuntimeError, match=r"cannot keep (the )?experts packed"):
        load(folder)


@pytest.mark.parametrize("name", ["GptOss", "Mixtral"])
@pytest.mark.parametrize("format", FORMATS)
def test_quantize_experts_matches_its_widened_weights_and_is_saved(device, format, name, tmp_path):
    model = plain_model(name).to(device)
    widened = copy.deepcopy(model)
    for key, weight in widened.named_parameters():
        if key.endswith("_proj"):
            stack = weight.data if name == "GptOss" else weight.data.mT
            stack.copy_(QuantizedWeights.quantize(stack, format).dequantize())
    quantize_experts(model, format)
    assert 2 * last_experts(model).down_proj.nbytes <= last_experts(widened).down_proj.nbytes
    assert_close(logits_and_gradients(model, device), logits_and_gradients(widened, device))
    validate_quantization_for_training(model)

    model.save_pretrained(tmp_path)
    assert (
        json.loads((tmp_path / "config.json").read_text())["quantization_config"]["format"]
        == format
    )
    assert_same_tensors(
        AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict()
    )
    with pytest.raises(ValueError, match="must be a plain parameter"):
        quantize_experts(model, format)


def test_a_refusal_to_quantize_leaves_the_model_as_it_was():
    model = plain_model("Mixtral", intermediate_size=48)
    with pytest.raises(ValueError, match="K = 48"):
        quantize_experts(model, "mxfp4")
    last_experts(model).down_proj.data[-1, 0, 0] = torch.nan
    with pytest.raises(ValueError, match="down_proj has NaN"):
        quantize_experts(model, "fp8")
    assert {x.dtype for x in model.parameters()} == {torch.bfloat16}
    with pytest.raises(ValueError, match="has no experts"):
        quantize_experts(model.lm_head, "mxfp4")


@pytest.mark.parametrize("hidden_act", ["silu", "mish"])
def test_options_reach_every_call(hidden_act, monkeypatch):
    model, seen = plain_model("Mixtral", hidden_act=hidden_act), []
    with pytest.raises(ValueError, match="takes no such options"):
        set_options(model, batch_invariant=True)
    quantize_experts(model, "int4")
    with pytest.raises(ValueError, match="`max_sms`"):
        set_options(model, max_sms=0)
    set_options(model, batch_invariant=True)
    for name in "moe", "multiply":
        native = getattr(groupmm._native, name)
        monkeypatch.setattr(groupmm._native, name, lambda x, f=native: seen.append(x) or f(x))
    model(TOKENS)
    assert [call.options.batch_invariant for call in seen] == [True] * (
        2 if hidden_act == "silu" else 4
    )


INTX = {
    "int4": (torch.int4, "SYMMETRIC"),
    "int3 with zero points": (torch.int3, "ASYMMETRIC"),
    "int4 with float zero points": (torch.int4, "ASYMMETRIC"),
}
TORCHAO = ["fp8", "whole fp8", "mxfp4", "mxfp8", "nvfp4", *INTX, "Int4Tensor", "int8"]


def torchao_tensor(kind, weight):
    quantization = pytest.importorskip("torchao.quantization")
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    if kind in ("mxfp4", "mxfp8"):
        element = torch.float4_e2m1fn_x2 if kind == "mxfp4" else torch.float8_e4m3fn
        return MXTensor.to_mx(weight, element, 32)
    if kind == "nvfp4":
        return NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=weight.new_tensor(0.01).float())
    if kind in INTX:
        element, mapping = INTX[kind]
        tensor = quantization.IntxUnpackedToInt8Tensor.from_hp(
            weight, [1, 1, 32], element, mapping_type=quantization.MappingType[mapping]
        )
        tensor.zero_point = tensor.zero_point + (weight.new_tensor(0.25) if "float" in kind else 0)
        return tensor
    if kind == "Int4Tensor":
        # Making one needs mslk, which has weights of `code * scale + zero_point`.
        codes = torch.randint(256, weight[..., ::2].shape, device=weight.device).to(torch.int8)
        scales, zeros = (torch.rand_like(weight[..., ::32].mT) / 64 for _ in range(2))
        return quantization.Int4Tensor(codes, scales, zeros, [1, 1, 32], weight.shape)
    if kind == "int8":
        return quantization.Int8Tensor.from_hp(weight, quantization.PerRow())
    granularity = quantization.PerRow() if kind == "fp8" else quantization.PerTensor()
    return quantization.Float8Tensor.from_hp(weight, granularity=granularity)


def torchao_models(kind, name, device):
    """One whose experts are of that kind, and one that has them widened."""
    model = plain_model(name, num_hidden_layers=1).to(device)
    widened, experts = copy.deepcopy(model), last_experts(model)
    model.set_experts_implementation("groupmm")
    for key in "gate_up_proj", "down_proj":
        tensor = torchao_tensor(kind, getattr(experts, key).data)
        setattr(experts, key, torch.nn.Parameter(tensor, requires_grad=False))
        getattr(last_experts(widened), key).data.copy_(_experts_torchao._widened(tensor))
    return model, widened


@pytest.mark.parametrize("name", ["GptOss", "Mixtral"])
@pytest.mark.parametrize("kind", TORCHAO)
def test_torchao_s_weight_only_tensors_run(device, kind, name):
    model, widened = torchao_models(kind, name, device)
    with torch.inference_mode():
        stack = weights_of(last_experts(model), "down_proj").stack
    assert isinstance(stack, QuantizedWeights) != (kind == "int8")
    assert_close(logits_and_gradients(model, device), logits_and_gradients(widened, device))
    last_experts(model).down_proj.requires_grad_()
    with pytest.raises(groupmm.NotDifferentiableError, match="down_proj requires grad"):
        logits_and_gradients(model, device)


@pytest.mark.parametrize("kind", ["int4", "Int4Tensor"])
def test_torchao_s_4_bit_integers_are_repacked_only_when_they_change(kind):
    (model, _), (other, _) = (torchao_models(kind, "Mixtral", "cpu") for _ in range(2))
    first, second = (weights_of(last_experts(model), "down_proj") for _ in range(2))
    assert first is second
    last_experts(other).down_proj.qdata.neg_()
    model.load_state_dict(other.state_dict())
    assert torch.equal(model(TOKENS).logits, other(TOKENS).logits)


def test_an_adapter_joins_torchao_s_offsets():
    peft = pytest.importorskip("peft")
    targets, found = ["experts.gate_up_proj", "experts.down_proj"], []
    config = peft.LoraConfig(target_modules=[], target_parameters=targets, init_lora_weights=False)
    for model in torchao_models("Int4Tensor", "Mixtral", "cpu"):
        torch.manual_seed(0)
        adapted = peft.get_peft_model(model, config)
        adapted(TOKENS, labels=TOKENS).loss.backward()
        found.append({key: x.grad for key, x in adapted.named_parameters() if x.requires_grad})
    assert_close(*found)
