"""Tells numba's objects apart, and finds the Python code behind them, in any process and without importing numba.

Each kind keeps its function, its compiler and its state under other private names. The rest of nbsafe asks here.

These are numba's words, as this package uses them:

    dispatcher   what `njit` returns. It holds compiled code for each signature, and chooses by the arguments' types.
    kernel       of a ufunc: the function that `vectorize` or `guvectorize` decorates. It has a dispatcher of its own.
    loop         the code that applies a kernel to whole arrays, for one set of item types
    builder      what makes the loops, and from them a bare `numpy.ufunc`
    lazy         still compiling for new types, as a function does that was given no signatures
"""

from __future__ import annotations

import enum
import sys
import weakref
from types import FunctionType
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.parts import is_importable
from nbsafe.hooks.state import InheritedState


class Kind(enum.Enum):
    """The values are what diagnostics call each kind."""

    FUNCTION = "numba function"  # from `njit` or `jit`; numba calls it a dispatcher
    UFUNC = "numba ufunc"
    GUFUNC = "numba gufunc"
    PARALLEL_UFUNC = "parallel numba ufunc"  # with target="parallel", either decorator gives a bare NumPy ufunc
    CFUNC = "numba cfunc"
    STENCIL = "numba stencil"
    INTRINSIC = "numba intrinsic"
    JITCLASS = "jitclass"
    BOX = "class of a jitclass's instances"  # see `pickling/box_classes.py`
    INSTANCE = "jitclass instance"
    STRUCTREF = "numba structref"
    LIST = "numba typed List"
    DICT = "numba typed Dict"
    SET = "numba typed Set"
    TYPE = "numba type"


CONTAINERS = (Kind.LIST, Kind.DICT, Kind.SET)
UFUNCS = (Kind.UFUNC, Kind.GUFUNC)  # numba's wrappers, each of which holds a bare NumPy ufunc
CLASSES = {  # by module and name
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
LOW_LEVEL_CALLABLE = ("scipy._lib._ccallback", "LowLevelCallable")
ADD_LOOP = "_compile_for_argtys"  # the method that compiles a ufunc or gufunc for some item types


class Makers(InheritedState):
    """What made each bare ufunc and C function pointer, since neither leads back to it. `reducers` fills this."""

    def __init__(self) -> None:
        # By the id of a parallel ufunc: the ufunc, which cannot be referenced weakly, and its builder.
        self.ufunc_builders: dict[int, tuple[object, Any]] = {}
        self.cfuncs: dict[int, Any] = {}  # by address
        self.wrappers: weakref.WeakSet[Any] = weakref.WeakSet()  # the portable objects whose kind is in `UFUNCS`


def kind_of(obj: object) -> Kind | None:
    """Which of numba's objects this is; None for anything else, including NumPy's own ufuncs.

    The classes are looked up in `sys.modules`, so this imports nothing. Nor does it run any of the object's own code.
    """
    for base in type(obj).__mro__:
        module, kind = _BY_NAME.get(base.__name__, ("", None))
        if kind is not None and getattr(sys.modules.get(module), base.__name__, None) is base:
            is_numpys_own = kind is Kind.PARALLEL_UFUNC and id(obj) not in Makers.here().ufunc_builders
            return None if is_numpys_own else kind
    return None


# Functions


def function_of(obj: Any) -> Any:
    """The function that a numba decorator was given; None if `obj` was not made from one."""
    match kind_of(obj):
        case Kind.FUNCTION | Kind.UFUNC:
            return dispatcher_of(obj).py_func
        case Kind.GUFUNC | Kind.PARALLEL_UFUNC:
            return builder_of(obj).py_func
        case Kind.CFUNC:
            return obj._pyfunc
        case Kind.STENCIL:
            return obj.kernel_ir.func_id.func
        case Kind.INTRINSIC:
            return obj._defn
    return None


def dispatcher_of(obj: Any) -> Any:
    """What holds the compiled signatures of a numba function, or those of a ufunc's kernel."""
    return obj._dispatcher if kind_of(obj) in UFUNCS else obj


def builder_of(ufunc: Any) -> Any:
    """What compiles the loops of a gufunc or a parallel ufunc."""
    if kind_of(ufunc) is Kind.GUFUNC:
        return ufunc.gufunc_builder
    _, builder = Makers.here().ufunc_builders[id(ufunc)]
    return builder


def compiler_of(obj: Any) -> Any:
    """The object that has the options, the pipeline and the Python signature of a numba function or a cfunc."""
    return obj._compiler


def parameters_of(obj: Any) -> list[Any]:
    """The parameters of a numba function or cfunc, with the defaults as at its decoration. Callers are given those."""
    return list(compiler_of(obj).pysig.parameters.values())


def signature_of(cfunc: Any) -> Any:
    return cfunc._sig


def is_lazy(obj: Any) -> bool:
    """Whether a numba function, ufunc or gufunc still compiles for new types as it meets them."""
    return not obj._frozen if kind_of(obj) in UFUNCS else bool(obj._can_compile)


def wrapper_of(obj: object) -> Any:
    """The portable ufunc or gufunc around a bare one, or None. NumPy hands the bare one to Dask's `__array_ufunc__`."""
    if type(obj).__name__ != "ufunc":
        return None
    return next((each for each in list(Makers.here().wrappers) if each.ufunc is obj), None)


def cfunc_behind(obj: Any) -> Any:
    """The cfunc that a ctypes function pointer or a SciPy `LowLevelCallable` calls, or None."""
    cfuncs = Makers.here().cfuncs
    if not cfuncs:
        return None
    import ctypes

    module, name = LOW_LEVEL_CALLABLE
    if type(obj) is getattr(sys.modules.get(module), name, None):
        obj = obj.function
    if not issubclass(type(obj), ctypes._CFuncPtr):  # type: ignore[attr-defined]
        return None
    address = ctypes.c_size_t.from_buffer_copy(obj).value  # `ctypes.cast` would tie the pointer into a cycle
    return cfuncs.get(address)


def has_portable_code(function: object) -> bool:
    """True of a function that a portable cell defines, and of one that such a function makes."""
    return isinstance(function, FunctionType) and registry.is_portable_code(function.__code__)


def is_from_the_notebook(function: Any) -> bool:
    """Whether a cell defines the function, marked or not."""
    return has_portable_code(function) or getattr(function, "__globals__", {}).get("__name__") == "__main__"


# jitclasses. The class that the user holds has a `class_type`, which is numba's type for it.


def jitclass_of(class_type: Any) -> Any:
    """The class that has this `class_type`. Only numba's table for annotations leads back to it."""
    from numba.core.typing.asnumbatype import as_numba_type

    known = list(as_numba_type.lookup)
    return next(cls for cls in known if kind_of(cls) is Kind.JITCLASS and cls.class_type is class_type)


def methods_of(class_type: Any) -> dict[str, Any]:
    """The dispatchers of a jitclass's methods and properties, by name."""
    accessors = {f"{name}.{use}": each for name, uses in class_type.jit_props.items() for use, each in uses.items()}
    return {**class_type.jit_methods, **class_type.jit_static_methods, **accessors}


def is_portable_jitclass(class_type: Any) -> bool:
    """Whether a portable cell defines it, or a factory from such a cell has made it."""
    if any(has_portable_code(method.py_func) for method in methods_of(class_type).values()):
        return True
    return registry.is_portable(jitclass_of(class_type))


def can_travel(class_type: Any) -> bool:
    """Whether a worker can get this jitclass."""
    return is_portable_jitclass(class_type) or is_importable(jitclass_of(class_type))


def has_native_items(container: Any) -> bool:
    """Whether a typed List, Dict or Set has its type and memory. A bare `List()` has neither until its first item."""
    return bool(container._typed)
