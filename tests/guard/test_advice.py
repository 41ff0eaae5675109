"""Advice is safe to follow, whatever else the cell does."""

from pathlib import Path

import pytest

TASK = "def count():\n    return DB.execute('select count(*) from runs').fetchone()[0]"
CALL = "Parallel(n_jobs=2)([delayed(count)()])"
FILL = "DB.executescript('drop table if exists runs; create table runs (n)')\nDB.execute('insert into runs values (1)')"


def test_only_the_lines_that_open_and_configure_it_are_shown(notebook):
    lines = ["DB = sqlite3.connect(NAME)", "DB.execute('pragma foreign_keys = on')", "DB.text_factory = bytes"]
    notebook.run("\n".join(["NAME = 'runs.db'", *lines[:2], FILL, lines[2]]), cell_id="fills")
    notebook.run(TASK)
    assert notebook.attempt(CALL).diagnostics[0]["help"].startswith("first run `DB.commit()`")
    [warning] = notebook.attempt(f"DB.commit()\n{CALL}").diagnostics
    assert warning["help"].startswith("open it inside the task: begin `count` with")
    assert warning["help"].split("```")[1].strip().splitlines() == lines
    assert "also used in In [2], line 4 and In [2], line 5" in warning["notes"][1]
    assert warning["defined_in"] == [{"name": "DB", "cell_id": "fills", "execution_count": 2, "line": 2}]
    assert warning["fix"] is None  # a button must not mark that cell


@pytest.mark.parametrize(("later", "is_shown"), [("RUN = 'a'", True), ("RUN = 'b'", False)])
def test_a_line_that_would_now_open_something_else_is_not_shown(notebook, later, is_shown):
    notebook.run(f"RUN = 'a'\nDB = sqlite3.connect(RUN + '.db')\n{later}\n{TASK}")
    [warning] = notebook.attempt(CALL).diagnostics
    assert "inside the task" in warning["help"] and ("RUN + '.db'" in warning["help"]) == is_shown


def test_a_listener_that_a_decorator_registers_is_shown(notebook):
    listener = "@listens_for(DB)\ndef on_connect():\n    pass"
    notebook.run(f"listens_for = lambda _: id\nDB = sqlite3.connect('heard.db')\n{listener}\n{TASK}")
    assert listener in notebook.attempt(CALL).diagnostics[0]["help"]


def test_a_helper_that_also_fills_the_database_is_pointed_out(notebook):
    notebook.run(f"def open_runs():\n    return sqlite3.connect('helped.db')\nDB = open_runs()\n{TASK}")
    [warning] = notebook.attempt(f"with __import__('contextlib').closing(DB):\n    {CALL}").diagnostics
    assert "it comes from `open_runs`" in warning["notes"][1]


@pytest.mark.parametrize("address", ["':memory:'", "''", "'file:x?mode=' + 'memory', uri=True"])
def test_a_database_in_memory_is_not_to_be_connected_again(notebook, address):
    notebook.run(f"def connect():\n    return sqlite3.connect({address})\nDB = connect()\n{FILL}\n{TASK}")
    [warning] = notebook.attempt(CALL).diagnostics
    assert "in memory" in warning["message"] and "--setup" not in warning["help"]
    assert notebook.value("DB.in_transaction, count(), DB.close()") == (True, 1, None)


@pytest.mark.parametrize(("mode", "is_opened_again"), [("rb", True), ("wb", False), ("a", False), ("rb+", False)])
def test_only_a_file_that_is_read_is_to_be_opened_in_the_task(notebook, mode, is_opened_again):
    notebook.run(f"Path('data').touch()\nfile = open('data', {mode!r})")
    [warning] = notebook.attempt("with file:\n    Parallel(n_jobs=2)([delayed(bool)(file)])").diagnostics
    assert ("open it inside the task" in warning["help"]) == is_opened_again


def test_no_text_mentions_a_set_up_cell_without_saying_that_all_of_it_runs():
    messages = "".join(file.read_text(encoding="utf-8") for file in Path(__file__).with_name("messages").glob("*.txt"))
    said = [line for line in messages.splitlines() if line.startswith("   ")]
    advice = [text for text in said if "--setup" in text]
    assert len(advice) > 3
    assert [text for text in advice if "only" not in text or "worker runs all" not in text] == []


@pytest.mark.parametrize(
    ("cell", "task", "names"),
    [
        ("class Model:\n    def fit(self, x): pass\nmodel = Model()", "model.fit", ["Model"]),
        ("steps = [lambda x: x]", "steps[0]", ["steps"]),
        ("def make():\n    def inner(x): pass\n    return inner\ntask = make()", "task", ["task"]),
        ("def make():\n    return lambda x: x", "make()", ["make"]),
        ("def helper(): pass\ndef task(x):\n    helper()", "task", ["task"]),
    ],
)
def test_help_gives_the_magic_and_the_kernel_keeps_its_names(notebook, cell, task, names):
    notebook.run(cell)
    [warning] = notebook.attempt(f"with spawn.Pool(1) as pool:\n    pool.map({task}, [1])").diagnostics
    assert warning["help"].startswith(f"run `%portable add {' '.join(names)}`") and "again" not in warning["help"]
    assert (warning["fix"]["add"], warning["fix"]["new_pool"]) == (names, False)
    assert notebook.value("list(sys.modules['nbsafe.diagnostics.issued'].latest_fix().fix.add)") == names


@pytest.mark.parametrize(
    ("change", "caution"),
    [("STAGES = ['b']", None), ("STAGES.append('b')", "would run again"), ("start_over()", "would run again")],
)
def test_a_change_that_is_not_safe_to_repeat_is_pointed_out(notebook, change, caution):
    module = "STAGES = []\ndef start_over():\n    global STAGES\n    STAGES = ['b']\ndef read():\n    return STAGES"
    notebook.run(f"Path('stages.py').write_text({module!r})\n__import__('importlib').invalidate_caches()")
    notebook.run(f"sys.modules.pop('stages', None)\nimport stages\nstages.{change}")
    [warning] = notebook.attempt("with spawn.Pool(1) as pool:\n    pool.apply(stages.read)").diagnostics
    assert [caution in note for note in warning["notes"][1:]] == ([True] if caution else [])


@pytest.mark.parametrize(
    ("body", "codes"),
    [
        ("trainer.rate = knobs.rate\n    return trainer.rate", ["NB303"]),
        ("knobs.rate = 2\n    return knobs.read()", []),
        ("knobs.set_rate(2)\n    return knobs.rate", []),
    ],
)
def test_a_change_to_a_module_is_no_matter_only_if_the_task_makes_it_too(notebook, body, codes):
    module = "rate = 1\ndef set_rate(new):\n    global rate\n    rate = new\ndef read():\n    return rate"
    notebook.run(f"Path('knobs.py').write_text({module!r})\n__import__('importlib').invalidate_caches()")
    notebook.run("sys.modules.pop('knobs', None)\nimport knobs, types\nknobs.rate = 2")
    notebook.portable(f"def task(trainer):\n    {body}")
    result = notebook.attempt("with spawn.Pool(1) as pool:\n    print(pool.apply(task, [types.SimpleNamespace()]))")
    assert ([each["code"] for each in result.diagnostics], result.stdout) == (codes, "1\n" if codes else "2\n")


@pytest.mark.parametrize(
    ("later", "codes"),
    [
        ("DB.execute('pragma case_sensitive_like = on')", ["NB314"]),
        ("DB.execute('pragma table_info(runs)')", []),
        ("cursor = DB.cursor()\ncursor.arraysize = 100", []),
        ("for _ in [1]:\n    found = types.SimpleNamespace(rows=DB.execute('select 1'))\n    found.name = 'one'", []),
    ],
)
def test_only_what_configures_a_set_up_cells_connection_is_missed_in_workers(new_notebook, later, codes):
    new_notebook.attempt("%%portable --setup\nimport sqlite3, types\nDB = sqlite3.connect('set_up.db')")
    new_notebook.run(later)
    new_notebook.portable("def count():\n    return DB.execute('select 1').fetchone()")
    assert [each["code"] for each in new_notebook.attempt(CALL).warnings] == codes
