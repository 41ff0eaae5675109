"""The table that `%portable` shows, and the lines under it."""

import re

import pytest

pytestmark = pytest.mark.core


def table_of(result):
    [bundle] = [each for each in result.displays if "nbsafe-table" in each.get("text/html", "")]
    return {row[0]: row[1:] for row in (re.split(r"  +", line) for line in bundle["text/plain"].splitlines())}


def test_the_table_and_the_lines_under_it(kernel):
    assert "Nothing is portable yet" in kernel.run("%portable").stdout
    kernel.run("import threading\nTABLE, LOCK, SECRET = bytes(2_000_000), threading.Lock(), 'hunter2'")
    kernel.portable(
        """
        def look(i): return TABLE[i], SECRET
        class Safe:
            def look(self): return look(0), LOCK
        def gone(): pass
        del gone
        """
    )
    kernel.portable("""
        import functools
        peek = lambda: SECRET
        def weigh(x, weights=bytes(3_000_000), small=1): pass
        cached = functools.cache(peek)
    """)
    kernel.run("%%portable --setup\nsize = len(TABLE)")
    assert table_of(kernel.run("%portable")) == {
        "Name": ["Kind", "Cell", "Takes along"],
        "look": ["function", "In [4]", "SECRET (22 B), TABLE (2 MB)"],
        "Safe": ["class", "In [4]", "LOCK (cannot be sent), SECRET (22 B), TABLE (2 MB)"],
        "weigh": ["function", "In [5]", "weights in weigh (3 MB)"],
        "peek": ["function", "In [5]", "SECRET (22 B)"],
        "cached": ["function", "In [5]", "SECRET (22 B)"],
        "size": ["set-up cell", "In [6]", "TABLE (2 MB)"],
    }

    kernel.run("def look(i): pass")
    kernel.attempt("%%portable\ndef early(): pass\n1 / 0\ndef late(): pass", cell_id="fails")
    kernel.attempt("%%portable\nnumber = 1 / 0", cell_id="defines nothing")
    kernel.attempt("%%portable\ndef whole(): pass\nwhole(1)", cell_id="defines all")
    assert kernel.run("%portable").stdout.splitlines() == [
        "In [9] failed on line 3, before it defined `late`.",
        "`look` was replaced by In [8], which is not portable.",
    ]
    kernel.portable("def look(i): pass\ndef late(): pass", cell_id="another")
    assert kernel.run("%portable").stdout == ""

    kernel.attempt("%%portable --setup\n1 / 0", cell_id="sets up")
    assert "not among the set-up cells that workers run" in kernel.run("%portable").stdout


@pytest.mark.parametrize(
    "source",
    [
        "READERS = {'a': read}\ndef task(): return READERS['a'](0)",
        "first = functools.partial(read, 0)\ndef task(): return first()",
        "READERS = [lambda: LARGE[0]]\ndef task(): return READERS[0]()",
        "def task(reader=read): return reader(0)",
        "class task:\n    reader = staticmethod(read)",
        "class Reader:\n    def get(self): return LARGE[0]\nREADERS = [Reader()]\ndef task(): return READERS[0].get()",
        "class Empty: pass\nclass Reader:\n    def get(self): return LARGE[0]\nclass task(Empty, Reader): pass",
        "def task(): return unmarked()",
    ],
)
def test_data_counts_however_the_code_that_reads_it_is_reached(shared_kernel, source):
    shared_kernel.run("import functools\nLARGE = bytes(4_000_000)\ndef unmarked(): return LARGE[0]")
    shared_kernel.portable("def read(i): return LARGE[i]")
    shared_kernel.portable(source)
    assert "LARGE (4 MB)" in table_of(shared_kernel.run("%portable"))["task"][-1]


def test_it_shows_the_calls_that_workers_repeat(shared_kernel):
    shared_kernel.portable("import abc\nclass Solid(abc.ABC): pass\nclass Brick: pass\nSolid.register(Brick)")
    assert table_of(shared_kernel.run("%portable"))["Solid.register(Brick)"][0] == "call that workers repeat"


def test_a_name_in_the_table_stays_text(shared_kernel):
    shared_kernel.portable("def odd(): pass\nodd.__dict__['<img src=x>'] = bytes(20_000)")
    [bundle] = shared_kernel.run("%portable").displays
    assert "&lt;img src=x&gt;" in bundle["text/html"] and "<img" not in bundle["text/html"]


def test_the_text_in_an_annotation_names_no_global(kernel):
    kernel.run("from typing import Annotated, Literal\ndata = unit = bytes(400_000)")
    kernel.portable("def load(mode: Literal['data'], size: Annotated[int, 'unit']): pass")
    assert not re.search("data|unit", str(table_of(kernel.run("%portable"))["load"]))
