"""No false alarms."""

from pathlib import Path

import pytest

from tests.guard.stories import parameters, stories_in

STORIES = list(stories_in(Path(__file__).with_name("silent.txt")))


def tell(story, notebook, marker):
    for _, source in story.steps:
        shown = notebook.run(source if source.startswith("%%portable") else marker + source).diagnostics
        unexpected = [each["text"] for each in shown if f"note={each['code']}" not in [*story.options, "note=NB407"]]
        assert not unexpected  # any set-up cell may get NB407


@pytest.mark.parametrize("story", parameters(STORIES))
def test_what_works_today_is_left_alone(story, request):
    tell(story, story.open_notebook(request), "")


@pytest.mark.slow
@pytest.mark.parametrize("story", STORIES, ids=lambda story: story.name)
def test_it_is_left_alone_in_portable_cells_too(story, request):
    tell(story, story.open_notebook(request), "%%portable\n")
