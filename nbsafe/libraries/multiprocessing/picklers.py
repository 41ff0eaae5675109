"""Says which pickler a pipe, a queue or a new process really uses. This runs in the kernel.

The guard predicts from the pickler's kind, and confirms with a trial. Users choose loky's pickler, and some replace
multiprocessing's, as with `ForkingPickler.dumps = dill.dumps`. A replaced one gets no trial, since it may have effects.
"""

from __future__ import annotations

import contextlib
import sys
from functools import lru_cache, partial
from typing import Any, NamedTuple

from nbsafe.libraries import hooks, trials
from nbsafe.snapshot.pickling import messages
from nbsafe.snapshot.route import Pickler, Trial


class Pickling(NamedTuple):
    pickler: Pickler
    trial: Trial | None


def of_messages(module: Any) -> Pickling:
    """For `multiprocessing.connection` or `.queues`, each of which has its own name for the pickler."""
    cls = module._ForkingPickler
    return _of_messages(cls, module.__package__, cls.dumps, cls.dump, getattr(cls, "reducer_override", None))


@lru_cache(maxsize=8)
def _of_messages(cls: Any, package: str, *methods: object) -> Pickling:
    """This is asked at every submission, and the answer changes only with those methods."""
    if _is_stock(cls, package) and _is_written_in(cls.dumps, f"{package}.reduction"):
        return Pickling(_stock_pickler(package), partial(trials.with_class, cls))
    return Pickling(_resembled_by(cls.dumps), None)


def of_start(process_class: type) -> Pickling:
    """For the pickle from which a process of this class starts."""
    modules = [str(base.__module__) for base in process_class.__mro__]
    if loky := next((name for name in modules if name.endswith("loky.backend.process")), None):
        return of_loky(loky.removesuffix(".backend.process"), at_start=True)
    package = "multiprocess" if "multiprocess.process" in modules else "multiprocessing"
    reduction = sys.modules[f"{package}.reduction"]
    cls = reduction.ForkingPickler
    if _is_stock(cls, package) and _is_written_in(reduction.dump, reduction.__name__):
        return Pickling(_stock_pickler(package), partial(trials.with_class, cls, at_start=True))
    return Pickling(_stock_pickler(package), None)


def of_loky(package: str, reducers: object = None, *, at_start: bool = False) -> Pickling:
    reduction = sys.modules[f"{package}.backend.reduction"]
    name = reduction.get_loky_pickler_name()
    trial = partial(trials.with_class, reduction.get_loky_pickler(), at_start=at_start, reducers=reducers)
    return Pickling("cloudpickle" if name == "cloudpickle" else "dill" if name == "dill" else "pickle", trial)


def _stock_pickler(package: str) -> Pickler:
    return "dill" if package == "multiprocess" else "pickle"


def _is_stock(cls: Any, package: str) -> bool:
    """Whether nobody but nbsafe has changed this pickler class."""
    override = getattr(cls, "reducer_override", None)
    is_extended = override is not None and not str(override.__module__).startswith(("nbsafe.", "dill."))
    has_own_dump = "dump" in vars(cls) and not _is_written_in(cls.dump, messages.__name__)
    return cls.__module__ == f"{package}.reduction" and not has_own_dump and not is_extended


def _is_written_in(function: Any, module: str) -> bool:
    """Tell by its globals, since `functools.wraps` gives the user's wrapper the library's `__module__`."""
    home = getattr(function, "__globals__", {}).get("__name__")
    return _is_written_in(function.__wrapped__, module) if home == hooks.__name__ else home == module


def _resembled_by(dumps: Any) -> Pickler:
    """Guess a replaced pickler's kind. Only those that send code by value can send a module."""
    with contextlib.suppress(Exception):
        return "dill" if b"dill" in bytes(dumps(sys)) else "cloudpickle"
    return "pickle"
