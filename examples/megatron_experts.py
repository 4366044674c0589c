"""Train Megatron-Core's grouped experts on groupmm, without Transformer Engine.

Copy the adapter and `EXPERTS_SPEC` into your own model. `main` takes a step with them and with
Megatron's sequential experts, and checks that the two agree. `GroupedLinear` itself saves and loads
them in Megatron's distributed checkpoints.
"""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import SequentialMLP, TEGroupedMLP
from megatron.core.transformer.spec_utils import ModuleSpec, build_module
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, distributed

from groupmm.compat.transformer_engine import GroupedLinear


class ExpertLinear(GroupedLinear):
    """`GroupedLinear` with the arguments and results of Megatron's `TEGroupedLinear`."""

    def __init__(
        self,
        num_gemms: int,
        input_size: int,
        output_size: int,
        *,
        parallel_mode: str,
        config: TransformerConfig,
        init_method: Callable[[Tensor], Any],
        bias: bool,
        skip_bias_add: bool,
        is_expert: bool,
        tp_comm_buffer_name: str,
        pg_collection: ProcessGroupCollection,
    ) -> None:
        if config.fp8 or config.fp4:
            raise NotImplementedError("groupmm's GroupedLinear has no `fp8` or `fp4`")
        if config.init_model_with_meta_device:
            raise NotImplementedError("this adapter has no `init_model_with_meta_device`")
        on_cpu = config.use_cpu_initialization
        if on_cpu and config.perform_initialization and pg_collection.expt_tp.size() > 1:
            raise NotImplementedError(
                "`use_cpu_initialization` would give every tensor-parallel rank the same shard"
            )
        super().__init__(
            num_gemms,
            input_size,
            output_size,
            fuse_wgrad_accumulation=config.gradient_accumulation_fusion,
            tp_group=pg_collection.expt_tp,
            get_rng_state_tracker=None if on_cpu else tensor_parallel.get_cuda_rng_tracker,
            rng_tracker_name=tensor_parallel.get_expert_parallel_rng_tracker_name(),
            init_method=init_method if config.perform_initialization else lambda weight: None,
            bias=bias,
            return_bias=bias and skip_bias_add,
            params_dtype=config.params_dtype,
            parallel_mode=parallel_mode,
            device="cpu" if on_cpu else "cuda",
            ub_name=tp_comm_buffer_name,
            delay_wgrad_compute=config.delay_wgrad_compute,
        )
        for parameter in self.parameters():
            parameter.allreduce = not (is_expert and config.expert_model_parallel_size > 1)

    def forward(self, x: Tensor, m_splits: list[int]) -> tuple[Tensor, list[Tensor] | None]:
        # Megatron zeroes `main_grad` itself, so every microbatch adds to it.
        result = super().forward(x, m_splits)
        return result if self.return_bias else (result, None)


# The `experts` of a `MoESubmodules`.
EXPERTS_SPEC = ModuleSpec(
    module=TEGroupedMLP,
    submodules=MLPSubmodules(
        linear_fc1=ModuleSpec(module=ExpertLinear, params={"parallel_mode": "column"}),
        linear_fc2=ModuleSpec(module=ExpertLinear, params={"parallel_mode": "row"}),
    ),
)

SEQUENTIAL_SPEC = ModuleSpec(
    module=SequentialMLP,
    submodules=MLPSubmodules(
        linear_fc1=tensor_parallel.ColumnParallelLinear,
        linear_fc2=tensor_parallel.RowParallelLinear,
    ),
)
TOKENS_PER_EXPERT, HIDDEN = [40, 0, 7, 81], 64


def build(spec: ModuleSpec, device: str) -> torch.nn.Module:
    config = TransformerConfig(
        num_layers=1,
        hidden_size=HIDDEN,
        num_attention_heads=1,
        num_moe_experts=len(TOKENS_PER_EXPERT),
        moe_ffn_hidden_size=96,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        init_method_std=0.2,
        use_cpu_initialization=True,
    )
    groups = ProcessGroupCollection.use_mpu_process_groups()
    return build_module(spec, len(TOKENS_PER_EXPERT), config, pg_collection=groups).to(device)


def train_step(experts: torch.nn.Module, x: Tensor, probabilities: Tensor) -> list[Tensor]:
    x = x.clone().requires_grad_()
    y, _ = experts(x, torch.tensor(TOKENS_PER_EXPERT), probabilities)
    y.square().sum().backward()
    torch.optim.SGD(experts.parameters(), lr=0.01).step()
    return [y, x.grad]


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    torch.manual_seed(0)
    ours, theirs = build(EXPERTS_SPEC, device), build(SEQUENTIAL_SPEC, device)

    pairs = {}
    for name, parameter in theirs.named_parameters():
        _, expert, linear, kind = name.split(".")
        pairs[ours.get_parameter(f"{linear}.{kind}{expert}")] = parameter
    with torch.no_grad():
        for parameter, twin in pairs.items():
            parameter.copy_(twin.normal_(0, 0.2))

    x = torch.randn(sum(TOKENS_PER_EXPERT), HIDDEN, device=device)
    probabilities = torch.rand(len(x), device=device)
    found = [*train_step(ours, x, probabilities), *pairs.keys()]
    expected = [*train_step(theirs, x, probabilities), *pairs.values()]
    for tensor, twin in zip(found, expected, strict=True):
        # 16 roundings of f32.
        assert (tensor - twin).norm() <= 16 * torch.finfo(twin.dtype).eps * twin.norm()
    print(f"on {device}, the result, its gradient and {len(pairs)} updated parameters match")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
