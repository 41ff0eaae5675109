"""What each function saw when numba compiled it.

numba freezes the globals that a function reads, and later callers link to that frozen code. Once such a global has
changed, this process runs something that its source and values no longer describe: a new worker would disagree with it,
and nothing built on it may be cached.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import numpy as np
from numba.core import ir

from nbsafe.compiled import kinds
from nbsafe.compiled.cache import compilations
from nbsafe.compiled.cache.compilations import Compilation
from nbsafe.compiled.cache.inputs import Inputs, Node, Value, is_compiler, taken_by_stencil
from nbsafe.compiled.kinds import Kind
from nbsafe.hooks.state import InheritedState


class _Frozen(NamedTuple):
    saw: Node | None  # None in object mode, which freezes nothing
    inherited: tuple[str, ...]  # changes that were frozen into its callees already


class _History(InheritedState):
    def __init__(self) -> None:
        self.frozen: weakref.WeakKeyDictionary[Compilation, _Frozen] = weakref.WeakKeyDictionary()
        self.first_reads: weakref.WeakKeyDictionary[Any, dict[str, Value]] = weakref.WeakKeyDictionary()
        self.altered: weakref.WeakSet[Any] = weakref.WeakSet()


def note_reads(inputs: Inputs) -> None:
    """Called before each compilation. Overloads and inlined functions keep what they read too, out of our sight."""
    for obj, node in zip(inputs.objects, inputs.nodes.values(), strict=True):
        reads = {"(its code)": node.own, "(numba's extensions)": inputs.overrides, **node.reads}
        first = _History.here().first_reads.setdefault(obj, {})
        for name, value in reads.items():
            first.setdefault(name, value)
        if not all(_is_identical(value, reads.get(name)) for name, value in first.items()):
            _History.here().altered.add(obj)


def note_compilation(compilation: Compilation, inputs: Inputs, *, freezes: bool) -> None:
    compiler = compilation.compiler()
    inherited = tuple(_changes(inputs, excluding=compiler))
    _History.here().frozen[compilation] = _Frozen(inputs.nodes[id(compiler)] if freezes else None, inherited)


def was_altered(inputs: Inputs) -> bool:
    return any(obj in _History.here().altered for obj in inputs.objects)


def frozen_changes(*objects: object) -> list[str]:
    return _changes(Inputs(*objects))


def _changes(inputs: Inputs, excluding: object = None) -> list[str]:
    names: list[str] = []
    for obj, node in zip(inputs.objects, inputs.nodes.values(), strict=True):
        if obj is not excluding and is_compiler(obj):
            for frozen in filter(None, map(_History.here().frozen.get, compilations.of(obj).values())):
                names += frozen.inherited
                if frozen.saw is not None:
                    names += _differences(frozen.saw, node)
        elif kinds.kind_of(obj) is Kind.STENCIL:
            names += _rebound_since_decoration(obj)
    return list(dict.fromkeys(names))


def _rebound_since_decoration(stencil: Any) -> list[str]:
    present = kinds.function_of(stencil).__globals__
    taken = {each.name: each.value for each in taken_by_stencil(stencil) if isinstance(each, ir.Global)}
    rebound = [name for name, value in taken.items() if present.get(name, value) is not value]
    return [name for name in rebound if Inputs(taken[name]).digest() != Inputs(present[name]).digest()]


def _differences(old_root: Node, new_root: Node) -> list[str]:
    names = []
    pending = [("", old_root, new_root)]
    compared = set()
    while pending:
        reached_by, old, new = pending.pop()
        if (old, new) in compared:
            continue
        compared.add((old, new))
        is_same = (old.own.digest, old.overloads.digest) == (new.own.digest, new.overloads.digest)
        if not is_same and old.reference() is not new.reference():
            names.append(reached_by)
            continue
        for parts in ((old.own.nodes, new.own.nodes), (old.overloads.nodes, new.overloads.nodes)):
            pending += [(reached_by, *pair) for pair in zip(*parts, strict=False)]
        for name, before in old.reads.items():
            after = new.reads.get(name)
            if after is None or not _is_equal(before, after):
                names.append(name)
            else:
                pending += [(name, *pair) for pair in zip(before.nodes, after.nodes, strict=True)]
    return [name for name in names if name]


def _is_equal(before: Value, after: Value) -> bool:
    if before.digest != after.digest:
        return False
    arrays = [(old(), new()) for old, new in zip(before.live_arrays, after.live_arrays, strict=True)]
    return all(old is new or (old is not None and np.array_equal(old, new)) for old, new in arrays)


def _is_identical(before: Value, after: Value | None) -> bool:
    if after is None or before.digest != after.digest:
        return False
    return all(old.reference() is new.reference() for old, new in zip(before.nodes, after.nodes, strict=True))
