"""Temporary files that hold the settings of a long run of tasks, so that each task need only name one.

A pipe holds fewer large messages, and its writer is woken more often. That would cost a tiny task up to a tenth.
"""

from __future__ import annotations

import contextlib
import os
import pickle

from nbsafe.snapshot.files import spool
from nbsafe.tasks.protocol import Orders
from nbsafe.tasks.settings import Environment

_MOST = 32  # they stay until the kernel ends, as nothing tells when a pool has read its last task


class SettingsFiles:
    def __init__(self) -> None:
        self.paths: dict[bytes, str] = {}  # by content
        self._folder = ""

    def shortened(self, orders: Orders) -> Orders:
        """The same orders, if no file can be had. The environment never goes to a file: it holds passwords."""
        inline = {name: data for name, data in orders.changes.items() if name == Environment.name}
        path = self._path_of(pickle.dumps({name: data for name, data in orders.changes.items() if name not in inline}))
        return orders._replace(changes=inline, file=path) if path else orders

    def _path_of(self, content: bytes) -> str | None:
        if content not in self.paths and len(self.paths) < _MOST:
            with contextlib.suppress(OSError):
                self.paths[content] = self._write(content)
        path = self.paths.get(content)
        return path if path and os.path.exists(path) else None  # systems clear out old temporary files

    def _write(self, content: bytes) -> str:
        """In a folder of their own, apart from the values, which go as soon as the notebook has moved on."""
        if not os.path.isdir(self._folder):
            self._folder = spool.new_folder()
        with open(os.path.join(self._folder, os.urandom(4).hex()), "xb") as file:
            file.write(content)
        return file.name
