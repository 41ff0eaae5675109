"""The arguments of `%portable export`, the files that it writes, and its report."""

from __future__ import annotations

import functools
import os
import re
import sys
from pathlib import Path
from types import FunctionType, MethodType

from IPython.core.error import UsageError

from nbsafe.compiled import inspection
from nbsafe.definitions import parts, registry
from nbsafe.guard.cell_log import ShellLog
from nbsafe.guard.sources import Sources
from nbsafe.notebook.magics.export.copies import losses
from nbsafe.notebook.magics.export.module import Module
from nbsafe.notebook.magics.export.needs import Needs
from nbsafe.notebook.magics.export.proof import why_import_fails
from nbsafe.notebook.magics.export.source_text import is_name
from nbsafe.notebook.magics.export.surroundings import Surroundings, imports_for_effect
from nbsafe.snapshot.sending.origin import Origin

_ARGUMENT = re.compile(r"""\"([^"]*)"|'([^']*)'|(#.*)|(\S+)""")  # not shlex, which eats Windows's backslashes
_USAGE = "name one file that ends in .py, then what to write, as in `%portable export models.py model`"


def export(origin: Origin, arguments: str) -> str:
    """Writes the files, and gives the report."""
    words = [first or second or bare for first, second, comment, bare in _ARGUMENT.findall(arguments) if not comment]
    file, *rest = [word for word in words if word != "--force"] or [""]
    if not file.endswith(".py") or any(word.startswith("-") for word in [file, *rest]):
        raise UsageError(f"{_USAGE}; --force replaces the file")
    names = _checked(" ".join(rest).replace(",", " ").split(), origin)
    needs = Needs(origin, names or _names_of_code(origin), everything=not names)
    if not needs.endings and not needs.definitions:
        raise UsageError("nothing is portable yet: put %%portable on the first line of a cell, and run it")
    module = Module(needs)
    if names and not any(map(module.has, names)):
        raise UsageError("\n".join(["nothing was written, as these cannot be exported:", *_missing(module)]))
    path = Path(os.path.expanduser(file))
    if path.stem in module.packages | sys.stdlib_module_names:
        raise UsageError(f"{path.name} would hide the module `{path.stem}` from Python. Choose another name")
    sources = Sources(ShellLog.here().log)
    text, values = module.files(imports_for_effect(origin, sources))
    beside = path.with_suffix(".values.pickle")
    _write({path: text.encode()} | ({beside: values} if values else {}), replace="--force" in words)
    around = Surroundings(text, module.packages, sources)
    return "\n".join([*_report(needs, module, around, path, beside), *_left_behind(around), _proof(module, path)])


def _checked(names: list[str], origin: Origin) -> list[str]:
    for name in names:
        if not is_name(name):
            raise UsageError(f"`{name}` is not a variable's name. Assign it to one, and export that")
        if name not in origin.namespace:
            raise UsageError(f"`{name}` is not defined. Run the cell that makes it, and export again")
    return names


def _names_of_code(origin: Origin) -> list[str]:
    """What an export without names takes: definitions, and the lambdas, partials and wrappers that go with them."""
    names = []
    for name, value in list(origin.namespace.items()):
        if not is_name(name) or not name.strip("_0123456789") or origin.is_imported(name, value):
            continue  # IPython keeps the cells' results under `_` and `_1`
        definition, functions = registry.definition_of(value), _functions_in(value)
        is_ours = (functions and name in origin.portable_names) or any(map(_is_portable_code, functions))
        if definition.owner is origin if definition else is_ours:
            names.append(name)
    return names


def _functions_in(value: object) -> list[object]:
    """The value if it is a function, or else the functions that it wraps."""
    if isinstance(value, FunctionType | functools.partial | MethodType):
        return [value, getattr(value, "func", None)] if not parts.is_importable(value) else []
    if not callable(value) or isinstance(value, type) or registry.is_portable(type(value)):
        return []
    return [each for each in parts.own_variables(value).values() if parts.is_notebook_function(each)]


def _is_portable_code(function: object) -> bool:
    is_function = isinstance(function, FunctionType)
    return registry.is_portable(function) or (is_function and registry.is_portable_code(function.__code__))  # type: ignore[attr-defined]


def _write(files: dict[Path, bytes], *, replace: bool) -> None:
    """Every file is written in full before any takes its name, so that a full disk cannot lose an older export."""
    if not replace and (taken := next((path for path in files if os.path.lexists(path)), None)):
        raise UsageError(f"{taken} exists already. Choose another name, or add --force to replace it")
    partials = {path: path.with_name(f".{path.name}.{os.getpid()}.partial") for path in files}
    try:
        for path, content in files.items():
            partials[path].write_bytes(content)
        for path in files:
            os.replace(partials[path], path)
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} cannot be written: {getattr(error, 'strerror', error)}") from None
    finally:
        for partial in filter(os.path.exists, partials.values()):
            partial.unlink()


def _report(needs: Needs, module: Module, around: Surroundings, path: Path, beside: Path) -> list[str]:
    lines = [f"Wrote {module.count} definition{'s' * (module.count != 1)} to {path}."]
    if module.saved:
        lines.append(f"{beside.name} must stay beside it, and holds: {', '.join(dict.fromkeys(module.saved))}.")
    if packages := sorted((module.packages | around.packages) - sys.stdlib_module_names):
        lines.append(f"It needs {', '.join(packages)}.")
    if module.missing:
        lines += ["These are missing from it:", *_missing(module)]
    if needs.magics:
        lines += ["Only IPython can run these lines of a set-up cell, so they are left out:"]
        lines += [f"  {magic}" for magic in needs.magics]
    if unused := [setup.cell for setup in needs.origin.setups if setup not in needs.definitions]:
        lines.append(f"The set-up cell {', '.join(unused)} is left out, as nothing here uses a name from it.")
    lines += losses(needs)
    if needs.computes_names:
        lines.append("Some code uses `eval` or `globals()`. Add any variable that it finds in that way to the command.")
    for definition in needs.definitions:
        if changed := inspection.frozen_changes(definition.obj):
            names = ", ".join(changed)
            lines.append(f"numba compiled `{definition.name}` before {names} changed, so the module's may differ.")
    return lines


def _left_behind(around: Surroundings) -> list[str]:
    lines = []
    if files := around.own_files():
        lines.append(f"It imports your own code, which must go with it: {', '.join(files)}.")
    if changes := around.changes():
        lines.append("The notebook set these and the module does not, so its results may differ:")
        lines += [f"  {change}" for change in changes]
        lines.append("Set them where you use the module, or in a `%%portable --setup` cell before you export.")
    return lines


def _missing(module: Module) -> list[str]:
    return [f"  {name}: {why}" for name, why in module.missing.items()]


def _proof(module: Module, path: Path) -> str:
    if module.has_setup:
        return "Importing it runs a set-up cell, so that has not been tried."
    problem = why_import_fails(path)
    return f"But importing it without nbsafe fails:\n  {problem}" if problem else "It imports without nbsafe."
