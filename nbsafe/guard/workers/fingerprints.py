"""Tells whether a value has changed in a way that its user would call a change.

The kernel takes a fingerprint of every variable when it forks (NB301), and a worker of its task's globals around the
task (NB401). What is sent to workers never depends on one: snapshots use the exact comparison in
`snapshot/pickling/contents.py`. That would not serve here, because a fingerprint must

- run none of the value's code, since most variables have nothing to do with the call;
- cost a few milliseconds at most, and keep nothing alive, so a very large value is sampled;
- stay the same when an unchanged cell is run again, or when reading an object fills a cache inside it.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from itertools import islice
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import xxhash

from nbsafe.definitions.parts import ATOMS, own_variables
from nbsafe.guard.objects import PROCESS_WIDE, has_class, is_a, is_from_notebook, is_users_own, own_name
from nbsafe.snapshot.pickling.arrays import is_array, shares_memory

_SAMPLE = 300  # items of a long container, array or column
_COLLECTIONS: tuple[Any, ...] = (list, tuple, deque, set, frozenset)
_SHOWN_BY_REPR = r"(pathlib|datetime|decimal|fractions|re|enum)\.|numpy\.generic$|_?collections\._tuplegetter"
_RECORDS = r".*\.(BaseEstimator|SimpleNamespace|Namespace)$"

# Something hashable that stands for one object, and the objects inside it that are to be described in their turn.
Description = tuple[Hashable, Iterable[Any]]


class Effort(NamedTuple):
    """How much of a value is read whole. The rest is sampled, or left out."""

    objects: int
    array_bytes: int
    items: int  # of one flat list or dict


THOROUGH, BRIEF = Effort(1000, 32_000_000, 100_000), Effort(50, 500_000, 2000)


def fingerprint(value: object, effort: Effort = THOROUGH, *, inside_libraries: bool = False) -> int:
    """A number that changes with the value. Only two from the same process, with the same effort, can be compared.

    A library's object counts as unchanged, since a client or a thread changes by itself; unless `inside_libraries`.
    Equal fingerprints do not prove that nothing has changed, as only the nearest objects of a large value are read.
    """
    describer, queue, found = _Describer(effort, inside_libraries), [value], []
    try:
        for each in queue:
            summary, inner = describer.describe(each)
            found.append(summary)
            queue.extend(islice(inner, effort.objects - len(queue)))
        return hash(tuple(found))
    except Exception:  # another thread is changing it, or its class is odd
        return id(value)


def of_code(code: object) -> Hashable:
    """What a piece of code does, or one of its constants. It leaves out line numbers, which a new comment changes."""
    if isinstance(code, CodeType):
        return code.co_code, code.co_names, tuple(map(of_code, code.co_consts))
    return frozenset(map(repr, code)) if isinstance(code, frozenset) else repr(code)


class _Describer:
    """Describes the objects of one value, and counts down the bytes that may still be read whole."""

    def __init__(self, effort: Effort, inside_libraries: bool) -> None:
        self.inside_libraries, self.bytes_left, self.most_items = inside_libraries, effort.array_bytes, effort.items

    def describe(self, value: Any) -> Description:
        cls = type(value)
        if cls in (str, bytes, bytearray):
            sample = value[:: len(value) // self.most_items + 1]
            return (len(value), bytes(sample) if cls is bytearray else sample), ()
        if cls in ATOMS:
            return hex(value) if cls is int else repr(value), ()  # -1 and -2 hash alike, and each NaN differently
        if is_a(value, dict):
            keys = dict.keys(value)
            return self.describe_items(len(keys), [*islice(dict.values(value), self.most_items)], keys)
        if base := next((base for base in _COLLECTIONS if is_a(value, base)), None):
            items = value if cls in (list, tuple) else list(islice(base.__iter__(value), self.most_items))
            if base in (set, frozenset) and ATOMS.issuperset(map(type, items)):
                items.sort(key=hash)  # equal sets that were filled in different orders list their items differently
            return self.describe_items(base.__len__(value), items)
        if cls is FunctionType:
            # A cache fills as the function is merely called, as `functools.singledispatch`'s does.
            cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
            held = [cell.cell_contents for name, cell in cells.items() if name != "__class__" and "cache" not in name]
            return of_code(value.__code__), [value.__defaults__, value.__kwdefaults__, *held]
        if cls in (staticmethod, classmethod, property):
            return None, [value.fget if cls is property else value.__func__]
        if is_a(value, type) and is_from_notebook(value):
            return value.__name__, [each for name, each in vars(value).items() if _is_written_by_user(name, each)]
        if is_a(value, type) or is_a(value, ModuleType) or cls is MemberDescriptorType:
            return value.__name__, ()
        return self.describe_array(value) if is_array(value) else self.describe_instance(value)

    def describe_items(self, size: int, items: Sequence[Any], keys: Iterable[Any] = ()) -> Description:
        """A run of numbers or strings is hashed whole. Unless it is such a run and long, some items are described."""
        whole, some_keys = None, list(islice(keys, _SAMPLE))
        if len(items) <= self.most_items and self.bytes_left > 0 and ATOMS.issuperset(map(type, items)):
            self.bytes_left -= 100 * len(items)
            whole = hash(tuple(items))
        sample = items[:: len(items) // (_SAMPLE + 1) + 1] if whole is None or len(items) <= _SAMPLE else ()
        return (size, whole), [*sample, *some_keys]

    def describe_array(self, array: Any) -> Description:
        # Every process sees a write to shared memory, so no worker is behind and no write is lost.
        if shares_memory(array):
            return id(array), ()
        if array.nbytes <= self.bytes_left and not array.dtype.hasobject:
            self.bytes_left -= array.nbytes
            digest = xxhash.xxh3_64_intdigest(array.__array__().ravel("K").view("u1").data)
            return (array.shape, array.flags.f_contiguous, array.dtype.str, digest), ()
        sample = array.flat[:: array.size // _SAMPLE + 1]
        return (array.shape, sample) if array.dtype.hasobject else ((array.shape, sample.tobytes()), ())

    def describe_instance(self, value: Any) -> Description:
        """Describes a table by its columns, a wrapper by its function, and a record by its attributes.

        A record is an instance of one of the user's classes, a scikit-learn estimator or a namespace.
        """
        cls = type(value)
        if has_class(value, r"pandas\.(.*\.)?DataFrame$"):
            columns = (_data_of(column) for _, column in islice(value.items(), _SAMPLE // 6))
            return (_some_of(value.columns), _some_of(value.index)), columns
        if has_class(value, r"pandas\.(.*\.)?Series$"):
            return _some_of(value.index), [_data_of(value)]
        if "__wrapped__" in own_variables(value):
            return None, [own_variables(value)["__wrapped__"]]
        if (is_users_own(value) or has_class(value, _RECORDS)) and not own_name(value):
            return cls.__name__, [state_of(value, self.inside_libraries)]
        if has_class(value, _SHOWN_BY_REPR):
            return repr(value), ()
        if not self.inside_libraries or has_class(value, PROCESS_WIDE):
            return id(value), ()
        if has_class(value, r"torch\.Tensor$"):  # its private `_version` counts changes in place
            return (id(value), value.is_shared() or value._version), ()
        return id(value), [state_of(value, with_private_containers=True)]


def _data_of(column: Any) -> object:
    """A pandas column's array if it holds numbers, and otherwise the text of a sample."""
    is_numeric = is_array(column.values) and not column.values.dtype.hasobject
    return column.values if is_numeric else _some_of(column.array)


def _some_of(values: Any) -> str:
    """The text of a sample of a pandas index or column."""
    return repr([len(values), *values[:: len(values) // _SAMPLE + 1]])


def state_of(value: object, with_private_containers: bool = False) -> dict[str, object]:
    """Its public attributes, and for the user's own classes its public slots.

    The others, like a `cached_property`, are often caches, which fill without changing any result. With
    `with_private_containers`, a private dict, list or set counts too, unless "cache" is in its name.
    """
    state = {name: each for name, each in own_variables(value).items() if type(name) is str}
    for name, member in (item for base in type(value).__mro__[:-1] for item in vars(base).items()):
        if type(member) is MemberDescriptorType and is_users_own(value):
            with contextlib.suppress(AttributeError):  # the slot has not been set
                state[name] = member.__get__(value)
        elif type(member).__name__ == "cached_property":
            state.pop(name, None)
    return {
        name: each
        for name, each in state.items()
        if name[:1] != "_" or (with_private_containers and type(each) in (dict, list, set) and "cache" not in name)
    }


def _is_written_by_user(name: str, member: object) -> bool:
    """Whether a class's member is from its source, rather than what Python or a dataclass puts into a class."""
    is_method = type(member) is FunctionType and member.__code__.co_filename != "<string>"
    is_enum_bookkeeping = name.startswith("_") and name.endswith("_")  # a `Flag` keeps the combinations used
    return is_method or not (name.startswith(("__", "_abc_")) or is_enum_bookkeeping)
