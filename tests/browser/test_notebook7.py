"""The main path in Notebook 7. With `-m slow`, test_fix.py and test_truth.py run there too."""

import pytest

from tests.browser.app import SQUARE, expect, warned


@pytest.mark.slow
def test_see_the_warning_click_the_fix_get_the_result(notebook7):
    notebook = warned(notebook7)
    expect(notebook.cards).to_contain_text("NB101")
    expect(notebook.squiggles).to_have_text(["square"])

    notebook.fix.click()
    expect(notebook.output(2)).to_contain_text("[1, 4, 9]")
    notebook.wait_for_counts([1, 2, 4])
    expect(notebook.squiggles).to_have_count(0)
    expect(notebook7.hover(notebook.badges)).to_contain_text("nbsafe.cells.")

    notebook.toggle(1)
    expect(notebook.badges).to_have_count(0)
    assert notebook.sources[1] == SQUARE
