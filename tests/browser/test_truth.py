"""What is on the screen is so. Each test runs in JupyterLab and in Notebook 7."""

import re

import pytest

from tests.browser.app import BLOCK, CALL, LOAD, MARKED, RESULT, SQUARE, expect, warned

pytestmark = pytest.mark.slow


def test_the_toggle_leaves_the_keyboard_to_the_cell_and_marks_only_what_can_be_marked(app):
    refused = {0: "move %load_ext", 2: "%%writefile", 3: "%%bash", 4: "%%timeit"}
    cells = [LOAD, SQUARE, "%%writefile a.py\nx = 1", "%%bash\nls", "%%timeit\npass", "%%portable --setup\npass"]
    notebook = app.open(*cells)
    notebook.run(0)
    notebook.toggle(1)
    app.page.keyboard.press("Shift+Enter")
    notebook.wait_for_counts([1, 2, None, None, None, None])
    cells[1] = MARKED
    assert notebook.sources == cells

    for index, reason in refused.items():
        notebook.toggle(index)
        expect(app.notifications("warning").filter(has_text=reason)).to_be_visible()
        app.dismiss_notifications()
    notebook.toggle(5)
    assert notebook.sources[5] == "pass"
    notebook.toggle(5)
    assert notebook.sources == cells


def test_typing_goes_on_in_the_cell_after_the_toggle(app):
    notebook = app.open(LOAD, "", "last = True", kernel=False)
    notebook.cell(1).locator(".cm-content").click()
    notebook.cell(1).locator("[data-command='nbsafe:toggle-portable']").click()
    app.page.keyboard.type("added = 1")
    assert notebook.sources == [LOAD, "%%portable\nadded = 1", "last = True"]

    app.page.keyboard.press("ControlOrMeta+Shift+c")
    app.page.keyboard.type("toggle portable cell")
    expect(app.page.locator(".lm-CommandPalette-item.lm-mod-active")).to_contain_text("Toggle Portable Cell")
    app.page.keyboard.press("Enter")
    expect(notebook.cell(1).locator(".cm-content")).to_be_focused()
    app.page.keyboard.type("  # added")
    assert notebook.sources == [LOAD, "added = 1  # added", "last = True"]


def test_workers_run_the_set_up_cells_that_the_notebook_has(app):
    def setup(letter):
        return f"%%portable --setup\nimport sys\nsys.ran = getattr(sys, 'ran', '') + {letter!r}"

    def expect_new_workers_to_run(letters):
        notebook.run(1)
        expect(notebook.output(1)).to_contain_text(f"ran {letters}.")

    ask = "%%portable\ndef square(x): return getattr(sys, 'ran', '')\n" + CALL.replace(
        "list(pool.map(square, [1, 2, 3]))", "f'ran {pool.submit(square, 0).result()}.'"
    )
    notebook = app.open(f"{LOAD}\nimport sys", ask, setup("a"), setup("b"), setup("c"))
    notebook.run(0, 2, 3, 4)
    app.command("notebook:delete-cell")
    app.command("notebook:undo-cell-action")
    expect_new_workers_to_run("abc")

    notebook.select(4)
    app.command("notebook:delete-cell")
    expect_new_workers_to_run("ab")

    notebook.select(2)
    app.command("notebook:merge-cell-below")
    notebook.set_source(2, notebook.sources[2].replace("'b'", "'d'"))
    notebook.run(2)
    expect_new_workers_to_run("ad")


def test_an_old_card_is_grey_while_a_new_kernel_is_too_busy_to_answer(app):
    notebook = warned(app)
    notebook.restart()
    notebook.evaluate("void panel.model.sharedModel.addCell({cell_type: 'code', source: argument})", BLOCK)
    notebook.start(3)
    expect(notebook.output(3)).to_contain_text("busy")
    notebook.save()
    app.reload()
    notebook = app.open_file(notebook.name, wait=False)
    expect(notebook.status).to_contain_text("may be from an earlier kernel")
    expect(notebook.cards).to_have_class(re.compile("nbsafe-stale"))
    expect(notebook.fix).to_have_count(0)
    expect(notebook.squiggles).to_have_count(0)

    notebook.wait_for("panel.sessionContext.session?.kernel?.connectionStatus === 'connected'")
    notebook.evaluate("panel.sessionContext.session.kernel.interrupt()")
    expect(notebook.status).to_contain_text("did not come from the running kernel")


def test_a_card_from_an_earlier_kernel_says_so(app):
    def expect_it_to_be_stale():
        expect(notebook.status).to_contain_text("did not come from the running kernel")
        expect(notebook.fix).to_have_count(0)
        expect(notebook.squiggles).to_have_count(0)
        assert not re.search(r"(?<!former )In \[\d", notebook.cards.inner_text())

    notebook = warned(app)
    notebook.restart()
    expect_it_to_be_stale()
    notebook.run(0)
    notebook.save()
    app.reload()
    notebook = app.open_file(notebook.name)
    expect_it_to_be_stale()
    notebook.cards.get_by_role("button", name="the former In [2], line 1").click()
    expect(notebook.cell(1).locator(".cm-content")).to_be_focused()

    notebook.run(1, 2)
    notebook.fix.click()
    expect(notebook.output(2)).to_contain_text(RESULT)


def test_the_tooltip_and_the_table(app):
    def tooltip(index):
        notebook.select(index)
        return app.hover(notebook.cell(index).locator(".nbsafe-badge"))

    names = [f"measurement_number_{number}" for number in range(8)]
    notebook = app.open(
        f"{LOAD}\n{' = '.join(names)} = 1",
        f"%%portable\ntotal = lambda: {' + '.join(names)}",
        "%%portable --setup\nimport os\nfolder = os.getcwd()",
        "%%portable\ndef weighted_moving_average(x, weights=bytes(3_000_000)): pass\ndef other(): pass",
        "%%portable\n1 / 0\ndef missing(): pass",
        "def other(): pass",
        "%portable",
    )
    expect(tooltip(1)).to_contain_text("nbsafe is not loaded")
    notebook.run(*range(7))
    expect(tooltip(1).locator("dd")).to_contain_text(["total", names[0]])
    expect(tooltip(2).locator("dd").first).to_have_text("os, folder")
    expect(tooltip(3)).to_contain_text(re.compile(r"weights in .*\(3.MB\).*other was replaced by In \[6\]"))
    expect(tooltip(4)).to_contain_text("Its last run failed on line 2")
    expect(tooltip(2)).to_contain_text("Each worker process runs all of In [3]")
    notebook.set_source(2, notebook.sources[2].replace(" --setup", ""))
    expect(tooltip(2)).to_contain_text("each worker process still runs all of it")

    size = app.page.viewport_size
    app.page.set_viewport_size({"width": 1280, "height": size["height"]})
    notebook.select(6)
    table = notebook.output(6).locator("table")
    expect(table.locator("tbody tr")).to_have_count(3)
    expect(notebook.output(6)).to_contain_text("In [5] failed on line 2")
    assert table.evaluate("table => table.offsetWidth <= table.parentElement.clientWidth")
    assert set(table.locator("span").evaluate_all("spans => spans.map(span => span.getClientRects().length)")) == {1}
    app.page.set_viewport_size(size)

    notebook.split(3, 2)
    expect(tooltip(3)).to_contain_text("only a part of what ran as In [4]")
    expect(app.tooltip).to_contain_text("weighted_moving_average")
    expect(app.tooltip).not_to_contain_text("other")


def test_the_magics_answer_in_words(app):
    notebook = app.open(f"{LOAD}\n%portable auto\n{SQUARE}", CALL, "%portable --help", "%portable check sqare")
    notebook.run(0, 1, 2, 3)
    said = ["Every cell is portable from here on", RESULT, "%portable add [NAME", "Did you mean `square`?"]
    for index, text in enumerate(said):
        notebook.select(index)
        expect(notebook.output(index)).to_contain_text(text)
    expect(notebook.output(3)).not_to_contain_text("NameError")


def test_a_stopped_call_has_one_heading_and_is_underlined_where_it_was_sent(app):
    pool = "import multiprocessing\nwith multiprocessing.get_context('spawn').Pool(1) as pool:\n    "
    notebook = app.open(
        LOAD,
        f"{SQUARE}\nclass Model:\n    def predict(self, x): return x",
        f"{pool}square(1), pool.map(square, [1])",
        f"{pool}pool.map(Model().predict, [1])",
    )
    notebook.run(0, 1, 2, 3)
    expect(notebook.cards.locator(".nbsafe-severity")).to_have_text(["Error", "Error"])
    underlined = notebook.cell(2).locator(".nbsafe-squiggle")
    expect(underlined).to_have_text(["square"])
    before = """node => {
        const range = new Range();
        range.setStart(node.closest('.cm-line'), 0);
        range.setEndBefore(node);
        return range.toString();
    }"""
    assert underlined.evaluate(before).endswith("pool.map(")


def test_the_debugger_steps_through_a_portable_cell_and_workers_still_start(app):
    notebook = app.open(LOAD, f"%%portable\nx = 1\n{SQUARE}\ndone = True", f"%portable check square\n{CALL}")
    notebook.run(0)
    notebook.node.locator(".jp-DebuggerBugButton").click()
    notebook.select(1)
    notebook.cell(1).locator(".cm-lineNumbers").wait_for()
    line, gutter = notebook.cell(1).locator(".cm-line").nth(2), notebook.cell(1).locator(".cm-lineNumbers")
    app.page.mouse.click(gutter.bounding_box()["x"] - 5, line.bounding_box()["y"] + 8)
    expect(app.page.locator(".jp-DebuggerBreakpoint")).to_have_count(1)

    notebook.start(1)
    paused = notebook.cell(1).locator(".jp-DebuggerEditor-highlight")
    expect(paused).to_contain_text("def square")
    app.command("debugger:stepIn")
    expect(paused).to_contain_text("done = True")
    app.command("debugger:continue")
    notebook.wait_for_counts([1, 2, None])
    notebook.run(2)
    expect(notebook.output(2)).to_contain_text("ok: a newly spawned worker loaded")
    expect(notebook.output(2)).to_contain_text(RESULT)
