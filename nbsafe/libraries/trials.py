"""Pickles with a library's own pickler, only to see what it does. This runs in the kernel, for the guard.

A plain second pickle is not harmless. That of a `Pipe`'s end leaves a copy of it open, so that its reader waits for
ever, and joblib's and PyTorch's move arrays to shared memory. A trial writes a stand-in for whatever goes like that.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import io
import re
import sys
from types import MethodType
from typing import Any

from nbsafe.snapshot.call import Call
from nbsafe.snapshot.route import Route

# Patterns for the name of a module: multiprocessing and its copies, and their parts that travel only at a start.
PROCESS_PACKAGES = r"(multiprocess(ing)?|(joblib\.externals\.)?loky\.backend)\."
_SHARED_AT_START = re.compile(rf"{PROCESS_PACKAGES}(synchronize|queues|sharedctypes|heap|process|managers)$")


def pickled(route: Route, obj: object) -> bytes | None:
    """Give what the library would send, or None if it could not. The route must have a `trial`."""
    assert route.trial is not None
    # Outside a call, portable code would think that it is being saved.
    with Call(route), contextlib.suppress(Exception):
        return route.trial(obj)
    return None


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
            is_shared = self.at_start and any(
                _SHARED_AT_START.match(str(base.__module__)) for base in type(obj).__mro__
            )
            if is_shared or type(obj) in self.handed_over:
                return object, ()
            inherited = getattr(super(), "reducer_override", None)
            return inherited(obj) if inherited else NotImplemented

    return Careful
