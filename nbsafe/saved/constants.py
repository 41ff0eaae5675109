"""Which values a save may write to the store: numbers, and small values whose text a cell spells out.

    COLUMNS = ["height", "width"]     written: both strings are in a cell
    BOUNDS = (0, 2 * math.pi)         written: a cell shows that it holds one computed number
    MEAN = table.height.mean()        written: it is one number
    password = getpass()              left out
    HEIGHTS = table.height.tolist()   left out
    SICK = table.is_sick.tolist()     left out: each item is spelled out somewhere, but no cell has them in a row

The kernel notes a digest of each literal in each cell. A task that saves a file needs them too, and reads them from a
file in the store, so that no call has to carry them.

The rule is meant to keep secrets out, and errs towards leaving a value out: that costs a clear error, and only where
the file is opened without its cell. A string that a cell spells out is in the notebook's own file already.
"""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Iterator
from typing import Any

import xxhash

from nbsafe.definitions import registry, store
from nbsafe.definitions.source.cell import Cell
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import InheritedState

_LONGEST_CELL = 200_000  # characters; a longer one is pasted data
_LONGEST_LIST_OF_WORDS = 1000  # characters, as in `"height width".split()`
_MOST_BITS = 64  # a longer integer that no cell spells out is more likely a key than a number
_FEW_REPEATS = 16  # a value with more repeated items may be a column of labels
_HELD_UNASKED = ("", "__main__", 0, 1, False, True)  # by a `range` or a class, for example
_DIGEST_SIZE = 8


class _Literals(InheritedState):
    """The kernel's notes on its cells. It keeps a digest of each literal, not the literal itself."""

    def __init__(self) -> None:
        self.unread_cells: list[str] = []
        self.digests = set(map(_digest, _HELD_UNASKED))


def install(patches: Patches, shell: Any) -> None:
    """Note each cell in the kernel before it runs, and those that have run already."""

    def before_cell(info: Any) -> None:
        _Literals.here().unread_cells.append(info.raw_cell)
        if registry.any_portable():  # until then no save needs them
            share()

    _Literals.here().unread_cells += shell.history_manager.input_hist_raw
    shell.events.register("pre_run_cell", before_cell)
    patches.on_undo(lambda: shell.events.unregister("pre_run_cell", before_cell))
    patches.on_undo(_stop_sharing)
    patches.at_exit(_stop_sharing)


def share() -> None:
    """Read the cells that have been noted, and write the file for this kernel's tasks."""
    state = _Literals.here()
    cells, state.unread_cells = state.unread_cells, []
    with surviving("reading a cell's literals"), contextlib.suppress(OSError):  # a save reports a store that is no use
        for source in cells:
            state.digests |= digests_in(Cell(source, None, None).tree) if len(source) < _LONGEST_CELL else set()
        for kernel in registry.kernels() if cells else ():
            store.write_atomically(store.private_folder(store.LITERALS) / kernel.session, b"".join(state.digests))


def _stop_sharing() -> None:
    """Remove this kernel's file of digests. `store.remove_abandoned` removes those of kernels that were killed."""
    for kernel in registry.kernels():
        with contextlib.suppress(OSError):
            (store.folder_path(store.LITERALS) / kernel.session).unlink()


def spelled_out(session: str) -> set[bytes]:
    """Give the digests of all that this notebook's cells spell out, in its kernel or in one of its tasks."""
    shared = b""
    if not registry.kernel_of(session):
        with contextlib.suppress(OSError):
            shared = (store.folder_path(store.LITERALS) / session).read_bytes()
    return _Literals.here().digests | {shared[at : at + _DIGEST_SIZE] for at in range(0, len(shared), _DIGEST_SIZE)}


def digests_in(tree: ast.AST) -> set[bytes]:
    """Give a digest of each literal in a cell or a statement."""
    return set(map(_digest, _literals_in(tree)))


def is_constant(name: str, literals: list[Any], digests: set[bytes]) -> bool:
    """Whether a value that holds these strings and numbers, and no other data, may be written. `name` holds it.

    Each string, and each integer of over 64 bits, must be spelled out in some cell. Other numbers may be computed ones
    in two cases: the value holds just one number, or a cell's assignment to `name` shows at least that many computed
    items, as `BOUNDS = (0, 2 * math.pi)` shows one.

    A column of labels is made of a few words that cells do spell out, and its data is their order. So a long value in
    which different items repeat counts only if a cell's assignment to `name` shows them in a row.
    """
    own_digests = list(map(_digest, literals))
    different = set(own_digests)
    is_like_labels = len(different) > 1 and len(literals) - len(different) > _FEW_REPEATS
    if is_like_labels and _digest((name, "in a row")) not in digests:
        return False
    computed = [each for each, digest in zip(literals, own_digests, strict=True) if digest not in digests]
    if not all(type(each) in (float, complex) or _is_short_integer(each) for each in computed):
        return False
    return not computed or len(literals) == 1 or _digest((name, len(computed))) in digests


def _is_short_integer(value: Any) -> bool:
    return type(value) is int and value.bit_length() <= _MOST_BITS


def _digest(literal: Any) -> bytes:
    """Give eight bytes that stand for a literal, and are the same in every process."""
    if type(literal) is float or _is_short_integer(literal):
        literal = float(abs(literal))  # a minus sign is no part of a literal, and an array turns 1 into 1.0
    return xxhash.xxh3_64_digest(ascii(literal).encode())


def _literals_in(tree: ast.AST) -> Iterator[object]:
    """Yield each literal, and for each assignment how many computed items it shows, and whether it shows a row."""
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
                if _shows_a_row(shown):
                    yield name, "in a row"


def _shows_a_row(node: ast.expr | None) -> bool:
    """Whether an expression writes its items out, as `[1, 0, 1]`, `[64] * 9 + [32]` and `np.array([1, 0, 1])` do."""
    match node:
        case ast.List(items) | ast.Tuple(items) | ast.Dict(values=items) | ast.Call(ast.Name(), [], items):
            return bool(items)
        case ast.BinOp(left, _, right):
            return _shows_a_row(left) or _shows_a_row(right)
        case ast.Call(args=arguments):
            return any(map(_shows_a_row, arguments))
    return False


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
