"""Each message, word for word. The call really goes wrong, and following the advice really mends it."""

import os
import re
from pathlib import Path

import pytest

from nbsafe.diagnostics.catalogue import CODES
from tests.guard.stories import parameters, stories_in

STORIES = list(stories_in(*sorted(Path(__file__).with_name("messages").glob("*.txt"))))
DOCS = Path(__file__).parents[2] / "docs" / "diagnostics.md"


@pytest.mark.slow
@pytest.mark.parametrize("story", parameters(STORIES))
def test_message_and_its_remedy(story, request):
    notebook = story.open_notebook(request)
    split = [kind for kind, _ in story.steps].index("shows")
    *preparation, (_, call) = story.steps[:split]
    for _, source in preparation:
        notebook.run(source)

    result = notebook.attempt(call)
    shown = "\n".join(diagnostic["text"] for diagnostic in result.diagnostics)
    shown = re.sub(r"sys\.path\.append\('.*?'\)", "sys.path.append(FOLDER)", shown)
    if os.environ.get("NBSAFE_UPDATE_SNAPSHOTS"):
        story.rewrite(shown)
    else:
        assert shown == story.steps[split][1]
    assert bool(result.error) == bool(result.warnings), result.error or "warned about a call that works"

    assert story.steps[split + 1 :], "the story does not follow the advice"
    for kind, source in story.steps[split + 1 :]:
        if kind == "click":
            for cell in result.diagnostics[0]["fix"]["mark"]:
                notebook.portable(cell["source"])
        else:
            notes = notebook.run(call if kind == "again" else source).diagnostics
            assert {note["code"] for note in notes} <= {"NB401", "NB407"}  # a task may still write to a global


def test_every_code_has_a_message_here_and_a_section_in_the_docs():
    shown = {code for story in STORIES for code in re.findall(r"\[(NB\d+)\]", dict(story.steps)["shows"])}
    assert set(CODES) - shown == {"NB106", "NB307", "NB308", "NB309", "NB404", "NB407", "NB408"}  # not the guard's
    assert re.findall(r"(?m)^### (NB\d+): ", DOCS.read_text(encoding="utf-8")) == list(CODES)
