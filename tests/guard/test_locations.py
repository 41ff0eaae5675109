"""A diagnostic points at the user's own expression, as the editor shows it."""

import pytest

pytestmark = pytest.mark.core

CALL = "Parallel(n_jobs=2)([delayed(bool)(stream)])"


def marked(result):
    location = result.diagnostics[0]["location"]
    return location["line"], location["source_line"][location["column"] : location["end_column"]]


@pytest.mark.parametrize(
    ("source", "line"),
    [
        (CALL, 1),
        (f" \n\n{CALL}", 3),
        (f"%%time\nx = 1\n{CALL}", 3),
        (f"%%time\n\nx = 1\ny = {CALL}\nx = 2", 4),
        (f"x = 1\n%time y = {CALL}", 2),
        (f"%%portable\nx = 1\n{CALL}", 3),
        (f"%%portable\n%%time\nx = 1\n{CALL}", 4),
        (f"%env A=1\n'größe 🧬'; {CALL}", 2),
        (f"x = 1\r\nif x:\r\n\t{CALL}\r\n", 3),
        ("Parallel(n_jobs=2)(\n    [delayed(bool)(\n        stream)]\n)", 3),
        (f"def run():\n    return {CALL}\nrun()", 2),
        (f"from concurrent.futures import ThreadPoolExecutor\nThreadPoolExecutor().submit(lambda: {CALL}).result()", 2),
    ],
)
def test_the_name_is_marked(notebook, source, line):
    notebook.run("stream = (n for n in range(3))")
    request = notebook.client.execute(source)  # as typed: `attempt` would tidy its first lines
    assert marked(notebook.collect(request)) == (line, "stream")


def test_a_call_that_a_library_makes_is_placed_on_the_users_line(notebook):
    notebook.run(r"""
        Path("runner.py").write_text("from joblib import *\ndef run(x): Parallel(2)([delayed(bool)(x)])")
        import runner
    """)
    result = notebook.attempt("x = 1\nrunner.run([threading.Lock()])")
    assert marked(result) == (2, "runner.run([threading.Lock()])")


def test_the_fix_names_the_cells_by_their_ids(notebook):
    notebook.run("x = 1\ndef square(x):\n    return x * x", cell_id="definition")
    [warning] = notebook.attempt("spawn.Pool(1).map(square, [1])", cell_id="call").diagnostics
    assert warning["defined_in"] == [{"name": "square", "cell_id": "definition", "execution_count": 2, "line": 2}]
    assert [cell["cell_id"] for cell in warning["fix"]["mark"]] == ["definition"]
    assert warning["fix"]["rerun"]["cell_id"] == warning["location"]["cell_id"] == "call"


def test_a_definition_that_its_cell_never_reached_is_not_blamed(notebook):
    notebook.run("Point = type('Point', (list,), {})")
    notebook.attempt("1 / 0\nPoint = None")
    [warning] = notebook.attempt("spawn.Pool(1).map(len, [Point()])").diagnostics
    assert "In [2]" in warning["help"]


def test_cells_from_before_the_extension_was_loaded_are_known(start_kernel):
    kernel = start_kernel(load=False)
    kernel.run("import multiprocessing\nsteps = [lambda x: x]")  # known only by its code, as it has no name
    result = kernel.attempt("%load_ext nbsafe\nmultiprocessing.get_context('spawn').Pool(1).map(steps[0], [1])")
    assert "In [1]" in result.diagnostics[0]["help"]
    assert marked(result) == (2, "steps")


@pytest.mark.parametrize(
    "source",
    [
        "[square(x) for x in [1]] == spawn.Pool(1).map(square, [1])",
        "for pool in [spawn.Pool(1)]: [square(1)] == pool.map(square, [square(1)])",
    ],
)
def test_a_serial_call_of_the_same_name_is_not_marked(notebook, source):
    notebook.run("def square(x):\n    return x * x")
    location = notebook.attempt(source).diagnostics[0]["location"]
    assert location["column"] == source.index(".map(square") + len(".map(")
