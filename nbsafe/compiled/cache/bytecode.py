"""What numba sees in a function's code: its instructions, and the names that it will look up."""

from __future__ import annotations

import functools
import inspect
from types import CodeType
from typing import NamedTuple

import xxhash

from nbsafe.definitions.source.bytecode import Lookup, global_use, lookups_of

_MEANINGFUL_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR


class Code(NamedTuple):
    digest: str  # the same wherever in a file the function stands
    lookups: tuple[Lookup, ...]
    imports: frozenset[str]


def digest(*parts: object) -> str:
    """The parts' reprs must say all there is to say about them."""
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


@functools.lru_cache(maxsize=2048)
def read_code(code: CodeType) -> Code:
    imports = frozenset(name.partition(".")[0] for name in global_use(code).imports)
    return Code(_digest_of(code), lookups_of(code), imports)


def _digest_of(code: CodeType) -> str:
    return digest(
        code.co_name,
        code.co_code,
        [(start, line and line - code.co_firstlineno) for start, _, line in code.co_lines()],
        getattr(code, "co_exceptiontable", b""),
        [_constant(constant) for constant in code.co_consts],
        (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags & _MEANINGFUL_FLAGS),
    )


def _constant(value: object) -> object:
    if isinstance(value, CodeType):
        return ["code", read_code(value).digest]
    if isinstance(value, frozenset):  # its order changes with the process's hash seed
        return ["frozenset", sorted(map(ascii, value))]
    return value
