"""Moves tokens to the rows that their experts multiply, and back.

The gather, the combine and the routing weights' gradient are the three derivatives of one sum: that
of weight * <token, row> over all slots. So the gradients of each are the other two.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._errors import ArgumentTypeError, ArgumentValueError
from .._pytorch import dense
from ._call import require_tensors
from ._op import Gradients, Op


class Sort(NamedTuple):
    expert_ids: Tensor
    expert_map: Tensor | None
    experts: int


class Permute(NamedTuple):
    """`result` names the one of the first three fields that it makes, which is None."""

    tokens: Any
    rows: Any
    expert_weights: Any
    offs: Tensor
    row_of_slot: Tensor
    result: str


_INPUTS = Permute._fields[:3]


def _tables(call: Sort) -> list[Tensor]:
    ids = call.expert_ids
    shapes = [call.experts], ids.shape, [ids.numel()]
    return [ids.new_empty(shape, dtype=torch.int32) for shape in shapes]


def _result(call: Permute) -> Tensor:
    table = call.row_of_slot
    if call.result == "expert_weights":
        return table.new_empty(table.shape, dtype=torch.float32)
    like: Tensor = call.tokens if call.result == "rows" else call.rows
    return like.new_empty(table.numel() if call.result == "rows" else table.shape[0], like.shape[1])


def _save(ctx: Any, call: Permute, _: Tensor) -> None:
    """An input is needed only for the gradient of another."""
    trained = {name for name in _INPUTS if getattr(getattr(call, name), "requires_grad", False)}
    unused: dict[str, Any] = {name: None for name in _INPUTS if not trained - {name}}
    _PERMUTE.save_call(ctx, call._replace(**unused))


def _gradients(ctx: Any, wanted: list[str], grad: Tensor) -> Gradients:
    [call] = _PERMUTE.saved_call(ctx)
    call = call._replace(**{call.result: dense(grad)})
    return {name: _PERMUTE.run(call._replace(result=name, **{name: None})) for name in wanted}


_SORT: Op = Op(
    name="sort_slots",
    call=Sort,
    arguments="Tensor expert_ids, Tensor? expert_map, SymInt experts",
    returns="Tensor[]",
    native=lambda call: _native.sort_slots(call),
    results=_tables,
)
_PERMUTE: Op = Op(
    name="permute",
    call=Permute,
    arguments=(
        "Tensor? tokens, Tensor? rows, Tensor? expert_weights, Tensor offs, Tensor row_of_slot, "
        "str result"
    ),
    returns="Tensor",
    native=lambda call: _native.permute(call),
    results=_result,
    inputs=_INPUTS,
    save=_save,
    backward=_gradients,
)


class Routing:
    """A stable sort of the slots of `expert_ids` [T, top_k] by expert, with a row for each slot.

    `offs` [E] holds where each expert's rows end, as `grouped_mm` takes it. `row_of_slot`
    [T, top_k] holds each slot's row, and `row_experts` [T * top_k] each row's expert.

    A slot whose id is negative, or E or more, is not local: its row lies past the last offset, and
    has the expert E. All three tables are int32. `expert_map` is as for `moe`.
    """

    offs: Tensor
    row_of_slot: Tensor
    row_experts: Tensor

    def __init__(self, expert_ids: Tensor, experts: int, expert_map: Tensor | None = None) -> None:
        require_tensors(expert_ids=expert_ids)
        if expert_ids.is_floating_point():
            raise ArgumentTypeError(f"`expert_ids` is {expert_ids.dtype}, but must hold integers")
        if experts < 0:
            raise ArgumentValueError(f"`experts` is {experts}, but cannot be negative")
        ids = expert_ids if expert_ids.dtype == torch.int32 else expert_ids.long()
        self.offs, self.row_of_slot, self.row_experts = _SORT(Sort(ids, expert_map, experts))

    def gather(self, x: Tensor, expert_weights: Tensor | None = None) -> Tensor:
        """Each row's token, times its slot's weight if there are any: [T, H] gives [T * top_k, H].

        Rows past the last offset are zeros.
        """
        require_tensors(x=x)
        rows: Tensor = _PERMUTE(
            Permute(x, None, expert_weights, self.offs, self.row_of_slot, "rows")
        )
        return rows

    def combine(self, y: Tensor, expert_weights: Tensor | None = None) -> Tensor:
        """Each token's weighted sum of its rows, accumulated in f32: [T * top_k, H] gives [T, H].

        Rows past the last offset are never read.
        """
        require_tensors(y=y)
        call = Permute(None, y, expert_weights, self.offs, self.row_of_slot, "tokens")
        tokens: Tensor = _PERMUTE(call)
        return tokens
