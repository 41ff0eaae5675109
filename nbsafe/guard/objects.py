"""Questions about the user's objects, answered without running any of their code.

The guard looks at objects that the call never touches. Plain `isinstance` or `getattr` would run their `__class__` or
`__getattr__`, which may raise, connect to a server, or load a file.
"""

from __future__ import annotations

import functools
import gc
import os
import sys
import sysconfig
from collections.abc import Callable, Container, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeGuard, TypeVar

T = TypeVar("T")

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, bytearray, range, type(...)})
CONTAINERS = frozenset({list, tuple, set, frozenset, dict})
MISSING: Any = object()

_HISTORY_NAMES = frozenset({"In", "Out", "exit", "quit", "get_ipython", "open"})
_INSTALLED_FOLDERS = frozenset({"site-packages", "dist-packages"})
_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")
# These lead to the whole program, rather than to what an object holds.
_CODE = (type, ModuleType, FunctionType, MethodType)
_PROCESS_WIDE_PACKAGES = frozenset(
    {"IPython", "asyncio", "comm", "concurrent", "ipykernel", "logging", "loguru", "nbsafe", "tornado", "zmq"}
    | {"billiard", "joblib", "loky", "multiprocess", "multiprocessing", "threading"}
)
_MOST_REACHED = 20_000
_MOST_CHILDREN = 1_000


def is_a(obj: object, cls: type[T]) -> TypeGuard[T]:
    """`isinstance`, by the object's real class. It asks neither the object's `__class__` nor a metaclass."""
    return type.__subclasscheck__(cls, type(obj))


def is_one_of(obj: object, classes: Container[type]) -> bool:
    """Whether its class is one of these built-in ones. A bare `in` could run a metaclass's `__eq__` or `__hash__`."""
    return type(type(obj)) is type and type(obj) in classes


def attributes(obj: object) -> dict[str, Any]:
    """A copy of its `__dict__`, or an empty dict if it has none."""
    try:
        found = vars(obj) if is_a(obj, type) else object.__getattribute__(obj, "__dict__")
        return dict(found)
    except Exception:
        return {}


def class_attribute(cls: type, name: str) -> Any:
    """What the class or a base holds under this name, as it is stored; or None."""
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)


def module_name(obj: object) -> str:
    """The module that a function, class or wrapper says it is from; for any other object, that of its class.

    It is always a plain string, though a portable definition's `__module__` is a tag. It is "" if there is none.
    """
    if is_a(obj, FunctionType) or is_a(obj, type):
        name = getattr(obj, "__module__", None)
    else:
        name = attributes(obj).get("__module__", type(obj).__module__)
    return str.__str__(name) if is_a(name, str) else ""


def own_name(obj: object) -> str | None:
    """The qualified name of a function or class, or of what wraps one.

    It is None for an ordinary instance, so callers also use it to tell definitions from data.
    """
    if is_a(obj, FunctionType) or is_a(obj, type) or type(obj).__name__ == "ufunc":
        name = getattr(obj, "__qualname__", None) or getattr(obj, "__name__", None)
    else:
        name = attributes(obj).get("__qualname__") or attributes(obj).get("__name__")
    return name if type(name) is str else None


def function_behind(task: Any) -> Any:
    """What a bound method or a `partial` calls in the end. Anything else is given back as it is."""
    while type(task) is MethodType or type(task) is functools.partial:
        task = task.__func__ if type(task) is MethodType else task.func
    return task


def look_up(module: str, qualified_name: str) -> object:
    """What pickle would find under this name, or `MISSING`. Like pickle it uses `getattr`, but it imports nothing."""
    found: object = sys.modules.get(module)
    try:
        for part in qualified_name.split("."):
            found = getattr(found, part)
    except Exception:
        return MISSING
    return found


def notebook() -> dict[str, Any]:
    """The notebook's namespace itself."""
    return vars(sys.modules["__main__"])


def variables() -> dict[str, Any]:
    """A copy of the notebook's namespace, without IPython's own names and any that start with two underscores."""
    return {
        name: value
        for name, value in list(notebook().items())
        if name not in _HISTORY_NAMES and not (name.startswith("__") or _is_history_name(name))
    }


def _is_history_name(name: str) -> bool:
    """As `_`, `_ih`, `_ii`, `_i12` and `_12` are."""
    return name in ("_", "_ih", "_oh", "_dh") or (name.startswith("_") and not name[1:].lstrip("i").strip("0123456789"))


def is_notebook_function(obj: object) -> TypeGuard[FunctionType]:
    """Whether it is a plain function whose globals are those of `__main__`, whatever its `__module__` says."""
    return type(obj) is FunctionType and obj.__globals__.get("__name__") == "__main__"


def is_from_notebook(obj: object) -> bool:
    """A function, class or wrapper that a cell made, marked or not; or an instance of such a class."""
    name = module_name(obj)
    return name == "__main__" or name.startswith("nbsafe.cells.") or is_notebook_function(obj)


def is_users_own(obj: object) -> bool:
    """From a cell or from one of the user's modules, so that the user can edit it."""
    return is_from_notebook(obj) or is_user_module(sys.modules.get(module_name(obj)))


def is_user_module(module: object) -> TypeGuard[ModuleType]:
    """A module that the user may be editing: its source is outside the standard library and installed packages."""
    if not is_a(module, ModuleType):
        return False
    contents = object.__getattribute__(module, "__dict__")
    name, file = contents.get("__name__"), contents.get("__file__")
    return is_a(name, str) and type(file) is str and _is_user_file(str(name), file)


def user_modules() -> dict[str, ModuleType]:
    """The user's own modules that have been imported, by name.

    Each fork asks, and a kernel may have thousands of modules, so the answer for each is cached.
    """
    return {name: module for name, module in list(sys.modules.items()) if _names_user_module(name, id(module))}


@functools.lru_cache(maxsize=20_000)
def _names_user_module(name: str, identity: int) -> bool:
    """`identity` is only part of the cache's key, so that a new module under an old name is judged afresh."""
    return is_user_module(sys.modules.get(name))


@functools.lru_cache(maxsize=20_000)
def _is_user_file(name: str, file: str) -> bool:
    if name.partition(".")[0] in ("nbsafe", "__main__", "__mp_main__") or not file.endswith(".py"):
        return False
    return not file.startswith(_STANDARD_LIBRARY) and _INSTALLED_FOLDERS.isdisjoint(file.replace("\\", "/").split("/"))


def is_process_wide(obj: object) -> bool:
    """Whether it is part of what runs the process: the shell, an event loop, logging, or a pool and its channels."""
    modules = (str(base.__module__) for base in type(obj).__mro__)
    return any(name.partition(".")[0] in _PROCESS_WIDE_PACKAGES and ".cells." not in name for name in modules)


def reachable_from(
    root: object, seen: dict[int, object], children: Callable[[object], list[Any]] = gc.get_referents
) -> Iterator[Any]:
    """The root and the objects that it holds, at any depth and nearest first, but for those in `seen`.

    It asks the garbage collector, so it sees into any library's object, and into those that cannot be pickled. It
    samples long containers, and stops once `seen` is full.
    """
    if id(root) in seen or is_process_wide(root):
        return
    seen[id(root)] = root
    is_entered = dict.fromkeys(map(id, ATOMS), False)  # by the id of a class
    queue = [root]
    for obj in queue:
        yield obj
        if len(seen) > _MOST_REACHED or (type(obj) is dict and "__builtins__" in obj):  # a frame's globals
            continue
        for child in children(obj)[:_MOST_CHILDREN]:
            cls = id(type(child))
            if cls not in is_entered:
                is_entered[cls] = not (issubclass(type(child), _CODE) or is_process_wide(child))
            if is_entered[cls] and id(child) not in seen:
                seen[id(child)] = child
                queue.append(child)
