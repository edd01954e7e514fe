"""Objects that are made on first use, because a short command spends most of its time on imports."""

import functools
import importlib
import re
import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Any


class _Proxy:
    """Forwards attribute reads to the result of `make`, and keeps each value, so only the first read is slower."""

    def __init__(self, make: Callable[[], Any], description: str) -> None:
        self._make, self._description = make, description

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        vars(self)[name] = value = getattr(self._make(), name)
        return value

    def __repr__(self) -> str:
        return self._description


def import_lazily(name: str) -> Any:
    return _Proxy(functools.partial(importlib.import_module, name), name)


def compile_lazily(pattern: str, flags: int = 0) -> re.Pattern[str]:
    """Compiling a pattern takes up to a few milliseconds, for large character classes."""
    return typing.cast(re.Pattern[str], _Proxy(functools.partial(re.compile, pattern, flags), pattern))


# For the modules that a plain search imports, which quote their annotations with it.
if TYPE_CHECKING:
    import pyarrow as pa
else:
    pa = import_lazily("pyarrow")

__all__ = ["compile_lazily", "import_lazily", "pa"]
