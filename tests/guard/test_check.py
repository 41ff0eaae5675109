"""`%portable check` and `nbsafe.check` load an object in a really spawned process."""

import subprocess
import sys

import pytest

import nbsafe
from tests.kernel import environment

pytestmark = pytest.mark.core


def test_a_function_fails_until_its_cell_is_marked(notebook):
    source = "def square(x):\n    return x * x"
    notebook.run(source)
    [warning] = notebook.attempt("%portable check square").diagnostics
    assert (warning["code"], warning["path"]) == ("NB101", "object → square")
    assert warning["fix"]["mark"][0]["source"] == source
    notebook.portable(source)
    assert notebook.run("%portable check [square, spawn.Queue(), {'a': np.ones(3)}]").stdout.startswith("ok: ")


def test_it_says_what_it_checked(notebook):
    notebook.portable("GAIN = 2\ndef scale(x):\n    return GAIN * x\ndef task(x):\n    return scale(x)")
    said = "ok: a newly spawned worker loaded `task`, with `scale` and `GAIN`; it was not called\n"
    assert notebook.run("%portable check task").stdout == said


def test_a_global_that_would_fail_only_when_used_is_reported(notebook):
    notebook.portable("DB = sqlite3.connect(':memory:')\ndef ask():\n    return DB.execute('select 1')")
    [warning] = notebook.attempt("%portable check ask").diagnostics
    assert (warning["code"], warning["path"]) == ("NB103", "object → ask → DB")


@pytest.mark.parametrize(
    ("body", "message", "note"),
    [
        ("raise KeyError(state)", "a worker cannot load it", "loading it raised `KeyError` in `__setstate__`"),
        ("os._exit(3)", "a worker ended while loading it", "its exit code was 3"),
        ("threading.Event().wait()", "a worker did not finish loading it", "it was ended after 1 s"),
    ],
)
def test_failures_that_only_a_real_worker_shows(notebook, body, message, note):
    if "wait" in body:
        notebook.run("%config NBSafe.check_timeout = 1")
    notebook.portable(f"class Model:\n    def __setstate__(self, state):\n        {body}\nmodel = Model()\nmodel.x = 1")
    children = "{child.pid for child in multiprocessing.active_children()}"
    [warning] = notebook.attempt(f"before = {children}\n%portable check model").diagnostics
    assert (warning["code"], warning["message"]) == ("NB105", message)
    assert warning["notes"][0].startswith(note)
    assert notebook.value(f"{children} <= before")


def test_bad_input(notebook):
    assert "say what to check" in notebook.attempt("%portable check").stderr
    assert "UsageError: `missing` is not defined" in notebook.attempt("%portable check missing").stderr


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), float("inf"), "1", None, True])
def test_a_timeout_must_be_a_positive_number(timeout):
    with pytest.raises(ValueError, match="positive number of seconds"):
        nbsafe.check(1, timeout=timeout)


def test_in_a_script(tmp_path):
    (tmp_path / "script.py").write_text(
        """
import nbsafe, threading

def square(x):
    return x * x

if __name__ == "__main__":
    def hidden(x):
        return x

    for thing in (square, hidden, {"lock": threading.Lock()}):
        report = nbsafe.check(thing)
        print(bool(report), [diagnostic.code for diagnostic in report.diagnostics])
""",
        encoding="utf-8",
    )
    command = [sys.executable, "script.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(tmp_path), capture_output=True, timeout=120)
    assert done.stdout.decode().splitlines() == ["True []", "False ['NB105']", "False ['NB103']"], done.stderr
