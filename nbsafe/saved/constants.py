"""Which values a save may write to the store: numbers, and small values whose text a cell spells out.

    COLUMNS = ["height", "width"]     written: both strings are in a cell
    BOUNDS = (0, 2 * math.pi)         written: a cell shows that it holds one computed number
    MEAN = table.height.mean()        written: it is one number
    password = getpass()              left out
    HEIGHTS = table.height.tolist()   left out

The kernel notes a digest of each literal in each cell. A task that saves a file needs them too, and reads them from a
file in the store, so that no call has to carry them.
"""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import xxhash

from nbsafe.definitions import registry, store
from nbsafe.definitions.source.cell import Cell
from nbsafe.definitions.source.statements import parse_statement
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import InheritedState

_LONGEST_CELL = 200_000  # characters; a longer one is pasted data
_LONGEST_LIST_OF_WORDS = 1000  # characters, as in `"height width".split()`
_MOST_BITS = 64  # a longer integer that no cell spells out is more likely a key than a number
_DIGEST_SIZE = 8


class _Literals(InheritedState):
    """What this process knows of the cells' literals. It keeps a digest of each, not the literal itself."""

    def __init__(self) -> None:
        self.unread_cells: list[str] = []
        self.digests = {_digest(""), _digest("__main__")}
        self.shared: dict[str, object] = {}  # by session: the state of its file when it was last written or read


def install(patches: Patches, shell: Any) -> None:
    """Note each cell in the kernel before it runs, and those that have run already."""

    def before_cell(info: Any) -> None:
        with surviving("reading a cell's literals"):
            _note_cell(info.raw_cell)

    for source in shell.history_manager.input_hist_raw:
        _note_cell(source)
    shell.events.register("pre_run_cell", before_cell)
    patches.on_undo(lambda: shell.events.unregister("pre_run_cell", before_cell))
    patches.on_undo(_stop_sharing)
    patches.at_exit(_stop_sharing)


def _note_cell(source: str) -> None:
    """Queue a cell to have its literals read. Nothing is read until some cell is portable."""
    if len(source) < _LONGEST_CELL:
        _Literals.here().unread_cells.append(source)
    if registry.any_portable():
        share()


def share() -> None:
    """Read the cells that have been noted, and bring the file for this kernel's tasks up to date."""
    state = _Literals.here()
    while state.unread_cells:
        state.digests.update(map(_digest, _literals_in(Cell(state.unread_cells.pop(), None, None).tree)))
    for kernel in registry.kernels():
        if state.shared.get(kernel.session) != len(state.digests):
            state.shared[kernel.session] = len(state.digests)
            with contextlib.suppress(OSError):  # a save reports a store that cannot be used
                store.write_atomically(store.private_folder(store.LITERALS) / kernel.session, b"".join(state.digests))


def _stop_sharing() -> None:
    for kernel in registry.kernels():
        _Literals.here().shared.pop(kernel.session, None)
        with contextlib.suppress(OSError):
            (store.folder_path(store.LITERALS) / kernel.session).unlink()


def catch_up(session: str) -> int:
    """Learn what that notebook's cells spell out. Returns a number that changes whenever more is known."""
    state = _Literals.here()
    if not registry.kernel_of(session):
        with contextlib.suppress(OSError):
            path = store.folder_path(store.LITERALS) / session
            if state.shared.get(session) != (size := path.stat().st_size):
                data, state.shared[session] = path.read_bytes(), size
                state.digests.update(data[at : at + _DIGEST_SIZE] for at in range(0, len(data), _DIGEST_SIZE))
    return len(state.digests)


def note_statement(source: str) -> None:
    """Learn a definition's own literals, in a process that may not have the kernel's file."""
    _Literals.here().digests.update(map(_digest, _literals_in(parse_statement(source))))


def is_constant(name: str, literals: Iterable[Any]) -> bool:
    """Whether a value that holds these strings and numbers, and no other data, may be written. `name` holds it.

    Each string, and each integer of over 64 bits, must be spelled out in some cell. Other numbers may be computed ones
    in two cases: the value holds just one number, or a cell's assignment to `name` shows at least that many computed
    items, as `BOUNDS = (0, 2 * math.pi)` shows one.
    """
    digests, literals = _Literals.here().digests, list(literals)
    computed = [each for each in literals if _digest(each) not in digests]
    if not all(type(each) in (float, complex) or _is_short_integer(each) for each in computed):
        return False
    return not computed or len(literals) == 1 or _digest((name, len(computed))) in digests


def _is_short_integer(value: Any) -> bool:
    return type(value) is int and value.bit_length() <= _MOST_BITS


def _digest(literal: Any) -> bytes:
    if type(literal) is float or _is_short_integer(literal):
        literal = float(abs(literal))  # a minus sign is no part of a literal, and an array turns 1 into 1.0
    return xxhash.xxh3_64_digest(ascii(literal).encode())


def _literals_in(tree: ast.AST) -> Iterator[object]:
    """Yield each literal, and `(name, count)` where a cell assigns a value that shows so many computed items."""
    for node in ast.walk(tree):
        match node:
            case ast.Constant(value=str(text)) if len(text) < _LONGEST_LIST_OF_WORDS:
                yield from (text, *re.split(r"[\s,]+", text), *re.split(r"[/\\]", text))
            case ast.Constant(value=value) if type(value) is not int or value.bit_length() < 10_000:
                yield value
            case ast.keyword(arg=word) | ast.FunctionDef(name=word) | ast.ClassDef(name=word):
                yield word  # the keys of `dict(rate=0.1)`, and of a registry that goes by `__name__`
            case ast.Assign(targets=[ast.Name(name)], value=shown) | ast.AnnAssign(ast.Name(name), value=shown):
                yield from ((name, count + 1) for count in range(_computed_items(shown)))


def _computed_items(node: ast.expr | None) -> int:
    """Count the items that an expression shows and does not spell out: `(0, a, b + 1)` has two, and `f(x)` has one."""
    match node:
        case ast.Constant() | None:
            return 0
        case ast.List(items) | ast.Tuple(items) | ast.Set(items) | ast.Dict(values=items):
            return sum(map(_computed_items, items))
        case ast.Call(args=arguments, keywords=keywords):  # as in `np.array([0, a])` and `Settings(rate=a)`
            shown = [each for each in arguments if isinstance(each, ast.List | ast.Tuple)]
            return sum(map(_computed_items, [*shown, *(each.value for each in keywords)])) or 1
    return 1
