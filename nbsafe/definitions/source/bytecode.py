"""What a piece of compiled code does, above all which names it uses. No other file reads instructions."""

from __future__ import annotations

import dis
import functools
import re
from collections.abc import Collection, Iterator
from types import CodeType
from typing import Any, NamedTuple

from nbsafe.definitions.source.statements import parse_quietly

_CO_OPTIMIZED = 1  # set for functions; clear for modules and class bodies
_GLOBAL_USES = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL")
_CLASS_BODY_READS = ("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOOKUPS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_STORES = ("STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE")
_LOADS = (*_LOOKUPS, "LOAD_FAST", "LOAD_ATTR", "LOAD_METHOD")
_NOTED = frozenset({*_GLOBAL_USES, *_CLASS_BODY_READS, *_LOOKUPS, *_STORES, "IMPORT_NAME"})
_KEEPING = ("STORE_", "JUMP", "POP_JUMP", "COPY", "TO_BOOL", "IS_OP", "RETURN_")
_ANY_NAME = frozenset({"eval", "exec", "globals"})
_FORMULA = r"~(?![/\\]|$)"  # and not the home folder
_FORMULA_READERS = frozenset({"dmatrix", "dmatrices", "model_matrix"})  # theirs need no "~"
_IN_MAIN = r"__main__[:.]([^\W\d]\w*)"
_AT_NAME = r"(?<!\w)@([^\W\d]\w*)"
_QUOTED = r"`[^`]*`|'[^']*'|\"[^\"]*\""
_LONGEST_EXPRESSION = 10_000
_LARGEST_TABLE = 100
_TABLE_DEPTH = 3


class _Step(NamedTuple):
    operation: str
    path: list[str]  # its name, and the attributes that are then taken from it


@functools.lru_cache(maxsize=4096)
def _steps(code: CodeType) -> list[_Step]:
    steps: list[_Step] = []
    is_chained = False
    for instruction in dis.get_instructions(code):
        operation = instruction.opname
        is_chained = is_chained and not instruction.is_jump_target
        if is_chained and operation in ("LOAD_ATTR", "LOAD_METHOD"):
            steps[-1].path.append(instruction.argval)
        elif operation != "EXTENDED_ARG":
            is_chained = operation in _LOOKUPS
            if operation in _NOTED:
                steps.append(_Step(operation, [instruction.argval]))
    return steps


@functools.lru_cache(maxsize=64)
def has_loop(code: CodeType) -> bool:
    return any(
        each.opcode in dis.hasjrel + dis.hasjabs and each.argval <= each.offset for each in dis.get_instructions(code)
    )


def _inner_code(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code itself, then that of every function, class and comprehension in it."""
    yield code
    for inner in _inner_code(code):
        yield from nested_code(inner)


def behaviour_of(code: CodeType) -> list[object]:
    """What the code does, in a form that compares equal whatever it is nested in."""
    steps: list[object] = [code.co_varnames, code.co_argcount, code.co_kwonlyargcount, code.co_freevars]
    for step in dis.get_instructions(code):
        operand = behaviour_of(step.argval) if isinstance(step.argval, CodeType) else repr(step.argval)
        is_place = step.opcode in dis.hasjrel + dis.hasjabs or (type(step.argval) is str and "<locals>" in operand)
        if step.opname not in ("NOP", "EXTENDED_ARG", "PUSH_NULL"):
            steps.append((step.opname.replace("METHOD", "ATTR"), None if is_place else operand))
    return steps


def may_be_calling(code: CodeType, offset: int, *, other_than: Collection[str]) -> bool:
    """False only if the instruction at `offset` loads or imports a name, or calls one of the names `other_than`."""
    steps = [step for step in dis.get_instructions(code) if step.offset <= offset]
    if not steps or steps[-1].opname.startswith(("LOAD_", "IMPORT_")):
        return False
    if "CALL" not in steps[-1].opname:
        return True
    # Back over the arguments, to the instruction that loaded what is being called.
    wanted = (steps[-1].arg or 0) + (steps[-1].opname in ("CALL_KW", "CALL_FUNCTION_KW"))
    call_steps = 2 if steps[-1].opname == "CALL" and steps[-2].opname == "PRECALL" else 1
    for step in reversed(steps[:-call_steps]):
        if wanted <= 0 and step.opname.startswith(_LOADS):
            return step.argval not in other_than
        if "JUMP" in step.opname:
            break
        wanted -= dis.stack_effect(step.opcode, step.arg)
    return True


class Usage(NamedTuple):
    reads: tuple[str, ...]  # includes the writes
    attributes: frozenset[str]
    computes_names: bool  # through `globals()` or `eval`
    texts: frozenset[str] = frozenset()  # the strings in it that could be names
    has_formula: bool = False


@functools.lru_cache(maxsize=512)
def usage_of(code: CodeType) -> Usage:
    """Every global that the functions in `code` may need when they are called, even one named only in a string."""
    reads: dict[str, None] = {}
    attributes: set[str] = set()
    pending, has_formula = [(code, False)], False
    while pending:
        current, in_function = pending.pop()
        in_function = in_function or bool(current.co_flags & _CO_OPTIMIZED)
        pending += [(inner, in_function) for inner in _inner_code(current)]
        attributes.update(current.co_names)
        if not in_function:
            continue
        for operation, path in _steps(current):
            if operation in _GLOBAL_USES or operation in _CLASS_BODY_READS:
                reads[path[0]] = None
        texts = [text for constant in current.co_consts for text in texts_in(constant)]
        # An f-string comes in pieces, and only one of them has the "~".
        is_formula = any(is_a_formula(text) and not _is_docstring(text, current) for text in texts)
        has_formula |= is_formula
        for text in texts:
            reads.update(dict.fromkeys(names_in_text(text, current.co_names, is_formula=is_formula)))
        attributes.update("__main__" for text in texts if points_into_main(text))
    names = tuple(name for name in reads if name not in ("__name__", "__builtins__"))
    computes_names = not _ANY_NAME.isdisjoint(reads)
    return Usage(names, frozenset(attributes), computes_names, mentioned_names(code) - attributes, has_formula)


def _is_docstring(text: str, code: CodeType) -> bool:
    return text is code.co_consts[0] and all(each.argval is not text for each in dis.get_instructions(code))


def texts_in(value: object) -> list[str]:
    """A string, or those in a small table of them, such as a list of formulas."""
    texts: list[str] = []
    level = [value]
    for _ in range(_TABLE_DEPTH):
        texts += [each for each in level if type(each) is str]
        tables: list[Any] = [each for each in level if type(each) in (list, tuple, dict, frozenset)]
        small = [table for table in tables if len(table) <= _LARGEST_TABLE]
        level = [item for table in small for item in (table.values() if type(table) is dict else table)]
    return texts


def is_a_formula(text: str) -> bool:
    """As in `"y ~ hinge(x, KNEE)"`, whose names patsy and formulaic look up in their caller's globals."""
    return "~" in text and re.search(_FORMULA, text[:_LONGEST_EXPRESSION]) is not None


def names_in_query(text: str) -> list[str]:
    """Those after an "@", if the text could be a pandas expression at all. An address or a tweet could not."""
    if "@" not in text or len(text) > _LONGEST_EXPRESSION:
        return []
    plain = re.sub(_QUOTED, "_", text)
    try:
        parse_quietly("\n".join(map(str.strip, re.sub(_AT_NAME, r"\1", plain).splitlines())))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
    return re.findall(_AT_NAME, plain)


def points_into_main(text: str) -> bool:
    """As the entry point `"__main__:Maze"` does."""
    return text.startswith("__main__") and re.match(_IN_MAIN, text) is not None


def names_in_text(text: str, attributes: Collection[str], *, is_formula: bool = False) -> list[str]:
    """The globals that a string may name, in code that uses these attributes and builtins."""
    if points_into_main(text) and (entry_point := re.match(_IN_MAIN, text)):
        return [entry_point[1]]
    if is_formula or not _ANY_NAME.isdisjoint(attributes) or not _FORMULA_READERS.isdisjoint(attributes):
        return re.findall(r"[^\W\d]\w*", text[:_LONGEST_EXPRESSION])
    if "query" in attributes:  # pandas: frame.query("height > @LIMIT")
        return re.findall(r"@([^\W\d]\w*)", text[:_LONGEST_EXPRESSION])
    return []


@functools.lru_cache(maxsize=4096)
def mentioned_names(code: CodeType) -> frozenset[str]:
    """Every name or attribute in the code, and the strings that it might give to `getattr`."""
    names: set[str] = set()
    for part in nested_code(code):
        names.update(part.co_names)
        names.update(text for text in part.co_consts if isinstance(text, str) and text.isidentifier())
    return frozenset(names)


class GlobalUse(NamedTuple):
    names: tuple[str, ...]  # every global that it reads or writes, in order of appearance
    assigned: frozenset[str]
    assigned_first: frozenset[str]  # assigned before any read, so their earlier value does not matter
    imports: tuple[str, ...]
    stores: bool  # into a global, an attribute or an item
    attributes_assigned: frozenset[str]


@functools.lru_cache(maxsize=4096)
def global_use(code: CodeType) -> GlobalUse:
    """What a function's own instructions do with globals. These are the names that cloudpickle would send."""
    steps = [(operation, path[0]) for part in nested_code(code) for operation, path in _steps(part)]
    first_operation: dict[str, str] = {}
    for operation, name in steps:
        if operation in _GLOBAL_USES:
            first_operation.setdefault(name, operation)
    return GlobalUse(
        tuple(first_operation),
        frozenset(name for operation, name in steps if operation == "STORE_GLOBAL"),
        frozenset(name for name, operation in first_operation.items() if operation == "STORE_GLOBAL"),
        tuple(name for operation, name in steps if operation == "IMPORT_NAME"),
        any(operation in _STORES for operation, _ in steps),
        frozenset(name for operation, name in steps if operation == "STORE_ATTR"),
    )


class Lookup(NamedTuple):
    path: tuple[str, ...]  # ("config", "GAIN") for `config.GAIN`
    in_closure: bool


@functools.lru_cache(maxsize=2048)
def lookups_of(code: CodeType) -> tuple[Lookup, ...]:
    """The dotted names that a function reads from its globals and its closure."""
    found = [
        Lookup(tuple(path), operation == "LOAD_DEREF") for operation, path in _steps(code) if operation in _LOOKUPS
    ]
    found += [lookup for inner in _inner_code(code) for lookup in lookups_of(inner)]
    return tuple(dict.fromkeys(each for each in found if not each.in_closure or each.path[0] in code.co_freevars))


class Chain(NamedTuple):
    path: tuple[str, ...]  # ("self", "rng", "normal")
    is_global: bool
    is_only_kept: bool  # its value is stored, tested or returned, and not handed to anything
    number: int | None  # a constant that comes straight after it, as the first argument of a call does


@functools.lru_cache(maxsize=2048)
def chains_of(code: CodeType) -> tuple[Chain, ...]:
    """The dotted names that a function and those inside it read, whether they begin with a global or a local."""
    chains: dict[Chain, None] = {}
    for part in nested_code(code):
        path: list[str] = []
        is_global = False
        for instruction in dis.get_instructions(part):
            operation, name = instruction.opname, instruction.argval
            if operation in ("EXTENDED_ARG", "PUSH_NULL"):
                continue
            if path and operation in ("LOAD_ATTR", "LOAD_METHOD") and not instruction.is_jump_target:
                path.append(name)
                continue
            if path:
                number = name if operation in ("LOAD_CONST", "LOAD_SMALL_INT") and type(name) is int else None
                chains[Chain(tuple(path), is_global, operation.startswith(_KEEPING), number)] = None
            is_global = operation == "LOAD_GLOBAL"
            is_head = is_global or operation == "LOAD_DEREF" or "LOAD_FAST" in operation
            path = [name[-1] if type(name) is tuple else name] if is_head else []  # from 3.13, two in one instruction
    return tuple(chains)
