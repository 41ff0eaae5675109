"""`%portable clean`: shows what the store holds, and frees it. It runs in the kernel.

Compiled code and the modules of other notebooks' cells can always go, since they are written again when needed. Saved
modules cannot: nothing records which files name them, so they stay unless the user asks for `--all`.

Other kernels may be using the same store meanwhile. A file that vanishes, or that cannot be deleted, is no error.
"""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from IPython.core.error import UsageError

from nbsafe.definitions import modules, store
from nbsafe.errors import StoreError
from nbsafe.notebook.magics.tables import size_text, table
from nbsafe.snapshot.sending.origin import Origin

_FOLDERS = {
    store.MODULES: "generated modules",
    store.SAVED: "modules for saved files",
    store.VALUES: "values for older files",
    store.COMPILED: "compiled code",
}
_BEING_WRITTEN = 600  # seconds for which a partial file or a lock may belong to another kernel


def clean(origin: Origin, *, everything: bool, dry_run: bool) -> str:
    """Free what nothing needs, and give the report. `everything` also frees what saved files need."""
    modules.write_files()
    try:
        folders = {name: store.private_folder(name, create=False) for name in _FOLDERS}
    except StoreError as error:
        raise UsageError(str(error)) from error
    needed = {modules.module_filename(definition.recipe.module) for definition in list(origin.definitions.values())}
    if not everything:  # keep each file that a saved one may need, and the generated module that it is named after
        saved = [path.name for name in (store.SAVED, store.VALUES) for path in folders[name].glob("[!.]*")]
        needed.update(saved, (modules.module_filename(name.partition(".")[0]) for name in saved))

    rows = [("", "Held", "Would free" if dry_run else "Freed", "Kept")]
    for name, title in _FOLDERS.items():
        freed: list[int] = []  # the size of each file
        kept: list[int] = []
        for path in list(filter(Path.is_file, folders[name].rglob("*"))):
            with contextlib.suppress(OSError):  # another kernel has removed it, or on Windows has it open
                status = path.stat()
                is_in_use = path.suffix in (".partial", ".lock") and time.time() - status.st_ctime < _BEING_WRITTEN
                kept.append(status.st_size)
                if path.name not in needed and not is_in_use:
                    if not dry_run:
                        path.unlink()
                    freed.append(kept.pop())
        if freed or kept or name != store.VALUES:
            rows.append((title, _amount(freed + kept), _amount(freed), _amount(kept)))
    also = "" if everything else ", and what saved files may need. `%portable clean --all` removes that too"
    return f"The store is {store.store_path()}\n\n{table(rows)}\n\nKept: this kernel's modules{also}."


def _amount(sizes: list[int]) -> str:
    return f"{len(sizes)} file{'s' * (len(sizes) != 1)}, {size_text(sum(sizes))}" if sizes else "-"
