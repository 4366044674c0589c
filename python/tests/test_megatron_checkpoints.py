"""Megatron's checkpoints of the example's adapter. This file is also the ranks' program."""

import contextlib
import itertools
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from ranks import run_on_ranks
from torch import distributed

from groupmm.compat.transformer_engine import GroupedLinear

EXAMPLE = Path(__file__).parents[2] / "examples/megatron_experts.py"
RANKS, EXPERTS, HIDDEN, INNER = 4, 4, 8, 12
# The prefix and offsets of the first of one layer, as a `TransformerBlock` gives them.
PREFIX, LAYER = "layers.mlp.experts.", ((0, 0, 1),)


class Experts:
    """A `TEGroupedMLP` or a `SequentialMLP`, whose groups are not those of `parallel_state`."""

    def __init__(self, example, ep, tp=1, *, gated=False, bias=False, kind="separate"):
        self.groups = example["ProcessGroupCollection"]()
        self.groups.ep, self.groups.expt_tp, self.groups.expt_dp = groups_of(ep, tp)
        self.gated = gated
        config = example["TransformerConfig"](
            num_layers=1,
            hidden_size=HIDDEN,
            num_attention_heads=1,
            num_moe_experts=EXPERTS,
            moe_ffn_hidden_size=INNER,
            gated_linear_unit=gated,
            add_bias_linear=bias,
            expert_model_parallel_size=ep,
            use_cpu_initialization=True,
            perform_initialization=False,
        )
        spec = example["SEQUENTIAL_SPEC" if kind == "sequential" else "EXPERTS_SPEC"]
        initialise, stacks = GroupedLinear.__init__, kind == "stacked"

        def with_stacks(*arguments, **options):
            initialise(
                *arguments, **options, single_grouped_weight=stacks, single_grouped_bias=stacks
            )

        with mock.patch.object(GroupedLinear, "__init__", with_stacks):
            self.module = example["build_module"](
                spec, EXPERTS // ep, config, pg_collection=self.groups
            )
        for parameter in self.module.parameters():
            parameter.data.fill_(-1)

    def share(self, name, index):
        """This rank's part of a local expert's parameter, no two of whose numbers are the same."""
        ep, tp = self.groups.ep, self.groups.expt_tp
        expert, is_first = ep.rank() * (EXPERTS // ep.size()) + index, "fc1" in name
        shape = (1 + self.gated, INNER, HIDDEN) if is_first else (1, HIDDEN, INNER)
        shape = shape[:2] if "bias" in name else shape
        whole = torch.arange(float(torch.Size(shape).numel())).view(shape) + 1000 * expert
        if is_first or "weight" in name:
            whole = whole.chunk(tp.size(), 1 if is_first else 2)[tp.rank()]
        return whole.flatten(0, 1)

    def right_values(self):
        for name, parameter in self.module.named_parameters():
            if name.startswith("local_experts"):
                yield parameter, self.share(name, int(name.split(".")[1]))
            elif name[-1].isdigit():
                yield parameter, self.share(name, int(name[-1]))
            else:
                yield parameter, torch.stack([self.share(name, i) for i in range(len(parameter))])

    def sharded(self, metadata=None):
        return self.module.sharded_state_dict(PREFIX, LAYER, dict(metadata or {}))

    def save(self, folder, metadata=None):
        from megatron.core import dist_checkpointing

        for parameter, value in self.right_values():
            parameter.data.copy_(value)
        folder.mkdir(exist_ok=True)
        distributed.barrier()
        dist_checkpointing.save(self.sharded(metadata), folder)

    def assert_loads(self, folder, metadata=None, **options):
        from megatron.core import dist_checkpointing

        state = dist_checkpointing.load(self.sharded(metadata), folder, **options)
        self.module.load_state_dict({key.removeprefix(PREFIX): x for key, x in state.items()})
        for parameter, value in self.right_values():
            assert torch.equal(parameter, value)


def groups_of(ep, tp, made={}):  # noqa: B006, a cache
    if (ep, tp) not in made:
        grid = torch.arange(RANKS).flip(0).view(ep, tp, -1)
        lines = (grid.movedim(axis, 2).flatten(0, 1).sort().values.tolist() for axis in range(3))
        made[ep, tp] = [distributed.new_subgroups_by_enumeration(ranks)[0] for ranks in lines]
    return made[ep, tp]


@contextlib.contextmanager
def version_1():
    """`GroupedLinear` had no `sharded_state_dict`."""
    [owner] = [kind for kind in GroupedLinear.__mro__ if "sharded_state_dict" in vars(kind)]
    method = owner.sharded_state_dict
    del owner.sharded_state_dict
    yield
    owner.sharded_state_dict = method


def check_resharding(example, folders):
    for gated, singleton in itertools.product([False, True], repeat=2):
        metadata = {"singleton_local_shards": singleton}
        Experts(example, 2, 2, gated=gated).save(folder := next(folders), metadata)
        for layout, kind in (
            ((2, 2), "separate"),
            ((4, 1), "separate"),
            ((1, 2), "stacked"),
            ((2, 1), "sequential"),
        ):
            Experts(example, *layout, gated=gated, kind=kind).assert_loads(
                folder, metadata, strict="raise_all"
            )


def check_biases_and_stacks(example, folders):
    for saved, loaded in (
        ("stacked", "sequential"),
        ("sequential", "separate"),
        ("separate", "stacked"),
    ):
        options = {"gated": saved != "sequential", "bias": True}
        Experts(example, 2, kind=saved, **options).save(folder := next(folders))
        Experts(example, 1, kind=loaded, **options).assert_loads(folder, strict="raise_all")


def check_extra_state(example, folders):
    saved, loaded = Experts(example, 2), Experts(example, 2)
    first = 2 * saved.groups.ep.rank()
    states = [torch.tensor([expert], dtype=torch.uint8) for expert in (first, first + 1)]
    saved.module.linear_fc1.set_extra_state(states)
    saved.save(folder := next(folders))
    loaded.assert_loads(folder)
    assert loaded.module.linear_fc1.get_extra_state() == states
    assert loaded.module.linear_fc2.get_extra_state().numel() == 0


def check_optimizer_state(example, folders):
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing import optimizer

    def sharded_moments(experts):
        parameters, moments = zip(*experts.right_values(), strict=True)
        shards = optimizer.get_param_id_to_sharded_param_map(experts.sharded(), parameters)
        return moments, {
            str(index): optimizer.make_sharded_optimizer_tensor(shards[index], x.clone(), "moment")
            for index, x in enumerate(moments)
        }

    (folder := next(folders)).mkdir(exist_ok=True)
    distributed.barrier()
    dist_checkpointing.save(sharded_moments(Experts(example, 2, 2, gated=True))[1], folder)
    moments, shards = sharded_moments(Experts(example, 4, gated=True))
    for shard in shards.values():
        shard.data.zero_()
    found = dist_checkpointing.load(shards, folder)
    assert all(torch.equal(found[str(index)], x) for index, x in enumerate(moments))


def check_version_1(example, folders):
    for singleton in False, True:
        options, metadata = (
            {"gated": singleton, "bias": True},
            {"singleton_local_shards": singleton},
        )
        with version_1():
            Experts(example, 1, **options).save(whole := next(folders), metadata)
            Experts(example, 2, **options).save(half := next(folders), metadata)
        for ep, strict in (1, "assume_ok_unexpected"), (2, "raise_all"):
            Experts(example, ep, **options).assert_loads(whole, metadata, strict=strict)
            with pytest.raises(ValueError, match=r"has 2 experts .* but the model has 4"):
                Experts(example, ep, **options).assert_loads(half, metadata, strict=strict)


def check_global_groups(example, folders):
    from megatron.core import parallel_state

    shard = GroupedLinear(2, 8, 8, device="cpu").sharded_state_dict()["weight1"]
    expert = 2 * parallel_state.get_expert_model_parallel_rank() + 1
    assert (shard.key, shard.global_shape, shard.global_offset) == (
        "weight",
        (4, 8, 8),
        (expert, 0, 0),
    )

    layer = Experts(example, 1, 2).module.linear_fc1
    layer.parallel_mode = None
    with pytest.raises(ValueError, match="`parallel_mode` is None"):
        layer.sharded_state_dict()
    parallel_state.destroy_model_parallel()
    with pytest.raises(ValueError, match="needs the process group `ep`"):
        GroupedLinear(2, 8, 8, device="cpu").sharded_state_dict()


def run_rank(root):
    example = runpy.run_path(str(EXAMPLE))
    from megatron.core import parallel_state
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    # Megatron's writer wants a GPU for a flag, and psutil for its log.
    torch.cuda.synchronize, torch.cuda.current_device = lambda: None, lambda: "cpu"
    filesystem_async._process_memory = lambda: 0
    distributed.init_process_group("gloo")
    parallel_state.initialize_model_parallel(expert_model_parallel_size=2)
    folders = (Path(root) / str(number) for number in itertools.count())
    for check in (
        check_resharding,
        check_biases_and_stacks,
        check_extra_state,
        check_optimizer_state,
        check_version_1,
        check_global_groups,
    ):
        check(example, folders)
    distributed.barrier()
    print(f"rank {distributed.get_rank()} matches\n", end="")
    distributed.destroy_process_group()


@pytest.mark.usefixtures("megatron")
def test_each_rank_gets_its_own_experts_back(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # the ranks would have to share one
    assert run_on_ranks(RANKS, __file__, tmp_path).count("matches") == RANKS


if __name__ == "__main__":
    run_rank(sys.argv[1])
