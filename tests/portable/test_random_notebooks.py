"""Random sequences of define, edit, rebind, mutate, delete and submit. A warm worker always agrees with the kernel."""

import random

import pytest

LEVELS = 4  # a name reads only names of lower levels, so every call ends
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))]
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


@pytest.mark.core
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
