"""The extension in JupyterLab, with the real guard behind it."""

import re
import textwrap

import pytest

from nbsafe.definitions.source.marker import find_marker
from tests.browser.app import BLOCK, CALL, LOAD, MARKED, RESULT, SQUARE, code, expect, warned

MIME_TYPE = "application/vnd.nbsafe.diagnostic+json"


def test_see_the_warning_click_the_fix_get_the_result(lab):
    # The snake is one column to Python and two to the editor.
    notebook = warned(lab, LOAD, SQUARE, CALL.replace("print(", 'print("🐍", '))
    card = notebook.node.get_by_role("group", name="nbsafe warning NB101")
    expect(card).to_contain_text(re.compile(r"Warning NB101 .*square.*Path.*square.*Help.*%portable add square"))
    expect(lab.page.locator(".nbsafe-announcer")).to_contain_text(re.compile(r"nbsafe warning: .*square"))

    assert card.evaluate("card => card.scrollWidth <= card.clientWidth")

    expect(card.get_by_text("separate Python process")).to_be_hidden()
    card.get_by_text("About NB101").click()
    expect(card.get_by_text("separate Python process")).to_be_visible()

    expect(notebook.squiggles).to_have_text(["square"])
    message = card.locator(".nbsafe-message").inner_text()
    expect(lab.hover(notebook.squiggles)).to_contain_text(message)

    card.get_by_role("button", name="In [2], line 1").click()
    expect(notebook.cell(1).locator(".cm-content")).to_be_focused()

    notebook.fix.click()
    expect(notebook.output(2)).to_contain_text(RESULT)
    notebook.wait_for_counts([1, 2, 4])
    expect(lab.notifications()).to_contain_text(["Made square portable and marked 1 cell."])
    assert notebook.sources[1] == MARKED
    expect(notebook.cards).to_have_count(0)
    expect(notebook.squiggles).to_have_count(0)
    expect(notebook.badges).to_have_count(1)

    notebook.cell(1).locator(".cm-content").click()
    lab.page.keyboard.press("ControlOrMeta+z")
    expect(notebook.badges).to_have_count(0)
    assert notebook.sources[1] == SQUARE


def test_an_edit_removes_the_squiggle_and_the_fix_asks_before_running_edited_code(lab):
    notebook = warned(lab)
    notebook.type_at_end(1, " + 1")
    expect(notebook.squiggles).to_have_count(1)
    notebook.type_at_end(2, "; print('edited')")
    expect(notebook.squiggles).to_have_count(0)

    notebook.fix.click()
    expect(lab.dialog).to_contain_text("You edited square after In [2] ran")
    expect(lab.dialog).to_contain_text("You edited In [3] after it ran")
    lab.dialog.get_by_role("button", name="Cancel").click()
    expect(lab.dialog).to_have_count(0)
    assert (notebook.sources[1], notebook.counts) == (f"{SQUARE} + 1", [1, 2, 3])

    notebook.fix.press("Enter")
    lab.dialog.get_by_role("button", name="Make portable and rerun").click()
    expect(notebook.output(2)).to_contain_text(f"{RESULT}\nedited")
    notebook.wait_for_counts([1, 2, 4])
    expect(lab.hover(notebook.badges)).to_contain_text("Edited since it ran")


def test_the_fix_follows_moved_cells_and_asks_about_a_deleted_one(lab):
    notebook = warned(lab)
    lab.command("notebook:move-cell-up")
    expect(notebook.cell(1).locator(".nbsafe-squiggle")).to_have_text(["square"])

    notebook.evaluate("panel.model.sharedModel.clearUndoHistory()")  # or a quick move and delete are undone as one
    notebook.select(2)
    lab.command("notebook:delete-cell")
    notebook.fix.click()
    expect(lab.dialog).to_contain_text("What In [2] ran is no longer in this notebook")
    lab.dialog.get_by_role("button", name="Cancel").click()
    assert (notebook.sources, notebook.counts) == ([LOAD, CALL], [1, 3])

    notebook.select(1)
    lab.command("notebook:undo-cell-action")
    notebook.fix.click()
    expect(notebook.output(1)).to_contain_text(RESULT)
    assert notebook.sources == [LOAD, CALL, MARKED]


def test_the_keyboard_reaches_everything_and_the_fix_says_to_load_nbsafe_first(lab):
    notebook = warned(lab, f"{LOAD}\n{SQUARE}", CALL)
    keyboard = lab.page.keyboard
    notebook.cards.get_by_role("button", name="In [2], line 5").focus()
    for next_stop in (notebook.cards.get_by_text("In [1], line 2"), notebook.fix, notebook.cards.locator("summary")):
        keyboard.press("Tab")
        expect(next_stop).to_be_focused()
    keyboard.press("Enter")
    expect(notebook.cards.get_by_text("separate Python process")).to_be_visible()

    notebook.fix.press("Space")
    expect(lab.dialog).to_contain_text(re.compile(r"In \[1\] gets no marker.*move %load_ext nbsafe to a cell above"))
    lab.dialog.get_by_role("button", name="Make portable and rerun").press("Enter")
    notebook.wait_for_counts([1, 3])
    expect(notebook.output(1)).to_contain_text(RESULT)
    assert notebook.sources[0] == f"{LOAD}\n{SQUARE}"


def saved(data, **other_forms):
    return {"output_type": "display_data", "metadata": {}, "data": {MIME_TYPE: data, **other_forms}}


def forged(text="text", **fields):
    place = {"cell_id": "cell-1", "execution_count": 2, "line": 1}
    return {
        "format": 1,
        "id": "0" * 32,
        "severity": "warning",
        **dict.fromkeys(("code", "message", "path", "help", "explanation", "text"), text),
        "notes": [text, f"`{text}`"],
        "location": {**place, "column": 0, "end_line": 99, "end_column": 5, "source_line": "ran = True"},
        "defined_in": [{**place, "name": text}],
        "fix": {"mark": [{**place, "source": "ran = True"}], "rerun": place, "remake": [text]},
        **fields,
    }


def test_a_forged_diagnostic_is_text_and_never_edits_or_runs(lab):
    markup = '<img src="data:," onerror="window.injected = true"><b>$x$</b>'
    notebook = lab.open(LOAD, "ran = True", code("pass", outputs=[saved(forged(markup))]))
    expect(notebook.cards.locator(".nbsafe-message")).to_have_text(markup)
    expect(notebook.cards.locator("img, b")).to_have_count(0)

    notebook.run(0)
    expect(notebook.status).to_contain_text("did not come from the running kernel")
    expect(notebook.fix).to_have_count(0)
    assert (notebook.sources[1], notebook.counts) == ("ran = True", [1, None, None])
    expect(notebook.squiggles).to_have_count(0)
    assert lab.page.evaluate("window.injected") is None


def test_a_copy_of_a_real_diagnostic_cannot_redirect_the_fix(lab):
    notebook = warned(lab, LOAD, "ran = True", SQUARE, CALL)
    real = notebook.evaluate("panel.content.widgets[3].model.outputs.toJSON()")[0]["data"][MIME_TYPE]
    copy = saved(forged(id=real["id"]))
    notebook.evaluate("void panel.content.widgets[0].model.outputs.add(argument)", copy)
    notebook.fix.first.click()
    expect(lab.notifications("info")).to_contain_text("Nothing was run")
    assert (notebook.sources[1:3], notebook.counts) == (["ran = True", MARKED], [1, 2, 3, 4])


@pytest.mark.slow
def test_without_the_extension_s_form_the_warning_shows_as_html(lab):
    output = warned(lab).evaluate("panel.content.widgets[2].model.outputs.toJSON()")[0]
    del output["data"][MIME_TYPE]
    notebook = lab.open(code("pass", outputs=[output]), kernel=False)
    expect(notebook.output(0).locator(".jp-RenderedHTML")).to_contain_text(re.compile(r"NB101.*square.*%portable add"))


def test_malformed_and_newer_diagnostics_fall_back_to_plain_text(lab):
    unreadable = "This nbsafe message cannot be read. Run the cell again to see it."
    cases = [
        (saved(forged("<b>newer</b>", format=2)), "<b>newer</b>"),
        (saved({"format": 2, "message": "only a message"}), "only a message"),
        (saved(forged("severity", severity="constructor")), "severity"),
        (saved(forged("notes", notes=[{"a": 1}])), "notes"),
        (saved(forged("many", notes=["x"] * 10_000)), "many"),
        (saved(forged("location", location={"line": -1})), "location"),
        (saved(forged("fix", fix="all")), "fix"),
        (saved([1, 2], **{"text/plain": "a list"}), "a list"),
        (saved("a string"), unreadable),
        (saved({}), unreadable),
    ]
    notebook = lab.open(code("pass", outputs=[output for output, _ in cases]), kernel=False)
    expect(notebook.node.locator(".nbsafe-plain")).to_have_text([text for _, text in cases])
    expect(notebook.cards).to_have_count(0)


def test_the_mark_of_a_portable_cell_names_its_module_and_globals(lab):
    scaled = "%%portable\ndef scaled(x):\n    return x * len(TABLE)"
    notebook = lab.open(f"{LOAD}\nTABLE = bytes(2_000_000)", scaled, "print(scaled.__module__)")
    notebook.run(0)
    expect(lab.hover(notebook.badges)).to_contain_text("has not run as a portable cell")
    lab.page.keyboard.press("Escape")
    expect(lab.tooltip).to_have_count(0)

    notebook.run(1, 2)
    module = notebook.output(2).locator("pre").inner_text().strip()
    expect(lab.hover(notebook.badges).locator("dd")).to_have_text([module, "scaled", "TABLE (2 MB)"])

    notebook.type_at_end(1, "0")
    expect(lab.hover(notebook.badges)).to_contain_text("Edited since it ran")
    lab.page.keyboard.press("Escape")
    notebook.badges.focus()
    expect(notebook.badges).to_have_accessible_description(re.compile("Defines.*scaled"))


def test_the_extension_and_the_kernel_agree_on_what_is_a_marker(lab):
    headers = [
        "%%portable",
        "%%portable --setup  # why",
        "  %%portable ",
        "# nbsafe: portable",
        "#nbsafe:portable --setup",
        "\n# a comment\n\n%%portable",
        "%%time\n%%portable",
        "%%time\n# nbsafe: portable",
        "%%portables",
        "%portable",
        "# nbsafe: portable, perhaps",
        "x = 1\n%%portable",
        "x = 1\n  %%portable",
        "x = 'it' \"'s\"  # '''\n# nbsafe: portable",
        "x = 1\n# nbsafe: portable --setup",
        "x = 1\n%%portable --setup",
        "x = '''\\'''\n%%portable\n'''",
        "%%bash\nls\n%%portable",
        '"""\n# nbsafe: portable\n"""',
    ]
    notebook = lab.open("pass", kernel=False)
    for header in headers:
        source = f"{header}\npass"
        notebook.evaluate("panel.content.widgets[0].model.sharedModel.setSource(argument)", source)
        expect(notebook.badges, header).to_have_count(int(find_marker(source.splitlines()) is not None))


def test_python_is_highlighted_under_the_marker(lab):
    bodies = [SQUARE, "import math\n@cache\nclass A:\n    n = 'text'"]
    headers = ["# plain", "%%portable", "%%portable --setup"]
    notebook = lab.open(*(f"{header}\n{body}" for body in bodies for header in headers), kernel=False)
    for index in range(len(bodies) * len(headers)):
        lines = notebook.cell(index).locator(".cm-line:not(:first-child)")
        expect(lines.first.locator("span").first).to_have_text(re.compile(r"def|import"))
        markup = lines.evaluate_all("lines => lines.map(line => line.innerHTML)")
        if index % len(headers) == 0:
            unmarked = markup
        assert markup == unmarked


def test_the_toolbar_button_and_the_palette_toggle_the_marker(lab):
    notebook = lab.open(SQUARE, "%%time\n# nbsafe: portable\npass", kernel=False)
    notebook.select(0)
    button = notebook.cell(0).locator("[data-command='nbsafe:toggle-portable']")
    button.click()
    expect(button).to_have_class(re.compile("lm-mod-toggled"))
    assert notebook.sources[0] == MARKED
    button.click()
    expect(button).not_to_have_class(re.compile("lm-mod-toggled"))

    notebook.select(1)
    lab.command("apputils:activate-command-palette")
    lab.page.locator(".lm-CommandPalette-input").fill("toggle portable cell")
    lab.page.locator(".lm-CommandPalette-item", has_text="Toggle Portable Cell").click()
    expect(notebook.badges).to_have_count(0)
    assert notebook.sources == [SQUARE, "%%time\npass"]


@pytest.mark.slow
def test_a_squiggle_in_another_cell_goes_with_its_warning(lab):
    go = "def go():\n" + textwrap.indent(CALL, "    ")
    notebook = warned(lab, LOAD, SQUARE, go, "go()")
    expect(notebook.cell(2).locator(".nbsafe-squiggle")).to_have_text(["square"])
    lab.command("notebook:delete-cell")
    expect(notebook.squiggles).to_have_count(0)
    lab.command("notebook:undo-cell-action")
    expect(notebook.squiggles).to_have_count(1)

    notebook.evaluate("panel.content.widgets[1].model.sharedModel.setSource(argument)", MARKED)
    notebook.run(1, 3)
    expect(notebook.output(3)).to_contain_text(RESULT)
    expect(notebook.squiggles).to_have_count(0)


@pytest.mark.slow
@pytest.mark.parametrize("minor", [5, 4], ids=["with cell ids", "without cell ids"])
def test_the_squiggle_and_the_fix_outlast_a_page_reload(lab, minor):
    notebook = warned(lab, minor=minor)
    notebook.save()
    lab.reload()
    notebook = lab.open_file(notebook.name)
    expect(notebook.squiggles).to_have_text(["square"])
    notebook.fix.click()
    expect(notebook.output(2)).to_contain_text(RESULT)


@pytest.mark.slow
def test_two_notebooks_with_the_same_cell_ids_stay_apart(lab):
    first, second = warned(lab), warned(lab)
    first.select(2)
    first.fix.click()
    expect(first.output(2)).to_contain_text(RESULT)
    assert (second.sources[1], second.counts) == (SQUARE, [1, 2, 3])

    second.select(2)
    expect(second.squiggles).to_have_text(["square"])
    second.fix.click()
    expect(second.output(2)).to_contain_text(RESULT)


@pytest.mark.exhaustive
def test_five_hundred_cells(lab):
    cells = [LOAD, *(f"x = {index}" for index in range(1, 500))]
    cells[150], cells[300], cells[499] = SQUARE, "%%portable\ndef far(): ...", CALL
    notebook = lab.open(*cells)
    notebook.run(0, 150, 499)
    notebook.save()
    notebook.evaluate("panel.dispose()")

    notebook = lab.open_file(notebook.name)
    expect(notebook.cell(499)).to_be_hidden()
    notebook.select(499)
    expect(notebook.squiggles).to_have_text(["square"])
    notebook.cards.get_by_role("button", name="In [2], line 1").click()
    expect(notebook.cell(150)).to_be_in_viewport()
    assert notebook.active_index == 150

    notebook.select(499)
    notebook.fix.click()
    expect(notebook.output(499)).to_contain_text(RESULT)
    for index in (150, 300):
        notebook.select(index)
        expect(notebook.cell(index).locator(".nbsafe-badge")).to_be_visible()


@pytest.mark.slow
def test_the_fix_waits_for_a_busy_kernel_and_can_be_called_off(lab):
    notebook = warned(lab, LOAD, SQUARE, CALL)
    notebook.evaluate("void panel.model.sharedModel.addCell({cell_type: 'code', source: argument})", BLOCK)

    def click_while_busy():
        notebook.evaluate("panel.content.widgets[3].model.outputs.clear()")
        notebook.start(3)
        expect(notebook.output(3)).to_contain_text("busy")
        notebook.fix.click()
        expect(notebook.status).to_contain_text("Waiting for the kernel")

    click_while_busy()
    notebook.node.get_by_role("button", name="Cancel the fix").click()
    lab.command("notebook:interrupt-kernel")
    expect(notebook.output(3)).to_contain_text("KeyboardInterrupt")
    notebook.run(0)  # the kernel answers in order, so the question about the fix is behind us
    assert notebook.sources[1] == SQUARE

    click_while_busy()
    lab.command("notebook:interrupt-kernel")
    expect(notebook.output(2)).to_contain_text(RESULT)


@pytest.mark.slow
def test_the_fix_marks_what_it_can_and_leaves_a_read_only_cell_alone(lab):
    base = "class Base:\n    def __call__(self, x):\n        return x * x"
    derived = code("class Derived(Base):\n    pass", metadata={"editable": False})
    notebook = warned(lab, LOAD, base, derived, CALL.replace("square", "Derived()"))
    notebook.fix.click()
    expect(lab.dialog).to_contain_text("In [3] gets no marker. It is read-only")
    assert notebook.sources[1] == base

    lab.dialog.get_by_role("button", name="Make portable and rerun").click()
    expect(notebook.output(3)).to_contain_text(RESULT)
    assert notebook.sources[1:3] == [f"%%portable\n{base}", derived["source"]]


@pytest.mark.slow
def test_settings(lab, request):
    request.addfinalizer(lab.save_settings)
    lab.save_settings(alwaysAsk=True, marker="# nbsafe: portable")
    notebook = warned(lab, LOAD, "%%portable\npass", f"%%time\n{SQUARE}", CALL)
    for title, index, drawn in (("Show a mark", 1, notebook.badges), ("Underline problems", 3, notebook.squiggles)):
        notebook.select(index)
        expect(drawn).to_have_count(1)
        lab.command("settingeditor:open", query="nbsafe")
        lab.page.locator(".jp-PluginList-entry", has_text="nbsafe").click()
        lab.page.get_by_label(title).uncheck()
        notebook.select(index)
        expect(notebook.cell(index)).to_be_visible()
        expect(drawn).to_have_count(0)

    notebook.fix.click()
    lab.dialog.get_by_role("button", name="Make portable and rerun").click()
    expect(notebook.output(3)).to_contain_text(RESULT)
    assert notebook.sources[2] == f"%%time\n# nbsafe: portable\n{SQUARE}"
