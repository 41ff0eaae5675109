"""Runs in the process that `check.py` starts. It imports little, so that the process is like any new worker."""

from __future__ import annotations

import pickle
import traceback
from typing import Any


def load(path: str, answer: Any) -> None:
    """Sends "" down the pipe `answer` if the file loads, and otherwise what was raised and where.

    It leaves out the error's message, which may quote a value.
    """
    note = ""
    try:
        with open(path, "rb") as file:
            pickle.load(file)
    except BaseException as error:
        note = f"loading it raised `{type(error).__name__}`"
        frame, *inner = traceback.extract_tb(error.__traceback__)[::-1]
        if isinstance(error, ImportError) and error.name:
            note += f" for `{error.name}`"
        elif inner:  # it was raised below this function
            note += f" in `{frame.name}`, on line {frame.lineno}"
    answer.send(note)
