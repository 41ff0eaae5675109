"""Saved work: the values that go to the store when a pickle holds only a name, and the note about saved globals."""

from __future__ import annotations

import pickle

from nbsafe.definitions import lookups, modules, registry
from nbsafe.definitions.registry import Definition
from nbsafe.runtime import stack
from nbsafe.runtime.faults import surviving
from nbsafe.wire.records import FORMAT, PLAIN


def save_values(*objects: object) -> None:
    """For a sender that carries only names."""
    from nbsafe.sending.search import search

    for definition in dict.fromkeys(search(objects).definitions) if registry.any_portable() else ():
        store_values(definition.module, definition.name, definition, mention=False)


def flush() -> None:
    """Brings the store up to date, for a process that will look names up there."""
    modules.write_files()
    for (module, name), definition in lookups.take_unanswered().items():
        store_values(module, name, definition, mention=True)


def store_values(module: str, name: str, definition: Definition, *, mention: bool) -> None:
    """Afterwards any process with this store finds the definition, and its present values, as `module.name`."""
    from nbsafe.diagnostics import notices
    from nbsafe.storage import store

    with surviving(f"saving the values of `{definition.name}`", "a file that holds only its name may not open"):
        content, data_names = whole_pickle(module, name, definition)
        if mention:
            notices.saved_globals(data_names, definition.name)
        try:
            store.write_checked(store.VALUES, store.values_filename(module, name), content)
        except OSError as error:
            notices.store_unusable(error)


def whole_pickle(module: str, name: str, definition: Definition) -> tuple[bytes, list[str]]:
    """What the store holds for a name, and the globals in that which are data. Equal values give equal bytes."""
    from nbsafe.sending import snapshots
    from nbsafe.sending.origin import origin_for
    from nbsafe.sending.plain import plain_reference

    found = modules.published(module, name)
    reference = plain_reference(definition, found[1] if found and found[0] is definition else ())
    taken = snapshots.take(origin_for(definition.owner), PLAIN, (definition,))
    return pickle.dumps((FORMAT, tuple(reference), taken.fields()), 5), taken.data_names


def mention_if_saved(data_names: list[str], definition: str) -> None:
    if registry.origins and stack.is_users_save(registry.owner_of):
        from nbsafe.diagnostics import notices

        notices.saved_globals(data_names, definition)
