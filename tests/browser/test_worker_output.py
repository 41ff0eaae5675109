"""What a task says, and how far a map has got, appear in JupyterLab, in the cell that called it, while it runs."""

import re
from pathlib import Path

import pytest

from tests.browser.app import LOAD, expect

TASK = """%%portable
import os, time
import matplotlib.pyplot as plt

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.05)
    os.remove(name)

def slow():
    wait_for("begin")
    print("halfway there")
    plt.figure(figsize=(2, 1))
    plt.plot([1, 3, 2])
    plt.show()
    wait_for("finish")
    return "finished"
"""
SUBMIT = """import concurrent.futures, multiprocessing
pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
future = pool.submit(slow)"""
WAIT = """open("begin", "w").close()
print("waiting in", os.getcwd())
print(future.result())
pool.shutdown()"""


@pytest.mark.slow
def test_a_slow_tasks_print_and_plot_appear_in_the_calling_cell_while_it_runs(lab):
    pytest.importorskip("matplotlib")
    notebook = lab.open(LOAD, TASK, SUBMIT, WAIT)
    notebook.run(0, 1, 2)
    notebook.start(3)
    expect(notebook.output(2)).to_contain_text("halfway there")
    expect(notebook.output(2).locator("img")).to_be_visible()
    expect(notebook.output(3)).to_contain_text("waiting in")
    (said,) = notebook.output(3).inner_text().strip().splitlines()

    Path(said.removeprefix("waiting in "), "finish").touch()
    expect(notebook.output(3)).to_contain_text("finished")
    expect(notebook.output(3).locator("img")).to_have_count(0)
    assert notebook.output(2).inner_text().split() == ["halfway", "there"]


GATED = """%%portable
import os, time

def step(name):
    while not os.path.exists(name):
        time.sleep(0.05)
    return len(name)
"""
MAP = """import multiprocessing
with multiprocessing.get_context("spawn").Pool(1) as pool:
    print(pool.map(step, {gates!r}, chunksize=1))"""


@pytest.mark.slow
@pytest.mark.parametrize("theme", ["JupyterLab Dark", "JupyterLab Light"])
def test_the_progress_line_moves_and_then_leaves_no_trace(lab, theme, tmp_path):
    gates = [tmp_path / name for name in "abcd"]  # each item waits for its file
    results = str([len(str(gate)) for gate in gates])
    lab.choose_theme(theme)
    notebook = lab.open(LOAD, GATED, MAP.format(gates=list(map(str, gates))), f"print({results})", "")
    notebook.run(0, 1, 3)
    notebook.start(2)
    line = notebook.output(2).locator("pre")
    for done, gate in enumerate(gates):
        expect(line).to_have_text(re.compile(rf"step +█{{{5 * done}}}░{{{20 - 5 * done}}} +{done} of 4 "))
        if done == 2:
            lab.page.screenshot(path=tmp_path / "running.png")
        gate.touch()
    expect(notebook.output(2)).to_have_text(results)
    notebook.select(4)
    lab.page.screenshot(path=tmp_path / "finished.png")
    heights = [notebook.output(index).bounding_box()["height"] for index in (2, 3)]
    assert heights[0] == heights[1]  # as for a cell that only printed
