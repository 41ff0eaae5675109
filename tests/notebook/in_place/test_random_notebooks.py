"""On random unmarked notebooks, the fix changes no value in the kernel, and a worker gives the serial result."""

import random

import pytest

LEVELS = 3  # a name reads only names of lower levels, so every call ends
NOTEBOOKS = 6
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 4))]

# `pick` chooses its wrapper by what it sees, so a worker that saw anything else gives another answer.
START = """
import dataclasses, functools, random
n0, n1, items0, items1, table, kept, ran = 1, 2, [1], [2], {'k': 3}, [], []
def pick(k):
    if k % 2:
        return lambda function: lambda: function() + 1000
    return lambda function: lambda: 2 * function()
"""
WATCH = """
def _state():
    def describe(value):
        attributes = {name: id(each) for name, each in getattr(value, "__dict__", {}).items() if name[0] != "_"}
        items = value.values() if type(value) is dict else value if type(value) is list else ()
        return id(value), id(type(value)), attributes, list(map(id, items))
    names = "n0 n1 items0 items1 table kept ran pick".split() + [f"{k}{n}" for k in "fCo" for n in range(3)]
    return {**{name: describe(globals()[name]) for name in names}, 'generator': hash(random.getstate())}
"""


def expression(rng, level):
    terms = [str(rng.randrange(1000))]
    for _ in range(rng.randrange(3)):
        lower = rng.randrange(level) if level else None
        calls = [f"f{lower}()", f"C{lower}().m()", f"o{lower}.m()", f"isinstance(o{lower}, C{lower})"] if level else []
        terms.append(rng.choice([f"n{rng.randrange(2)}", f"sum(items{rng.randrange(2)})", "table['k']", *calls]))
    return " + ".join(terms)


def function(rng, level):
    body, drawn = expression(rng, level), f"{expression(rng, level)} + random.randrange(99)"
    return rng.choice(
        [
            f"def f{level}(): return {body}",
            f"def f{level}(x={drawn}): return x + {body}",
            f"def f{level}(shared=items0): return len(shared) + (shared is items0) + {body}",
            f"@pick({expression(rng, 0)})\ndef f{level}(): return {body}",
            f"@pick(n0)\ndef f{level}(): return {body}",
            f"f{level} = lambda: {body}",
        ]
    )


def cls(rng, level):
    base = f"(C{rng.randrange(level)})" if level and rng.random() < 0.4 else ""
    decorator = "@dataclasses.dataclass\n" if rng.random() < 0.3 else ""
    attribute = f"a: int = {expression(rng, level)} + random.randrange(99)"
    return (
        f"{decorator}class C{level}{base}:\n    {attribute}\n    def m(self): return self.a + {expression(rng, level)}"
    )


def change(rng):
    level, index, number = rng.randrange(LEVELS), rng.randrange(2), rng.randrange(9)
    return rng.choice(
        [
            f"n{index} = {number}",
            f"n{index} += 1",
            f"n{index} = random.randrange(9)",
            f"items{index} = [{number}]",
            f"items{index}.append({number})",
            "items1 = items0",
            f"table['k'] += {number}",
            f"C{level}.a = {number}",
            f"C{level}.m = lambda self: {expression(rng, level)}",
            f"o{level} = C{level}()",
            f"o{level}.a = {number}",
            f"kept.append(f{level})",
            f"kept.append(o{level}.m)",
            function(rng, level),
            cls(rng, level),
        ]
    )


def notebook(rng):
    """Cells that do several things at once, and each of which counts its runs."""
    statements = [each for n in range(LEVELS) for each in (function(rng, n), cls(rng, n), f"o{n} = C{n}()")]
    statements += [change(rng) for _ in range(rng.randrange(14))]
    statements.append(f"def task(): return [each() for each in kept], {expression(rng, LEVELS)}, f2(), o2.m()")
    yield START
    while statements:
        size = rng.randrange(1, 5)
        yield "\n".join([*statements[:size], "ran.append(1)"])
        statements = statements[size:]


@pytest.mark.core
@pytest.mark.parametrize("seed", SEEDS)
def test_the_fix_changes_nothing_and_gives_the_serial_result(warm, seed):
    rng = random.Random(seed)
    warm.run(WATCH)
    for _ in range(NOTEBOOKS):
        cells = [f"import random\nrandom.seed({rng.random()})", *notebook(rng)]
        story = "\n# %%\n".join(cells)
        for cell in cells:
            warm.run(cell)
        warm.run("_serial = task()")
        before = warm.value("_state()")
        warm.run("%portable add task f2")
        assert warm.value("_state()") == before and warm.value("task() == _serial"), story
        result = warm.attempt("assert remote(task) == _serial")
        assert result.error is None and not result.warnings, f"{story}\n{result.traceback}{result.warnings}"
