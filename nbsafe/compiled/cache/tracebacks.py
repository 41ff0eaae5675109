"""Where cached code says that it raised: the line as it is now, not as it was in the kernel that compiled it."""

from __future__ import annotations

from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from numba.core import callconv

from nbsafe.compiled.cache import class_tokens
from nbsafe.compiled.cache.bytecode import read_code
from nbsafe.compiled.cache.extensions import is_numbas
from nbsafe.entry_points import entry_point
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import InheritedState

Place = tuple[str, str, int]  # function, file and line


class _Functions(InheritedState):
    def __init__(self) -> None:
        self.latest: dict[str, CodeType] = {}  # by digest


def note_functions(objects: list[object]) -> None:
    for obj in objects:
        if isinstance(obj, FunctionType) and not is_numbas(obj):
            _Functions.here().latest[read_code(obj.__code__).digest] = obj.__code__


@dataclass(frozen=True)
class _Relative:
    digest: str
    offset: int
    original: Place

    def __reduce__(self) -> tuple[Any, ...]:
        return _place_now, (self.digest, self.offset, self.original)


@entry_point
def _place_now(digest: str, offset: int, original: Place) -> Place:
    code = _Functions.here().latest.get(digest)
    return (original[0], code.co_filename, code.co_firstlineno + offset) if code else original


def _relative(place: Place) -> object:
    _, filename, line = place
    for digest, code in _Functions.here().latest.items():
        if code.co_filename == filename and any(each == line for _, _, each in code.co_lines()):
            return _Relative(digest, line - code.co_firstlineno, place)
    return place


def install(patches: Patches) -> None:
    describe = callconv.CPUCallConv.build_excinfo_struct

    def build_excinfo_struct(*args: Any, **kwargs: Any) -> Any:
        cls, arguments, place = describe(*args, **kwargs)
        return cls, arguments, _relative(place) if place and class_tokens.is_compiling_for_us() else place

    patches.set_attribute(callconv.CPUCallConv, "build_excinfo_struct", build_excinfo_struct)
