"""Subinterpreters, and annotations that are evaluated late."""

import sys

import pytest

pytestmark = [pytest.mark.core, pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")]


@pytest.fixture(scope="module")
def notebook(shared_kernel):
    shared_kernel.run("""
        import functools, multiprocessing, threading, time
        from concurrent.futures import InterpreterPoolExecutor
        executor, GAIN = InterpreterPoolExecutor(1), 2
        def doubled(x):
            return 2 * x
        def scaled(x):
            return GAIN * x
        class Box:
            pass
    """)
    return shared_kernel


def test_a_function_that_needs_no_globals_is_left_alone(notebook):
    assert notebook.value("list(executor.map(doubled, [1, 2])), executor.submit(lambda: 1).result()") == ([2, 4], 1)


@pytest.mark.parametrize(
    ("arguments", "code", "culprit"),
    [
        ("scaled, 1", "NB101", "scaled"),
        ("doubled, Box()", "NB101", "Box"),
        ("doubled, threading.Lock()", "NB103", "lock"),
    ],
)
def test_what_an_interpreter_cannot_be_given_is_explained(notebook, arguments, code, culprit):
    result = notebook.attempt(f"executor.submit({arguments}).result()")
    (warning,) = result.warnings
    assert "NotShareableError" in result.error
    assert warning["code"] == code
    assert culprit in warning["message"]
    assert "doubled" not in warning["message"]


def test_a_portable_task_has_the_values_of_its_submission(notebook):
    notebook.portable("def shifted(x):\n    return OFFSET + x")
    notebook.run("""
        executor.submit(time.sleep, 0.3)
        OFFSET = 1; first = executor.submit(shifted, 1)
        OFFSET = 5; second = executor.submit(shifted, 1)
        OFFSET = 9
    """)
    assert notebook.value("first.result(), second.result(), OFFSET") == (2, 6, 9)


def test_a_wrapper_travels_with_its_lazy_annotations(notebook):
    notebook.portable("""
        class Wrapper:
            def __init__(self, function):
                functools.update_wrapper(self, function)
            def __call__(self, x):
                return self.__wrapped__(x)
        def typed(x: int) -> float:
            return x
        def loose(x: NotYetDefined):
            return x
        wrapped, loosely_wrapped = Wrapper(typed), Wrapper(loose)
        def use(x):
            return loosely_wrapped(x), wrapped.__annotate__(1) == {"x": int, "return": float}
    """)
    notebook.run("with multiprocessing.get_context('spawn').Pool(1) as pool: got = pool.apply(use, (1,))")
    assert notebook.value("got") == (1, True)
