"""In a worker: runs a definition's statement again, with what it saw the first time.

    @scaled_by(RATE)
    def cost(n, limit=pick_limit()): ...

`RATE` may have changed in the kernel since, so its old value, an *input*, stands in the namespace while the statement
runs. `pick_limit()` is not called again: the compiled statement takes that input from the `KEPT` table.
"""

from __future__ import annotations

import contextlib
import linecache
from collections.abc import Iterator, Sequence
from typing import Any

from nbsafe.definitions.parts import ABSENT
from nbsafe.definitions.source.text import split_lines
from nbsafe.definitions.statements import KEPT, compile_statement
from nbsafe.snapshot.records import Recipe


def replay(recipe: Recipe, inputs: dict[str | int, object], namespaces: Sequence[dict[str, Any]]) -> object:
    """Run a definition's statement in the first namespace, and return the object that it makes.

    Its decorators may read the other namespaces, so the inputs stand in those too. A statement that binds no name,
    such as a registration, gives None.

    Its name is not bound. In the kernel that may mean something else by now, so the global has a node of its own.
    """
    remember_source(recipe)
    names = {name: value for name, value in inputs.items() if isinstance(name, str)}
    bound: dict[str, object] = {}
    with overriding(namespaces, names), overriding(namespaces[:1], {KEPT: inputs, "__name__": recipe.module}):
        exec(compile_statement(recipe), namespaces[0], bound)
    return bound.get(recipe.name)


@contextlib.contextmanager
def overriding(namespaces: Sequence[dict[str, Any]], values: dict[str, object]) -> Iterator[None]:
    """Bind some names in each namespace for the length of a `with` block, and then put back what was there."""
    shadowed = [(namespace, name, namespace.get(name, ABSENT)) for namespace in namespaces for name in values]
    for namespace in namespaces:
        namespace.update(values)
    try:
        yield
    finally:
        for namespace, name, value in reversed(shadowed):
            if value is ABSENT:
                namespace.pop(name, None)
            else:
                namespace[name] = value


def remember_source(recipe: Recipe) -> None:
    """Put a statement's lines where tracebacks and `inspect` find them. The rest of its cell stays blank."""
    entry: Any = linecache.cache.get(recipe.filename)
    lines = entry[2] if entry and len(entry) == 4 else []
    own = split_lines(recipe.source.removesuffix("\n"))
    lines += ["\n"] * (recipe.line - 1 + len(own) - len(lines))
    for index, line in enumerate(own, recipe.line - 1):
        if lines[index] == "\n":
            lines[index] = line
    linecache.cache[recipe.filename] = (0, None, lines, recipe.filename)  # no time stamp: never checked against disk
