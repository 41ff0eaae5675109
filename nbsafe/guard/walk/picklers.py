"""What each library's pickler does with one object, found out without writing it.

This is where the guard keeps what it knows of pickle, multiprocessing, cloudpickle, dill and Dask, including the
private attributes by which it recognises their objects.
"""

from __future__ import annotations

import copyreg
import functools
import io
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.reduction import ForkingPickler
from types import FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle

from nbsafe.guard.objects import MISSING, attributes, is_a, look_up
from nbsafe.libraries.trials import PROCESS_PACKAGES

# Protocol 5 lets arrays hand over their memory without a copy.
_PROTOCOL = 5

# Bulk data, which always travels and would be slow to try: (module, class).
_BULK = frozenset(
    {
        ("array", "array"),
        ("numpy", "generic"),
        ("numpy", "dtype"),
        ("pickle", "PickleBuffer"),
        ("polars", "DataFrame"),
        ("polars", "Series"),
        ("pyarrow", "_PandasConvertible"),
        ("torch", "Tensor"),
        ("torch", "TypedStorage"),
        ("torch", "UntypedStorage"),
        ("jax", "Array"),
    }
)
# Pickling these hands a descriptor to a server that waits for the worker, so a trial would leak it.
_HANDED_OVER = frozenset({"socket", "Connection", "PipeConnection"})


def is_singleton(obj: object) -> bool:
    """Whether it is one of the few objects that have no importable name, and that pickle treats specially."""
    return any(obj is each for each in (type(None), type(...), type(NotImplemented), NotImplemented))


def is_bulk(cls: type) -> bool:
    """Whether it is an array, table or tensor that always travels, so that the walk need not reduce it."""
    return any((str(base.__module__).partition(".")[0], base.__name__) in _BULK for base in cls.__mro__)


def _process_module(cls: type) -> str | None:
    """The module of multiprocessing, or of a copy such as loky, that the class descends from: "queues", say."""
    modules = (str(base.__module__) for base in cls.__mro__)
    return next((name.rpartition(".")[2] for name in modules if name.startswith(PROCESS_PACKAGES)), None)


def travels_only_at_start(obj: object) -> bool:
    """Whether it is a lock, queue or shared value of multiprocessing, which a worker can get only as it starts."""
    is_shared_ctypes = "_wrapper" in attributes(obj) and _process_module(type(attributes(obj)["_wrapper"])) == "heap"
    return (
        is_shared_ctypes
        or _process_module(type(obj)) in ("synchronize", "queues", "sharedctypes", "heap")
        or type(obj).__name__ == "AuthenticationString"
    )


def is_handed_over(obj: object) -> bool:
    """Whether it is a socket or the end of a pipe, which multiprocessing sends as a file descriptor."""
    cls = type(obj)
    return cls.__name__ in _HANDED_OVER and (cls.__module__ == "socket" or _process_module(cls) == "connection")


def is_proxy(obj: object) -> bool:
    """Whether it stands for an object in a manager's process."""
    return _process_module(type(obj)) == "managers" and "_token" in attributes(obj)


def was_made_for_fork(obj: object) -> bool:
    """Whether it is a lock from a fork context, or is built on one. A spawned process has no name to open that by."""
    parts = [obj, *attributes(obj).values()]
    parts += [inner for part in parts[1:] for inner in attributes(part).values()]
    return any(attributes(part).get("_is_fork_ctx") is True for part in parts)


def has_dask_serializer(obj: object) -> bool:
    """Whether Dask has a serialiser of its own for this class, which it may use in place of pickle."""
    protocol = sys.modules.get("distributed.protocol.serialize")
    try:
        # Dask registers a catch-all for `object`, which declines most classes when it is called.
        return protocol is not None and protocol.dask_serialize.dispatch(type(obj)) is not None
    except TypeError:
        return False


def is_readable_text_file(obj: object) -> bool:
    """Whether cloudpickle would send it as its contents. Trying that would read the whole file."""
    mode = attributes(obj).get("mode", "")
    return type(obj) is io.TextIOWrapper and not obj.closed and ("r" in mode or "+" in mode) and not obj.isatty()


def reduce(obj: object, by_value: bool) -> Any:
    """What pickle, or cloudpickle, turns `obj` into: a global name, or a tuple of parts. Raises as they would."""
    table: Mapping[type, Callable[[Any], Any]]
    table = cloudpickle.Pickler.dispatch_table if by_value else copyreg.dispatch_table
    reducer = table.get(type(obj))
    return reducer(obj) if reducer else obj.__reduce_ex__(_PROTOCOL)


def forking_reducers() -> set[type]:
    """The classes that libraries have taught multiprocessing to send. Their reducers share memory, so are not tried."""
    table = ForkingPickler(io.BytesIO()).dispatch_table
    return set(table) - set(copyreg.dispatch_table) - {MethodType, functools.partial}


def dill_sends_globals() -> bool:
    """Whether dill's `recurse` setting is on. By default dill sends a function of `__main__` without its globals."""
    return bool(getattr(sys.modules.get("dill"), "settings", {}).get("recurse"))


def cloudpickle_sends_by_name(obj: FunctionType | type, module: str) -> bool:
    """Whether cloudpickle writes only a name, as it does for what can be imported. It sends the rest by value."""
    if module == "__main__" or sent_by_value([module]):
        return False
    return look_up(module, obj.__qualname__) is obj


def sent_by_value(modules: Iterable[str]) -> list[str]:
    """Those of these modules that the user has given to `cloudpickle.register_pickle_by_value`, or whose package.

    joblib may have a copy of cloudpickle, with a registry of its own, so both are asked.
    """
    registered: set[str] = set()
    for copy in (cloudpickle, sys.modules.get("joblib.externals.cloudpickle")):
        if is_a(copy, ModuleType):
            registered |= copy.cloudpickle.list_registry_pickle_by_value()
    return [module for module in modules if any(f"{module}.".startswith(f"{name}.") for name in registered)]


def named_module(obj: object, name: str) -> str:
    """The module under which pickle records an object that goes by name."""
    return str.__str__(pickle.whichmodule(obj, name))  # type: ignore[attr-defined]


def is_shared_library(obj: object) -> bool:
    """Whether it is a `ctypes` library. cloudpickle writes one without complaint, and it then fails to load."""
    ctypes = sys.modules.get("ctypes")
    return ctypes is not None and is_a(obj, ctypes.CDLL) and type(obj).__module__ == "ctypes"


def refuses(obj: object, pickler: str) -> bool:
    """Whether that pickler really raises. This is for a small object that is already suspect."""
    dill = sys.modules.get("dill", MISSING)
    dumps = {"pickle": pickle.dumps, "dill": getattr(dill, "dumps", None)}.get(pickler) or cloudpickle.dumps
    try:
        dumps(obj)
    except Exception:
        return True
    return False
