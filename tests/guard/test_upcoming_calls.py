"""The look before a cell runs."""

import ast
import textwrap

import pytest

from nbsafe.definitions.source.calls import planned_calls

pytestmark = pytest.mark.core

KNOWN = {
    "mp": "multiprocessing",
    "Parallel": "joblib.Parallel",
    "delayed": "joblib.delayed",
    "Executor": "concurrent.futures.ProcessPoolExecutor",
    "JOBS": 4,
    "ONE": 1,
}


def planned(source):
    calls = planned_calls(ast.parse(textwrap.dedent(source)), KNOWN.get)
    return [(call.call, call.start_method, call.task.id) for call in calls]


@pytest.mark.parametrize(
    ("source", "call", "method"),
    [
        ("mp.Pool().map(f, xs)", "Pool.map", None),
        ("with mp.get_context('spawn').Pool(2) as p:\n    r = p.imap(f, xs)", "Pool.imap", "spawn"),
        ("mp.set_start_method('forkserver')\np = mp.Pool()\np.apply(f)", "Pool.apply", "forkserver"),
        ("Executor(mp_context=mp.get_context('fork')).submit(f)", "ProcessPoolExecutor.submit", "fork"),
        ("if __name__ == '__main__':\n    print(mp.Pool().map(f, xs))", "Pool.map", None),
        ("Parallel(n_jobs=-1)(delayed(f)(x) for x in xs)", "joblib.Parallel", "spawn"),
        ("Parallel(JOBS)([delayed(f)(x) for x in xs])", "joblib.Parallel", "spawn"),
    ],
)
def test_calls_that_are_certain(source, call, method):
    assert planned(source) == [(call, method, "f")]


@pytest.mark.parametrize(
    "source",
    [
        "if big:\n    mp.Pool().map(f, xs)",
        "big and mp.Pool().map(f, xs)",
        "try:\n    mp.Pool().map(f, xs)\nexcept Exception:\n    pass",
        "def later():\n    mp.Pool().map(f, xs)",
        "with pytest.raises(Exception):\n    mp.Pool().map(f, xs)",
        "raise SystemExit\nmp.Pool().map(f, xs)",
        "f = wrap(f)\nmp.Pool().map(f, xs)",
        "from tools import *\nmp.Pool().map(f, xs)",
        "import multiprocessing.dummy as mp\nmp.Pool().map(f, xs)",
        "mp.set_start_method(method)\nmp.Pool().map(f, xs)",
        "mp.Pool(initializer=define).map(f, xs)",
        "mp.Pool().map(f, [])",
        "Parallel(ONE)(delayed(f)(x) for x in xs)",
        "JOBS = 1\nParallel(JOBS)(delayed(f)(x) for x in xs)",
        "Parallel(2, prefer='threads')(delayed(f)(x) for x in xs)",
        "Parallel(2, **options)(delayed(f)(x) for x in xs)",
        "Parallel(2)(delayed(f)(1) for f in functions)",
        "parallel_config('threading')\nParallel(2)(delayed(f)(x) for x in xs)",
    ],
)
def test_calls_that_are_not(source):
    assert planned(source) == []


@pytest.mark.parametrize(
    ("earlier", "call"),
    [
        ("", "spawn.Pool(1).map(square, [1])"),
        ("pool = spawn.Pool(1)", "pool.map(square, [1])"),
        ("pool = ProcessPoolExecutor(1, mp_context=spawn)", "pool.submit(square, 1)"),
    ],
)
def test_the_warning_comes_before_the_first_half_of_the_cell(notebook, earlier, call):
    notebook.run(earlier or "pass")
    result = notebook.attempt(f"def square(x):\n    return x * x\n1 / 0\n{call}")
    [warning] = result.diagnostics
    assert (warning["code"], warning["location"]["line"]) == ("NB101", 4)
    assert result.error.startswith("ZeroDivisionError")


def test_data_that_the_cell_may_yet_mend_is_left_to_the_call(notebook):
    notebook.run("rows = (n for n in range(3))\ndef total():\n    return sum(rows)")
    assert notebook.run("rows = list(rows)\nParallel(n_jobs=2)(delayed(total)() for _ in 'a')").value == "[3]"
