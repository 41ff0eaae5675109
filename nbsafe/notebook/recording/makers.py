"""What a statement's calls and decorators mean: which make a definition, and which hand one to a library.

    fast = njit(slow)                 a maker: a worker makes this call again
    copyreg.pickle(Model, reducer)    a registrar: so too, though no task names the statement
    rows = load(path)                 any other call may draw numbers or load data, so its result travels as a value

A registrar goes along with the definition that it registers on or for, or else with every task. Only the calls that are
listed here, and in docs/reference.md, are ever made again. For any other call that is handed a definition,
`kept_entries.py` looks for what the library kept, and sends that as data. All of this runs in the kernel.
"""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import re
from collections.abc import Mapping
from types import FunctionType, MethodType
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.parts import is_instance, is_lazy_import, is_notebook_function
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.statements import DottedName, appliers_of, callee_of, dotted_name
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
_ACCESSORS = {
    f"register_{kind}_accessor" for kind in ("dataarray", "dataframe", "dataset", "datatree", "index", "series")
}
# By package. Each does nothing but note its arguments in a table of its own process.
REGISTRARS = {
    "abc": {"register"},
    "copyreg": {"pickle"},
    "dask": {"register", "register_lazy", *_ACCESSORS},
    "distributed": {"register_generic", "register_serialization", "register_serialization_family"},
    "functools": {"register"},
    "gym": {"register"},
    "gymnasium": {"register"},
    "jax": {"register_dataclass", "register_pytree_node", "register_pytree_node_class", "register_static"},
    "matplotlib": {"register_projection", "register_scale"},
    "multiprocess": {"register"},
    "multiprocessing": {"register"},
    "numba": {
        *("box", "define", "define_attributes", "define_boxing", "define_constructor", "define_proxy", "lower_builtin"),
        *("lower_cast", "lower_constant", "lower_getattr", "lower_getattr_generic", "lower_setattr"),
        *("lower_setattr_generic", "make_attribute_wrapper", "overload", "overload_attribute", "overload_classmethod"),
        *("overload_method", "reflect", "register", "register_default", "register_model", "register_rewrite"),
        *("type_callable", "unbox"),
    },
    "pandas": {"register_extension_dtype", *_ACCESSORS},
    "polars": {f"register_{kind}_namespace" for kind in ("dataframe", "expr", "lazyframe", "series")},
    "sqlite3": {"register_adapter", "register_converter"},
    "torch": {"register_kl", "register_pytree_node"},
    "xarray": _ACCESSORS,
    "yaml": {"add_constructor", "add_representer"},
}
_ANY_REGISTRAR = set().union(*REGISTRARS.values())
_ANY_LISTED = _ANY_REGISTRAR.union(*MAKERS.values())
# A name decides only whether to look for what the call kept, and to warn; never whether to make it again.
_SUGGESTS = re.compile(r"register|overload|accessor|dispatch|^implements$")
# What these register concerns the kernel alone, or is settled by the definition's own replay.
_NEVER = frozenset({"IPython", "atexit", "faulthandler", "ipywidgets", "os", "posix", "signal", "typing"})
_NOT_REGISTERING = frozenset({"register_jitable", "singledispatch", "singledispatchmethod"})


def _spelling(name: DottedName, origin: Origin) -> str:
    """The last part of a name, as its library spells it: `njit` for `fast`, after `import njit as fast`."""
    _, attribute = origin.imports.names.get(".".join(name), ("", name[-1]))
    return attribute


def may_define(statement: Any, origin: Origin) -> bool:
    """Whether a statement may make or register a definition, judged before its cell runs and so by its spelling."""
    name = callee_of(statement)
    if name is not None and _spelling(name, origin) == "type":  # with one argument it only looks a class up
        return not isinstance(statement, ast.Expr) and len(statement.value.args) == 3
    return name is None or _spelling(name, origin) in _ANY_LISTED or bool(_SUGGESTS.search(_spelling(name, origin)))


def is_worth_recording(statement: ast.stmt, origin: Origin) -> bool:
    """Whether it is a `def`, `class` or `type`, or may call a maker or a registrar. Shapely's `box` is neither.

    This is for unmarked code, so no property is run. A callee that only one could give is judged by its spelling.
    """
    if (name := callee_of(statement)) is None:
        return True
    callee = origin.namespace.get(name[0])
    for attribute in name[1:]:
        callee = inspect.getattr_static(callee, attribute, None)
    is_foreign = type(callee) is FunctionType and str(callee.__module__).partition(".")[0] not in MAKERS | REGISTRARS
    return _spelling(name, origin) in _ANY_LISTED and not is_foreign


def may_hand_over(statement: ast.stmt, origin: Origin, defined: set[str]) -> bool:
    """Whether a bare call may give imported code a definition: a portable one, or one that its cell has `defined`."""
    name = callee_of(statement)
    if name is None or not isinstance(statement, ast.Expr) or name[0] not in origin.import_statements:
        return False
    arguments = filter(None, _named_arguments(statement.value))
    return any(each in defined or registry.is_portable(origin.namespace.get(each)) for each in arguments)


def _named_arguments(call: ast.expr) -> list[str]:
    """The name that each argument begins with, or "". Innermost call first, as in `overload(clamp)(clamp_impl)`."""
    if not isinstance(call, ast.Call):
        return []
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    return [*_named_arguments(call.func), *(name[0] if name else "" for name in map(dotted_name, arguments))]


def callees_of(statement: ast.stmt, origin: Origin, values: Mapping[str, object]) -> list[Callee]:
    """The statement's decorators, or else what it calls. `values` are the globals as it sees them, or saw them."""
    is_call = callee_of(statement) is not None
    named = [(node, dotted_name(node)) for node in appliers_of(statement)]
    return [Callee(node, name, origin, values, is_call=is_call) for node, name in named if name]


def is_repeated(callees: list[Callee]) -> bool:
    """Whether workers may run a statement with these callees again. Of calls, that is only so for the listed ones."""
    return all(not each.is_call or each.is_maker or each.is_registrar for each in callees)


class Callee:
    """A decorator, or the function that a statement calls, with what its name means as the statement runs.

    In `@describe.register(int)`, the `root` is `describe`, the `spelling` is "register", and `obj` is that attribute.
    """

    def __init__(
        self, node: ast.expr, name: DottedName, origin: Origin, values: Mapping[str, object], *, is_call: bool
    ) -> None:
        self.node, self.name, self.is_call = node, name, is_call
        self.spelling = _spelling(name, origin)
        self.root = values.get(name[0], getattr(builtins, name[0], None))
        self.arguments = [values.get(each) for each in _named_arguments(node)]
        self.obj = _resolve(self.root, name[1:])
        self.is_imported = origin.is_imported(name[0], self.root)
        function = self.obj.func if is_instance(self.obj, functools.partial) else self.obj
        self.package = str(getattr(function, "__module__", "")).partition(".")[0]

    @property
    def is_maker(self) -> bool:
        """Whether it is in `MAKERS` under its own package. A function of the user's that is called `jit` is not."""
        return self.spelling in MAKERS.get(self.package, ())

    @property
    def is_librarys(self) -> bool:
        """Whether it is a library's, and may register something that workers need.

        False for the notebook's own code, since what that fills in travels as any other value. False too for what
        concerns only the kernel, such as `atexit.register`, and for what only sounds like it, such as `singledispatch`.
        """
        function = self.obj.__func__ if isinstance(self.obj, MethodType) else self.obj
        is_own = is_notebook_function(function) or (len(self.name) == 1 and registry.is_portable(self.obj))
        return not (self.obj is None or is_own or self.spelling in _NOT_REGISTERING or self.package in _NEVER)

    @property
    def suggests_registering(self) -> bool:
        """Whether it is merely spelled like a registrar. A word such as `define` counts only in a call."""
        return bool(_SUGGESTS.search(self.spelling)) or (self.is_call and self.spelling in _ANY_REGISTRAR)

    @property
    def is_registrar(self) -> bool:
        """Whether it is in `REGISTRARS`, or else a decorator such as `@f.register`, which workers run in any case."""
        listed = REGISTRARS.get(self.package.removeprefix("_"), set())  # as for `_sqlite3`
        is_listed = self.spelling in listed or getattr(self.obj, "__name__", None) in listed
        is_on_own_object = not self.is_call and len(self.name) > 1 and not self.is_imported
        return self.is_librarys and (is_listed or (is_on_own_object and self.suggests_registering))

    def targets(self) -> list[Definition | None]:
        """The definitions that its statement must go along with, if it is a registrar. None stands for every task.

        @describe.register                      goes with `describe`
        @overload(clamp)                        goes with `clamp`
        copyreg.pickle(Model, reducer)          goes with `Model`
        @register_series_accessor("money")      goes with every task
        """
        if not self.is_registrar:
            return []
        if owner := registry.definition_of(self.root):
            return [owner]
        arguments = list(map(registry.definition_of, self.arguments))
        first = arguments[0] if arguments else None
        # One that fills a value of the notebook's need not go, as the value travels. A call that involves no definition
        # is never made again, except for the libraries whose entries may be mere names.
        is_needless = self.is_call and not any(arguments) and self.package not in ("numba", "gym", "gymnasium")
        if is_needless or not self.is_imported:
            return []
        if self.package == "numba" and (first or not isinstance(self.node, ast.Call)):
            return list(filter(None, arguments))  # a bare `@structref.register` goes with its own class
        return [first if first and isinstance(first.obj, type) else None]


def _resolve(root: Any, attributes: DottedName) -> Any:
    """Follows attributes from an object; None if that fails. A lazy import is loaded, as its statement is about to."""
    try:
        return functools.reduce(getattr, attributes, root.resolve() if is_lazy_import(root) else root)
    except Exception:  # the statement is about to raise it too
        return None
