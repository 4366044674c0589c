"""Finds out whether tensor subclasses and function modes take over `torch._grouped_mm`.

Nothing declares that, so they are asked twice: for an operator that they cannot know, and for
PyTorch's. They take it over if the operators that they then run on plain tensors differ.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._pytorch import (
    FakeTensor,
    TorchDispatchMode,
    grouped_mm,
    grouped_mm_operator,
    hint,
    only,
    storage_id,
    tree_leaves,
)
from ._call import matrix_shape


def _placeholder(a: Tensor, b: Tensor, offs: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    groups = () if a.dim() != b.dim() else a.shape[:1] if offs is None else offs.shape
    return a.new_zeros(()).expand(*groups, a.shape[-2], b.shape[-1])


torch.library.define("groupmm::unknown", "(Tensor a, Tensor b, Tensor? offs=None) -> Tensor")
torch.library.impl("groupmm::unknown", "default", _placeholder)
_GEMMS = "groupmm.unknown.default", str(grouped_mm_operator)
# These change no value, and autograd and collectives run them on their own account.
_IGNORED = "aten.detach.", "aten.alias.", "prim.", "_c10d_functional."
_asking = threading.local()


class _Differs(BaseException):
    """Stops a subclass's code, which may catch any `Exception`."""


class _Trace(TorchDispatchMode):
    """Records operators and skips GEMMs, until one differs from what is `expected`."""

    def __init__(self, expected: list[Any] | None = None, may_finish: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Any] = []
        self.expected, self.may_finish, self.differs = expected, may_finish, False

    def _step(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name not in _GEMMS:
            return name, [str(x) for x in tree_leaves((args, kwargs)) if not isinstance(x, Tensor)]
        are_given = all(step[0] == "gemm" for step in self.steps)
        return "gemm", [storage_id(x.untyped_storage()) for x in args[:2] if are_given]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (Tensor, FakeTensor) for kind in types):
            return NotImplemented  # the subclass goes first, and its operators come back here
        name, kwargs = str(func), kwargs or {}
        if not self.differs and not name.startswith(_IGNORED):
            steps = [*self.steps, self._step(name, args, kwargs)]
            self.differs = self.expected is not None and steps != self.expected[: len(steps)]
            if self.differs and not self.is_result_real():
                raise _Differs
            self.steps = self.steps if self.differs else steps
        return (_placeholder if name in _GEMMS and not self.differs else func)(*args, **kwargs)

    def is_result_real(self) -> bool:
        return self.may_finish and all(step[0] != "gemm" for step in self.steps)


def is_asking() -> bool:
    """A subclass may answer with a call of groupmm's, which must not ask it again."""
    return getattr(_asking, "is_active", False)


@contextlib.contextmanager
def asking() -> Iterator[None]:
    _asking.is_active = True
    try:
        yield
    finally:
        _asking.is_active = False


def _usual_steps(a: Tensor, b: Tensor, offs: Tensor | None) -> list[Any] | None:
    """What any operator gets: no steps if it is refused, and None if they cannot be seen."""
    try:
        with _Trace() as trace:
            torch.ops.groupmm.unknown.default(a, b, offs)
    except (NotImplementedError, TypeError):
        return []
    except Exception:
        return None
    return trace.steps if any(step[0] == "gemm" for step in trace.steps) else None


def ask(
    gemm: Callable[[], Any], operands: tuple[Tensor, Tensor, Tensor | None], may_finish: bool
) -> tuple[bool, Any]:
    """Whether `gemm` of `operands` is taken over, and if it `may_finish`, perhaps its result."""
    with asking():
        if (usual := _usual_steps(*operands)) is None:
            return True, None
        trace = _Trace(usual, may_finish)
        try:
            with trace:
                result = gemm()
        except _Differs:
            return True, None
        except Exception as error:
            is_refused = isinstance(error, NotImplementedError | TypeError) and not trace.differs
            return bool(usual) or not is_refused, None  # the real call raises it again
    is_taken = trace.differs or not usual or trace.steps != usual
    return is_taken, result if is_taken and trace.is_result_real() else None


def is_taken_over(a: Tensor, b: Tensor, has_offs: bool, modes: Sequence[TorchFunctionMode]) -> bool:
    """Leaves no result, and hides the question from tracers, which would record it."""
    with only(()):
        if type(a) in (Tensor, FakeTensor) and has_offs and a.dim() > 2 and b.dim() > 2:
            a = a.new_zeros(()).expand(matrix_shape(a.shape))
        groups = hint(next((x.shape[0] for x in (b, a) if x.dim() == 3), 1))
        offs = torch.zeros(groups, dtype=torch.int32, device=a.device) if has_offs else None
    with only(modes):
        return ask(lambda: grouped_mm(a, b, offs=offs), (a, b, offs), False)[0]
