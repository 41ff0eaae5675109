"""Remembers what each function saw when numba compiled it, and finds what has changed since.

    GAIN = 1
    @njit
    def amplify(x): return GAIN * x
    amplify(1); GAIN = 2

numba freezes the globals that a function reads, and later callers link to that frozen code. So this process now runs
something that its source and values no longer describe. Nothing that is built on it may be cached (`was_altered`), and
the guard warns that a new worker would disagree with it (`frozen_changes`, for NB304).

The first must miss nothing, and a false alarm only costs time. The second must name the global, and raise no false
alarm.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import numpy as np

from nbsafe.compiled import kinds
from nbsafe.compiled.cache import compilations
from nbsafe.compiled.cache.compilations import Compilation
from nbsafe.compiled.cache.dependencies import Dependencies, Dependency, ValueDigest, is_compiler, stencil_globals
from nbsafe.compiled.kinds import Kind
from nbsafe.hooks.state import InheritedState


class _Frozen(NamedTuple):
    """What one compilation froze, for the guard to compare with the present."""

    saw: Dependency | None  # the function as it was then; None in object mode, which freezes nothing
    inherited: tuple[str, ...]  # the globals that had changed already since its callees froze them


class _FrozenValues(InheritedState):
    """The two records: `by_compilation` is the guard's, and `first_reads` and `altered` are the cache's."""

    def __init__(self) -> None:
        self.by_compilation: weakref.WeakKeyDictionary[Compilation, _Frozen] = weakref.WeakKeyDictionary()
        self.first_reads: weakref.WeakKeyDictionary[Any, dict[str, ValueDigest]] = weakref.WeakKeyDictionary()
        self.altered: weakref.WeakSet[Any] = weakref.WeakSet()


# For the cache


def note_reads(dependencies: Dependencies) -> None:
    """Compares each dependency with how it was when any compilation first met it. Called before each compilation.

    This goes by dependency, because overloads and inlined functions keep what they read too, with no record of their
    own.
    """
    state = _FrozenValues.here()
    for obj, dependency in dependencies.items():
        reads = {"(its code)": dependency.own, "(numba's extensions)": dependencies.overrides, **dependency.reads}
        first = state.first_reads.setdefault(obj, {})
        for name, value in reads.items():
            first.setdefault(name, value)
        if not all(_is_identical(value, reads.get(name)) for name, value in first.items()):
            state.altered.add(obj)


def _is_identical(before: ValueDigest, after: ValueDigest | None) -> bool:
    """The cache's strict test: the data is equal, and the functions and classes in it are the very same objects."""
    if after is None or before.digest != after.digest:
        return False
    return all(old.reference() is new.reference() for old, new in zip(before.holds, after.holds, strict=True))


def was_altered(dependencies: Dependencies) -> bool:
    """Whether `note_reads` has ever seen one of these change. Changing it back does not clear that."""
    return any(obj in _FrozenValues.here().altered for obj in dependencies.objects)


# For the guard


def note_compilation(compilation: Compilation, dependencies: Dependencies, *, freezes: bool) -> None:
    """Keeps what a finished compilation saw. `freezes` is false if any of it runs in object mode."""
    compiler = compilation.compiler()
    saw = dependencies.by_id[id(compiler)] if freezes else None
    _FrozenValues.here().by_compilation[compilation] = _Frozen(saw, tuple(_changes(dependencies, excluding=compiler)))


def frozen_changes(*objects: object) -> list[str]:
    """The names of the globals that have changed since they were frozen into these, or into what they call."""
    return _changes(Dependencies(*objects))


def _changes(dependencies: Dependencies, excluding: object = None) -> list[str]:
    """The names of the changed globals, for every compilation and stencil in the graph but those of `excluding`."""
    names: list[str] = []
    for obj, present in dependencies.items():
        if obj is not excluding and is_compiler(obj):
            for compilation in compilations.of(obj).values():
                if (frozen := _FrozenValues.here().by_compilation.get(compilation)) is not None:
                    names += frozen.inherited
                    names += _differences(frozen.saw, present) if frozen.saw is not None else []
        elif kinds.kind_of(obj) is Kind.STENCIL:
            names += _rebound_since_decoration(obj)
    return list(dict.fromkeys(names))


def _rebound_since_decoration(stencil: Any) -> list[str]:
    """The globals of a stencil that have been given another value since it was decorated. An equal one is no change."""
    present, taken = kinds.function_of(stencil).__globals__, stencil_globals(stencil)
    rebound = [name for name, value in taken.items() if present.get(name, value) is not value]
    return [name for name in rebound if Dependencies(taken[name]).digest() != Dependencies(present[name]).digest()]


def _differences(old_root: Dependency, new_root: Dependency) -> list[str]:
    """Walks the two graphs side by side, and gives the name of the last global on the way to each difference.

    A helper that has been defined again, with the same code and values, is no difference.
    """
    names = []
    pending = [("", old_root, new_root)]
    compared = set()
    while pending:
        reached_by, old, new = pending.pop()
        if (old, new) in compared:
            continue
        compared.add((old, new))
        has_same_code = old.own.digest == new.own.digest and old.overloads.digest == new.overloads.digest
        if not has_same_code and old.reference() is not new.reference():
            names.append(reached_by)
            continue
        # What it is made of, such as the function in a dispatcher, has no name, and keeps the one that led here.
        for before, after in ((old.own, new.own), (old.overloads, new.overloads)):
            pending += [(reached_by, *pair) for pair in zip(before.holds, after.holds, strict=False)]
        for name, before in old.reads.items():
            if name in new.reads and _is_equal(before, new.reads[name]):
                pending += [(name, *pair) for pair in zip(before.holds, new.reads[name].holds, strict=True)]
            else:
                names.append(name)
    return [name for name in names if name]


def _is_equal(before: ValueDigest, after: ValueDigest) -> bool:
    """The guard's test of whether a value's data is unchanged. The functions in it are compared separately.

    Compiled code reads a large array where it lies, so it sees a change in place, but not a new array.
    """
    if before.digest != after.digest:
        return False
    arrays = [(old(), new()) for old, new in zip(before.large_arrays, after.large_arrays, strict=True)]
    return all(old is new or (old is not None and np.array_equal(old, new)) for old, new in arrays)
