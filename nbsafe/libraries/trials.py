"""Pickles with a library's own pickler, only to see what it does. This runs in the kernel, for the guard.

A plain second pickle is not harmless. That of a `Pipe`'s end leaves a copy of it open, so that its reader waits for
ever, and joblib's and PyTorch's move arrays to shared memory. A trial writes a stand-in for whatever goes like that.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import io
import sys
from collections.abc import Iterator
from types import MethodType
from typing import Any

from nbsafe.snapshot.call import Call
from nbsafe.snapshot.route import Route

PROCESS_PACKAGES = ("multiprocessing.", "multiprocess.", "loky.backend.", "joblib.externals.loky.backend.")
_SHARED_AT_START = frozenset({"synchronize", "queues", "sharedctypes", "heap", "process", "managers"})


@contextlib.contextmanager
def pickled(route: Route, obj: object) -> Iterator[bytes | None]:
    """Give what the library would send, or None if it could not. The bytes can be loaded until the block ends."""
    assert route.trial is not None
    call, data = Call(route), None  # outside one, portable code would think that it is being saved
    with call, contextlib.suppress(Exception):
        data = route.trial(obj)
    yield data


def with_class(pickler_class: Any, obj: object, *, at_start: bool = False, **options: object) -> bytes:
    """Pickle as a multiprocessing or loky pickler class would, but with stand-ins for what it would hand over.

    A type counts as handed over if the class has a reducer for it, and copyreg and cloudpickle have none. Methods and
    partials are always copied. `at_start`: the object goes while a process starts, when its locks and queues are handed
    over too.
    """
    import cloudpickle

    file = io.BytesIO()
    pickler = _careful(pickler_class)(file, **options)
    copies = {*copyreg.dispatch_table, *cloudpickle.Pickler.dispatch_table, MethodType, functools.partial}
    pickler.handed_over, pickler.at_start = set(pickler.dispatch_table) - copies, at_start
    pickler.dump(obj)
    return file.getvalue()


def with_cloudpickle(obj: object) -> bytes:
    import cloudpickle

    return bytes(cloudpickle.dumps(obj))


def with_dask(obj: object) -> bytes:
    """Dask tries pickle, and then cloudpickle."""
    module = sys.modules["distributed.protocol.pickle"]

    def is_about_another_object(record: Any) -> bool:
        return not (type(record.args) is tuple and any(each is boxed for each in record.args))

    boxed = [obj]
    module.logger.addFilter(is_about_another_object)  # it logs the values that it cannot pickle
    try:
        return bytes(module.dumps(boxed))
    finally:
        module.logger.removeFilter(is_about_another_object)


@functools.lru_cache(maxsize=8)
def _careful(pickler_class: Any) -> Any:
    """Give a subclass that writes a bare `object` for whatever the library would hand over rather than copy."""

    class Careful(pickler_class):  # type: ignore[misc]
        def reducer_override(self, obj: object) -> Any:
            if type(obj) in self.handed_over or (self.at_start and _is_shared_at_start(type(obj))):
                return object, ()
            inherited = getattr(super(), "reducer_override", None)
            return inherited(obj) if inherited else NotImplemented

    return Careful


def _is_shared_at_start(cls: type) -> bool:
    """Whether it is one of multiprocessing's locks, queues or shared values."""
    modules = (str(base.__module__) for base in cls.__mro__)
    return any(name.startswith(PROCESS_PACKAGES) and name.rpartition(".")[2] in _SHARED_AT_START for name in modules)
