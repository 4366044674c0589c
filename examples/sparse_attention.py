"""Causal attention within a window, and to the first tokens, computed only on the blocks that have
any such pair. It is checked, with its gradients, against masked dense attention.
"""

import torch
from torch import Tensor

from groupmm.torch import BlockLayout, dsd, sdd

BATCH, HEADS, LENGTH, WIDTH, BLOCK = 2, 4, 1024, 64, 64
WINDOW, FIRST_TOKENS = 200, 16


def may_attend(query: Tensor, key: Tensor) -> Tensor:
    return (key <= query) & ((query - key < WINDOW) | (key < FIRST_TOKENS))


def softmax(scores: Tensor, layout: BlockLayout) -> Tensor:
    """Along each row, whose scores lie in all blocks of its block row."""
    head, row, col = layout.indices()
    within = torch.arange(BLOCK, device=scores.device)
    queries, keys = row[:, None] * BLOCK + within, col[:, None] * BLOCK + within
    scores = scores.masked_fill(~may_attend(queries[:, :, None], keys[:, None]), -torch.inf)

    heads, rows, _ = layout.shape
    block_row, per_row = head * rows + row, scores.new_zeros(len(scores), heads * rows, BLOCK)
    maxima, places = scores.detach().amax(3), block_row[None, :, None].expand(scores.shape[:3])
    largest = per_row.scatter_reduce(1, places, maxima, "amax", include_self=False)
    weights = (scores - largest[:, block_row, :, None]).exp()
    return weights / per_row.index_add(1, block_row, weights.sum(3))[:, block_row, :, None]


def attention(q: Tensor, k: Tensor, v: Tensor, layout: BlockLayout) -> Tensor:
    scores = sdd(q, k.mT, layout, alpha=WIDTH**-0.5, out_dtype=torch.float32)
    return dsd(softmax(scores, layout).to(v.dtype), v, layout)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens = torch.arange(LENGTH, device=device)
    pairs = may_attend(tokens[:, None], tokens)
    mask = pairs.view(-1, BLOCK, LENGTH // BLOCK, BLOCK).any(3).any(1)
    layout = BlockLayout.from_mask(mask.expand(HEADS, -1, -1), BLOCK)

    *inputs, dy = torch.randn(4, BATCH, HEADS, LENGTH, WIDTH, device=device).bfloat16()
    q, k, v = inputs = [x.requires_grad_() for x in inputs]
    found = attention(q, k, v, layout)
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), attn_mask=pairs
    )
    results = [(y, *torch.autograd.grad(y, inputs, dy.to(y.dtype))) for y in (found, expected)]
    for name, sparse, dense in zip(("output", "dq", "dk", "dv"), *results, strict=True):
        error = ((sparse - dense).float().norm() / dense.float().norm()).item()
        # Up to four roundings to bf16, of half an epsilon each.
        assert error < 2 * torch.finfo(q.dtype).eps, f"{name} is off by {error}"
        print(f"{name} matches dense attention, within {error:.1e}")
    print(f"{mask.float().mean():.0%} of the blocks were computed")


if __name__ == "__main__":
    main()
