"""What groupmm is compared with, beside `torch._grouped_mm`."""

from collections.abc import Sequence

import torch
from torch import Tensor

Spans = Sequence[tuple[int, int]]


def mm_loop(
    a: Tensor, b: Tensor, spans: Spans, out: Tensor, streams: Sequence[torch.cuda.Stream] = ()
) -> Tensor:
    """One `mm` for each group: ragged K if `b` is a matrix, otherwise ragged rows."""

    def multiply(group: int, start: int, end: int) -> None:
        if b.dim() == 2:
            torch.mm(a[:, start:end], b[start:end], out=out[group])
        elif end > start:
            torch.mm(a[start:end], b[group], out=out[start:end])

    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    for group, span in enumerate(spans):
        if streams:
            with torch.cuda.stream(streams[group % len(streams)]):
                multiply(group, *span)
        else:
            multiply(group, *span)
    for stream in streams:
        torch.cuda.current_stream().wait_stream(stream)
    return out
