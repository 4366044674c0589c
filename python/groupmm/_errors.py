"""The errors for bad arguments. They hold the names of their operands as data."""

import re

_OPERAND = re.compile(r"(?<=`)(\w+)(?=[`\[])")


class ArgumentError(Exception):
    """A call was refused for its arguments, before anything was written."""

    def __init__(self, message: str = "", *values: object) -> None:
        """Each name in backquotes is an operand. `values` fill the message's `{}` as plain text."""
        parts, rest = _OPERAND.split(message), iter(values)
        if values:
            parts = [re.sub("{}", lambda _: str(next(rest)), part) for part in parts]
        self.parts = parts

    @property
    def parts(self) -> list[str]:
        """The message: text and names of operands in turn. Setting it changes the message."""
        return list(self._parts)

    @parts.setter
    def parts(self, parts: list[str]) -> None:
        self._parts, self.args = tuple(parts), ("".join(parts),)

    @property
    def operands(self) -> tuple[str, ...]:
        """The arguments that the message names, in its order."""
        return self._parts[1::2]


class ArgumentValueError(ArgumentError, ValueError):
    """A shape, stride, offset, device or option breaks a rule."""


class ArgumentTypeError(ArgumentError, TypeError):
    """An argument or its elements have a type that the call does not take."""


class UnsupportedOptionError(ArgumentValueError, NotImplementedError):
    """An option that another library has, and groupmm does not."""


class NotDifferentiableError(ArgumentValueError, RuntimeError):
    """An argument requires a gradient that the call does not have."""


class rename_operands:
    """A context that gives the operands of an `ArgumentError` the names that the caller knows."""

    def __init__(self, **names: str) -> None:
        self._names = names

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: object, _traceback: object) -> None:
        if isinstance(error, ArgumentError):
            parts = error.parts
            parts[1::2] = [self._names.get(name, name) for name in error.operands]
            error.parts = parts
