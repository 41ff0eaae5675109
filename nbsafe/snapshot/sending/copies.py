"""A copy: the snapshot that goes into a pickle of cloudpickle's or dill's. It runs wherever that pickle is written.

Nobody knows who will read such a pickle, or when. So it stands alone: it names no temporary file and needs no store.
It is also repeatable. Libraries such as `datasets` and Dask key their caches on these bytes, so the same notebook must
give the same bytes in its next kernel. `receiving/opening.py` is the other side.
"""

from __future__ import annotations

import inspect
from types import ModuleType
from typing import Any

import xxhash

from nbsafe.definitions import registry
from nbsafe.definitions.registry import Definition, Receiver
from nbsafe.on_load import OnLoad
from nbsafe.snapshot import tables
from nbsafe.snapshot.pickling.references import Copying
from nbsafe.snapshot.records import FORMAT, GLOBAL, PLAIN, Path, Recipe, Snapshot, Value, closure, definition_key
from nbsafe.snapshot.sending import snapshots
from nbsafe.snapshot.sending.builder import repeatable_serial
from nbsafe.snapshot.sending.dispatch import without_files
from nbsafe.snapshot.sending.origin import origin_for
from nbsafe.snapshot.unused_setups import without_unused_setups

_EACH_LOAD = OnLoad(set)  # a pickler writes it once, and each load of that pickle then makes one new set


def refer_to_part(definition: Definition, path: Path, copying: Copying) -> tuple[Any, ...]:
    """Give the arguments of `restore_name` or `restore_object`, with a snapshot that stands alone.

    `path` leads from the definition's object to the part that is being pickled, such as a method. `copying` says how
    the pickler treats an unmarked function; see `references.Copying`.
    """
    owner = definition.owner
    # On a cluster the tasks of one worker overlap, each with its own values. Those are passed on as they came.
    forwarded = None
    if isinstance(owner, Receiver) and owner.is_on_cluster:
        forwarded = owner.forward((definition.key,), definition.namespace)
    if forwarded is None:
        snapshot, serial = snapshot_of(definition), repeatable_serial(definition)
    else:
        snapshot, serial = without_files(forwarded)._replace(delivery=PLAIN), definition.recipe.serial
    snapshot = _trimmed(snapshot, definition_key(serial), copying, definition.namespace)
    # A session and a serial differ from kernel to kernel. So the reference names the notebook and the statement's
    # digest, and has the real ones too only if the bytes could not repeat anyway.
    is_repeatable = serial == definition.recipe.digest and registry.kernel_of(owner.session) is owner
    reference = definition.reference(path)._replace(
        session=owner.notebook if forwarded is None else owner.session,
        serial=serial,
        made_as=None if is_repeatable else (owner.session, definition.recipe.serial),
        is_copy=copying == "frozen",
        lacks_data=copying == "code",
    )
    return FORMAT, tuple(reference), tuple(snapshot), _EACH_LOAD


def snapshot_of(definition: Definition) -> Snapshot:
    """Take a snapshot of one definition that names no temporary file. It has every set-up cell.

    Equal large pickles become one object, since two definitions in one pickle may read the same large value.
    """
    snapshot = Snapshot(*snapshots.take(origin := origin_for(definition.owner), PLAIN, (definition,)).fields())
    known = snapshots.kept_for(origin).copied
    large = [known.setdefault(xxhash.xxh3_128_digest(each.content), each) for each in snapshot.large]
    return snapshot._replace(large=tuple(large))


def _trimmed(snapshot: Snapshot, root: str, copying: Copying, namespace: dict[str, Any]) -> Snapshot:
    """Leave out what a file would not hold unmarked: unused set-up cells, and for plain dill the data too.

    Data are the globals that are neither code nor modules, but for those that compiled or cached code reads.
    """
    nodes, always = tables.decode(snapshot)
    if copying == "workers" or not (always or copying == "code"):
        return snapshot
    nodes, kept = without_unused_setups(nodes, always, [root])
    if copying == "code":
        freezing = [key for key, node in nodes.items() if isinstance(node.body, Recipe) and node.body.freezes]
        needed = {*closure(freezing, nodes), *(key for node in nodes.values() for key in node.needs)}
        data = {GLOBAL + name for name, value in namespace.copy().items() if not _is_code(value)} - needed
        for key, node in nodes.items():
            nodes[key] = node._replace(reaches=tuple(each for each in node.reaches if each not in data))
    return Snapshot(PLAIN, *tables.encode(closure([root, *kept], nodes), kept), snapshot.leaves)


def _is_code(value: object) -> bool:
    return issubclass(type(value), ModuleType | type) or inspect.isroutine(value) or registry.is_portable(value)


def changed_keys(definition: Definition, snapshot: Snapshot) -> set[str]:
    """List the nodes of a copy of this definition that would differ in one made now.

    Only the kernel counts a definition's registrations, so a worker's node of one has no version to compare.
    """
    then, now = tables.decode(snapshot)[0], snapshots.take(origin_for(definition.owner), PLAIN, (definition,)).nodes
    compared = [key for key in then.keys() & now.keys() if then[key].version and now[key].version]
    return {*(then.keys() - now.keys()), *(key for key in compared if not _is_alike(then[key], now[key]))}


def _is_alike(one: Any, other: Any) -> bool:
    """An input that a worker has passed on keeps the version that it had in its task, so its pickle must tell."""
    is_pickled = isinstance(one.body, Value) and one.body.pickled is not None
    return bool(one.version == other.version or (is_pickled and (one.body, one.needs) == (other.body, other.needs)))
