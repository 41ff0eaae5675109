"""Makes the text of a worker's traceback name cells, and end with the sentence about the item. It runs in the kernel.

A pool sends that text beside the exception, and the kernel shows it as the exception's cause. Dask sends frames
instead, and IPython names their cells by itself.
"""

from __future__ import annotations

import inspect
import os
import re
import sys
from collections.abc import Callable
from functools import partial
from tokenize import TokenError
from traceback import walk_tb
from types import FrameType, TracebackType
from typing import Any

from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.snapshot import task
from nbsafe.tasks.failures import SENTENCE_FILE, FailedItems

# Private: the exception that holds the text, by module. Without one, the text keeps its file names.
HOLDERS = {
    "multiprocessing.pool": "RemoteTraceback",
    "multiprocess.pool": "RemoteTraceback",
    "concurrent.futures.process": "_RemoteTraceback",
    "loky.process_executor": "_RemoteTraceback",
    "joblib.externals.loky.process_executor": "_RemoteTraceback",
}
Locator = Callable[[str, int], "str | None"]  # from a file's name and a line to "Cell In [4], line 2"

_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
# One frame, with its lines of source. In an exception group, each line has a margin.
_FRAME = r'(?m)^(?P<margin>(?: *\| )?)  (?P<place>File "(?P<file>.*)", line (?P<line>\d+)), in (?P<name>.*)\n'
_FRAME += r"(?:(?P=margin)    .*\n)*"


def install(patches: Patches, locate: Locator) -> None:
    for module, holder in HOLDERS.items():
        patches.when_imported(module, partial(_hook, patches, locate, holder))


def _hook(patches: Patches, locate: Locator, name: str, module: Any) -> None:
    """Make a pool's holder of traceback text rewrite that text as it is made."""
    holder = getattr(module, name)
    initialize = holder.__init__

    def __init__(self: Any, *args: Any, **named: Any) -> None:
        initialize(self, *args, **named)
        with surviving("naming the cells in a worker's traceback"):
            is_portable = SENTENCE_FILE in self.tb
            FailedItems.here().note_latest(is_portable=is_portable)
            self.tb = _rewrite(self.tb, locate) if is_portable else re.sub(_FRAME, _unless_of_task, self.tb)

    patches.set_attribute(holder, "__init__", __init__)


def _unless_of_task(frame: re.Match[str]) -> str:
    """Drop a frame of `Task`'s own. An unmarked task may be wrapped too, and its traceback should not show that."""
    return "" if frame["file"] == task.__file__ else frame[0]


def _rewrite(text: str, locate: Locator) -> str:
    """Drop nbsafe's frames, name the cells, and move the sentence about the item from its frame to the end."""
    sentences = []

    def rewrite_frame(frame: re.Match[str]) -> str:
        if frame["file"] == SENTENCE_FILE:
            sentences.append(frame["name"])
        if frame["file"] == SENTENCE_FILE or frame["file"].startswith(_OWN_FOLDER):
            return ""
        return frame[0].replace(frame["place"], locate(frame["file"], int(frame["line"])) or frame["place"], 1)

    text = re.sub(_FRAME, rewrite_frame, text)
    # Pools put the text in triple quotes, and the sentence goes inside them.
    body = text.removesuffix('"""').removesuffix("'''")
    return body + "".join(f"\n{sentence}\n" for sentence in sentences[-1:]) + text[len(body) :]


def with_first_lines(traceback: TracebackType | None) -> TracebackType | None:
    """Mend the frames that Dask has rebuilt, so that IPython points at the right line.

    tblib makes each frame's code begin at the line that failed. IPython shows the source from the `def`, but numbers it
    from the code's first line, and so points at the `def`.
    """
    mended = None
    for frame, line in reversed(list(walk_tb(traceback))):
        code = frame.f_code
        try:
            first = max(1, min(inspect.getsourcelines(frame)[1], line))
        except (OSError, SyntaxError, TokenError):
            first = line
        # A frame can be made only by running code. So run a stub with the same file, name and line numbers.
        stub = compile("\n" * (line - first) + "frames.append(get_frame())", code.co_filename, "exec")
        frames: list[FrameType] = []
        names = {**frame.f_globals, "frames": frames, "get_frame": sys._getframe}
        exec(stub.replace(co_firstlineno=first, co_name=code.co_name), names)
        made = frames.pop()
        mended = TracebackType(mended, made, made.f_lasti, line)
    return mended
