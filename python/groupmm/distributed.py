"""An expert-parallel layer on `torch.distributed`: NCCL or RCCL on GPUs, and gloo on the CPU."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from ._pytorch import active_ddp
from .torch import Routing, compute_dtype, moe

__all__ = ["ExpertParallel"]


class _Exchange(torch.autograd.Function):
    """Sends `sent[r]` consecutive rows to rank r, and receives `received[r]` from it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        arrived = rows.new_empty(sum(received), rows.shape[1])
        distributed.all_to_all_single(arrived, rows.contiguous(), received, sent, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(grad, *ctx.way_back), None, None, None  # type: ignore[no-untyped-call]


class ExpertParallel(nn.Module):
    """SwiGLU experts, of which each rank of `group` holds an equal, consecutive share.

    `w_in` is [local experts, hidden, 2 * intermediate] with the gate first, and `w_out` is
    [local experts, intermediate, hidden]. Their gradients are sums over the tokens of all ranks, so
    they must not be reduced over `group`. Equally seeded ranks start with the same experts as a
    single rank would. In a state dict their names end in the share, as in `w_in_4_to_7`.
    """

    local_experts: range

    def __init__(
        self,
        experts: int,
        hidden: int,
        intermediate: int,
        *,
        group: distributed.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.experts, self.group, self.ranks = experts, group, distributed.get_world_size(group)
        if self.ranks < 1:
            raise ValueError("this rank is not in `group`")
        if experts < 1 or experts % self.ranks:
            raise ValueError(
                f"`experts` is {experts}, but must be a positive multiple of the {self.ranks} ranks"
            )
        share = experts // self.ranks
        first = distributed.get_rank(group) * share
        self.local_experts = range(first, first + share)
        like = torch.empty(0, device=device, dtype=dtype)
        # A distributed checkpoint takes tensors of one name for copies, and keeps only one of them.
        self._suffix = f"_{first}_to_{first + share - 1}"
        for name, shape in ("w_in", (hidden, 2 * intermediate)), ("w_out", (intermediate, hidden)):
            setattr(self, name + self._suffix, nn.Parameter(like.new_empty(share, *shape)))
        self.reset_parameters()

    def __setattr__(self, name: str, value: Any) -> None:
        # `fully_shard` puts a DTensor in each parameter's place.
        if isinstance(value, nn.Parameter) and hasattr(value, "device_mesh"):
            self._refuse_copies(
                f"The device mesh of `{name}`", value.device_mesh.mesh.flatten().tolist()
            )
        super().__setattr__(name, value)

    def _refuse_copies(self, holder: str, ranks: list[int]) -> None:
        """Data parallelism takes the parameters of all its `ranks` for the same ones."""
        group = distributed.group.WORLD if self.group is None else self.group
        shared = sorted(set(ranks).intersection(distributed.get_process_group_ranks(group)))
        if len(shared) > 1:
            raise ValueError(
                f"{holder} has the ranks {shared} of `group`, and would mix up their different "
                "experts; leave the parameters of `ExpertParallel` out of it"
            )

    @property
    def w_in(self) -> Tensor:
        return cast(Tensor, getattr(self, f"w_in{self._suffix}"))

    @property
    def w_out(self) -> Tensor:
        return cast(Tensor, getattr(self, f"w_out{self._suffix}"))

    def reset_parameters(self) -> None:
        """Normal values with a variance of 1 / fan-in, from a seed for each expert."""
        seeds = torch.randint(2**62, (self.experts,), device="cpu").tolist()
        if self.w_in.is_meta:
            return
        for index, expert in enumerate(self.local_experts):
            generator = torch.Generator(self.w_in.device).manual_seed(seeds[expert])
            for weight in self.w_in[index], self.w_out[index]:
                nn.init.normal_(weight, std=weight.shape[0] ** -0.5, generator=generator)

    # Its counts change at every step, and PyTorch 2.11 compiles the exchange's gradient wrongly.
    # This form imports Dynamo now. Imported after `init_process_group`, Dynamo keeps the default
    # group alive for good, and gloo's threads may then abort the process as it exits.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        """Each token's weighted sum over its k experts: [T, hidden], [T, k] and [T, k] give one
        [T, hidden]. An id that is negative or too large drops its slot.

        Every rank calls it, and then its backward pass, whether or not it has tokens. It waits for
        the device once, since an all-to-all takes its counts on the host.
        """
        self._check(x, expert_ids, expert_weights)
        routing = Routing(expert_ids, self.experts)
        rows = routing.gather(x.to(compute_dtype(self.w_in)))
        counts, sent, received, trains = self._exchange_counts(routing, rows)

        arrived = self._exchange(rows[: sum(sent)], sent, received, trains[0])
        results = self._exchange(self._apply_experts(arrived, counts), received, sent, any(trains))
        if dropped := len(rows) - len(results):
            results = functional.pad(results, (0, 0, 0, dropped))
        return routing.combine(results, expert_weights).to(x.dtype)

    def _check(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> None:
        group, replicated = active_ddp()
        if {id(self.w_in), id(self.w_out)}.intersection(map(id, replicated)):
            ranks = distributed.get_process_group_ranks(group)
            self._refuse_copies("`DistributedDataParallel`", ranks)
        hidden = self.w_in.shape[1]
        if x.dim() != 2 or x.shape[1] != hidden:
            raise ValueError(f"`x` has shape {list(x.shape)}, but must be [tokens, {hidden}]")
        shape = expert_ids.shape
        if len(shape) != 2 or shape[0] != len(x) or shape[1] < 1 or shape != expert_weights.shape:
            raise ValueError(
                f"`expert_ids` has shape {list(shape)} and `expert_weights` "
                f"{list(expert_weights.shape)}, but both must be [{len(x)}, k] for a positive k"
            )

    def _exchange_counts(
        self, routing: Routing, rows: Tensor
    ) -> tuple[Tensor, list[int], list[int], list[bool]]:
        """The rows that each rank has for each local expert, the rows to and from each rank, and
        whether any rank wants a gradient for its tokens, and for its weights.
        """
        trains_weights = self.w_in.requires_grad or self.w_out.requires_grad
        wants = [rows.requires_grad, trains_weights and torch.is_grad_enabled()]
        ours = routing.offs.diff(prepend=routing.offs.new_zeros(1)).view(self.ranks, -1)
        for flag in wants:
            ours = functional.pad(ours, (0, 1), value=flag)
        theirs = torch.empty_like(ours)
        distributed.all_to_all_single(theirs, ours, group=self.group)
        both = torch.stack([ours, theirs]).cpu()
        sent, received = both[..., :-2].sum(2).tolist()
        return theirs[:, :-2], sent, received, both[1, :, -2:].any(0).tolist()

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int], trains: bool) -> Tensor:
        # A rank that left out the backward exchange would hang those that make it.
        if trains and not rows.requires_grad:
            rows = rows.detach().requires_grad_()
        arrived: Tensor = _Exchange.apply(rows, sent, received, self.group)  # type: ignore[no-untyped-call]
        return arrived

    def _apply_experts(self, arrived: Tensor, counts: Tensor) -> Tensor:
        """The rows arrive by rank and then by expert, and go back in that order."""
        share = len(self.local_experts)
        experts = torch.arange(share, device=counts.device).repeat(self.ranks)
        experts = experts.repeat_interleave(counts.flatten(), output_size=len(arrived))
        # Weighting may bring a result into the range of f16, so it stays in f32 until then.
        dtype = torch.float32 if arrived.dtype == torch.float16 else None
        return moe(arrived, self.w_in, self.w_out, experts.unsqueeze(1), out_dtype=dtype)
