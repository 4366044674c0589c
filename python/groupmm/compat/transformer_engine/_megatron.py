"""The part of a distributed checkpoint of Megatron-Core that a `GroupedLinear` holds."""

from __future__ import annotations

from typing import Any

from torch import nn

from ._megatron_upgrade import upgrade_on_load
from ._state_dict import extra_state_name

# Of each kind of parameter, the axis that tensor parallelism divides.
_AXES = {None: {}, "column": {"weight": 0, "bias": 0}, "row": {"weight": 1}}


class MegatronExperts(nn.Module):
    """Without `sharded_state_dict`, Megatron takes all ranks' experts for copies, and keeps one."""

    num_gemms: int
    parallel_mode: str | None
    _pg_collection: Any

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        # Megatron builds its experts' layers with their process groups, which need not be its
        # global ones. Transformer Engine's arguments give a subclass no way to pass them on.
        module = super().__new__(cls)
        module._pg_collection = keywords.get("pg_collection")
        return module

    def _expert_groups(self) -> tuple[Any, Any, Any]:
        """The groups of expert parallelism, and of the experts' tensor and data parallelism."""
        from megatron.core.process_groups_config import ProcessGroupCollection

        names = ["ep", "expt_tp", "expt_dp"]
        groups = self._pg_collection or ProcessGroupCollection.use_mpu_process_groups(names)
        found: list[Any] = [getattr(groups, name, None) for name in names]
        ep, tp, dp = found
        if None in found:
            raise ValueError(
                f"a distributed checkpoint needs the process group `{names[found.index(None)]}`, "
                "from `pg_collection` or else from Megatron's `parallel_state`"
            )
        if tp.size() > 1 and self.parallel_mode is None:
            raise ValueError(
                f"`parallel_mode` is None, but must say how the {tp.size()} ranks of `expt_tp` "
                "share an expert"
            )
        return ep, tp, dp

    def _expert_states(self) -> list[dict[str, Any]]:
        """What each expert would hold as a linear layer of its own."""
        # An optimiser finds its parameters among these by their identity.
        state = self.state_dict(keep_vars=True)
        extra = state["_extra_state"]
        extras = extra if isinstance(extra, list) else [extra] * self.num_gemms
        experts = [{"_extra_state": entry} for entry in extras]
        for index, expert in enumerate(experts):
            for kind in "weight", "bias":
                if kind in state:
                    expert[kind] = state[kind].detach()[index]
                elif f"{kind}{index}" in state:
                    expert[kind] = state[f"{kind}{index}"]
        return experts

    def sharded_state_dict(
        self,
        prefix: str = "",
        sharded_offsets: tuple[tuple[int, int, int], ...] = (),
        metadata: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """This rank's experts for `megatron.core.dist_checkpointing`, in Megatron's own keys.

        The ranks of expert parallelism hold equal, consecutive shares of the experts.
        """
        from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint

        ep, tp, dp = self._expert_groups()
        experts = ep.size() * self.num_gemms
        upgrade_on_load(experts)
        sharded = {}
        for index, state in enumerate(self._expert_states()):
            expert = ep.rank() * self.num_gemms + index
            if (metadata or {}).get("singleton_local_shards"):
                key, offsets = f"{expert}.{prefix}", sharded_offsets
            else:
                place = len(sharded_offsets), expert, experts
                key, offsets = prefix, (*sharded_offsets, place)
            shards = make_sharded_tensors_for_checkpoint(
                state, key, _AXES[self.parallel_mode], offsets, tp_group=tp, dp_cp_group=dp
            )
            for kind in state:
                name = extra_state_name(index) if kind == "_extra_state" else f"{kind}{index}"
                sharded[prefix + name] = shards[key + kind]
        return sharded
