"""Shows a diagnostic: in the cell's output when there is a shell, and on stderr otherwise.

`show` first asks the `Policy` whether the user wants it and has not just seen it. `publish` does not ask, and is for
callers that decide for themselves, as the guard does.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from nbsafe.hooks.state import InheritedState

if TYPE_CHECKING:
    from nbsafe.diagnostics.model import Diagnostic


class Policy(InheritedState):
    """What the user wants to see, and what the running cell has shown.

    `notebook/guarding.py` connects it to `%config`, and calls `start_cell` before each cell. In a process without a
    notebook nothing is silenced, and each diagnostic is shown once.
    """

    def __init__(self) -> None:
        self.silences: Callable[[str], bool] = lambda code: False
        self.shell_process = os.getpid()
        self.store_problems_shown: set[str] = set()  # each is shown once for the whole session
        self._shown: dict[Hashable, object] = {}

    def is_new(self, key: Hashable) -> bool:
        """Records the key, and says whether this is the first time in the running cell.

        It is true once however many threads ask, since only one can store its token. It takes no lock, which a fork
        could inherit.
        """
        token = object()
        return self._shown.setdefault(key, token) is token

    def has_shown(self, key: Hashable) -> bool:
        return key in self._shown

    def start_cell(self) -> None:
        self._shown.clear()


def show(diagnostic: Diagnostic) -> None:
    """Shows it, unless the user has silenced its code or the running cell has shown it already."""
    policy = Policy.here()
    if not policy.silences(diagnostic.code) and policy.is_new((diagnostic.code, diagnostic.message, diagnostic.path)):
        publish(diagnostic)


def publish(diagnostic: Diagnostic) -> None:
    """Shows it whatever the `Policy` says, and remembers it so that its fix can be applied later."""
    from nbsafe.diagnostics import forms, issued  # every worker imports this module, and few show anything

    issued.remember(diagnostic)
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    shell = get_shell() if get_shell else None
    # A forked child has a copy of the shell, but must not use its sockets.
    if shell is not None and os.getpid() == Policy.here().shell_process:
        bundle = forms.as_bundle(diagnostic)
        # In a terminal IPython prints the text, and on Windows a pipe's code page has no arrow.
        bundle["text/plain"] = _encodable(bundle["text/plain"], getattr(sys.stdout, "encoding", None) or "utf-8")
        shell.display_pub.publish(data=bundle, metadata={})
    elif sys.stderr is not None:
        print(diagnostic, file=sys.stderr, flush=True)


def _encodable(text: str, encoding: str) -> str:
    """The text in a form that this encoding can write: `->` for the arrow, and escapes for whatever else it lacks."""
    if not "→".encode(encoding, "ignore"):
        text = text.replace("→", "->")
    return text.encode(encoding, "backslashreplace").decode(encoding)
