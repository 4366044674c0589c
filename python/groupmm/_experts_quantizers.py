"""Quantizers for transformers that keep a checkpoint's experts packed.

Each extends the one that transformers has for its method, which still serves the other layers. It
becomes that one again if it cannot serve the experts.
"""

import copy
import functools
import re
import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange
from transformers.quantizers.auto import AutoHfQuantizer
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from . import ArgumentError, UnsupportedOptionError
from . import _experts_checkpoints as checkpoints
from . import _experts_fnuz as fnuz
from . import _experts_fp8_linears as linears
from . import _experts_widened_linears as widened
from ._experts_selection import NAME, experts_of, select_everywhere
from ._experts_weights import check_fp8_config, hold


class _Packing(HfQuantizer):
    requires_calibration = False
    is_trainable = is_qat_trainable = is_compileable = True
    # transformers' own quantizer.
    stock: ClassVar[Any]
    # The suffix of the parameter for each tensor that a checkpoint may have for one expert.
    suffixes: ClassVar[dict[str, str]] = {}
    # Or that of the codes, if it has them stacked already.
    stacked: ClassVar[str | None] = None
    # The experts' quantised tensors, by their full names.
    held: dict[str, Tensor]

    def validate_environment(self, *_: Any, **__: Any) -> None:
        """The experts need neither a GPU nor kernels from the Hub."""

    def preprocess_model(self, model: Any, dtype: Any = None, **keywords: Any) -> None:
        try:
            layers = self._plan(model, keywords["checkpoint_files"])
        except ArgumentError as reason:
            if self.stock is None:
                raise
            warnings.warn(f"groupmm leaves the checkpoint to transformers: {reason}", stacklevel=1)
            layers = {}
        if not layers and self.stock is not None:
            self.__class__ = self.stock
            self.validate_environment(device_map=keywords.get("device_map"))
            self.preprocess_model(model, dtype, **keywords)
            return
        is_apart = self._has_halves_apart(model)
        for path, tensors in layers.items():
            hold(module := model.get_submodule(path), tensors, is_apart)
            # Its initialisation is for plain weights.
            names = [f"{path}.{name}" for name, _ in module.named_parameters(recurse=False)]
            module._is_hf_initialized = all(name in self.stored_types for name in names)
        self.held = {f"{path}.{name}": x for path in layers for name, x in layers[path].items()}
        super().preprocess_model(model, dtype, **keywords)

    def _has_halves_apart(self, model: Any) -> bool:
        joins = filter(checkpoints.joins_experts, get_model_conversion_mapping(model))
        return bool(self.suffixes) and any(len(x.source_patterns) > 1 for x in joins)

    def _plan(self, model: Any, files: list[str] | None) -> dict[str, dict[str, Tensor]]:
        """The parameters that each module of quantised experts needs. It changes no module."""
        if not (experts := experts_of(model)):
            return {}
        if files is None:
            raise UnsupportedOptionError("its tensors are not in files")
        if not _can_be_sharded(getattr(model.config, "distributed_config", None)):
            raise UnsupportedOptionError(
                "packed experts are sharded only with ep_size = tp_size, without FSDP or a pipeline"
            )
        self.held = {}
        conversions = self.update_weight_conversions(get_model_conversion_mapping(model), model)
        stored = checkpoints.stored_tensors(model, files, conversions, experts)
        self.stored_types = {name: tensor.dtype for name, tensor in stored.items()}
        is_apart, layers = self._has_halves_apart(model), {}
        for path, (module, wanted) in experts.items():
            if tensors := checkpoints.quantized_tensors(stored, path, module, is_apart):
                if wanted != NAME:
                    rule = 'the packed experts {} have the implementation "{}", and not "{}"'
                    raise UnsupportedOptionError(rule, path, wanted, NAME)
                layers[path] = tensors
        return layers

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        joins = [x for x in weight_conversions if checkpoints.joins_experts(x)]
        others = [x for x in weight_conversions if x not in joins]
        stacked = [] if self.stacked is None else checkpoints.stacked_codes(self.stacked)
        ours = [checkpoints.joining(x, *pair) for x in joins for pair in self.suffixes.items()]
        for converter in *ours, *stacked:
            if isinstance(converter, checkpoints.CodesConverter):
                converter.names = {name for name in self.held if self._is_renamed(name)}
        # The first converter that matches loads a tensor, and the last one saves it.
        return [*joins, *ours, *self._conversions_of_others(others, model), *stacked]

    def update_parallel_plan(self, model: Any, plan: dict[str, str]) -> None:
        """Scales are sharded with their codes."""
        super().update_parallel_plan(model, plan)
        names = {re.sub(r"\.\d+\.", ".*.", name) for name in self.held}
        plan |= {name: plan[key] for key in plan for name in names if name.startswith(f"{key}_")}

    def _is_renamed(self, name: str) -> bool:
        """Whether the checkpoint has those codes under another name than plain weights."""
        return True

    def _conversions_of_others(self, conversions: list[Any], model: Any) -> list[Any]:
        return super().update_weight_conversions(conversions, model)  # type: ignore[no-any-return, no-untyped-call]

    def postprocess_model(self, model: Any, **keywords: Any) -> Any:
        for name, planned in self.held.items():
            parameter = model.get_parameter(name).requires_grad_(False)
            # Dispatching to several devices makes the parameters anew, without the loader's mark.
            is_dispatched = hasattr(model.get_submodule(name.rpartition(".")[0]), "_hf_hook")
            is_loaded = is_dispatched or getattr(parameter, "_is_hf_initialized", False)
            if not is_loaded or parameter.element_size() != planned.element_size():
                raise RuntimeError(
                    f"transformers did not load `{name}` as the checkpoint stores it, so groupmm "
                    "cannot keep the experts packed with this release"
                )
        return super().postprocess_model(model, **keywords)


def _can_be_sharded(distributed: Any) -> bool:
    """FSDP takes no integer parameters, and tensor parallelism alone may split an expert."""
    if distributed is None:
        return True
    return bool(
        distributed.dp_size == distributed.pp_size == 1
        and distributed.ep_size == distributed.tp_size
    )


class _Mxfp4(_Packing, Mxfp4HfQuantizer):
    stock, stacked = Mxfp4HfQuantizer, "_blocks"

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        """Only the experts are quantised."""

    def _conversions_of_others(self, conversions: list[Any], model: Any) -> list[Any]:
        return conversions

    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict[str, str]]:
        return None, {}


class _CompressedTensors(_Packing, CompressedTensorsHfQuantizer):  # type: ignore[misc]
    """The other layers are widened, as transformers has them, and compressed again to be saved."""

    stock = CompressedTensorsHfQuantizer
    suffixes: ClassVar = {
        "weight_packed": "",
        **{
            f"weight_{x}": f"_{x}"
            for x in ("scale", "global_scale", "zero_point", "shape", "g_idx")
        },
        # The experts do not quantise their inputs. These are only kept to be saved.
        **{f"input_{x}": f"_input_{x}" for x in ("scale", "global_scale", "zero_point")},
    }
    validate_environment = CompressedTensorsHfQuantizer.validate_environment

    @property
    def is_trainable(self) -> bool:  # type: ignore[override]
        return not self.use_fp8_kernel

    def _is_renamed(self, name: str) -> bool:
        """FP8 is stored as `weight`."""
        return not self.held[name].is_floating_point()

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        """A hook would widen them in the first call, but PEFT calls a model without its hooks."""
        widened.leave_activations_plain(model)
        if any(parameter.is_meta for parameter in model.parameters()):
            # Offloaded layers are left to that hook, which marks its config as decompressed.
            self.compressor.quantization_config = copy.deepcopy(self.compressor.quantization_config)
            return
        widened.widen(model)
        self.compressor.remove_decompression_hook(model)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        return widened.state_to_save(model, self.quantization_config.quantization_config), {}


class _Fp8(_Packing, FineGrainedFP8HfQuantizer):
    """Block FP8, with DeepSeek-V4's experts in FP4. The experts keep their own class."""

    stock, suffixes = FineGrainedFP8HfQuantizer, {"weight_scale_inv": "_scale_inv"}

    def _plan(self, model: Any, files: list[str] | None) -> dict[str, dict[str, Tensor]]:
        config = self.quantization_config
        if not experts_of(model):
            return {}
        check_fp8_config(config.weight_block_size, config.activation_scheme)
        if config.weight_block_size is None:
            raise UnsupportedOptionError("its FP8 scales are for whole matrices")
        return super()._plan(model, files)

    def get_modules_to_not_convert(self, model: Any, *arguments: Any) -> list[str]:  # type: ignore[override]
        kept = list(experts_of(model))
        for path, module in model.named_modules():
            if (
                isinstance(module, nn.Linear)
                and f"{path}.weight_scale_inv" not in self.stored_types
            ):
                kept.append(path)
        pattern = "|".join(f"{re.escape(path)}$" for path in kept)
        return [*super().get_modules_to_not_convert(model, *arguments), pattern]

    def _process_model_before_weight_loading(self, model: Any, **keywords: Any) -> None:
        super()._process_model_before_weight_loading(model, **keywords)
        linears.replace(model)

    def _process_model_after_weight_loading(self, model: Any, **keywords: Any) -> Any:
        linears.finish(model)
        return super()._process_model_after_weight_loading(model, **keywords)  # type: ignore[no-untyped-call]

    def postprocess_model(self, model: Any, **keywords: Any) -> Any:
        found = super().postprocess_model(model, **keywords)
        for module, _ in experts_of(model).values():
            fnuz.convert(module)
        return found

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        """transformers gives scales the types that its kernels take."""
        state = model.state_dict()
        fnuz.restore(model, state)
        for name, dtype in self.stored_types.items():
            if name.endswith("scale_inv") and name in state:
                is_bits = dtype == torch.uint8
                state[name] = state[name].view(dtype) if is_bits else state[name].to(dtype)
        return state, {}


class GroupmmConfig(QuantizationConfigMixin):
    """Of a model whose experts `quantize_experts` has quantised."""

    def __init__(self, format: str, **_: Any) -> None:
        self.quant_method, self.format = NAME, format  # type: ignore[assignment]


class _Own(_Packing):
    stock, stacked = None, "_packed"

    def is_serializable(self) -> bool:
        return True


def mark_as_quantized(model: Any, format: str, held: dict[str, Tensor]) -> None:
    """Makes a model what it would be if it had been loaded with those tensors."""
    if (other := getattr(model, "hf_quantizer", None)) is not None:
        other.is_serializable = functools.partial(bool, False)  # a config names only one method
        return
    quantizer = model.hf_quantizer = _Own(GroupmmConfig(format))
    quantizer.held = held
    model.is_quantized, model.quantization_method = True, NAME
    model.config.quantization_config = quantizer.quantization_config
    if (conversions := getattr(model, "_weight_conversions", None)) is None:  # as saving has them
        conversions = get_model_conversion_mapping(model, add_legacy=False)
        conversions = [x for x in conversions if not isinstance(x, PrefixChange)]
    model._weight_conversions = quantizer.update_weight_conversions(conversions, model)


_QUANTIZERS: dict[str, Any] = {
    "mxfp4": _Mxfp4,
    "compressed-tensors": _CompressedTensors,
    "fp8": _Fp8,
    "mxfp8": _Fp8,
}


def quantizer_for(config: Any, method: str, stored: Any, given: Any) -> HfQuantizer | None:
    """For a checkpoint's quantization config and the user's, or None if they ask for widening."""
    if method == NAME:
        if given is not None:
            rule = "`quantization_config` is given, but groupmm has quantised these experts already"
            raise UnsupportedOptionError(rule)
        merged = GroupmmConfig(**stored) if isinstance(stored, dict) else stored
        select_everywhere(config)
    else:
        merged = AutoHfQuantizer.merge_quantization_configs(stored, given)
    if getattr(merged, "dequantize", False):
        return None
    config.quantization_config = merged
    quantizer: HfQuantizer = _QUANTIZERS.get(method, _Own)(merged, pre_quantized=True)
    return quantizer
