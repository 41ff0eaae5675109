"""Random sequences of define, edit, rebind, mutate, alias, delete and submit. A worker always agrees with the kernel."""

import random

import pytest

from tests.workers import EXECUTOR, require

LEVELS = 4  # a name reads only names of lower levels, so every call ends
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 4))]
STEPS = 45

COMPARE = """
def outcome(call):
    try:
        return call()
    except (NameError, AttributeError) as error:
        return type(error).__name__
def compare(function):
    here, there = outcome(function), outcome(lambda: remote(function))
    assert here == there, (here, there)
    return isinstance(here, int)
kept, answered = [], 0
"""


def expression(rng, level):
    terms = [str(rng.randrange(1000))]
    for _ in range(rng.randrange(3)):
        lower = rng.randrange(level) if level else None
        choices = [f"n{rng.randrange(2)}", f"sum(items{rng.randrange(2)})", "table['k']"]
        terms.append(rng.choice(choices + ([f"f{lower}()", f"C{lower}().m()", f"o{lower}.m()"] * 2 if level else [])))
    return " + ".join(terms)


def definition(rng, level, kind=None):
    body, other = expression(rng, level), expression(rng, level)
    base = f"(C{rng.randrange(level)})" if level and rng.random() < 0.4 else ""
    functions = [
        f"%%portable\ndef f{level}(): return {body}",
        f"%%portable\ndef f{level}(x={other}): return x + {body}",
        f"%%portable\n@plus({other})\ndef f{level}(): return {body}",
        f"%%portable\nf{level} = lambda: {body}",
        f"%%portable\ndef f{level}(shared=items0): return len(shared) + {body}",
        f"def f{level}(): return {body}",
    ]
    cls = f"%%portable\nclass C{level}{base}:\n    a = {other}\n    def m(self): return self.a + {body}"
    return cls if (kind or rng.choice("ffc")) == "c" else rng.choice(functions)


def change(rng):
    level, index, number = rng.randrange(LEVELS), rng.randrange(2), rng.randrange(5)
    return rng.choice(
        [
            f"n{index} = {number}",
            f"n{index} = {number}",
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
            f"del n{index}",
        ]
    )


def notebook(rng):
    yield "n0, n1, items0, items1, table, kept = 1, 2, [1], [2], {'k': 3}, []"
    yield "%%portable\ndef plus(k): return lambda function: lambda: function() + k"
    for level in range(LEVELS):
        yield from (definition(rng, level, "f"), definition(rng, level, "c"), f"o{level} = C{level}()")
    for _ in range(STEPS):
        yield definition(rng, rng.randrange(LEVELS)) if rng.random() < 0.35 else change(rng)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_warm_worker_agrees_with_the_kernel(anywhere, seed):
    rng = random.Random(f"{anywhere.workers} {seed}")
    anywhere.run(COMPARE)
    anywhere.portable(
        "def named(name): return {" + ", ".join(f"{n}: lambda: f{n}()" for n in range(LEVELS)) + "}[name]()"
    )
    story = []
    for step, cell in enumerate(notebook(rng)):
        story.append(cell)
        error = anywhere.attempt(cell).error
        assert error is None or error.startswith("NameError"), "\n\n".join(story)
        if step > 2 + 3 * LEVELS:
            level = rng.randrange(LEVELS)
            is_portable = "getattr(task, '__self__', None) or type(task.__module__) is not str"
            story.append(
                f"for task in [__import__('functools').partial(named, {level}), o{level}.m, *kept[-2:]]:\n"
                f"    answered += compare(task) if not hasattr(task, '__code__') or {is_portable} else 0"
            )
            result = anywhere.attempt(story[-1])
            assert result.error is None and not result.warnings, "\n\n".join([*story, result.traceback])
    assert anywhere.value("answered") > STEPS / 3


TASKS = """
import pickle, time
AUTO = "<auto>"
class Item:
    def __init__(self, name): self.name = name
    def note(self, text): notes.append(text)
shelf, notes, scale = [Item(name) for name in "abcd"], [], 1
favourite, boxes = shelf[0], {"kept": []}
def scaled(): return scale
def shuffle(): shelf.append(shelf.pop(0))
def innermost(nested):
    while type(nested) in (list, dict):
        nested = nested[-1]
    return nested
def call(nested): return innermost(nested)()
def identify(nested, mode=AUTO):
    item = innermost(nested)
    return item.name, item is favourite, any(item is each for each in shelf), item in boxes["kept"], mode is AUTO
def checkpoint():
    notes.clear()
    favourite.note("before")
    saved = pickle.dumps(favourite)
    favourite.note("between")
    pickle.loads(saved).note("after")
    return list(notes)
"""
KINDS = ["write", "alias", "identify", "wait", "checkpoint"]


def nested(rng, inner):
    for _ in range(rng.randrange(3)):
        inner = rng.choice([f"[0, {inner}]", f"{{-1: {inner}}}", f"[[n] for n in range(70)] + [{inner}]"])
    return inner


def task_step(rng, kind):
    item = rng.choice([f"shelf[{rng.randrange(4)}]", "favourite", "Item('loose')"])
    if kind == "write":
        return "submit(shuffle).result()"
    if kind == "alias":
        return rng.choice(
            [f"favourite = {item}", f"boxes['kept'].append({item})", f"shelf[{rng.randrange(4)}] = Item('new')"]
        )
    if kind == "wait":
        busy = "[submit(time.sleep, 0.03) for _ in range(4)]"
        return f"{busy}\nfuture, expected = submit(call, {nested(rng, 'scaled')}), scale\nscale += 1\nassert future.result() == expected"
    arguments = f"[{nested(rng, item)}]" if kind == "identify" else "[]"
    return f"arguments = {arguments}\nassert submit({kind}, *arguments).result() == {kind}(*arguments)"


@pytest.mark.core
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_tasks_that_wait_write_alias_and_pickle_agree_with_the_kernel(shared_kernel, method, seed):
    require(method)
    rng, story = random.Random(f"{method} {seed}"), []
    shared_kernel.portable(TASKS)
    shared_kernel.run(EXECUTOR.format(method) + "submit = _pool.submit")
    for _ in range(STEPS):
        story.append(task_step(rng, rng.choice(KINDS)))
        result = shared_kernel.attempt(story[-1])
        assert result.error is None and not result.warnings, "\n\n".join([*story, result.traceback])
    shared_kernel.run("_pool.shutdown()")
