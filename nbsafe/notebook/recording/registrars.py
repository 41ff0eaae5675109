"""Calls that hand a definition to a library. Only listed registrars are made again in a worker."""

from __future__ import annotations

import ast
import re
from types import MethodType

from nbsafe.definitions import registry
from nbsafe.definitions.parts import is_notebook_function
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.statements import appliers_of, callee_of, dotted_name
from nbsafe.notebook.recording.makers import may_make, own_name, package_of, resolve
from nbsafe.snapshot.sending.origin import Origin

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
        *(
            "overload_method",
            "reflect",
            "register",
            "register_default",
            "register_model",
            "register_rewrite",
            "type_callable",
            "unbox",
        ),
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


def suggests_registering(name: tuple[str, ...], origin: Origin, *, is_call: bool = True) -> bool:
    own = own_name(name, origin)
    return bool(_SUGGESTS.search(own) or (is_call and _SUGGESTS_IF_CALLED.search(own)))


def names_module(statement: ast.stmt, origin: Origin) -> bool:
    """Whether it counts towards the name of its cell's module. Saved files hold that name, so this must not change."""
    callee = callee_of(statement)
    return may_make(statement, origin) or (callee is not None and suggests_registering(callee, origin))


def may_hand_over(statement: ast.stmt, origin: Origin, defined: set[str]) -> bool:
    """Judged before the cell runs: whether a call may give a definition to imported code."""
    callee = callee_of(statement)
    if callee is None or not isinstance(statement, ast.Expr):
        return False
    names = [each[0] for each in named_arguments(statement.value)]
    has_definition = any(name in defined or registry.is_portable(origin.namespace.get(name)) for name in names)
    return has_definition and (callee[0] in origin.imports.bound or own_name(callee, origin) in _ANY_REGISTRAR)


def is_listed(name: tuple[str, ...], origin: Origin) -> bool:
    callee = resolve(name, origin.namespace)
    package = package_of(callee).removeprefix("_")  # `_sqlite3`
    names = {getattr(callee, "__name__", None), own_name(name, origin)}
    return not names.isdisjoint(REGISTRARS.get(package, ()))


def is_librarys(name: tuple[str, ...], origin: Origin) -> bool:
    """Whatever the notebook's own code fills in is a global or an attribute, and travels as one."""
    callee = resolve(name, origin.namespace)
    function = callee.__func__ if isinstance(callee, MethodType) else callee
    if callee is None or is_notebook_function(function) or (len(name) == 1 and registry.is_portable(callee)):
        return False
    return own_name(name, origin) not in _NOT_REGISTERING and package_of(callee) not in _NEVER


def is_registering(name: tuple[str, ...], origin: Origin, *, is_call: bool) -> bool:
    """A decorator is part of its definition's own statement, so `@f.register` may go with `f` whoever wrote it."""
    if not is_librarys(name, origin):
        return False
    is_on_definition = not is_call and len(name) > 1 and not origin.is_imported(name[0], origin.namespace.get(name[0]))
    return is_listed(name, origin) or (is_on_definition and suggests_registering(name, origin, is_call=False))


def registered_on(statement: ast.stmt, origin: Origin) -> list[Definition | None]:
    """The definitions that the statement registers something on or for. None stands for a library."""
    targets: list[Definition | None] = []
    is_call = callee_of(statement) is not None
    for applier in appliers_of(statement):
        name = dotted_name(applier)
        if name is None or not is_registering(name, origin, is_call=is_call):
            continue
        root = origin.namespace.get(name[0])
        arguments = [registry.definition_of(resolve(each, origin.namespace)) for each in named_arguments(applier)]
        package = package_of(resolve(name, origin.namespace))
        is_numbas = package == "numba"
        if owner := registry.definition_of(root):
            targets.append(owner)
        elif not origin.is_imported(name[0], root) or (is_call and not any(arguments) and package not in _BY_NAME):
            continue  # notebook data travels as a value, and a call that involves no definition is never run again
        elif arguments and arguments[0] and (is_numbas or isinstance(arguments[0].obj, type)):
            targets += filter(None, arguments) if is_numbas else arguments[:1]
        elif isinstance(applier, ast.Call) or not is_numbas:  # a bare `@structref.register` goes with its class
            targets.append(None)
    return targets


def named_arguments(call: ast.expr) -> list[tuple[str, ...]]:
    """Innermost call first, as in `overload(clamp)(implementation)`."""
    if not isinstance(call, ast.Call):
        return []
    given = [*call.args, *(keyword.value for keyword in call.keywords)]
    return [*named_arguments(call.func), *((dotted_name(each) or ("",))[:1] for each in given)]
