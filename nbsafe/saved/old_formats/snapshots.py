"""Turns the records of formats 1 and 2 into today's, and opens them. It runs in any process.

The order of each record's fields is frozen here, so today's records may change. A file opens with its own code and
values. The notebook's own class takes its place only if it has the same source and the same values.

Each call in such a file takes three steps:

1. `_converted` turns its rows into today's nodes, and drops the set-up cells that the code does not use.
2. `_open_in_replica` makes the definitions and values, as for a pickle of cloudpickle's.
3. `_is_same` compares those with the notebook's. If nothing differs, the notebook's own class is used, so that
   `isinstance` and a dataclass's `==` hold for what was opened.
"""

from __future__ import annotations

import binascii
import marshal
import pickle
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from nbsafe.definitions import modules, parts, registry
from nbsafe.definitions.parts import ABSENT
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.bytecode import usage_of
from nbsafe.errors import NotPortableError
from nbsafe.snapshot import records, tables
from nbsafe.snapshot.pickling import functions, loading
from nbsafe.snapshot.receiving import opening
from nbsafe.snapshot.records import DEFINITION, GLOBAL, GROUP, INPUT, Node, Path, Pickled, Recipe, Snapshot, Value
from nbsafe.snapshot.unused_setups import without_unused_setups

Fields = tuple[Any, ...]
_RECIPE = (
    *("serial", "name", "kind", "module", "cell", "filename", "line", "source", "flags", "inputs", "freezes"),
    *("inner", "binds", "may_fail", "order", "digest"),
)
_PICKLED = ("data", "sizes", "problem", "has_links", "names_nans")


# What the files call.


def restore_name(version: int, reference: Fields, snapshot: Fields | None, load: set[int] | None = None) -> str:
    """Open a function or class, and give the name of the module in which pickle will then find it."""
    return modules.module_for_unpickler(*_open(reference, snapshot, load))


def restore_object(version: int, reference: Fields, snapshot: Fields | None, load: set[int] | None = None) -> object:
    """Open an object that pickle does not save by name, such as one of numba's."""
    definition, path = _open(reference, snapshot, load)
    return definition.parts[path]


class UnopenedGlobals(NamedTuple):
    """What `restore_namespace` was given. Which set-up cells it needs is known only with the function's code."""

    version: int
    notebook: str
    snapshot: Fields
    load: set[int] | None = None
    made_in: str = ""


restore_namespace = UnopenedGlobals


def make_function(python: str, code: bytes, namespace: Any, closure: Any) -> object:
    """Make a lambda or local function. Its globals are opened here, where its code says which of them it reads."""
    if isinstance(namespace, UnopenedGlobals) and python == "{}.{}".format(*sys.version_info):
        roots = [GLOBAL + name for name in usage_of(marshal.loads(code)).reads]
        snapshot = _converted(namespace.snapshot, roots)
        load = set() if namespace.load is None else namespace.load
        namespace = _open_in_replica(namespace.notebook, snapshot, load).view
    return functions.make_function(python, code, namespace, closure)


def find_part(serial: int, path: Path) -> object:
    """Inside a value, format 1 named a definition by its serial."""
    definition = loading.provider().definition(records.definition_key(serial))
    return definition.parts[path] if path else definition.obj


def find_made_by_setup(serial: int, name: str) -> object:
    """Give what a set-up cell bound in this process, after running that cell if need be."""
    find_part(serial, ())
    return loading.provider().namespace[name]


# Opening.


def _open(reference: Fields, fields: Fields | None, load: set[int] | None) -> tuple[Definition, Path]:
    """Open the definition in a replica, and then see whether the notebook's own is the same."""
    notebook, serial, path, _, name, *_ = reference
    if fields is None:
        raise NotPortableError(f"this pickle of `{name}` was meant for a process that had it already")
    key, load = records.definition_key(serial), set() if load is None else load
    snapshot = _converted(fields, [key])
    is_settled = opening.as_in_this_load(load, serial) is not None
    used_before = set(load)
    replica = _open_in_replica(notebook, snapshot, load, key)
    definition = replica.definitions.get(serial)
    assert definition is not None
    own = _own_with_source(definition.recipe)
    reached = records.closure([key], tables.decode(snapshot)[0])
    if own is None or is_settled or not _is_same(reached, replica, own):
        return definition, path
    load.intersection_update(used_before)  # the replica has served only for the comparison
    return opening.use_own(own, load), path


def _open_in_replica(notebook: str, snapshot: Snapshot, load: set[int], key: str = "") -> Any:
    """Open a converted snapshot in a replica, which borrows from the notebook only what is safe to share."""
    nodes = tables.decode(snapshot)[0]

    def lend(recipe: Recipe) -> Definition | None:
        """A set-up cell that has run here does not run again, and an `Enum` that holds no data stays one class."""
        if recipe.kind == "setup":
            setups = (each for owner in registry.kernels() for each in owner.definitions.values() if not each.parts)
            return next((each for each in setups if each.source == recipe.source), None)
        own, reached = _own_with_source(recipe), records.closure([records.definition_key(recipe.serial)], nodes)
        holds_data = any(each.startswith((GLOBAL, records.SLOT)) for each in reached)
        return own if own is not None and (id(own) in load or not holds_data) else None

    return opening.open_in_replica(notebook, snapshot, load, lend, key)


def _own_with_source(recipe: Recipe) -> Definition | None:
    """Find the notebook's present definition of that name, if its statement has the same text."""
    for owner in [*registry.replicas.values(), *registry.origins.values()]:
        found = registry.definition_of(owner.namespace.get(recipe.name))
        if found is not None and found.source == recipe.source:
            return found
    return None


def _is_same(reached: dict[str, Node], replica: Any, own: Definition) -> bool:
    """Whether the notebook has all the source and all the values that the opened definition reaches."""
    for key, node in reached.items():
        if isinstance(node.body, Recipe):
            if node.body.name.strip("_") and _own_with_source(node.body) is None:
                return False
        elif key.startswith(GLOBAL):
            name = key.removeprefix(GLOBAL)
            if not _is_equal(replica.view.get(name, ABSENT), own.namespace.get(name, ABSENT)):
                return False
        elif node.body.slot is not None:
            serial, path, step = node.body.slot
            theirs = replica.definitions.get(serial)
            ours = _own_with_source(theirs.recipe)
            if ours is None or path not in ours.parts:
                return False
            if not _is_equal(*(dict(parts.slots_of(each.parts[path])).get(step) for each in (theirs, ours))):
                return False
    return True


def _is_equal(first: object, second: object) -> bool:
    """Whether two values are known to be alike. Any two pieces of code pass, and other values only if plain data."""
    if first is second or (parts.is_code(first) and parts.is_code(second)):
        return True
    return parts.is_plain_data(first) and parts.is_plain_data(second) and pickle.dumps(first) == pickle.dumps(second)


# The records.


def _converted(fields: Fields, roots: Iterable[str]) -> Snapshot:
    """Turn an old snapshot's fields into a `Snapshot`, without the set-up cells that `roots` do not need.

    Whatever its delivery was, it becomes a copy. A file that a Dask task saved then keeps its own values too.
    """
    _, table, large, leaves = fields
    rows, always, *version = pickle.loads(table if isinstance(table, bytes) else table.read())
    nodes = _from_format_2(rows, large) if version else _from_format_1(rows, large)
    nodes, always = without_unused_setups(nodes, always, list(roots))
    return Snapshot(records.PLAIN, *tables.encode(nodes, always), leaves)


def _recipe(fields: Fields, **changes: Any) -> Recipe:
    """Convert a recipe. Format 1 had only the first of the fields, and `changes` supplies the rest."""
    named = dict(zip(_RECIPE, fields, strict=False)) | changes
    named.pop("may_fail", None)
    return Recipe(**named)


def _pickled(fields: Fields | None, large: Fields) -> Pickled | None:
    """Convert one pickle's record. In place of large data it had a position in the snapshot's `large`."""
    if fields is None:
        return None
    named = dict(zip(_PICKLED, fields, strict=False))
    if isinstance(named["data"], int):
        named["data"] = large[named["data"]]
    return Pickled(**named)


def _from_format_2(rows: dict[str, Any], large: Fields) -> dict[str, Node]:
    """Convert the rows of format 2. They are today's nodes, but for the fields of their records."""
    nodes = {}
    for key, (version, since, needs, reaches, fields) in rows.items():
        body: Recipe | Value
        if key.startswith(DEFINITION):
            body = _recipe(fields)
        else:
            pickled, member, slot, holds_functions, _ = fields
            body = Value(pickled=_pickled(pickled, large), member=member, slot=slot, holds_functions=holds_functions)
        nodes[key] = Node(version, since, needs, reaches, body)
    return nodes


def _from_format_1(rows: dict[str, Any], large: Fields) -> dict[str, Node]:
    """Convert the rows of format 1 to nodes, adding the nodes for inputs and groups that it did without.

    There a recipe held most of its inputs itself, and values that shared an object each held a tuple of them all.
    """
    nodes = {}
    for key, (version, since, needs, reaches, fields) in rows.items():
        body: Recipe | Value
        if key.startswith(DEFINITION):
            old = dict(zip(_RECIPE, fields, strict=False))
            serial = old["serial"]
            inputs = {name: f"{INPUT}{serial}:{name}" for name in old["inputs"]}
            for name, given in old["inputs"].items():
                if not isinstance(given, str):
                    nodes[inputs[name]] = Node("", 0, needs, (), Value(pickled=_pickled(given, large)))
            digest = binascii.crc32(f"{old['module']} {serial}".encode())
            body, needs = _recipe(fields, inputs=inputs, order=serial, digest=digest), (*needs, *inputs.values())
        else:
            pickled, sharers, slot, holds_functions, _ = fields
            body = Value(pickled=_pickled(pickled, large), slot=slot, holds_functions=holds_functions)
            if sharers:
                group = GROUP + " ".join(sharers).replace("/", "")
                nodes[group] = _group_of([rows[each] for each in sharers], body.pickled, since)
                body, needs = Value(member=(group, sharers.index(key)), slot=slot), (*needs, group)
        nodes[key] = Node(version, since, needs, reaches, body)
    return nodes


def _group_of(rows: list[Fields], pickled: Pickled | None, since: int) -> Node:
    """Make the group for values that shared one pickle. It needs all that any of them did."""
    versions, _, needs, _, bodies = zip(*rows, strict=True)
    holds_functions = any(holds for _, _, _, holds, _ in bodies)
    held = tuple(dict.fromkeys(need for each in needs for need in each))
    return Node(" ".join(versions), since, held, (), Value(pickled=pickled, holds_functions=holds_functions))
