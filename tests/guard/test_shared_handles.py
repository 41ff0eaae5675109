"""NB313: forked workers that share an open file or connection are warned of, and nothing else is."""

import multiprocessing

import pytest

pytestmark = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")

PREPARE = """
import collections, csv, gzip, http.client, io, logging, socket, zipfile
Path("data").write_bytes(b"x" * 100)
np.savez("data.npz", a=[1])
with gzip.open("data.gz", "wb") as packed:
    packed.write(b"x")
server = socket.create_server(("127.0.0.1", 0))

def connected():
    connection = http.client.HTTPConnection(*server.getsockname())
    connection.connect()
    return connection

def closed():
    with open("data") as file:
        return file

def logger():
    made = logging.Logger("shared")
    made.addHandler(logging.FileHandler("log"))
    return made

class Records:
    def __init__(self):
        self.file = open("data", "rb")
"""
IS_SHARED = {
    "open('data', 'rb', buffering=0)": True,
    "open('data')": True,
    "open('out', 'w')": True,
    "csv.writer(open('out', 'w'))": True,
    "np.load('data.npz')": True,
    "gzip.open('data.gz')": True,
    "(line for line in open('data'))": True,
    "{'parts': [collections.OrderedDict(a=Records())]}": True,
    "Records()": True,
    "connected()": True,
    "closed()": False,
    "open(os.devnull, 'w')": False,
    "io.BytesIO(b'x')": False,
    "open('out', 'ab', buffering=0)": False,
    "open('out', 'a', buffering=1)": False,
    "np.memmap('data', mode='r')": False,
    "server": False,
    "[sys.stdout, sys.stderr, sys.__stdout__]": False,
    "logger()": False,
    "[fork.Pipe(), fork.Queue()]": False,
    "sqlite3.connect('runs.db')": False,
}
CALL = "with fork.Pool({}) as pool:\n    pool.map(task, range(2))"


def paths(result):
    assert result.error is None, result.traceback
    assert {each["code"] for each in result.warnings} <= {"NB313"}
    return [each["path"] for each in result.warnings]


@pytest.mark.parametrize("marker", ["", "%%portable\n"], ids=["unmarked", "portable"])
def test_each_kind_of_object(notebook, marker):
    notebook.run(f"{marker}{PREPARE}\ndef task(_):\n    return id(thing), Records.__name__ and 0")
    for source, is_shared in IS_SHARED.items():
        found = paths(notebook.attempt(f"thing = {source}\n{CALL.format(2)}"))
        assert [path.startswith("task → thing") for path in found] == [True] * is_shared, source


def test_the_rows_really_are_lost_unless_the_task_flushes(notebook):
    for ending, rows in [
        (")", ""),
        ("); print(flush=True); sys.stdout.flush()", ""),
        (", flush=True)", "row\nrow\n"),
        ("); out.flush()", "row\nrow\n"),
    ]:
        notebook.run(f"out = open('rows', 'w')\ndef task(_):\n    print('row', file=out{ending}")
        assert paths(notebook.attempt(CALL.format(1))) == ([] if rows else ["task → out"])
        assert notebook.value("out.close(), Path('rows').read_text()") == (None, rows)


def test_a_file_that_one_worker_reads_or_that_each_opens_is_left_alone(notebook):
    notebook.run("""
        Path("data").write_text("x")
        file = open("data")
        def task(_):
            return file.seek(0), file.read()
        def reopen():
            global file
            file = open("data")
        def in_processes(count):
            for _ in range(count):
                process = fork.Process(target=task, args=(0,))
                process.start()
                process.join()
    """)
    notebook.run(CALL.format(1))
    notebook.run(CALL.format("2, reopen"))
    notebook.run("in_processes(1)")
    assert paths(notebook.attempt("in_processes(2)")) == ["task → file"]


def test_a_file_that_the_initializer_is_handed(notebook):
    notebook.run("Path('data').write_text('x')\ndef task(_): pass\ndef keep(given):\n    global kept\n    kept = given")
    assert paths(notebook.attempt(CALL.format("2, keep, (open('data'),)"))) == ["initargs[0]"]
    notebook.run("def keep(given):\n    global kept\n    kept = given.name")
    notebook.run(CALL.format("2, keep, (open('data'),)"))


def test_a_file_whose_name_is_all_that_the_task_uses_is_left_alone(notebook):
    notebook.run("import tempfile\nscratch = tempfile.NamedTemporaryFile()\ndef task(_):\n    return scratch.name")
    notebook.run(CALL.format(2))
    notebook.run("def task(_):\n    return scratch.name, scratch.write(b'x')")
    assert paths(notebook.attempt(CALL.format(2))) == ["task → scratch"]


@pytest.mark.slow
def test_only_netcdfs_classic_format_and_only_the_file_that_the_task_reaches(new_notebook):
    pytest.importorskip("netCDF4"), pytest.importorskip("xarray")
    new_notebook.run("""
        import netCDF4, xarray
        for form in ("NETCDF3_64BIT", "NETCDF4"):
            xarray.Dataset({"v": ("x", np.arange(4.0))}).to_netcdf(form, format=form, engine="netcdf4")
        other = xarray.open_dataset("NETCDF3_64BIT")
        def task(i):
            return float(thing[i])
    """)
    for source, is_shared in {
        "netCDF4.Dataset('NETCDF3_64BIT')['v']": True,
        "xarray.open_dataset('NETCDF3_64BIT')['v']": True,
        "xarray.open_dataset('NETCDF3_64BIT').load()['v']": False,
        "netCDF4.Dataset('NETCDF4')['v']": False,
        "xarray.open_dataset('NETCDF4')['v']": False,
    }.items():
        found = paths(new_notebook.attempt(f"thing = {source}\n{CALL.format(2)}"))
        assert found == ["task → thing"] * is_shared, source


@pytest.mark.slow
def test_the_connection_that_a_requests_session_keeps(new_notebook):
    pytest.importorskip("requests")
    new_notebook.run("""
        import http.server, requests
        class Handler(http.server.SimpleHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        session = requests.Session()
        session.trust_env = False
        def task(_):
            return len(session.headers)
    """)
    new_notebook.run(CALL.format(2))
    result = new_notebook.attempt(f"session.get(f'http://127.0.0.1:{{server.server_port}}')\n{CALL.format(2)}")
    assert paths(result) == ["task → session"]
    assert "session = requests.Session()\nsession.trust_env = False\n" in result.warnings[0]["help"]


@pytest.mark.slow
def test_a_dataset_with_a_file_and_a_generator_in_a_forked_loader(new_notebook):
    pytest.importorskip("torch")
    new_notebook.run("""
        from torch.utils.data import DataLoader, get_worker_info
        Path("data").write_text("ab")
        class Records:
            def __init__(self):
                self.file, self.rng = open("data"), np.random.default_rng()
            def __len__(self):
                return 2
            def __getitem__(self, index):
                return self.file.seek(index) + self.rng.random()
        def start(_):
            dataset = get_worker_info().dataset
            dataset.file, dataset.rng = open("data"), np.random.default_rng()
    """)
    call = "list(DataLoader(Records(), num_workers=2, multiprocessing_context='fork', worker_init_fn={}))"
    assert sorted(each["code"] for each in new_notebook.attempt(call.format(None)).warnings) == ["NB310", "NB313"]
    new_notebook.run(call.format("start"))
