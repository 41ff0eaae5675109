"""What a piece of compiled code does, and above all which globals it uses. No other file reads instructions.

The sender asks which globals must go with a function, and the guard and the compile cache ask narrower questions.
Each answer is cached by the code object. The names of the operations are those of Python 3.10 to 3.15.
"""

from __future__ import annotations

import dis
import functools
import itertools
from collections.abc import Collection, Iterator
from types import CodeType
from typing import NamedTuple

from nbsafe.definitions.source import strings

RESET_LOG = "__nbsafe_resets__"  # the built-in name through which rewritten code logs its resets

_CO_OPTIMIZED = 1  # set for functions; clear for modules and class bodies
_GLOBAL_USES = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL")
_CLASS_BODY_READS = ("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOOKUPS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_NOTED = frozenset({*_GLOBAL_USES, *_CLASS_BODY_READS, *_LOOKUPS, "IMPORT_NAME"})


class _Summary(NamedTuple):
    """What one code object does, leaving out the functions inside it."""

    name_uses: list[tuple[str, list[str]]]  # an operation; and a name, with the attributes that are then taken from it
    strings: list[str]  # that it loads, and so never a docstring
    runs_queries: bool


@functools.lru_cache(maxsize=4096)
def _summary_of(code: CodeType) -> _Summary:
    """Reads the instructions once, for all the questions in this file."""
    instructions = [each for each in dis.get_instructions(code) if each.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    uses: list[tuple[str, list[str]]] = []
    texts: list[str] = []
    path: list[str] = []
    is_chained = runs_queries = False
    for instruction, following in itertools.pairwise(instructions):  # the last one only returns or raises
        operation, operand = instruction.opname, instruction.argval
        # An attribute that is taken straight after a name extends that name's path, as in `config.GAIN`. One that a
        # jump lands on does not: in `(a if c else b).GAIN`, it may be taken from either.
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            has_no_arguments = "CALL" in following.opname and following.arg == 0  # as in torch's `model.eval()`
            runs_queries |= operand in ("query", "eval") and not has_no_arguments
            is_chained &= not instruction.is_jump_target
            if is_chained:
                path.append(operand)
            continue
        is_chained, path = operation in _LOOKUPS, [operand]
        if operation in _NOTED:
            uses.append((operation, path))
        elif operation == "LOAD_CONST" and (following.opname, following.argval) != ("STORE_NAME", "__doc__"):
            texts += strings.texts_in(operand)
        elif operation == "KW_NAMES":  # Python 3.11 and 3.12; the others load a call's keywords as a constant
            texts += code.co_consts[instruction.arg or 0]
    return _Summary(uses, texts, runs_queries)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code itself, then that of every function, class and comprehension in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def behaviour_of(code: CodeType) -> list[object]:
    """What the code does, in a form that compares equal whatever it is nested in.

    It is the names of the variables and the list of instructions. Line numbers, the targets of jumps and qualified
    names such as `outer.<locals>.inner` are left out.
    """
    steps: list[object] = [code.co_varnames, code.co_argcount, code.co_kwonlyargcount, code.co_freevars]
    for step in dis.get_instructions(code):
        operand = behaviour_of(step.argval) if isinstance(step.argval, CodeType) else repr(step.argval)
        is_place = step.opcode in dis.hasjrel + dis.hasjabs or (type(step.argval) is str and "<locals>" in operand)
        if step.opname not in ("NOP", "EXTENDED_ARG", "PUSH_NULL"):
            steps.append((step.opname.replace("METHOD", "ATTR"), None if is_place else operand))
    return steps


class Usage(NamedTuple):
    """What the functions in some code may need when they are called."""

    spelled: tuple[str, ...] = ()  # the globals that they read or write by name
    reads: tuple[str, ...] = ()  # those, and any that their strings may name
    attributes: frozenset[str] = frozenset()  # every name and attribute in the code
    strings: tuple[str, ...] = ()
    runs_queries: bool = False  # they call a method named `query` or `eval`, with some argument

    @property
    def computes_names(self) -> bool:
        """Whether they may reach any global, through `globals()`, `eval` or `exec`."""
        return not strings.EVALUATORS.isdisjoint(self.spelled)

    def with_names(self, names: Collection[str]) -> Usage:
        """A copy in which these globals count as read by name too."""
        return self._replace(spelled=_unique(*self.spelled, *names), reads=_unique(*self.reads, *names))


@functools.lru_cache(maxsize=512)
def usage_of(code: CodeType) -> Usage:
    """What a function needs when it is called, or the functions that a statement defines.

    A statement's own instructions do not count. They run once, and what they read is among its inputs:

        @times(FACTOR)                     `times` and `FACTOR` are not in the answer
        def f(x): return x * SCALE         `SCALE` is

    `reads` is a generous answer that needs no namespace. The sender makes a closer one, in `sending/reads.py`.
    """
    functions = [each for each in nested_code(code) if each.co_flags & _CO_OPTIMIZED]
    summaries = [_summary_of(inner) for each in functions for inner in nested_code(each)]  # with their local classes
    uses = [use for summary in summaries for use in summary.name_uses]
    names = [path[0] for operation, path in uses if operation in (*_GLOBAL_USES, *_CLASS_BODY_READS)]
    spelled = _unique(*(name for name in names if name not in ("__name__", "__builtins__", RESET_LOG)))
    texts = _unique(*(text for summary in summaries for text in summary.strings))
    runs_queries = any(summary.runs_queries for summary in summaries)

    evaluates, has_formula = not strings.EVALUATORS.isdisjoint(spelled), any(map(strings.is_a_formula, texts))
    in_strings = strings.names_in(texts, evaluated=evaluates, expressions=has_formula, queries=runs_queries)
    attributes = frozenset(name for each in nested_code(code) for name in each.co_names)
    return Usage(spelled, _unique(*spelled, *in_strings), attributes, texts, runs_queries)


def _unique(*names: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


@functools.lru_cache(maxsize=4096)
def mentioned_names(code: CodeType) -> frozenset[str]:
    """Every name or attribute in the code, and the strings that it might give to `getattr`."""
    texts = (text for part in nested_code(code) for text in (*part.co_names, *part.co_consts))
    return frozenset(text for text in texts if isinstance(text, str) and text.isidentifier())


class GlobalUse(NamedTuple):
    """What a function's own instructions do with globals."""

    names: tuple[str, ...]  # every global that it reads or writes, in order of appearance
    assigned: frozenset[str]
    assigned_first: frozenset[str]  # assigned before any read, so their earlier value does not matter
    imports: tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def global_use(code: CodeType) -> GlobalUse:
    """The globals that a function and those inside it use, and the modules that they import.

    Unlike `usage_of` it reads no strings, so its names are those that cloudpickle would send.
    """
    steps = [(operation, path[0]) for part in nested_code(code) for operation, path in _summary_of(part).name_uses]
    first_operation: dict[str, str] = {}
    for operation, name in steps:
        if operation in _GLOBAL_USES:
            first_operation.setdefault(name, operation)
    return GlobalUse(
        tuple(first_operation),
        frozenset(name for operation, name in steps if operation == "STORE_GLOBAL"),
        frozenset(name for name, operation in first_operation.items() if operation == "STORE_GLOBAL"),
        tuple(name for operation, name in steps if operation == "IMPORT_NAME"),
    )


class Lookup(NamedTuple):
    """A name that a function reads, with the attributes that it then takes from it."""

    path: tuple[str, ...]  # ("config", "GAIN") for `config.GAIN`
    in_closure: bool


@functools.lru_cache(maxsize=2048)
def lookups_of(code: CodeType) -> tuple[Lookup, ...]:
    """The dotted names that a function reads from its globals and its closure."""
    uses = [use for part in nested_code(code) for use in _summary_of(part).name_uses]
    found = [Lookup(tuple(path), operation == "LOAD_DEREF") for operation, path in uses if operation in _LOOKUPS]
    return tuple(dict.fromkeys(each for each in found if not each.in_closure or each.path[0] in code.co_freevars))
