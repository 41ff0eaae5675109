"""The adapter for `dask.tokenize`, in the kernel.

Dask names a task by a digest of its pickle, which it writes and loads twice. So that an edit gives a new name, that
must cover what the task's code reads. A snapshot would, but each would copy every large global. Its digest is enough.
"""

from __future__ import annotations

import operator
from typing import Any

import xxhash

from nbsafe.definitions import registry
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.tag import ModuleTag, reducing_tags
from nbsafe.hooks.weak import WeakKeys
from nbsafe.libraries.hooks import Hooks, Proceed
from nbsafe.snapshot.pickling.references import for_workers
from nbsafe.snapshot.sending import copies, snapshots
from nbsafe.snapshot.sending.origin import origin_for


def hook_tokens(hooks: Hooks, tokenize: Any) -> None:
    digests: WeakKeys[tuple[dict[str, str], bytes]] = WeakKeys()  # by definition, with the versions that each is of

    def digest_of(definition: Definition) -> bytes:
        """Give a digest of all that it reaches, which is the same in the notebook's next kernel."""
        versions = snapshots.versions_of(origin_for(definition.owner), [definition])
        known = digests.get(definition)
        if known is None or known[0] != versions:
            table: Any = copies.snapshot_of(definition).table  # it has the digest of each value
            known = digests[definition] = versions, xxhash.xxh3_128_digest(table)
        return known[1]

    def reduce_tag(tag: ModuleTag) -> Any:
        if registry.kernel_of(tag.definition.owner.session) is not tag.definition.owner:
            return tag.__reduce_ex__(5)
        return operator.getitem, ((str(tag), digest_of(tag.definition)), 0)

    @hooks.around(tokenize, "_normalize_pickle")
    def normalize(proceed: Proceed, /, *args: Any, **named: Any) -> Any:
        with for_workers(), reducing_tags(reduce_tag):  # the first is for what has no tag, such as numba's objects
            return proceed(*args, **named)
