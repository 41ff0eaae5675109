"""The notebook's pools that can take no more tasks, whatever is made portable."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from nbsafe.definitions.parts import own_variables
from nbsafe.notebook.in_place.contents import package_of

_POOL_PACKAGES = frozenset({"concurrent", "joblib", "loky", "multiprocess", "multiprocessing"})


def unusable_pools(names: Iterable[str], namespace: Mapping[str, object]) -> dict[str, str]:
    """For each such name, "broken" or "closed". The libraries have no public way to ask."""
    found = {}
    for name in names:
        pool = namespace.get(name)
        if _POOL_PACKAGES.isdisjoint(map(package_of, type(pool).__mro__)):
            continue
        state = own_variables(pool)
        flags = own_variables(state.get("_flags"))  # loky's
        if state.get("_broken") or flags.get("broken"):
            found[name] = "broken"
        elif state.get("_shutdown_thread") or flags.get("shutdown") or state.get("_state") in ("CLOSE", "TERMINATE"):
            found[name] = "closed"
    return found
