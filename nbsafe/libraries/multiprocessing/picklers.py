"""Says which pickler a pipe, a queue or a new process really uses. This runs in the kernel.

Each answer is the pickler's kind, from which the guard predicts, and a trial, with which it confirms. Users choose
loky's pickler, and some replace multiprocessing's, as with `ForkingPickler.dumps = dill.dumps`. A replaced one gets no
trial, since it may have effects.
"""

from __future__ import annotations

import contextlib
import sys
from functools import partial
from typing import Any, NamedTuple

from nbsafe.libraries import trials
from nbsafe.snapshot.route import Pickler, Trial

_STOCK: dict[str, Pickler] = {"multiprocessing": "pickle", "multiprocess": "dill"}


class Pickling(NamedTuple):
    pickler: Pickler
    trial: Trial | None


def of_messages(module: Any) -> Pickling:
    """For `multiprocessing.connection` or `.queues`, each of which has its own name for the pickler."""
    cls = module._ForkingPickler
    if _is_stock(module.__package__, cls, cls.dumps):
        return Pickling(_STOCK[module.__package__], partial(trials.with_class, cls))
    with contextlib.suppress(Exception):  # only the picklers that send code by value can send a module
        return Pickling("dill" if b"dill" in bytes(cls.dumps(sys)) else "cloudpickle", None)
    return Pickling("pickle", None)


def of_start(process_class: type) -> Pickling:
    """For the pickle from which a process of this class starts."""
    for base in process_class.__mro__:
        if str(base.__module__).endswith("loky.backend.process"):
            return of_loky(base.__module__.removesuffix(".backend.process"), at_start=True)
    package = package_of(process_class)
    reduction = sys.modules[f"{package}.reduction"]
    trial = partial(trials.with_class, reduction.ForkingPickler, at_start=True)
    return Pickling(_STOCK[package], trial if _is_stock(package, reduction.ForkingPickler, reduction.dump) else None)


def of_loky(package: str, reducers: object = None, *, at_start: bool = False) -> Pickling:
    reduction = sys.modules[f"{package}.backend.reduction"]
    name = reduction.get_loky_pickler_name()
    trial = partial(trials.with_class, reduction.get_loky_pickler(), at_start=at_start, reducers=reducers)
    return Pickling(name if name in ("cloudpickle", "dill") else "pickle", trial)


def package_of(process_class: type) -> str:
    is_dills = any(base.__module__ == "multiprocess.process" for base in process_class.__mro__)
    return "multiprocess" if is_dills else "multiprocessing"


def _is_stock(package: str, cls: Any, function: Any) -> bool:
    """Whether nobody but nbsafe has changed this pickler class, or the function that uses it."""
    methods = (cls.dump, getattr(cls, "reducer_override", None))
    is_extended = any(not _home_of(each).startswith("dill.") for each in methods if _home_of(each))
    return cls.__module__ == _home_of(function) == f"{package}.reduction" and not is_extended


def _home_of(function: Any) -> str:
    """Give the module in which a function is written, looking through nbsafe's wrappers. It is empty for one in C.

    Go by its globals, since `functools.wraps` gives the user's wrapper the library's `__module__`.
    """
    home = str(getattr(function, "__globals__", {}).get("__name__", ""))
    return _home_of(getattr(function, "__wrapped__", None)) if home.startswith("nbsafe.") else home
