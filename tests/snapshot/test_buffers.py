"""A very large array is hashed and copied in halves, on two threads."""

import errno
import io
import threading

import pytest

from nbsafe.snapshot.pickling import buffers

numpy = pytest.importorskip("numpy")
pytestmark = pytest.mark.core
SIZES = [20_000, buffers._IN_HALVES - 1, buffers._IN_HALVES, buffers._IN_HALVES + 300_001]


def noise(size):
    return numpy.random.default_rng(size).integers(0, 256, size, "u1")


def refuse_threads(thread):
    raise RuntimeError("can't start new thread")


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("way", ["file", "memory", "no threads"])
def test_a_copy_is_whole_and_has_the_arrays_digest(tmp_path, monkeypatch, size, way):
    flat, path = noise(size), tmp_path / "copy"
    expected = buffers.digest(flat)
    if way == "no threads":
        monkeypatch.setattr(threading.Thread, "start", refuse_threads)
    with io.BytesIO() if way == "memory" else open(path, "xb") as file:
        file.write(b"before")
        assert buffers.copy(memoryview(flat).toreadonly(), file) == expected == buffers.digest(flat)
        file.write(b"after")
        file.flush()
        written = file.getvalue() if way == "memory" else path.read_bytes()
    assert hash(written) == hash(b"before" + flat.tobytes() + b"after")  # pytest would print them otherwise


@pytest.mark.parametrize("size", SIZES)
def test_a_change_at_either_end_of_either_half_changes_the_digest(size):
    flat = noise(size)
    digests = {buffers.digest(flat)}
    for place in (0, size // 2 - 1, size // 2, size - 1):
        flat[place] ^= 1
        digests.add(buffers.digest(flat))
    assert len(digests) == 5


def test_an_error_on_the_second_thread_reaches_the_caller():
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        buffers._side_by_side(bytes, fail)


def test_workers_follow_a_change_in_either_half_and_keep_an_unchanged_array(warm):
    warm.portable("""
        import numpy, xxhash
        BIG = {"odd": numpy.arange(17_000_001, dtype="u1"), "by column": numpy.ones((1500, 1501), order="F")}
        def look(): return [xxhash.xxh64_hexdigest(each.tobytes()) for each in BIG.values()]
    """)
    warm.run("from nbsafe.storage import spool\nfill, files = spool.fill, []")
    for change in ("BIG['odd'][3] += 1", "BIG['odd'][-1] += 1", "BIG['by column'][0, -1] = 5"):
        warm.run(f"{change}\nassert remote(look) == look()")
    warm.run("""
        spool.fill = lambda *args: files.append(args) or fill(*args)
        try:
            assert (remote(look), files) == (look(), [])
        finally:
            spool.fill = fill
    """)
