"""`%portable export`: some of the notebook's names as a plain module that does not need nbsafe. It runs in the kernel.

The writer is the one that a save uses. An export differs in being whole: it includes set-up cells, and any value that
is not written as source goes into one pickle beside the module. The command itself is `notebook/magics/export.py`.

    RATE = 0.1                  a small value is written as source
    table = _saved('table')     any other is read from `<module>.values.pickle`, in the order of these lines

What can be neither written nor pickled is listed, with the reason, in a comment at the top of the module.

Three classes do the work, in this order:

    ExportNeeds       finds all that the names need. To learn what a value holds, it pickles that once, to nowhere.
    ExportedModule    writes the module, and adds each value that has no source to the one real pickle.
    ExportPickler     makes both pickles. It refers to the notebook's code by the names that the module gives it.

One pickler serves all the values, so an object that two of them hold is one object after the import too.
"""

from __future__ import annotations

import ast
import hashlib
import importlib
import io
import operator
import pickle
import pkgutil
import re
import sys
from collections.abc import Callable, Sequence
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from nbsafe.compiled import inspection
from nbsafe.compiled.kinds import Kind, kind_of
from nbsafe.definitions import registry
from nbsafe.definitions.parts import ABSENT, ATOMS, DISPATCH, is_importable
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source import statements
from nbsafe.definitions.source.bytecode import Usage
from nbsafe.definitions.tag import ModuleTag
from nbsafe.graphs import in_dependency_order
from nbsafe.saved.writer import helpers
from nbsafe.saved.writer.expressions import Expression, reduce_wrapper, run_reducer
from nbsafe.saved.writer.imports import import_lines
from nbsafe.saved.writer.module import ModuleWriter, NotWritable
from nbsafe.saved.writer.needs import Attribute, Code, Need, Needs, Statement, attributes_of, inputs_of
from nbsafe.saved.writer.source_text import edited
from nbsafe.snapshot.sending.origin import Origin

_ONLY_IN_IPYTHON = ("In", "Out", "get_ipython")
_FUNCTION_STATE = ("__name__", "__qualname__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__")


class ExportNeeds(Needs):
    """What an export needs: all that any written module does, with set-up cells and the values that need a pickle."""

    def __init__(self, origin: Origin) -> None:
        super().__init__(origin, origin.namespace)
        self.global_names.update({key: resource.name for key, resource in origin.setups.resources().items()})
        self.magics: list[str] = []  # the lines that were left out of set-up cells

    def setup_around(self, need: object) -> Definition | None:
        """Find the set-up cell in which this definition's statement stands. None for any other need."""
        serial = need.recipe.serial if isinstance(need, Definition) else None
        return next((setup for setup in self.origin.setups if serial in setup.recipe.inner.values()), None)

    def find_expression(self, name: str, value: object) -> Expression:
        """Say what must be written before this value, or why it cannot be exported."""
        origin = self.origin
        if name.isidentifier() and import_lines(name, value, origin):
            return Expression()
        if origin.setups.owns(name) and value is self.namespace[name]:  # that cell will make it
            setup = [each for each in origin.setups if name in each.recipe.binds][-1]
            return Expression(named=[setup, value] if registry.is_portable(value) else [setup])
        if name in _ONLY_IN_IPYTHON and value is origin.shell_values.get(name):
            return Expression(problem="only IPython has it, and a line that starts with % or ! needs it")
        if (expression := super().find_expression(name, value)).template:
            return expression
        # Pickle it to nowhere, to learn what it holds. A failure would spoil the real pickler, which serves all values.
        code: dict[int, object] = {}
        pickler = ExportPickler(SimpleNamespace(write=id), self, lambda obj: str(id(code.setdefault(id(obj), obj))))
        try:
            pickler.dump(value)
        except Exception as error:  # the user's reducers may raise anything
            return Expression(problem=str(error) if type(error) is NotWritable else f"{type(error).__name__}: {error}")
        met = {key: obj for key, (_, obj) in pickler.memo.copy().items() if type(obj) not in (tuple, *ATOMS)}
        return Expression(named=list(code.values()), mutables=met)

    def read_definition(self, definition: Definition) -> Statement:
        """Put together a definition's statement, with two cases for set-up cells.

        A set-up cell is written whole, with `pass` for the lines that only IPython can run. A definition inside one
        has no text of its own, and needs only that cell and the attributes that have been changed since.
        """
        if setup := self.setup_around(definition):
            record, changed = definition.record, [each for each in attributes_of(definition) if not each.is_original]
            return Statement("", record.usage, attributes=changed, companions=[setup, *record.registrants.values()])
        if definition.kind != "setup":
            statement = super().read_definition(definition)
            statement.attributes = [each for each in statement.attributes if not _is_made_again(each, statement)]
            return statement
        cell = re.sub(r"(?m)^# nbsafe: portable.*\n", "", definition.source, count=1)
        lines = statements.in_scope(statements.parse_quietly(cell).body)
        magics = [
            each for each in lines if ast.unparse(getattr(each, "value", None) or each).startswith("get_ipython().")
        ]
        self.magics += map(ast.unparse, magics)
        # What a magic bound, as in `files = !ls`, is written as a value.
        given: dict[Any, object] = dict.fromkeys(statements.bound_names(*magics), ABSENT) | inputs_of(definition)
        inputs = {name: self.value_of(name, value) for name, value in given.items() if name not in _ONLY_IN_IPYTHON}
        return Statement(edited(cell, [(magic, "pass") for magic in magics]), Usage(), inputs)


def _is_made_again(attribute: Attribute, statement: Statement) -> bool:
    """Whether the statement and its companions leave this value in the attribute, so that a line would be clutter."""
    (how, which), value = attribute.step, attribute.value
    if how == DISPATCH:  # the value is an implementation and its types
        return value is ABSENT or registry.definition_of(value[0]) in statement.companions
    if type(value) in ATOMS:  # it is typed in the class's body, and no decorator has computed it
        return bool(attribute.is_original and re.search(rf"(?m)^\s+{re.escape(str(which))}\s*[:=]", statement.source))
    return bool(attribute.is_original) and any(value is each for _, each in statement.early_values())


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
        self.pickler = ExportPickler(self._pickles, needs, self.name_of)
        self.shared = self.held_twice()  # such values are pickled, since the pickler's memo keeps an object one
        self.write()

    def files(self) -> tuple[str, bytes | None]:
        """Give the module's text, and the content of its file of values, or None if it needs none.

        Both hold a digest of the pickles, so that the module refuses the file of another export.
        """
        gaps = "".join(f"#   {' '.join(f'{name}: {why}'.split())}\n" for name, why in self.missing.items())
        heading = f"# Missing from this export:\n{gaps}\n\n" if gaps else ""
        if not self.saved:
            return heading + self.text(), None
        version = hashlib.sha256(self._pickles.getvalue()).hexdigest()[:16]
        text = self.text(f'_file, _saved = {self.name_of(helpers._open_values)}("{version}")\n')
        return (
            f"{heading}{text}\n\n_file.close()\ndel _file, _saved\n",
            f"{version}\n".encode() + self._pickles.getvalue(),
        )

    def write_other_value(self, value: object, label: str, problem: str) -> str:
        """Add the value to the file of values, and give the call that reads it back."""
        if problem:
            raise NotWritable(problem)
        self.pickler.dump((label, value))
        self.saved.append(label)
        return f"_saved({label!r})"

    def write_import(self, lines: list[str], *, is_rebinding: bool = False) -> None:
        """Refuse an import that would fail for a reader without nbsafe or the notebook."""
        if lines[0].split()[1].partition(".")[0] in ("nbsafe", "__main__"):
            raise NotWritable("it is a part of nbsafe or of the notebook itself")
        super().write_import(lines, is_rebinding=is_rebinding)

    def write_statement(self, need: Code) -> str:
        """Write a statement. A definition inside a set-up cell is made by that cell, as are the names that it binds."""
        if setup := self.needs.setup_around(need):
            self.write_need(setup)
            return need.name  # type: ignore[union-attr]
        name = super().write_statement(need)
        for bound in need.recipe.binds if isinstance(need, Definition) else ():
            # A name that the notebook has bound again since holds something unknown.
            self.bound[bound] = self.needs.namespace[bound] if self.needs.origin.setups.owns(bound) else ABSENT
        return name


class ExportPickler(pickle.Pickler):
    """Pickles for a reader that has neither nbsafe nor the notebook, but has the exported module's code.

    Each of the notebook's functions and classes goes as a persistent id: the expression by which the module knows it.
    """

    def __init__(self, file: Any, needs: Needs, name_of: Callable[[object], str]) -> None:
        super().__init__(file, 5)
        self._needs, self._name_of = needs, name_of
        self._instances: dict[int, object] = {}  # of jitclasses, by address
        self.packages: set[str] = set()  # that a reader must have

    def persistent_id(self, obj: object) -> str | None:
        """Pickle asks this of every object. For the notebook's code it gives an expression, such as `Model.fit`."""
        return self._name_of(obj) if self._needs.is_code(obj) else None

    def reducer_override(self, obj: Any) -> Any:
        """Reduce an object so that it loads without nbsafe, or raise `NotWritable` with advice for the user."""
        kind = type(obj)
        if self._needs.is_own_function(obj) and self._needs.is_code(obj.__code__):
            # A closure, say. Its code is in the module, and its variables go as cells, which two closures may share.
            state = {name: getattr(obj, name) for name in _FUNCTION_STATE}
            return _with_attributes(helpers._closure, (obj.__code__, obj.__closure__ or ()), state)
        if kind is CellType:
            is_empty = obj == CellType()
            return _with_attributes(helpers._new_cell, (), {} if is_empty else {"cell_contents": obj.cell_contents})
        if kind is object:  # nbsafe has taught pickle to send this, and a tag, in ways that need nbsafe
            return object, ()
        if kind is ModuleTag:
            return str, (str(obj),)
        if isinstance(obj, ModuleType):
            self._require_importable(obj.__name__, obj.__name__)
            return importlib.import_module, (obj.__name__,)
        if isinstance(obj, FunctionType | type) or registry.is_portable(obj):
            reduced: Any = getattr(obj, "__qualname__", kind.__name__)
        else:
            reduced = reduce_wrapper(obj) or self._reduce_numba_object(obj) or run_reducer(obj)
        if not isinstance(reduced, str):
            return reduced
        self._require_importable(getattr(obj, "__module__", kind.__module__), reduced)  # pickle is about to name it
        return NotImplemented

    def _reduce_numba_object(self, obj: Any) -> tuple[Any, ...] | None:
        """Reduce one of numba's objects that is no definition to calls that need only numba."""
        numba: Any = sys.modules.get("numba")
        match kind_of(obj) if numba else None:
            case Kind.INSTANCE:
                # Each read of a field makes a new wrapper, so pickle's memo cannot tell that two are one instance.
                address = sys.modules["numba.experimental.jitclass._box"].box_get_dataptr(obj)
                first = self._instances.setdefault(address, obj)
                if first is not obj:
                    return operator.getitem, ([first], 0)
                fields = {name: getattr(obj, name) for name in numba.typeof(obj).struct}
                return _with_attributes(helpers._empty_instance, (inspection.defining_object(obj),), fields)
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

    def _require_importable(self, module: str | None, name: str) -> None:
        """Raise `NotWritable` if a reader could not import this name. Otherwise note its package as one to install."""
        if not module:  # it was made by `exec`, as SymPy's `lambdify` does
            raise NotWritable(f"`{name}` is generated code; make it in a `%%portable --setup` cell")
        package = module.partition(".")[0]
        if "<" in name or package == "nbsafe":
            raise NotWritable(
                f"it holds `{name}`, which no cell defines at its top level, and which cannot be imported"
            )
        if package == "__main__":
            raise NotWritable(f"`{name}` is not portable; run `%portable add {name}`, and export again")
        self.packages.add(package)


def _with_attributes(make: object, arguments: tuple[object, ...], attributes: dict[str, object]) -> tuple[Any, ...]:
    """Reduce to an object that gets its attributes after it is made, so that they may refer back to it."""
    return make, arguments, attributes, None, None, helpers._set_attributes
