from tests.browser.app import CALL, LOAD, SQUARE, Notebook, expect


def test_see_the_warning_click_the_fix_get_the_result(app):
    name = app.write([LOAD, SQUARE, CALL])
    app.visit(f"notebooks/{name}")
    assert app.page.evaluate("jupyterapp.name") == "Jupyter Notebook"
    notebook = Notebook(app, name)
    notebook.run(0, 1, 2)
    expect(notebook.cards).to_contain_text("NB101")
    expect(notebook.squiggles).to_have_text(["square"])

    notebook.fix.click()
    expect(notebook.output(2)).to_contain_text("[1, 4, 9]")
    notebook.wait_for_counts([1, 4, 5])
    expect(notebook.squiggles).to_have_count(0)
    expect(app.hover(notebook.badges)).to_contain_text("nbsafe.cells.")

    notebook.select(1)
    notebook.cell(1).locator("[data-command='nbsafe:toggle-portable']").click()
    expect(notebook.badges).to_have_count(0)
    assert notebook.sources[1] == SQUARE
