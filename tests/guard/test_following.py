"""Following a diagnostic's help to the letter gives the serial result, at once and after a restart.

The steps are read out of the help itself, so a test fails if the help names a wrong line or leaves one out.
"""

import ast
import importlib.util
import multiprocessing
import re
import textwrap

import pytest

pytestmark = pytest.mark.slow
needs_fork = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")

LOAD = "%load_ext nbsafe"
IMPORTS = """
import ctypes, ctypes.util, multiprocessing, random, sqlite3
from contextlib import closing
from pathlib import Path
import numpy as np
from joblib import Parallel, delayed
spawn = multiprocessing.get_context("spawn")
"""
IN_JOBLIB = "got = Parallel(n_jobs=2)(delayed(task)(x) for x in range(4))"
IN_POOL = "with spawn.Pool(2) as pool:\n    got = pool.map(task, range(4))"
IN_FORK = "with multiprocessing.get_context('fork').Pool(2) as pool:\n    got = pool.map(task, range(4))"


class Cell:
    def __init__(self, source):
        self.source = textwrap.dedent(source).strip()

    @property
    def lines(self):
        return self.source.split("\n")

    def insert(self, line, text):
        """Below this line, which counts from 1."""
        self.source = "\n".join([*self.lines[:line], text, *self.lines[line:]])

    def remove(self, line):
        removed = self.lines[line - 1]
        self.source = "\n".join(self.lines[: line - 1] + self.lines[line:])
        return removed


class Reader:
    """A user who has run a notebook, got a warning from its last cell, and edits and runs what the help says."""

    def __init__(self, start_kernel, code, cells, first=(LOAD, IMPORTS)):
        self._start_kernel = start_kernel
        self.cells = [Cell(source) for source in (*first, *cells)]
        self.by_count = dict(enumerate(self.cells, 1))
        self.kernel = start_kernel(load=False)
        for cell in self.cells[:-1]:
            self.run(cell)
        result = self.kernel.attempt(self.cells[-1].source)
        [self.diagnostic] = {each["help"]: each for each in result.diagnostics if each["code"] == code}.values()
        self.help = self.diagnostic["help"]

    def run(self, cell):
        self.kernel.run(cell.source, cell_id=str(id(cell)))

    def step(self, pattern):
        match = re.search(pattern, self.help, re.DOTALL)
        assert match, f"the help does not say {pattern!r}: {self.help}"
        return match

    def block(self):
        return self.step("```\n(.*?)\n```")[1]

    def add_cell(self, below, source):
        self.cells.insert(self.cells.index(below) + 1, cell := Cell(source))
        self.run(cell)

    def edit_function(self, name, first_lines="", parameter=None):
        """Edits it in its cell, and runs only its own lines again."""
        cell = next(cell for cell in self.cells if f"def {name}(" in cell.source)
        line = next(number for number, text in enumerate(cell.lines, 1) if text.startswith(f"def {name}("))
        if first_lines:
            cell.insert(line, textwrap.indent(first_lines, "    "))
        if parameter:
            cell.source = re.sub(rf"(def {name}\(.*)\):", rf"\1, {parameter}):", cell.source)
        marker = "%%portable\n" if cell.source.startswith("%%portable") else ""
        tree = ast.parse(cell.source.removeprefix(marker))
        self.kernel.run(marker + ast.unparse(next(each for each in tree.body if getattr(each, "name", "") == name)))

    def make_portable(self):
        self.kernel.run(self.step(r"run `(%portable add .*?)`")[1])
        self.mark(self.step(r"put `%%portable` at the top of (.*?)\)")[1])

    def mark(self, cells):
        for count in re.findall(r"In \[(\d+)\]", cells):
            self.by_count[int(count)].insert(0, "%%portable")

    def commit_first(self):
        line, count, number = self.step(
            r"^first run `(.*?)`, and add that line below In \[(\d+)\], line (\d+)"
        ).groups()
        self.kernel.run(line)
        self.by_count[int(count)].insert(int(number), line)

    def open_in_task(self):
        self.edit_function(self.step(r"open it inside the task: begin `(\w+)` with\n```")[1], self.block())

    def open_in_setup_cell(self):
        count = self.step(
            r"copy only those lines to a new cell that starts with `%%portable --setup`.*?below In \[(\d+)"
        )
        self.add_cell(self.by_count[int(count[1])], f"%%portable --setup\n{self.block()}")
        if "; also run" in self.help:
            self.make_portable()

    def replace(self, advice, old, new):
        """For help that is prose. The edited cell is run again, unless it is the call."""
        self.step(re.escape(advice))
        [cell] = [cell for cell in self.cells if old in cell.source]
        cell.source = cell.source.replace(old, new)
        if cell is not self.cells[-1]:
            self.run(cell)

    def gets(self, expected, expression="got"):
        self.run(self.cells[-1])
        assert self.kernel.value(expression) == expected
        self.kernel.close()
        self.kernel = self._start_kernel(load=False)
        for cell in self.cells:
            self.run(cell)
        assert self.kernel.value(expression) == expected


@pytest.fixture
def warned(start_kernel):
    return lambda code, *cells, **options: Reader(start_kernel, code, cells, **options)


SEVERAL_THINGS = "data = np.arange(4.0)\ndata *= 2\ndef task(x):\n    return float(data[x])\nprint(task(1))"
EVENS = [0, 2, 4, 6]


def test_nb101(warned):
    reader = warned("NB101", SEVERAL_THINGS, IN_POOL)
    reader.make_portable()
    reader.gets(EVENS)


def test_nb101_in_the_cell_that_loads_nbsafe(warned):
    reader = warned("NB101", f"{LOAD}\n{IMPORTS}\n{SEVERAL_THINGS}\n{IN_POOL}", first=["pass"])
    line, cells = reader.step(r"move `(.*?)` to a first cell of its own, and begin what is left of (.*?) with").groups()
    assert reader.diagnostic["fix"]["mark"] == []
    reader.cells.insert(0, Cell(reader.by_count[2].remove(reader.by_count[2].lines.index(line) + 1)))
    reader.mark(cells)
    reader.gets(EVENS)


def test_nb102_for_a_lambda_that_a_function_returns(warned):
    maker = "FACTOR = 1\nFACTOR += 1\ndef scaler(by):\n    return lambda x: by * x"
    reader = warned("NB102", maker, IN_POOL.replace("task", "scaler(FACTOR)"))
    reader.make_portable()
    reader.gets(EVENS)


C_LIBRARY = """
NAME = ctypes.util.find_library("m") or "msvcrt"
LIBM = ctypes.CDLL(NAME)
LIBM.fabs.argtypes = [ctypes.c_double]; print("declared")
fabs = LIBM.fabs
fabs.restype = ctypes.c_double
def task(x):
    return LIBM.fabs(-2 * x)
"""
TABLE = """
conn = sqlite3.connect("runs.db")
conn.row_factory = sqlite3.Row
conn.create_function("twice", 1, lambda n: 2 * n)
cur = conn.cursor()
cur.executescript("drop table if exists runs; create table runs (n)")
cur.executemany("insert into runs values (?)", [(n,) for n in range(4)])
def task(x):
    return cur.execute("select twice(n) as even from runs where n = ?", (x,)).fetchone()["even"]
"""
DECLARED_INDIRECTLY = """
LIBM = ctypes.CDLL(ctypes.util.find_library("m") or "msvcrt")
for name in ["fabs"]:
    function = getattr(LIBM, name)
    function.restype = ctypes.c_double
def declare(library, name):
    getattr(library, name).argtypes = [ctypes.c_double]
declare(LIBM, "fabs")
def task(x):
    return LIBM.fabs(-2 * x)
"""
THROUGH_A_CURSOR = """
conn = sqlite3.connect("cased.db")
cur = conn.cursor()
cur.execute("PRAGMA case_sensitive_like = ON")
def task(x):
    return conn.execute("select (2 - ('a' like 'A')) * ?", (x,)).fetchone()[0]
"""
IN_A_BLOCK = """
with sqlite3.connect("block.db") as conn:
    conn.row_factory = sqlite3.Row
    conn.execute("create table if not exists runs as select 2 as n")
def task(x):
    return x * conn.execute("select n from runs").fetchone()["n"]
"""


@pytest.mark.parametrize("way", ["open_in_task", "open_in_setup_cell"])
@pytest.mark.parametrize(
    "cell",
    [C_LIBRARY, f"%%portable{C_LIBRARY}", f"%%portable{DECLARED_INDIRECTLY}", TABLE, THROUGH_A_CURSOR, IN_A_BLOCK],
    ids=["ctypes", "marked", "loop and helper", "cursor", "pragma", "with"],
)
def test_nb103_for_what_each_worker_must_open(warned, cell, way):
    reader = warned("NB103", cell, IN_JOBLIB)
    assert reader.help.index("inside the task") < reader.help.index("--setup")
    if cell is TABLE:
        reader.commit_first()
    getattr(reader, way)()
    reader.gets(EVENS)


def test_nb103_for_a_connection_that_is_open_around_the_call(warned):
    task = "def task(x):\n    return conn.execute('select 2 * ?', (x,)).fetchone()[0]"
    reader = warned("NB103", task, f"with closing(sqlite3.connect('around.db')) as conn:\n    {IN_JOBLIB}")
    assert "--setup" not in reader.help  # the `with` would bind the name again after it
    reader.open_in_task()
    reader.gets(EVENS)


@pytest.mark.skipif(importlib.util.find_spec("loguru") is None, reason="needs loguru")
def test_nb103_for_an_imported_logger_with_a_file(warned):
    cell = """%%portable
from loguru import logger
logger.add('sweep.log', format='{message}')
def task(x):
    logger.info("{}", x)
"""
    reader = warned("NB103", cell, f"Path('sweep.log').write_text('')\n{IN_POOL}")
    reader.step("^move only these lines to a new cell that starts with `%%portable --setup`")
    for line in reader.block().split("\n"):
        reader.by_count[3].remove(reader.by_count[3].lines.index(line) + 1)
    reader.add_cell(reader.by_count[2], f"%%portable --setup\n{reader.block()}")
    reader.gets(list("0123"), "sorted(Path('sweep.log').read_text().split())")


@pytest.mark.parametrize("lock", ["total.get_lock()", "lock"])
def test_nb103_for_a_shared_value(warned, lock):
    task = f"def task(x):\n    with {lock}:\n        total.value += x"
    cell = f"%%portable\ntotal, lock = spawn.Value('i', 0), spawn.Lock()\n{task}"
    reader = warned("NB103", cell, IN_POOL)
    reader.add_cell(reader.by_count[3], f"%%portable\n{reader.block()}")
    reader.replace("make the pool with", "Pool(2)", f"Pool(2, {reader.step('make the pool with `(.*?)`')[1]})")
    reader.gets(6, "total.value")


@needs_fork
def test_nb104(warned):
    model = "class Model:\n    def __call__(self, x):\n        return 2 * x"
    reader = warned("NB104", f"{model}\nprint('made')\ntask = Model()", model, IN_FORK)
    count, line = map(int, reader.step(r"by running only In \[(\d+)\], line (\d+)").groups())
    reader.add_cell(reader.cells[-2], reader.by_count[count].lines[line - 1])
    reader.gets(EVENS)


@needs_fork
def test_nb105(warned):
    cell = """
        class Scaler:
            def __init__(self):
                self.inner = 2
            def __call__(self, x):
                return self.real * x
            def __getattr__(self, name):
                return getattr(self.inner, name)
        task = Scaler()
    """
    reader = warned("NB105", cell, IN_FORK)
    first_line = reader.step("about `Scaler.__getattr__`, begin it with `(.*?)`")[1]
    reader.replace("begin", "return getattr", f"{first_line}\n        return getattr")
    reader.gets(EVENS)


def test_nb201(warned):
    reader = warned("NB201", "STEP = 2\ndef task(x):\n    yield STEP * x", IN_JOBLIB)
    reader.replace("turn the generator into a `list`", "delayed(task)", "delayed(lambda x: list(task(x)))")
    reader.gets([[each] for each in EVENS])


@needs_fork
def test_nb202(warned):
    cell = """
        LIMIT = 2
        class TooLarge(Exception):
            def __init__(self, value, limit):
                super().__init__(f"{value} > {limit}")
        def task(x):
            if x > LIMIT:
                raise TooLarge(x, LIMIT)
    """
    reader = warned("NB202", cell, f"try:\n{textwrap.indent(IN_FORK, '    ')}\nexcept TooLarge as e:\n    got = str(e)")
    reader.make_portable()
    reader.gets("3 > 2")


@needs_fork
def test_nb301(warned):
    pool = "pool = multiprocessing.get_context('fork').Pool(2)"
    reader = warned("NB301", SEVERAL_THINGS, pool, "data += 1", "got = pool.map(task, range(4))")
    reader.make_portable()
    reader.gets([1, 3, 5, 7])


def test_nb302(warned):
    write = "Path('doses.py').write_text('def task(x):\\n    return {} * x')\n"
    reader = warned("NB302", write.format(100) + "import doses", write.format(2), IN_POOL.replace("task", "doses.task"))
    reader.add_cell(reader.cells[-2], reader.step("run `(.*?)`")[1])
    reader.gets(EVENS)


def test_nb303(warned):
    cell = "Path('rates.py').write_text('RATE = 1')\nimport rates\nrates.RATE = 2\nprint('set')"
    reader = warned("NB303", cell, "def task(x):\n    return rates.RATE * x", IN_JOBLIB)
    reader.step("^move only that line, with its `import`, to a new cell that starts with `%%portable --setup`")
    [place] = reader.diagnostic["defined_in"]
    cell = reader.by_count[place["execution_count"]]
    reader.add_cell(cell, f"%%portable --setup\nimport rates\n{cell.remove(place['line'])}")
    reader.make_portable()
    reader.gets(EVENS)


@pytest.mark.skipif(importlib.util.find_spec("numba") is None, reason="needs numba")
@pytest.mark.parametrize("marker", ["", "%%portable\n"], ids=["unmarked", "portable"])
def test_nb304(warned, marker):
    functions = "@njit\ndef scaled(x):\n    return GAIN * x\n@njit\ndef task(x):\n    return scaled(x)"
    reader = warned("NB304", f"{marker}from numba import njit\nGAIN = 1\n{functions}\ntask(1)", "GAIN = 2", IN_JOBLIB)
    spans = [map(int, span) for span in re.findall(r"\(In \[(\d+)\], lines (\d+) to (\d+)\)", reader.help)]
    lines = [line for count, first, last in spans for line in reader.by_count[count].lines[first - 1 : last]]
    assert ("a new `%%portable` cell" in reader.help) == bool(marker)
    reader.add_cell(reader.cells[-2], marker + "\n".join(lines))
    reader.gets((EVENS, 2), "got, task(1)")


def test_nb305(warned):
    cell = "step = 0\ndef prepare(n):\n    global step\n    step = n\ndef task(x):\n    return step * x"
    call = """
        from joblib.externals import loky
        with loky.ProcessPoolExecutor(2, initializer=prepare, initargs=(2,)) as pool:
            got = list(pool.map(task, range(4)))
    """
    reader = warned("NB305", cell, call)
    reader.make_portable()
    reader.gets(EVENS)


def test_nb306(warned):
    cell = (
        "import decimal\ndecimal.getcontext().prec = 1\ndef task(x):\n    return int(decimal.Decimal('2.01') * x * 100)"
    )
    reader = warned("NB306", cell, IN_JOBLIB)
    reader.make_portable()
    reader.gets([0, 200, 400, 600])


def test_nb307(warned):
    library = "import threading; kept = threading.local(); register = lambda task: setattr(kept, 'task', task)"
    cell = """
        %%portable
        import hidden
        def double(x): return 2 * x
        hidden.register(double)
        def task(x): return hidden.kept.task(x)
    """
    reader = warned("NB307", f"Path('hidden.py').write_text({library!r})", cell)
    reader.step("move this call, and only this call, to a new cell that starts with `%%portable --setup`")
    reader.add_cell(reader.cells[-1], f"%%portable --setup\n{reader.cells[-1].remove(4)}")
    reader.cells.append(Cell(IN_POOL))
    reader.gets(EVENS)


@pytest.mark.skipif(importlib.util.find_spec("distributed") is None, reason="needs distributed")
def test_nb309(warned):
    cluster = """
        from distributed import Client
        client = Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None)
    """
    cell = """
        %%portable
        import time
        state = {}
        class Trial:
            def run(self, x):
                state["x"] = x
                time.sleep(0.3)
                return 2 * state["x"]
    """
    reader = warned("NB309", cluster, cell, "got = client.gather(client.map(Trial().run, range(4), pure=False))")
    reader.replace("start with `threads_per_worker=1`", "threads_per_worker=2", "threads_per_worker=1")
    reader.gets(EVENS)


@pytest.mark.parametrize(
    ("made", "draw", "call"),
    [
        ("rng = np.random.default_rng()", "rng.random()", IN_JOBLIB),
        ("rng = np.random.default_rng()", "rng.random()", IN_POOL),
        ("rng = np.random.default_rng()", "rng.random()", IN_JOBLIB.replace("range(4)", "zip(range(4))")),
        ("rng = np.random.RandomState()", "rng.rand()", IN_POOL),
        ("rng = random.Random()", "rng.random()", IN_JOBLIB),
        pytest.param("np.random.seed(0)", "np.random.rand()", IN_FORK, marks=needs_fork),
    ],
)
def test_nb310(warned, made, draw, call):
    reader = warned("NB310", f"%%portable\n{made}\ndef task(x):\n    return {draw}", call)
    first_line = re.search("begin it with `(.*?)`", reader.help)
    reader.edit_function("task", first_line[1] if first_line else "", reader.step(r"have `task` take `(\w+)`")[1])
    *first, last = reader.block().split("\n")
    reader.replace("call it as", call.partition("got = ")[2], last)
    reader.cells[-1].insert(0, "\n".join(first))
    reader.gets(4, "len(set(got))")


@needs_fork
@pytest.mark.skipif(importlib.util.find_spec("numba") is None, reason="needs numba")
def test_nb311_for_numbas_openmp(warned, start_kernel):
    layer = "import numba\nnumba.config.THREADING_LAYER = 'omp'\n"
    if start_kernel().attempt(f"{layer}numba.get_num_threads()").error:
        pytest.skip("needs numba's OpenMP layer")
    cell = f"""%%portable
{layer}
@numba.njit(parallel=True)
def task(x):
    total = 0
    for _ in numba.prange(2):
        total += x
    return total
task(1)
"""
    reader = warned("NB311", cell, IN_FORK)
    reader.replace('from `multiprocessing.get_context("spawn")`', "'fork'", "'spawn'")
    reader.gets(EVENS)


def test_nb312(warned):
    cell = (
        "%%portable\nstate = np.zeros(2)\nhead = state[:1]\ndef task(x):\n    head[0] = 2 * x\n    return int(state[0])"
    )
    reader = warned("NB312", cell, IN_POOL)
    reader.replace("take the other from it in the task", "head[0]", "state[:1][0]")
    reader.gets(EVENS)


@pytest.mark.skipif(importlib.util.find_spec("pint") is None, reason="needs pint")
def test_nb312_for_pints_quantities(warned):
    cell = """
        %%portable
        import pint
        units = pint.UnitRegistry()
        speed = 2 * units("m/s")
        def task(x):
            return (speed * (x * units.s)).to("m").magnitude
    """
    reader = warned("NB312", cell, IN_JOBLIB)
    marked, last = reader.by_count[3], reader.step("end that with `(.*?)`")[1]
    reader.add_cell(reader.by_count[2], f"%%portable --setup\n{marked.remove(2)}\n{marked.remove(2)}\n{last}")
    reader.run(marked)
    reader.gets(EVENS)


def test_nb312_for_an_open_text_file(warned):
    cell = """
        %%portable
        Path("evens.txt").write_text("0\\n2\\n4\\n6\\n")
        LINES = open("evens.txt")
        def task(x):
            return int(LINES.readline())
    """
    reader = warned("NB312", cell, IN_JOBLIB)
    reader.replace("give each task its lines as an argument", "LINES.readline()", "x")
    reader.replace("read it in the notebook", "range(4)", "list(LINES)")
    reader.gets(EVENS)


@needs_fork
@pytest.mark.parametrize("way", ["open_in_task", "open_in_setup_cell"])
def test_nb313(warned, way):
    cell = """
        Path("evens.bin").write_bytes(bytes([0, 2, 4, 6]))
        RECORDS = open("evens.bin", "rb", buffering=0)
        def task(x):
            RECORDS.seek(x)
            __import__("time").sleep(0.05)
            return RECORDS.read(1)[0]
    """
    reader = warned("NB313", cell, IN_FORK)
    getattr(reader, way)()
    reader.gets(EVENS)


@needs_fork
@pytest.mark.skipif(importlib.util.find_spec("netCDF4") is None, reason="needs netCDF4")
@pytest.mark.parametrize("way", ["open_in_task", "open_in_setup_cell"])
@pytest.mark.parametrize(
    "opening",
    [
        "ds = xarray.open_dataset('n.nc')\nds = ds.isel(x=slice(1, None))\nv = ds['v']\n"
        "def task(x):\n    return int(v[x] * 2)",
        "nc = netCDF4.Dataset('n.nc')\nv = nc['v']\nv.set_auto_scale(False)\n"
        "def task(x):\n    return int(nc['v'][x + 1])",
    ],
    ids=["derived", "configured through a part"],
)
def test_nb313_for_a_file_inside_a_librarys_object(warned, way, opening):
    write = """
        import netCDF4, xarray
        packed = {"v": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}}
        xarray.Dataset({"v": ("x", [9.0, 0, 1, 2, 3])}).to_netcdf("n.nc", format="NETCDF3_CLASSIC", encoding=packed)
    """
    reader = warned("NB313", write, opening, IN_FORK)
    getattr(reader, way)()
    reader.gets(EVENS)


OPENED_ONCE = {
    "cached": "@__import__('functools').cache\ndef records(): return open('evens', 'rb', 0)",
    "lazy": "file = None\ndef records():\n    global file\n    file = file or open('evens', 'rb', 0)\n    return file",
}


@needs_fork
@pytest.mark.parametrize("way", OPENED_ONCE)
def test_nb313_for_a_file_that_a_trial_in_the_kernel_opened(warned, way):
    task = "def task(x):\n    records().seek(x), __import__('time').sleep(0.05)\n    return records().read(1)[0]"
    write = "Path('evens').write_bytes(bytes([0, 2, 4, 6]))"
    reader = warned("NB313", f"%%portable\n{OPENED_ONCE[way]}\n{task}\n{write}\ntask(0)", IN_FORK)
    reader.cells[-1].insert(0, reader.step("^run `(.*?)` (just )?before")[1])
    reader.gets(EVENS)


@pytest.mark.parametrize("fabs", ["LIBM.fabs", "fabs"])
def test_nb314(warned, fabs):
    setup = "%%portable --setup\nimport ctypes.util\nLIBM = ctypes.CDLL(ctypes.util.find_library('m') or 'msvcrt')"
    declaration = f"fabs = LIBM.fabs; {fabs}.argtypes, {fabs}.restype = [ctypes.c_double], ctypes.c_double"
    reader = warned("NB314", setup, f"%%portable\n{declaration}\ndef task(x):\n    return LIBM.fabs(-2 * x)", IN_JOBLIB)
    cell = reader.by_count[int(reader.step(r"^move these lines to the end of the set-up cell In \[(\d+)\]")[1])]
    reader.by_count[4].remove(reader.diagnostic["defined_in"][0]["line"])
    cell.insert(len(cell.lines), reader.block())
    reader.run(cell)
    reader.gets(EVENS)


def test_nb401(warned):
    reader = warned("NB401", "%%portable\nseen = []\ndef task(x):\n    seen.append(2 * x)", IN_JOBLIB)
    reader.replace("return the value from `task` instead", "seen.append(2 * x)", "return 2 * x")
    reader.gets(EVENS)


def test_nb402(warned):
    reader = warned("NB402", "TEXT = '0246' * 15_000_000\ndef task(x):\n    return int(TEXT[x])", IN_JOBLIB)
    reader.make_portable()
    reader.gets(EVENS)
