"""What a task says appears in JupyterLab, in the cell that called it, while it runs."""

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
