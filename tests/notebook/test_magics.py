"""What `%portable` says, and markers that a merge of cells has moved."""

import pytest

pytestmark = pytest.mark.core


def test_auto_says_so_and_covers_the_rest_of_the_cell_that_loads_nbsafe(start_kernel):
    kernel = start_kernel(load=False)
    source = """
        def before(): pass
        %load_ext nbsafe
        %portable auto
        import concurrent.futures as cf, multiprocessing as mp, random
        class After:
            drawn = random.random()
        def read(): return After.drawn
        with cf.ProcessPoolExecutor(1, mp.get_context("spawn")) as pool:
            there = pool.submit(read).result(60)
        there == read(), before.__module__
    """
    result = kernel.run(source)
    assert "Every cell is portable from here on" in result.stdout and result.value == "(True, '__main__')"
    assert "only cells with `%%portable`" in kernel.run("%portable auto off").stdout


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("%portable --help", "%portable add [NAME ...]"),
        ("%portable add -h", "latest warning"),
        ("%%portable --help", "--setup"),
    ],
)
def test_help(warm, line, said):
    assert said in warm.run(line).stdout


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("check sqare", "`sqare` is not defined. Did you mean `square`?"),
        ("check square.nme", "raised AttributeError"),
        ("check (lambda: (n := n + 1))()", "raised UnboundLocalError"),
        ("check square(", "raised SyntaxError"),
        ("chek square", "check EXPR"),
        ("square", "Did you mean `%portable add square`?"),
    ],
)
def test_a_slip_of_the_keyboard_gets_one_line(warm, line, said):
    warm.run("def square(x): return x * x")
    result = warm.attempt(f"%portable {line}")
    assert said in result.stderr and len(result.stderr.splitlines()) == 1 and not result.traceback


@pytest.mark.parametrize("top", ["%%portable\n", "# nbsafe: portable\n", "", "%%time\n"])
@pytest.mark.parametrize("second", ["%%portable", "# nbsafe: portable"])
def test_merged_cells_are_one_portable_cell(warm, top, second):
    text = "\n%%portable\n"
    warm.run(f"{top}def upper(): return '''{text}'''\n\n{second}\ndef lower(): return upper()")
    assert warm.value("remote(lower), upper.__module__ == '__main__'") == (text, False)


def test_a_marker_in_a_string_or_in_another_magic_s_text_is_none(warm):
    warm.run('TEXT = """\n%%portable\n"""  # it\'s text\ndef plain(): pass')
    warm.run("%%writefile notes.txt\nfirst\n%%portable\n")
    assert warm.value("plain.__module__, open('notes.txt').read()") == ("__main__", "first\n%%portable\n")


@pytest.mark.parametrize(
    ("top", "second"),
    [
        ("%%portable --setup", "%%portable"),
        ("", "%%portable --setup"),
        ("# nbsafe: portable --setup", "# nbsafe: portable"),
        ("# nbsafe: portable --setup", "%%portable"),
    ],
)
def test_a_set_up_cell_merged_with_another_kind_does_not_run(warm, top, second):
    assert "Split the cell" in warm.attempt(f"{top}\nmerged = 1\n{second}\nmerged = 2").stderr
    assert warm.value("'merged' in globals()") is False
