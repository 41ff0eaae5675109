"""`torch.save` and `torch.load`.

Torch pickles with protocol 2, which holds only a class's module and name, and its default loader refuses any other. So
the values go to the store, under a module name that holds their digest, and the file is given that name.
"""

from __future__ import annotations

import codecs
import io
import pickletools
from types import SimpleNamespace
from typing import Any

from nbsafe.definitions import lookups, registry
from nbsafe.definitions.module_names import PACKAGE
from nbsafe.definitions.tag import ModuleTag
from nbsafe.hooks.faults import surviving
from nbsafe.libraries.by_name import UNSAVED_VALUES
from nbsafe.libraries.hooks import Hooks, Proceed
from nbsafe.snapshot.sending import saving

_GENERATED = f"{PACKAGE}."


def hook_save(hooks: Hooks, serialization: Any) -> None:
    def save(proceed: Proceed, obj: object, file: object, module: Any, protocol: int, *rest: Any, **named: Any) -> Any:
        if protocol not in range(4):
            return proceed(obj, file, module, protocol, *rest, **named)  # the file holds everything
        saving.flush()  # what other picklers have looked up must not be taken for this one's
        return proceed(obj, file, _naming_values(module), protocol, *rest, **named)

    for name in ("_save", "_legacy_save"):  # not `torch.save` itself, which has other names by now
        hooks.around(serialization, name, lambda args: not registry.any_portable(), UNSAVED_VALUES)(save)


def _naming_values(pickle_module: Any) -> Any:
    """The same module, but for its pickler, which torch subclasses."""

    class Pickler(pickle_module.Pickler):  # type: ignore[misc]
        def __init__(self, file: Any, *rest: Any, **named: Any) -> None:
            self.__file, self.__buffer = file, io.BytesIO()
            super().__init__(self.__buffer, *rest, **named)

        def reducer_override(self, obj: object) -> Any:
            if type(obj) is ModuleTag:
                # A `__module__` kept as data. Of the calls that the default loader allows, only this gives a string.
                return codecs.encode, (codecs.encode(obj, "rot13"), "rot13")
            inherited = getattr(super(), "reducer_override", None)
            return inherited(obj) if inherited else NotImplemented

        def dump(self, obj: object) -> None:
            super().dump(obj)
            data = self.__buffer.getvalue()
            with surviving("saving the values of portable definitions", UNSAVED_VALUES):
                data = _with_lasting_names(data)
            self.__file.write(data)
            saving.flush()  # now: a checkpoint must outlive a kernel that dies in this cell

    return SimpleNamespace(**{**vars(pickle_module), "Pickler": Pickler})


def _with_lasting_names(data: bytes) -> bytes:
    """These protocols have no frames or offsets that an edit could spoil."""
    pieces, copied_to = [], 0
    for start in _generated_names_in(data):
        end = data.index(b"\n", start)
        module, name = data[start:end].decode(), data[end + 1 : data.index(b"\n", end + 1)].decode()
        if lasting := saving.lasting_module(module, name, mention=True):
            lookups.forget(module, name)
            pieces += [data[copied_to:start], lasting.encode()]
            copied_to = end
    return b"".join([*pieces, data[copied_to:]])


def _generated_names_in(data: bytes) -> list[int]:
    """The offsets of their modules' names. The same bytes inside a string are the user's, and stay."""
    prefix = _GENERATED.encode()
    file, found = io.BytesIO(data), []
    last = data.rfind(b"c" + prefix)
    while file.tell() <= last:
        opcode = pickletools.code2op[file.read(1).decode("latin-1")]  # type: ignore[attr-defined]
        if opcode.name == "GLOBAL":  # `genops` would refuse a name outside ASCII
            found += [file.tell()] if data.startswith(prefix, file.tell()) else []
            file.readline(), file.readline()
        elif opcode.arg is not None:
            opcode.arg.reader(file)
    return found


def hook_safe_globals(hooks: Hooks, unpickler: Any) -> None:
    @hooks.around(unpickler, "_get_user_allowed_globals")
    def allowed(proceed: Proceed) -> _ByNameInNotebook:
        return _ByNameInNotebook(proceed())


class _ByNameInNotebook(dict[str, Any]):
    """What `safe_globals` allows. Unmarked, a class is `__main__.Net` whatever its cell and values, and so it is here.

    The loader takes the allowed object itself, and imports nothing that the file names.
    """

    def __init__(self, allowed: dict[str, Any]) -> None:
        super().__init__(allowed)
        self._unmarked = {_unmarked(path): obj for path, obj in allowed.items()}

    def __contains__(self, path: object) -> bool:
        return _unmarked(str(path)) in self._unmarked

    def __missing__(self, path: str) -> Any:
        return self._unmarked[_unmarked(path)]


def _unmarked(path: str) -> str:
    return "__main__." + path.removeprefix(_GENERATED).partition(".")[2] if path.startswith(_GENERATED) else path
