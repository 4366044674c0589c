"""Checks that on every path of an AMD kernel, `s_waitcnt` comes between a load and its use.

The hardware does not track registers. It counts unfinished operations: `vmcnt` those of vector
memory, and `lgkmcnt` those of LDS and scalar memory. Vector memory and LDS each finish in order, so
a wait for a count of n finishes all but their last n. Scalar and flat operations finish in any
order, so only a count of 0 finishes them. A flat one is on both counters.
"""

import heapq
import re
from collections.abc import Iterator

from amd_code import Instruction

# It stands for what an LDS access or a load into LDS touches. A barrier must find that done.
LDS = "LDS"
IN_ORDER = {"vmcnt": "vector", "lgkmcnt": "LDS"}
ANY_ORDER = {"vmcnt": "flat vector", "lgkmcnt": "scalar or flat"}

# For each queue and register, the fewest later operations of that queue on any path.
Pending = dict[tuple[str, str], int]


def _queues(instruction: Instruction) -> tuple[str, ...]:
    if instruction.name.startswith("flat_"):
        return tuple(ANY_ORDER.values())
    if instruction.name.startswith(("s_load", "s_buffer_load")):
        return (ANY_ORDER["lgkmcnt"],)
    if instruction.name.startswith("ds_"):
        return (IN_ORDER["lgkmcnt"],)
    return (IN_ORDER["vmcnt"],) if instruction.is_vector_memory else ()


def _after(instruction: Instruction, pending: Pending) -> Pending:
    if instruction.name == "s_waitcnt":
        for counter, count in re.findall(r"(vmcnt|lgkmcnt)\((\d+)\)", instruction.text):
            finished = (IN_ORDER[counter], ANY_ORDER[counter])
            pending = {
                key: later
                for key, later in pending.items()
                if key[0] not in finished or later < int(count)
            }
    for queue in _queues(instruction):
        step = queue in IN_ORDER.values()
        pending = {key: later + (step and key[0] == queue) for key, later in pending.items()}
        pending |= {(queue, register): 0 for register in instruction.writes}
        is_lds_access = queue == IN_ORDER["lgkmcnt"] and "permute" not in instruction.name
        if is_lds_access or instruction.loads_into_lds:
            pending[queue, LDS] = 0
    return pending


def _pending_before_each(code: list[Instruction]) -> dict[int, Pending]:
    before: dict[int, Pending] = {0: {}}
    changed = [0]
    while changed:
        index = heapq.heappop(changed)
        pending = _after(code[index], before[index])
        for successor in code[index].successors:
            if (known := before.get(successor)) is None:
                before[successor] = pending
            elif worse := {key: n for key, n in pending.items() if n < known.get(key, n + 1)}:
                before[successor] = known | worse
            else:
                continue
            if successor not in changed:
                heapq.heappush(changed, successor)
    return before


def missing_waits(code: list[Instruction]) -> Iterator[str]:
    for index, pending in sorted(_pending_before_each(code).items()):
        instruction = code[index]
        reads = {LDS} if instruction.name == "s_barrier" else instruction.reads
        # A load may overwrite the result of one that finishes before it.
        earlier = set(_queues(instruction)) & set(IN_ORDER.values())
        if IN_ORDER["vmcnt"] in earlier:
            # Our flat loads reach only global memory, where they keep their order too.
            earlier |= set(ANY_ORDER.values())
        for queue, register in pending:
            if register in reads or (register in instruction.writes and queue not in earlier):
                yield f"{instruction} needs {register}, which a {queue} access may still hold"
                break
