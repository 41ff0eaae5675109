"""`%portable export`: its arguments, its files and its report. It runs in the kernel; `saved/export` writes the text.

The report names whatever the module lacks or may compute differently, and ends by importing it without nbsafe.

    Wrote 3 definitions to plants.py.
    plants.values.pickle must stay beside it, and holds: model.
    It needs numpy, sklearn.
    These are missing from it:
      LOCK: TypeError: cannot pickle '_thread.lock' object
    It imports without nbsafe.
"""

from __future__ import annotations

import ast
import functools
import itertools
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType

from IPython.core.error import UsageError

from nbsafe.compiled import inspection
from nbsafe.definitions import parts, registry
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.cell import Cell, outside_functions
from nbsafe.guard.rules.nb312_unfaithful_copy import left_out_of_pickle, overlap
from nbsafe.saved.export import ExportedModule
from nbsafe.saved.writer.source_text import is_name
from nbsafe.snapshot.pickling import arrays
from nbsafe.snapshot.sending.imported import is_local_module
from nbsafe.snapshot.sending.origin import Origin
from nbsafe.snapshot.unused_setups import first_name

_ARGUMENT = re.compile(r"""\"([^"]*)"|'([^']*)'|(#.*)|(\S+)""")  # not shlex, which eats Windows's backslashes
_USAGE = "name one file that ends in .py, then what to write, as in `%portable export models.py model`"
_SECONDS_TO_IMPORT = 300
_IMPORT_WITHOUT_NBSAFE = "import sys; _, name, *sys.path = sys.argv; sys.modules['nbsafe'] = None; __import__(name)"


def export(origin: Origin, arguments: str) -> str:
    """Carry out `%portable export` with these arguments, and give the report.

    It writes the module and, if some values cannot be written as source, a `.values.pickle` file beside it. Whatever
    the user must put right first is raised as a `UsageError`.
    """
    words = [first or second or bare for first, second, comment, bare in _ARGUMENT.findall(arguments) if not comment]
    file, *rest = [word for word in words if word != "--force"] or [""]
    if not file.endswith(".py") or any(word.startswith("-") for word in [file, *rest]):
        raise UsageError(f"{_USAGE}; --force replaces the file")
    path, names = Path(os.path.expanduser(file)), " ".join(rest).replace(",", " ").split()
    if not is_name(path.stem):
        raise UsageError(f"Python cannot import a module named `{path.stem}`. Choose a name such as my_model.py")
    if unknown := [name for name in names if not is_name(name) or name not in origin.namespace]:
        raise UsageError(f"`{unknown[0]}` is not a variable of the notebook. Assign it to one, and export that")

    module = ExportedModule(origin, names or _names_of_code(origin), all_setups=not names)
    missing = [f"  {name}: {why}" for name, why in module.missing.items()]
    if not module.reached:
        raise UsageError("nothing is portable yet: put %%portable on the first line of a cell, and run it")
    if names and all(name in module.missing for name in names):
        raise UsageError("\n".join(["nothing was written, as these cannot be exported:", *missing]))

    text, values = module.files()
    imported = set(re.findall(r"(?m)^\s*(?:from|import)\s+(\w+)", text)) & sys.modules.keys()
    packages = module.pickler.packages | imported
    if path.stem in packages | sys.stdlib_module_names:
        raise UsageError(f"{path.name} would hide the module `{path.stem}` from Python. Choose another name")
    beside = path.with_suffix(".values.pickle")
    _write({path: text.encode()} | ({beside: values} if values else {}), replace="--force" in words)

    count = sum(1 for each in module.written if getattr(each, "parts", True))
    report = [f"Wrote {count} definition{'' if count == 1 else 's'} to {path}."]
    if module.saved:
        report.append(f"{beside.name} must stay beside it, and holds: {', '.join(dict.fromkeys(module.saved))}.")
    if others := sorted(packages - sys.stdlib_module_names):
        report.append(f"It needs {', '.join(others)}.")
    if own := list(filter(is_local_module, others)):
        report.append(f"It imports your own code, which must go with it: {', '.join(own)}.")
    if missing:
        report += ["These are missing from it:", *missing]
    report += _differences(module)
    if settings := dict.fromkeys(_settings_left_behind(origin, packages, text)):
        report.append("The notebook set these and the module does not, so its results may differ:")
        report += [f"  {setting}" for setting in settings]
        report.append("Set them where you use the module, or in a `%%portable --setup` cell before you export.")
    return "\n".join([*report, _try_importing(module, path)])


def _names_of_code(origin: Origin) -> list[str]:
    """List what an export without names takes: definitions, and the lambdas and wrappers that portable cells bound."""
    names = []
    for name, value in list(origin.namespace.items()):
        if not is_name(name) or not name.strip("_0123456789") or origin.is_imported(name, value):
            continue  # IPython keeps the cells' results under `_` and `_1`
        definition = registry.definition_of(value)
        if definition.owner is origin if definition else name in origin.portable_names and _wraps_code(value):
            names.append(name)
    return names


def _wraps_code(value: object) -> bool:
    """True for a lambda, a `partial` or an `np.vectorize`. A callable object such as a fitted model is data."""
    if isinstance(value, FunctionType | functools.partial):
        return True
    is_librarys = callable(value) and not isinstance(value, type) and not registry.is_portable(type(value))
    return is_librarys and any(map(parts.is_notebook_function, parts.own_variables(value).values()))


def _write(files: dict[Path, bytes], *, replace: bool) -> None:
    """Write every file in full before any takes its name, so that a full disk cannot lose an older export."""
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


def _differences(module: ExportedModule) -> Iterator[str]:
    """Name what the module does without, and what its copies lack, as NB304 and NB312 do for a worker's."""
    usages, origin = [statement.usage for statement in module.statements.values()], module.needs.origin
    if module.needs.magics:
        yield "Only IPython can run these lines of a set-up cell, so they are left out:"
        yield from (f"  {magic}" for magic in module.needs.magics)
    if unused := [setup.cell for setup in origin.setups if setup not in module.statements]:
        yield f"The set-up cell {', '.join(unused)} is left out, as nothing here uses a name from it."
    if any(usage.computes_names for usage in usages):
        yield "Some code uses `eval` or `globals()`. Add any variable that it finds in that way to the command."
    for need in module.written:
        if isinstance(need, Definition) and (changed := inspection.frozen_changes(need.obj)):
            yield f"numba compiled `{need.name}` before {', '.join(changed)} changed, so the module's may differ."

    copied = {name: value for name, value in module.variables.items() if not origin.setups.owns(name)}
    for first, second in itertools.combinations([name for name in copied if arrays.is_array(copied[name])], 2):
        if copied[first] is not copied[second] and overlap(copied[first], copied[second]):
            yield f"`{first}` and `{second}` share memory only in the notebook. That matters if your code changes one."
    for name, value in copied.items():
        for attribute in sorted(left_out_of_pickle(value)):
            if any(attribute in usage.attributes for usage in usages):
                yield f"`{name}.{attribute}` is left out, as a pickle loses it. Keep it in a variable of its own."


def _settings_left_behind(origin: Origin, packages: set[str], text: str) -> Iterator[str]:
    """Name what cells set in the packages that the module uses; never the values, which may be passwords.

    The module does not set them itself, since importing it would then change its user's own program.
    """
    cells = (Cell(source, None, None).tree for source in origin.namespace.get("_ih", ()))
    for node in (node for cell in cells for node in outside_functions(cell)):
        match node:
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):  # `taxes.RATE = 5`
                setting, suffix = ast.unparse(node), ""
            case ast.Expr(ast.Call(ast.Attribute(attr=name) | ast.Name(name) as function)) if name.startswith("set"):
                setting, suffix = ast.unparse(function), "(...)"  # `pd.set_option(...)`
            case _:
                continue
        # It is reported if the module uses its package, or names its environment variable, and does not set it too.
        root = first_name(node.value if isinstance(node, ast.Expr) else node)
        owner = origin.namespace.get(root)
        home = owner.__name__ if isinstance(owner, ModuleType) else (origin.import_source(root, owner) or [""])[0]
        variable = re.search(r"environ\[.(\w+).\]", setting)
        is_relevant = variable[1] in text if variable else home.partition(".")[0] in packages
        is_set_there = re.search(re.escape(setting) + (r"\(" if suffix else r"\s*=(?!=)"), text.replace('"', "'"))
        if is_relevant and not is_set_there:
            yield setting + suffix


def _try_importing(module: ExportedModule, path: Path) -> str:
    """Import the module in a new process that cannot import nbsafe, and say how that went."""
    if any(setup in module.written for setup in module.needs.origin.setups):
        return "Importing it runs a set-up cell, so that has not been tried."
    # No bytecode: its timestamp counts whole seconds, so it could pass for that of the next export.
    command = [sys.executable, "-B", "-X", "utf8", "-c", _IMPORT_WITHOUT_NBSAFE, path.stem, path.parent, *sys.path]
    variables = {**os.environ, "PYTHON_COLORS": "0"}  # ipykernel asks for colours, which would end up in the report
    try:
        done = subprocess.run(
            list(map(str, command)), input=b"", env=variables, capture_output=True, timeout=_SECONDS_TO_IMPORT
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"Importing it without nbsafe could not be tried ({type(error).__name__})."
    if done.returncode == 0:
        return "It imports without nbsafe."
    lines = done.stderr.decode(errors="replace").splitlines()  # an error's own line is the last that is not indented
    problem = [line for line in lines if line[:1].strip()] or [f"it ended with code {done.returncode}"]
    return f"But importing it without nbsafe fails:\n  {problem[-1]}"
