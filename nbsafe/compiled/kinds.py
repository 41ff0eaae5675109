"""Telling numba's objects apart, and finding the Python code behind them, without importing numba."""

from __future__ import annotations

import enum
import sys
import weakref
from types import FunctionType
from typing import Any

from nbsafe.definitions import registry
from nbsafe.hooks.state import InheritedState


class Kind(enum.Enum):
    FUNCTION = "numba function"
    UFUNC = "numba ufunc"
    GUFUNC = "numba gufunc"
    PARALLEL_UFUNC = "parallel numba ufunc"
    CFUNC = "numba cfunc"
    STENCIL = "numba stencil"
    INTRINSIC = "numba intrinsic"
    JITCLASS = "jitclass"
    BOX = "class of a jitclass's instances"
    INSTANCE = "jitclass instance"
    STRUCTREF = "numba structref"
    LIST = "numba typed List"
    DICT = "numba typed Dict"
    SET = "numba typed Set"
    TYPE = "numba type"


CONTAINERS = (Kind.LIST, Kind.DICT, Kind.SET)
CLASSES = {
    ("numba.core.registry", "CPUDispatcher"): Kind.FUNCTION,
    ("numba.np.ufunc.dufunc", "DUFunc"): Kind.UFUNC,
    ("numba.np.ufunc.gufunc", "GUFunc"): Kind.GUFUNC,
    ("numpy", "ufunc"): Kind.PARALLEL_UFUNC,
    ("numba.core.ccallback", "CFunc"): Kind.CFUNC,
    ("numba.stencils.stencil", "StencilFunc"): Kind.STENCIL,
    ("numba.core.extending", "_Intrinsic"): Kind.INTRINSIC,
    ("numba.experimental.jitclass.base", "JitClassType"): Kind.JITCLASS,
    (f"{__package__}.pickling.box_classes", "BoxType"): Kind.BOX,
    ("numba.experimental.jitclass._box", "Box"): Kind.INSTANCE,
    ("numba.experimental.structref", "StructRefProxy"): Kind.STRUCTREF,
    ("numba.typed.typedlist", "List"): Kind.LIST,
    ("numba.typed.typeddict", "Dict"): Kind.DICT,
    ("numba.typed.typedset", "Set"): Kind.SET,
    ("numba.core.types.abstract", "Type"): Kind.TYPE,
}
_BY_NAME = {name: (module, kind) for (module, name), kind in CLASSES.items()}


class Sources(InheritedState):
    """What made each bare ufunc and C function pointer. Neither leads back to it, or can be referenced weakly."""

    def __init__(self) -> None:
        self.ufunc_builders: dict[int, tuple[object, Any]] = {}  # by the id of the ufunc, which the entry keeps alive
        self.cfuncs: dict[int, Any] = {}  # by address
        self.wrappers: weakref.WeakSet[Any] = weakref.WeakSet()  # portable ufuncs and gufuncs; each holds a bare one


def kind_of(obj: object) -> Kind | None:
    for base in type(obj).__mro__:
        module, kind = _BY_NAME.get(base.__name__, ("", None))
        if kind is not None and getattr(sys.modules.get(module), base.__name__, None) is base:
            return kind if kind is not Kind.PARALLEL_UFUNC or id(obj) in Sources.here().ufunc_builders else None
    return None


def builder_of(ufunc: Any) -> Any:
    """What compiles the loops of a gufunc or a parallel ufunc."""
    return ufunc.gufunc_builder if kind_of(ufunc) is Kind.GUFUNC else Sources.here().ufunc_builders[id(ufunc)][1]


def wrapper_of(obj: object) -> Any:
    """The portable ufunc or gufunc around a bare one. NumPy hands the bare one to Dask's `__array_ufunc__`."""
    is_bare = type(obj).__name__ == "ufunc"
    return next((each for each in list(Sources.here().wrappers) if each.ufunc is obj), None) if is_bare else None


def function_of(obj: Any) -> Any:
    """The function that a numba decorator was given; None if `obj` was not made from one."""
    match kind_of(obj):
        case Kind.FUNCTION:
            return obj.py_func
        case Kind.UFUNC:
            return obj._dispatcher.py_func
        case Kind.GUFUNC | Kind.PARALLEL_UFUNC:
            return builder_of(obj).py_func
        case Kind.CFUNC:
            return obj._pyfunc
        case Kind.STENCIL:
            return obj.kernel_ir.func_id.func
        case Kind.INTRINSIC:
            return obj._defn
    return None


def methods_of(class_type: Any) -> dict[str, Any]:
    """The dispatchers of a jitclass's methods and properties."""
    accessors = {f"{name}.{use}": each for name, uses in class_type.jit_props.items() for use, each in uses.items()}
    return {**class_type.jit_methods, **class_type.jit_static_methods, **accessors}


def jitclass_of(class_type: Any) -> Any:
    from numba.core.typing.asnumbatype import as_numba_type

    known = list(as_numba_type.lookup)
    return next(cls for cls in known if kind_of(cls) is Kind.JITCLASS and cls.class_type is class_type)


def cfunc_behind(obj: Any) -> Any:
    """The cfunc that a ctypes function pointer or a SciPy `LowLevelCallable` calls, or None."""
    cfuncs = Sources.here().cfuncs
    if not cfuncs:
        return None
    import ctypes

    if type(obj) is getattr(sys.modules.get("scipy._lib._ccallback"), "LowLevelCallable", None):
        obj = obj.function
    if not issubclass(type(obj), ctypes._CFuncPtr):  # type: ignore[attr-defined]
        return None
    # `ctypes.cast` would tie the pointer into a reference cycle.
    return cfuncs.get(ctypes.c_size_t.from_buffer_copy(obj).value)


def has_portable_code(function: object) -> bool:
    return isinstance(function, FunctionType) and registry.is_portable_code(function.__code__)


def is_from_the_notebook(function: Any) -> bool:
    """Marked or not."""
    return has_portable_code(function) or getattr(function, "__globals__", {}).get("__name__") == "__main__"


def is_portable_jitclass(class_type: Any) -> bool:
    if any(has_portable_code(method.py_func) for method in methods_of(class_type).values()):
        return True
    return registry.is_portable(jitclass_of(class_type))
