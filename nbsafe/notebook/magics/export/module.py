"""Writes the module's statements: code in the order in which the notebook ran it, and then the present values."""

from __future__ import annotations

import ast
import builtins
import contextlib
import hashlib
import inspect
import io
import itertools
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from nbsafe.definitions import parts, registry
from nbsafe.definitions.parts import ABSENT, ATOMS
from nbsafe.definitions.registry import Definition
from nbsafe.notebook.magics.export import copied, recorded
from nbsafe.notebook.magics.export.expressions import expression
from nbsafe.notebook.magics.export.needs import Needs, Statement
from nbsafe.notebook.magics.export.recorded import Slot
from nbsafe.notebook.magics.export.slots import assignment, label_of, spelled
from nbsafe.notebook.magics.export.source_text import Edit, edited
from nbsafe.notebook.magics.export.values import FROM_A_FILE, Maker, NotExportable, Pickler
from nbsafe.notebook.recording.imports import import_lines, in_order
from nbsafe.notebook.recording.literals import literal

_ABOUT_MAGICS = ", and a line that starts with % or ! calls it"


def _package_of(import_line: str) -> str:
    return import_line.split()[1].partition(".")[0]


class _Section:
    """Imports, constants, and then code. A set-up cell ends one, since later imports may depend on what it did."""

    def __init__(self) -> None:
        self.imports: list[str] = []
        self.constants: list[str] = []
        self.blocks: list[list[str]] = []
        self._open: list[str] | None = None

    def import_lines(self, for_effect: list[str]) -> list[str]:
        """An import that was made for its effect goes ahead of the others from its package, which may depend on it."""
        lines = in_order(self.imports)
        for extra in for_effect:
            packages = list(map(_package_of, lines))
            if extra not in self.imports and _package_of(extra) in {*packages} - sys.stdlib_module_names:
                lines.insert(packages.index(_package_of(extra)), extra)
        return lines

    def add_block(self, text: str) -> list[str]:
        self.blocks.append([text])
        self._open = None
        return self.blocks[-1]

    def add_line(self, text: str) -> None:
        if self._open is None:
            self._open = []
            self.blocks.append(self._open)
        self._open.append(text + "\n")


class Module:
    def __init__(self, needs: Needs) -> None:
        self._needs, self._values, self._namespace = needs, needs.values, needs.namespace
        self._sections = [_Section()]
        self._bound: dict[str, object] = {}  # what each name means at the end of the text so far
        self._written: dict[int, tuple[str, list[str]]] = {}  # code by id: its name, and its block
        self._failed: dict[int, str] = {}
        self._helpers: set[str] = set()
        self._pickles = io.BytesIO()
        self._pickler = Pickler(self._pickles, self._values, self._refer)
        self.count = 0
        self.saved: list[str] = []
        self.missing: dict[str, str] = {}
        self.has_setup = False
        self._write_everything()

    @property
    def packages(self) -> set[str]:
        lines = [line for section in self._sections for line in section.imports]
        return set(map(_package_of, lines)) | self._pickler.packages

    def has(self, name: str) -> bool:
        return name in self._bound and name not in self.missing

    def files(self, for_effect: list[str]) -> tuple[str, bytes | None]:
        """The module's text, and the content of the file of values if it needs one."""
        pickles = self._pickles.getvalue()
        version = hashlib.sha256(pickles).hexdigest()[:16]
        gaps = [f"#   {' '.join(f'{name}: {why}'.split())}\n" for name, why in self.missing.items()]
        pieces = ["".join(["# Missing from this export:\n", *gaps])] if gaps else []
        for section in self._sections:
            imports = "".join(line + "\n" for line in section.import_lines(for_effect))
            pieces.append("\n".join(filter(None, [imports, "".join(section.constants)])))
            if self.saved and section is self._sections[0]:
                pieces += [
                    inspect.getsource(getattr(copied, name)) for name in sorted({*self._helpers, "_open_values"})
                ]
                pieces.append(f'_saved = _open_values("{version}")\n')
            pieces += map("".join, section.blocks)
        pieces += ["del _saved  # closes the file\n"] if self.saved else []
        return "\n\n".join(filter(None, pieces)), (version.encode() + b"\n" + pickles) if self.saved else None

    def _write_everything(self) -> None:
        needs = self._needs
        definitions = sorted(needs.definitions, key=recorded.order)
        if any(each.recipe.flags for each in definitions):
            self._sections[0].imports.append("from __future__ import annotations")
        early = self._plain_globals()
        for definition in definitions:
            for name in early if definition.kind != "setup" else ():
                self._end(name)
            with contextlib.suppress(NotExportable):  # it has been noted
                self._write_definition(definition)
        for code in [*needs.functions, *needs.makers]:
            with contextlib.suppress(NotExportable):
                self._write_code(code)
        for ending in needs.endings:
            self._end(ending)

    def _plain_globals(self) -> Iterator[str]:
        """Those that hold no code and never had another value, and so can stand at the top."""
        statements = [*self._needs.definitions.values(), *self._needs.functions.values()]
        inputs = [pair for statement in statements for pair in statement.inputs.items()]
        changed = {name for name, then in inputs if then is not self._namespace.get(name)}
        for name in self._needs.endings:
            if isinstance(name, str) and name not in changed and not self._needs.setup_of(name):
                value = self._namespace.get(name)
                if self._needs.is_imported(name, value) or not self._values.contents(value).code:
                    yield name

    def _end(self, ending: str | Slot) -> None:
        label = ending if isinstance(ending, str) else label_of(ending)
        try:
            if isinstance(ending, str):
                self._bind(ending, self._namespace.get(ending, ABSENT))
            elif id(ending.definition) not in self._failed:
                text = "" if ending.value is ABSENT else self._text_of(ending.value, label)
                self._sections[-1].add_line(assignment(self._refer(ending.part), ending, text))
        except NotExportable as error:
            self.missing.setdefault(label, str(error))

    def _bind(self, name: str, value: object) -> None:
        section, is_new = self._sections[-1], name not in self._bound
        if self._needs.is_ipythons(name):
            if name not in ("exit", "open", "quit"):  # Python has its own
                raise NotExportable("only IPython has it" + _ABOUT_MAGICS * (name == "get_ipython"))
            return
        if value is ABSENT and name == "display":  # IPython puts it among the builtins
            section.imports.append("from IPython.display import display")
        if value is ABSENT or self._has_value(name, value):
            return
        if value is self._namespace.get(name) and (setup := self._needs.setup_of(name)):
            self._write_definition(setup)
            if self._bound.get(name) is value:
                return
        if lines := self._import_lines(name, value):
            if is_new:
                section.imports += lines
            else:
                section.add_line("\n".join(lines))
        else:
            self._write_code_in(value)
            if self._bound.get(name, ABSENT) is value:
                return
            saved, text = len(self.saved), self._text_of(value, name)
            if (
                is_new
                and len(self.saved) == saved
                and not self._values.contents(value).code
                and text not in self._bound
            ):
                section.constants.append(f"{name} = {text}\n")
            else:
                self._sections[-1].add_line(f"{name} = {text}")
        self._bound[name] = value

    def _has_value(self, name: str, value: object) -> bool:
        bound = self._bound.get(name, ABSENT)
        return bound is value or (type(value) in ATOMS and self._values.are_equal(bound, value))

    def _import_lines(self, name: str, value: object) -> list[str]:
        origin, attributes = self._needs.origin, self._needs.attributes
        lines = import_lines(name, value, origin, attributes)
        if any(line.split()[1].partition(".")[0] in ("nbsafe", "__main__") for line in lines):
            raise NotExportable("it is a part of nbsafe or of the notebook itself")
        if isinstance(value, ModuleType) and value.__name__ != name and self._is_free(value.__name__, value):
            submodules = import_lines(value.__name__, value, origin, attributes)  # `sp.stats`, for `import scipy as sp`
            lines += [line for line in submodules if line != f"import {value.__name__}"]
        return lines

    def _is_free(self, package: str, module: object) -> bool:
        """Whether the module can import a package under its own name."""
        return "." not in package and self._namespace.get(package, module) is self._bound.get(package, module) is module

    def _text_of(self, value: object, label: str) -> str:
        contents = self._values.contents(value)
        if contents.problem:
            raise NotExportable(contents.problem)
        self._write_code_in(value)
        if contents.shareable and (alias := next((name for name, each in self._bound.items() if each is value), None)):
            return alias
        imports = list(self._sections[-1].imports)
        if (text := expression(value, self._name_of, self._needs.shared)) is not None:
            return text
        self._sections[-1].imports[:] = imports
        self._pickler.dump((label, value))
        self.saved.append(label)
        return f"_saved({label!r})"

    def _name_of(self, value: Any) -> str | None:
        if self._values.is_code(value):
            return self._refer(value)
        name = getattr(value, "__name__", None) if parts.is_code(value) and callable(value) else None
        package = str(getattr(value, "__module__", "numpy")).partition(".")[0] if name else ""  # old ufuncs name none
        if not name or package in ("__main__", "nbsafe") or getattr(sys.modules.get(package), name, None) is not value:
            return None
        if package == "builtins":
            return name if self._namespace.get(name, value) is value is getattr(builtins, name) else None
        if not self._is_free(package, sys.modules[package]):
            return None
        self._sections[-1].imports.append(f"import {package}")
        return f"{package}.{name}"

    def _refer(self, code: Any) -> str:
        """An expression for code that has been written. If its name has since been taken, it is given another."""
        if id(code) in self._values.global_names and not registry.is_portable(code):
            return self._values.global_names[id(code)]
        if type(code) is FunctionType and code.__globals__ is vars(copied):
            self._helpers.add(code.__name__)
            return code.__name__
        definition, path = registry.locate(code) or (None, ())
        root = definition.obj if definition else code.function.__code__ if type(code) is Maker else code
        name, block = self._written[id(root)]
        if self._bound[name] is not root:
            alias = self._new_name(f"_{name}")
            block.append(f"{alias} = {name}\n")
            self._note_written(name := alias, root, block)
        return spelled(name, definition, path) if definition else name

    def _new_name(self, stem: str) -> str:
        stem = "_" + stem.lstrip("_")  # two underscores would be mangled inside a class
        names = (f"{stem}_{number}" for number in itertools.count(1))
        return next(name for name in names if name not in self._bound and name not in self._namespace)

    def _note_written(self, name: str, code: object, block: list[str]) -> None:
        self._bound[name] = code
        self._written[id(code)] = name, block

    def _write_code_in(self, value: object) -> None:
        for code in self._values.contents(value).code:
            self._write_code(code)

    def _write_code(self, code: Any) -> None:
        if found := registry.locate(code):
            self._write_definition(found[0])
        elif id(code) in self._values.global_names:
            self._bind(self._values.global_names[id(code)], code)
        elif type(code) is Maker:
            self._write_maker(code)
        elif self._values.is_notebooks_function(code):
            self._write_function(code)

    @contextlib.contextmanager
    def _writing(self, key: object, name: str) -> Iterator[None]:
        """Notes a failure under `name`, and makes whatever needs this fail too."""
        self._failed[id(key)] = f"it holds `{name}`, which was made from it"
        try:
            yield
        except NotExportable as error:
            self.missing.setdefault(name, str(error))
            self._failed[id(key)] = f"it needs `{name}`"
            raise NotExportable(self._failed[id(key)]) from None
        del self._failed[id(key)]

    def _is_done(self, key: object) -> bool:
        if id(key) in self._failed:
            raise NotExportable(self._failed[id(key)])
        return id(key) in self._written

    def _write_definition(self, definition: Definition) -> None:
        name, needs = definition.name, self._needs
        if definition not in needs.definitions:
            raise NotExportable(f"`{name}` {FROM_A_FILE}")
        if self._is_done(definition):
            return
        with self._writing(definition, name or definition.cell):
            if setup := needs.setup_around(definition):
                self._write_definition(setup)
                block = self._written[id(setup)][1]
            else:
                text = self._prepared(needs.definitions[definition], name)
                block = self._sections[-1].add_block(text)
        self._written[id(definition)] = name, block
        self.count += bool(definition.parts)
        if name:
            self._note_written(name, definition.obj, block)
        if definition.kind == "setup":
            self.has_setup = True
            self._bound.update(recorded.bound_by(definition, needs.origin))
            self._sections.append(_Section())

    def _write_function(self, function: FunctionType) -> None:
        if self._is_done(function):
            return
        name = function.__name__
        if is_lambda := name == "<lambda>":
            named = (
                each for each in self._needs.endings if isinstance(each, str) and self._namespace.get(each) is function
            )
            name = next(named, None) or self._new_name("lambda")
        with self._writing(function, name):
            text = self._prepared(self._needs.functions[function], name)
        self._note_written(name, function, self._sections[-1].add_block(f"{name} = {text}" if is_lambda else text))
        self.count += 1

    def _write_maker(self, maker: Maker) -> None:
        """Closures of one `def` share it."""
        code = maker.function.__code__
        if id(code) not in self._written:
            name = self._new_name(f"make_{code.co_name.strip('<>_')}")
            self._note_written(name, code, self._sections[-1].add_block(maker.source.as_maker(name)))
            self.count += 1

    def _prepared(self, statement: Statement, owner: str) -> str:
        """Writes whatever must come before the statement, and gives its text."""
        needs = self._needs
        inputs = {name: value for name, value in statement.inputs.items() if not self._has_filled(name, value)}
        for name, value in inputs.items():  # all code first, since writing it may take a name that is bound below
            if not (needs.is_imported(name, value) or needs.setup_of(name) or needs.is_ipythons(name)):
                self._write_code_in(value)
        for _, value in statement.sites:
            self._write_code_in(value)
        for name, value in inputs.items():
            try:
                self._bind(name, value)
            except NotExportable as error:
                raise NotExportable(f"it is made from `{name}`: {error}") from None
        sites = [edit for node, value in statement.sites for edit in self._site(node, value, owner)]
        return edited(statement.source, [*sites, *statement.edits])

    def _has_filled(self, name: str, registry_then: Any) -> bool:
        """Whether the decorators above have brought a list or dict to this state, by adding what they decorated."""
        before: Any = self._bound.get(name)
        if (
            type(before) is not type(registry_then)
            or type(before) not in (list, dict)
            or before is self._namespace.get(name)
        ):
            return False
        old, new = (list(each.values() if type(each) is dict else each) for each in (before, registry_then))
        added = [registry.definition_of(each) for each in new[len(old) :]]
        statements = [self._needs.definitions.get(each) for each in added if each and id(each) in self._written]
        is_filled = len(statements) == len(added) and all(each and name in each.inputs for each in statements)
        return bool(added) and is_filled and list(map(id, old)) == list(map(id, new[: len(old)]))

    def _site(self, node: ast.expr, value: object, owner: str) -> list[Edit]:
        text = self._text_of(value, f"{owner}: {' '.join(ast.unparse(node).split())[:40]}")
        if ast.dump(ast.parse(text, mode="eval").body) == ast.dump(node):
            return []
        if text != literal(value):  # a class's own names could hide those in the text
            name = self._new_name(owner or "argument")
            self._sections[-1].add_line(f"{name} = {text}")
            self._bound[text := name] = value
        return [(node, text)]
