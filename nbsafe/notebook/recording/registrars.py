"""The calls and decorators that hand a definition to a library, as in `copyreg.pickle(Model, reducer)`.

No task names such a statement, but a worker needs its effect. So it goes along with the definition that it registers
on or for, or else with every task. Only the calls listed here, and in docs/reference.md, are made again in a worker.
For any other, `kept_entries.py` looks for what the library kept, and sends that as data.
"""

from __future__ import annotations

import ast
import re
from types import MethodType

from nbsafe.definitions import registry
from nbsafe.definitions.parts import is_notebook_function
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.statements import DottedName, appliers_of, callee_of, dotted_name
from nbsafe.notebook.recording.makers import may_make
from nbsafe.notebook.recording.names import Names, package_of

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


def suggests_registering(name: DottedName, names: Names, *, is_call: bool = True) -> bool:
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
    callee = names.resolve(name)
    package = package_of(callee).removeprefix("_")  # `_sqlite3`
    spellings = {getattr(callee, "__name__", None), names.original_name(name)}
    return not spellings.isdisjoint(REGISTRARS.get(package, ()))


def is_librarys(name: DottedName, names: Names) -> bool:
    """Whether a library does the registering. What the notebook's own code fills in travels as any other value."""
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
    """The definitions that the statement must go along with. None stands for every task."""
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
