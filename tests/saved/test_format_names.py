"""Each of nbsafe's dotted names that a file of format 1 can hold is in a fixture, and still leads somewhere."""

import contextlib
import io
import pickle
import pickletools

import pytest

from tests.saved.write_formats import FORMATS

pytestmark = pytest.mark.core

# Tasks also named `arrival.begin_task`, `load_task` and `restore_global`, but a task is never saved.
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
NAMES = {(module, name) for module, names in FORMAT_1.items() for name in names.split()}


def names_in(data):
    """The module and name of each global in a pickle, and in the pickles that it holds as bytes."""
    memo, pushed = {}, []
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name == "MEMOIZE" or opcode.name.endswith("PUT"):
            memo[len(memo) if argument is None else argument] = pushed[-1]
        elif opcode.name.endswith("GET"):
            pushed.append(memo[argument])
        elif opcode.name != "FRAME":
            if opcode.name in ("GLOBAL", "STACK_GLOBAL"):
                yield tuple(argument.split() if argument else pushed[-2:])
            elif isinstance(argument, bytes | bytearray) and argument.startswith(pickle.PROTO):
                with contextlib.suppress(ValueError):  # an array's bytes may start in the same way
                    yield from list(names_in(bytes(argument)))
            pushed.append(argument)


def test_the_fixtures_hold_every_name():
    found = set()
    for path in (FORMATS / "1").rglob("*.pickle"):
        data = path.read_bytes()
        found.update(names_in(data.partition(b"\n")[2] if data.startswith(b"# nbsafe") else data))
    assert {each for each in found if str(each[0]).startswith(("nbsafe.transport", "nbsafe.compiled"))} == NAMES


@pytest.mark.parametrize(("module", "name"), sorted(NAMES))
def test_pickle_finds_the_name(module, name):
    assert callable(pickle.Unpickler(io.BytesIO()).find_class(module, name))
