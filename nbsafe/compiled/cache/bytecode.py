"""What numba sees in a function's code: its instructions, and the names that it will look up."""

from __future__ import annotations

import dis
import functools
import inspect
from types import CodeType
from typing import NamedTuple

import xxhash

_MEANINGFUL_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR


class Lookup(NamedTuple):
    path: tuple[str, ...]  # ("config", "GAIN") for `config.GAIN`
    in_closure: bool


class Code(NamedTuple):
    digest: str  # the same wherever in a file the function stands
    lookups: tuple[Lookup, ...]
    imports: frozenset[str]


def digest(*parts: object) -> str:
    """The parts' reprs must say all there is to say about them."""
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


@functools.lru_cache(maxsize=2048)
def read_code(code: CodeType) -> Code:
    inner = [read_code(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    lookups: list[Lookup] = []
    imports: set[str] = set()
    chained = False
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
            lookups.append(Lookup((step.argval,), step.opname == "LOAD_DEREF"))
            chained = True
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and chained and not step.is_jump_target:
            lookups[-1] = Lookup((*lookups[-1].path, step.argval), lookups[-1].in_closure)
        elif step.opname != "EXTENDED_ARG" or step.is_jump_target:
            chained = False
            if step.opname == "IMPORT_NAME":
                imports.add(step.argval.partition(".")[0])
    for nested in inner:
        lookups += nested.lookups
        imports |= nested.imports
    outside = (lookup for lookup in lookups if not lookup.in_closure or lookup.path[0] in code.co_freevars)
    return Code(_digest_of(code), tuple(dict.fromkeys(outside)), frozenset(imports))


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
