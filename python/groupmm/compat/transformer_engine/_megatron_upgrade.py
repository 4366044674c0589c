"""Opens the distributed checkpoints that Megatron-Core made of version 1 of `GroupedLinear`.

That had no `sharded_state_dict`. So each expert has a key of its own, as in `linear_fc1.weight3`,
and only the first rank's experts were written.
"""

import dataclasses
import functools
import itertools
import re
import sys
from collections.abc import Iterator
from typing import Any

# With `singleton_local_shards`, the halves of a gated layer have a suffix.
_KEY = re.compile(r"(?P<layer>.*\.|)(?P<kind>weight|bias|_extra_state)(?P<half>_[wv]|)")
# How many experts the program's layers have, which such a layer's keys do not say.
_expert_counts: set[int] = set()


def _without(values: tuple[int, ...], axis: int | None) -> tuple[int, ...]:
    return values if axis is None else values[:axis] + values[axis + 1 :]


def _readings(layer: str, offsets: tuple[int, ...]) -> Iterator[tuple[str, int, int | None]]:
    """What may be the stored layer, the expert and its axis: it is in the key, or an offset."""
    for number in re.finditer(r"(?<![^.])(\d+)\.", layer):
        yield layer[: number.start()] + layer[number.end() :], int(number[1]), None
    if offsets:
        yield layer, offsets[-1], len(offsets) - 1


def _upgrade_tensor(stored: dict[str, Any], layers: set[str], shard: Any) -> Any:
    """The request for the same data by its stored key. Its stored layer is added to `layers`."""
    key = None if shard.key in stored else _KEY.fullmatch(shard.key)
    offsets = shard.global_offset[: shard.prepend_axis_num]
    for layer, expert, axis in _readings(key["layer"], offsets) if key else ():
        assert key is not None
        names = (f"{layer}{key['kind']}{index}{key['half']}" for index in itertools.count())
        found = list(itertools.takewhile(stored.__contains__, names))
        if not found:
            continue
        counts = _expert_counts if axis is None else {shard.global_shape[axis]}
        if len(found) not in counts or expert >= len(found):
            raise ValueError(
                f"the checkpoint has {len(found)} experts in `{layer}{key['kind']}`, but the model "
                f"has {max(counts)}; if it was saved with expert parallelism and no "
                "`sharded_state_dict`, only the first rank's were written"
            )
        layers.add(layer)
        if len(stored[found[expert]].global_shape) == len(shard.global_shape):
            axis = None  # Megatron gave a gated layer that axis itself
        return dataclasses.replace(
            shard,
            key=found[expert],
            global_shape=_without(shard.global_shape, axis),
            global_offset=_without(shard.global_offset, axis),
            axis_fragmentations=_without(shard.axis_fragmentations, axis),
            prepend_axis_num=shard.prepend_axis_num - (axis is not None),
        )
    return shard


def _upgrade_object(layers: set[str], shard: Any) -> Any:
    """A layer had one `_extra_state`, which its first expert now reads."""
    key = _KEY.fullmatch(shard.key)
    for layer, expert, axis in _readings(key["layer"], shard.global_offset) if key else ():
        if layer in layers:
            shape, offset = _without(shard.global_shape, axis), _without(shard.global_offset, axis)
            place = {"global_shape": shape or (1,), "global_offset": offset or (0,)}
            return (
                None if expert else dataclasses.replace(shard, key=f"{layer}_extra_state", **place)
            )
    return shard


def _upgrade(requests: dict[str, Any], stored: dict[str, Any]) -> None:
    from megatron.core.dist_checkpointing.dict_utils import dict_list_map_inplace
    from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor

    layers: set[str] = set()
    dict_list_map_inplace(
        lambda x: _upgrade_tensor(stored, layers, x) if isinstance(x, ShardedTensor) else x,
        requests,
    )
    dict_list_map_inplace(
        lambda x: _upgrade_object(layers, x) if isinstance(x, ShardedObject) else x, requests
    )


def upgrade_on_load(experts: int) -> None:
    """Has `dist_checkpointing.load` ask for the keys that a checkpoint has.

    Megatron tells no module which checkpoint it will load, and has no hook for that. So this wraps
    the step that makes its requests final, which comes before it drops those that it cannot serve.
    """
    from megatron.core.dist_checkpointing import serialization

    is_wrapped = bool(_expert_counts)
    _expert_counts.add(experts)
    if is_wrapped:
        return
    preprocess = serialization.load_preprocess

    @functools.wraps(preprocess)
    def preprocess_and_upgrade(*arguments: Any, **keywords: Any) -> Any:
        result = preprocess(*arguments, **keywords)
        of_load = sys._getframe(1).f_locals
        if strategy := of_load.get("sharded_strategy"):
            _upgrade(result[0], strategy.load_tensors_metadata(of_load["checkpoint_dir"]))
        return result

    serialization.load_preprocess = preprocess_and_upgrade
