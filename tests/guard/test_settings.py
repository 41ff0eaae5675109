"""When the guard speaks, and when it stops a call."""

import pytest

from tests.kernel import take_faults

PREPARE = """
stream = (n for n in range(3))

def send(thing):
    try:
        return Parallel(n_jobs=2)([delayed(bool)(thing)])
    except Exception as error:
        return type(error).__name__
"""


def codes(result):
    return [diagnostic["code"] for diagnostic in result.diagnostics]


def test_by_default_it_warns_and_the_library_has_its_turn(notebook):
    notebook.run(PREPARE)
    result = notebook.attempt("send(stream)")
    assert (codes(result), result.value) == (["NB103"], "'PicklingError'")


def test_raise_stops_the_call_with_the_diagnostic(notebook):
    notebook.run(PREPARE + '%config NBSafe.guard = "raise"')
    result = notebook.attempt("""
        import nbsafe
        try:
            Parallel(n_jobs=2)([delayed(bool)(stream)])
        except nbsafe.ParallelCallError as error:
            print(error.diagnostic.code, error.diagnostic.path)
    """)
    assert result.stdout == "NB103 args[0] → stream\n"
    assert [diagnostic["severity"] for diagnostic in result.diagnostics] == ["error"]


def test_raise_does_not_stop_a_call_for_a_note(notebook):
    notebook.run('%config NBSafe.guard = "raise"')
    result = notebook.run("seen = []\nParallel(n_jobs=2)([delayed(lambda: 0)()])")
    assert not codes(result)
    result = notebook.run("def record():\n    seen.append(1)\nParallel(n_jobs=2)([delayed(record)()])")
    assert (codes(result), result.value) == (["NB401"], "[None]")


@pytest.mark.parametrize("setting", ['guard = "off"', 'ignore = ["NB103"]', 'ignore = ["nb401", "nb103", "NB403"]'])
def test_config_silences_it(notebook, setting):
    notebook.run(PREPARE + f"%config NBSafe.{setting}")
    result = notebook.attempt("send(stream)")
    assert (codes(result), result.value) == ([], "'PicklingError'")


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("send(stream)  # nbsafe: ignore[NB103]", []),
        ("send(stream)  #nbsafe:ignore[NB101, nb103]", []),
        ("send(stream)  # nbsafe: ignore", []),
        ("send(\n    stream,  # nbsafe: ignore[NB103]\n)", []),
        ("send(stream)  # nbsafe: ignore[NB101]", ["NB103"]),
        ("pass  # nbsafe: ignore[NB103]\nsend(stream)", ["NB103"]),
        ("if True:  # nbsafe: ignore[NB103]\n    send(stream)", ["NB103"]),
    ],
)
def test_a_comment_silences_its_own_statement(notebook, call, expected):
    notebook.run(PREPARE)
    assert codes(notebook.attempt(call)) == expected


def test_a_loop_of_bad_calls_warns_once_in_each_run_of_its_cell(notebook):
    loop = """
        with ProcessPoolExecutor(1, mp_context=spawn) as executor:
            futures = [executor.submit(bool, {"rows": (n for n in range(i))}) for i in range(1000)]
            assert all(future.exception() for future in futures)
    """
    assert codes(notebook.attempt(loop)) == codes(notebook.attempt(loop)) == ["NB103"]


def test_a_bad_call_after_many_good_ones_is_explained(notebook):
    result = notebook.attempt("""
        with ProcessPoolExecutor(1, mp_context=spawn) as executor:
            jobs = [[n] for n in range(300)] + [[threading.Lock()]]
            futures = [executor.submit(len, job) for job in jobs]
            assert futures[-1].exception()
    """)
    assert [diagnostic["path"] for diagnostic in result.diagnostics] == ["args[0] → jobs[300][0]"]


def test_a_call_that_would_hang_raises_every_time_and_warns_once(notebook):
    notebook.run("def square(x):\n    return x * x")
    result = notebook.attempt("""
        import nbsafe
        with spawn.Pool(1) as pool:
            for _ in range(20):
                try:
                    pool.map(square, [1])
                except nbsafe.ParallelCallError as error:
                    print(error.diagnostic.code)
            assert pool.map(abs, [-1]) == [1]
    """)
    assert (result.error, codes(result), result.stdout) == (None, ["NB101"], "NB101\n" * 20)


def test_assume_spawn_judges_forked_calls_and_lets_them_run(notebook):
    if notebook.value("fork is None"):
        pytest.skip("needs fork")
    notebook.run("%config NBSafe.assume_spawn = True\ndef square(x):\n    return x * x")
    result = notebook.attempt("with fork.Pool(1) as pool:\n    print(pool.map(square, [3]))")
    [warning] = result.diagnostics
    assert (warning["code"], warning["severity"], result.stdout) == ("NB101", "warning", "[9]\n")
    assert "Windows and macOS" in warning["notes"][-1]

    notebook.portable("def square(x, lock=None):\n    return x * x")
    start = "process = fork.Process(target=square, args=(3, {}))\nprocess.start()\nprocess.join()"
    notebook.run(start.format("fork.Lock()"))
    assert codes(notebook.attempt(start.format("threading.Lock()"))) == ["NB103"]


def test_a_fault_in_the_guard_lets_the_call_go_on(notebook):
    notebook.expects_faults = True
    notebook.run("""
        from unittest import mock
        for broken in ("walk.walker.walk", "walk.walker._Walker.visit", "rules.running.failures"):
            with mock.patch(f"nbsafe.guard.{broken}", side_effect=ZeroDivisionError):
                assert Parallel(n_jobs=2)([delayed(abs)(-1)]) == [1]
    """)
    notebook.expects_faults = False
    assert "ZeroDivisionError" in take_faults(notebook.folder)


def test_loading_imports_no_checks_and_unloading_leaves_nothing(start_kernel):
    kernel = start_kernel(load=False)
    state = "[vars(get_ipython().compile).get('cache'), len(get_ipython().events.callbacks['pre_run_cell'])]"
    before = kernel.value(state)
    kernel.run("%load_ext nbsafe")
    assert not kernel.value("'nbsafe.guard.walk' in __import__('sys').modules")
    kernel.run("%unload_ext nbsafe")
    assert kernel.value(state) == before
