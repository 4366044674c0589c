"""Train a router and its experts, which are spread over the ranks.

torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py
"""

import os

import torch
from torch import distributed, nn
from torch.nn import functional

from groupmm.distributed import ExpertParallel

EXPERTS, TOP_K, TOKENS, HIDDEN, INNER, STEPS = 8, 2, 256, 64, 128, 30


def main() -> None:
    # NCCL, or RCCL under the same name, needs a GPU for each rank.
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    distributed.init_process_group(
        "nccl" if on_gpus else "gloo", device_id=device if on_gpus else None
    )
    rank, ranks = distributed.get_rank(), distributed.get_world_size()

    torch.manual_seed(0)
    router = nn.Linear(HIDDEN, EXPERTS, bias=False, device=device)
    experts = ExpertParallel(EXPERTS, HIDDEN, INNER, device=device)
    teacher = torch.randn(HIDDEN, HIDDEN, device=device) / HIDDEN**0.5
    optimizer = torch.optim.Adam([router.weight, *experts.parameters()], lr=1e-2)
    torch.manual_seed(1 + rank)

    for step in range(STEPS):
        x = torch.randn(TOKENS, HIDDEN, device=device)
        with torch.autocast(device.type, torch.bfloat16):
            weights, ids = router(x).float().softmax(1).topk(TOP_K)
            loss = functional.mse_loss(experts(x, ids, weights), (x @ teacher).float()) / ranks
        optimizer.zero_grad()
        loss.backward()
        # Each rank has a copy of the router. An expert's gradient already covers all ranks' tokens.
        loss = loss.detach()
        for partial in router.weight.grad, loss:
            distributed.all_reduce(partial)
        optimizer.step()
        if rank == 0 and step in (0, STEPS - 1):
            print(f"{distributed.get_backend()}, step {step}: loss {loss.item():.4f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
