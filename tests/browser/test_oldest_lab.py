"""The oldest JupyterLab that nbsafe claims. NBSAFE_OLDEST_LAB names the Python of an environment that has it."""

import os

import pytest

from tests.browser.app import MARKED, RESULT, SQUARE, App, expect, warned
from tests.browser.server import Server

OLDEST = "4.0.0"
PYTHON = os.environ.get("NBSAFE_OLDEST_LAB")


@pytest.mark.slow
@pytest.mark.skipif(not PYTHON, reason=f"NBSAFE_OLDEST_LAB does not name a Python with jupyterlab=={OLDEST}")
def test_the_warning_the_fix_the_undo_the_toggle_and_a_restart(installed, browser, tmp_path):
    with Server(tmp_path, installed, PYTHON) as server:
        app = App(browser, server)
        app.visit("lab")
        assert app.page.evaluate("jupyterapp.version") == OLDEST
        notebook = warned(app)
        expect(notebook.squiggles).to_have_text(["square"])
        notebook.fix.click()
        expect(notebook.output(2)).to_contain_text(RESULT)
        notebook.wait_for_counts([1, 2, 4])
        assert notebook.sources[1] == MARKED
        expect(app.hover(notebook.badges)).to_contain_text("nbsafe.cells.")

        app.notifications("success").get_by_text("Undo").click()
        expect(notebook.badges).to_have_count(0)
        notebook.toggle(1)
        app.page.keyboard.press("Shift+Enter")
        notebook.wait_for_counts([1, 5, 4])
        assert notebook.sources[1] == MARKED

        notebook.set_source(1, f"{SQUARE} + 1")
        notebook.run(1, 2)
        expect(notebook.fix).to_be_visible()
        notebook.restart()
        expect(notebook.status).to_contain_text("did not come from the running kernel")
        assert [error for error in app.errors if "/extensions/nbsafe/" in error] == []
