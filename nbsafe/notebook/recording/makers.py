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
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from types import MethodType
from typing import Any

from nbsafe.compiled import kinds
from nbsafe.definitions import registry
from nbsafe.definitions.parts import ABSENT, is_instance, is_lazy_import, is_notebook_function, own_variables, slots_of
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.bytecode import usage_of
from nbsafe.definitions.source.statements import DottedName, appliers_of, callee_of, dotted_name, kind_of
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
# A name decides only whether to look for what the call kept, and to warn; never whether to make it again.
_SUGGESTS = re.compile(r"register|overload|accessor|dispatch|^lower_|^(un)?box$|^reflect$|^type_callable$|^implements$")
_SUGGESTS_IF_CALLED = re.compile(r"^define(_|$)|^pickle$|^make_attribute_wrapper$")
# What these register concerns the kernel alone, or is settled by the definition's own replay.
_NEVER = frozenset({"IPython", "atexit", "faulthandler", "ipywidgets", "os", "posix", "signal", "typing"})
_BY_NAME = ("numba", "gym", "gymnasium")  # their entries need not be definitions
_NOT_REGISTERING = frozenset({"register_jitable", "singledispatch", "singledispatchmethod"})
_LONG_REGISTRY = 256
_FIRST_ENTRIES = 8


class Names:
    """The notebook's globals as one statement sees them: the present ones, or those that it saw when it ran."""

    def __init__(self, origin: Origin, values: Mapping[str, object] | None = None) -> None:
        self.origin = origin
        self._values = origin.namespace if values is None else values

    def get(self, name: str) -> Any:
        """The global's value, or ABSENT."""
        return self._values.get(name, ABSENT)

    def resolve(self, name: DottedName, read_attribute: Callable[[Any, str], Any] = getattr) -> Any:
        """The object that a dotted name means, among the globals or the built-in names; or None.

        Unmarked code passes `inspect.getattr_static` as `read_attribute`, so that none of the user's properties runs.
        """
        found: Any = self._values.get(name[0], getattr(builtins, name[0], None))
        try:
            if is_lazy_import(found):
                found = found.resolve()  # only a callee is resolved, and its statement is about to load it anyway
            for attribute in name[1:]:
                found = read_attribute(found, attribute)
        except Exception:  # the statement is about to raise it too
            return None
        return found

    def original_name(self, name: DottedName) -> str:
        """The last part of a name, as its library spells it: `njit` for `fast`, after `import njit as fast`."""
        if len(name) == 1 and name[0] in self.origin.imports.names:
            _, attribute = self.origin.imports.names[name[0]]
            return attribute
        return name[-1]

    def package_of(self, name: DottedName) -> str:
        return package_of(self.resolve(name))

    def is_imported(self, name: str) -> bool:
        return self.origin.is_imported(name, self.get(name))


def package_of(callee: object) -> str:
    """The top-level package that a function or class comes from."""
    while is_instance(callee, functools.partial):
        callee = callee.func
    return str(getattr(callee, "__module__", "")).partition(".")[0]


def callees_among(values: Mapping[str, object], called: Iterable[str]) -> list[object]:
    """What a statement that reads these values may call: those that it names in a call, and its bases' hooks.

    `class Child(Base)` spells out no call, but runs `Base.__init_subclass__` and the metaclass. Any class among the
    values is treated as a base.
    """
    callees = [values[name] for name in called if name in values]
    for base in values.values():
        if is_instance(base, type):
            for cls, hook in itertools.product(base.__mro__, ("__init_subclass__", "__class_getitem__")):
                callees.append(_unwrapped(own_variables(cls).get(hook)))
            callees.append(type(base))
    return callees


def globals_read_by(callees: Iterable[object], look_up: Callable[[str], object]) -> dict[str, object]:
    """The globals that calling these may read, directly or through other functions of the notebook.

    A decorator such as `@register("a")` reads `MODELS`, though the statement does not name it. None of the objects'
    own code is run to find out.
    """
    found: dict[str, object] = {}
    pending = list(callees)
    for callee in pending:  # the list grows as it is read
        for function in _functions_behind(callee):
            for name in usage_of(function.__code__).reads:
                if name not in found and (value := look_up(name)) is not ABSENT:
                    found[name] = _shortened(value)
                    if callable(value):
                        pending.append(value)
    return found


def _functions_behind(callee: object) -> list[Any]:
    """The notebook's functions that make up an object: itself, what it wraps, and its class's methods."""
    cls = callee if is_instance(callee, type) else type(callee)
    classes = [each for each in cls.__mro__ if each.__module__ == "__main__" or registry.is_portable(each)]
    functions = [callee, own_variables(callee).get("__wrapped__")]
    functions += [_unwrapped(member) for each in classes for member in own_variables(each).values()]
    if definition := registry.definition_of(callee):
        functions += definition.parts.values()
    elif is_notebook_function(callee):  # it may be a decorator's wrapper, with another function in its closure
        functions += [value for _, value in slots_of(callee)]
    return list(filter(is_notebook_function, functions))


def _unwrapped(member: Any) -> object:
    return member.__func__ if is_instance(member, staticmethod | classmethod) else member


def _shortened(value: Any) -> object:
    """The start of a long table of functions or classes; any other value as it is.

    A decorator that fills such a table reads it for each entry, and keeping all of it each time would take quadratic
    time. The table's present value reaches workers in any case.
    """
    if type(value) is list and len(value) > _LONG_REGISTRY and callable(value[-1]):
        return value[:_FIRST_ENTRIES]
    if type(value) is dict and len(value) > _LONG_REGISTRY and callable(next(reversed(value.values()))):
        return dict(itertools.islice(value.items(), _FIRST_ENTRIES))
    return value


def may_make(statement: ast.stmt, names: Names) -> bool:
    """Whether a statement may make a definition, judged before its cell runs and so by its spelling alone."""
    callee = callee_of(statement)
    if callee is None:
        return True
    if names.original_name(callee) == "type":  # with one argument it only looks a class up
        return kind_of(statement) == "assignment" and len(statement.value.args) == 3  # type: ignore[attr-defined]
    return names.original_name(callee) in _ANY_MAKER


def makes(statement: ast.stmt, names: Names) -> bool:
    """Whether a statement makes a definition, judged by what its names mean as it runs.

    A `def`, a `class` or a `type` alias does. A call does only if its callee is in `MAKERS` under its own package, so
    a function of the user's that happens to be called `jit` does not count.
    """
    callee = callee_of(statement)
    return callee is None or names.original_name(callee) in MAKERS.get(names.package_of(callee), ())


def uses_numba(statement: ast.stmt, names: Names) -> bool:
    """Whether one of the statement's decorators, or the call that it makes, is numba's."""
    appliers = filter(None, map(dotted_name, appliers_of(statement)))
    return any(names.package_of(name) == "numba" for name in appliers)


def compiled_functions(made: Any) -> list[object]:
    """The function behind a numba object that has been compiled already, and so has read its globals.

    `@njit("f8(f8)")` compiles as its statement runs, and a bare `@njit` does not. The list has one item or none.
    """
    function = kinds.function_of(made)
    is_compiled = function and any(getattr(made, evidence, None) for evidence in ("signatures", "types", "address"))
    return [function] if is_compiled else []


def is_maker_or_registrar(name: str, callee: object) -> bool:
    """Whether a callee is in `MAKERS` or `REGISTRARS`, for use in unmarked cells.

    It does not ask an instance for its module, since that may run the user's code.
    """
    is_named = is_instance(callee, type) or type(callee).__module__ in ("builtins", "functools")
    package = package_of(callee if is_named else type(callee)).removeprefix("_")
    return name in MAKERS.get(package, ()) or name in REGISTRARS.get(package, ())


def suggests_registering(name: DottedName, names: Names, *, is_call: bool = True) -> bool:
    """Whether the callee is merely spelled like a registrar. A few words, such as `define`, count only in a call."""
    original = names.original_name(name)
    return bool(_SUGGESTS.search(original) or (is_call and _SUGGESTS_IF_CALLED.search(original)))


def names_module(statement: ast.stmt, names: Names) -> bool:
    """Whether the statement counts towards the name of its cell's generated module, which saved files hold."""
    callee = callee_of(statement)
    return may_make(statement, names) or (callee is not None and suggests_registering(callee, names))


def may_hand_over(statement: ast.stmt, names: Names, defined: set[str]) -> bool:
    """Whether a call may give imported code a definition: a portable one, or one that its own cell has `defined`."""
    callee = callee_of(statement)
    if callee is None or not isinstance(statement, ast.Expr):
        return False
    arguments = named_arguments(statement.value)
    has_definition = any(name in defined or registry.is_portable(names.get(name)) for name in arguments)
    is_imported = callee[0] in names.origin.imports.bound
    return has_definition and (is_imported or names.original_name(callee) in _ANY_REGISTRAR)


def is_listed(name: DottedName, names: Names) -> bool:
    """Whether the callee is in `REGISTRARS`, by its own `__name__` or by the name that it was imported as."""
    callee = names.resolve(name)
    package = package_of(callee).removeprefix("_")  # `_sqlite3`
    spellings = {getattr(callee, "__name__", None), names.original_name(name)}
    return not spellings.isdisjoint(REGISTRARS.get(package, ()))


def is_librarys(name: DottedName, names: Names) -> bool:
    """Whether the callee is a library's, and may register something that workers need.

    False for the notebook's own code, since what that fills in travels as any other value. False too for what concerns
    only the kernel, such as `atexit.register`, and for names that only sound like it, such as `singledispatch`.
    """
    callee = names.resolve(name)
    function = callee.__func__ if isinstance(callee, MethodType) else callee
    if callee is None or is_notebook_function(function) or (len(name) == 1 and registry.is_portable(callee)):
        return False
    return names.original_name(name) not in _NOT_REGISTERING and package_of(callee) not in _NEVER


def registrars_in(statement: ast.stmt, names: Names) -> list[tuple[DottedName, ast.expr]]:
    """Those of the statement's decorators, or the call that it makes, that a worker must repeat; with their names."""
    is_call = callee_of(statement) is not None
    found = []
    for applier in appliers_of(statement):
        name = dotted_name(applier)
        if name is None or not is_librarys(name, names):
            continue
        # A decorator runs in workers in any case, so `@f.register` may go with `f` though it is not listed.
        is_on_definition = not is_call and len(name) > 1 and not names.is_imported(name[0])
        if is_listed(name, names) or (is_on_definition and suggests_registering(name, names, is_call=False)):
            found.append((name, applier))
    return found


def registered_on(statement: ast.stmt, names: Names) -> list[Definition | None]:
    """The definitions that a registering statement must go along with. None stands for every task.

        @describe.register                      goes with `describe`
        @overload(clamp)                        goes with `clamp`
        copyreg.pickle(Model, reducer)          goes with `Model`
        @register_series_accessor("money")      goes with every task

    The list is empty for a statement that registers nothing.
    """
    targets: list[Definition | None] = []
    is_call = callee_of(statement) is not None
    for name, applier in registrars_in(statement, names):
        arguments = [registry.definition_of(names.get(each)) for each in named_arguments(applier)]
        first = arguments[0] if arguments else None
        package = names.package_of(name)
        if owner := registry.definition_of(names.get(name[0])):  # `@describe.register`
            targets.append(owner)
        elif not names.is_imported(name[0]):
            continue  # it fills one of the notebook's values, which travels as it is
        elif is_call and not any(arguments) and package not in _BY_NAME:
            continue  # a call that involves no definition is never made again
        elif first and package == "numba":  # `@overload(clamp)`
            targets += filter(None, arguments)
        elif first and isinstance(first.obj, type):  # `copyreg.pickle(Model, reducer)`
            targets.append(first)
        elif isinstance(applier, ast.Call) or package != "numba":  # a bare `@structref.register` goes with its class
            targets.append(None)
    return targets


def named_arguments(call: ast.expr) -> list[str]:
    """The name that each argument begins with, or "". Innermost call first, as in `overload(clamp)(clamp_impl)`."""
    if not isinstance(call, ast.Call):
        return []
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    return [*named_arguments(call.func), *(name[0] if name else "" for name in map(dotted_name, arguments))]
