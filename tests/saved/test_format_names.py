"""Each of nbsafe's names that a saved file can call is in a fixture, and still leads somewhere."""

import contextlib
import io
import pickle
import pickletools

import pytest

from nbsafe import entry_points
from nbsafe.snapshot.records import FORMAT
from tests.saved.write_formats import FORMATS

pytestmark = pytest.mark.core

# Tasks named a few more, such as `begin_task` and `follow_directory`, but a task is never saved.
FORMAT_1 = {
    "nbsafe.compiled.boxes": "_box_of",
    "nbsafe.compiled.instances": "_allocate _finish _writable",
    "nbsafe.compiled.remaking": "_arrive _cfunc _deferred_type _define _jitclass _parallel_ufunc _remake _stencil _ufunc",
    "nbsafe.compiled.signatures": "_catch_up",
    "nbsafe.compiled.tracebacks": "_place_now",
    "nbsafe.compiled.type_pickles": "_structref_type",
    "nbsafe.transport.arrays": "open_mapped_file",
    "nbsafe.transport.arrival": "restore_name restore_namespace restore_object",
    "nbsafe.transport.by_value": "bind",
    "nbsafe.transport.errors": "NotPortableError",
    "nbsafe.transport.exceptions": "rebuild",
    "nbsafe.transport.functions": "fill_cell make_cell make_function set_attributes",
    "nbsafe.transport.payload": "Payload",
    "nbsafe.transport.placeholder": "Placeholder",
    "nbsafe.transport.sentinels": "find",
    "nbsafe.transport.unpacking": (
        "find_leaf find_made_by_setup find_namespace find_part global_generator import_if_possible import_name "
        "import_table"
    ),
}
FORMAT_2 = {
    "nbsafe.compiled.cache.tracebacks": "_place_now",
    "nbsafe.compiled.numba_types": "_structref_type",
    "nbsafe.compiled.pickling.added_signatures": "_catch_up",
    "nbsafe.compiled.pickling.box_classes": "_box_of",
    "nbsafe.compiled.pickling.by_value": (
        "_arrive _cfunc _deferred_type _define _jitclass _parallel_ufunc _remake _stencil _structref_constructor _ufunc"
    ),
    "nbsafe.compiled.pickling.instances": "_allocate _finish _writable",
    "nbsafe.definitions.exceptions": "rebuild",
    "nbsafe.pickling.arrays": "open_mapped_file",
    "nbsafe.pickling.by_value": "bind",
    "nbsafe.pickling.entry_points": "restore_name restore_namespace restore_object",
    "nbsafe.pickling.functions": "fill_cell make_cell make_function set_attributes",
    "nbsafe.pickling.loading": (
        "find_bound_by_needed find_input find_leaf find_members find_namespace find_needed_module find_needed_part "
        "global_generator import_container import_if_possible import_name import_table inherited_or members "
        "show_as_main"
    ),
    "nbsafe.pickling.sentinels": "find",
    "nbsafe.wire.errors": "NotPortableError",
    "nbsafe.wire.large": "LargeBytes",
    "nbsafe.wire.placeholder": "Placeholder",
}
NAMES = {
    number: {(module, name) for module, names in table.items() for name in names.split()}
    for number, table in [("1", FORMAT_1), ("2", FORMAT_2)]
}


def names_in(data):
    """The module and name of each global in a pickle, and in the pickles that it holds as bytes."""
    memo, pushed = {}, [None]
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name == "MEMOIZE" or opcode.name.endswith("PUT"):
            memo[len(memo) if argument is None else argument] = pushed[-1]
        elif opcode.name.endswith("GET"):
            pushed.append(memo.get(argument))
        elif opcode.name not in ("FRAME", "PROTO"):
            if opcode.name in ("GLOBAL", "STACK_GLOBAL"):
                yield tuple(argument.split() if argument else pushed[-2:])
            elif isinstance(argument, bytes | bytearray):
                yield from names_in_sections(bytes(argument))
            pushed.append(argument)


def names_in_sections(data):
    """A value's bytes are several pickles and buffers, each at a multiple of 64."""
    for start in range(0, len(data), 64):
        if data.startswith((pickle.PROTO, pickle.NEXT_BUFFER), start):
            with contextlib.suppress(ValueError):  # an array's bytes may start in the same way
                yield from list(names_in(data[start:]))


def names_in_fixtures(number):
    found = set()
    for path in (FORMATS / number).rglob("*.pickle"):
        data = path.read_bytes()
        found.update(names_in(data.partition(b"\n")[2] if data.startswith(b"# nbsafe") else data))
    return {(module, name) for module, name in found if str(module).startswith("nbsafe.") and ".cells." not in module}


@pytest.mark.parametrize("number", NAMES)
def test_the_fixtures_hold_every_name(number):
    assert names_in_fixtures(number) == NAMES[number]


def test_a_new_pickle_calls_only_entry_points_and_public_names():
    others = {(module, name) for module, name in names_in_fixtures(str(FORMAT)) if module != "nbsafe.entry_points"}
    assert others == {("nbsafe.errors", "NotPortableError")}


@pytest.mark.parametrize("name", entry_points.HOMES)
def test_each_entry_point_is_pickled_by_its_frozen_name(name):
    assert list(names_in(pickle.dumps(getattr(entry_points, name)))) == [("nbsafe.entry_points", name)]


@pytest.mark.parametrize(("module", "name"), sorted(NAMES["1"] | NAMES["2"]))
def test_pickle_finds_the_name(module, name):
    assert callable(pickle.Unpickler(io.BytesIO()).find_class(module, name))
