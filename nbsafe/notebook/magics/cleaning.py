"""`%portable clean`: shows what the store holds, and frees it. It runs in the kernel."""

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
        files = {name: _files_in(store.private_folder(name, create=False)) for name in _FOLDERS}
    except StoreError as error:
        raise UsageError(str(error)) from error
    needed = {modules.module_filename(definition.recipe.module) for definition in list(origin.definitions.values())}
    if not everything:
        saved = [path.name for path in [*files[store.SAVED], *files[store.VALUES]] if not path.name.startswith(".")]
        # Keep each of those files, and the generated module with whose name it begins.
        needed.update(saved, (modules.module_filename(name.partition(".")[0]) for name in saved))
    rows = [("", "Held", "Would free" if dry_run else "Freed", "Kept")]
    for name, title in _FOLDERS.items():
        freed = {path: size for path, size in files[name].items() if path.name not in needed and not _is_in_use(path)}
        freed = {path: size for path, size in freed.items() if dry_run or _delete(path)}
        kept = {path: size for path, size in files[name].items() if path not in freed}
        if files[name] or name != store.VALUES:
            rows.append((title, _amount(files[name]), _amount(freed), _amount(kept)))
    why = "Kept: this kernel's modules" + (
        "." if everything else ", and what saved files may need. `%portable clean --all` removes that too."
    )
    return f"The store is {store.store_path()}\n\n{table(rows)}\n\n{why}"


def _files_in(folder: Path) -> dict[Path, int]:
    """Give the size in bytes of each file under the folder. One that vanishes meanwhile is left out."""
    sizes = {}
    for path in folder.rglob("*"):
        with contextlib.suppress(OSError):
            if path.is_file():
                sizes[path] = path.stat().st_size
    return sizes


def _is_in_use(path: Path) -> bool:
    """Whether it is a partial file or a lock so recent that another process may still be at work on it."""
    with contextlib.suppress(OSError):
        return path.suffix in (".partial", ".lock") and time.time() - path.stat().st_ctime < _BEING_WRITTEN
    return False


def _delete(path: Path) -> bool:
    try:
        path.unlink(missing_ok=True)
    except OSError:  # Windows, while another process has it open
        return False
    return True


def _amount(files: dict[Path, int]) -> str:
    return f"{len(files)} file{'s' * (len(files) != 1)}, {size_text(sum(files.values()))}" if files else "-"
