"""Saved work: the values that go to the store when a pickle holds only a name, and the note about saved globals."""

from __future__ import annotations

import atexit
import functools
import linecache
import pickle
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING

from nbsafe.definitions import lookups, modules, registry
from nbsafe.definitions.parts import is_code
from nbsafe.definitions.registry import Definition
from nbsafe.pickling import entry_points
from nbsafe.runtime.faults import log_fault
from nbsafe.wire.records import FORMAT, GLOBAL, PLAIN

if TYPE_CHECKING:
    from nbsafe.sending.snapshot import Capture

_FILE_WRITERS = ("joblib.numpy_pickle", "torch.serialization", "pandas.io.pickle", "shelve", "numpy.lib.")
_PICKLERS = ("nbsafe.", "pickle", "cloudpickle", "dill")

on_globals_saved: list[Callable[[list[str], str], None]] = []
on_store_error: list[Callable[[OSError], None]] = []


def values_filename(module: str, name: str) -> str:
    """The name goes in as a digest: file systems differ on case, length and which letters they allow."""
    import hashlib

    return f"{module.rpartition('.')[2]}.{hashlib.sha256(name.encode()).hexdigest()[:12]}.pickle"


def save_values(*objects: object) -> None:
    """For a sender that carries only names."""
    from nbsafe.sending.search import search

    for definition in search(objects).definitions if registry.any_portable() else ():
        _save(definition.module, definition.name, definition, mention=False)


def flush() -> None:
    """Brings the store up to date, for a process that will look names up there."""
    modules.write_files()
    for (module, name), definition in lookups.take_unanswered().items():
        _save(module, name, definition, mention=True)


@functools.cache
def flush_at_exit() -> None:
    atexit.register(flush)


def _save(module: str, name: str, definition: Definition, *, mention: bool) -> None:
    from nbsafe.storage import store

    try:
        found = modules.published(module, name)
        path = found[1] if found and found[0] is definition else ()
        roots = (definition.key,)
        origin = entry_points.origins.get(definition.owner.session)
        if origin is not None and origin is definition.owner:
            capture = origin.capture(PLAIN)
            cargo: object = capture.cargo(roots)
            if mention:
                _mention(capture, definition.name)
        else:
            cargo = definition.owner.cargo_for(roots, definition.namespace)
        content = pickle.dumps((FORMAT, tuple(definition.reference(path)), cargo), 5)
        store.write_checked(store.VALUES, values_filename(module, name), content)
    except OSError as error:
        for report in on_store_error:
            report(error)
    except Exception:
        log_fault(f"saving the values of {definition.name}")


def mention_if_saved(capture: Capture, roots: tuple[str, ...]) -> None:
    if on_globals_saved and roots and _is_writing_a_file():
        _mention(capture, getattr(capture.nodes[roots[0]].body, "name", "") if roots[0] in capture.nodes else "")


def _mention(capture: Capture, definition: str) -> None:
    names = [
        key[len(GLOBAL) :]
        for key, taken in capture.taken.items()
        if key.startswith(GLOBAL) and not taken.packed.error and not is_code(taken.value)
    ]
    for report in on_globals_saved if names else ():
        report(sorted(names), definition)


def _is_writing_a_file() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(_PICKLERS):
        frame = frame.f_back
    if frame is None:
        return False
    if str(frame.f_globals.get("__name__")).startswith(_FILE_WRITERS):
        return True
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    return id(frame.f_globals) in registry.namespace_owners and bool(re.search(r"\bdump\(|write\w*\(.*dumps\(", line))


lookups.on_named_alone.append(flush)
