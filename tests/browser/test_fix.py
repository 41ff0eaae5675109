""" "Make portable and rerun" loses nothing, and says what it did. Each test runs in JupyterLab and in Notebook 7."""

import re

import pytest

from tests.browser.app import CALL, LOAD, MARKED, RESULT, SQUARE, expect, warned

POOL = (
    "import multiprocessing\nfrom concurrent.futures import ProcessPoolExecutor\n"
    "pool = ProcessPoolExecutor(1, multiprocessing.get_context('spawn'))"
)
# The defining cell, a later cell, the task, its items, and the result.
WORK_THAT_A_RERUN_WOULD_LOSE = [
    (
        "class Model:\n    slope = 1\n    def predict(self, x): return self.slope * x\nmodel = Model()",
        "model.slope = 7",
        "model.predict, [1, 2, 3]",
        "[7, 14, 21]",
    ),
    ("SCALE = 1\ndef scaled(x): return SCALE * x", "SCALE = 10", "scaled, [1, 2, 3]", "[10, 20, 30]"),
    (
        "import dataclasses\n@dataclasses.dataclass\nclass Tile:\n    side: int\n"
        "def area(i): return 3 * tiles[i].side ** 2 if isinstance(tiles[i], Tile) else 0",
        "tiles = [Tile(1), Tile(2)]",
        "area, [0, 1]",
        "[3, 12]",
    ),
]


def calling(arguments):
    return CALL.replace("square, [1, 2, 3]", arguments)


@pytest.mark.slow
def test_it_runs_only_the_warned_cell_and_so_loses_no_work(app):
    notebook = app.open(LOAD, "pass", "pass", "pass")
    notebook.run(0)
    for round_number, (defining, later, arguments, result) in enumerate(WORK_THAT_A_RERUN_WOULD_LOSE):
        for index, source in enumerate([defining, later, calling(arguments)], 1):
            notebook.set_source(index, source)
        notebook.run(1, 2, 3)
        notebook.fix.click()
        expect(notebook.output(3)).to_contain_text(result)
        first = 2 + 4 * round_number
        notebook.wait_for_counts([1, first, first + 1, first + 3])
        assert notebook.sources[1:3] == [f"%%portable\n{defining}", later]
        expect(notebook.cell(1)).not_to_have_class(re.compile("jp-mod-dirty"))


@pytest.mark.slow
def test_a_refusal_keeps_the_card_and_a_failed_rerun_is_not_called_a_success(app):
    unseen = f"import functools\n@functools.cache\n{SQUARE}"  # it runs before nbsafe is loaded
    notebook = warned(app, unseen, LOAD, f"{CALL}\n1 / 0")
    notebook.fix.click()
    expect(notebook.status).to_contain_text(re.compile(r"Nothing was changed.*square"))
    assert (notebook.sources[0], notebook.counts) == (unseen, [1, 2, 3])
    expect(app.notifications()).to_have_count(0)

    notebook.append(SQUARE)
    notebook.fix.click()
    expect(app.dialog).to_contain_text("square was defined again in In [4]")
    app.dialog.get_by_role("button", name="Make portable and rerun").click()
    expect(app.notifications("warning")).to_contain_text("but the cell did not run to its end")
    expect(notebook.output(2)).to_contain_text("ZeroDivisionError")
    expect(app.notifications("success")).to_have_count(0)


@pytest.mark.slow
def test_a_broken_pool_is_not_used_again_and_undo_corrects_the_card(app):
    notebook = warned(app, LOAD, SQUARE, POOL, "list(pool.map(square, [1, 2, 3]))")
    notebook.fix.click()
    expect(notebook.status).to_contain_text("Made square portable. pool is broken. Make a new pool")
    assert (notebook.sources[1], notebook.counts) == (MARKED, [1, 2, 3, 4])

    app.notifications("info").get_by_text("Undo").click()
    expect(notebook.status).to_contain_text("Unmarked again. Workers can use square until the kernel restarts")
    assert notebook.sources[1] == SQUARE
    notebook.run(2, 3)
    expect(notebook.output(3)).to_contain_text(RESULT)


@pytest.mark.slow
def test_a_pool_whose_workers_missed_their_initializer_is_not_used_again(app):
    pool = "import multiprocessing\npool = multiprocessing.get_context('spawn').Pool(1, square, (0,))"
    notebook = warned(app, LOAD, SQUARE, f"{pool}\npool.map(abs, [-1])")
    notebook.fix.click()
    expect(notebook.status).to_contain_text("workers are out of date. Make a new pool")


@pytest.mark.slow
def test_undo_works_after_the_notebook_is_opened_again(lab):
    """Notebook 7 has no such case: a notification goes with its page."""
    notebook = warned(lab)
    notebook.fix.click()
    undo = lab.notifications("success").get_by_text("Undo")
    expect(undo).to_be_visible()
    notebook.save()
    notebook.evaluate("panel.dispose()")
    undo.click()
    expect(lab.notifications("warning")).to_contain_text("That notebook is closed")

    notebook = lab.open_file(notebook.name)
    undo.click()
    expect(lab.notifications("info")).to_contain_text("Removed the marker")
    assert notebook.sources[1] == SQUARE


@pytest.mark.slow
def test_after_a_split_it_marks_the_half_that_has_the_definition_and_a_merge_still_runs(app):
    cube = "def cube(x):\n    return square(x) * x"
    notebook = warned(app, LOAD, f"{SQUARE}\nA = 1", f"B = 2\n{cube}", calling("cube, [1, 2, 3]"))
    notebook.split(2, 1)
    notebook.split(1, 2)
    notebook.fix.click()
    expect(notebook.output(5)).to_contain_text("[1, 8, 27]")
    assert notebook.sources[1:5] == [MARKED, "A = 1", "B = 2", f"%%portable\n{cube}"]

    for _ in range(3):
        notebook.select(1)
        app.command("notebook:merge-cell-below")
    assert notebook.sources[1].count("%%portable") == 2
    notebook.run(1, 2)
    notebook.wait_for_counts([1, 6, 7])
    expect(notebook.output(1)).to_have_text("")
    expect(notebook.output(2)).to_contain_text("[1, 8, 27]")
    notebook.toggle(1)
    assert "%%portable" not in notebook.sources[1]


LOCAL_FUNCTION = """\
import multiprocessing

def main():
    def squared(x):
        return x * x
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(squared, [1, 2, 3]))

main()"""


@pytest.mark.slow
def test_a_lambda_or_a_local_function_in_the_warned_cell_gets_that_cell_marked(app):
    cells = [calling("lambda x: x * x, [1, 2, 3]"), LOCAL_FUNCTION]
    notebook = app.open(LOAD, *cells)
    notebook.run(0)
    for index, source in enumerate(cells, 1):
        notebook.run(index)
        notebook.fix.click()
        expect(notebook.output(index)).to_have_text(RESULT)
        expect(app.notifications("success")).to_contain_text(re.compile("[Mm]arked 1 cell"))
        assert notebook.sources[index] == f"%%portable\n{source}"
        app.dismiss_notifications()


@pytest.mark.slow
def test_a_connection_in_the_defining_cell_does_not_stop_the_fix(app):
    defining = f"import sqlite3\nconnection = sqlite3.connect(':memory:')\n{SQUARE}"
    notebook = warned(app, LOAD, defining, CALL)
    notebook.fix.click()
    expect(notebook.output(2)).to_have_text(RESULT)
    assert notebook.sources[1] == f"%%portable\n{defining}"


@pytest.mark.slow
def test_it_asks_before_it_repeats_a_change_to_data(app):
    notebook = warned(app, LOAD, f"X = 510\n{SQUARE}", f"X /= 255\n{CALL}")
    notebook.fix.click()
    expect(app.dialog).to_contain_text("X /= 255")
    app.dialog.get_by_role("button", name="Cancel").click()
    notebook.append("X")
    expect(notebook.output(3)).to_contain_text("2.0")
    assert notebook.counts == [1, 2, 3, 4]


@pytest.mark.slow
def test_the_button_of_a_copied_cell_runs_the_copy(app):
    notebook = warned(app)
    app.command("notebook:duplicate-below")
    expect(notebook.cards).to_have_count(2)
    notebook.cell(3).get_by_role("button", name="Make portable and rerun").click()
    expect(notebook.output(3)).to_have_text(RESULT)
    notebook.wait_for_counts([1, 2, 3, 4])


@pytest.mark.slow
def test_one_click_fixes_all_the_cards_of_a_call(app):
    box = "class Box:\n    side = 3"
    area = "def area(box):\n    return box.side ** 2"
    # The task gets its card before the cell starts, and the argument another at the call.
    call = "import multiprocessing as mp\nwith mp.get_context('spawn').Pool(1) as pool:\n"
    call += "    areas = pool.map(area, [Box()])\nareas"
    notebook = app.open(LOAD, box, area, call)
    notebook.run(0, 1, 2, 3)
    expect(notebook.cards).to_have_count(2)
    notebook.fix.first.click()
    expect(notebook.output(3)).to_contain_text("[9]")
    assert notebook.sources[1:3] == [f"%%portable\n{box}", f"%%portable\n{area}"]


@pytest.mark.slow
def test_after_the_fix_a_task_s_traceback_has_the_editor_s_line(app):
    notebook = warned(app, f"{LOAD}\n%xmode Plain", "def square(x):\n    return x / 0", CALL)
    notebook.fix.click()
    expect(notebook.output(2)).to_contain_text("ZeroDivisionError")
    assert notebook.sources[1].splitlines()[3 - 1] == "    return x / 0"
    expect(notebook.output(2)).to_contain_text("In [2], line 3, in square")
