"""Measure adapters on experts.

`training` times a step of Qwen3-30B-A3B's experts through PEFT, and `decoding` their forward pass
with a bank. `memory` trains a whole model of gpt-oss-20b's shape, with random MXFP4 experts.
"""

import argparse
import copy
import functools
from collections.abc import Callable
from typing import Any

import moe_cases
import peft
import timing
import torch
import transformers
from moe import DEVICE, KERNEL_NAME_WIDTH, positive
from moe_cases import Case, Experts
from timing import Candidate
from torch import Tensor, nn

import groupmm
from groupmm.torch import moe

SHAPE = next(it for it in moe_cases.read(moe_cases.DEFAULT) if it.name == "qwen3-30b")
# The factors and the shrink are rounded to 16 bits too.
TOLERANCE = 2 * timing.TOLERANCE


def lora(rank: int) -> peft.LoraConfig:
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    return peft.LoraConfig(r=rank, target_modules=[], target_parameters=targets)


def modules(experts: Experts, rank: int) -> dict[str, nn.Module]:
    """Frozen experts of transformers, alone and with adapters. PEFT's default is f32."""
    config = transformers.Qwen3MoeConfig(
        hidden_size=SHAPE.hidden,
        moe_intermediate_size=SHAPE.intermediate,
        num_experts=SHAPE.experts,
        num_hidden_layers=1,
        vocab_size=8,
    )
    with torch.device(experts.device):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="groupmm"
        )
    frozen = model.requires_grad_(False).model.layers[0].mlp.experts
    frozen.gate_up_proj.copy_(experts.up.weight.detach())
    frozen.down_proj.copy_(experts.down.weight.detach())
    packed = copy.deepcopy(model)
    groupmm.transformers.quantize_experts(packed, "mxfp4")

    def adapted(base: Any, is_f32: bool) -> nn.Module:
        own = peft.get_peft_model(copy.deepcopy(base), lora(rank), autocast_adapter_dtype=is_f32)
        for parameter in own.parameters():
            if parameter.requires_grad:
                nn.init.normal_(parameter, std=0.03)
        return own.base_model.model.model.layers[0].mlp.experts

    return {
        "frozen": frozen,
        "f32 adapters": adapted(model, True),
        "bf16 adapters": adapted(model, False),
        "f32 adapters on MXFP4": adapted(packed, True),
    }


def trained(module: nn.Module) -> list[Tensor]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def step_of(module: nn.Module, case: Case) -> Callable[[], list[Tensor]]:
    inputs = [case.x, case.weights, *trained(module)]

    def step() -> list[Tensor]:
        y = module(case.x, case.ids, case.weights)
        return [y.detach(), *torch.autograd.grad(y, inputs, case.dy)]

    return step


def check_against_stock_peft(module: Any, case: Case) -> None:
    found, config = step_of(module, case)(), module.get_base_layer().config
    config._experts_implementation = "grouped_mm"
    expected = step_of(module, case)()
    config._experts_implementation = "groupmm"
    for index, pair in enumerate(zip(found, expected, strict=True)):
        timing.check_close(f"result {index}", *pair, TOLERANCE)


def peak_mib(run: Callable[[], Any]) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def report(candidates: dict[str, Candidate], arguments: argparse.Namespace, trains: bool) -> None:
    """Each time is followed by its ratio to the first candidate's."""
    runs = {name: candidate.run for name, candidate in candidates.items()}
    clocks = {"graph": timing.gpu_microseconds(candidates, arguments.rounds)}
    if trains:
        clocks["eager"] = timing.eager_microseconds(runs, arguments.rounds)
    for name, candidate in candidates.items():
        cells = [
            f"{clock} {us[name]:7.1f} ({us[name] / us[next(iter(runs))]:.2f}x)"
            for clock, us in clocks.items()
        ]
        cells += [f"peak {peak_mib(candidate.run):.0f} MiB"] if trains else []
        print(f"  {name:24}", *cells, sep="  ", flush=True)
        kernels = timing.kernel_microseconds(candidate) if arguments.kernels else []
        for kernel, start, duration in kernels:
            print(f"    {start:9.1f}{duration:9.1f}  {kernel[:KERNEL_NAME_WIDTH]}")


def training(arguments: argparse.Namespace) -> None:
    experts = Experts(SHAPE, DEVICE)
    layers = modules(experts, arguments.rank)
    size = sum(parameter.nbytes for parameter in trained(layers["f32 adapters"])) / 2**20
    for tokens in arguments.tokens or (2048, 8192):
        print(f"a training step on {tokens} tokens; f32 adapters have {size:.0f} MiB")
        case = Case(experts, tokens, backward=True)
        for name in "f32 adapters", "bf16 adapters":
            check_against_stock_peft(layers[name], case)
        steps = {name: step_of(layer, case) for name, layer in layers.items()}
        report({name: Candidate(run, None) for name, run in steps.items()}, arguments, True)


@torch.no_grad()
def decoding(arguments: argparse.Namespace) -> None:
    experts = Experts(SHAPE, DEVICE)
    weights, rank = (experts.up.weight.mT, experts.down.weight.mT), arguments.rank
    for tokens in arguments.tokens or (16, 64):
        print(f"decoding {tokens} tokens")
        case = Case(experts, tokens, backward=False)
        ids = torch.randperm(tokens, device=experts.device)
        # As servers store them.
        banks = [
            [
                w.new_empty(tokens, len(w), *shape).normal_(std=shape[1] ** -0.5).mT
                for shape in ((rank, w.shape[1]), (w.shape[2], rank))
            ]
            for w in weights
        ]
        plain = functools.partial(moe, case.x, *weights, case.ids, case.weights)
        banked = functools.partial(plain, lora_in=banks[0], lora_out=banks[1], lora_ids=ids)

        def merged(token: int, case: Case = case, banks: Any = banks, ids: Tensor = ids) -> Tensor:
            own = case.ids[token].long()
            w_in, w_out = (
                w[own].float() + a[ids[token], own].float() @ b[ids[token], own].float()
                for w, (a, b) in zip(weights, banks, strict=True)
            )
            h = experts.activate(case.x[token].float() @ w_in)
            return case.weights[token] @ (h.unsqueeze(1) @ w_out).squeeze(1)

        expected = torch.stack([merged(token) for token in range(tokens)])
        timing.check_close("the layer with a bank", banked(), expected, TOLERANCE)
        runs = {"no adapter": plain, "one for each token": banked}
        report({name: Candidate(run, None) for name, run in runs.items()}, arguments, False)


def memory(arguments: argparse.Namespace) -> None:
    config = transformers.GptOssConfig(num_hidden_layers=24, num_local_experts=32)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="groupmm"
        )
        groupmm.transformers.quantize_experts(model, "mxfp4")
        model = peft.get_peft_model(model, lora(arguments.rank)).train()
    model.activation_checkpointing_enable()
    optimizer = torch.optim.AdamW(trained(model))
    for tokens in arguments.tokens or (2048,):
        text = torch.randint(config.vocab_size, (1, tokens), device=DEVICE)
        torch.cuda.reset_peak_memory_stats()
        for _ in range(2):  # The second has the optimiser's state.
            loss = model(text, labels=text, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        peak = torch.cuda.max_memory_allocated() / 2**30
        print(f"gpt-oss-20b on {tokens} tokens: loss {loss.item():.2f}, peak {peak:.1f} GiB in all")


def main() -> None:
    suites = {"training": training, "decoding": decoding, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("suites", nargs="+", choices=suites)
    parser.add_argument("--tokens", nargs="+", type=positive, help="in place of a suite's own")
    parser.add_argument("--rank", type=positive, default=16)
    parser.add_argument("--rounds", type=positive, default=20)
    parser.add_argument("--kernels", action="store_true", help="print each kernel's time too")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; times in microseconds")
    torch.manual_seed(0)
    groupmm.transformers.register()
    for suite in arguments.suites:
        suites[suite](arguments)


if __name__ == "__main__":
    main()
