"""The calls that a worker may make again: those that make a definition, and those that register one."""

from __future__ import annotations

import ast
import re
from types import MethodType
from typing import Any

from nbsafe.analysis.statements import appliers_of, callee_of, dotted_name, kind_of
from nbsafe.definitions import registry
from nbsafe.definitions.parts import is_notebook_function
from nbsafe.definitions.registry import Definition
from nbsafe.sending.origin import Origin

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
_REGISTERS = re.compile(
    r"register|overload|accessor|dispatch|^lower_|^(un)?box$|^reflect$|^type_callable$|^implements$"
)
_REGISTERS_IF_CALLED = re.compile(r"^define(_|$)|^pickle$|^make_attribute_wrapper$")
# What these register concerns the kernel alone, or is settled by the definition's own replay.
_NEVER = frozenset({"IPython", "atexit", "faulthandler", "ipywidgets", "os", "posix", "signal", "typing"})
_NOT_REGISTERING = frozenset({"register_jitable", "singledispatch", "singledispatchmethod"})


def may_define(statement: ast.stmt, origin: Origin) -> bool:
    """Judged by name, before the cell runs, so that all other calls are left exactly as they were typed."""
    callee = callee_of(statement)
    if callee is None:
        return True
    name = _own_name(callee, origin)
    if name == "type":
        return kind_of(statement) == "assignment" and len(statement.value.args) == 3  # type: ignore[attr-defined]
    return name in _ANY_MAKER or bool(_REGISTERS.search(name) or _REGISTERS_IF_CALLED.search(name))


def is_maker_call(statement: ast.stmt, origin: Origin) -> bool:
    callee = callee_of(statement)
    if callee is None:
        return False
    return _own_name(callee, origin) in MAKERS.get(_package(resolve(callee, origin.namespace)), ())


def uses_numba(statement: ast.stmt, origin: Origin) -> bool:
    names = filter(None, map(dotted_name, appliers_of(statement)))
    return any(_package(resolve(name, origin.namespace)) == "numba" for name in names)


def registered_on(statement: ast.stmt, origin: Origin) -> list[Definition | None]:
    """The definitions that the statement registers something on or for. None stands for a library."""
    targets: list[Definition | None] = []
    is_call = callee_of(statement) is not None
    for applier in appliers_of(statement):
        name = dotted_name(applier)
        if name is None or not _is_registering(name, origin, is_call=is_call):
            continue
        root = origin.namespace.get(name[0])
        arguments = [registry.definition_of(resolve(each, origin.namespace)) for each in _named_arguments(applier)]
        is_numbas = _package(resolve(name, origin.namespace)) == "numba"
        if owner := registry.definition_of(root):
            targets.append(owner)
        elif not origin.is_imported(name[0], root) or (is_call and not any(arguments) and not is_numbas):
            continue  # notebook data travels as a value, and a call that involves no definition is never run again
        elif arguments and arguments[0] and (is_numbas or isinstance(arguments[0].obj, type)):
            targets += filter(None, arguments) if is_numbas else arguments[:1]
        elif isinstance(applier, ast.Call) or not is_numbas:  # a bare `@structref.register` goes with its class
            targets.append(None)
    return targets


def _is_registering(name: tuple[str, ...], origin: Origin, *, is_call: bool) -> bool:
    own_name, callee = _own_name(name, origin), resolve(name, origin.namespace)
    if own_name in _NOT_REGISTERING or _package(callee) in _NEVER:
        return False
    function = callee.__func__ if isinstance(callee, MethodType) else callee
    if callee is None or is_notebook_function(function) or (len(name) == 1 and registry.is_portable(callee)):
        return False  # whatever the notebook's own code fills in is a global or an attribute, and travels as one
    return bool(_REGISTERS.search(own_name) or (is_call and _REGISTERS_IF_CALLED.search(own_name)))


def _named_arguments(call: ast.expr) -> list[tuple[str, ...]]:
    """Innermost call first, as in `overload(clamp)(implementation)`."""
    if not isinstance(call, ast.Call):
        return []
    given = [*call.args, *(keyword.value for keyword in call.keywords)]
    return [*_named_arguments(call.func), *((dotted_name(each) or ("",))[:1] for each in given)]


def _own_name(name: tuple[str, ...], origin: Origin) -> str:
    """`njit` for `fast`, after `from numba import njit as fast`."""
    return origin.imported[name[0]][1] if len(name) == 1 and name[0] in origin.imported else name[-1]


def resolve(name: tuple[str, ...], namespace: dict[str, Any]) -> Any:
    import builtins

    found = namespace.get(name[0], getattr(builtins, name[0], None))
    try:
        for attribute in name[1:]:
            found = getattr(found, attribute)
    except Exception:
        return None
    return found


def _package(obj: object) -> str:
    return str(getattr(obj, "__module__", "")).partition(".")[0]
