"""Finds what a file names in a generated module, in any process that does not have it in `__main__`.

One file in the store answers to two module names:

    nbsafe.cells.model_0123           the opener's own definition of a name if it has one, or else the saved one
    nbsafe.cells.model_0123__saved    the module itself, whose source runs at its import

A variable that the save left out is not in the module. Using it raises an error that names it.

A file from protocol 4 on asks for the first name only if the opener's `__main__` lacks the definition. The empty module
that `nbsafe/cells` makes for that name calls `find`, which imports the second. `run_saved_module` fills that.

Below protocol 4 a file can hold only the name of the cell's own generated module, which is the same whatever the
constants were. So each save adds a line to a small file in the store, to say which saved module that name meant.
"""

from __future__ import annotations
import __future__

import ast
import builtins
import hashlib
import importlib
import linecache
import operator
import re
import sys
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from nbsafe.definitions import modules, registry, store
from nbsafe.definitions.module_names import AS_SAVED, PACKAGE
from nbsafe.definitions.parts import force_attribute, is_instance
from nbsafe.definitions.source.inputs import names_read_at_once
from nbsafe.definitions.source.statements import bound_names
from nbsafe.definitions.source.text import quietly, split_lines
from nbsafe.entry_points import entry_point
from nbsafe.errors import NotPortableError
from nbsafe.graphs import reachable
from nbsafe.hooks.state import InheritedState
from nbsafe.on_load import OnLoad
from nbsafe.saved import old_formats
from nbsafe.snapshot.pickling import references
from nbsafe.snapshot.placeholder import Placeholder
from nbsafe.snapshot.receiving.process import Receiving

_ADVICE = "Run the notebook's cells before you open the file, or write a whole module with `%portable export`."


class _Sources(InheritedState):
    """The text of the saved modules that this process has opened. A `SavedTag` passes it on to workers."""

    def __init__(self) -> None:
        self.by_file: dict[str, bytes] = {}  # read from the store, or sent by the process that read them


def reduce_choice(name: str, module: str) -> tuple[Any, ...]:
    """Give a call that picks `"__main__"` if the opener has the name there, and else `module`. It needs no nbsafe.

    As the file is opened, it does this:

        (module, "__main__")[hasattr(importlib.import_module("__main__"), name)]
    """
    has_own = OnLoad(hasattr, OnLoad(importlib.import_module, "__main__"), name)
    return operator.getitem, ((module, "__main__"), has_own)


@entry_point
def globals_for(cell: str, module: str) -> dict[str, Any]:
    """Give a saved lambda the notebook's globals if its cell has run here, or else those of its saved module."""
    if registry.origins and cell in map(digest_of_cell, list(registry.Registry.here().files)):
        return next(iter(registry.origins.values())).namespace
    Receiving.here().prepare()  # so that a script can save it again
    return vars(importlib.import_module(module + AS_SAVED))


def digest_of_cell(filename: str) -> str:
    """Give a digest of a cell's text, which is the same in any kernel. Without the text, the file's name is used."""
    return hashlib.sha256("".join(linecache.getlines(filename) or filename).encode(errors="replace")).hexdigest()[:16]


@entry_point
def left_out(label: str, is_class: bool = False) -> Placeholder:
    """Called by a saved module, for each value that it does not hold."""
    why = "its cell is not portable" if is_class else "it is no constant that a cell spells out"
    return Placeholder(f"`{label}` was not saved, as {why}. {_ADVICE}")


def add_meaning(module: str, name: str, saved: str) -> None:
    """Record that a file which holds this generated module and name may mean that saved module."""
    path = store.private_folder(store.SAVED) / store.filename_for(module, name, ".txt")
    if saved not in _meanings(module, name):
        with open(path, "a", encoding="ascii", opener=store.open_privately) as file:
            file.write(saved + "\n")


def _meanings(module: str, name: str) -> set[str]:
    """Read the saved modules that `add_meaning` has recorded for this name. With two, a file cannot say which."""
    path = store.private_folder(store.SAVED, create=False) / store.filename_for(module, name, ".txt")
    return set(path.read_text(encoding="ascii").split()) if path.is_file() else set()


def find(module: str, name: str, *, is_imported: bool, is_first: bool) -> object:
    """Find a name that a generated module does not have among this process's definitions.

    The first of these that applies is the answer:

    1. What nbsafe 0.1 or 0.2 left in the store for the name.
    2. This process's own function or class of that name.
    3. An error, if the file holds only the name and that has stood for several saved modules.
    4. The saved module's object, for which that module's source is run.

    `pickle.whichmodule` and others ask every module for names that it may not have. So an error other than
    `AttributeError` is raised only for a name that the module offers, or for the first that is asked after its import.
    """
    try:
        if found := old_formats.find_stored(module, name):
            return found[0]
        meanings, source = _meanings(module, name), _source_of(module) if is_imported else None
    except OSError:
        if is_first and own_definition(name) is None:
            raise
        meanings, source = set(), None
    is_offered = bool(meanings) or (source is not None and re.search(rf"\b{re.escape(name)}\b", source.decode()))
    is_missing = is_imported and source is None
    # An alias stands for an object that had lost its name, and only an older class may open as the present one.
    is_alias = "__" in module and not meanings
    own = own_definition(name) if is_offered or is_missing else None
    if own is not None and (not is_alias or is_instance(own, type)):
        return own
    if len(meanings) > 1:
        raise NotPortableError(
            f"this file holds only the name `{name}`, which was saved with different constants at different times. "
            "Run its cell before you open the file. From protocol 4, as in `pickle.dump(obj, file, 4)`, each file "
            "keeps its own."
        )
    if (is_missing and is_first) or (is_offered and not is_alias):
        saved = importlib.import_module((meanings.pop() if meanings else module) + AS_SAVED)
        return saved.__builtins__[name] if name in saved.__builtins__.failures else getattr(saved, name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def own_definition(name: str) -> object | None:
    """Find the function or class that this process's notebook or script has defined under that name.

    Failing that, one that it has received as a worker will do. None if there is neither.
    """
    found = getattr(sys.modules.get("__main__"), name, None)
    if registry.is_portable(found) or getattr(found, "__module__", None) in ("__main__", "__mp_main__"):
        return found
    return modules.received_object(name)


def _source_of(module: str) -> bytes | None:
    """Read a saved module, or else the module that a portable cell gets, which has no constants. None if neither."""
    filename, known = modules.module_filename(module), _Sources.here().by_file
    for folder in (store.SAVED, store.MODULES):
        if filename not in known and (source := store.read_checked(folder, filename)) is not None:
            known[filename] = source
    return known.get(filename)


def run_saved_module(module: ModuleType) -> None:
    """Run a module's source a statement at a time, so that one which fails costs only the names that it binds.

    Those names end up unbound, as do the values that the save left out. Code that uses one gets the reason from
    `_Builtins`. Raises `ModuleNotFoundError` if the store has no such module.
    """
    name, namespace = module.__name__, vars(module)
    if (source := _source_of(name)) is None:
        raise ModuleNotFoundError(
            f"No module named {name.removesuffix(AS_SAVED)!r} in nbsafe's store, {store.store_path()}. It holds what a "
            "%%portable cell defined. Run that cell before you open the file, or set NBSAFE_DIR to a copy of the "
            "store from the machine where the file was saved.",
            name=name,
        )
    text = "\n" + source.decode()  # in place of the checksum's line
    path = namespace["__file__"] = str(store.folder_path(store.SAVED) / modules.module_filename(name))
    linecache.cache[path] = (0, None, split_lines(text), path)
    registry.add_portable_file(path)  # its lambdas can then be sent, and its tags learn what they are pickled for
    fallback = namespace["__builtins__"] = _Builtins()
    failures = fallback.failures
    flags = 0
    with quietly():
        for statement in ast.parse(text, path).body:
            code = compile(ast.Module([statement], []), path, "exec", flags, dont_inherit=True)
            flags |= code.co_flags & __future__.annotations.compiler_flag
            for bound in bound_names(statement):
                failures.pop(bound, None)
            try:
                exec(code, namespace)
            except Exception as error:
                failures.update(dict.fromkeys(_spoiled_by(statement, namespace), error))
    # Take out the placeholders, and tag the module's own functions and classes so that they can go to workers.
    for variable, value in list(namespace.items()):
        if type(value) is Placeholder:  # unbound is safer: `if value is None` would pass a placeholder by
            failures[variable] = NotPortableError(value._problem)
        elif is_instance(value, FunctionType | type) and (value.__module__, value.__qualname__) == (name, variable):
            tag = SavedTag(name)
            tag.name = variable
            force_attribute(value, "__module__", tag)
    for variable in failures:
        namespace.pop(variable, None)
        fallback.pop(variable, None)


def _spoiled_by(statement: ast.stmt, namespace: dict[str, Any]) -> list[str]:
    """List the names that a failed statement would have bound, changed or registered on.

    If `Model.scale = ...` fails, `Model` is spoiled: it would work, but not as it did in the notebook.
    """
    bound, module = bound_names(statement), namespace["__name__"]
    read = [name for name in names_read_at_once([statement]) if type(namespace.get(name)) is not Placeholder]
    own = [name for name in read if getattr(namespace.get(name), "__module__", None) == module]
    return [*bound, *(name for name in own if not bound or hasattr(namespace[name], "register"))]


class _Builtins(dict[str, Any]):
    """A saved module's builtins. Python looks here for a global that the module lacks, so this can say why it does."""

    def __init__(self) -> None:
        super().__init__(vars(builtins))
        self.failures: dict[str, Exception] = {}  # by name

    def __missing__(self, name: str) -> NoReturn:
        """Raise the error that says why the module lacks this name: it was not saved, or its statement failed."""
        error = self.failures.get(name)
        if error is None:
            raise NameError(f"name {name!r} is not defined: it was not saved with this code. {_ADVICE}")
        is_named = isinstance(error, NotPortableError) and f"`{name}`" in str(error)
        raise NotPortableError(str(error) if is_named else f"`{name}` could not be made without its notebook: {error}")


class SavedTag(str):
    """The `__module__` of a saved module's function or class. It takes the source along to workers.

    A worker may have no access to the store. So where a pickle carries code, this string pickles as a call with the
    text of its module, and of those that it imports. In a file it is the usual choice of `reduce_choice`.
    """

    name = ""  # of the function or class

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        if not references.carries_code():
            return reduce_choice(self.name, self.removesuffix(AS_SAVED))
        sources = _Sources.here().by_file

        def imported_by(filename: str) -> list[str]:
            """List the files of the saved modules that this one imports."""
            names = re.findall(rf"(?m)^from ({re.escape(PACKAGE)}\.\w+) ", sources.get(filename, b"").decode())
            return list(map(modules.module_filename, names))

        files = reachable([modules.module_filename(self)], imported_by)
        return receive_saved_module, (str(self), {each: sources[each] for each in files if each in sources})


@entry_point
def receive_saved_module(module: str, sources: dict[str, bytes]) -> str:
    """Keep the sources that a `SavedTag` brought, and give the name of the module that pickle is about to import."""
    _Sources.here().by_file.update(sources)
    return module
