"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CELL = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md", "docs/numba.md", "docs/tasks.md"])
def test_examples(start_kernel, page):
    cells = CELL.findall((ROOT / page).read_text(encoding="utf-8"))
    kernel = start_kernel(load="%load_ext" not in cells[0][0])
    for source, expected in cells:
        printed = kernel.run(source).stdout
        pattern = ".*".join(map(re.escape, " ".join(expected.split()).split("…")))
        assert not expected or re.fullmatch(pattern, " ".join(printed.split())), f"{source}\nprinted:\n{printed}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], target


def test_the_reference_lists_every_setting_name_and_maker():
    import nbsafe
    from nbsafe.notebook.recording.makers import MAKERS
    from nbsafe.notebook.settings import NBSafe

    text = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    names = [*NBSafe.class_own_traits(config=True), *nbsafe.__all__, *set().union(*MAKERS.values())]
    assert [name for name in names if not re.search(rf"[`.]{name}[`(]", text)] == []
