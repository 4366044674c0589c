"""Several gloo ranks against one. This file is also their program."""

import subprocess
import sys

import pytest
import torch
from ranks import run_on_ranks
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from groupmm.distributed import ExpertParallel

EXPERTS, HIDDEN, INNER, TOP_K = 8, 16, 24, 2


def batches(ranks):
    """For each: every rank's count of tokens, and then all tokens, ids, weights and gradients."""
    for name in "zeros", "even", "last rank receives none", "first rank has none", "dropped":
        counts = [0 if name == "first rank has none" and r == 0 else 5 + r for r in range(ranks)]
        x, dy = torch.randn(2, sum(counts), HIDDEN)
        ids, weights = torch.randint(EXPERTS, (len(x), TOP_K)), torch.rand(len(x), TOP_K)
        if name == "zeros":
            x, ids = torch.zeros_like(x), torch.arange(TOP_K).expand_as(ids)
        elif name == "last rank receives none":
            ids %= EXPERTS - EXPERTS // ranks
        elif name == "dropped":
            ids = 2 * ids - 3
        yield counts, x, ids, weights, dy


def loop(w_in, w_out, x, ids, weights):
    result = 0
    for expert in range(EXPERTS):
        gate, up = (x @ w_in[expert]).chunk(2, 1)
        share = (weights * (ids == expert)).sum(1, keepdim=True)
        result = result + share * ((functional.silu(gate) * up) @ w_out[expert])
    return result


def step(call, parameters, x, ids, weights, dy):
    x, weights = x.clone().requires_grad_(len(x) > 0), weights.clone().requires_grad_()
    y = call(x, ids, weights)
    inputs = [weights, *parameters] + ([x] if len(x) else [])
    y.backward(dy)
    grads = [tensor.grad for tensor in inputs]
    for parameter in parameters:
        parameter.grad = None
    return [y, grads[3] if len(x) else x, *grads[:3]]


def check_data_parallelism():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.experts = nn.Linear(HIDDEN, 1), ExpertParallel(EXPERTS, HIDDEN, INNER)

        def forward(self, x):
            return self.experts(x, torch.zeros(len(x), 1).long(), self.router(x))

    x, mesh = (
        torch.ones(2, HIDDEN),
        distributed.init_device_mesh("cpu", (distributed.get_world_size(),)),
    )
    with pytest.raises(ValueError, match="`DistributedDataParallel` has the ranks"):
        DistributedDataParallel(Layer())(x)
    with pytest.raises(ValueError, match="The device mesh of `w_in"):
        fully_shard(Layer(), mesh=mesh)

    layer = Layer()
    expected = layer.experts.w_in.clone()
    names = [name for name, _ in layer.experts.named_parameters("experts")]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(layer, names)
    DistributedDataParallel(layer)(x)
    fully_shard(layer, mesh=mesh, ignored_params=set(layer.experts.parameters()))
    assert torch.equal(layer.experts.w_in, expected)


def run_rank(folder):
    distributed.init_process_group("gloo")
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    alone, _ = distributed.new_subgroups(1)
    torch.manual_seed(0)
    whole = ExpertParallel(EXPERTS, HIDDEN, INNER, group=alone)
    torch.manual_seed(0)
    part = ExpertParallel(EXPERTS, HIDDEN, INNER)
    everything = [whole.w_in, whole.w_out]

    for counts, *batch in batches(ranks):
        expected = step(whole, everything, *batch)
        looped = step(lambda *inputs: loop(*everything, *inputs), everything, *batch)
        torch.testing.assert_close(expected, looped)
        shares = [x.split(counts)[rank] for x in expected[:3]]
        shares += [x.chunk(ranks)[rank] for x in expected[3:]]
        for call in part, torch.compile(lambda *inputs: part(*inputs), backend="aot_eager"):
            found = step(call, [part.w_in, part.w_out], *(x.split(counts)[rank] for x in batch))
            torch.testing.assert_close(found, shares)

    checkpoint.save(part.state_dict(), checkpoint_id=folder)
    loaded = ExpertParallel(EXPERTS, HIDDEN, INNER)
    checkpoint.load(loaded.state_dict(), checkpoint_id=folder)
    assert torch.equal(loaded.w_in, part.w_in)
    assert torch.equal(loaded.w_out, part.w_out)

    check_data_parallelism()

    with pytest.raises(ValueError, match=f"multiple of the {ranks} ranks"):
        ExpertParallel(3, HIDDEN, INNER)
    with pytest.raises(ValueError, match=r"`expert_ids` has shape \[2\]"):
        part(torch.ones(2, HIDDEN), torch.ones(2).long(), torch.ones(2))
    distributed.barrier()
    print(f"rank {rank} matches\n", end="")
    distributed.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_match_one_rank(ranks, tmp_path):
    assert run_on_ranks(ranks, __file__, tmp_path).count("matches") == ranks


def test_f16_results_are_weighted_before_they_are_rounded(device):
    backend = "nccl" if device == "cuda" else "gloo"
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    try:
        experts = ExpertParallel(1, 64, 64, device=device, dtype=torch.float16)
        # Gates and ups are 32, so the expert gives 64 * 32 * 32 * 2, which is past f16's range.
        experts.w_in.data.fill_(0.5)
        experts.w_out.data.fill_(2)
        x, ids = experts.w_in.new_ones(1, 64), torch.zeros(1, 1, device=device).long()
        weights = torch.full((1, 1), 0.25, device=device, requires_grad=True)
        y = experts(x, ids, weights)
        y.backward(torch.full_like(y, 2**-8))
    finally:
        distributed.destroy_process_group()
    assert (y == 32768).all()
    assert weights.grad == 64 * 2**17 * 2**-8


def test_training_lets_the_group_end():
    # A gloo group that outlives the program now and then aborts it at exit.
    script = """
import weakref, torch
from torch import distributed
from groupmm.distributed import ExpertParallel

distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
group = weakref.ref(distributed.group.WORLD)
experts = ExpertParallel(2, 8, 8)
experts(torch.ones(4, 8), torch.zeros(4, 1).long(), torch.ones(4, 1)).sum().backward()
torch.optim.Adam(experts.parameters()).step()
assert group() is not None
distributed.destroy_process_group()
assert group() is None
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


if __name__ == "__main__":
    run_rank(sys.argv[1])
