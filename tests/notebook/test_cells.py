"""A portable cell runs as it would unmarked, and the magics around it."""

import re

import pytest

pytestmark = pytest.mark.core

SAME_EITHER_WAY = {
    "output and last expression": "def f(): return 1\nprint('once', f())\nf() + 1",
    "a closing semicolon": "class A: pass\nA;",
    "await and magics": "import asyncio\nawait asyncio.sleep(0)\n%env NBSAFE_TEST=1\nasync def f(): return 2\nawait f()",
    "order of evaluation": "def d(n):\n    print(n)\n    return lambda f: f\n@d(1)\n@d(2)\ndef f(x=print(3)): pass",
    "an exception": "def f():\n    return 1 / 0\nf()",
    "an exception in a decorator": "@int\ndef f(): pass",
    "an exception in a class body": "class A:\n    x = int('a')",
    "a syntax error": "def f(): pass\ndef g(:",
    "a warning from the compiler": "def f(x=[]): return x is 1",
    "an indented cell": "    def f(): return 1\n    f()",
    "the first line of a function": "@staticmethod\n\ndef f(): pass\nf.__func__.__code__.co_firstlineno",
    "no new names": "def f(): pass\nsorted(n for n in globals() if 'nbsafe' in n.lower())",
    "timeit": "%%timeit -n1 -r1 -q\ndef f(x=[1]): pass",
    "nothing": "",
}


@pytest.mark.parametrize("case", SAME_EITHER_WAY)
def test_a_marked_cell_shows_what_an_unmarked_one_does(warm, case):
    source = SAME_EITHER_WAY[case]
    stand_in = "" if source.startswith("%%") else re.match(" *", source)[0] + "# nbsafe: not marked\n"

    def shown(first_line):
        result = warm.attempt(f"get_ipython().run_cell({first_line + source!r});")
        text = f"{result.stdout}{result.stderr}{result.value}{result.error}{result.traceback}"
        return re.sub(r"In ?\[\d+\]|\d+\.py|nbsafe: (portable|not marked)", "", text)

    if "await" in source:  # which a nested `run_cell` cannot do
        marked, unmarked = warm.attempt(f"%%portable\n{source}"), warm.attempt(source)
        assert (marked.stdout, marked.value) == (unmarked.stdout, unmarked.value) == ("env: NBSAFE_TEST=1\n", "2")
    else:
        assert shown("%%portable\n") == shown(stand_in)


@pytest.mark.parametrize(
    "top",
    [
        "\n\n%%portable\n",
        "# a comment\n%%portable  # why\n",
        "%%time\n%%portable\n",
        "%%portable\n%%time\n",
        "%%portable\n%%capture\n",
        "%%capture\n%%portable\n",
        "%%portable \t\r\n",
        "# nbsafe: portable\n",
    ],
)
def test_the_marker_as_people_type_it(warm, top):
    warm.run(f"{top}if True:\r\n\tdef 長さ(): return {top!r}, '''a\r\n\tb\u2028c'''\r\n")
    assert warm.value("remote(長さ)") == (top, "a\n\tb\u2028c")


def test_run_cell_magic(warm):
    warm.run("get_ipython().run_cell_magic('portable', '', 'def called(): return 4')")
    assert warm.value("remote(called)") == 4
    result = warm.attempt("get_ipython().run_cell_magic('portable', '', '1 / 0'); print('went on')")
    assert result.error.startswith("ZeroDivisionError") and not result.stdout


def test_a_definition_is_portable_as_soon_as_it_has_run(warm):
    result = warm.attempt("%%portable\ndef early(): return 1\nprint(remote(early))\n1 / 0\ndef late(): pass")
    assert (result.stdout, result.error) == ("1\n", "ZeroDivisionError: division by zero")
    assert warm.value("remote(early), 'late' in globals()") == (1, False)


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("%%portable --fast\nran = 1", "--setup"),
        ("%%portable auto\nran = 1", "`%portable`"),
        ("%portable sideways", "auto, auto off, check EXPR, export FILE.py"),
        ("%portable auto maybe", "auto off"),
        ("%portable clean --everything", "--all"),
    ],
)
def test_an_unknown_option_lists_the_right_ones(warm, source, names):
    result = warm.attempt(source)
    assert "UsageError" in result.stderr and names in result.stderr
    assert warm.value("'ran' in globals()") is False


def test_an_unknown_code_in_the_settings_is_refused(warm):
    result = warm.attempt("%config NBSafe.ignore = ['NB999']")
    assert "NB999" in result.stderr + (result.error or "") and "NB101" in result.stderr + (result.error or "")
    warm.run("%config NBSafe.ignore = []")


def test_source_is_found(warm):
    warm.portable(
        "import math\n\nif True:\n    class Shown:\n        def fail(self):\n            raise KeyError  # here"
    )
    warm.portable("def root(x):\n    return math.sqrt(x)  # the body")
    warm.run("import inspect, sys")
    assert warm.value("inspect.getsource(Shown)").strip().startswith("class Shown:")
    assert "# the body" in warm.value("inspect.getsource(root)")
    assert "# the body" in warm.value("str(get_ipython().object_inspect_text('root', 1))")
    assert "# here" in warm.value("str(get_ipython().object_inspect_text('Shown', 1))")
    assert "# the body" in warm.value("remote(inspect.getsource, root)")
    remote_traceback = warm.value("str(_pool.submit(Shown().fail).exception().__cause__)")
    assert "line 7, in fail" in remote_traceback and "# here" in remote_traceback
    text = warm.value("open(sys.modules[root.__module__].__file__, encoding='utf-8').read()")
    assert text.endswith("import math\n\n\ndef root(x):\n    return math.sqrt(x)  # the body\n")


def test_the_module_keeps_its_name_until_the_cell_changes(warm):
    def name_after(*cells):
        for cell in cells:
            warm.portable(cell)
        return warm.value("str(Named.__module__)")

    first = name_after("class Root: pass", "class Named(Root): pass")
    assert re.fullmatch(r"nbsafe\.cells\.named_[0-9a-f]{12}", first)
    assert name_after("class Root: pass", "class Named(Root): pass") == first
    assert name_after("class Root: pass", "class Named(Root): x = 1") != first


def test_the_module_name_behaves_as_a_string(warm):
    warm.portable("class Plain: pass")
    warm.run("import copy, json\nname = Plain.__module__")
    copies = "copy.copy(name), copy.deepcopy(name), json.loads(json.dumps(name))"
    assert warm.value(f"[type(each) is str and each == name for each in ({copies})]") == [True] * 3


def test_auto_mode(fresh):
    fresh.run("%portable auto")
    fresh.run("def inside(): return 1")
    assert "Every cell is portable" in fresh.run("%portable").stdout
    fresh.run("%portable auto off")
    fresh.run("def outside(): return 2")
    assert fresh.value("remote(inside), outside.__module__") == (1, "__main__")


HOOKS = """
def hooks():
    import concurrent.futures.process as cf, copyreg, multiprocessing.pool as mp, multiprocessing.reduction as rd, sys
    shell = get_ipython()
    owners = [cf.ProcessPoolExecutor, mp.Pool, mp.IMapIterator, rd.ForkingPickler, *type(shell.compile).__mro__]
    lists = [sys.meta_path, shell.ast_transformers, shell.input_transformer_manager.cleanup_transforms]
    return (
        [dict(vars(owner)) for owner in owners],
        [[item for item in each if "StoreFinder" not in repr(item)] for each in (*lists, *shell.events.callbacks.values())],
        {name: value for owner in (shell, shell.compile) for name, value in vars(owner).items() if name in ("reset", "cache")},
        object in copyreg.dispatch_table,
        ["portable" in table for table in shell.magics_manager.magics.values()],
    )
"""


def test_unloading_undoes_every_hook_and_reloading_keeps_what_was_portable(start_kernel):
    kernel = start_kernel(load=False)
    kernel.run(HOOKS + "before = hooks()")
    kernel.run("%load_ext nbsafe")
    kernel.portable("UNSET = object()\ndef scaled(x, y=UNSET): return x * SCALE")
    assert kernel.value("hooks() == before") is False
    kernel.run("%reload_ext nbsafe")
    kernel.run("import concurrent.futures as cf, multiprocessing as mp\nSCALE = 3")
    kernel.run("pool = cf.ProcessPoolExecutor(1, mp_context=mp.get_context('spawn'))")
    assert kernel.value("pool.submit(scaled, 2).result()") == 6
    kernel.run("%unload_ext nbsafe")
    assert kernel.value("hooks() == before") is True
    assert "not found" in kernel.attempt("%%portable\npass").stderr
    assert kernel.value("scaled(3), pool.submit(scaled, 3).result()") == (9, 9)


@pytest.mark.core
@pytest.mark.parametrize("blank_lines", [0, 7, 2500])
def test_a_worker_has_the_kernels_line_numbers_however_it_compiles_a_definition(warm, blank_lines):
    """From its text; or from a tree if it is indented, has a kept default, or stands very far down."""
    definitions = [
        "def plain():\n    return sys._getframe().f_lineno",
        "def with_default(start=[0]):\n    return sys._getframe().f_lineno",
        "if True:\n    def indented():\n        return sys._getframe().f_lineno",
        "def lines(): return [plain(), with_default(), indented()]",
    ]
    warm.portable("import sys" + "\n" * (1 + blank_lines) + "\n".join(definitions))
    assert warm.value("remote(lines)") == warm.value("lines()") == [line + blank_lines for line in (4, 6, 9)]
