"""Libraries that write files, and would write them otherwise for a portable cell. It runs in the kernel and in workers.

Below protocol 4, pickle writes a module's name as plain text, so the tag has no say. `torch.save`, `%store` and
`joblib.Memory` use those protocols, and their files must be exactly as they are unmarked. Their bytes are therefore
edited, to say `__main__`. `joblib.dump` is taught the lambdas of a portable cell.

These hooks do not go through `Hooks.around`, which stands down in a forked worker.

    torch.save, %store, joblib.hash    the pickle is written to a buffer, and each generated module in it is renamed
    torch.load's `safe_globals`        an allowed class is also known as `__main__`'s, as the file names it
    joblib.Memory                      a function's folder is named as for `__main__`
    joblib.dump                        a lambda goes as its bytecode, with a saved module for its globals
    dill.dump_module                   the notebook's variables are not taken for imports from a generated module
    PyYAML                             a class is written as `__main__`'s, and a tag as the plain string that it is
"""

from __future__ import annotations

import codecs
import functools
import importlib
import io
import pickle
import sys
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from nbsafe.definitions import modules, registry
from nbsafe.definitions.module_names import AS_SAVED, PACKAGE
from nbsafe.definitions.parts import is_notebook_function
from nbsafe.definitions.tag import ModuleTag, reducing_tags
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.on_load import OnLoad

_GENERATED = f"{PACKAGE}."
_RISK = "the file may open only with nbsafe"


def install(patches: Patches) -> None:
    """Hook each library when it is imported."""
    for module, hook in _HOOKS.items():
        patches.when_imported(module, functools.partial(hook, patches))


def install_in_worker(patches: Patches) -> None:
    """A task may open a file that says `__main__.Net`, so there `__main__` also answers for the tasks' definitions."""
    install(patches)
    main = sys.modules.get("__main__")

    def find_received(name: str) -> object:
        """Python calls this for a name that `__main__` lacks."""
        found = vars(main).get(name)  # in a worker, `vars` shows the running task's globals
        if not registry.is_portable(found) and (found := modules.received_object(name)) is None:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return found

    if main is not None and "__getattr__" not in vars(main):
        patches.set_attribute(main, "__getattr__", find_received)


def _dump_as_unmarked(dump: Callable[[], object], buffer: io.BytesIO) -> bytes:
    """Run `dump`, which pickles into the empty `buffer`, and give the bytes that it would write unmarked."""
    # A tag may also be kept as data. Of the calls that `torch.load` allows by default, only this one gives a string.
    with reducing_tags(lambda tag: (codecs.encode, (codecs.encode("__main__", "rot13"), "rot13"))):
        dump()
    data = buffer.getvalue()
    with surviving("writing `__main__` into a file", _RISK):
        pieces, copied_to = [], 0
        for start, module, name in _generated_names_in(data):
            if _is_mains(module, name):
                pieces += [data[copied_to:start], b"__main__"]
                copied_to = start + len(module)
        return b"".join([*pieces, data[copied_to:]])  # these protocols have no frames that an edit could spoil
    return data


def _generated_names_in(data: bytes) -> Iterator[tuple[int, str, str]]:
    """Yield the offset, module and name of each such global. The same bytes inside a string are the user's."""
    import pickletools

    file, last = io.BytesIO(data), data.rfind(pickle.GLOBAL + _GENERATED.encode())
    while file.tell() <= last:
        opcode = pickletools.code2op[file.read(1).decode("latin-1")]  # type: ignore[attr-defined]
        if opcode.name == "GLOBAL":  # `genops` would refuse a name outside ASCII
            start, module, name = file.tell(), file.readline().decode().rstrip(), file.readline().decode().rstrip()
            if module.startswith(_GENERATED):
                yield start, module, name
        elif opcode.arg is not None:
            opcode.arg.reader(file)


def _is_mains(module: str, name: str) -> bool:
    """False for a function that has been replaced or wrapped: its name in `__main__` means another."""
    from nbsafe.saved.saving import is_saved_by_name  # a worker that saves nothing is spared this import

    found = modules.published(module, name)
    return found is not None and is_saved_by_name(*found)


def _hook_torch_save(patches: Patches, serialization: Any) -> None:
    """Have `torch.save` write `__main__`, so that `torch.load` needs only the opener's own class."""
    for name in ("_save", "_legacy_save"):  # not `torch.save` itself, which has other names by now
        patches.set_attribute(serialization, name, _torch_saver(getattr(serialization, name)))


def _torch_saver(save: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap one of torch's two writers. It is handed a copy of the `pickle` module, whose pickler edits its bytes."""

    @functools.wraps(save)
    def save_as_unmarked(obj: object, file: object, module: Any, protocol: int, /, *rest: Any, **named: Any) -> Any:
        if not registry.any_portable():
            return save(obj, file, module, protocol, *rest, **named)
        if module.__name__.rpartition(".")[2] in ("dill", "cloudpickle"):  # the file is meant to hold the code
            return save(obj, file, module, protocol if protocol not in range(4) else 4, *rest, **named)

        class Pickler(module.Pickler):  # type: ignore[misc]
            """torch subclasses it."""

            def __init__(self, file: Any, *args: Any, **kwargs: Any) -> None:
                self.__file, self.__buffer = file, io.BytesIO()
                super().__init__(self.__buffer, *args, **kwargs)

            def dump(self, obj: object) -> None:
                self.__file.write(_dump_as_unmarked(functools.partial(super().dump, obj), self.__buffer))

        return save(obj, file, SimpleNamespace(**{**vars(module), "Pickler": Pickler}), protocol, *rest, **named)

    return save_as_unmarked


def _hook_torch_safe_globals(patches: Patches, unpickler: Any) -> None:
    """Have `safe_globals([Net])` allow a portable `Net`, whose module is not the one that the file names."""
    allowed = unpickler._get_user_allowed_globals
    patches.set_attribute(unpickler, "_get_user_allowed_globals", lambda: _AllowedGlobals(allowed()))


class _AllowedGlobals(dict[str, Any]):
    """What `safe_globals` allows, by dotted name. A portable class counts as `__main__.Net`, as the file has it.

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
    """Turn `nbsafe.cells.net_0123.Net` into `__main__.Net`, and leave any other path as it is."""
    return "__main__." + path.removeprefix(_GENERATED).partition(".")[2] if path.startswith(_GENERATED) else path


def _hook_store_magic(patches: Patches, pickleshare: Any) -> None:
    """`%store` writes through pickleshare, with protocol 2. Only that module's own name for pickle is replaced."""

    def dump(obj: object, file: Any, protocol: int | None = None) -> None:
        buffer = io.BytesIO()
        file.write(_dump_as_unmarked(lambda: pickle.dump(obj, buffer, protocol), buffer))

    patches.set_attribute(pickleshare, "pickle", SimpleNamespace(**{**vars(pickleshare.pickle), "dump": dump}))


def _hook_joblib_hash(patches: Patches, hashing: Any) -> None:
    """`joblib.Memory` keys a result on the pickle of its arguments, which must outlast an edit of their cell."""
    dump = hashing.Hasher.dump

    def dump_as_unmarked(hasher: Any, obj: object) -> None:
        if not registry.any_portable():
            return dump(hasher, obj)  # type: ignore[no-any-return]
        data = _dump_as_unmarked(lambda: dump(hasher, obj), hasher.stream)
        hasher.stream.seek(0)
        hasher.stream.truncate()
        hasher.stream.write(data)

    patches.set_attribute(hashing.Hasher, "dump", dump_as_unmarked)


def _hook_joblib_memory(patches: Patches, memory: Any) -> None:
    """It names a function's folder after its module, and for `__main__` after its cell's file as well."""
    get_func_name = memory.get_func_name

    @functools.wraps(get_func_name)
    def get_unmarked_name(func: Any, *args: Any, **kwargs: Any) -> Any:
        if type(getattr(func, "__module__", None)) is ModuleTag:
            function = getattr(func, "__func__", func)
            names = {name: getattr(func, name) for name in ("__name__", "__qualname__") if hasattr(func, name)}
            is_function = type(function) is FunctionType
            func = FunctionType(function.__code__, {}, closure=function.__closure__) if is_function else _Named()
            for name, value in {**names, "__module__": "__main__"}.items():
                setattr(func, name, value)
        return get_func_name(func, *args, **kwargs)

    patches.set_attribute(memory, "get_func_name", get_unmarked_name)


class _Named:
    """Has only the names of a callable that has no source file."""


def _hook_joblib_dump(patches: Patches, numpy_pickle: Any) -> None:
    """`joblib.dump(make_pipeline(FunctionTransformer(lambda X: X**2)), path)` would raise `PicklingError`."""

    def reducer_override(pickler: object, obj: Any) -> Any:
        """Only what would otherwise fail, so any file that could be written unmarked has the same bytes."""
        is_nameless = type(obj) is FunctionType and "<" in obj.__qualname__
        if not (is_nameless or type(obj) is CellType):
            return NotImplemented
        from nbsafe.saved import saving
        from nbsafe.snapshot.pickling import by_value, functions

        if not is_nameless:
            return functions.reduce_cell(obj, _module_by_name)
        is_from_file = str(obj.__globals__.get("__name__")).endswith(AS_SAVED)
        if is_from_file or (is_notebook_function(obj) and (registry.is_portable(obj) or by_value.goes_by_value(obj))):
            return saving.reduce_nameless_function(obj)
        return NotImplemented

    if not hasattr(numpy_pickle.NumpyPickler, "reducer_override"):
        patches.set_attribute(numpy_pickle.NumpyPickler, "reducer_override", reducer_override)


def _module_by_name(contents: Any) -> object:
    """A closure may hold a module that its outer function imported."""
    return OnLoad(importlib.import_module, contents.__name__) if type(contents) is ModuleType else contents


def _hook_dill_session(patches: Patches, session: Any) -> None:
    """`dump_module(refimported=True)` saves only the name of what another module has, and ours show every global."""
    look_up = session._lookup_module

    def look_up_as_unmarked(found: Any, name: str, obj: object, main: object) -> Any:
        for table, key in ((found.by_name, name), (found.by_id, id(obj))):
            table[key] = [entry for entry in table[key] if not entry[-1].startswith(_GENERATED)]  # that is its module
        return look_up(found, name, obj, main)

    patches.set_attribute(session, "_lookup_module", look_up_as_unmarked)


def _hook_yaml(patches: Patches, yaml: Any) -> None:
    """Have `yaml.dump` name a portable class as `__main__`'s.

    PyYAML also looks a string's exact type up, and would refuse a `__module__` that is kept as data.
    """
    represent = yaml.representer.BaseRepresenter.represent_data

    def represent_as_unmarked(dumper: Any, data: object) -> Any:
        node = represent(dumper, data)  # its tag is like "tag:yaml.org,2002:python/object:MODULE.NAME"
        kind, _, path = str(node.tag).rpartition(":")
        if path.startswith(_GENERATED):
            node.tag = f"{kind}:{_unmarked(path)}"
        return node

    patches.set_attribute(yaml.representer.BaseRepresenter, "represent_data", represent_as_unmarked)
    dumpers = [yaml.representer.SafeRepresenter]
    for dumper in dumpers:
        dumpers += dumper.__subclasses__()
        if "yaml_representers" in vars(dumper):
            patches.set_item(dumper.yaml_representers, ModuleTag, lambda dumper, tag: dumper.represent_data(str(tag)))


_HOOKS = {
    "torch.serialization": _hook_torch_save,
    "torch._weights_only_unpickler": _hook_torch_safe_globals,
    "IPython.external.pickleshare": _hook_store_magic,
    "pickleshare": _hook_store_magic,  # before IPython 9
    "joblib.hashing": _hook_joblib_hash,
    "joblib.memory": _hook_joblib_memory,
    "joblib.numpy_pickle": _hook_joblib_dump,
    "dill.session": _hook_dill_session,
    "yaml": _hook_yaml,
}
