"""Saved work: the values that go to the store when a pickle holds only a name, and the note about a saved file."""

from __future__ import annotations

import contextlib
import pickle

from nbsafe.definitions import lookups, modules, registry
from nbsafe.definitions.registry import Definition
from nbsafe.hooks import stack
from nbsafe.hooks.faults import surviving
from nbsafe.snapshot.records import FORMAT, PLAIN


def flush() -> None:
    """Brings the store up to date, for a process that will look names up there."""
    modules.write_files()
    for (module, name), definition in lookups.take_unanswered().items():
        with _saving(definition):
            content, data_names = _whole_pickle(module, name, definition)
            _mention(data_names, definition.name, needs_store=True)
            _store(module, name, content)


def lasting_module(module: str, name: str, *, mention: bool) -> str | None:
    """A module in which any process with this store finds `module.name` with its present values, and always will.

    None if that is no portable definition.
    """
    import xxhash

    found = modules.published(module, name)
    if found is None:
        return None
    with _saving(found[0]):
        content, data_names = _whole_pickle(module, name, found[0])
        lasting = f"{module.partition('__')[0]}__{xxhash.xxh3_64_hexdigest(content)}"
        if mention:
            _mention(data_names, found[0].name, needs_store=True)
        modules.write_files()
        if _store(lasting, name, content):
            return lasting
    return None


def _saving(definition: Definition) -> surviving:
    return surviving(f"saving the values of `{definition.name}`", "a file that holds only its name may not open")


def _store(module: str, name: str, content: bytes) -> bool:
    """Every file that holds this name gets these values, even one that was written with others."""
    from nbsafe.definitions import store
    from nbsafe.diagnostics import notices

    filename, before = store.values_filename(module, name), None
    with contextlib.suppress(OSError):  # a damaged one means nothing, and is replaced
        before = store.read_checked(store.VALUES, filename)
    try:
        store.write_checked(store.VALUES, filename, content)
    except OSError as error:
        notices.store_unusable(error)
        return False
    if before not in (None, content):
        notices.earlier_files_changed(name)
    return True


def _whole_pickle(module: str, name: str, definition: Definition) -> tuple[bytes, list[str]]:
    """What the store holds for a name, and the globals in that which are data. Equal values give equal bytes."""
    from nbsafe.snapshot.sending import snapshots
    from nbsafe.snapshot.sending.origin import origin_for
    from nbsafe.snapshot.sending.plain import plain_reference

    found = modules.published(module, name)
    reference = plain_reference(definition, found[1] if found and found[0] is definition else ())
    taken = snapshots.take(origin_for(definition.owner), PLAIN, (definition,))
    return pickle.dumps((FORMAT, tuple(reference), taken.fields()), 5), taken.data_names


def mention_if_saved(data_names: list[str], definition: str) -> None:
    if registry.origins and stack.is_users_save(registry.owner_of, 3):
        _mention(data_names, definition, needs_store=False)


def _mention(data_names: list[str], definition: str, *, needs_store: bool) -> None:
    from nbsafe.diagnostics import notices

    notices.saved_file(data_names, definition, needs_store=needs_store)
