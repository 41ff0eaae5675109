"""Which globals and modules must go with some code, given the names that it uses."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any, Protocol

from nbsafe.definitions import registry
from nbsafe.definitions.parts import ABSENT, ATOMS, is_instance
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.bytecode import Usage, is_a_formula, names_in_text, points_into_main, texts_in
from nbsafe.snapshot.files.large import LARGE
from nbsafe.snapshot.pickling import loading
from nbsafe.snapshot.pickling.layouts import is_imported
from nbsafe.snapshot.pickling.values import Dump
from nbsafe.snapshot.records import CONTEXT, GLOBAL, PLAIN
from nbsafe.snapshot.sending.groups import ChangeCheck
from nbsafe.snapshot.sending.imported import Container, is_local_module
from nbsafe.snapshot.sending.origin import Origin
from nbsafe.snapshot.sending.texts import names_in_given_texts
from nbsafe.snapshot.sending.watch import Watch

Root = Definition | Container | str  # a string is the key of a global, or of a node that has been taken already
IMPORT = CONTEXT + "import "
_FORMULA_MODULES = ("statsmodels.formula", "patsy", "formulaic")
_FORMULA_ATTRIBUTES = frozenset({"from_formula", "formula"})


class Building(Protocol):
    """What the parts of the snapshot's builder need of it."""

    origin: Origin
    delivery: str
    moment: ChangeCheck
    watch: Watch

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
    names, roots = list(usage.reads), list[Root]()
    namespace, values = builder.origin.namespace, list(map(builder.watch.read_global, usage.reads))
    for value in values:
        if is_instance(value, ModuleType):
            roots += submodules_of(value, usage.attributes, builder)
            roots += _containers_in(value, usage.attributes, builder)
    texts, reads_formulas = [text for value in values for text in texts_in(value)], _reads_formulas(usage, values)
    for text in texts:
        names += names_in_text(text, usage.attributes, is_formula=reads_formulas and is_a_formula(text))
    is_given_formula = reads_formulas and not usage.has_formula and not any(map(is_a_formula, texts))
    names += names_in_given_texts(usage, is_given_formula=is_given_formula) if builder.delivery != PLAIN else []
    roots += _kept_by_packages(usage, values, builder.origin) if builder.delivery != PLAIN else []
    reads_own_module = _reads_own_module(usage, values) or any(map(points_into_main, texts))
    # Whatever is cheap, as there is no telling which name it will want.
    if usage.computes_names or reads_own_module or is_given_formula:
        builder.watch.add_table(namespace)
        names += [name for name, value in list(namespace.items()) if _may_be_wanted(name, value, builder.delivery)]
    if "globals" in usage.reads:
        names += [name for name in list(namespace) if _is_spelled_in_part(name, usage.texts)]
        names += builder.names_sent_before()  # or a warm worker would answer with an old value
    if reads_own_module:
        names += sorted(name for name in usage.attributes | usage.texts if name in namespace and name[:2] != "__")
        roots += [builder.context(CONTEXT + "main", loading.show_as_main)] if builder.delivery != PLAIN else []
    return [*(GLOBAL + name for name in names), *roots]


def _containers_in(module: ModuleType, attributes: frozenset[str], builder: Building) -> list[Container]:
    """As in `settings.RATES`. A library's own tables are not the user's to change, and are left to it."""
    if builder.delivery == PLAIN or not is_local_module(str(vars(module).get("__name__"))):
        return []
    found = (builder.origin.imports.containers.get(id(vars(module).get(name))) for name in sorted(attributes))
    return list(filter(None, found))


def _kept_by_packages(usage: Usage, values: list[object], origin: Origin) -> list[Root]:
    """One of the user's modules may use any other."""
    kept = origin.imports.with_package
    if not kept:
        return []
    modules = [
        vars(each).get("__name__") if is_instance(each, ModuleType) else getattr(each, "__module__", "")
        for each in values
    ]
    used = {str(module).partition(".")[0] for module in modules} | (usage.attributes & sys.modules.keys())
    uses_local = any(map(is_local_module, used))
    packages = [package for package in kept if package in used or (uses_local and is_local_module(package))]
    return [root for package in packages for root in kept[package].values()]


def _reads_formulas(usage: Usage, values: list[object]) -> bool:
    """The code calls a library that looks up the names of a formula in its caller's globals."""
    if sys.modules.keys().isdisjoint(("statsmodels", "patsy", "formulaic")):
        return False
    for value in values:
        home = vars(value).get("__name__") if is_instance(value, ModuleType) else None
        home = value.__module__ if type(value) is FunctionType else home
        is_readers_method = type(value) is MethodType and getattr(value, "__name__", "") in _FORMULA_ATTRIBUTES  # `ols`
        if is_readers_method or str(home).startswith(_FORMULA_MODULES):
            return True
    return "statsmodels" in sys.modules and not _FORMULA_ATTRIBUTES.isdisjoint(usage.attributes)


def _reads_own_module(usage: Usage, values: list[object]) -> bool:
    """As in `sys.modules[__name__]` and `import __main__`."""
    main = sys.modules.get("__main__", ABSENT)
    if "__main__" in usage.attributes or any(value is main for value in values):
        return True
    names_it = "__name__" in usage.attributes or "__main__" in usage.texts
    return names_it and not usage.attributes.isdisjoint(("modules", "import_module"))


def _may_be_wanted(name: object, value: object, delivery: str) -> bool:
    is_light = (type(value) in ATOMS or is_imported(value)) and sys.getsizeof(value) < LARGE and delivery != PLAIN
    return type(name) is str and (registry.is_portable(value) or (is_light and not name.startswith("_")))


def _is_spelled_in_part(name: object, texts: frozenset[str]) -> bool:
    """As `x3` is in `globals()[f"x{n}"]`, and `left_rows` in `globals()[side + "_rows"]`."""
    if type(name) is not str or name.startswith("_"):
        return False
    cuts = [place for place, letter in enumerate(name) if letter == "_"]
    pieces = {name.rstrip("0123456789"), *(name[: cut + 1] for cut in cuts), *(name[cut:] for cut in cuts)}
    return not texts.isdisjoint(pieces - {"_"})


def submodules_of(module: ModuleType, attributes: frozenset[str], builder: Building) -> list[str]:
    """Importing a package does not import the submodules that the kernel happens to have."""
    package = str(vars(module).get("__name__"))
    names = {name for name in builder.origin.imports.submodules if name.startswith(package + ".")}
    parents = [package] if "__path__" in vars(module) else []
    for parent in parents:
        children = [name for attribute in attributes if (name := f"{parent}.{attribute}") in sys.modules]
        names.update(children)
        parents += children
    return [builder.context(IMPORT + name, loading.import_if_possible, name) for name in sorted(names)]
