"""Each kind of definition in the table, left unmarked and then added where it stands."""

import ast
import re
import sys
import textwrap

import pytest

from nbsafe.definitions.source.statements import bound_names
from tests.definitions.test_definitions import CASES, WITH_LIBRARIES
from tests.kernel import kernels_in
from tests.workers import WORKERS, require

TYPE_PARAMETERS = """
    # %% portable
    type Pair[T] = tuple[T, T]
    class Stack[T]:
        def __init__(self, *items: T): self.items = items
        def top[U](self, default: U = None) -> Pair[T]: return self.items[-2:], Pair.__name__
    # %%
    assert remote(Stack[int](1, 2, 3).top) == ((2, 3), "Pair")
"""


def play_in_place(kernel, notebook, *, late=False):
    """`late` leaves the adding until a cell is about to use workers, so that other cells come in between."""
    pieces = re.split(r"(?m)^# %% *(\w*)\n", textwrap.dedent(notebook))
    waiting = []
    for mark, source in zip(pieces[1::2], pieces[2::2], strict=True):
        if waiting and (not late or "remote(" in source):
            defined = kernel.value("list(globals())")
            kernel.run("%portable add " + " ".join(name for name in waiting if name in defined))
            waiting = []
        kernel.run(source)
        if mark or (late and waiting):
            waiting += [name for statement in ast.parse(source).body for name in bound_names(statement)]


@pytest.fixture(
    scope="module",
    params=["spawn", *(pytest.param(each, marks=pytest.mark.slow) for each in ("fork", "joblib", "distributed"))],
)
def anywhere(request, tmp_path_factory):
    require(request.param)
    with kernels_in(tmp_path_factory.mktemp(request.param)) as start:
        kernel = start()
        kernel.run(WORKERS[request.param])
        yield kernel


@pytest.mark.core
@pytest.mark.parametrize("case", CASES)
def test_kind(anywhere, case):
    play_in_place(anywhere, CASES[case])


@pytest.mark.core
@pytest.mark.parametrize(
    "case", [name for name, text in CASES.items() if text.partition("remote(")[0].count("# %%") > 2]
)
@pytest.mark.slow
def test_kind_after_later_cells_have_run(warm, case):
    play_in_place(warm, CASES[case], late=True)


@pytest.mark.core
@pytest.mark.skipif(sys.version_info < (3, 12), reason="the syntax is new in Python 3.12")
def test_type_parameters(warm):
    play_in_place(warm, TYPE_PARAMETERS)


@pytest.mark.parametrize("library", WITH_LIBRARIES)
@pytest.mark.slow
def test_classes_that_a_library_builds(warm, library):
    pytest.importorskip(library)
    play_in_place(warm, WITH_LIBRARIES[library])
