"""Converts between a call and the arguments of a PyTorch operator, by their names.

An argument is the field of that name in the call or in its `options`, with these additions:

- A `Tensor[]` holds a tensor, a list or nothing. If there is an argument `lists`, it has a bit for
  each `Tensor[]` in order, and then one for `out`, which says whether that is really a list.
- A `Tensor[]` may also hold those of a `Packed`, for which `formats` has the word NAME:LABEL.
- `host_NAME` holds the field NAME when that is a sequence of integers, and not a tensor.
- An argument that a release lacked comes last and has a default, so that its programs still load.
  PyTorch leaves such arguments out where they have that value. The field has the same default.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import ArgumentTypeError
from ._call import Options, check_length, tensors_of
from ._packed import Packed

_HOST = "host_"


class Schema:
    def __init__(self, call: Any, text: str) -> None:
        """`call` is the class of the named tuple, and `text` the arguments as PyTorch has them."""
        self.text, self._call = text, call
        parts = [part.partition("=")[0].split() for part in text.split(", ")]
        kinds = {name: kind for kind, name in parts}
        self.names, self.kinds = tuple(kinds), tuple(kinds.values())
        self.hosted = tuple(name for name in kinds if _HOST + name in kinds)
        self._options = tuple(name for name in kinds if name in Options._fields)
        lists = tuple(name for name in kinds if kinds[name] == "Tensor[]")
        self._lists = (*lists, "out") if "out" in kinds else lists

    def to_arguments(self, call: Any) -> list[Any]:
        return [self._argument(call, *pair) for pair in zip(self.names, self.kinds, strict=True)]

    def _argument(self, call: Any, name: str, kind: str) -> Any:
        if name == "lists":
            are_lists = [isinstance(getattr(call, field), list) for field in self._lists]
            return sum(1 << bit for bit, is_list in enumerate(are_lists) if is_list)
        if name == "formats":
            operands = [(field, getattr(call, field)) for field in self._lists]
            words = [f"{field}:{x.label}" for field, x in operands if isinstance(x, Packed)]
            return " ".join(words) or None
        field = name[len(_HOST) :] if name.startswith(_HOST) else name
        value = getattr(call.options if name in self._options else call, field)
        if field in self.hosted and isinstance(value, Tensor):
            return value if field == name else None
        if field in self.hosted:
            if value is None or field == name:
                return None
            check_length(field, value)
            return [*value]
        if kind.startswith("float") and isinstance(value, Tensor):
            # PyTorch would read it, which waits for a GPU and loses its gradient.
            raise ArgumentTypeError(f"`{name}` must be a number, not a tensor")
        return tensors_of(value) if name in self._lists else value

    def to_call(self, arguments: Sequence[Any]) -> Any:
        named = dict(zip(self.names, arguments, strict=False))
        for word in (named.pop("formats", None) or "").split():
            name, label = word.split(":")
            named[name] = Packed.from_tensors(label, named[name])
        if (lists := named.pop("lists", None)) is not None:
            for bit, name in enumerate(self._lists):
                if not isinstance(given := named.get(name, ()), Packed):
                    named[name] = list(given) if lists >> bit & 1 else next(iter(given), None)
        elif len(named.get("out", ())) == 1:
            named["out"] = named["out"][0]
        for name in self.hosted:
            if (values := named.pop(_HOST + name, None)) is not None:
                named[name] = values
        if self._options:
            named["options"] = Options(**{name: named.pop(name) for name in self._options})
        return self._call(**named)

    def has_symbolic_table(self, arguments: Sequence[Any]) -> bool:
        named = dict(zip(self.names, arguments, strict=False))
        tables = [named.get(_HOST + name) or () for name in self.hosted]
        return any(isinstance(value, torch.SymInt) for table in tables for value in table)
