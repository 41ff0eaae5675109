"""Makes what a replica lacks of one snapshot: first the definitions, in the kernel's order, then the present state."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Collection, Mapping
from types import TracebackType
from typing import Any

from nbsafe.definitions import modules, parts, registry
from nbsafe.definitions.parts import ABSENT
from nbsafe.definitions.registry import Definition
from nbsafe.errors import NotPortableError
from nbsafe.graphs import in_dependency_order, reachable
from nbsafe.snapshot import records
from nbsafe.snapshot.files.large import LargeBytes
from nbsafe.snapshot.pickling import loading
from nbsafe.snapshot.pickling.loading import Members
from nbsafe.snapshot.placeholder import Placeholder, describe_error
from nbsafe.snapshot.receiving import replay
from nbsafe.snapshot.receiving.class_values import Global
from nbsafe.snapshot.receiving.state import Held, own_keys
from nbsafe.snapshot.records import (
    CONTEXT,
    DEFINITION,
    EVERY_TASK,
    GLOBAL,
    GROUP,
    IMPORTED,
    INHERITED,
    INPUT,
    PLAIN,
    Node,
    Recipe,
    Snapshot,
    Value,
    definition_key,
)


class _KeepInherited(Exception):
    pass


class Restoration:
    def __init__(
        self, replica: Held, nodes: dict[str, Node], snapshot: Snapshot, lender: Callable[[Recipe], Definition | None]
    ) -> None:
        self._replica, self._nodes, self._snapshot, self._lender = replica, nodes, snapshot, lender
        self.namespace = replica.view
        self._recipes = {key: node.body for key, node in nodes.items() if isinstance(node.body, Recipe)}
        self._alive = [replica.definitions.get(recipe.serial) for recipe in self._recipes.values()]
        self._failures: dict[str, str] = {}
        self._started: set[str] = set()
        self._errors: dict[str, Exception] = {}  # of groups
        self._modules = set(sys.modules) if any(key.startswith(IMPORTED) for key in nodes) else set()

    def run(self, refreshed: list[str], wanted: Collection[str]) -> dict[str, str]:
        replica, nodes = self._replica, self._nodes
        missing = [key for key, recipe in self._recipes.items() if recipe.serial not in replica.definitions]
        values = [key for key in nodes if not key.startswith((DEFINITION, GROUP, INPUT)) and key not in replica.nodes]
        values = _in_loading_order(values, nodes)
        values.sort(key=lambda key: (not key.startswith(CONTEXT), key != CONTEXT + "cwd", key != CONTEXT + "path"))
        bound_by_setup = {GLOBAL + name for key in missing for name in self._recipes[key].binds}
        for key in _without_definitions(values, nodes):
            if key not in bound_by_setup:
                self._load(key)
        for key in sorted(missing, key=lambda key: self._recipes[key].order):
            self._make(key)
        for key in values:
            self._load(key)
        for key in wanted:
            with contextlib.suppress(Exception):  # its caller sees that it is missing
                self._group(key)
        refreshed, replica.unrefreshed = [*refreshed, *replica.unrefreshed], set()
        for key in refreshed:
            self._clear_caches(key)
        return self._conclude()

    def definition(self, key: str) -> Definition:
        serial = records.serial_in(key)
        if serial not in self._replica.definitions and key in self._recipes:
            self._make(key)
        definition = self._replica.definitions.get(serial)
        if definition is None:
            raise NotPortableError(self._failures.get(key, "a definition refers to itself before it is made"))
        return definition

    def needed(self, key: str) -> Any:
        return self._group(key) if key.startswith(GROUP) else self._value(key)

    def leaf(self, address: int, kind: str) -> object | None:
        found = self._snapshot.leaves.get(address)
        inherited = self._replica.leaves.get(address)
        return inherited if found is None and type(inherited).__name__ == kind else found

    def _value(self, key: str) -> object:
        node = self._nodes[key]
        assert isinstance(node.body, Value)
        if node.body.member is not None:
            return self._group(node.body.member[0]).find(node.body.member[1])
        return ABSENT if node.body.pickled is None else loading.load(node.body.pickled, node.needs, self)

    def _group(self, key: str) -> Members:
        """Those that it links to come first, and not by recursion: a chain of them may be long."""
        groups, nodes = self._replica.groups, self._nodes

        def missing(keys: Collection[str]) -> list[str]:
            return [each for each in keys if each.startswith(GROUP) and each not in groups and each in nodes]

        for each in in_dependency_order(missing([key]), lambda each: missing(nodes[each].needs)):
            if each in self._errors:
                raise self._errors[each]
            if each not in groups:
                try:
                    groups[each] = self._load_group(nodes[each])
                except Exception as error:
                    self._errors[each] = error
                    raise
                self._replica.table.put(each, nodes[each])
        return groups[key]

    def _load_group(self, node: Node) -> Members:
        assert isinstance(node.body, Value) and node.body.pickled is not None
        pickled = node.body.pickled
        if pickled == INHERITED:
            raise _KeepInherited
        if isinstance(pickled.data, LargeBytes) and pickled.data.link and not self._replica.in_place:
            pickled.data.hold()  # this process may pass the message on
        loaded = loading.load(pickled, node.needs, self)
        return loaded if isinstance(loaded, Members) else Members(range(len(loaded)), loaded)

    def _load(self, key: str) -> None:
        if key in self._replica.nodes or key in self._failures:
            return
        try:
            self._bind(key, self._value(key))
        except _KeepInherited:
            return  # it changed just as this worker was forked, so the worker has it as it would without nbsafe
        except Exception as error:
            problem = str(error) if isinstance(error, NotPortableError) else _loading_problem(key, error)
            if not key.startswith(IMPORTED):
                self._bind(key, Placeholder(problem))
            if not _was_not_sent(key, self._nodes):  # the cause is here and may pass, so the next task tries again
                self._failures[EVERY_TASK if key.startswith(IMPORTED) else key] = problem
                return
        self._replica.table.put(key, self._nodes[key])

    def _bind(self, key: str, value: Any) -> None:
        replica, body = self._replica, self._nodes[key].body if key in self._nodes else Value()
        assert isinstance(body, Value)
        if body.slot is not None:
            serial, path, step = body.slot
            if definition_key(serial) not in self._failures and self._may_change(serial, key):
                owner = self.definition(definition_key(serial))
                if owner.kind == "class" and not replica.in_place:
                    replica.class_values.set_slot(key, owner, path, step, value)
                else:
                    parts.set_slot(owner.parts[path], step, value)
        elif key.startswith(IMPORTED):
            from nbsafe.snapshot.receiving import imported

            imported.apply(*value, is_fresh=value[0] not in self._modules)
        elif key.startswith(GLOBAL):
            name = key[len(GLOBAL) :]
            if value is ABSENT and name not in replica.sent_names:
                return  # the kernel never had it, so it is the worker's own
            replica.sent_names.add(name)
            Global(replica.view, name).set(value)
            if not replica.in_place and self._is_latest(key):
                replica.class_values.set_global(key, value)

    def _may_change(self, serial: int, slot: str) -> bool:
        """All views share a class, and one that was lent belongs to another namespace."""
        definition = self.definition(definition_key(serial))
        return definition.kind != "class" or (definition.namespace is self._replica.namespace and self._is_latest(slot))

    def _is_latest(self, key: str) -> bool:
        """Dask delivers a task when its inputs are ready, which may be after one that was sent later."""
        newest, node = self._replica.class_values.newest.get(key), self._nodes.get(key)
        return self._snapshot.delivery == PLAIN or newest is None or node is None or node.since >= newest.since

    def _make(self, key: str) -> None:
        replica, recipe = self._replica, self._recipes[key]
        if key in self._started:
            return
        self._started.add(key)
        try:
            definition = self._borrow(recipe) or self._replay(recipe)
        except Exception as error:
            self._failures[key] = _replay_problem(recipe, error)
            if recipe.kind == "setup":
                self._failures.setdefault(EVERY_TASK, self._failures[key])
            return
        self._alive.append(definition)
        replica.keep(recipe, definition)
        replica.table.put(key, self._nodes[key])

    def _borrow(self, recipe: Recipe) -> Definition | None:
        definition = self._lender(recipe) if recipe.kind in ("class", "setup") else None
        if definition is not None:
            bound = {name: definition.namespace[name] for name in recipe.binds if name in definition.namespace}
            self._replica.view.update(bound)
            self._replica.namespace.update(bound)
        return definition

    def _replay(self, recipe: Recipe) -> Definition:
        replica = self._replica
        inputs = {name: self._input(key) for name, key in recipe.inputs.items()}
        registry.add_portable_file(recipe.filename)
        namespaces = [replica.namespace, replica.view] if recipe.kind == "class" else [replica.view, replica.namespace]
        if recipe.kind == "setup":
            from nbsafe.snapshot.receiving.setup_cells import run_setup

            with contextlib.suppress(*[Exception] * recipe.may_fail):
                run_setup(recipe, inputs, namespaces, lambda serial: self.definition(definition_key(serial)).obj)
            replica.sent_names.update(recipe.binds)
            definition = Definition(recipe, replica, namespaces[0], None, {})
        else:
            modules.module_named(recipe.module, replica.namespace, take_over=replica.in_place)
            obj = replay.replay(recipe, inputs, namespaces)
            made = parts.find_parts(obj, {id(value) for value in inputs.values()}) if recipe.name else {}
            definition = Definition(recipe, replica, namespaces[0], obj, made)
            modules.publish(definition, take_over=replica.in_place)
        small = set(self._nodes[definition.key].reaches)
        definition.seen = {
            key: inputs[name] for name, key in recipe.inputs.items() if key in small and _is_member(self._nodes[key])
        }
        return definition

    def _input(self, key: str) -> object:
        """Loaded for each replay, as a decorator may change it."""
        try:
            return self._value(key)
        except _KeepInherited:
            raise NotPortableError(f"what it was defined with is missing: {INHERITED.problem}") from None
        except NotPortableError as error:
            if not _was_not_sent(key, self._nodes):
                raise
            return Placeholder(str(error))

    def _clear_caches(self, key: str) -> None:
        definition = self._replica.definitions.get(records.serial_in(key))
        if definition is not None and definition.namespace is self._replica.namespace:
            try:
                clear_caches(definition)
            except Exception as error:  # it would go on giving results for the old values
                self._failures[EVERY_TASK] = f"`{definition.name}` could not follow a change ({describe_error(error)})"
                self._replica.unrefreshed.add(key)

    def _conclude(self) -> dict[str, str]:
        replica, failures = self._replica, self._failures
        for key, node in self._nodes.items():
            if key in replica.nodes or key.startswith((GROUP, INPUT)):
                replica.table.put(key, node)
                if not replica.in_place and self._is_latest(key):
                    replica.class_values.newest[key] = node
        for key, recipe in self._recipes.items():
            definition = replica.definitions.get(recipe.serial)
            if definition is not None and definition.owner is replica:
                self._remember_nodes(definition, self._nodes[key])
        needed = {need for node in self._nodes.values() for need in node.needs}
        for key in [key for key in failures if key in self._recipes]:
            holders = replica.table.with_holders(replica.table.holders_of(key))
            failures.update(dict.fromkeys(replica.table.holders_of(key), failures[key]))
            for holder in holders:
                failures.setdefault(holder, failures[key])
                if holder.startswith(GLOBAL):
                    self._bind(holder, Placeholder(failures[key]))
            replica.drop(holders)
            if key not in needed and EVERY_TASK not in failures:
                warnings.warn(failures[key], RuntimeWarning, stacklevel=1)
        return failures

    def _remember_nodes(self, definition: Definition, node: Node) -> None:
        nodes = self._nodes
        own = reachable(
            own_keys(node),
            lambda key: [each for each in nodes[key].needs if each.startswith(INPUT)] if key in nodes else (),
        )
        definition.received = {definition.key: node, **{key: nodes[key] for key in own if key in nodes}}
        related = [
            key for each in definition.received.values() for key in each.needs + each.reaches if key in self._recipes
        ]
        definition.keeps = [self._replica.definitions.get(records.serial_in(key)) for key in related]


def clear_caches(definition: Definition) -> None:
    """A class stays, so its cached and compiled methods have to be told that what they read has changed."""
    for part in definition.parts.values():
        for method in ("cache_clear", "recompile"):
            if not isinstance(part, type) and hasattr(type(part), method):
                getattr(part, method)()


def raise_if_failed(failures: dict[str, str], key: str) -> None:
    if problem := failures.get(EVERY_TASK) or failures.get(key):
        raise NotPortableError(problem)


def _is_member(node: Node) -> bool:
    return isinstance(node.body, Value) and node.body.member is not None


def _was_not_sent(key: str, nodes: Mapping[str, Node]) -> bool:
    keys = reachable(
        [key], lambda each: [need for need in nodes[each].needs if need.startswith(GROUP) and need in nodes]
    )
    return any(isinstance(body := nodes[each].body, Value) and body.pickled and body.pickled.problem for each in keys)


def _without_definitions(keys: list[str], nodes: Mapping[str, Node]) -> list[str]:
    """Those that can be loaded before any definition is made."""
    holds: dict[str, bool] = {}
    for key in in_dependency_order(
        keys, lambda key: nodes[key].needs if key in nodes and not key.startswith(DEFINITION) else ()
    ):
        holds[key] = (
            key.startswith(DEFINITION) or key not in nodes or any(holds.get(need, True) for need in nodes[key].needs)
        )
    return [key for key in keys if not holds[key]]


def _in_loading_order(keys: Collection[str], nodes: Mapping[str, Node]) -> list[str]:
    """Each after the values that its class reads, since `__setstate__` or `__hash__` may use them."""
    order: list[str] = []
    waiting: dict[str, list[str]] = {}  # by a node that is being visited: values that hold its object
    seen: set[str] = set()
    held_by: dict[str, str] = {}  # for a group: the node that it waits for
    pending = [(key, False) for key in keys]
    while pending:
        key, is_finished = pending.pop()
        if is_finished:
            ready = [key, *sorted(waiting.pop(key), key=lambda each: _weight(each, nodes))]
            open_need = next((each for need in nodes[key].needs if (each := held_by.get(need, need)) in waiting), None)
            (waiting[open_need] if open_need else order).extend(ready)
            if open_need and key.startswith(GROUP):
                held_by[key] = open_need
        elif key in nodes and key not in seen:
            seen.add(key)
            waiting[key] = []
            pending += [(key, True), *((other, False) for other in nodes[key].reaches + nodes[key].needs)]
    wanted = set(keys)
    return [key for key in order if key in wanted]


def _weight(key: str, nodes: Mapping[str, Node]) -> int:
    return sum(records.size_of(nodes[each]) for each in (key, *nodes[key].needs) if each in nodes)


def _loading_problem(key: str, error: Exception) -> str:
    what = f"the global `{key[len(GLOBAL) :]}`" if key.startswith(GLOBAL) else "a value"
    return f"{what} from the notebook could not be loaded in this process ({describe_error(error)})"


def _replay_problem(recipe: Recipe, error: Exception) -> str:
    import traceback

    details = "".join(traceback.format_exception(type(error), error, _from_the_notebook(error))).rstrip()
    if recipe.kind != "setup":
        return f"`{recipe.name}` from {recipe.cell} failed in this process:\n{details}"
    number = recipe.cell.removeprefix("In [").removesuffix("]")
    advice = f"\nIf a later cell has replaced it, run `%portable withdraw {number}`." if number.isdigit() else ""
    return f"the set-up cell {recipe.cell} failed in this process:\n{details}{advice}"


def _from_the_notebook(error: Exception) -> TracebackType | None:
    """Its traceback, without the frames of nbsafe's that come first."""
    rest = error.__traceback__
    while rest and str(rest.tb_frame.f_globals.get("__package__")) in (__package__, loading.__package__):
        rest = rest.tb_next
    return rest
