"""Finds the quantised experts in a checkpoint, and names their tensors for transformers' loader.

A config does not say which experts are quantised, nor the types and shapes of their tensors, so
those are read from the headers of the files.
"""

import copy
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.core_model_loading import (
    ConversionOps,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.modeling_utils import load_state_dict, str_to_torch_dtype

from . import ArgumentError, UnsupportedOptionError
from ._experts_weights import PROJECTIONS, hold, is_quantized, plain_shape, projections

_TYPES = {
    **str_to_torch_dtype,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
}


class _Rename(ConversionOps):
    def convert(  # type: ignore[override]
        self, input_dict: dict[str, Any], target_patterns: list[str], **_: Any
    ) -> dict[str, Any]:
        [[tensor]] = input_dict.values()
        return {target_patterns[0]: tensor}

    @property
    def reverse_op(self) -> ConversionOps:
        return self


class CodesConverter(WeightConverter):
    """Loads codes into a parameter such as `down_proj`.

    Other layers may have plain weights under that name, so it saves only the parameters `names`.
    """

    __slots__ = "is_saving", "names"

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.is_saving = False
        self.names: Collection[str] = ()

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        if self.is_saving and source_key not in self.names:
            return source_key, None
        return super().rename_source_key(source_key)

    def reverse_transform(self) -> Any:
        # Converters are looked up by their patterns, so these differ from those of plain weights.
        sources = [rf"{pattern}(?!\w)" for pattern in self._original_target_patterns]
        operations = [operation.reverse_op for operation in reversed(self.operations)]
        reverse: Any = self.copy(sources, self._original_source_patterns, operations=operations)
        reverse.is_saving, reverse.names = True, self.names
        return reverse


def stacked_codes(suffix: str) -> list[Any]:
    """For a checkpoint that has all of a projection's codes under its name and that suffix."""
    return [CodesConverter(f"\\.{x}{suffix}", f"\\.{x}", [_Rename()]) for x in PROJECTIONS]


def joins_experts(conversion: Any) -> bool:
    """Whether it is a model's converter from the `weight` of each expert to a projection."""
    if not isinstance(conversion, WeightConverter):
        return False
    sources, targets = conversion.source_patterns, conversion.target_patterns
    are_weights = all(source.endswith(".weight") for source in sources)
    return are_weights and all(target.rpartition(".")[2] in PROJECTIONS for target in targets)


def joining(converter: Any, stored: str, suffix: str) -> Any:
    """That converter for the experts' tensors named `stored`, which it gives that suffix."""
    sources = [x.removesuffix("weight") + stored for x in converter._original_source_patterns]
    targets = [x + suffix for x in converter._original_target_patterns]
    kind = WeightConverter if suffix else CodesConverter
    found = kind(sources, targets, list(converter.operations), force_cpu=converter.force_cpu)
    found.scope_prefix = converter.scope_prefix
    found.base_model_prefix = converter.base_model_prefix
    return found


def _headers(files: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
    for file in map(str, files):
        if not file.endswith(".safetensors"):
            yield from load_state_dict(file, map_location="meta").items()
            continue
        # transformers' reader knows no E8M0.
        with safe_open(file, framework="pt") as opened:
            for key in opened.keys():  # noqa: SIM118, it is no dictionary
                stored = opened.get_slice(key)
                if (dtype := _TYPES.get(stored.get_dtype())) is None:
                    raise UnsupportedOptionError("{} has the type {}", key, stored.get_dtype())
                yield key, torch.empty(stored.get_shape(), dtype=dtype, device="meta")


def stored_tensors(
    model: Any, files: Sequence[str], conversions: list[Any], experts: Collection[str]
) -> dict[str, Tensor]:
    """What the loader would make of the files, on the meta device, by the model's own names.

    Outside the modules `experts`, only the types are right.
    """
    renamings = [x for x in conversions if isinstance(x, WeightRenaming)]
    converters = [x for x in conversions if isinstance(x, WeightConverter)]
    by_pattern = {pattern: x for x in converters for pattern in x.source_patterns}
    modules, prefix = dict(model.named_modules()), f"{model.base_model_prefix}."

    def in_model(name: str) -> str | None:
        names = name.removeprefix(prefix), prefix + name, name
        return next((x for x in names if x.rpartition(".")[0] in modules), None)

    found: dict[str, Tensor] = {}
    gathered: dict[str, Any] = {}
    for key, tensor in sorted(_headers(files), key=lambda item: dot_natural_key(item[0])):
        renamed, pattern = rename_source_key(key, renamings, converters)
        if (name := in_model(renamed)) is None or pattern is None:
            found[name or in_model(key) or key] = tensor
        elif name.rpartition(".")[0] in experts:
            if name not in gathered:
                gathered[name] = copy.deepcopy(by_pattern[pattern])
            gathered[name].add_tensor(name, key, pattern, tensor)
        else:
            targets = by_pattern[pattern].target_patterns
            found |= {name.replace(targets[0], target): tensor for target in targets}
    for name, converter in gathered.items():
        try:
            found |= converter.convert(name, model=model, config=model.config)
        except (IndexError, RuntimeError) as error:
            rule = "the tensors of {} cannot be joined: {}"
            raise UnsupportedOptionError(rule, name, error) from error
    return found


def _is_readable(name: str, tensors: dict[str, Tensor], module: Any, is_apart: bool) -> bool:
    """Whether a module that held them would have weights of the shape that this one has."""
    stand_in: Any = nn.Module()
    stand_in.is_transposed = module.is_transposed
    hold(stand_in, tensors, is_apart)
    if name not in tensors or not is_quantized(stand_in, name):
        return False
    if f"{name}_zero_point" in tensors and tensors[name].dtype != torch.int32:
        return False
    try:
        return plain_shape(stand_in, name) == tuple(getattr(module, name).shape)
    except (ArgumentError, AttributeError):
        return False


def quantized_tensors(
    stored: dict[str, Tensor], path: str, module: Any, is_apart: bool
) -> dict[str, Tensor]:
    """Those of that module's quantised projections, by their names in it."""
    found: dict[str, Tensor] = {}
    for name in projections(module):
        where = f"{path}.{name}"
        keys = [key for key in stored if key.startswith(where) and key != f"{where}_bias"]
        tensors = {key.removeprefix(f"{path}."): stored[key] for key in keys}
        if tensors.keys() <= {name}:
            continue
        if f"{name}_g_idx" in tensors:
            raise UnsupportedOptionError("{} has act-order, which is not supported", where)
        if not _is_readable(name, tensors, module, is_apart):
            shapes = ", ".join(f"{key} {x.dtype} {list(x.shape)}" for key, x in tensors.items())
            raise UnsupportedOptionError("{} has a format that is not supported: {}", where, shapes)
        found |= tensors
    return found
