"""Errors in the words of the interface that the caller used."""

import contextlib
import re
from collections.abc import Iterator


class UnsupportedOptionError(NotImplementedError, ValueError):
    """An option that the other library has, and groupmm does not."""


@contextlib.contextmanager
def renaming(**names: str) -> Iterator[None]:
    """Gives the operands that an error names in backquotes the names that the caller knows."""
    try:
        yield
    except (TypeError, ValueError) as error:
        message = re.sub(r"`(\w+)", lambda match: f"`{names.get(match[1], match[1])}", str(error))
        error.args = (message,)
        raise
