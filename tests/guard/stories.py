"""Short notebooks, kept as text so that a message can be read beside the code that causes it.

    ## name                 starts a story; `needs=a,b`, an allowed `note=NB401` and pytest marks may follow the name
    --- cell                a cell
    --- shows               what the cells above make the guard show, word for word
    --- click               marks and runs the cells that the diagnostic's fix names, as the button in JupyterLab does
    --- again               runs the last cell before `shows` again

`NBSAFE_UPDATE_SNAPSHOTS=1 pytest tests/guard/test_messages.py` writes the `shows` parts anew.
"""

import importlib.util
import multiprocessing
import re
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass
class Story:
    file: Path
    name: str
    options: list[str]
    steps: list[tuple[str, str]]

    def open_notebook(self, request):
        for option in self.options:
            for library in option.split("=")[1].split(",") if option.startswith("needs=") else ():
                if importlib.util.find_spec(library) is None:
                    pytest.skip(f"needs {library}")
        if "fork" not in multiprocessing.get_all_start_methods() and any("fork" in text for _, text in self.steps):
            pytest.skip("needs fork")
        leaves_traces = re.search(r"needs=|--setup|%run -i|%portable auto|sys\.path", repr((self.options, self.steps)))
        return request.getfixturevalue("new_notebook" if leaves_traces else "notebook")

    def rewrite(self, shown):
        text = self.file.read_text(encoding="utf-8")
        pattern = rf"(?ms)^(## {self.name}\b.*?^--- shows\n).*?(?=^--- |^\n## |\Z)"
        self.file.write_text(re.sub(pattern, lambda match: f"{match[1]}{shown}\n", text, count=1), encoding="utf-8")


def stories_in(*files):
    for file in files:
        _, *parts = re.split(r"(?m)^## (.*)\n", file.read_text(encoding="utf-8"))
        for heading, body in zip(parts[::2], parts[1::2], strict=True):
            name, *options = heading.split()
            _, *steps = re.split(r"(?m)^--- (\w+)\n?", body)
            yield Story(file, name, options, list(zip(steps[::2], map(str.strip, steps[1::2]), strict=True)))


def parameters(stories):
    return [
        pytest.param(
            story, id=story.name, marks=[getattr(pytest.mark, each) for each in story.options if "=" not in each]
        )
        for story in stories
    ]
