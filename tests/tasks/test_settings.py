"""The kernel's settings follow a portable task."""

import importlib
import re
import sys
from pathlib import Path

import pytest

from nbsafe.tasks.settings import GROUPS
from tests.libraries.adapters.work import METHODS
from tests.tasks.conftest import WORKERS, with_workers

# For each: an expression that shows the setting, a change, and its undoing.
STANDARD = {
    "filter": (
        "raises(lambda: warnings.warn('rough', RuntimeWarning))",
        "warnings.filterwarnings('error', 'rough', RuntimeWarning)",
        "del warnings.filters[0]",
    ),
    "root level": ("logging.root.level", "logging.root.setLevel(5)", "logging.root.setLevel(30)"),
    "level": (
        "logging.getLogger('a.b').getEffectiveLevel()",
        "logging.getLogger('a').setLevel(15)",
        "logging.getLogger('a').setLevel(0)",
    ),
    "disable": ("logging.root.isEnabledFor(40)", "logging.disable(45)", "logging.disable(0)"),
    "variable": ("os.environ.get('GENOME')", "os.environ['GENOME'] = 'hg38'", "del os.environ['GENOME']"),
    "removal": ("'IPYTHONDIR' in os.environ", "kept = os.environ.pop('IPYTHONDIR')", "os.environ['IPYTHONDIR'] = kept"),
    "recursion": (
        "sys.getrecursionlimit() == 4321",
        "limit = sys.getrecursionlimit(); sys.setrecursionlimit(4321)",
        "sys.setrecursionlimit(limit)",
    ),
    "precision": ("str(decimal.Decimal(1) / 3)", "decimal.getcontext().prec = 5", "decimal.getcontext().prec = 28"),
    "traps": (
        "raises(lambda: decimal.Decimal(1) / 0)",
        "decimal.getcontext().traps[decimal.DivisionByZero] = False",
        "decimal.setcontext(decimal.Context())",
    ),
    "errors": ("raises(lambda: np.exp(-1e4))", "np.seterr(under='raise')", "np.seterr(under='ignore')"),
    "printing": ("str(np.ones(1) / 3)", "np.set_printoptions(precision=2)", "np.set_printoptions(precision=8)"),
    "formatter": (
        "str(np.ones(1))",
        "np.set_printoptions(formatter={'float': lambda x: 'one'}, linewidth=60)",
        "np.set_printoptions(linewidth=75)",
    ),
}
LIBRARIES = {
    "pandas": (
        "str(pandas.Series([1 / 3]))",
        "pandas.options.display.float_format = '{:.1f}'.format",
        "pandas.reset_option('display.float_format')",
    ),
    "sklearn": (
        "sklearn.get_config()['transform_output']",
        "sklearn.set_config(transform_output='pandas')",
        "sklearn.set_config(transform_output='default')",
    ),
    "matplotlib": (
        "list(matplotlib.rcParams['figure.figsize']), list(matplotlib.rcParams['font.serif'])",
        "matplotlib.rcParams['font.serif'].insert(0, 'Georgia'); matplotlib.rc('figure', figsize=(3, 2))",
        "matplotlib.rcParams['font.serif'].pop(0); matplotlib.rcdefaults()",
    ),
    "torch": (
        "str(torch.ones(1).dtype)",
        "torch.set_default_dtype(torch.float64)",
        "torch.set_default_dtype(torch.float32)",
    ),
    "jax": (
        "str(jax.numpy.ones(1).dtype)",
        "jax.config.update('jax_enable_x64', True)",
        "jax.config.update('jax_enable_x64', False)",
    ),
}
HELPERS = """
import decimal, logging, os, sys, warnings
import numpy as np
def raises(action):
    try:
        action()
    except Exception:
        return True
    return False
"""


def follows(kernel, settings):
    """All in one cell, so that only the quick check for a change can notice."""
    views = "".join(f"{name!r}: lambda: ({shown}), " for name, (shown, _, _) in settings.items())
    kernel.portable(f"{HELPERS}\ndef look(name):\n    return {{{views}}}[name]()")
    lines = ["seen = {}"]
    for name, (_, change, undoing) in settings.items():
        compare = f"seen.setdefault({name!r}, []).append((look({name!r}), remote(look, {name!r})))"
        lines += [compare, change, compare, undoing, compare]
    kernel.run("\n".join(lines))
    for name, (before, changed, undone) in kernel.value("seen").items():
        assert before[0] != changed[0], name
        assert [before, changed, undone] == [(before[0],) * 2, (changed[0],) * 2, (before[0],) * 2], name


@pytest.mark.core
def test_a_change_and_its_undoing_reach_warm_workers(anywhere):
    follows(anywhere, STANDARD)


@pytest.mark.slow
@pytest.mark.parametrize("workers", WORKERS)
def test_the_settings_of_large_libraries(kernel, workers):
    with_workers(kernel, workers)
    installed = {library: steps for library, steps in LIBRARIES.items() if importlib.util.find_spec(library)}
    kernel.run("\n".join(f"import {library}" for library in installed))
    follows(kernel, installed)


@pytest.mark.parametrize(
    "name", [name for name, group in GROUPS.items() if group.module not in LIBRARIES.keys() - {"pandas"}]
)
def test_each_group_can_read_its_library(name):
    """Several use a private name, which a new version may move. The test above covers those that are slow to import."""
    group = GROUPS[name](pytest.importorskip(GROUPS[name].module))
    assert group.glance() == group.glance()
    assert group.defaults().keys() & group.read().keys()


def test_the_table_in_the_docs_lists_every_group():
    text = (Path(__file__).parents[2] / "docs" / "tasks.md").read_text(encoding="utf-8")
    rows = dict(re.findall(r"(?m)^\| (.*?) \|.*\| (thread|process) \|$", text))
    assert rows == {name: "thread" if group.per_thread else "process" for name, group in GROUPS.items()}


def test_the_next_cells_tasks_have_the_kernels_setting_whatever_a_task_did_to_it(kernel_with):
    kernel = kernel_with("spawn")
    kernel.portable(
        "import os\ndef swap(new):\n    old, os.environ['STAGE'] = os.environ['STAGE'], new\n    return old"
    )
    kernel.run("os.environ['STAGE'] = 'kernel'")
    assert [kernel.value("remote(swap, 'task')") for _ in range(4)] == ["kernel"] * 4


def test_settings_are_those_of_the_moment_of_the_call(anywhere):
    anywhere.portable("import decimal\ndef digits():\n    time.sleep(0.05)\n    return decimal.getcontext().prec")
    if anywhere.workers == "dask":  # once its event loop has a context, each task's thread gets that same one
        anywhere.run("client.run(eval, '__import__(\"decimal\").getcontext().prec')")
    anywhere.run("""
        waits = []
        for precision in range(3, 8):
            with decimal.localcontext() as context:
                context.prec = precision
                waits.append(start(digits))
    """)
    assert anywhere.value("[wait() for wait in waits]") == [3, 4, 5, 6, 7]


def test_an_unmarked_task_has_the_workers_own_settings(anywhere):
    anywhere.portable("import decimal\ndef look(_):\n    return decimal.getcontext().prec, os.environ.get('MODE')")
    anywhere.run("""
        probe = "__import__('decimal').getcontext().prec, __import__('os').environ.get('MODE')"
        decimal.getcontext().prec, os.environ["MODE"] = 7, "fast"
        seen = each(look, range(12)), each(eval, [probe] * 12)
        decimal.getcontext().prec = 28
        del os.environ["MODE"]
    """)
    assert anywhere.value("[set(each) for each in seen]") == [{(7, "fast")}, {(28, None)}]


def test_code_that_is_run_on_a_dask_worker_has_the_workers_own_settings(kernel_with):
    kernel = kernel_with("dask")
    kernel.portable("def mode():\n    return os.environ.get('MODE')")
    kernel.run("""
        os.environ["MODE"] = "fast"
        seen = remote(mode), *client.run(os.getenv, "MODE").values(), remote(mode)
        del os.environ["MODE"]
    """)
    assert kernel.value("seen") == ("fast", None, "fast")


def test_thread_limits_stay(anywhere):
    anywhere.portable("def limit():\n    return [os.environ.get(name + '_NUM_THREADS') for name in ['OMP', 'MKL']]")
    anywhere.run("""
        first = dict(os.environ)
        wait = start(limit)
        before = wait()
        os.environ["MKL_NUM_THREADS"] = "17"
    """)
    # joblib starts new workers for a new limit, as it does without nbsafe.
    assert anywhere.workers == "joblib" or anywhere.value("remote(limit) == before")
    anywhere.run("os.environ.clear(); os.environ.update(first)")


def test_a_filter_matches_a_category_without_importing_its_module(kernel_with):
    kernel = kernel_with("spawn")
    (kernel.folder / "solver.py").write_text("class Stalled(UserWarning): pass\nclass Stuck(Stalled): pass\n", "utf-8")
    kernel.portable("""
        import sys, warnings
        class Rough(UserWarning): pass
        def attempt(name):
            if name is None:
                return "solver" in sys.modules
            try:
                warnings.warn("x", Rough if name == "Rough" else getattr(__import__("solver"), name))
            except UserWarning as error:
                return type(error).__name__
    """)
    kernel.run("""
        from solver import Stalled
        with warnings.catch_warnings():
            warnings.simplefilter("error", Stalled)
            warnings.simplefilter("error", Rough)
            seen = [remote(attempt, name) for name in (None, "Stuck", "Rough")]
    """)
    assert kernel.value("seen") == [False, "Stuck", "Rough"]


def test_loading_a_task_sees_the_environment_but_not_an_error_filter(kernel_with):
    kernel = kernel_with("spawn")
    source = "import os, warnings\nwarnings.warn('old', FutureWarning)\nROOT = os.environ.get('DATA_ROOT')\n"
    (kernel.folder / "paths.py").write_text(source, "utf-8")
    kernel.run("os.environ['DATA_ROOT'] = 'here'\nimport paths, warnings")
    kernel.portable("def nothing(_): pass\ndef root(_):\n    return paths.ROOT")
    kernel.run("""
        with warnings.catch_warnings():
            warnings.simplefilter("error", FutureWarning)
            each(nothing, range(12))
            seen = each(root, range(12))
        del os.environ["DATA_ROOT"]
    """)
    assert kernel.value("seen") == ["here"] * 12


def test_an_error_filter_spares_an_import_that_the_kernel_made_before_it(anywhere):
    (anywhere.folder / "ancient.py").write_text(
        "import warnings\ndef old(): warnings.warn('old', FutureWarning)\nold()\n", "utf-8"
    )
    anywhere.run("import importlib; importlib.invalidate_caches(); import ancient")
    anywhere.portable(f"""{HELPERS}
def attempt():
    import importlib
    importlib.invalidate_caches()
    return raises(lambda: __import__("ancient")), raises(lambda: __import__("ancient").old())
""")
    anywhere.run("""
        with warnings.catch_warnings():
            warnings.simplefilter("error", FutureWarning)
            seen = attempt(), remote(attempt)
    """)
    assert anywhere.value("seen") == ((False, True),) * 2


@pytest.mark.slow
def test_scikit_learn_can_pass_a_tasks_error_filter_on(kernel):
    """It copies the filters, field by field, into each of its own jobs."""
    pytest.importorskip("sklearn")
    with_workers(kernel, "spawn")
    kernel.portable(f"""{HELPERS}
from sklearn.utils.parallel import Parallel, delayed
def nested():
    return Parallel(2, backend="threading")([delayed(raises)(lambda: warnings.warn("x", FutureWarning))])
""")
    for category in ("FutureWarning", "(FutureWarning, BytesWarning)"):
        kernel.run(f"warnings.simplefilter('error', {category})")
        assert kernel.value("remote(nested)") == [True]


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["spawn", "joblib", "dask"])
def test_a_theme_whose_colormap_its_own_package_registers(kernel, workers):
    """The task draws as the kernel does, and may then import that package."""
    pytest.importorskip("seaborn")
    source = "import matplotlib as mpl\nmpl.colormaps.register(mpl.colors.ListedColormap(['r', 'c']), name='sea')\n"
    (kernel.folder / "ocean.py").write_text(source, "utf-8")
    with_workers(kernel, workers)
    kernel.portable("""
        import hashlib, matplotlib.figure
        def picture(package=None):
            figure = matplotlib.figure.Figure()
            axes = figure.subplots()
            axes.imshow([[0, 1], [2, 3]])
            axes.plot([0, 1], "b")
            figure.savefig(f"{os.getpid()}.rgba")
            __import__(package or "os")
            with open(f"{os.getpid()}.rgba", "rb") as file:
                return hashlib.sha256(file.read()).hexdigest()
    """)
    plain = kernel.value("picture()")
    kernel.run("import seaborn; seaborn.set_theme()")
    assert kernel.value("remote(picture, 'seaborn')") == kernel.value("picture()") != plain
    kernel.run("import ocean; matplotlib.rc('image', cmap='sea')")
    assert kernel.value("remote(picture, 'ocean')") == kernel.value("picture()")


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_the_default_colormap_follows_new_colours_under_its_name(kernel, method):
    pytest.importorskip("matplotlib")
    kernel.portable(
        "import matplotlib as mpl\ndef lowest(): return mpl.colormaps[mpl.rcParams['image.cmap']].colors[0]"
    )
    register = "mpl.colormaps.register(mpl.colors.ListedColormap([{!r}, 'k']), name='mine', force=True)"
    kernel.run(register.format("r") + "; mpl.rc('image', cmap='mine')")
    kernel.run(f"import multiprocessing; pool = multiprocessing.get_context({method!r}).Pool(1)")
    for colour in "rgb":
        kernel.run(register.format(colour))
        assert kernel.value("pool.apply(lowest)") == colour


@pytest.mark.parametrize("method", METHODS)
def test_an_initializers_settings_stay_until_the_kernel_changes_them(kernel_with, method):
    kernel = kernel_with("spawn")
    kernel.portable("""
        import decimal, warnings
        def prepare():
            decimal.getcontext().prec, os.environ["DEVICE"] = 10, "worker"
            warnings.simplefilter("ignore", BytesWarning)
        def look():
            try:
                warnings.warn("x", BytesWarning)
                outcome = "passed"
            except BytesWarning:
                outcome = "raised"
            return decimal.getcontext().prec, decimal.getcontext().Emax, os.environ["DEVICE"], outcome
    """)
    kernel.run(f"""
        with decimal.localcontext() as context, warnings.catch_warnings():
            context.prec = 50
            context.Emax, os.environ["DEVICE"] = 500, "kernel"
            warnings.filterwarnings("error", "x", BytesWarning)
            with multiprocessing.get_context({method!r}).Pool(1, prepare) as prepared:
                seen = [prepared.apply(look)]
                context.prec, os.environ["DEVICE"] = 28, "later"
                warnings.filterwarnings("error", "x|y", BytesWarning)
                seen.append(prepared.apply(look))
        del os.environ["DEVICE"]
    """)
    assert kernel.value("seen") == [(10, 500, "worker", "passed"), (28, 500, "later", "raised")]


@pytest.mark.parametrize("method", METHODS)
def test_undoing_what_workers_inherited(kernel_with, method):
    kernel = kernel_with("spawn")
    kernel.portable("import decimal\ndef look():\n    return decimal.getcontext().prec, os.environ.get('STAGE')")
    kernel.run(f"""
        with decimal.localcontext() as context:
            context.prec, os.environ["STAGE"] = 9, "early"
            early = multiprocessing.get_context({method!r}).Pool(1)
            del os.environ["STAGE"]
        with early:
            seen = early.apply(look)
    """)
    assert kernel.value("seen") == (28, None)


def test_a_set_up_cells_settings_stay_until_the_kernel_changes_them(kernel):
    with_workers(kernel, "spawn")
    kernel.run("%%portable --setup\nimport os\nos.environ['SCRATCH'] = str(os.getpid())")
    kernel.portable("def look(_):\n    return os.environ['SCRATCH'].replace(str(os.getpid()), 'own')")
    assert kernel.value("set(each(look, range(12)))") == {"own"}
    kernel.run("os.environ['SCRATCH'] = 'shared'")
    assert kernel.value("set(each(look, range(12)))") == {"shared"}
    kernel.run("pool = multiprocessing.get_context('spawn').Pool(1)")  # it runs the cell after the kernel's change
    assert kernel.value("remote(look, 0)") == "shared"


def test_a_setting_that_cannot_be_pickled_is_named(kernel_with):
    kernel = kernel_with("spawn")
    kernel.portable("import numpy as np\ndef look():\n    return np.geterr()['over']")
    result = kernel.attempt("""
        import threading
        with np.errstate(over="ignore", call=threading.Lock().acquire):
            print(remote(look))
    """)
    assert result.stdout == "ignore\n"
    assert [(each["code"], each["path"]) for each in result.warnings] == [("NB306", "call")]


def test_a_portable_function_can_be_a_setting(kernel_with):
    kernel = kernel_with("spawn")
    kernel.portable("""
        import numpy as np
        UNIT = "m"
        def with_unit(x):
            return f"{x:.0f}{UNIT}"
        def look():
            return str(np.ones(1))
    """)
    result = kernel.run("""
        with np.printoptions(formatter={"float": with_unit}):
            print(remote(look))
    """)
    assert (result.stdout, result.diagnostics) == ("[1m]\n", [])


def test_settings_are_in_no_saved_file_and_no_dask_key(kernel_with):
    kernel = kernel_with("dask")
    kernel.portable("def token():\n    return os.environ.get('TOKEN')")
    kernel.run("""
        import pathlib, pickle
        first = client.submit(token)
        key, saved = first.key, pickle.dumps(token)
        first.result()
        os.environ["TOKEN"] = "hunter2"
        same = client.submit(token).key == key, pickle.dumps(token) == saved
        held = client.submit(token, pure=False)
        seen = held.result()
        client.dump_cluster_state("dump", format="yaml")
        del os.environ["TOKEN"]
    """)
    assert kernel.value("same, seen") == ((True, True), "hunter2")
    files = [path for path in kernel.folder.rglob("*") if path.is_file() and "ipython" not in path.parts]
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []


def test_the_environment_does_not_go_to_a_cluster_that_may_be_elsewhere(kernel_with):
    kernel = kernel_with("dask")
    kernel.portable("""
        import decimal
        def look():
            print("here")
            return decimal.getcontext().prec, dict(os.environ).get("SECRET")
    """)
    result = kernel.run("""
        os.environ["SECRET"] = "hunter2"
        with distributed.Client(client.scheduler.address, set_as_default=False) as visitor:
            with decimal.localcontext() as context:
                context.prec = 6
                seen = visitor.submit(look, pure=False).result()
        del os.environ["SECRET"]
    """)
    assert (kernel.value("seen"), result.stdout) == ((6, None), "here\n")


@pytest.mark.parametrize("scheduler", ["client", pytest.param("'processes'", marks=pytest.mark.slow)])
def test_settings_follow_a_dask_graph(kernel_with, scheduler):
    kernel = kernel_with("dask")
    kernel.portable("import decimal\ndef third(x):\n    print('at', x)\n    return str(decimal.Decimal(x) / 3)")
    result = kernel.run(f"""
        import dask, dask.bag
        with decimal.localcontext() as context, dask.config.set(scheduler={scheduler}, num_workers=1):
            context.prec = 2
            seen = dask.delayed(third)(1).compute(), dask.bag.from_sequence([2]).map(third).compute()
    """)
    assert (kernel.value("seen"), result.stdout) == (("0.33", ["0.67"]), "at 1\nat 2\n")


@pytest.mark.parametrize(
    ("change", "groups"),
    [
        ("os.environ['PHASE'] = 'b'", ["environment variables"]),
        ("warnings.simplefilter('error', UserWarning)", ["warning filters"]),
        ("warnings.simplefilter('ignore', UserWarning); logging.getLogger('newly').setLevel(20)", []),
        ("decimal.getcontext().prec = 3", []),
    ],
)
def test_tasks_that_overlap_on_one_worker(kernel_with, change, groups):
    kernel = kernel_with("dask")
    kernel.portable("""
        import decimal, warnings
        def hold(started, release):
            started.set()
            release.wait(60)
            return os.environ["PHASE"], decimal.getcontext().prec
    """)
    result = kernel.attempt(f"""
        os.environ["PHASE"] = "a"
        started, release = distributed.Event(), distributed.Event()
        with warnings.catch_warnings(), decimal.localcontext():
            wait = start(hold, started, release)
            started.wait(60)
            {change}
            remote(hold, started, started)
        release.set()
        print(wait())
        del os.environ["PHASE"]
    """)
    assert result.stdout == "('a', 28)\n"
    assert [(each["code"], each["path"]) for each in result.warnings] == [("NB309", group) for group in groups]


def test_a_variable_that_a_remote_cluster_lacks_is_named(kernel_with):
    kernel = kernel_with("dask")
    kernel.portable("def region():\n    return os.environ.get('REGION')")
    kernel.run("visitor = distributed.Client(client.scheduler.address, set_as_default=False)")
    result = kernel.attempt("os.environ['REGION'] = 'north'; visitor.submit(region, pure=False).result() is None")
    assert (result.value, [each["code"] for each in result.warnings]) == ("True", ["NB306"])
    kernel.run("visitor.close(); del os.environ['REGION']")


def test_async_tasks_and_actors(kernel_with):
    kernel = kernel_with("dask")
    kernel.portable("""
        import asyncio, decimal
        ENDING = ''
        def third(word):
            print(word)
            return str(decimal.Decimal(1) / 3), os.environ.get("PHASE")
        async def later(word):
            await asyncio.sleep(0.01)
            return third(word.lower())
        class Counter:
            def now(self, word):
                return third(word + ENDING)
            async def later(self, word):
                return await later(word)
    """)
    result = kernel.run("""
        actor = client.submit(Counter, actor=True).result()
        os.environ["PHASE"] = "two"
        with decimal.localcontext() as context:
            context.prec = 2
            seen = [remote(later, "task"), actor.now("thread").result(), actor.later(word="loop").result()]
        del os.environ["PHASE"]
        ENDING = "wards"
        seen.append(actor.now("after").result())
        remote(third, "end")
    """)
    assert kernel.value("seen") == [("0.33", "two")] * 3 + [("0." + "3" * 28, None)]
    assert result.stdout.split() == ["task", "thread", "loop", "afterwards", "end"]
    assert "AttributeError" in kernel.attempt("del actor; remote(later, 5)").error
    assert "AttributeError" in kernel.attempt("%portable debug").error


def test_a_logger_with_a_class_of_its_own(kernel_with):
    """As Astropy makes its own."""
    kernel = kernel_with("spawn")
    (kernel.folder / "starry.py").write_text(
        "import logging\nclass Log(logging.Logger): pass\nlogging.setLoggerClass(Log)\n"
        "log = logging.getLogger('starry')\nlogging.setLoggerClass(logging.Logger)\n"
        "assert type(log) is Log\nlog.setLevel(20)",
        encoding="utf-8",
    )
    kernel.portable("def level():\n    return __import__('starry').log.level")
    kernel.run("import starry; starry.log.setLevel(5)")
    assert kernel.value("remote(level)") == 5
    kernel.run("starry.log.setLevel(20)")
    assert kernel.value("remote(level)") == 20
    kernel.portable("from starry import log\ndef kind():\n    return type(log).__name__")
    kernel.run("with multiprocessing.get_context('spawn').Pool(1) as fresh: found = fresh.apply(kind)")
    assert kernel.value("found") == "Log"


def test_what_a_task_sets_lasts_for_its_cell_and_then_gives_way_to_the_kernels_value(kernel):
    kernel.portable("""
        import multiprocessing, os
        def genome(item):
            if item == 0:
                os.environ["GENOME"] = "hg19"
            return os.environ["GENOME"]
    """)
    kernel.run("os.environ['GENOME'] = 'hg38'\npool = multiprocessing.get_context('spawn').Pool(1)")
    assert kernel.value("pool.map(genome, [1, 0, 1, 1], 1)") == ["hg38", "hg19", "hg19", "hg19"]  # as a serial loop
    assert kernel.value("pool.apply(genome, [1])") == "hg38"


@pytest.mark.parametrize("formatter", ["rounded", "lambda x: f'{x:.{DIGITS}f}'", "Rounder()"])
def test_a_setting_that_holds_a_function_follows_its_globals_within_a_cell(anywhere, formatter):
    anywhere.portable("""
        import numpy as np
        def rounded(x): return f"{x:.{DIGITS}f}"
        class Rounder:
            def __call__(self, x): return rounded(x)
        def show(): return str(np.ones(1) / 3)
    """)
    anywhere.run(f"""
        seen = []
        with np.printoptions(formatter={{"float": {formatter}}}):
            for DIGITS in (1, 2, 3):
                seen.append(remote(show))
    """)
    assert anywhere.value("seen") == ["[0.3]", "[0.33]", "[0.333]"]


@pytest.mark.core
@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")
@pytest.mark.parametrize("workers", ["spawn", "fork"])
def test_filters_follow_where_they_are_in_a_context_variable(start_kernel, workers):
    """That is the default in free-threaded Python. A forked worker inherits the context that it was forked in."""
    kernel = start_kernel(PYTHON_CONTEXT_AWARE_WARNINGS="1")
    kernel.run("import warnings\nblock = warnings.catch_warnings()\nblock.__enter__()")
    with_workers(kernel, workers).portable("def rough():\n    warnings.warn('rough fit')")
    result = kernel.attempt("with warnings.catch_warnings(action='error'):\n    remote(rough)")
    assert result.error == "UserWarning: rough fit"
    assert "rough fit" in kernel.run("remote(rough)").stderr
