"""Makes an exception from loaded code name the line where the `raise` is now.

numba compiles in the file and line of each `raise`. A cell's file has another name in each kernel, and a function can
move within its cell without being compiled again. So the code is given the function's digest and an offset instead, in
a pickle that numba loads when it raises.
"""

from __future__ import annotations

from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from numba.core import callconv

from nbsafe.compiled import patching
from nbsafe.compiled.cache import compilations
from nbsafe.compiled.cache.descriptions import read_code
from nbsafe.compiled.cache.extensions import is_numbas
from nbsafe.entry_points import entry_point
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import InheritedState

SourceLine = tuple[str, str, int]  # the function's name, the file and the line, as numba has them


class _LatestCode(InheritedState):
    """For each digest of a function's code, the code object that had it last, which knows its file and first line."""

    def __init__(self) -> None:
        self.by_digest: dict[str, CodeType] = {}


def note_functions(objects: list[object]) -> None:
    """Records where the functions among `objects` are now. Called before their code is compiled or loaded."""
    for obj in objects:
        if isinstance(obj, FunctionType) and not is_numbas(obj):
            _LatestCode.here().by_digest[read_code(obj.__code__).digest] = obj.__code__


def install(patches: Patches) -> None:
    @patching.after(patches, callconv.CPUCallConv, "build_excinfo_struct")
    def make_relative(found: Any, self: Any, exc: Any, exc_args: Any, loc: Any, func_name: Any) -> Any:
        cls, arguments, line = found
        return (cls, arguments, _relative(line)) if line and compilations.is_compiling_for_us() else None


def _relative(line: SourceLine) -> _RelativeLine | SourceLine:
    """Gives the place of a `raise` relative to its function, or as it was if no noted function has that line."""
    _, filename, number = line
    for digest, code in _LatestCode.here().by_digest.items():
        if code.co_filename == filename and any(each == number for _, _, each in code.co_lines()):
            return _RelativeLine(digest, number - code.co_firstlineno, line)
    return line


@dataclass(frozen=True)
class _RelativeLine:
    """Unpickles to the `SourceLine` where the `raise` is in that process, or to `original` if that is not known."""

    digest: str
    offset: int  # from the function's first line
    original: SourceLine

    def __reduce__(self) -> tuple[Any, ...]:
        return _place_now, (self.digest, self.offset, self.original)


@entry_point
def _place_now(digest: str, offset: int, original: SourceLine) -> SourceLine:
    code = _LatestCode.here().by_digest.get(digest)
    name, _, _ = original
    return (name, code.co_filename, code.co_firstlineno + offset) if code else original
