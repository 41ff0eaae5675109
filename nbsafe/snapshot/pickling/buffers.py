"""Hashes and copies the memory of arrays. Memory is slower than the hash, so a large one takes two threads."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, BinaryIO

import xxhash

_IN_HALVES = 16 * 1024 * 1024  # bytes; from here on the digest is that of each half
_CHUNK = 512 * 1024  # stays in the processor's cache between being copied, hashed and written


def digest(flat: Any) -> bytes:
    """Of a flat array of bytes."""
    if len(flat) < _IN_HALVES:
        return xxhash.xxh3_128_digest(flat)
    first, second = _pieces(flat)
    return _side_by_side(partial(_hash, first), partial(_hash, second))


def copy(view: memoryview, file: BinaryIO) -> bytes:
    """Gives the `digest` of what was written. Another thread may be writing to the array, so both are of one copy."""
    pieces = _pieces(sys.modules["numpy"].frombuffer(view, "u1"))
    # Windows would first fill the gap before the second half with zeros.
    if len(pieces) == 1 or sys.platform == "win32" or not hasattr(file, "name"):
        return b"".join(_write(piece, file) for piece in pieces)
    with open(file.name, "r+b") as same_file:
        same_file.seek(file.tell() + len(pieces[0]))
        written = _side_by_side(partial(_write, pieces[0], file), partial(_write, pieces[1], same_file))
        file.seek(same_file.tell())
    return written


def _pieces(flat: Any) -> list[Any]:
    middle = len(flat) // 2
    return [flat] if len(flat) < _IN_HALVES else [flat[:middle], flat[middle:]]


def _hash(flat: Any) -> bytes:
    hashed = xxhash.xxh3_128()
    hashed.update(flat)  # lets other threads run meanwhile
    return hashed.digest()


def _write(flat: Any, file: BinaryIO) -> bytes:
    hashed, scratch = xxhash.xxh3_128(), flat[:_CHUNK].copy()
    # Linux takes a quarter less time over chunks that begin at round places in the file.
    for start in range(-(file.tell() % _CHUNK), len(flat), _CHUNK):
        source = flat[max(start, 0) : start + _CHUNK]
        chunk = scratch[: len(source)]
        chunk[:] = source
        hashed.update(chunk)
        file.write(chunk)
    return hashed.digest()


def _side_by_side(first: Callable[[], bytes], second: Callable[[], bytes]) -> bytes:
    outcome: list[bytes | Exception] = []

    def run_second() -> None:
        try:
            outcome.append(second())
        except Exception as error:  # such as a full disk
            outcome.append(error)

    thread = threading.Thread(target=run_second, name="nbsafe array", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # the system allows no more threads, or Python is exiting
        return first() + second()
    try:
        beginning = first()
    finally:
        thread.join()
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return beginning + outcome[0]
