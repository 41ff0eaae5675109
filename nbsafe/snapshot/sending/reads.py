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
    joblib.load(path)                       each definition that a file may name, which would else open as it was saved

A pickle that may be saved gets fewer of these guesses, since it should not hold values that its code never names.
"""

from __future__ import annotations

import builtins
import re
import sys
from types import MethodType, ModuleType
from typing import Any, NamedTuple

from nbsafe.definitions import registry, store
from nbsafe.definitions.module_names import readable_stem
from nbsafe.definitions.parts import ABSENT, ATOMS, import_name_of, is_code, is_instance
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source import strings
from nbsafe.definitions.source.bytecode import Usage
from nbsafe.on_load import OnLoad
from nbsafe.snapshot.files.large import LARGE
from nbsafe.snapshot.pickling import loading
from nbsafe.snapshot.pickling.layouts import is_imported
from nbsafe.snapshot.records import CONTEXT, GLOBAL
from nbsafe.snapshot.sending.changes import Watch
from nbsafe.snapshot.sending.imported import Container, is_local_module
from nbsafe.snapshot.sending.origin import Origin


class Context(NamedTuple):
    """A call that a worker makes as it loads a snapshot, and makes again when its arguments change."""

    key: str
    call: OnLoad


Root = Definition | Container | Context | str  # a string is the key of a global, or of a node that has been made
IMPORT = CONTEXT + "import "
_FORMULA_PACKAGES = ("statsmodels", "patsy", "formulaic", "formulae")
_FORMULA_MODULES = ("statsmodels.formula", "patsy", "formulaic")
_FORMULA_ATTRIBUTES = frozenset({"from_formula", "formula", "dmatrix", "dmatrices", "model_matrix"})
_PICKLING_PACKAGES = frozenset({"_pickle", "cloudpickle", "dill", "joblib", "pickle"})


def roots_read_by(usage: Usage, watch: Watch, *, is_for_worker: bool) -> list[Root]:
    """Return all that functions with this usage may look up when they are called.

    A name that the notebook lacks may be among them. Its node then tells a worker that there is no such global.
    """
    origin, attributes = watch.origin, usage.attributes
    values: list[Any] = [watch.read_global(name) for name in usage.spelled]
    modules = set(map(_module_of, values))

    # Does the code have some string evaluated? That may be a constant of its own, or be in a global that it reads.
    texts = [*usage.strings, *(text for value in values for text in strings.texts_in(value))]
    evaluators = strings.EVALUATORS.intersection(usage.spelled)  # the notebook may have an `eval` of its own
    evaluates = any(origin.namespace.get(name, vars(builtins)[name]) is vars(builtins)[name] for name in evaluators)
    imported = [*filter(sys.modules.__contains__, _FORMULA_PACKAGES), *attributes]  # by the kernel, or by the code
    has_library = any(name.startswith(_FORMULA_PACKAGES) for name in imported)
    has_formula = has_library and any(map(strings.is_a_formula, texts))
    takes_formula = has_library and _calls_formula_library(attributes, values, modules)
    # `pandas.eval("a + b")` and numexpr look in their caller's globals too.
    evaluates_arrays = "numexpr" in modules or ("pandas" in modules and usage.runs_queries and "eval" in attributes)
    expressions = has_formula or takes_formula or evaluates_arrays
    in_texts = strings.names_in(texts, evaluated=evaluates, expressions=expressions, queries=usage.runs_queries)
    names = [*usage.spelled, *in_texts]

    # What may it reach inside the modules that it names? A library's own tables are not the user's, and are left to it.
    roots: list[Root] = []
    for module in [value for value in map(watch.read_global, dict.fromkeys(names)) if is_instance(value, ModuleType)]:
        roots += submodules_of(module, attributes, origin)
        if is_for_worker and is_local_module(_module_of(module)):
            variables = map(vars(module).get, sorted(attributes))
            roots += filter(None, map(origin.imports.containers.get, map(id, variables)))

    has_gap = any("~" in text and text.rstrip().endswith(("~", "+")) for text in usage.strings)  # "y ~ " + term
    is_given_formula = takes_formula and (has_gap or not has_formula)
    if is_for_worker:
        # A query or formula may come as an argument, so the names in all those that the cells spell out go along.
        names += sorted(origin.names_in_queries) if usage.runs_queries and "pandas" in sys.modules else []
        names += sorted(origin.names_in_formulas) if is_given_formula else []
        roots += origin.imports.kept_by(modules | (attributes & sys.modules.keys()))
        names += _names_that_files_hold(origin) if _opens_pickles(usage, modules) else []

    # Does it compute a name? Then there is no telling which it will want, so whatever is cheap goes along.
    reads_own_module = any(map(strings.entry_point_in, texts)) or _reads_own_module(usage, values)
    if evaluates or is_given_formula or reads_own_module:
        watch.add_table(origin.namespace)
        namespace = {name: value for name, value in origin.namespace.copy().items() if type(name) is str}
        names += [name for name, value in namespace.items() if _is_cheap(name, value, is_for_worker)]
        if evaluates and "globals" in usage.spelled:
            names += [name for name in namespace if _is_spelled_in_part(name, usage.strings)]
            # A warm worker would answer with an old value of whatever it has been sent before.
            roots += [key for key in sorted(origin.read_keys) if is_for_worker and key.startswith(GLOBAL)]
        if reads_own_module:
            mentioned = attributes.union(usage.strings).intersection(namespace)
            names += sorted(name for name in mentioned if not name.startswith("__"))
            roots += [Context(CONTEXT + "main", OnLoad(loading.show_as_main))] if is_for_worker else []
    return [*(GLOBAL + name for name in names), *roots]


def _module_of(value: Any) -> str:
    """Give the name of a module; or of the one that a function or class comes from, or else the value's class."""
    if is_instance(value, ModuleType):
        return import_name_of(value) or ""
    return str(getattr(value if is_code(value) or type(value) is MethodType else type(value), "__module__", ""))


def _calls_formula_library(attributes: frozenset[str], values: list[Any], modules: set[str]) -> bool:
    """Whether the code calls something that looks up a formula's names in its caller's globals."""
    # statsmodels' `ols` is the bound method `OLS.from_formula`.
    methods = [getattr(each, "__name__", "") for each in values if type(each) is MethodType]
    is_named = not _FORMULA_ATTRIBUTES.isdisjoint([*methods, *attributes])
    return is_named or any(module.startswith(_FORMULA_MODULES) for module in modules)


def _opens_pickles(usage: Usage, modules: set[str]) -> bool:
    """Whether the code may load a pickle: through a library that writes them, or through one of the user's modules."""
    words = {*usage.attributes, *usage.strings, *(module.partition(".")[0] for module in modules)}
    if not words.isdisjoint(("read_pickle", "allow_pickle", "shelve")):
        return True
    if not usage.attributes.isdisjoint(("load", "loads")) and not _PICKLING_PACKAGES.isdisjoint(words):
        return True
    return any(re.search("load|read|open", name) for name in usage.attributes) and any(map(is_local_module, modules))


def _names_that_files_hold(origin: Origin) -> list[str]:
    """Name the notebook's definitions for which the store has a saved module, from this run or an earlier one."""
    stems = {path.name.rpartition("_")[0] for path in store.folder_path(store.SAVED).glob("*.py")}
    named = (name for name, value in origin.namespace.copy().items() if registry.definition_of(value))
    return [name for name in named if readable_stem(name) in stems]


def _reads_own_module(usage: Usage, values: list[object]) -> bool:
    """Whether the code gets at the notebook as a module, as in `sys.modules[__name__]` and `import __main__`."""
    if "__main__" in usage.attributes or any(value is sys.modules.get("__main__", ABSENT) for value in values):
        return True
    names_it = "__name__" in usage.attributes or "__main__" in usage.strings
    return names_it and not usage.attributes.isdisjoint(("modules", "import_module"))


def _is_cheap(name: str, value: object, is_for_worker: bool) -> bool:
    """Whether a global may go along on the chance that it is wanted: a definition, a module or a small constant."""
    is_small = (type(value) in ATOMS or is_imported(value)) and sys.getsizeof(value) < LARGE
    return registry.is_portable(value) or (is_for_worker and is_small and not name.startswith("_"))


def _is_spelled_in_part(name: str, texts: tuple[str, ...]) -> bool:
    """As `x3` is in `globals()[f"x{n}"]`, and `left_rows` in `globals()[side + "_rows"]`."""
    starts = tuple(text for text in texts if text.endswith("_") and text != "_")
    ends = tuple(text for text in texts if text.startswith("_") and text != "_")
    is_spelled = name.rstrip("0123456789") in texts or name.startswith(starts) or name.endswith(ends)
    return is_spelled and not name.startswith("_")


def submodules_of(module: Any, attributes: frozenset[str], origin: Origin) -> list[Context]:
    """Have workers import the submodules that the code may reach, as `import xml` alone does not give `xml.dom`."""
    package = import_name_of(module) or ""
    names = {name for name in origin.imports.submodules if name.startswith(package + ".")}
    parents = [package] if "__path__" in vars(module) else []
    for parent in parents:  # the list grows as it is read
        parents += [name for attribute in attributes if (name := f"{parent}.{attribute}") in sys.modules]
    return [Context(IMPORT + name, OnLoad(loading.import_if_possible, name)) for name in sorted({*names, *parents[1:]})]
