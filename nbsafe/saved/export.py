"""`%portable export`: some of the notebook's names as a plain module that does not need nbsafe. It runs in the kernel.

The writer is the one that a save uses. An export differs in being whole: it includes set-up cells, and any value that
is not written as source goes into one pickle beside the module. The command itself is `notebook/magics/export.py`.

    RATE = 0.1                  a small value is written as source
    table = _saved('table')     any other is read from `<module>.values.pickle`, in the order of these lines

What can be neither written nor pickled is listed, with the reason, in a comment at the top of the module.
"""

from __future__ import annotations

import ast
import copyreg
import hashlib
import importlib
import io
import operator
import pickle
import pkgutil
import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from nbsafe.compiled import inspection
from nbsafe.compiled.kinds import Kind, kind_of
from nbsafe.definitions import registry
from nbsafe.definitions.parts import ABSENT, ATOMS, is_importable
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source import statements
from nbsafe.definitions.tag import ModuleTag
from nbsafe.graphs import in_dependency_order
from nbsafe.saved.writer import helpers
from nbsafe.saved.writer.expressions import reduce_wrapper
from nbsafe.saved.writer.functions import FunctionSource
from nbsafe.saved.writer.imports import import_lines, package_of
from nbsafe.saved.writer.module import ModuleWriter, NotWritable, Section
from nbsafe.saved.writer.needs import (
    ModuleNeeds,
    Need,
    Statement,
    ValueSource,
    attributes_of,
    inputs_of,
    usage_of_definition,
)
from nbsafe.saved.writer.source_text import edited
from nbsafe.snapshot.sending.origin import Origin

_ONLY_IN_IPYTHON = ("In", "Out", "get_ipython")
_IPYTHON_CALLS = ("run_line_magic", "run_cell_magic", "system", "getoutput")  # what `%` and `!` are turned into
_MARKER = re.compile(r"(?m)^\s*#\s*nbsafe:\s*portable.*\n")
_PROTOCOL = 5
_FUNCTION_STATE = ("__name__", "__qualname__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__")
_FROM_A_FILE = "came from a saved file; run the cell that defines it, and make this again"


class ExportNeeds(ModuleNeeds):
    """What an export needs: all that any written module does, with set-up cells and the values that need a pickle."""

    def __init__(self, origin: Origin) -> None:
        super().__init__(origin, origin.namespace)
        self.global_names.update({key: resource.name for key, resource in origin.setups.resources().items()})
        self.magics: list[str] = []  # the lines that were left out of set-up cells

    def setup_of(self, name: str, value: object) -> Definition | None:
        """Find the set-up cell that bound the name to this value, other than by an import."""
        origin = self.origin
        if not origin.setups.owns(name) or value is not self.namespace[name] or import_lines(name, value, origin):
            return None
        return next((setup for setup in reversed(list(origin.setups)) if name in setup.recipe.binds), None)

    def setup_around(self, need: object) -> Definition | None:
        """Find the set-up cell in which this definition's statement stands. None for any other need."""
        serial = need.recipe.serial if isinstance(need, Definition) else None
        return next((setup for setup in self.origin.setups if serial in setup.recipe.inner.values()), None)

    def of_global(self, name: str, value: object) -> list[Need]:
        if setup := self.setup_of(name, value):
            return [setup, *(self.of_value(value, name) if registry.is_portable(value) else ())]
        return super().of_global(name, value)

    def find_source(self, value: object, name: str) -> ValueSource:
        if name in _ONLY_IN_IPYTHON and value is self.origin.shell_values.get(name):
            return ValueSource(None, [], {}, "only IPython has it, and a line that starts with % or ! needs it")
        source = super().find_source(value, name)
        return source if source.expression else self._try_pickling(value)

    def _try_pickling(self, value: object) -> ValueSource:
        """Pickle a value to nowhere, to learn which code and objects it holds, or why it cannot be exported.

        A failure would spoil the real pickler, whose one stream and memo serve all the module's values.
        """
        code: dict[int, Any] = {}

        def note(obj: object) -> str:
            code[id(obj)] = obj
            return "_"

        pickler = ExportPickler(SimpleNamespace(write=lambda piece: None), self, note)
        try:
            pickler.dump(value)
        except Exception as error:  # the user's reducers may raise anything
            problem = str(error) if isinstance(error, NotWritable) else f"{type(error).__name__}: {error}"
            return ValueSource(None, [], {}, problem)
        met = {key: obj for key, (_, obj) in pickler.memo.copy().items() if type(obj) not in (tuple, *ATOMS)}
        return ValueSource(None, list(code.values()), met)

    def read_definition(self, definition: Definition) -> Statement:
        """Put together a definition's statement, with two cases for set-up cells.

        A set-up cell is written whole, with `pass` for the lines that only IPython can run. A definition inside one
        has no text of its own, and needs only that cell and the attributes that have been changed since.
        """
        usage = usage_of_definition(definition)
        if setup := self.setup_around(definition):  # the whole cell is written, and makes it
            changed = [each for each in attributes_of(definition) if not each.is_original]
            return Statement("", usage, attributes=changed, companions=[setup, *definition.record.registrants.values()])
        if definition.kind != "setup":
            return super().read_definition(definition)
        cell = _MARKER.sub("", definition.source, count=1).strip("\n") + "\n"
        blocks = statements.blocks(statements.parse_quietly(cell).body)
        magics = {each: typed for block in blocks for each in block if (typed := _as_typed(each))}
        self.magics += magics.values()
        # What a magic bound, as in `files = !ls`, is written as a value.
        inputs: dict[Any, object] = {name: ABSENT for magic in magics for name in statements.bound_names(magic)}
        inputs |= {name: value for name, value in inputs_of(definition).items() if name not in _ONLY_IN_IPYTHON}
        inputs = {name: self.value_of(name, value) for name, value in inputs.items()}
        return Statement(edited(cell, [(magic, "pass") for magic in magics]), usage, inputs)


def _as_typed(statement: ast.stmt) -> str | None:
    """Give `%env A=1` for the call that IPython made of it, and None for a statement of plain Python."""
    match getattr(statement, "value", None):
        case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), method), arguments) if method in _IPYTHON_CALLS:
            words = [str(each.value) if isinstance(each, ast.Constant) else ast.unparse(each) for each in arguments]
            return ("%" if method.endswith("magic") else "!") + " ".join(words).strip()
    return None


class ExportedModule(ModuleWriter):
    """The module for these names.

    `all_setups` includes every set-up cell. Without it, one is included if it binds a name that is needed, or binds
    none: then it is there to set a library's options, on which any result may depend.
    """

    needs: ExportNeeds

    def __init__(self, origin: Origin, names: Sequence[str], *, all_setups: bool) -> None:
        needs = ExportNeeds(origin)
        roots: list[Need] = [*names, *origin.everywhere.values()]  # the latter were registered with a library
        for setup in origin.setups:
            if all_setups or all(import_lines(name, needs.value_of(name), origin) for name in setup.recipe.binds):
                roots.append(setup)
        super().__init__(needs, in_dependency_order(roots, needs.of))
        self.saved: list[str] = []  # the labels of the values in the pickle
        self._pickles = io.BytesIO()
        self._pickler = ExportPickler(self._pickles, needs, self.name_of)
        self._holders = Counter(
            key
            for name, value in self.values()
            if not needs.setup_of(name, value)
            for key in needs.source_of(value, name).mutables
        )
        self.write()

    @property
    def definitions(self) -> list[Definition]:
        return [each for each in self.written if isinstance(each, Definition)]

    @property
    def packages(self) -> set[str]:
        return {package_of(line) for section in self.sections for line in section.imports} | self._pickler.packages

    def files(self) -> tuple[str, bytes | None]:
        """Give the module's text, and the content of its file of values, or None if it needs none.

        Both hold a digest of the pickles, so that the module refuses the file of another export.
        """
        gaps = "".join(f"#   {' '.join(f'{name}: {why}'.split())}\n" for name, why in self.missing.items())
        heading = f"# Missing from this export:\n{gaps}\n\n" if gaps else ""
        if not self.saved:
            return heading + self.text(), None
        pickles = self._pickles.getvalue()
        version = hashlib.sha256(pickles).hexdigest()[:16]
        self.helpers.add(helpers._open_values)  # type: ignore[arg-type]
        text = self.text([f'_saved = _open_values("{version}")\n'])
        return f"{heading}{text}\n\ndel _saved  # closes the file\n", version.encode() + b"\n" + pickles

    def is_shared(self, mutable: object) -> bool:
        return self._holders[id(mutable)] > 1  # the pickle's memo keeps it one object

    def write_other_value(self, value: object, label: str, problem: str) -> str:
        """Add the value to the file of values, and give the call that reads it back."""
        if problem:
            raise NotWritable(problem)
        self._pickler.dump((label, value))
        self.saved.append(label)
        return f"_saved({label!r})"

    def write_import(self, name: str, lines: list[str]) -> None:
        if any(package_of(line) in ("nbsafe", "__main__") for line in lines):
            raise NotWritable("it is a part of nbsafe or of the notebook itself")
        super().write_import(name, lines)

    def write_statement(self, need: Definition | FunctionSource, name: str) -> list[str]:
        if setup := self.needs.setup_around(need):
            self.write_need(setup)
            return self.written[setup][1]
        block = super().write_statement(need, name)
        if isinstance(need, Definition) and need.kind == "setup":
            for bound in need.recipe.binds:
                # A name that the notebook has bound again since holds something unknown.
                self.bound[bound] = self.needs.namespace[bound] if self.needs.origin.setups.owns(bound) else ABSENT
            self.sections.append(Section())
        return block


class ExportPickler(pickle.Pickler):
    """Pickles for a reader that has neither nbsafe nor the notebook, but has the exported module's code.

    Each of the notebook's functions and classes goes as a persistent id: the expression by which the module knows it.
    """

    def __init__(self, file: Any, needs: ModuleNeeds, name_of: Callable[[object], str]) -> None:
        super().__init__(file, _PROTOCOL)
        self._needs, self._name_of = needs, name_of
        self._instances: dict[int, object] = {}  # of jitclasses, by address
        self.packages: set[str] = set()  # that a reader must have

    def persistent_id(self, obj: object) -> str | None:
        return self._name_of(obj) if self._needs.is_code(obj) else None

    def reducer_override(self, obj: Any) -> Any:
        """Reduce an object so that it loads without nbsafe, or raise `NotWritable` with advice for the user.

        Whatever pickle would save by name is checked, since the reader must be able to import it.
        """
        # `persistent_id` has taken all of this notebook's code, so this is not the notebook's own.
        if registry.is_portable(obj):
            raise NotWritable(f"`{getattr(obj, '__qualname__', type(obj).__name__)}` {_FROM_A_FILE}")
        if type(obj) is FunctionType and not is_importable(obj):
            return self._reduce_closure(obj)
        if isinstance(obj, FunctionType | type):
            self._require_importable(obj.__module__, obj.__qualname__)
            return NotImplemented
        reduced: Any = reduce_wrapper(obj) or self._reduce_special(obj) or self._reduce_numba_object(obj)
        if reduced is None:
            reducer = copyreg.dispatch_table.get(type(obj))
            reduced = reducer(obj) if reducer else obj.__reduce_ex__(_PROTOCOL)
        if not isinstance(reduced, str):
            return reduced
        module = getattr(obj, "__module__", None) or pickle.whichmodule(obj, reduced)  # type: ignore[attr-defined]
        self._require_importable(module, reduced)
        return NotImplemented

    def _reduce_closure(self, function: FunctionType) -> Any:
        """Reduce a function that cannot be imported by its name, such as a closure.

        Its code is in the module, inside a maker; see `FunctionSource.as_maker`. Its variables are pickled as cells,
        which two closures may share.
        """
        name = function.__qualname__
        if source := self._needs.function_source(function):
            state = {attribute: getattr(function, attribute) for attribute in _FUNCTION_STATE}
            return helpers._closure, (source, function.__closure__ or ()), state, None, None, helpers._set_attributes
        if function.__globals__ is self._needs.namespace:
            raise NotWritable(f"the source of `{name}` is not in any cell ({function.__code__.co_filename})")
        if not function.__module__:  # made by `exec`, as SymPy's `lambdify` does
            raise NotWritable(f"`{name}` is generated code; make it in a `%%portable --setup` cell")
        if function.__module__ == "__main__":
            raise NotWritable(f"`{name}` {_FROM_A_FILE}")
        self._require_importable(function.__module__, name)
        return NotImplemented

    def _reduce_special(self, obj: Any) -> tuple[Any, ...] | None:
        """Reduce what pickle refuses, and what nbsafe has taught it to send in a way that needs nbsafe."""
        if type(obj) is object:
            return object, ()
        if type(obj) is ModuleTag:
            return str, (str(obj),)
        if type(obj) is CellType:
            try:
                state = {"cell_contents": obj.cell_contents}
            except ValueError:  # it is empty
                state = None
            return helpers._new_cell, (), state, None, None, helpers._set_attributes
        if isinstance(obj, ModuleType):
            self._require_importable(obj.__name__, obj.__name__)
            return importlib.import_module, (obj.__name__,)
        return None

    def _reduce_numba_object(self, obj: Any) -> tuple[Any, ...] | None:
        """Reduce one of numba's objects that is no definition to calls that need only numba."""
        numba: Any = sys.modules.get("numba")
        match kind_of(obj) if numba else None:
            case Kind.INSTANCE:
                return self._reduce_jitclass_instance(obj, numba.typeof(obj).struct)
            case Kind.LIST | Kind.DICT if not obj._typed:
                return type(obj), ()
            case Kind.LIST:
                return type(obj).empty_list, (numba.typeof(obj).item_type,), list(obj), None, None, helpers._append_each
            case Kind.DICT:
                kind = numba.typeof(obj)
                return type(obj).empty, (kind.key_type, kind.value_type), None, None, iter(list(obj.items()))
            case Kind.TYPE if isinstance(obj, numba.types.ClassType):
                return getattr, (inspection.defining_object(obj), "class_type")
            case Kind.FUNCTION if is_importable(obj):
                return pkgutil.resolve_name, (f"{obj.__module__}:{obj.__qualname__}",)
            case Kind.FUNCTION:
                # numba's own pickle holds bytecode, which only this version of Python could read.
                signatures = None if obj._can_compile else obj.nopython_signatures
                return helpers._jitted, (obj.py_func, signatures, {**obj.targetoptions, "locals": obj.locals})
        return None

    def _reduce_jitclass_instance(self, instance: Any, field_names: Any) -> tuple[Any, ...]:
        from numba.experimental.jitclass._box import box_get_dataptr

        # Each read of a field makes a new wrapper, so pickle's memo cannot tell that two are one instance.
        first = self._instances.setdefault(box_get_dataptr(instance), instance)
        if first is not instance:
            return operator.getitem, ([first], 0)
        jitclass, fields = inspection.defining_object(instance), {name: getattr(instance, name) for name in field_names}
        return helpers._empty_instance, (jitclass,), fields, None, None, helpers._set_attributes

    def _require_importable(self, module: object, name: str) -> None:
        """Raise `NotWritable` if a reader could not import this name. Otherwise note its package as one to install."""
        package = str(module).partition(".")[0]
        if package == "__main__" and "<locals>" in name:
            raise NotWritable(f"`{name}` was made inside a function; define it at the top level of a portable cell")
        if package == "__main__":
            raise NotWritable(f"`{name}` is not portable; run `%portable add {name}`, and export again")
        if str(module).startswith("nbsafe.cells."):
            raise NotWritable(f"`{name}` {_FROM_A_FILE}")
        if package == "nbsafe":
            raise NotWritable(f"it holds `{name}`, which needs nbsafe")
        if "<locals>" in name:
            raise NotWritable(f"it holds `{name.rpartition('.')[2]}`, which {package} made as it ran")
        self.packages.add(package)
