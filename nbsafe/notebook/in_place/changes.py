"""Which statement may have changed a value, judged from source. In doubt, it may have."""

from __future__ import annotations

import ast
import functools
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from nbsafe.definitions.parts import ATOMS, is_code, is_notebook_function
from nbsafe.definitions.source import statements
from nbsafe.notebook.in_place.contents import contents, is_unchangeable, look_up, package_of
from nbsafe.notebook.in_place.timeline import Step, Timeline, magic_of

Name = tuple[str, ...]
_FUNCTIONS = (*statements.FUNCTIONS, ast.Lambda)

# Builtins and methods that leave their arguments, or their object, as they were.
_READING_CALLS = {
    *("abs", "all", "any", "bool", "callable", "display", "float", "format", "hasattr", "hash", "id", "int"),
    *("isinstance", "len", "print", "range", "repr", "round", "str", "sum", "type"),
}
_READING_METHODS = {
    *("all", "any", "argmax", "argmin", "astype", "count", "describe", "dot", "index", "max", "mean", "min"),
    *("std", "sum", "tobytes", "tolist", "var"),
}
# The same, but what they return may be, or hold, a part of the value.
_SHARING_CALLS = {
    *("dict", "enumerate", "frozenset", "getattr", "iter", "list", "max", "min", "reversed", "set", "sorted"),
    *("tuple", "zip"),
}
_SHARING_METHODS = {"copy", "get", "head", "items", "keys", "ravel", "reshape", "transpose", "values"}
_READING_PACKAGES = {"collections", "dataclasses", "enum", "json", "math", "numba", "pprint", "typing"}
_NUMPY_WRITERS = re.compile(r"copyto|put|place|fill|shuffle|^at$|nan_to_num")
_ADDING_METHODS = frozenset({"add", "append", "extend", "update"})
_SIZES = frozenset({"dtype", "ndim", "shape", "size"})
_SHARING_NODES = (
    *(ast.List, ast.Tuple, ast.Set, ast.Dict, ast.Starred, ast.IfExp, ast.BoolOp),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.Await),
)
_MAGICS_THAT_RUN_CODE = frozenset({"debug", "memit", "timeit", "lprun"})


class _Use(NamedTuple):
    changes: bool = False
    aliases: tuple[str, ...] = ()


class Changes:
    """Any of the notebook's functions may have been called at any time, so their bodies always count."""

    def __init__(self, timeline: Timeline, namespace: Mapping[str, object]) -> None:
        self._timeline, self.namespace = timeline, namespace
        self._changes_arguments: dict[object, bool] = {}
        self._scope_of = functools.cache(lambda step: _Scope(step, None, self))

    def function_that_binds(self, name: str) -> Step | None:
        return next((scope.step for scope in self._function_scopes if name in scope.assigned_globals), None)

    def step_that_changes(self, name: Name, value: object, steps: Iterable[Step], *, as_now: bool) -> Step | None:
        """Among `steps` and the functions. `as_now` says that other variables may hold this very object."""
        scopes = self._scopes(steps)
        is_flat = _is_flat(value)
        pending = [(name, is_flat)]
        pending += [((other,), False) for other in self._sharing(name, value, scopes)] if as_now else []
        followed = {each for each, _ in pending}
        for current, flat in pending:
            for scope in scopes:
                if scope.mentions_in_magic(current[0]):
                    return scope.step
                for use in scope.uses_of(current, flat):
                    if use.changes:
                        return scope.step
                    pending += [((alias,), False) for alias in use.aliases if (alias,) not in followed]
                    followed.update((alias,) for alias in use.aliases)
        return None

    def step_that_assigns(self, name: Name, steps: Iterable[Step]) -> Step | None:
        """To a dotted name or to an item of it, among `steps` and the functions."""
        scopes = self._scopes(steps)
        return next((scope.step for scope in scopes if scope.assigns(name)), None)

    def may_change_arguments(self, function: Any) -> bool:
        """For one of the notebook's functions."""
        if function not in self._changes_arguments:
            self._changes_arguments[function] = False  # for a function that calls itself
            steps = self._timeline.steps_holding(function.__code__)[-1:]
            scopes = [scope for scope in self._function_scopes if scope.step in steps]
            parameters = inspect.getargs(function.__code__)
            names = filter(None, [*parameters.args, parameters.varargs, parameters.varkw])
            uses = (use for name in names for scope in scopes for use in scope.uses_of((name,), False, is_local=True))
            is_plain = len(scopes) == 1 and not function.__closure__
            self._changes_arguments[function] = not is_plain or any(use.changes for use in uses)
        return self._changes_arguments[function]

    def _scopes(self, steps: Iterable[Step]) -> list[_Scope]:
        return [*map(self._scope_of, steps), *self._function_scopes]

    @functools.cached_property
    def _function_scopes(self) -> list[_Scope]:
        """Compiled code cannot change a global."""
        steps = [step for step in self._timeline.steps if not self._is_compiled(step)]
        return [_Scope(step, function, self) for step in steps for function in _functions_of(step)]

    def _is_compiled(self, step: Step) -> bool:
        names = filter(None, map(statements.dotted_name, getattr(step.node, "decorator_list", ())))
        return any(package_of(look_up(name, self.namespace)) == "numba" for name in names)

    def _sharing(self, name: Name, value: object, scopes: list[_Scope]) -> Iterator[str]:
        """The other variables through which it can be reached."""
        own = {id(each) for each in contents(value, is_code) if not is_code(each) and not is_unchangeable(each)}
        for other in {each for scope in scopes for each in scope.names} - {name[0]}:
            held = self.namespace.get(other)
            is_function = any(isinstance(each.node, _FUNCTIONS) for each in self._timeline.binders_of(other)[-1:])
            if not is_code(held) and not is_function and not own.isdisjoint(map(id, contents(held, is_code))):
                yield other


class _Scope:
    """A step without its functions' bodies, or one outermost function with all that is inside it."""

    def __init__(self, step: Step, function: ast.AST | None, changes: Changes) -> None:
        self.step, self._function, self._changes = step, function, changes
        self._parents: dict[ast.AST, ast.AST] = {}
        self.names: dict[str, list[ast.Name]] = {}
        pending = [function] if function else list(step.parts)
        for node in pending:
            if isinstance(node, ast.Name):
                self.names.setdefault(node.id, []).append(node)
            later = _body_of(node) if function is None and isinstance(node, _FUNCTIONS) else []
            for child in ast.iter_child_nodes(node):
                if child not in later:
                    self._parents[child] = node
                    pending.append(child)
        assigned = _assigned_in(function) if function else set()
        self.assigned_globals = assigned & _declared_global(function) if function else set()
        self._locals = assigned - self.assigned_globals

    def mentions_in_magic(self, name: str) -> bool:
        magic, texts = ("", []) if self._function else magic_of(self.step.node)
        return magic in _MAGICS_THAT_RUN_CODE and name in re.findall(r"\w+", " ".join(texts))

    def uses_of(self, name: Name, is_flat: bool, *, is_local: bool = False) -> Iterator[_Use]:
        """A local variable that takes the value is followed here, and a global one is left to the caller."""
        pending = [] if name[0] in self._locals and not is_local else [(name, is_flat)]
        followed = {name[0]}
        for current, flat in pending:
            for root in self.names.get(current[0], ()):
                if (node := self._spelling(root, current[1:])) is not None:
                    use = self._judge(node, flat)
                    pending += [((each,), False) for each in self._locals.intersection(use.aliases) - followed]
                    followed.update(use.aliases)
                    yield use._replace(aliases=tuple(each for each in use.aliases if each not in self._locals))

    def assigns(self, name: Name) -> bool:
        for root in () if name[0] in self._locals else self.names.get(name[0], ()):
            node: Any = self._spelling(root, name[1:])
            while isinstance(parent := self._parents.get(node), ast.Subscript) and parent.value is node:
                node = parent
            if node is not None and not isinstance(node.ctx, ast.Load):
                return True
        return False

    def _spelling(self, node: ast.AST, attributes: Name) -> ast.AST | None:
        for attribute in attributes:
            parent = self._parents.get(node)
            if not isinstance(parent, ast.Attribute) or parent.attr != attribute:
                return None
            node = parent
        return node

    def _judge(self, node: Any, is_flat: bool) -> _Use:
        """Follows the value outwards through the expression, until it is changed, named or done with."""
        while True:
            parent = self._parents.get(node)
            if not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
                return _Use(changes=not isinstance(node, ast.Name) or isinstance(parent, ast.AugAssign))
            if node in getattr(parent, "decorator_list", ()):
                return _Use()
            if isinstance(parent, ast.Attribute | ast.Subscript) and node is parent.value:
                is_done = is_flat if isinstance(parent, ast.Subscript) else parent.attr in _SIZES
                if is_done and isinstance(parent.ctx, ast.Load):
                    return _Use()
            elif isinstance(parent, ast.keyword | ast.Call):
                call: Any = self._parents[parent] if isinstance(parent, ast.keyword) else parent
                effect = self._effect(call, node) if isinstance(call, ast.Call) else "reads"
                if effect != "shares" or (is_flat and package_of(_callee(call, self._changes.namespace)) != "numpy"):
                    return _Use(changes=effect == "changes")
                parent = call
            elif not isinstance(parent, _SHARING_NODES):
                is_item = isinstance(parent, ast.For | ast.comprehension)
                return _Use() if is_item and is_flat else _Use(aliases=self._names_given(parent, node))
            node, is_flat = parent, is_flat and isinstance(parent, ast.Attribute)

    def _effect(self, call: ast.Call, node: ast.AST) -> str:
        callee = _callee(call, self._changes.namespace)
        if node is not call.func and is_notebook_function(callee):
            return "changes" if self._changes.may_change_arguments(callee) else "shares"
        if call in getattr(self._parents.get(call), "decorator_list", ()):
            return "reads"
        if any(keyword.arg in ("out", "inplace") for keyword in call.keywords):
            return "changes"
        name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
        if node is call.func:
            return "reads" if name in _READING_METHODS else "shares" if name in _SHARING_METHODS else "changes"
        package = package_of(callee)
        if package == "numpy":
            return "changes" if _NUMPY_WRITERS.search(name) else "shares"
        if package in _READING_PACKAGES or (package in ("builtins", "IPython") and name in _READING_CALLS):
            return "reads"
        is_declaration = self._function is None and isinstance(self.step.node, ast.ClassDef)  # as in `Field(CHOICES)`
        return "shares" if is_declaration or (package == "builtins" and name in _SHARING_CALLS) else "changes"

    def _names_given(self, parent: Any, node: ast.AST) -> Name:
        """Those that a statement gives to the value, or to something that holds it."""
        if isinstance(parent, ast.Return | ast.Yield | ast.Lambda):
            return (statements.name_of(self.step.node),)
        if isinstance(parent, ast.AugAssign) or (isinstance(parent, ast.comprehension) and node is not parent.iter):
            return ()
        targets = [*getattr(parent, "targets", ()), getattr(parent, "target", None)]
        nodes = (each for target in targets if target for each in ast.walk(target))
        return tuple(each.id for each in nodes if isinstance(each, ast.Name))


def only_adds_to(nodes: Iterable[ast.AST], name: Name) -> bool:
    """Whether the code uses the name only as in `name[key] = item` and `name.append(item)`."""
    uses, additions = 0, 0
    for node in nodes:
        uses += _spells(node, name)
        if isinstance(node, ast.Assign):
            additions += sum(isinstance(each, ast.Subscript) and _spells(each.value, name) for each in node.targets)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            method = node.value.func
            is_adding = isinstance(method, ast.Attribute) and method.attr in _ADDING_METHODS
            additions += is_adding and _spells(method.value, name)  # type: ignore[attr-defined]
    return 0 < uses == additions


def _spells(node: ast.AST, name: Name) -> bool:
    return isinstance(node, ast.Name | ast.Attribute) and statements.dotted_name(node) == name


def _callee(call: ast.Call, namespace: Mapping[str, object]) -> object:
    name = statements.dotted_name(call.func)
    return look_up(name, namespace) if name else None


def _is_flat(value: Any) -> bool:
    """Whether taking an item out of it gives nothing that could be changed."""
    if type(value) not in (list, set, dict):
        return False
    items = value.values() if type(value) is dict else value
    return all(type(item) in ATOMS or is_code(item) or is_unchangeable(item) for item in items)


def _functions_of(step: Step) -> Iterator[ast.AST]:
    pending = list(step.parts)
    for node in pending:
        if isinstance(node, _FUNCTIONS):
            yield node
        else:
            pending.extend(ast.iter_child_nodes(node))


def _body_of(function: Any) -> list[ast.AST]:
    return function.body if isinstance(function.body, list) else [function.body]


def _declared_global(function: ast.AST) -> set[str]:
    return {name for node in ast.walk(function) if isinstance(node, ast.Global) for name in node.names}


def _assigned_in(function: ast.AST) -> set[str]:
    nodes = list(ast.walk(function))
    names = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    return names | {node.arg for node in nodes if isinstance(node, ast.arg)}
