"""`%%portable --setup`"""

import re

import pytest

from tests.notebooks import play

pytestmark = pytest.mark.core

SETUP = """%%portable --setup
import os, sqlite3
database = sqlite3.connect(":memory:", check_same_thread=False)
owner = os.getpid()
with open("setups.txt", "a") as log:
    log.write(f"{{owner}} {version}\\n")
"""


def test_it_runs_once_in_each_worker_and_again_after_an_edit(anywhere):
    def runs():
        return [tuple(line.split()) for line in (anywhere.folder / "setups.txt").read_text().splitlines()]

    anywhere.run(SETUP.format(version="first"), cell_id="setup")
    anywhere.portable("def ask(n): return database.execute('select ? * 2', (n,)).fetchone()[0], owner == os.getpid()")
    assert anywhere.value("[remote(ask, n) for n in range(3)]") == [(0, True), (2, True), (4, True)]
    assert len(runs()) == len(set(runs())) >= 2
    anywhere.run(SETUP.format(version="second"), cell_id="setup")
    assert anywhere.value("[remote(ask, n) for n in range(2)]") == [(0, True), (2, True)]
    assert len(runs()) == len(set(runs())) and [version for _, version in runs()].count("second") >= 2
    anywhere.run("owner = 'no longer a set-up cell'", cell_id="setup")
    anywhere.portable("def whose(): return owner")
    assert anywhere.value("remote(whose)") == "no longer a set-up cell"


def test_it_can_read_the_notebook_and_define_things(fresh):
    notebook = """
        # %%
        DIGITS, NAME = 3, "lab"
        # %% setup
        import asyncio, decimal, os, threading
        decimal.getcontext().prec = DIGITS
        await asyncio.sleep(0)
        LOCK = threading.Lock()
        class Session:
            def __init__(self): self.name, self.pid = NAME, os.getpid()
        session = Session()
        def third(lock=LOCK): return str(decimal.Decimal(1) / 3), lock is LOCK, session
        # %%
        text, has_own_lock, theirs = remote(third)
        assert (text, has_own_lock, type(theirs), theirs.name) == ("0.333", True, Session, "lab")
        assert theirs.pid != session.pid
        session = "bound again by the notebook"
        assert remote(third)[2] == session
    """
    play(fresh, notebook)


def test_a_failure_in_a_worker_fails_the_task_with_its_traceback(fresh):
    fresh.run("%%portable --setup\nimport multiprocessing\nassert not multiprocessing.parent_process()  # why", "setup")
    fresh.portable("def task(): return 1")
    for call in ("remote(task)", "remote(task)", "%%portable\nremote(lambda: 1)"):
        error = fresh.attempt(call).error
        assert "the set-up cell In [" in error and "# why" in error and "AssertionError" in error
    fresh.run("%%portable --setup\npass", "setup")
    assert fresh.value("remote(task)") == 1


def test_one_that_failed_in_the_kernel_is_not_sent(warm):
    assert warm.attempt("%%portable --setup\nopen('half.txt', 'a').write('x')\n1 / 0").error
    warm.portable("def task(): return 1")
    assert warm.value("remote(task)") == 1
    assert (warm.folder / "half.txt").read_text() == "x"


def test_its_names_can_be_swept_and_its_connections_held_by_other_globals(warm):
    notebook = """
        # %% setup
        %config NBSafe.ignore = []
        %env NBSAFE_FROM_SETUP=yes
        %env NBSAFE_FROM_SETUP
        import os, sqlite3, types
        LEVEL, connection = 1, sqlite3.connect(":memory:")
        # %% portable
        repository = types.SimpleNamespace(connection=connection)
        def level(): return LEVEL
        def shared(): return repository.connection is connection, os.environ["NBSAFE_FROM_SETUP"]
        # %%
        assert remote(shared) == (True, "yes")
        for LEVEL in (1, 2, 1):
            assert remote(level) == LEVEL
    """
    play(warm, notebook)


def test_without_cell_ids_all_cells_run_until_one_is_withdrawn(fresh):
    notebook = """
        # %% setup
        import os
        os.environ["FIRST"] = "set by the first cell"
        # %% setup
        import decimal, multiprocessing, os
        decimal.getcontext().prec = 2
        assert not multiprocessing.parent_process(), "a slip that the next run of this cell mends"
        # %% setup
        import decimal, multiprocessing, os
        decimal.getcontext().prec = 3
        # %% portable
        def look(): return os.environ.get("FIRST"), decimal.getcontext().prec
    """
    fresh.run("remote(abs, 1)")
    play(fresh, notebook)
    error = fresh.attempt("remote(look)").error
    assert "a slip" in error
    fresh.run(re.search(r"`(%portable withdraw \d+)`", error)[1])
    assert fresh.value("remote(look)") == ("set by the first cell", 3)
