"""Makes what a replica lacks of one parcel: first the definitions, in the kernel's order, then the present state."""

from __future__ import annotations

import contextlib
import traceback
import warnings
import weakref
from types import TracebackType
from typing import TYPE_CHECKING, Any

from nbsafe.definitions import modules, parts, registry
from nbsafe.definitions.parts import ABSENT
from nbsafe.definitions.registry import Definition
from nbsafe.pickling import entry_points, loading
from nbsafe.receiving import replay
from nbsafe.wire import records
from nbsafe.wire.errors import NotPortableError
from nbsafe.wire.payload import Payload
from nbsafe.wire.placeholder import Placeholder, describe_error
from nbsafe.wire.records import (
    CONTEXT,
    EVERY_TASK,
    GLOBAL,
    INPUT,
    PLAIN,
    Blob,
    Cargo,
    Node,
    Path,
    Recipe,
    Value,
    definition_key,
)

if TYPE_CHECKING:
    from nbsafe.receiving.replica import Replica


class Restoration:
    def __init__(self, replica: Replica, nodes: dict[str, Node], cargo: Cargo) -> None:
        self._replica, self._nodes, self._route = replica, nodes, cargo.route
        self._surroundings = loading.Surroundings(self._find_part, replica.view, cargo.leaves)
        self._recipes = {key: node.body for key, node in nodes.items() if isinstance(node.body, Recipe)}
        self._alive = [replica.definitions.get(recipe.serial) for recipe in self._recipes.values()]
        self._failures: dict[str, str] = {}
        self._started: set[str] = set()

    def run(self, refreshed: list[str]) -> dict[str, str]:
        replica, nodes = self._replica, self._nodes
        missing = [key for key, recipe in self._recipes.items() if recipe.serial not in replica.definitions]
        values = [key for key in nodes if key not in self._recipes and not self._is_loaded(key)]
        values = records.in_loading_order(values, nodes)
        values.sort(key=lambda key: (not key.startswith(CONTEXT), key != CONTEXT + "cwd", key != CONTEXT + "path"))
        bound_by_setup = {GLOBAL + name for key in missing for name in self._recipes[key].binds}
        for key in values:
            if not any(nodes[each].needs for each in self._group(key)) and key not in bound_by_setup:
                self._load(key)
        for key in sorted(missing, key=lambda key: self._recipes[key].serial):
            self._make(key)
        for key in values:
            self._load(key)
        for key in refreshed:
            self._clear_caches(key)
        return self._conclude()

    def _conclude(self) -> dict[str, str]:
        replica, failures = self._replica, self._failures
        for key, node in self._nodes.items():
            if key in replica.table:
                replica.holdings.put(key, node)
                if not replica.in_place and self._is_latest(key):
                    replica.at_home[key] = node
        for key, recipe in self._recipes.items():
            if (definition := replica.definitions.get(recipe.serial)) is not None:
                node = self._nodes[key]
                related = (self._recipes.get(other) for other in node.needs + node.reaches)
                definition.keeps = [replica.definitions.get(other.serial) for other in related if other]
        needed = {need for node in self._nodes.values() for need in node.needs}
        for key in [key for key in failures if key in self._recipes]:
            holders = replica.holdings.with_holders(replica.holdings.holders_of(key))
            failures.update(dict.fromkeys(replica.holdings.holders_of(key), failures[key]))
            for holder in holders:
                failures.setdefault(holder, failures[key])
                if holder.startswith(GLOBAL):
                    self._bind(holder, Placeholder(failures[key]))
            replica.drop(holders)
            if key not in needed and EVERY_TASK not in failures:
                warnings.warn(failures[key], RuntimeWarning, stacklevel=1)
        return failures

    def _group(self, key: str) -> tuple[str, ...]:
        body = self._nodes[key].body
        return (
            tuple(member for member in body.group if member in self._nodes)
            if isinstance(body, Value) and body.group
            else (key,)
        )

    def _load(self, key: str) -> None:
        node, replica = self._nodes[key], self._replica
        assert isinstance(node.body, Value)
        if self._is_loaded(key) or key in self._failures:
            return
        blob, members = node.body.blob, node.body.group or (key,)
        try:
            loaded = ABSENT if blob is None else loading.unpack(blob, self._surroundings)
            values = loaded if node.body.group else (loaded,)
        except Exception as error:
            problem = str(error) if isinstance(error, NotPortableError) else _loading_problem(key, error)
            values = [Placeholder(problem)] * len(members)
            if blob is not None and not blob.problem:  # the cause is here and may pass, so the next task tries again
                self._failures.update(dict.fromkeys(members, problem))
        batch = object()
        for member, value in zip(members, values, strict=True):
            if member in self._nodes:
                if member not in replica.table or not self._was_changed_here(member, value):
                    self._bind(member, value)
                if member not in self._failures:
                    replica.holdings.put(member, self._nodes[member])
                    replica.loaded_with[member] = batch

    def _is_loaded(self, key: str) -> bool:
        """Values that share an object, but arrived apart, are loaded again together."""
        batches = {self._replica.loaded_with.get(member) for member in self._group(key)}
        return len(batches) == 1 and all(member in self._replica.table for member in self._group(key))

    def _was_changed_here(self, key: str, fresh: object) -> bool:
        """What an initializer or a cache put in a value matters more than what that shares with another."""
        from nbsafe.pickling.values import Packed

        body = self._nodes[key].body
        assert isinstance(body, Value)
        if body.slot is None:
            held = self._replica.view.get(key[len(GLOBAL) :], ABSENT)
        else:
            held = dict(parts.slots_of(self._find_part(*body.slot[:2]))).get(body.slot[2], ABSENT)
        return Packed(held, self._replica).digest != Packed(fresh, self._replica).digest

    def _bind(self, key: str, value: object) -> None:
        replica, body = self._replica, self._nodes[key].body if key in self._nodes else Value(None)
        assert isinstance(body, Value)
        if body.slot is not None:
            serial, path, step = body.slot
            if definition_key(serial) not in self._failures and self._may_change(serial, key):
                parts.set_slot(self._find_part(serial, path), step, value)
        elif key.startswith(INPUT):
            replica.inputs[key] = value
        elif key.startswith(GLOBAL):
            name = key[len(GLOBAL) :]
            if value is ABSENT and name not in replica.sent_names:
                return  # the kernel never had it, so it is the worker's own
            replica.sent_names.add(name)
            for namespace in (replica.view, replica.home) if self._is_latest(key) else (replica.view,):
                if value is ABSENT:
                    namespace.pop(name, None)
                else:
                    namespace[name] = value

    def _may_change(self, serial: int, slot: str) -> bool:
        """All views share a class, and inside the kernel it is the notebook's own."""
        recipe = self._recipes.get(definition_key(serial))
        if recipe is None or recipe.kind != "class":
            return True
        return entry_points.kernel_of(self._replica.session) is None and self._is_latest(slot)

    def _is_latest(self, key: str) -> bool:
        """Dask delivers a task when its inputs are ready, which may be after one that was sent later."""
        at_home, node = self._replica.at_home.get(key), self._nodes.get(key)
        return self._route == PLAIN or at_home is None or node is None or node.since >= at_home.since

    def _find_part(self, serial: int, path: Path) -> object:
        key = definition_key(serial)
        if serial not in self._replica.definitions and key in self._recipes:
            self._make(key)
        definition = self._replica.definitions.get(serial)
        if definition is None:
            raise NotPortableError(self._failures.get(key, "a definition refers to itself before it is made"))
        return definition.parts[path] if path else definition.obj

    def _make(self, key: str) -> None:
        replica, recipe = self._replica, self._recipes[key]
        if key in self._started:
            return
        self._started.add(key)
        try:
            definition = entry_points.kernels_own(replica, recipe) or self._replay(recipe)
        except Exception as error:
            what = "the set-up cell" if recipe.kind == "setup" else f"`{recipe.name}` from"
            details = "".join(traceback.format_exception(type(error), error, _from_the_notebook(error))).rstrip()
            self._failures[key] = f"{what} {recipe.cell} failed in this process:\n{details}"
            if recipe.kind == "setup":
                self._failures.setdefault(EVERY_TASK, self._failures[key])
            return
        self._alive.append(definition)
        replica.definitions[recipe.serial] = definition
        is_named = bool(definition.parts) and recipe.name != "_"
        replica.keep_as_latest(recipe.name if is_named else recipe.source, definition)
        replica.holdings.put(key, self._nodes[key])
        weakref.finalize(definition, replica.dead.append, recipe.serial).atexit = False

    def _replay(self, recipe: Recipe) -> Definition:
        replica = self._replica
        inputs = {name: self._input(given) for name, given in recipe.inputs.items()}
        registry.add_portable_file(recipe.filename)
        namespaces = [replica.home, replica.view] if recipe.kind == "class" else [replica.view, replica.home]
        light = recipe._replace(inputs=dict.fromkeys(recipe.inputs, ""))
        if recipe.kind == "setup":
            with contextlib.suppress(*[Exception] * recipe.may_fail):
                replay.run_setup(recipe, inputs, namespaces, lambda serial: self._find_part(serial, ()))
            replica.sent_names.update(recipe.binds)
            return Definition(light, replica, namespaces[0], None, {})
        modules.module_named(recipe.module, replica.home)
        obj = replay.replay(recipe, inputs, namespaces)
        made = parts.find_parts(obj, {id(value) for value in inputs.values()}) if recipe.name else {}
        definition = Definition(light, replica, namespaces[0], obj, made)
        modules.publish(definition, take_over=replica.in_place)
        return definition

    def _input(self, given: Blob | str) -> Any:
        if isinstance(given, Blob):
            if isinstance(given.data, Payload):
                given.data.hold()
            return loading.unpack(given, self._surroundings)
        self._load(given)
        return self._replica.inputs[given]

    def _clear_caches(self, key: str) -> None:
        """A class stays, so its cached and compiled methods have to be told that what they read has changed."""
        body = self._replica.table[key].body if key in self._replica.table else None
        definition = self._replica.definitions.get(body.serial) if isinstance(body, Recipe) else None
        for part in definition.parts.values() if definition else ():
            for method in ("cache_clear", "recompile"):
                if not isinstance(part, type) and hasattr(type(part), method):
                    with contextlib.suppress(Exception):
                        getattr(part, method)()


def _loading_problem(key: str, error: Exception) -> str:
    what = f"the global `{key[len(GLOBAL) :]}`" if key.startswith(GLOBAL) else "a value"
    return f"{what} from the notebook could not be loaded in this process ({describe_error(error)})"


def _from_the_notebook(error: Exception) -> TracebackType | None:
    """Its traceback, without the frames of nbsafe's that come first."""
    rest = error.__traceback__
    while rest and str(rest.tb_frame.f_globals.get("__name__")).startswith(("nbsafe.receiving.", "nbsafe.pickling.")):
        rest = rest.tb_next
    return rest
