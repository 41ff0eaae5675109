"""What a pickle holds for a portable object when it is not for workers. It runs in the kernel, or in a task.

The pickle holds the object's name and a choice between two modules: `__main__`, if the opener has that name there, or
else a saved module, which is written to the store now. A saved module is named by a digest of its text, so two files
with different constants keep their own.

One file may name several definitions, and each is saved by itself. So that `model.kind is Kind.NET` holds after
opening, a class is written into one module only, and other modules import it. Functions are simply repeated.
Definitions that need each other, or that share a variable which some code changes, are written into the same module.

For a class `Model`, whose methods read `Kind`, `COLUMNS` and `password`, the saved module is:

    from nbsafe.cells.kind_6b1ee03c6d5444d9 import Kind      # the opener's own `Kind`, or else the saved one
    from nbsafe.entry_points import left_out as _left_out

    password = _left_out('password')                         # no constant: see `constants.py`
    COLUMNS = ['height', 'width']

    class Model: ...                                         # as it was typed

The tag calls `reduce_module`, by way of `snapshot/pickling/references.py`. `opening.py` is the other end.
"""

from __future__ import annotations

import hashlib
import importlib
import os
import pickle
import re
import weakref
from collections.abc import Iterable, Sequence
from types import FunctionType
from typing import Any

from nbsafe.definitions import modules, parts, registry, store
from nbsafe.definitions.module_names import AS_SAVED, PACKAGE, readable_stem
from nbsafe.definitions.parts import ABSENT
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.bytecode import Usage, usage_of
from nbsafe.definitions.source.effects import changes
from nbsafe.definitions.source.statements import parse_statement
from nbsafe.diagnostics import notices
from nbsafe.graphs import in_dependency_order, reachable
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.state import InheritedState
from nbsafe.hooks.weak import WeakKeys
from nbsafe.on_load import OnLoad
from nbsafe.saved import constants, opening
from nbsafe.saved.writer.expressions import Expression, Import, expression_of
from nbsafe.saved.writer.module import ModuleWriter, order_of
from nbsafe.saved.writer.needs import Code, Need, Needs, Statement, attributes_of, usage_of_definition
from nbsafe.snapshot.pickling.functions import reduce_function
from nbsafe.snapshot.records import Path
from nbsafe.snapshot.sending.origin import origin_for

_HEADING = '"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""\n\n'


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
        module = _Save(owner, function.__globals__).write(usage_of(function.__code__).reads, "lambda")
    return reduce_function(function, OnLoad(opening.globals_for, cell, module), "<a saved function>")


def note_lookup(module: str, name: str, definition: Definition, path: Path) -> None:
    """Record which saved module a name stands for, in case the look-up is that of a pickler below protocol 4.

    Such a pickler writes the tag as plain text. Once a name has stood for two modules, no file that holds it can say
    which it meant: `opening` refuses to choose, and there is no more to record.
    """
    known = _Saves.here().meanings.setdefault((module, name), set())
    if len(known) < 2 and is_saved_by_name(definition, path) and (saved := saved_module(definition)) not in known:
        known.add(saved)
        try:
            opening.add_meaning(module, name, saved)
        except OSError as error:
            notices.store_unusable(error)


class _Saves(InheritedState):
    """What this process remembers of its earlier saves. It holds none of the notebook's objects."""

    def __init__(self) -> None:
        # By definition: its last saved module, the needs that it was written from, and an outline of those.
        self.last: WeakKeys[tuple[str, list[Any], object]] = WeakKeys()
        self.meanings: dict[tuple[str, str], set[str]] = {}  # by a generated module and a name in it


def saved_module(definition: Definition) -> str:
    """Write the module that has this definition with its present constants, and give the module's name.

    The writer takes a few milliseconds, and a loop may pickle thousands of small objects. So within one cell it runs
    again only if something that it read has changed. A fault in it must not break the user's save: the name is then
    that of the definition's generated module.
    """
    with surviving(f"saving `{definition.name}`", "the file may open only where its cell has run"):
        module, needs, outline = _Saves.here().last.get(definition) or ("", [], None)
        file = store.folder_path(store.SAVED) / modules.module_filename(module)
        if outline != _outline_of_needs(definition, needs) or not os.path.exists(file):
            save = _Save(definition.owner, definition.namespace)
            module = save.module_of(definition)
            needs = [each if isinstance(each, str) else weakref.ref(each) for each in save.edges]
            _Saves.here().last[definition] = module, needs, _outline_of_needs(definition, needs)
        return module
    return definition.recipe.module


def _outline_of_needs(definition: Definition, needs: list[Any]) -> list[object]:
    """Outline the values that a module was written from. `needs` are names of globals, and weak references to code."""
    outline: list[object] = [origin_for(definition.owner).revision]
    for need in needs:
        if isinstance(need, str):
            outline.append(_outline(definition.namespace.get(need, ABSENT)))
        elif isinstance(code := need(), Definition):
            outline += [(each.path, each.step, _outline(each.value)) for each in attributes_of(code)]
        elif code is None:  # it has gone, and other code may have taken its address
            outline.append(object())
        else:
            outline += [_outline(value) for _, value in parts.slots_of(code)]  # such as a lambda's defaults
    return outline


def _outline(value: object) -> object:
    """Give something that is equal for as long as the value would be written in the same way, and holds no data."""
    expression = expression_of(value, parts.is_code)
    named = [each if type(each) is Import else id(each) for each in expression.named]
    return value is ABSENT, expression.template, named


class _Save(Needs):
    """One save: what its definitions need, with values narrowed to constants, and divided into modules."""

    def __init__(self, owner: registry.Owner, namespace: dict[str, Any]) -> None:
        super().__init__(origin_for(owner), namespace)
        self.edges: dict[Need, list[Need]] = {}
        self._modules: dict[Definition, str] = {}
        self._spelled_out = constants.spelled_out(owner.session)
        definitions = (registry.owner_of(namespace) or owner).definitions.values()
        self._current = sorted((each for each in definitions if each.parts and _has_its_name(each)), key=order_of)
        # The globals that the notebook's portable code assigns or changes in place.
        functions = [part for each in self._current for part in each.parts.values() if type(part) is FunctionType]
        self.changed_names = {name for function in functions for name in changes(function.__code__).changed}

    def find_expression(self, name: str, value: object) -> Expression:
        """Allow only constants. This is the one place that decides whether a value reaches the store."""
        expression = super().find_expression(name, value)
        is_constant = constants.is_constant(name.lstrip("."), expression.literals, self._spelled_out)
        return expression if is_constant else Expression()

    def read_definition(self, definition: Definition) -> Statement:
        """Also learn the statement's own literals, since a worker on another machine lacks the kernel's file."""
        self._spelled_out |= constants.digests_in(parse_statement(definition.source))
        return super().read_definition(definition)

    def of(self, need: Need) -> list[Need]:
        """List what this needs. A sentinel, or a variable that some code changes, also needs all that use it.

        They then share a module, and so share that one object:

            SEEN = []
            def note(x): SEEN.append(x)
            def count(): return len(SEEN)    # in a module of its own, it would never see what `note` adds
        """
        if need not in self.edges:
            self.edges[need] = super().of(need)
            if isinstance(need, str) and (need in self.changed_names or type(self.namespace.get(need)) is object):
                self.edges[need] += [each for each in self._current if need in _names_used_by(each)]
        return self.edges[need]

    def _circle(self, definition: Definition) -> list[Definition]:
        """List the definitions that it needs and that need it, including itself. They share a module."""
        reached = reachable(list[Need]([definition]), self.of)
        users: dict[Need, list[Need]] = {each: [] for each in reached}
        for user in reached:
            for need in self.of(user):
                users[need].append(user)
        circle = reachable(list[Need]([definition]), users.__getitem__)
        return sorted((each for each in circle if isinstance(each, Definition)), key=order_of)

    def module_of(self, definition: Definition) -> str:
        """Write the module for its circle, whose text is the same whichever of them is being saved."""
        if definition not in self._modules:
            circle = self._circle(definition)
            names = [each.name for each in circle if each.is_current]
            self._modules[definition] = self.write([*circle, *names], circle[0].name)
        return self._modules[definition]

    def write(self, roots: Sequence[Need], title: str) -> str:
        """Write a module for these and all that they need to the store, and give its name.

        The name ends in a digest of the text. If the store cannot be written to, the user is told, and the name is
        given all the same.
        """
        imported: dict[Code, Statement] = {}

        def needs_here(need: Need) -> Iterable[Need]:
            """A class is imported from its own module, with its circle, unless another object has taken its name."""
            if not isinstance(need, Definition) or need in roots or need not in self._current:
                return self.of(need)
            if not any(each.kind == "class" for each in self._circle(need)):
                return self.of(need)
            # The opener's own class is preferred, as it is for the file's objects.
            module = self.module_of(need) + ("" if need.kind == "class" else AS_SAVED)
            imported[need] = Statement(f"from {module} import {need.name}\n", Usage())
            return ()

        writer = ModuleWriter(self, in_dependency_order(roots, needs_here))
        writer.statements.update(imported)
        if not self.changed_names.isdisjoint(writer.variables):  # or two copies of a list are as good as one
            writer.shared = writer.held_twice()
        writer.write()
        text = (_HEADING + writer.text()).encode(errors="replace")
        module = f"{PACKAGE}.{readable_stem(title)}_{hashlib.sha256(text).hexdigest()[:16]}"
        try:
            store.write_checked(store.SAVED, modules.module_filename(module), text)
        except OSError as error:
            notices.store_unusable(error)
        return module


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
