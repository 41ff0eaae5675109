"""Makes the text of a portable task's traceback name cells, and the item that failed.

A pool sends that text beside the exception, which is left as the task raised it. Dask sends real frames instead, and
IPython names their cells by itself.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.tasks.protocol import FAILURE_FILE

# Private: the exception that holds the text, by module. Without one, the text keeps its file names.
HOLDERS = {
    "multiprocessing.pool": "RemoteTraceback",
    "multiprocess.pool": "RemoteTraceback",
    "concurrent.futures.process": "_RemoteTraceback",
    "loky.process_executor": "_RemoteTraceback",
    "joblib.externals.loky.process_executor": "_RemoteTraceback",
}
CellNamer = Callable[[str], "str | None"]  # from a file's name to "In [4]"


def install(patches: Patches, name_cell: CellNamer) -> None:
    for module, holder in HOLDERS.items():
        patches.when_imported(module, partial(_hook, patches, name_cell, holder))


def _hook(patches: Patches, name_cell: CellNamer, name: str, module: Any) -> None:
    holder = getattr(module, name)
    initialize = holder.__init__

    def __init__(self: Any, *args: Any, **named: Any) -> None:
        initialize(self, *args, **named)
        with surviving("naming the cells in a worker's traceback"):
            if isinstance(self.tb, str) and FAILURE_FILE in self.tb:
                self.tb = rewrite(self.tb, name_cell)

    patches.set_attribute(holder, "__init__", __init__)


def rewrite(text: str, name_cell: CellNamer) -> str:
    own_folder = os.path.dirname(os.path.dirname(__file__)) + os.sep
    sentences = []

    def rewrite_frame(frame: re.Match[str]) -> str:
        if frame["file"] == FAILURE_FILE:
            sentences.append(frame["rest"].partition(", in ")[2])
        if frame["file"] == FAILURE_FILE or frame["file"].startswith(own_folder):
            return ""
        cell = name_cell(frame["file"])
        return frame[0].replace(f'File "{frame["file"]}"', f"Cell {cell}", 1) if cell else frame[0]

    # In an exception group, each line has a margin.
    frames = r'^(?P<margin>(?: *\| )?)  File "(?P<file>.*)", line (?P<rest>.*)\n(?:(?P=margin)    .*\n)*'
    text = re.sub(frames, rewrite_frame, text, flags=re.MULTILINE)
    body = text.removesuffix('"""')
    return body + "".join(f"\n{sentence}\n" for sentence in sentences[-1:]) + text[len(body) :]
