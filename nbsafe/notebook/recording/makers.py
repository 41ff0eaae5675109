"""The calls that make a definition, as in `fast = njit(slow)`, and that a worker therefore makes again.

Any other call may draw numbers or load data, so its result travels as a value. docs/reference.md lists these.
"""

from __future__ import annotations

import ast
from typing import Any

from nbsafe.compiled import kinds
from nbsafe.definitions.source.statements import appliers_of, callee_of, dotted_name, kind_of
from nbsafe.notebook.recording.names import Names

_TYPING = {"NamedTuple", "NewType", "ParamSpec", "TypeAliasType", "TypeVar", "TypeVarTuple", "TypedDict"}
MAKERS = {
    "attr": {"make_class"},
    "builtins": {"type"},
    "collections": {"namedtuple"},
    "dataclasses": {"dataclass", "make_dataclass"},
    "enum": {"Enum", "Flag", "IntEnum", "IntFlag", "StrEnum"},
    "functools": {"cache", "lru_cache", "singledispatch", "total_ordering"},
    "numba": {
        *("cfunc", "deferred_type", "guvectorize", "intrinsic", "jit", "jitclass", "njit"),
        *("register_jitable", "stencil", "vectorize"),
    },
    "pydantic": {"create_model"},
    "types": {"new_class"},
    "typing": _TYPING,
    "typing_extensions": _TYPING,
}
_ANY_MAKER = set().union(*MAKERS.values())


def may_make(statement: ast.stmt, names: Names) -> bool:
    """Whether a statement may make a definition, judged before its cell runs and so by its spelling alone."""
    callee = callee_of(statement)
    if callee is None:
        return True
    if names.original_name(callee) == "type":  # with one argument it only looks a class up
        return kind_of(statement) == "assignment" and len(statement.value.args) == 3  # type: ignore[attr-defined]
    return names.original_name(callee) in _ANY_MAKER


def makes(statement: ast.stmt, names: Names) -> bool:
    """Whether it does, judged by what its names mean as it runs."""
    callee = callee_of(statement)
    return callee is None or names.original_name(callee) in MAKERS.get(names.package_of(callee), ())


def uses_numba(statement: ast.stmt, names: Names) -> bool:
    appliers = filter(None, map(dotted_name, appliers_of(statement)))
    return any(names.package_of(name) == "numba" for name in appliers)


def compiled_functions(made: Any) -> list[object]:
    """The function behind a numba object that has been compiled already, and so has read its globals."""
    function = kinds.function_of(made)
    is_compiled = function and any(getattr(made, evidence, None) for evidence in ("signatures", "types", "address"))
    return [function] if is_compiled else []
