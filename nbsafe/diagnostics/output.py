"""Showing a diagnostic: in the cell's output when there is a shell, and on stderr otherwise."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nbsafe.diagnostics.model import Diagnostic


class Policy:
    """What the user wants to see. The notebook layer connects this to `%config`."""

    def __init__(self) -> None:
        self.silences: Callable[[str], bool] = lambda code: False
        self.shell_process = os.getpid()
        self._shown: dict[Hashable, object] = {}

    def is_new(self, key: Hashable) -> bool:
        """True once for each key and cell, however many threads ask. It takes no lock, which a fork could inherit."""
        token = object()
        return self._shown.setdefault(key, token) is token

    def has_shown(self, key: Hashable) -> bool:
        return key in self._shown

    def start_cell(self) -> None:
        self._shown.clear()


policy = Policy()


def show(diagnostic: Diagnostic) -> None:
    """Shows it, unless the user has silenced its code or the running cell has shown it already."""
    if not policy.silences(diagnostic.code) and policy.is_new((diagnostic.code, diagnostic.message, diagnostic.path)):
        publish(diagnostic)


def publish(diagnostic: Diagnostic) -> None:
    from nbsafe.diagnostics import forms, issued

    issued.remember(diagnostic)
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    shell = get_shell() if get_shell else None
    # A forked child has a copy of the shell, but must not use its sockets.
    if shell is not None and os.getpid() == policy.shell_process:
        shell.display_pub.publish(data=forms.as_bundle(diagnostic), metadata={})
    elif sys.stderr is not None:
        print(forms.as_text(diagnostic), file=sys.stderr, flush=True)
