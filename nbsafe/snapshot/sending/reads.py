"""Decides which globals and modules must go along with some code, as the sender builds a snapshot.

Mostly they are the names in its bytecode. The rest of this file is for code that reaches further: through strings,
through `globals()` or its own module, or into the submodules and containers of what it imported.

    The code                                What goes along too
    eval("a + b")                           `a` and `b`, and every cheap global (see `_is_cheap`)
    globals()[f"x{n}"]                      `x1`, `x2` and so on, every cheap global, and those sent before
    frame.query("x > @limit")               `limit`
    smf.ols("y ~ scale(x)", frame)          `scale`
    sys.modules[__name__]                   the globals that the code mentions, and every cheap one
    xml.dom.minidom                         a call that imports those submodules
    settings.RATES                          the kernel's changes to that dict, if `settings` is the user's module

A pickle that may be saved gets fewer of these guesses, since it should not hold values that its code never names.
"""

from __future__ import annotations

import builtins
import sys
from collections.abc import Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any, Protocol

from nbsafe.definitions import registry
from nbsafe.definitions.parts import ABSENT, ATOMS, import_name_of, is_instance
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source import strings
from nbsafe.definitions.source.bytecode import Usage
from nbsafe.snapshot.files.large import LARGE
from nbsafe.snapshot.pickling import loading
from nbsafe.snapshot.pickling.layouts import is_imported
from nbsafe.snapshot.pickling.states import Reader
from nbsafe.snapshot.pickling.values import Dump
from nbsafe.snapshot.records import CONTEXT, GLOBAL, PLAIN
from nbsafe.snapshot.sending.imported import Container, is_local_module
from nbsafe.snapshot.sending.origin import Origin
from nbsafe.snapshot.sending.watch import Watch

Root = Definition | Container | str  # a string is the key of a global, or of a node that has been taken already
IMPORT = CONTEXT + "import "
_FORMULA_PACKAGES = ("statsmodels", "patsy", "formulaic", "formulae")
_FORMULA_MODULES = ("statsmodels.formula", "patsy", "formulaic")
_FORMULA_ATTRIBUTES = frozenset({"from_formula", "formula", "dmatrix", "dmatrices", "model_matrix"})


class Building(Protocol):
    """What the parts of the snapshot's builder need of it."""

    origin: Origin
    delivery: str
    reader: Reader
    watch: Watch

    def reader_for(self, delivery: str) -> Reader: ...

    def key_of(self, root: Root) -> str: ...

    def serial_of(self, definition: Definition) -> int: ...

    def names_sent_before(self) -> list[str]: ...

    def meet(self, roots: Iterable[Root]) -> list[str]: ...

    def take(
        self, key: str, what: str, value: object, definition: Definition | None = None, slot: Any = None
    ) -> None: ...

    def context(self, key: str, function: object, *arguments: object) -> str: ...

    def reached_by(self, dump: Dump) -> tuple[str, ...]: ...


def unique(keys: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(keys))


def roots_read_by(usage: Usage, builder: Building) -> list[Root]:
    """Return all that functions with this usage may look up when they are called.

    A name that the notebook lacks may be among them. Its node then tells a worker that there is no such global.
    """
    origin, is_for_worker = builder.origin, builder.delivery != PLAIN
    # First the names in the bytecode, and those in strings that something may evaluate. A string may be a constant of
    # the code's, or be in a global that it reads.
    names = list(usage.spelled)
    values = [builder.watch.read_global(name) for name in names]
    texts = [*usage.strings, *(text for value in values for text in strings.texts_in(value))]
    # The notebook may have a function of its own that is called `eval`.
    evaluators = strings.EVALUATORS.intersection(usage.spelled)
    evaluates = any(origin.namespace.get(name, vars(builtins)[name]) is vars(builtins)[name] for name in evaluators)
    has_formula = any(map(strings.is_a_formula, texts))
    calls_formula_library = _calls_formula_library(usage, values)
    is_given_formula = calls_formula_library and not has_formula
    expressions = (
        calls_formula_library or (has_formula and _has_formula_library(usage)) or _evaluates_arrays(usage, values)
    )
    names += strings.names_in(texts, evaluated=evaluates, expressions=expressions, queries=usage.runs_queries)
    # Then what the code may reach inside the modules among those.
    roots: list[Root] = []
    for value in map(builder.watch.read_global, unique(names)):
        if is_instance(value, ModuleType):
            roots += submodules_of(value, usage.attributes, builder)
            roots += _containers_in(value, usage.attributes, builder)
    if is_for_worker:
        # A query or formula may come as an argument, so the names in all those that the cells spell out go along.
        names += sorted(origin.names_in_queries) if usage.runs_queries and "pandas" in sys.modules else []
        names += sorted(origin.names_in_formulas) if is_given_formula else []
        roots += _kept_by_packages(usage, values, origin)

    reads_own_module = any(map(strings.entry_point_in, texts)) or _reads_own_module(usage, values)
    if evaluates or is_given_formula or reads_own_module:
        # There is no telling which name it will want, so whatever is cheap goes along.
        builder.watch.add_table(origin.namespace)
        names += [name for name, value in list(origin.namespace.items()) if _is_cheap(name, value, is_for_worker)]
    if evaluates and "globals" in usage.spelled:
        names += [name for name in list(origin.namespace) if _is_spelled_in_part(name, usage.strings)]
        names += builder.names_sent_before()  # or a warm worker would answer with an old value
    if reads_own_module:
        mentioned = usage.attributes.union(usage.strings)
        names += sorted(name for name in mentioned if name in origin.namespace and not name.startswith("__"))
        if is_for_worker:
            roots.append(builder.context(CONTEXT + "main", loading.show_as_main))
    return [*(_global(name, builder) for name in unique(names)), *roots]


def _has_formula_library(usage: Usage) -> bool:
    """Whether the kernel has imported one, or the code does so itself."""
    is_imported = not sys.modules.keys().isdisjoint(_FORMULA_PACKAGES)
    return is_imported or any(name.startswith(_FORMULA_PACKAGES) for name in usage.attributes)


def _calls_formula_library(usage: Usage, values: list[object]) -> bool:
    """Whether the code calls something that looks up a formula's names in its caller's globals."""
    if not _has_formula_library(usage):
        return False
    homes = [*_module_names(values), *(each.__module__ for each in values if type(each) is FunctionType)]
    # statsmodels' `ols` is the bound method `OLS.from_formula`.
    methods = [getattr(each, "__name__", "") for each in values if type(each) is MethodType]
    is_named = not _FORMULA_ATTRIBUTES.isdisjoint([*methods, *usage.attributes])
    return is_named or any(str(home).startswith(_FORMULA_MODULES) for home in homes)


def _evaluates_arrays(usage: Usage, values: list[object]) -> bool:
    """Whether it may call `pandas.eval("a + b")` or numexpr, which also look in their caller's globals."""
    modules = _module_names(values)
    return "numexpr" in modules or ("pandas" in modules and usage.runs_queries and "eval" in usage.attributes)


def _module_names(values: list[object]) -> list[str | None]:
    return [import_name_of(value) for value in values if is_instance(value, ModuleType)]


def _global(name: str, builder: Building) -> str:
    """A global's key. For a `lazy import` that has not been used yet, workers repeat the statement."""
    if call := builder.origin.lazy_import(name, builder.watch.read_global(name)):
        return builder.context(GLOBAL + name, *call)
    return GLOBAL + name


def _containers_in(module: ModuleType, attributes: frozenset[str], builder: Building) -> list[Container]:
    """Those that code reaches as in `settings.RATES`. A library's own tables are not the user's, and are left to it."""
    if builder.delivery == PLAIN or not is_local_module(import_name_of(module) or ""):
        return []
    found = (builder.origin.imports.containers.get(id(vars(module).get(name))) for name in sorted(attributes))
    return list(filter(None, found))


def _kept_by_packages(usage: Usage, values: list[object], origin: Origin) -> list[Root]:
    """What decorators have registered with the packages that the code uses. See `recording/kept_entries.py`."""
    kept = origin.imports.with_package
    if not kept:
        return []
    modules = [
        import_name_of(each) if is_instance(each, ModuleType) else getattr(each, "__module__", "") for each in values
    ]
    imported_by_the_code = usage.attributes & sys.modules.keys()
    used = {str(module).partition(".")[0] for module in modules} | imported_by_the_code
    uses_local = any(map(is_local_module, used))  # one of the user's own modules may use any other
    packages = [package for package in kept if package in used or (uses_local and is_local_module(package))]
    return [root for package in packages for root in kept[package].values()]


def _reads_own_module(usage: Usage, values: list[object]) -> bool:
    """Whether the code gets at the notebook as a module, as in `sys.modules[__name__]` and `import __main__`."""
    main = sys.modules.get("__main__", ABSENT)
    if "__main__" in usage.attributes or any(value is main for value in values):
        return True
    names_it = "__name__" in usage.attributes or "__main__" in usage.strings
    return names_it and not usage.attributes.isdisjoint(("modules", "import_module"))


def _is_cheap(name: object, value: object, is_for_worker: bool) -> bool:
    """Whether a global may go along on the chance that it is wanted: a definition, a module or a small constant."""
    if type(name) is not str:
        return False
    is_small = (type(value) in ATOMS or is_imported(value)) and sys.getsizeof(value) < LARGE
    return registry.is_portable(value) or (is_for_worker and is_small and not name.startswith("_"))


def _is_spelled_in_part(name: object, texts: tuple[str, ...]) -> bool:
    """As `x3` is in `globals()[f"x{n}"]`, and `left_rows` in `globals()[side + "_rows"]`."""
    if type(name) is not str or name.startswith("_"):
        return False
    underscores = [place for place, letter in enumerate(name) if letter == "_"]
    prefixes = [name.rstrip("0123456789"), *(name[: place + 1] for place in underscores)]
    suffixes = [name[place:] for place in underscores]
    return any(piece in texts for piece in (*prefixes, *suffixes) if piece != "_")


def submodules_of(module: ModuleType, attributes: frozenset[str], builder: Building) -> list[str]:
    """Has workers import the submodules that the code may reach, as `import xml` alone does not give `xml.dom`."""
    package = import_name_of(module) or ""
    names = {name for name in builder.origin.imports.submodules if name.startswith(package + ".")}
    parents = [package] if "__path__" in vars(module) else []
    for parent in parents:  # the list grows as it is read
        children = [name for attribute in attributes if (name := f"{parent}.{attribute}") in sys.modules]
        names.update(children)
        parents += children
    return [builder.context(IMPORT + name, loading.import_if_possible, name) for name in sorted(names)]
