"""Which blocks a sparse tensor stores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native, _pytorch
from .._errors import ArgumentTypeError, ArgumentValueError
from ._call import check_length, require_tensors
from ._op import Op


class Index(NamedTuple):
    row_starts: Tensor
    columns: Tensor
    sizes: list[int]


def _check_index(call: Index) -> None:
    _native.layout_len(call.sizes)
    row_starts, (heads, rows, *_, blocks) = call.row_starts, call.sizes
    if row_starts.shape == (heads * rows + 1,):
        with _pytorch.without_dispatch_modes():  # the zeros that stand for a table are not valid
            row_starts = torch.zeros(heads * rows + 1, dtype=row_starts.dtype, device="cpu")
            row_starts[1:] = blocks
    _native.index_blocks(call._replace(row_starts=row_starts))


_INDEX = Op(
    name="index_blocks",
    call=Index,
    arguments="Tensor row_starts, Tensor columns, int[] sizes",
    returns="Tensor",
    native=lambda call: _native.index_blocks(call),
    results=lambda call: call.columns.new_empty(_native.layout_len(call.sizes), dtype=torch.int32),
    dry_run=_check_index,
)


def _check_size(mask: Tensor, block: int) -> None:
    """Refuses a huge mask before it is copied, or its blocks are listed."""
    sizes = [*[1, *mask.shape][-3:], block]
    _native.layout_len([*sizes, 0])
    if mask.numel() > _native.MAX_GROUPS:  # no layout's limit is under that
        stored = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
        _native.layout_len([*sizes, int(stored.count_nonzero()) * (mask.numel() // stored.numel())])


def _fit_for_training() -> torch.inference_mode:
    """A backward pass keeps a layout's table, and cannot keep one made in inference mode."""
    return torch.inference_mode(False)


class BlockLayout:
    """A grid of `[heads, rows, cols]` square blocks of 16, 32, 64 or 128, some of which are stored.

    A sparse tensor is those blocks, `[batch, blocks, block, block]` or without the batch. It stands
    for `[batch, heads, rows * block, cols * block]`. A layout is checked once, and serves any
    number of GEMMs on its device.
    """

    def __init__(
        self, row_starts: Tensor, columns: Tensor, shape: Sequence[int], block: int
    ) -> None:
        """From BSR indices in int32 or int64. `shape` may lack the heads if there is one.

        Block row `r` of head `h` has the blocks from `row_starts[h * rows + r]` to the next start.
        Its columns may come in any order, and a repeated one counts twice.

        On a GPU this never waits, so a graph can capture it. Bad values there are clamped, and
        `groupmm.check_device` reports them. On the CPU they are errors.
        """
        require_tensors(row_starts=row_starts, columns=columns)
        check_length("shape", shape)
        if len(shape) not in (2, 3):
            raise ArgumentValueError("`shape` is {}, but must be [H, R, C] or [R, C]", list(shape))
        self._sizes = [*[1, *shape][-3:], block, columns.numel()]
        self._is_transposed = False
        with _fit_for_training():
            self._table: Tensor = _INDEX(Index(row_starts, columns, self._sizes))
        self._bsr = row_starts.clone(), columns.clone()  # the caller may reuse its own

    @classmethod
    def from_mask(cls, mask: Tensor, block: int) -> BlockLayout:
        """From 0 and 1 in `[heads, rows, cols]` or `[rows, cols]`, on the mask's device.

        Blocks are stored by head, then row, then column. Counting them waits for a GPU.
        """
        require_tensors(mask=mask)
        if mask.dim() not in (2, 3):
            raise ArgumentValueError(
                f"`mask` has shape {list(mask.shape)}, but must be [H, R, C] or [R, C]"
            )
        _check_size(mask, block)
        block_rows = mask.flatten(0, -2)
        rows, columns = block_rows.nonzero(as_tuple=True)
        if len(others := (block_rows[rows, columns] != 1).nonzero()):
            place = mask.nonzero()[others[0, 0]].tolist()
            raise ArgumentValueError(
                f"`mask{place}` is {mask[tuple(place)].item()}, but a layout holds only 0 and 1"
            )
        starts = torch.searchsorted(rows.contiguous(), torch.arange(len(block_rows) + 1).to(rows))
        return cls(starts, columns, mask.shape, block)

    @classmethod
    def from_sparse(cls, tensor: Tensor) -> BlockLayout:
        """That of a BSR or BSC tensor, whose batch dimensions become heads. It never waits.

        Its blocks are `tensor.values().flatten(0, -3)`.
        """
        require_tensors(tensor=tensor)
        if tensor.layout == torch.sparse_bsc:
            return cls.from_sparse(tensor.mT).mT
        if tensor.layout != torch.sparse_bsr:
            raise ArgumentTypeError(
                f"the tensor's layout is {tensor.layout}, but must be BSR or BSC"
            )
        starts, columns = tensor.crow_indices(), tensor.col_indices()
        height, block, *dense = tensor.values().shape[columns.dim() :]
        if height != block or dense:
            raise ArgumentValueError(
                f"the tensor's blocks are {[height, block, *dense]}, but must be square"
            )
        heads, blocks = tensor.shape[:-2].numel(), columns.shape[-1]
        if heads != 1:
            firsts = torch.arange(heads + 1, device=starts.device) * blocks
            starts = starts.flatten(0, -2)[:, :-1] + firsts[:-1, None]
            starts = torch.cat([starts.flatten(), firsts[-1:]])
        shape = heads, tensor.shape[-2] // block, tensor.shape[-1] // block
        return cls(starts.flatten(), columns.flatten(), shape, block)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Heads, rows and columns, in blocks."""
        heads, rows, cols, *_ = self._sizes
        return (heads, cols, rows) if self._is_transposed else (heads, rows, cols)

    @property
    def block(self) -> int:
        return self._sizes[3]

    @property
    def blocks(self) -> int:
        """How many all heads store together."""
        return self._sizes[4]

    @property
    def device(self) -> torch.device:
        return self._table.device

    @property
    def mT(self) -> BlockLayout:
        """With `blocks.mT`, the transpose of each head. The blocks keep their order."""
        turned = self._copy()
        turned._is_transposed = not self._is_transposed
        return turned

    def to(self, device: torch.device | str | int) -> BlockLayout:
        moved = self._copy()
        with _fit_for_training():
            moved._table = self._table.to(device=device)
        moved._bsr = self._bsr[0].to(device), self._bsr[1].to(device)
        return moved

    def indices(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each block's head, row and column."""
        (starts, columns), rows = self._bsr, self._sizes[1]
        blocks = torch.arange(self.blocks, device=self.device)
        block_rows = torch.searchsorted(starts.long().contiguous(), blocks, right=True) - 1
        heads, places = block_rows // max(rows, 1), (block_rows % max(rows, 1), columns.long())
        return (heads, *places[::-1]) if self._is_transposed else (heads, *places)

    def _copy(self) -> BlockLayout:
        other = object.__new__(BlockLayout)
        other._bsr, other._is_transposed = self._bsr, self._is_transposed
        other._sizes, other._table = self._sizes, self._table
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        """The tables are private to this version, so only the indices are stored."""
        arguments = *self._bsr, self._sizes[:3], self.block
        return BlockLayout, arguments, {"_is_transposed": self._is_transposed}

    def __repr__(self) -> str:
        return f"BlockLayout({self.shape}, {self.blocks} blocks of {self.block}, on {self.device})"
