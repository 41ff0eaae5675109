"""In a worker: makes what a replica lacks of one snapshot.

The order is the notebook's own. First come the values that hold nothing portable, as a decorator may read them. Then
each missing definition is replayed, in the order in which the kernel ran them. Last come the remaining values, which
are the present state: globals, attributes and defaults.

Nothing here raises for a value or a definition that fails. An exception during unpickling would kill a pool's worker
and hang the pool, so the name is bound to a placeholder, and only a task that uses it fails.
"""

from __future__ import annotations

import contextlib
import gc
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
from nbsafe.snapshot.receiving import imported, replay
from nbsafe.snapshot.receiving.holdings import Holdings, own_keys
from nbsafe.snapshot.records import CONTEXT, DEFINITION, GLOBAL, GROUP, IMPORTED, INPUT, Node, Recipe, Snapshot, Value

# Gives the definition that another namespace of this process has for a recipe, or None to have it replayed.
Lender = Callable[[Recipe], Definition | None]
_EVERY_TASK = "*"  # in place of a key, for a failure after which no task of the snapshot may run


class _OnlyInherited(Exception):
    """The kernel sent no pickle of a group, since this worker was forked with it."""


class Restoration:
    """One attempt to make what a replica lacks of a snapshot's nodes. `Replica.receive` makes one for each snapshot.

    It is also the `loading.Provider` of the pickles that it loads. A value's pickle may refer to a definition or to
    another value, and calls back here to have that made first. So the order in this file's docstring is the usual one,
    and anything can be made earlier on demand.
    """

    def __init__(self, replica: Holdings, nodes: dict[str, Node], snapshot: Snapshot, lender: Lender | None) -> None:
        self._replica, self._nodes, self._snapshot, self._lender = replica, nodes, snapshot, lender
        self._recipes = {key: node.body for key, node in nodes.items() if isinstance(node.body, Recipe)}
        # A replica holds old definitions weakly, and these must not go while others are being made from them.
        self._alive = [replica.definitions.get(recipe.serial) for recipe in self._recipes.values()]
        self._failures: dict[str, str] = {}
        self._started: set[str] = set()
        self._group_errors: dict[str, Exception] = {}
        self._imported_before = set(sys.modules) if any(key.startswith(IMPORTED) for key in nodes) else set()

    def run(self, refreshed: list[str], wanted: Collection[str]) -> dict[str, str]:
        """Make every missing definition and value. Return, by key, why anything could not be made.

        `refreshed` are the classes whose caches must go. `wanted` are groups to load even if no missing value needs
        them, because one of the task's arguments is in them.
        """
        replica, nodes = self._replica, self._nodes
        missing = [key for key, recipe in self._recipes.items() if recipe.serial not in replica.definitions]
        values = [key for key in nodes if not key.startswith((DEFINITION, GROUP, INPUT))] + self._inputs_of_classes()
        values = [key for key in values if self._is_missing(key)]
        values = sorted(_in_loading_order(values, nodes), key=_contexts_first)
        bound_by_setup = {GLOBAL + name for key in missing for name in self._recipes[key].binds}
        for key in _without_definitions(values, nodes):
            if key not in bound_by_setup:  # the set-up cell would bind it again
                self._load(key)
        for key in sorted(missing, key=lambda key: self._recipes[key].order):
            self._make(key)
        for key in values:
            self._load(key)
        self._load_groups(wanted)
        refreshed, replica.unrefreshed = [*refreshed, *replica.unrefreshed], set()
        for key in refreshed:
            self._clear_caches(key)
        self._record_nodes()
        self._spread_failures()
        return self._failures

    def reload(self, wanted: Collection[str]) -> dict[str, str]:
        """Load again the values that have been unloaded, because a task has written to them. No statement is replayed.

        This is the short way, for a snapshot that has been received before. It returns failures as `run` does.
        """
        keys = [key for key in self._nodes if key in self._replica.unloaded]
        for key in _in_loading_order(keys, self._nodes) if len(keys) > 1 else keys:
            self._load(key)
        self._load_groups(wanted)
        return self._failures

    def _load_groups(self, keys: Collection[str]) -> None:
        for key in keys:
            with contextlib.suppress(Exception):  # the caller sees that it is missing
                self._group(key)

    # What a value's pickle may ask for.

    @property
    def namespace(self) -> dict[str, Any]:
        return self._replica.view

    def definition(self, key: str) -> Definition:
        """Return the definition with this key, making it first if need be. Raise `NotPortableError` if that fails."""
        serial = records.serial_in(key)
        if serial not in self._replica.definitions and key in self._recipes:
            self._make(key)
        definition = self._replica.definitions.get(serial)
        if definition is None:
            raise NotPortableError(self._failures.get(key, "a definition refers to itself before it is made"))
        return definition

    def needed(self, key: str) -> Any:
        """Return what a pickle refers to by this key: a group's `Members`, or a value's object."""
        return self._group(key) if key.startswith(GROUP) else self._value(key)

    def leaf(self, address: int, kind: str) -> object | None:
        """Return an object that nbsafe could not pickle, by its address in the kernel. None if it is not here.

        Either the library's own pickler sent it beside the snapshot, or this process inherited it by fork. An inherited
        one counts only if its type has the name `kind`.
        """
        found = self._snapshot.leaves.get(address)
        inherited = self._replica.leaves.get(address)
        return inherited if found is None and type(inherited).__name__ == kind else found

    # Values.

    def _inputs_of_classes(self) -> list[str]:
        """Return what the classes that are here already were made from, if they hold the kernel's very objects.

        Such a class is not made again when its unmarked base changes. Loading the base is enough: cloudpickle knows it
        again, and sets its attributes.
        """
        found = (self._replica.definitions.get(recipe.serial) for recipe in self._recipes.values())
        own = [each for each in found if each and each.kind == "class" and each.namespace is self._replica.namespace]
        nodes = [self._nodes[each.key] for each in own if each.key in self._nodes]
        return [need for node in nodes for need in node.needs if need.startswith(INPUT) and need in self._nodes]

    def _is_missing(self, key: str) -> bool:
        return key not in self._replica.nodes or key in self._replica.unloaded

    def _load(self, key: str) -> None:
        """Load a global, an attribute or a context, and put it in its place. If that fails, put a placeholder there.

        A value that the kernel could not pickle counts as loaded, since another try would end in the same way. One that
        failed here stays missing, and is among the failures.
        """
        if not self._is_missing(key) or key in self._failures:
            return
        try:
            if not self._is_for_another_namespace(key):
                self._bind(key, self._value(key))
        except _OnlyInherited:
            return  # it changed just as this worker was forked, so the worker has it as it would without nbsafe
        except Exception as error:
            problem = str(error) if isinstance(error, NotPortableError) else _loading_problem(key, error)
            if not key.startswith(IMPORTED):
                self._bind(key, Placeholder(problem))
            if not _was_not_sent(key, self._nodes):  # the cause is here and may pass, so the next task tries again
                self._failures[_EVERY_TASK if key.startswith(IMPORTED) else key] = problem
                return
        self._replica.unloaded.discard(key)
        self._replica.table.put(key, self._nodes[key])

    def _is_for_another_namespace(self, key: str) -> bool:
        """Whether it is an attribute of a borrowed definition, which is for the lender to keep up to date."""
        slot = self._body(key).slot
        if slot is None:
            return False
        owner = self.definition(records.definition_key(slot.serial))
        return owner.owner is not self._replica and owner.namespace is not self._replica.namespace

    def _body(self, key: str) -> Value:
        body = self._nodes[key].body
        assert isinstance(body, Value)
        return body

    def _value(self, key: str) -> object:
        """Return a value's object, from its group or from its own pickle. `ABSENT` if the kernel has no such value."""
        body = self._body(key)
        if body.member is not None:
            group, label = body.member
            return self._group(group).find(label)
        return ABSENT if body.pickled is None else loading.load(body.pickled, self._nodes[key].needs, self)

    def _group(self, key: str) -> Members:
        """Return a group's objects. The groups that it links to are loaded first, without recursion."""
        groups, nodes = self._replica.groups, self._nodes

        def missing(keys: Collection[str]) -> list[str]:
            return [each for each in keys if each.startswith(GROUP) and each not in groups and each in nodes]

        for each in in_dependency_order(missing([key]), lambda each: missing(nodes[each].needs)):
            if each in self._group_errors:
                raise self._group_errors[each]
            if each in groups:
                continue  # a definition that an earlier one needed has loaded it
            try:
                groups[each] = self._load_group(each)
            except Exception as error:
                self._group_errors[each] = error
                raise
            self._replica.table.put(each, nodes[each])
        return groups[key]

    def _load_group(self, key: str) -> Members:
        pickled = self._body(key).pickled
        assert pickled is not None
        if pickled == records.INHERITED:
            raise _OnlyInherited
        if isinstance(pickled.data, LargeBytes) and pickled.data.link and not self._replica.runs_tasks:
            pickled.data.hold()  # a manager passes the message on, after its file has gone
        loaded = loading.load(pickled, self._nodes[key].needs, self)
        members = loaded if isinstance(loaded, Members) else Members(range(len(loaded)), loaded)  # format 1: a tuple
        # cloudpickle makes an unmarked class anew at each load, and discards it if the process has that class already.
        # Until it is collected, its base's `__subclasses__()` lists both.
        needs_definition = any(need.startswith(DEFINITION) for need in self._nodes[key].needs)
        if needs_definition and any(issubclass(kind, type) for kind in set(map(type, members.objects))):
            gc.collect(1)
        return members

    def _bind(self, key: str, value: Any) -> None:
        """Put a loaded value where its key says: in a global, in a module's container, or on a part of a definition.

        An input or a context has no such place. Loading it was all that was needed.
        """
        if key.startswith(GLOBAL):
            name = key.removeprefix(GLOBAL)
            is_workers_own = value is ABSENT and name not in self._replica.sent_names
            if not (is_workers_own or self._replica.needs_its_own(name, value)):
                self._replica.initializer_names.pop(key, None)
                self._replica.bind(name, value)
        elif key.startswith(IMPORTED):
            module, *changes = value
            imported.apply(module, *changes, is_fresh=module not in self._imported_before)
        elif (slot := self._body(key).slot) and records.definition_key(slot.serial) not in self._failures:
            owner = self.definition(records.definition_key(slot.serial))
            part = owner.parts[slot.path]
            # On a cluster, keep what the statement itself put there, for `withdraw_attributes`.
            as_defined = self._replica.as_defined.setdefault(owner, {})
            if key not in as_defined and self._replica.is_on_cluster:
                before = dict(parts.slots_of(part)).get(slot.step, ABSENT)
                as_defined[key] = before if before is ABSENT else parts.value_to_send(part, slot.step, before)
            parts.set_slot(part, slot.step, value)
            if key not in self._replica.nodes:
                self._replica.current.clear()  # an earlier snapshot may have to withdraw it

    def withdraw_attributes(self) -> None:
        """Take back the attributes that the kernel set only after it had taken this snapshot.

            early = client.submit(predict, model)
            Model.scale = 3
            late = client.submit(predict, model)    # if this runs first, `early` must still not see `scale`

        Dask may run a task after one that was submitted later, and a definition is not made again for that.
        """
        replica = self._replica
        for owner, as_defined in list(replica.as_defined.items()):
            if owner.key not in self._nodes or replica.definitions.get(owner.recipe.serial) is not owner:
                continue
            for key in (as_defined.keys() & replica.nodes.keys()) - self._nodes.keys():
                body = replica.nodes[key].body
                assert isinstance(body, Value) and body.slot is not None
                parts.set_slot(owner.parts[body.slot.path], body.slot.step, as_defined[key])
                replica.drop([key])
                replica.unrefreshed.add(owner.key)

    # Definitions.

    def _make(self, key: str) -> None:
        """Borrow or replay a definition, and add it to the replica. It is tried once, and a failure is only noted."""
        if key in self._started:
            return
        self._started.add(key)
        recipe = self._recipes[key]
        try:
            definition = self._borrow(recipe) or self._replay(recipe)
        except Exception as error:
            self._failures[key] = _replay_problem(recipe, error)
            if recipe.kind == "setup":
                self._failures.setdefault(_EVERY_TASK, self._failures[key])
            return
        self._alive.append(definition)
        self._replica.keep(recipe, definition)
        self._replica.table.put(key, self._nodes[key])

    def _borrow(self, recipe: Recipe) -> Definition | None:
        """Take the definition that another replica, or the kernel, has made from this recipe. None if there is none.

        Classes and set-up cells may be borrowed anywhere, and functions only on a cluster. A borrowed set-up cell does
        not run, so the names that it bound are copied from the lender's namespace.
        """
        may_borrow = recipe.kind in ("class", "setup") or self._replica.is_on_cluster
        definition = self._lender(recipe) if self._lender and may_borrow else None
        if definition is not None:
            for name in definition.namespace.keys() & recipe.binds:
                self._replica.bind(name, definition.namespace[name])
        return definition

    def _replay(self, recipe: Recipe) -> Definition:
        """Run a recipe's statement or cell, and return the new definition.

        A class is made in the replica's lasting namespace, and anything else in its present view; see `holdings`.
        """
        replica = self._replica
        inputs = self.inputs_of(recipe)
        registry.add_portable_file(recipe.filename)
        namespaces = [replica.namespace, replica.view] if recipe.kind == "class" else [replica.view, replica.namespace]
        if recipe.kind == "setup":
            self._run_setup(recipe, inputs)
            definition = Definition(recipe, replica, replica.view, None, {})
        else:
            modules.module_named(recipe.module, replica.namespace, take_over=replica.takes_over_modules)
            obj = replay.replay(recipe, inputs, namespaces)
            made = parts.find_parts(obj, {id(value) for value in inputs.values()}) if recipe.name else {}
            definition = Definition(recipe, replica, namespaces[0], obj, made)
            modules.publish(definition, take_over=replica.takes_over_modules)
        # The kernel may change or drop these objects, and a worker's own workers must still see what the statement saw.
        small = self._nodes[definition.key].reaches
        definition.seen = {
            key: inputs[name] for name, key in recipe.inputs.items() if key in small and self._body(key).member
        }
        return definition

    def _run_setup(self, recipe: Recipe, inputs: dict[str | int, object]) -> None:
        from nbsafe.snapshot.receiving import setup_cells  # it imports `ast`, which would slow every worker's start

        replica = self._replica
        before = dict(replica.view)
        namespaces = [replica.view, replica.namespace]
        setup_cells.run(recipe, inputs, namespaces, lambda serial: self.definition(records.definition_key(serial)).obj)
        # A function that the cell calls may bind names too. None of this is a task's doing, so none is undone.
        for name, value in list(replica.view.items()):
            if name in recipe.binds:
                replica.bind(name, value)
            elif replica.expected is not None and before.get(name, ABSENT) is not value:
                replica.expected[name] = value

    def inputs_of(self, recipe: Recipe) -> dict[str | int, object]:
        """Load what a statement saw, by global name or site number.

        That is done for each replay, as a decorator may change it. An input that the kernel could not pickle comes as a
        placeholder.
        """
        inputs = {}
        for name, key in recipe.inputs.items():
            try:
                inputs[name] = self._value(key)
            except _OnlyInherited:
                raise NotPortableError(f"what it was defined with is missing: {records.INHERITED.problem}") from None
            except NotPortableError as error:
                if not _was_not_sent(key, self._nodes):
                    raise
                inputs[name] = Placeholder(str(error))
        return inputs

    def _clear_caches(self, key: str) -> None:
        """Tell a class's cached and compiled methods that something which they read has changed.

            class Rates:
                @staticmethod
                @functools.cache
                def of(unit): return TABLE[unit]    # must not go on answering from the old `TABLE`

        A cached function is simply made again, but a class exists once in a process.
        """
        definition = self._replica.definitions.get(records.serial_in(key))
        if definition is None or definition.namespace is not self._replica.namespace:
            return
        try:
            for part in definition.parts.values():
                for method in ("cache_clear", "recompile"):
                    if not isinstance(part, type) and hasattr(type(part), method):
                        getattr(part, method)()
        except Exception as error:  # it would go on giving results for the old values
            self._failures[_EVERY_TASK] = f"`{definition.name}` could not follow a change ({describe_error(error)})"
            self._replica.unrefreshed.add(key)

    # Afterwards.

    def _record_nodes(self) -> None:
        """Note the newest form of each node. Each definition keeps its own, so that it can be sent onward."""
        replica, nodes = self._replica, self._nodes

        # An input's pickle may refer to other inputs.
        def inner_inputs(key: str) -> list[str]:
            return [need for need in nodes[key].needs if need.startswith(INPUT)] if key in nodes else []

        for key, node in nodes.items():
            if key in replica.nodes or key.startswith((GROUP, INPUT)):
                replica.table.put(key, node)
        # The replica holds old definitions weakly, so each one keeps alive those that it needs or reaches.
        for key, recipe in self._recipes.items():
            definition = replica.definitions.get(recipe.serial)
            if definition is None or definition.owner is not replica:
                continue
            own = [key, *reachable(own_keys(nodes[key]), inner_inputs)]
            definition.received = {each: nodes[each] for each in own if each in nodes}
            related = [each for node in definition.received.values() for each in node.needs + node.reaches]
            definition.keeps = [
                replica.definitions.get(self._recipes[each].serial) for each in related if each in self._recipes
            ]

    def _spread_failures(self) -> None:
        """Fail whatever holds a definition that could not be made.

        Such a global is bound to a placeholder that gives the definition's error. The holders' nodes are dropped, so
        that the next snapshot tries them again.
        """
        replica, failures = self._replica, self._failures
        needed = {need for node in self._nodes.values() for need in node.needs}
        for key in [key for key in failures if key in self._recipes]:
            problem, direct = failures[key], replica.table.holders_of(key)
            failures.update(dict.fromkeys(direct, problem))
            holders = replica.table.with_holders(direct)
            for holder in holders:
                failures.setdefault(holder, problem)
                if holder.startswith(GLOBAL):
                    self._bind(holder, Placeholder(problem))
            replica.drop(holders)
            # No name leads to a subclass or a registration, so no placeholder would tell of it.
            if key not in needed and _EVERY_TASK not in failures:
                warnings.warn(problem, RuntimeWarning, stacklevel=1)


def raise_if_failed(failures: dict[str, str], key: str = "") -> None:
    """Raise if the node with this key could not be made, or if no task of the snapshot may run."""
    if problem := failures.get(_EVERY_TASK) or failures.get(key):
        raise NotPortableError(problem)


def _was_not_sent(key: str, nodes: Mapping[str, Node]) -> bool:
    """Whether the kernel could not pickle this value, or a group that it is in."""

    def groups_of(key: str) -> list[str]:
        return [need for need in nodes[key].needs if need.startswith(GROUP) and need in nodes]

    bodies = (nodes[each].body for each in reachable([key], groups_of))
    return any(isinstance(body, Value) and body.pickled and body.pickled.problem for body in bodies)


def _contexts_first(key: str) -> tuple[bool, bool, bool]:
    """A sort key: the directory, then the import path, then other imports, then values."""
    return not key.startswith(CONTEXT), key != CONTEXT + "cwd", key != CONTEXT + "path"


def _without_definitions(keys: list[str], nodes: Mapping[str, Node]) -> list[str]:
    """Return those values that can be loaded before any definition is made."""

    def needs_of(key: str) -> tuple[str, ...]:
        return nodes[key].needs if key in nodes and not key.startswith(DEFINITION) else ()

    is_free: dict[str, bool] = {}
    for key in in_dependency_order(keys, needs_of):
        is_value = key in nodes and not key.startswith(DEFINITION)
        is_free[key] = is_value and all(is_free.get(need, False) for need in nodes[key].needs)
    return [key for key in keys if is_free[key]]


def _in_loading_order(keys: Collection[str], nodes: Mapping[str, Node]) -> list[str]:
    """Put each value after those that its class reads, since `__setstate__` or `__hash__` may use them.

    This is a depth-first order, but for circles: a class may read a global that holds one of its own instances. Such
    a value waits until all else that the class reaches has had its turn. Of several that wait, the smaller go first,
    as a table of instances is likelier to need a single one than the reverse.
    """
    order: list[str] = []
    waiting: dict[str, list[str]] = {}  # by a node that is being visited: the values that hold its object
    waits_for: dict[str, str] = {}  # by a group that is waiting: for which node
    seen: set[str] = set()
    pending = [(key, False) for key in keys]
    while pending:
        key, is_finished = pending.pop()
        if is_finished:
            ready = [key, *sorted(waiting.pop(key), key=lambda each: _weight(each, nodes))]
            needs = (waits_for.get(need, need) for need in nodes[key].needs)
            unfinished = next((need for need in needs if need in waiting), None)
            if unfinished is None:
                order += ready
            else:
                waiting[unfinished] += ready
                if key.startswith(GROUP):
                    waits_for[key] = unfinished
        elif key in nodes and key not in seen:
            seen.add(key)
            waiting[key] = []
            pending += [(key, True), *((other, False) for other in nodes[key].reaches + nodes[key].needs)]
    wanted = set(keys)
    return [key for key in order if key in wanted]


def _weight(key: str, nodes: Mapping[str, Node]) -> int:
    return sum(records.size_of(nodes[each]) for each in (key, *nodes[key].needs) if each in nodes)


def _loading_problem(key: str, error: Exception) -> str:
    what = f"the global `{key.removeprefix(GLOBAL)}`" if key.startswith(GLOBAL) else "a value"
    return f"{what} from the notebook could not be loaded in this process ({describe_error(error)})"


def _replay_problem(recipe: Recipe, error: Exception) -> str:
    import traceback  # it would slow every worker's start

    details = "".join(traceback.format_exception(type(error), error, _from_the_notebook(error))).rstrip()
    if recipe.kind != "setup":
        return f"`{recipe.name}` from {recipe.cell} failed in this process:\n{details}"
    number = recipe.cell.removeprefix("In [").removesuffix("]")
    advice = f"\nIf a later cell has replaced it, run `%portable withdraw {number}`." if number.isdigit() else ""
    return f"the set-up cell {recipe.cell} failed in this process:\n{details}{advice}"


def _from_the_notebook(error: Exception) -> TracebackType | None:
    """Return an error's traceback, without the frames of nbsafe's that come first. None if all are nbsafe's."""
    rest = error.__traceback__
    while rest and str(rest.tb_frame.f_globals.get("__package__")) in (__package__, loading.__package__):
        rest = rest.tb_next
    return rest
