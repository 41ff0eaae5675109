"""An object that unpickles to the result of a call."""

from __future__ import annotations

from typing import Any


class OnLoad:
    """Stands in a pickle for `function(*arguments)`, which runs in whichever process loads that pickle."""

    __slots__ = ("_reduced",)

    def __init__(self, function: Any, *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced
