"""Temporary files that hold the settings of a long run of tasks, so that each task need only name one.

A pipe holds fewer large messages, and its writer is woken more often. That would cost a tiny task up to a tenth.
"""

from __future__ import annotations

import os
import pickle

from nbsafe.storage import spool
from nbsafe.tasks.protocol import Orders
from nbsafe.tasks.settings import Environment
from nbsafe.wire.large import LargeBytes

_MOST = 32  # they stay until the kernel ends, as nothing tells when a pool has read its last task


class SettingsFiles:
    def __init__(self) -> None:
        self._by_content: dict[bytes, LargeBytes] = {}

    def shortened(self, orders: Orders) -> Orders:
        """The same orders, if no file can be had. The environment never goes to a file: it holds passwords."""
        inline = {name: data for name, data in orders.changes.items() if name == Environment.name}
        path = self._path_of(pickle.dumps({name: data for name, data in orders.changes.items() if name not in inline}))
        return orders._replace(changes=inline, file=path) if path else orders

    def _path_of(self, content: bytes) -> str | None:
        files = self._by_content
        if content not in files and len(files) < _MOST and (written := spool.write([content])):
            files.setdefault(content, written)
        path = files[content].path if content in files else None
        return path if path and os.path.exists(path) else None  # systems clear out old temporary files
