"""One description of an operation, from which everything that PyTorch needs of it follows.

A call reaches the native module by the cheapest way that PyTorch can follow: straight there, or
through an autograd node if it needs a gradient. It becomes an operator only while a compiler, a
mode or a tensor subclass watches operators, since that doubles the host's time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from .. import _native, _pytorch
from .._errors import ArgumentValueError, NotDifferentiableError
from .._pytorch import PLAIN
from . import _library
from ._call import Operand, tensors_of
from ._packed import Packed
from ._schema import Schema

# By the names of inputs. One that is left out has no gradient.
Gradients: TypeAlias = dict[str, Operand]
_Hook: TypeAlias = Callable[[Any], Any]


def refuse_out(_: Any) -> NoReturn:
    raise NotDifferentiableError(
        "`out` does not support automatic differentiation, but an argument requires grad; call "
        "under `torch.no_grad()`, or without `out`"
    )


def is_symbolic(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        numbers = *leaf.shape, *leaf.stride(), leaf.storage_offset()
        return any(map(is_symbolic, (*numbers, leaf.untyped_storage().nbytes())))
    return isinstance(leaf, torch.SymInt | torch.SymFloat)


@dataclass(eq=False, kw_only=True)
class Op:
    """Making one registers `groupmm::NAME`, and `groupmm::NAME_into` if it takes an `out`."""

    name: str
    # The class of its calls: a named tuple whose first tensor is on the device that runs it.
    call: Any
    # The operator's schema, which exported programs hold. `_schema.py` maps it to a call.
    arguments: str
    returns: str
    # Runs a call, and returns its `out` or new results.
    native: _Hook
    # Empty results for a valid call whose tensors have no data, and perhaps symbolic shapes.
    results: _Hook
    # What a dry run calls to check such a call, if that is not `native`.
    dry_run: _Hook | None = None
    # Whether a call whose operator returns `Tensor[]` gives a list, and not one tensor.
    gives_list: _Hook = lambda _: True
    # The arguments that the `_into` variant has between `out` and the others.
    into_arguments: str = ""
    # The fields that may be on the host beside operands on a device.
    host_tables: tuple[str, ...] = ()

    # Gives the result of a subclass or mode that takes over `torch._grouped_mm`, refuses such a
    # one, or gives None if there is none.
    take_over: _Hook = lambda _: None
    # Gives the call that runs under autocast.
    autocast: _Hook | None = None

    # The fields that have gradients. `save(ctx, call, result)` follows the forward pass, and
    # `backward(ctx, wanted, *grads)` gets the names of the inputs that want a gradient. Of a pair
    # of results, the second is only for `save`.
    inputs: tuple[str, ...] = ()
    save: Callable[[Any, Any, Any], None] = lambda *_: None
    backward: Callable[..., Gradients] = lambda *_: {}
    # Changes a call whose backward pass will run.
    for_training: _Hook | None = None
    # Runs in place of a call that needs a gradient, but has an `out` or has no `inputs`.
    differentiated: _Hook | None = None

    def __post_init__(self) -> None:
        self._schema = schema = Schema(self.call, self.arguments)
        self._writes = "out" in self.call._fields and self.differentiated is not None
        kinds = zip(schema.names, schema.kinds, strict=True)
        held = {"out", *[name for name, kind in kinds if kind.startswith("Tensor")]}
        places = {name: place for place, name in enumerate(self.call._fields) if name in held}
        self._tables = tuple(places.pop(name) for name in schema.hosted)
        self._operands = tuple(places.values())
        self.apply = _pytorch.applying(self._node())
        self._operator = self._define(self.name, schema, self.returns, self._real, self._fake)
        if self._writes:
            arguments = f"Tensor(a!)[] out, {self.into_arguments}{self.arguments}"
            self._into_schema = Schema(self.call, arguments)
            self._define(f"{self.name}_into", self._into_schema, "()", self._write, self.check)
            self._into = _library.define_writer(f"{self.name}_into", arguments)

    def __call__(self, call: Any) -> Any:
        """A call as the user made it."""
        if self.autocast is None or not _pytorch.is_any_autocast_enabled():
            return self.run(call, asks=True)
        theirs = self.take_over(call)  # before a cast can unwrap a subclass
        return self.run(self.autocast(call)) if theirs is None else theirs

    def run(self, call: Any, asks: bool = False) -> Any:
        """A step of another call. Autocast ignores it, and so does `take_over` unless it `asks`."""
        tensors = self.tensors(call)
        kinds = {type(tensor) for tensor in tensors}
        is_plain = kinds.issubset(PLAIN)
        if not tensors or not (is_plain or all(issubclass(kind, Tensor) for kind in kinds)):
            return self.native(call)  # it has nothing to do, or an argument to refuse
        if _pytorch.has_dual_level():
            _library.refuse_tangents(tensors)
        is_eager = is_plain and not _pytorch.is_watched() and not tensors[0].is_meta
        if asks and not is_eager and (theirs := self.take_over(call)) is not None:
            return theirs

        out = call.out if self._writes else None
        if torch.is_grad_enabled() and any([x.requires_grad for x in tensors]):  # noqa: C419, faster
            if self.differentiated is not None and (out is not None or not self.inputs):
                return self.differentiated(call)
            call = call if self.for_training is None else self.for_training(call)
            if is_eager and self.inputs:
                return self.with_node(call)
        if out is not None:
            if is_eager:
                self._write(call)
            else:
                self._into(*self._into_schema.to_arguments(call))
            return out
        if is_eager:
            return self.native(call)
        result = self._operator(*self._schema.to_arguments(call))
        return result[0] if self.returns == "Tensor[]" and not self.gives_list(call) else result

    def tensors(self, call: Any) -> list[Any]:
        """All that a call holds where tensors belong."""
        tensors: list[Any] = []
        for place in self._operands:
            if (value := call[place]) is not None:
                tensors += [value] if type(value) in PLAIN else tensors_of(value)
        for place in self._tables if tensors else ():
            if (value := call[place]) is not None and isinstance(value, Tensor):
                tensors.append(value)
        return tensors

    def check(self, call: Any) -> None:
        """Has the core refuse what it would on a device, unless a length is symbolic."""
        tables = [getattr(call, name) for name in self.host_tables]
        first, *others = self.tensors(call)
        for other in others:
            # Addresses lie among the weights.
            is_table = any(other is x for x in tables) or (tables and other.dtype == torch.int64)
            if other.device != first.device and not (is_table and other.device.type == "cpu"):
                raise ArgumentValueError(
                    f"one operand is on {first.device}, but another is on {other.device}"
                )
        if any(map(is_symbolic, (first, *others, *_pytorch.tree_leaves(call)))):
            return
        try:
            _native.dry_run(lambda: (self.dry_run or self.native)(call))
        except ValueError as error:
            # That comes after every check, and the kernel may be one of the real call's device.
            if not str(error).startswith("GROUPMM_KERNEL"):
                raise

    def save_call(self, ctx: Any, call: Any, *more: Tensor | None) -> None:
        """For a `save` that keeps every tensor of the call, and `more`."""
        ctx.fields = list(call)
        tensors: list[Tensor | None] = []
        for place in self._operands:
            if isinstance(value := call[place], (list, Packed)):
                tensors += (entries := tensors_of(value))
                ctx.fields[place] = len(entries), value.label if isinstance(value, Packed) else None
            else:
                tensors.append(value)
                ctx.fields[place] = None
        ctx.save_for_backward(*tensors, *more)

    def saved_call(self, ctx: Any) -> list[Any]:
        """What `save_call` kept: the call, and then the rest."""
        fields, tensors = list(ctx.fields), iter(ctx.saved_tensors)
        for place in self._operands:
            if fields[place] is None:
                fields[place] = next(tensors)
            else:
                count, label = fields[place]
                entries = [next(tensors) for _ in range(count)]
                fields[place] = entries if label is None else Packed.from_tensors(label, entries)
        return [self.call(*fields), *tensors]

    def _write(self, call: Any) -> None:
        self.native(call)
        torch.autograd.graph.increment_version(call.out)

    def _real(self, call: Any) -> Any:
        result = self.native(call)
        if isinstance(result, tuple):  # an operator cannot return None
            return tuple(call[self._operands[0]].new_empty(0) if x is None else x for x in result)
        return tensors_of(result) if self.returns == "Tensor[]" else result

    def _fake(self, call: Any) -> Any:
        self.check(call)
        return self.results(call)

    def _define(self, name: str, schema: Schema, returns: str, real: _Hook, fake: _Hook) -> Any:
        def of_arguments(hook: _Hook) -> Callable[..., Any]:
            return lambda *arguments: hook(schema.to_call(arguments))

        autograd = None
        if self.inputs and returns != "()":
            autograd = _library.with_gradients(self._operator_backward, self._operator_save)
        elif self.differentiated is not None:
            autograd = _library.when_differentiated(of_arguments(self.differentiated))
        # Functionalisation fails on a writing operator that has an argument named `mode`.
        text = schema.text.replace(" mode,", " form,") if returns == "()" else schema.text
        parts = f"({text}) -> {returns}", of_arguments(real), of_arguments(fake), autograd
        operator = _library.define(name, *parts)
        if self.host_tables:
            other = _library.define(f"{name}_with_host_tables", *parts, torch.Tag.cudagraph_unsafe)
            _library.keep_host_tables_out_of_graphs(operator, other, schema)
        return operator

    def with_node(self, call: Any) -> Any:
        counts, tensors = [], []
        for name in self.inputs:
            tensors += (entries := tensors_of(getattr(call, name)))
            counts.append(len(entries))
        result = self.apply(call, counts, *tensors)
        if self.returns.startswith("("):
            return result, None
        return list(result) if type(result) is tuple else result

    def _node(self) -> type[torch.autograd.Function]:
        """It takes a call, how many tensors each input has, and those for autograd to see."""

        def forward(ctx: Any, call: Any, counts: Sequence[int], *_: Tensor) -> Any:
            result, ctx.counts = self.native(call), counts
            self.save(ctx, call, result)
            if type(result) is tuple:
                return result[0]
            return tuple(result) if type(result) is list else result

        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
            needs, counts, wanted, end = ctx.needs_input_grad, ctx.counts, [], 2
            for name, count in zip(self.inputs, counts, strict=True):
                end += count
                if any(needs[end - count : end]):
                    wanted.append(name)
            found, result = self.backward(ctx, wanted, *grads), [None, None]
            for name, count in zip(self.inputs, counts, strict=True):
                result += _entries(found, name, count)
            return tuple(result)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return type(f"groupmm_{self.name}", (torch.autograd.Function,), methods)

    def _operator_save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        # PyTorch takes an empty list of integers for one of tensors, and wants a list back.
        ctx.no_gradients = [[] if isinstance(x, list) and not x else None for x in inputs]
        self.save(ctx, self._schema.to_call(inputs), output)
        if isinstance(output, tuple):
            ctx.mark_non_differentiable(output[1])
            ctx.set_materialize_grads(False)  # or the second would get a gradient of zeros

    def _operator_backward(self, ctx: Any, grad: Any, *_: None) -> tuple[Any, ...]:
        places = {name: self._schema.names.index(name) for name in self.inputs}
        # It may have left out defaults.
        places = {x: place for x, place in places.items() if place < len(ctx.needs_input_grad)}
        needs = {name: tensors_of(ctx.needs_input_grad[place]) for name, place in places.items()}
        wanted, result = [name for name in places if any(needs[name])], list(ctx.no_gradients)
        found = {} if grad is None else self.backward(ctx, wanted, *tensors_of(grad))
        for name, place in places.items():
            entries = _entries(found, name, len(needs[name]))
            result[place] = entries if self._schema.kinds[place] == "Tensor[]" else entries[0]
        return tuple(result[: len(ctx.needs_input_grad)])


def _entries(gradients: Gradients, name: str, count: int) -> list[Any]:
    return tensors_of(gradients[name]) if name in gradients else [None] * count
