"""The calls that make a definition, and that a worker therefore makes again."""

from __future__ import annotations

import ast
import functools
from typing import Any

from nbsafe.definitions.source.statements import appliers_of, callee_of, dotted_name, kind_of
from nbsafe.snapshot.sending.origin import Origin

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


def may_make(statement: ast.stmt, origin: Origin) -> bool:
    """Judged by name, before the cell runs, so that all other calls are left exactly as they were typed."""
    callee = callee_of(statement)
    if callee is None:
        return True
    name = own_name(callee, origin)
    if name == "type":
        return kind_of(statement) == "assignment" and len(statement.value.args) == 3  # type: ignore[attr-defined]
    return name in _ANY_MAKER


def is_maker_call(statement: ast.stmt, origin: Origin) -> bool:
    callee = callee_of(statement)
    if callee is None:
        return False
    return own_name(callee, origin) in MAKERS.get(package_of(resolve(callee, origin.namespace)), ())


def uses_numba(statement: ast.stmt, origin: Origin) -> bool:
    names = filter(None, map(dotted_name, appliers_of(statement)))
    return any(package_of(resolve(name, origin.namespace)) == "numba" for name in names)


def own_name(name: tuple[str, ...], origin: Origin) -> str:
    """`njit` for `fast`, after `from numba import njit as fast`."""
    return origin.imports.names[name[0]][1] if len(name) == 1 and name[0] in origin.imports.names else name[-1]


def resolve(name: tuple[str, ...], namespace: dict[str, Any]) -> Any:
    import builtins

    found = namespace.get(name[0], getattr(builtins, name[0], None))
    try:
        for attribute in name[1:]:
            found = getattr(found, attribute)
    except Exception:
        return None
    return found


def package_of(obj: object) -> str:
    while isinstance(obj, functools.partial):
        obj = obj.func
    return str(getattr(obj, "__module__", "")).partition(".")[0]
