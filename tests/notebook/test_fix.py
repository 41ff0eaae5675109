"""What the kernel answers to JupyterLab's button. tests/browser has the button itself."""

import pytest

pytest.importorskip("numpy")

CLICK = """
def click(identifiers, add):
    from nbsafe.notebook import extension, fix
    cells, _ = extension.state_of(get_ipython())
    return fix.propose(identifiers, cells, add=add)
"""


@pytest.fixture(scope="module")
def notebook(shared_kernel):
    shared_kernel.run(
        CLICK + "import multiprocessing, numpy as np\npool = multiprocessing.get_context('spawn').Pool(1)"
    )
    return shared_kernel


def click(notebook, warned, *, add=True):
    assert warned.warnings
    return notebook.value(f"click({[each['id'] for each in warned.warnings]}, {add})")


def test_a_lambda_s_own_cell_is_marked(notebook):
    call = "squares = pool.map(lambda x: x * x, [2, 3])"
    answer = click(notebook, notebook.attempt(f"n = 1\n{call}"))
    assert [each["source"] for each in answer["statements"]] == [call] and answer["questions"] == []


def test_a_local_function_from_an_earlier_cell_works_without_running_that_cell_again(notebook):
    notebook.run("def make(k):\n    def scale(x): return k * x\n    return scale", cell_id="maker")
    call = "assert pool.map(make(3), [1, 2]) == [3, 6]"
    answer = click(notebook, notebook.attempt(call))
    assert [(each["id"], each["name"]) for each in answer["statements"]] == [("maker", "make")]
    notebook.run(call)


def test_a_cell_that_also_opens_a_connection_is_fixed_with_its_other_definitions(notebook):
    notebook.run(
        "import sqlite3\nconnection = sqlite3.connect(':memory:')\ndef cube(x): return x**3\nclass Beside: pass"
    )
    warned = notebook.attempt("cubes = pool.map(cube, [2])")
    assert click(notebook, warned, add=False)["names"] == ["cube"] and notebook.value("cube.__module__") == "__main__"
    assert click(notebook, warned)["refusal"] is None
    assert notebook.value("pool.map(cube, [2]), type(pool.apply(Beside)) is Beside") == ([8], True)


def test_one_click_fixes_every_warning_of_the_run(notebook):
    notebook.run("def first(x): return x")
    notebook.run("def second(x): return -x")
    warned = notebook.attempt(
        "for each in (first, second):\n    try: pool.apply(each, (1,))\n    except Exception: pass"
    )
    assert click(notebook, warned)["names"] == ["first", "second"]
    assert notebook.value("pool.apply(first, (1,)), pool.apply(second, (1,))") == (1, -1)


REPEATED = [
    "X /= 255",
    "X = X / 255",
    "half = X / 2\nX = half",
    "X[0] = X[0] + 1",
    "view = X[:1]\nview *= 2",
    "np.random.shuffle(X)",
    "np.sqrt(X, out=X)",
    "first = rows.pop()",
    "rows.append(1)",
    "advance()",
    "with open('log.txt', 'a') as log: log.write('x')",
]
HARMLESS = [
    "import math\nprint(X, rows)",
    "Y = X / 255\nY /= 2",
    "X = np.ones(2)\nX /= 255",
    "results = []\nresults.append(X.sum())",
    "X[0] = 0",
]


@pytest.mark.parametrize("above", [*REPEATED, *HARMLESS])
def test_the_user_is_asked_before_a_change_to_data_is_repeated(notebook, above):
    notebook.run("X, rows = np.ones(2), [1, 2]\ndef advance(): rows.append(1)\ndef task(x): pass")
    warned = notebook.attempt(f"{above}\npool.map(task, X)\nrows.clear()")
    questions = click(notebook, warned, add=False)["questions"]
    assert [above.splitlines()[-1] in each for each in questions] == ([True] if above in REPEATED else [])
