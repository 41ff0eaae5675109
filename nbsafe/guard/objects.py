"""Questions about the user's objects, answered without running any of their code. Both kernel and workers ask them.

The guard looks at objects that the call never touches. Plain `isinstance` or `getattr` would run their `__class__` or
`__getattr__`, which may raise, connect to a server, or load a file.
"""

from __future__ import annotations

import functools
import gc
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeGuard, TypeVar

from nbsafe.definitions.parts import ATOMS, own_variables

T = TypeVar("T")

CONTAINERS = frozenset({list, tuple, set, frozenset, dict})
MISSING: Any = object()

# The names that IPython keeps in the notebook: `In`, `_`, `_ih`, `_i12`, `_12`, `__name__` and so on.
_IPYTHONS_NAME = re.compile(r"In|Out|exit|quit|get_ipython|open|_[iod]h|_i*\d*|__.*")
_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")
# The classes of what runs the process: the shell, event loops, logging, and pools with their channels.
PROCESS_WIDE = (
    r"(IPython|asyncio|comm|concurrent|ipykernel|logging|loguru|nbsafe(?!\.cells)|tornado|zmq"
    r"|billiard|joblib|loky|multiprocess|multiprocessing|threading)\."
)
_MOST_REACHED = 20_000
_MOST_CHILDREN = 1_000


def is_a(obj: object, cls: type[T]) -> TypeGuard[T]:
    """`isinstance`, by the object's real class. It asks neither the object's `__class__` nor a metaclass."""
    return type.__subclasscheck__(cls, type(obj))


def has_class(obj: object, pattern: str) -> bool:
    """Whether the start of "module.Class" matches the pattern, for the object's class or one of its bases.

    This recognises a library's objects without importing the library.
    """
    return any(re.match(pattern, f"{base.__module__}.{base.__name__}") for base in type(obj).__mro__)


def class_attribute(cls: type, name: str) -> Any:
    """What the class or a base holds under this name, as it is stored; or None."""
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)


def module_name(obj: object) -> str:
    """The module that a function, class or wrapper says it is from; for any other object, that of its class.

    It is always a plain string, though a portable definition's `__module__` is a tag. It is "" if there is none.
    """
    is_definition = is_a(obj, FunctionType) or is_a(obj, type)
    name = obj.__module__ if is_definition else own_variables(obj).get("__module__", type(obj).__module__)
    return str.__str__(name) if is_a(name, str) else ""


def own_name(obj: Any) -> str:
    """The qualified name of a function or class, or of what wraps one.

    It is "" for an ordinary instance, so callers also use it to tell definitions from data.
    """
    if is_a(obj, FunctionType) or is_a(obj, type) or type(obj).__name__ == "ufunc":
        name = getattr(obj, "__qualname__", None) or obj.__name__
    else:
        name = own_variables(obj).get("__qualname__") or own_variables(obj).get("__name__")
    return name if type(name) is str else ""


def look_up(module: str, qualified_name: str) -> object:
    """What pickle would find under this name, or `MISSING`. Like pickle it uses `getattr`, but it imports nothing."""
    try:
        return functools.reduce(getattr, qualified_name.split("."), sys.modules[module])
    except Exception:
        return MISSING


def notebook() -> dict[str, Any]:
    """The notebook's namespace itself."""
    return vars(sys.modules["__main__"])


def variables() -> dict[str, Any]:
    """A copy of the notebook's namespace, without IPython's own names."""
    return {name: value for name, value in list(notebook().items()) if not _IPYTHONS_NAME.fullmatch(name)}


def is_constant(obj: object) -> bool:
    """Whether Python may share it between unrelated uses. After `n = 1`, any other 1 would seem to be `n`."""
    return any(type(obj) is cls for cls in ATOMS) or (type(obj) is tuple and not obj)


def variable_of(obj: object) -> str:
    """A variable of the notebook that holds this very object, or "". Of several, its own name is preferred."""
    names = [name for name, value in list(notebook().items()) if value is obj and not _IPYTHONS_NAME.fullmatch(name)]
    return "" if is_constant(obj) or not names else own_name(obj) if own_name(obj) in names else names[0]


def name_of(obj: object) -> str:
    """What to call a function or class in a message."""
    qualified = own_name(obj) or type(obj).__name__
    return variable_of(obj) or qualified.rpartition(">.")[2].replace("<lambda>", "lambda")


def is_notebook_function(obj: object) -> TypeGuard[FunctionType]:
    """Whether it is a plain function whose globals are those of `__main__`, whatever its `__module__` says."""
    return type(obj) is FunctionType and obj.__globals__.get("__name__") == "__main__"


def is_cached_function(obj: object) -> bool:
    """Whether `functools.cache` or `lru_cache` made it."""
    return has_class(obj, r"functools\._lru_cache_wrapper$")


def is_from_notebook(obj: object) -> bool:
    """Whether it is a function, class or wrapper that a cell made, marked or not; or an instance of such a class."""
    name = module_name(obj)
    return name == "__main__" or name.startswith("nbsafe.cells.") or is_notebook_function(obj)


def is_users_own(obj: object) -> bool:
    """Whether it is from a cell or from one of the user's modules, so that the user can edit it."""
    return is_from_notebook(obj) or is_user_module(module_name(obj))


def is_user_module(name: str) -> bool:
    """Whether the user may be editing this module: its source is outside the standard library and installed packages.

    It is false for a module that has not been imported.
    """
    file = own_variables(sys.modules.get(name)).get("__file__")
    if type(file) is not str or "site-packages" in file or "dist-packages" in file:
        return False
    is_special = name.partition(".")[0] in ("nbsafe", "__main__", "__mp_main__")
    return file.endswith(".py") and not file.startswith(_STANDARD_LIBRARY) and not is_special


def user_modules() -> list[str]:
    """Name those of the imported modules that the user may be editing."""
    return _user_modules_among(tuple(sys.modules))


@functools.lru_cache(maxsize=1)  # each fork asks, and there may be thousands
def _user_modules_among(names: tuple[str, ...]) -> list[str]:
    return list(filter(is_user_module, names))


def reachable_from(
    root: object, seen: dict[int, object], children: Callable[[object], list[Any]] = gc.get_referents
) -> Iterator[Any]:
    """The root and the objects that it holds, at any depth and nearest first, but for those in `seen`.

    It asks the garbage collector, so it sees into any library's object, and into those that cannot be pickled. It
    samples long containers, and stops once `seen` is full. It enters neither code nor what runs the process, since
    those lead to the whole program.
    """
    if id(root) in seen or has_class(root, PROCESS_WIDE):
        return
    seen[id(root)] = root
    is_entered = dict.fromkeys(map(id, ATOMS), False)  # by the id of a class
    queue = [root]
    for obj in queue:
        yield obj
        if len(seen) > _MOST_REACHED or (type(obj) is dict and "__builtins__" in obj):  # a frame's globals
            continue
        for child in children(obj)[:_MOST_CHILDREN]:
            cls = type(child)
            if id(cls) not in is_entered:
                is_code = issubclass(cls, type | ModuleType | FunctionType | MethodType)
                is_entered[id(cls)] = not (is_code or has_class(child, PROCESS_WIDE))
            if is_entered[id(cls)] and id(child) not in seen:
                seen[id(child)] = child
                queue.append(child)
