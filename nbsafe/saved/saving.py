"""What a pickle holds for a portable object when it is not for workers. It runs in the kernel, or in a task.

The pickle holds the object's name and a choice between two modules: `__main__`, if the opener has that name there, or
else a saved module, which is written to the store now. A saved module is named by a digest of its text, so two files
with different constants keep their own.

One file may name several definitions, and each is saved by itself. So that `model.kind is Kind.NET` holds after
opening, a class is written into one module only, and other modules import it. Functions are simply repeated.
Definitions that need each other, or that share a variable which some code changes, are written into the same module.
"""

from __future__ import annotations

import ast
import functools
import gc
import hashlib
import importlib
import os
import pickle
import re
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from types import FunctionType
from typing import Any

from nbsafe.definitions import modules, parts, registry, store
from nbsafe.definitions.module_names import AS_SAVED, PACKAGE, readable_stem
from nbsafe.definitions.parts import ABSENT
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.bytecode import Usage, usage_of
from nbsafe.definitions.source.effects import changes
from nbsafe.diagnostics import notices
from nbsafe.graphs import in_dependency_order, reachable
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.state import InheritedState
from nbsafe.hooks.weak import WeakKeys
from nbsafe.on_load import OnLoad
from nbsafe.saved import constants, opening
from nbsafe.saved.writer.expressions import Import, expression_of
from nbsafe.saved.writer.functions import FunctionSource
from nbsafe.saved.writer.module import ModuleWriter
from nbsafe.saved.writer.needs import ModuleNeeds, Need, Statement, ValueSource, attributes_of, usage_of_definition
from nbsafe.snapshot.pickling.functions import reduce_function
from nbsafe.snapshot.records import Path
from nbsafe.snapshot.sending.origin import Origin, origin_for

_HEADING = '"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""\n\n'
_RISK = "the file may open only where its cell has run"


def reduce_module(definition: Definition, path: Path) -> tuple[Any, ...]:
    """Give the call that tells an unpickler in which module to look for this part of the definition.

    It stands in the pickle where the module's name would. The saved module is written as a side effect. If pickle would
    refuse the object unmarked, this raises `PicklingError` too.
    """
    if not is_saved_by_name(definition, path):
        name = getattr(definition.parts[path], "__qualname__", definition.name)
        raise pickle.PicklingError(
            f"Can't pickle {definition.parts[path]!r}: it's not the same object as __main__.{name}. A file holds only "
            "that name. To save the object itself, use cloudpickle.dump."
        )
    return opening.reduce_choice(definition.name, saved_module(definition))


def is_saved_by_name(definition: Definition, path: Path) -> bool:
    """Whether a file can hold this part of a definition as a name alone.

    False where pickle would refuse the object unmarked: a function that has been replaced, or one inside a wrapper.
    An object of a class that has been edited since is allowed. It opens as one of the present class.
    """
    if path in definition.homes or modules.name_in_pickles(definition) != definition.name:
        return False
    is_class_still = definition.kind == "class" and parts.is_instance(definition.namespace.get(definition.name), type)
    return is_class_still or _has_its_name(definition)


def reduce_object(definition: Definition) -> tuple[Any, ...]:
    """Reduce an object that pickle does not save by name of its own accord, such as a ufunc, to a look-up by name.

    The module is chosen as in `reduce_module`.
    """
    choose, arguments = reduce_module(definition, ())
    return getattr, (OnLoad(importlib.import_module, OnLoad(choose, *arguments)), definition.name)


def reduce_nameless_function(function: FunctionType) -> tuple[Any, ...]:
    """Reduce a lambda or a local function to its code, its own variables, and a saved module for its globals."""
    cell, owner = opening.digest_of_cell(function.__code__.co_filename), registry.owner_of(function.__globals__)
    if owner is None:  # it came from a file
        module = function.__globals__["__name__"].removesuffix(AS_SAVED)
    else:
        origin = origin_for(owner)
        constants.catch_up(origin.session)
        module = _Save(origin, function.__globals__).write(usage_of(function.__code__).reads, "lambda")
    return reduce_function(function, OnLoad(opening.globals_for, cell, module), "<a saved function>")


def note_lookup(module: str, name: str, definition: Definition, path: Path) -> None:
    """Record which saved module a name stands for, in case the look-up is that of a pickler below protocol 4.

    Such a pickler writes the tag as plain text. Once a name has stood for two modules, no file that holds it can say
    which it meant: `opening` refuses to choose, and there is no more to record.
    """
    known = _Saves.here().names.setdefault((module, name), set())
    if len(known) > 1 or not is_saved_by_name(definition, path):
        return
    if (saved := saved_module(definition)) not in known and saved != definition.recipe.module:
        known.add(saved)
        try:
            opening.add_meaning(module, name, saved)
        except OSError as error:
            notices.store_unusable(error)


class _LastSave:
    """What a saved module was written from, so that a loop which pickles many small objects can skip the writer.

    It serves within one cell, and keeps nothing alive but constants.
    """

    def __init__(self, module: str, save: _Save, moment: object) -> None:
        self.module, self._moment = module, moment
        self._file = str(store.folder_path(store.SAVED) / modules.module_filename(module))
        self._names = [need for need in save.edges if isinstance(need, str)]
        definitions = [need for need in save.edges if isinstance(need, Definition)]
        self._definitions = list(map(weakref.ref, definitions))
        values = (attribute.value for definition in definitions for attribute in attributes_of(definition))
        self._constants = [value for value in values if expression_of(value, lambda each: False)]
        self._state = self._read(save.namespace)

    def still_holds(self, moment: object, namespace: dict[str, Any]) -> bool:
        """Whether the writer would give the same module again, and its file is still in the store."""
        return moment == self._moment and self._read(namespace) == self._state and os.path.exists(self._file)

    def _read(self, namespace: dict[str, Any]) -> list[object]:
        """Outline the variables and the attributes that are constants, and note which object each attribute holds."""
        state = [_outline(namespace.get(name, ABSENT)) for name in self._names] + list(map(_outline, self._constants))
        for definition in filter(None, (reference() for reference in self._definitions)):
            for part in definition.parts.values():
                held = [*parts.own_variables(part).values()]
                if type(part) is FunctionType:
                    held += [*(part.__defaults__ or ()), *(part.__kwdefaults__ or {}).values()]
                    held += gc.get_referents(*part.__closure__ or ())
                state += map(id, held)
        return state


class _Saves(InheritedState):
    def __init__(self) -> None:
        self.last: WeakKeys[_LastSave] = WeakKeys()  # by definition
        self.names: dict[tuple[str, str], set[str]] = {}  # by a generated module and a name in it: its saved modules


def saved_module(definition: Definition) -> str:
    """Write the module that has this definition with its present constants, and give the module's name.

    A fault in the writer must not break the user's save. The name is then that of the definition's generated module.
    """
    with surviving(f"saving `{definition.name}`", _RISK):
        origin = origin_for(definition.owner)
        moment = origin.revision, constants.catch_up(origin.session)
        last = _Saves.here().last.get(definition)
        if last is None or not last.still_holds(moment, definition.namespace):
            save = _Save(origin, definition.namespace)
            last = _Saves.here().last[definition] = _LastSave(save.module_of(definition), save, moment)
        return last.module
    return definition.recipe.module


def _outline(value: Any) -> object:
    """Give something that is equal for as long as the value would be written in the same way.

    All values that have no expression give False, since all are left out alike. `ABSENT` gives True.
    """
    expression = None if value is ABSENT else expression_of(value, parts.is_code)
    if expression is None:
        return value is ABSENT
    named: list[object] = []
    for each in expression.named:
        if found := registry.locate(each):
            named.append((id(each), found[0].recipe.serial))
        elif parts.is_notebook_function(each):  # a loop may make another at the same address, with other defaults
            named.append((each.__code__, _outline(each.__defaults__), _outline(each.__kwdefaults__)))
        else:
            named.append(each if type(each) is Import else id(each))
    return expression.template, named


class _Save(ModuleNeeds):
    """One save: what its definitions need, with values narrowed to constants, and divided into modules."""

    def __init__(self, origin: Origin, namespace: dict[str, Any]) -> None:
        super().__init__(origin, namespace)
        self.edges: dict[Need, list[Need]] = {}
        self._reached: dict[Definition, set[Need]] = {}
        self._modules: dict[Definition, str] = {}

    def find_source(self, value: object, name: str) -> ValueSource:
        """Say how a value can be written, allowing only constants. Any other gets no expression, and is left out.

        This is the one place that decides whether a value reaches the store.
        """
        source = super().find_source(value, name)
        if source.expression is None or constants.is_constant(name, source.expression.literals):
            return source
        return ValueSource(None, [], {})

    def read_definition(self, definition: Definition) -> Statement:
        if definition.record is None:
            constants.note_statement(definition.source)
        return super().read_definition(definition)

    def add_site(self, statement: Statement, node: ast.expr, value: object) -> None:
        """Have a default or the like written by its value, even where a variable still holds that.

        A task has the value and not the variable, and must write the same module as the kernel.
        """
        statement.sites.append((node, value))

    def of(self, need: Need) -> list[Need]:
        """List what this needs, and for a variable that must stay one object, all the definitions that use it."""
        if need not in self.edges:
            self.edges[need] = super().of(need)
            if isinstance(need, str) and self._must_stay_one(need):
                self.edges[need] += [each for each in self._current if need in _names_used_by(each)]
        return self.edges[need]

    def _must_stay_one(self, name: str) -> bool:
        """Whether all that use this variable must share a module. Each module has its own list, or its own sentinel.

        SEEN = []
        def note(x): SEEN.append(x)
        def count(): return len(SEEN)    # in a module of its own, it would never see what `note` adds
        """
        value = self.value_of(name)
        return name in self.changed_names or (type(value) is object and value is not ABSENT)

    @functools.cached_property
    def _current(self) -> list[Definition]:
        owner = registry.owner_of(self.namespace) or self.origin
        return sorted((each for each in owner.definitions.values() if each.parts and _has_its_name(each)), key=_order)

    @functools.cached_property
    def changed_names(self) -> set[str]:
        """The globals that the notebook's portable code assigns or changes in place."""
        functions = [part for each in self._current for part in each.parts.values() if type(part) is FunctionType]
        return {name for function in functions for name in changes(function.__code__).changed}

    def _reach(self, definition: Definition) -> set[Need]:
        if definition not in self._reached:
            self._reached[definition] = set(reachable(list[Need]([definition]), self.of))
        return self._reached[definition]

    def _circle(self, definition: Definition) -> list[Definition]:
        """List the definitions that it needs and that need it, including itself. They share a module."""
        reached = (each for each in self._reach(definition) if isinstance(each, Definition))
        return sorted((each for each in reached if definition in self._reach(each)), key=_order)

    def _has_own_module(self, definition: Definition) -> bool:
        """Whether other modules import this definition, and do not repeat it: it is a class, or in a circle with one.

        One that has been replaced could not be imported by its name.
        """
        is_with_a_class = any(each.kind == "class" for each in self._circle(definition))
        return is_with_a_class and bool(definition.parts) and _has_its_name(definition)

    def module_of(self, definition: Definition) -> str:
        """Write the module for its circle, whose text is the same whichever of them is being saved."""
        if definition not in self._modules:
            circle = self._circle(definition)
            names = [each.name for each in circle if each.is_current]
            self._modules[definition] = self.write([*circle, *names], circle[0].name)
        return self._modules[definition]

    def write(self, roots: Sequence[Need], title: str) -> str:
        """Write a module for these and all that they need to the store, and give its name.

        The name ends in a digest of the text. The modules that it imports are written first. If the store cannot be
        written to, the user is told, and the name is given all the same.
        """
        elsewhere: dict[Definition, str] = {}

        def needs_here(need: Need) -> Iterable[Need]:
            if isinstance(need, Definition) and need not in roots and self._has_own_module(need):
                elsewhere[need] = self.module_of(need)
                return ()
            return self.of(need)

        writer = _SavedModule(self, in_dependency_order(roots, needs_here), elsewhere)
        writer.write()
        text = (_HEADING + writer.text()).encode(errors="replace")
        module = f"{PACKAGE}.{readable_stem(title)}_{hashlib.sha256(text).hexdigest()[:16]}"
        try:
            store.write_checked(store.SAVED, modules.module_filename(module), text)
        except OSError as error:
            notices.store_unusable(error)
        return module


def _order(definition: Definition) -> tuple[int, int]:
    return definition.recipe.order, definition.recipe.serial


def _has_its_name(definition: Definition) -> bool:
    """Whether the definition's name still means it, or is not bound at all.

    A worker binds the name of an argument's class only if some code reads that name.
    """
    return definition.namespace.get(definition.name, definition.obj) is definition.obj


def _names_used_by(definition: Definition) -> set[str]:
    """Give the globals that a definition may use, erring towards too many.

    Every word of its source is included, since a default's expression is in no record.
    """
    return {*usage_of_definition(definition).reads, *re.findall(r"\w+", definition.source)}


class _SavedModule(ModuleWriter):
    """The writer for a save. It leaves out any value that is no constant.

    `elsewhere` gives the saved modules from which it imports some of its definitions.
    """

    def __init__(self, save: _Save, reached: list[Need], elsewhere: dict[Definition, str]) -> None:
        super().__init__(save, reached)
        self._elsewhere = elsewhere
        for definition in elsewhere:
            self.statements[definition] = Statement("", Usage())
        # Two copies of a list that two constants hold are as good as one, unless code changes it.
        is_changed = not save.changed_names.isdisjoint(each for each in reached if isinstance(each, str))
        values = {id(value): save.source_of(value, name) for name, value in self.values()} if is_changed else {}
        self._holders = Counter(key for source in values.values() for key in source.mutables)

    def is_shared(self, mutable: object) -> bool:
        return self._holders[id(mutable)] > 1

    def write_other_value(self, value: object, label: str, problem: str) -> str:
        """Write a placeholder, which raises an error that names the value when it is used."""
        self.sections[0].imports.append("from nbsafe.entry_points import left_out as _left_out")
        is_unmarked_class = parts.is_instance(value, type) and value.__module__ == "__main__"
        return f"_left_out({label!r}, is_class=True)" if is_unmarked_class else f"_left_out({label!r})"

    def write_statement(self, need: Definition | FunctionSource, name: str) -> list[str]:
        """Write the statement, or an import if the definition has a module of its own."""
        if need not in self._elsewhere:
            return super().write_statement(need, name)
        assert isinstance(need, Definition)
        module = self._elsewhere[need]
        if need.kind != "class":  # the opener's own class is preferred, as it is for the file's objects
            module += AS_SAVED
        return self.sections[-1].add_block(f"from {module} import {name}\n")
