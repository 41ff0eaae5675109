"""For the builder: makes the node of one definition, and those of its inputs and slots.

A worker gets a definition in two steps. It replays the statement with the *inputs* that it saw in the kernel.
Then it sets the *slots*: the attributes, defaults and closure cells, as they are at present.

In the kernel both come from the definition's record. A worker that starts workers of its own has no record, and passes
on the nodes that it received.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import CodeType, ModuleType

from nbsafe.definitions import parts, registry
from nbsafe.definitions.parts import ABSENT, is_instance
from nbsafe.definitions.registry import Definition, Receiver
from nbsafe.definitions.source.bytecode import usage_of
from nbsafe.on_load import OnLoad
from nbsafe.snapshot.pickling import loading
from nbsafe.snapshot.records import DEFINITION, GLOBAL, INPUT, PLAIN, SLOT, Node, SlotAddress, Value, serial_in
from nbsafe.snapshot.sending.inputs import Input
from nbsafe.snapshot.sending.reads import IMPORT, Building, Root, roots_read_by, submodules_of, unique
from nbsafe.snapshot.sending.record import Record, Slot


class DefinitionNodes:
    """Reads one definition as it is constructed. The builder then takes `nodes`, which are the finished ones.

    Those are the definition's own, and those of any inputs that go as ready-made pickles. Values that may belong in a
    group are left with the builder.
    """

    def __init__(self, builder: Building, definition: Definition) -> None:
        self._builder, self._definition = builder, definition
        self._serial = builder.serial_of(definition)
        self._needs: list[Root] = []
        self._reaches: list[Root] = []
        self.nodes: dict[str, Node] = {}
        version, since = self._read_received() if definition.record is None else self._read_record(definition.record)
        recipe = definition.recipe._replace(inputs={name: self._input_key(name) for name in definition.recipe.inputs})
        inner = {place: each for place, serial in recipe.inner.items() if (each := self._definition_with(serial))}
        self._reaches += inner.values()
        if builder.delivery == PLAIN:  # a copy gives the same bytes in any kernel, so it names no cell's number
            serials = {place: builder.serial_of(each) for place, each in inner.items()}
            recipe = recipe._replace(serial=self._serial, inner=serials)
            recipe = recipe._replace(cell="a portable cell", filename=f"<{recipe.module}>")
        needs, reaches = unique(builder.meet(self._needs)), unique(builder.meet(self._reaches))
        self.nodes[builder.key_of(definition)] = Node(version, since, needs, reaches, recipe)

    def _definition_with(self, serial: int) -> Definition | None:
        return self._definition.owner.definitions.get(serial)

    def _input_key(self, name: str | int) -> str:
        return f"{INPUT}{self._serial}:{name}"

    def _read_record(self, record: Record) -> tuple[str, int]:
        """Take what the definition holds and reads. Return its node's `version` and `since`.

        The version changes with each registration on it, and each `cache_clear()`: a worker then makes it again.
        """
        builder = self._builder
        self._needs += record.registrants.values()
        clearings = 0 if builder.delivery == PLAIN else record.clearings
        version = " ".join([*map(builder.key_of, self._needs), str(clearings)])
        self._reaches += roots_read_by(record.usage, builder)
        for name, given in record.inputs.items():
            self._take_input(self._input_key(name), given)
            if given.follows:  # no copy was kept, so the definition is made again when the value changes
                self._needs.append(self._input_key(name))
            else:  # a worker sees the same whether it gets the value or the kept copy
                self._reaches.append(self._input_key(name))
                self._needs += given.definitions
            if isinstance(name, str) and is_instance(module := builder.watch.read_global(name), ModuleType):
                self._reaches += submodules_of(module, record.usage.attributes, builder)
        for slot, value, is_first in record.state(builder.reader_for(PLAIN)):
            if not (is_first and record.cannot_travel(slot, value)):  # a lock, say: the worker has made its own
                self._reaches.append(self._take_slot(slot, value))
        builder.watch.contents += [(contents, PLAIN) for contents in record.watched.values()]
        self._reaches += self._subclasses()
        return version, len(record.registrants) + clearings

    def _take_input(self, key: str, given: Input) -> None:
        """Add one input: the value itself, or the pickle that was kept of it if it has changed since.

        While it is unchanged it goes as the value itself, and so is one object with any global that holds it.
        """
        builder = self._builder
        given.check(builder.reader_for(PLAIN))
        if given.dump is None or not given.has_changed:
            if given.contents:
                builder.watch.contents.append((given.contents, PLAIN))
            self._take_input_value(key, given.get())
            return
        needs: list[Root] = []
        for need, position in given.dump.notes.needs.items():
            if isinstance(need, Input):  # an object inside it that a global names too
                self._take_input(f"{key}.{position}", need)
                needs.append(f"{key}.{position}")
            else:
                needs.append(need)
        body = Value(given.dump.pickled(""), holds_functions=bool(given.dump.notes.usages))
        self.nodes[key] = Node(given.dump.digest, 0, tuple(builder.meet(needs)), builder.reached_by(given.dump), body)

    def _take_input_value(self, key: str, value: object) -> None:
        self._builder.take(key, f"what `{self._definition.name}` was defined with", value, self._definition)

    def _take_slot(self, slot: Slot, value: object) -> str:
        """Take an attribute or default, and return its key."""
        path, step = slot
        how, spelling = step[0], parts.label_of(path, step)
        key = f"{SLOT}{self._serial}{spelling}"
        if how == parts.DISPATCH and value is not ABSENT:
            value = OnLoad(tuple, value)  # it is made afresh each time, so only its content counts
        if step == parts.CODE and isinstance(value, CodeType):
            self._reaches += roots_read_by(usage_of(value), self._builder)
        address = SlotAddress(self._serial, path, step)
        self._builder.take(key, f"`{self._definition.name}{spelling}`", value, self._definition, address)
        return key

    def _subclasses(self) -> Iterator[Root]:
        """Give a class's subclasses, which go along for `__subclasses__()`. Those that were redefined stay behind."""
        cls, builder = self._definition.obj, self._builder
        subclasses: list[type] = type.__subclasses__(cls) if isinstance(cls, type) else []
        for subclass in subclasses:
            found = registry.definition_of(subclass)
            is_named = builder.watch.read_global(found.name if found else subclass.__name__) is subclass
            if found and is_named and found.owner.session == builder.origin.session:
                yield found
            elif is_named and builder.origin.lists_subclasses:
                yield GLOBAL + subclass.__name__  # from an unmarked cell

    def _read_received(self) -> tuple[str, int]:
        """Do the same in a worker. The recipe and inputs go on as they came; slots and globals go as they are here."""
        node = self._definition.received[self._definition.key]
        self._needs += filter(None, map(self._pass_on, node.needs))
        self._reaches += filter(None, map(self._pass_on, node.reaches))
        return "" if self._builder.delivery == PLAIN else node.version, node.since

    def _pass_on(self, key: str) -> Root | None:
        """Take one node that a received definition refers to. None if it is not for the next worker."""
        definition, builder = self._definition, self._builder
        if key.startswith(DEFINITION):
            return self._definition_with(serial_in(key))
        if key.startswith(IMPORT):
            return builder.context(key, loading.import_if_possible, key.removeprefix(IMPORT))
        if key not in definition.received:
            return key if key.startswith(GLOBAL) else None
        node = definition.received[key]
        assert isinstance(node.body, Value) and isinstance(definition.owner, Receiver)
        # A slot is read again from this process's own object, since a task may have changed it.
        if node.body.slot is not None:
            _, path, step = node.body.slot
            value = dict(parts.slots_of(definition.parts[path])).get(step, ABSENT)
            value = value if value is ABSENT else parts.value_to_send(definition.parts[path], step, value)
            return self._take_slot((path, step), value)
        # What is left is an input. It goes as a value if this process has it as an object, or else as it came.
        _, _, name = key.removeprefix(INPUT).partition(":")
        renamed = self._input_key(name)  # a copy has other serials
        if key in definition.seen or node.body.member is not None:
            value = definition.seen[key] if key in definition.seen else definition.owner.input_value(key)
            self._take_input_value(renamed, value)
        else:
            needs = builder.meet(self._pass_on(need) or "" for need in node.needs)
            reaches = builder.meet(filter(None, map(self._pass_on, node.reaches)))
            self.nodes[renamed] = node._replace(needs=tuple(needs), reaches=tuple(reaches))
        return renamed
