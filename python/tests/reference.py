"""Small-integer inputs, and f64 loops that a result must match exactly once rounded."""

import itertools

import torch


def integers(*shape, device, dtype=torch.bfloat16, grad=False):
    return torch.randint(-1, 2, shape, device=device).to(dtype).requires_grad_(grad)


def ends(sizes, device):
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)


def spans(sizes):
    return itertools.pairwise([0, *itertools.accumulate(sizes)])


def rows(a, b, sizes, bias=None, alpha=1.0):
    flat, width = a.double().flatten(0, -2), b[0].shape[-1]
    parts = [
        alpha * flat[start:end] @ b[g].double() + (0 if bias is None else bias[g].double())
        for g, (start, end) in enumerate(spans(sizes))
    ]
    return torch.cat([*parts, flat.new_zeros(len(flat) - sum(sizes), width)]).view(
        *a.shape[:-1], width
    )


def ragged_k(a, b, sizes):
    return torch.stack([a[:, s:e].double() @ b[s:e].double() for s, e in spans(sizes)])


def assert_exact(found, expected):
    torch.testing.assert_close(found, expected.to(found.dtype), rtol=0, atol=0)
