"""Runs in the process that `check.py` starts. It imports little, so that the process is like any new worker."""

from __future__ import annotations

import os
import pickle
import traceback
from typing import Any


def load(path: str, answer: Any) -> None:
    """Sends None down the pipe `answer` if the file loads, and otherwise a note on why not."""
    try:
        with open(path, "rb") as file:
            pickle.load(file)
    except BaseException as error:
        answer.send(_describe(error))
    else:
        answer.send(None)


def _describe(error: BaseException) -> str:
    """Says what was raised, and where. It leaves out the error's message, which may quote a value."""
    text = f"loading it raised `{type(error).__name__}`"
    if isinstance(error, ImportError) and error.name:
        text += f" for `{error.name}`"
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__)[1:] if not frame.filename.startswith("<frozen")
    ]
    if frames:
        text += f" in `{frames[-1].name}` ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})"
    return text
