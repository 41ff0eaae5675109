"""What a portable task prints, logs, warns of and displays comes to the cell that called it."""

import os
import queue
import stat
import time

import ipykernel
import pytest

from tests.libraries.adapters.work import METHODS
from tests.tasks.conftest import WORKERS, with_workers

TALK = """
import logging, sys, warnings
def talk(n):
    print("step", n, end="", flush=True)
    time.sleep(0.002)
    print(" done")
    print("problem", n, file=sys.stderr)
    sys.stdout.buffer.write(f"bytes é{n}\\n".encode())
    print("last", n, end="\\n" if n % 3 else "")
    print(end="" if n % 3 else "\\n")
    return n
"""
WAIT = """
def wait_for(name):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        try:
            return os.remove(name)
        except OSError:  # not there yet; or, on Windows, still open
            time.sleep(0.01)
    raise TimeoutError(name)
"""


def outputs_until(kernel, text):
    """The kernel's outputs, as (request, text), up to the one that holds `text`."""
    found, deadline = [], time.monotonic() + 60
    while not any(text in each for _, each in found):
        assert time.monotonic() < deadline, found
        try:
            message = kernel.client.get_iopub_msg(timeout=1)
        except queue.Empty:
            continue
        if message["msg_type"] in ("stream", "display_data", "update_display_data"):
            content = message["content"]
            shown = content.get("text") or content["data"].get("text/plain", "")
            if shown and "so far" not in shown:  # the call's own progress, on a slow machine
                found.append((message["parent_header"]["msg_id"], shown))
    return found


@pytest.mark.core
def test_text_comes_once_in_whole_lines_before_the_result(anywhere):
    anywhere.portable(TALK)
    result = anywhere.run("each(talk, range(12))\nprint('end')")
    expected = [line for n in range(12) for line in (f"step {n} done", f"bytes é{n}", f"last {n}")]
    assert sorted(result.stdout.splitlines()[:-1]) == sorted(expected)
    assert result.stdout.endswith("end\n")
    assert sorted(result.stderr.splitlines()) == sorted(f"problem {n}" for n in range(12))
    later = anywhere.run("time.sleep(0.25)")
    assert later.stdout + later.stderr == ""


def test_text_goes_to_the_stream_of_the_call_even_if_the_task_fails(anywhere):
    anywhere.portable("""
        import threading
        def fail(n):
            thread = threading.Thread(target=print, args=("thread", n))
            thread.start()
            thread.join()
            print("unfinished", end="")
            raise KeyError(n)
    """)
    result = anywhere.run("""
        import contextlib, io
        seen = []
        for n in range(1 if "joblib" in dir() else 10):  # a failure ends joblib's workers
            with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(KeyError):
                remote(fail, n)
            seen.append(text.getvalue() == f"thread {n}\\nunfinished")
    """)
    assert (result.stdout, anywhere.value("set(seen)")) == ("", {True})


@pytest.mark.core
def test_a_running_task_talks_to_its_own_cell_while_another_runs(anywhere):
    anywhere.portable(f"""{WAIT}
import logging
def slow():
    wait_for("go")
    print("printed")
    logging.getLogger("slow").error("logged")
    display("displayed")
    wait_for("stop")
""")
    calling = anywhere.send("wait = start(slow)")
    anywhere.collect(calling)
    waiting = anywhere.send("open('go', 'w').close()\nwait()")
    found = outputs_until(anywhere, "displayed")
    (anywhere.folder / "stop").touch()
    anywhere.collect(waiting)
    # Before ipykernel 6.29 a stream knows only the latest cell, and it is the user's own handler that writes to it.
    logging = calling if ipykernel.version_info >= (6, 29) else waiting
    assert set(found) == {(calling, "'displayed'"), (logging, "logged\n"), (calling, "printed\n")}


@pytest.mark.core
def test_log_records_go_through_the_kernels_handlers_once(anywhere):
    anywhere.portable("""
        import logging, threading
        def work(n):
            log = logging.getLogger("sweep.inner")
            log.debug("hidden")
            log.info("task %s", n, extra={"tags": {"a": 1}, "lock": threading.Lock()})
            logging.warning("on the root")
            try:
                1 / 0
            except ZeroDivisionError:
                log.exception("failed", extra={"tags": None})
    """)
    result = anywhere.run("""
        console, file = logging.StreamHandler(), logging.FileHandler("sweep.log", "w")
        console.setFormatter(logging.Formatter("kernel: %(message).11s"))
        console.addFilter(lambda record: record.levelno < 40)
        file.setFormatter(logging.Formatter("%(name)s %(funcName)s %(tags)s %(message)s"))
        logging.root.addHandler(console)
        logging.getLogger("sweep").addHandler(file)
        logging.getLogger("sweep").setLevel("INFO")
        remote(work, 7)
        logged = open("sweep.log").read().splitlines()
        logging.root.removeHandler(console)
        logging.getLogger("sweep").removeHandler(file)
        file.close()
    """)
    logged = anywhere.value("logged")
    assert logged[:2] == ["sweep.inner work {'a': 1} task 7", "sweep.inner work None failed"]
    assert logged.count("ZeroDivisionError: division by zero") == 1
    assert result.stderr == "kernel: task 7\nkernel: on the root\n"


@pytest.mark.parametrize("method", METHODS)
def test_no_handler_gets_a_record_twice(kernel_with, method):
    """A fork inherits the kernel's handlers, and a module's import makes the same ones in both processes."""
    kernel = kernel_with("spawn")
    module = f"model_{method}"
    source = "import logging\nlog = logging.getLogger(__name__)\n"
    source += "log.addHandler(logging.StreamHandler())\nlog.addHandler(logging.FileHandler(__name__ + '.log'))\n"
    (kernel.folder / f"{module}.py").write_text(source, "utf-8")
    kernel.portable(f"""
        import io, logging, {module}
        def fit():
            own = logging.StreamHandler(io.StringIO())
            {module}.log.addHandler(own)
            {module}.log.warning("fitted")
            print("printed")
            return own.stream.getvalue()
    """)
    result = kernel.run(f"""
        with multiprocessing.get_context({method!r}).Pool(1) as fresh:
            assert fresh.apply(fit) == "fitted\\n"
            time.sleep(0.1)
    """)
    assert (result.stdout, result.stderr) == ("printed\n", "fitted\n")
    assert (kernel.folder / f"{module}.log").read_text("utf-8") == "fitted\n"


INHERITED_HANDLER = {
    "log.handlers.clear()": "",
    "log.handlers[0].setLevel('ERROR')": "",
    "log.handlers[0].setFormatter(logging.Formatter('own %(message)s'))": "own step 7\n",
    "global JOB; JOB = 'worker'": "worker (7,) False\n",
    "return log.warning('step %d', 7, exc_info=ValueError())": "kernel (7,) True\n",
}


@pytest.mark.skipif("fork" not in METHODS, reason="needs fork")
@pytest.mark.parametrize("first", INHERITED_HANDLER)
def test_a_forked_task_logs_through_its_own_copy_of_a_handler_as_it_does_unmarked(kernel_with, first):
    kernel = kernel_with("spawn")
    cell = f"""
        import logging
        class Fields(logging.Formatter):
            def format(self, record): return f"{{record.job}} {{record.args}} {{bool(record.exc_info)}}"
        JOB, log = "kernel", logging.getLogger("inherited")
        log.propagate, log.handlers = False, [logging.FileHandler("inherited.log", "w")]
        log.handlers[0].setFormatter(Fields())
        log.handlers[0].addFilter(lambda record: setattr(record, "job", JOB) or True)
        def fit():
            {first}
            log.warning("step %d", 7)
    """
    for run in (kernel.run, kernel.portable):
        run(cell)
        kernel.attempt("with multiprocessing.get_context('fork').Pool(1) as fresh: fresh.apply(fit)")
        assert kernel.value("log.handlers[0].close() or open('inherited.log').read()") == INHERITED_HANDLER[first]


@pytest.mark.parametrize("method", METHODS)
def test_a_handler_that_the_kernel_configures_later_gets_the_records_arguments(kernel_with, method):
    kernel = kernel_with("spawn")
    kernel.portable("import logging\nlog = logging.getLogger('later')\ndef fit(): log.warning('step %d', 7)")
    kernel.run(f"""
        log.propagate, log.handlers = False, [logging.FileHandler("later.log", "w")]
        with multiprocessing.get_context({method!r}).Pool(1) as fresh:
            log.handlers[0].setFormatter(logging.Formatter("%(message)s %(args)s"))
            fresh.apply(fit)
    """)
    assert kernel.value("log.handlers[0].close() or open('later.log').read()") == "step 7 (7,)\n"


@pytest.mark.parametrize("method", METHODS)
def test_each_of_a_loggers_filters_runs_once(kernel_with, method):
    kernel = kernel_with("spawn")
    kernel.portable(f"import logging\nlog = logging.getLogger('tags_{method}')\ndef fit(): log.warning('fitted')")
    result = kernel.run(f"""
        def tagging(tag):
            return lambda record: setattr(record, "msg", record.msg + tag) or True
        log.addFilter(tagging(" early"))
        with multiprocessing.get_context({method!r}).Pool(1) as fresh:
            log.addFilter(tagging(" late"))
            fresh.apply(fit)
    """)
    assert result.stderr == "fitted early late\n"


@pytest.mark.parametrize("method", METHODS)
def test_a_filter_that_has_replaced_its_namesake_runs(kernel_with, method):
    kernel = kernel_with("spawn")
    kernel.portable(f"import logging\nlog = logging.getLogger('hush_{method}')\ndef say(text): log.warning(text)")
    result = kernel.run(f"""
        def without(word):
            return lambda record: word not in record.msg
        log.addFilter(without("nothing"))
        with multiprocessing.get_context({method!r}).Pool(1) as fresh:
            log.filters.clear()
            log.addFilter(without("secret"))
            fresh.map(say, ["secret", "public"])
    """)
    assert result.stderr == "public\n"


def test_the_users_own_queue_of_records_is_not_doubled(kernel_with):
    kernel = kernel_with("spawn")
    kernel.portable("""
        import logging, logging.handlers
        def connect(records):
            logging.root.addHandler(logging.handlers.QueueHandler(records))
        def complain():
            logging.getLogger("queued").error("once")
    """)
    result = kernel.run("""
        context = multiprocessing.get_context("spawn")
        records = context.Queue()
        with context.Pool(1, connect, [records]) as connected:
            connected.apply(complain)
            logging.getLogger("queued").handle(records.get(timeout=60))
    """)
    assert result.stderr == "once\n"


@pytest.mark.core
def test_warnings_go_through_the_kernels_filters(anywhere):
    anywhere.portable("""
        import warnings
        class Coarse(UserWarning):
            def __init__(self, grid, step):
                super().__init__(f"{grid} by {step}")
        def rough(n):
            warnings.warn("rough fit", RuntimeWarning)
            warnings.warn(Coarse("mesh", 2))
            with warnings.catch_warnings(record=True) as own:
                warnings.simplefilter("always")
                warnings.warn("kept by the task")
            return len(own)
    """)
    result = anywhere.run("assert each(rough, range(12)) == [1] * 12")
    assert [result.stderr.count(text) for text in ("RuntimeWarning: rough fit", "Coarse: mesh by 2", "kept")] == [
        1,
        1,
        0,
    ]
    result = anywhere.run("""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", Coarse)
            each(rough, range(4))
    """)
    assert result.stderr == ""
    assert (
        anywhere.value("[(issubclass(w.category, Coarse), str(w.message)) for w in caught]")
        == [(True, "mesh by 2")] * 4
    )


def test_display_needs_no_import_and_gives_no_shell_to_libraries(anywhere):
    anywhere.portable("""
        class Table:
            def _repr_html_(self):
                return "<table></table>"
        def show():
            display(Table())
            import IPython.display
            IPython.display.display(IPython.display.Markdown("**done**"))
            return IPython.get_ipython() is None
    """)
    result = anywhere.run("alone = remote(show)")
    assert [result.displays[0]["text/html"], result.displays[1]["text/markdown"]] == ["<table></table>", "**done**"]
    assert (len(result.displays), result.stdout) == (2, "")
    assert anywhere.value("alone") is (anywhere.workers != "fork")


@pytest.mark.parametrize(
    "workers", ["fork", *(pytest.param(each, marks=pytest.mark.slow) for each in WORKERS if each != "fork")]
)
def test_plt_show(kernel, workers):
    pytest.importorskip("matplotlib")
    kernel.run("import matplotlib.pyplot as plt")
    kernel.run("%config InlineBackend.close_figures = False\nplt.figure().add_subplot();")  # a fork inherits it
    with_workers(kernel, workers)
    kernel.portable("""
        def draw(show):
            plt.figure(figsize=(2, 1))
            plt.plot([1, 2])
            if show:
                plt.show()
            return len(plt.get_fignums())
    """)
    kernel.run("%config InlineBackend.close_figures = True\nplt.close('all')")
    assert kernel.run("each(draw, [False] * 6)").displays == []
    result = kernel.run("remote(draw, True)")
    assert (result.value, [sorted(each) for each in result.displays]) == ("0", [["image/png", "text/plain"]])
    kernel.run("%config InlineBackend.figure_formats = ['svg']")
    assert [sorted(each) for each in kernel.run("remote(draw, True)").displays] == [["image/svg+xml", "text/plain"]]
    result = kernel.run("plt.switch_backend('agg')\nremote(draw, True)")
    assert (result.value, result.displays) == ("1", [])


def test_an_inline_cells_figures_are_closed_even_if_the_backend_then_changes(kernel):
    pytest.importorskip("matplotlib")
    kernel.portable("import matplotlib.pyplot as plt\ndef draw():\n    plt.figure()\n    return len(plt.get_fignums())")
    kernel.run("import multiprocessing; pool = multiprocessing.get_context('spawn').Pool(1)")
    cells = ["", "plt.switch_backend('agg'); ", ""]
    assert [kernel.run(cell + "draw(), pool.apply(draw)").value for cell in cells] == ["(1, 1)", "(1, 1)", "(2, 2)"]


@pytest.mark.parametrize("workers", ["spawn", "dask"])
def test_a_flood_is_cut_with_a_note(kernel_with, workers):
    kernel = kernel_with(workers)
    kernel.portable("def flood(n):\n    for _ in range(300):\n        print('x' * 999)\n    return n")
    result = kernel.run("assert each(flood, range(12)) == [*range(12)]")
    assert result.stdout == ("x" * 999 + "\n") * 1000
    (note,) = result.diagnostics
    assert note["code"] == "NB408"
    assert "1,000,000 characters" in note["message"]
    assert len(kernel.run("remote(flood, 0)").stdout) == 300_000


def test_a_flood_of_log_records_is_cut_on_the_screen_but_not_in_a_file(kernel_with):
    kernel = kernel_with("spawn")
    kernel.portable(
        "import logging\ndef log():\n    for n in range(10_010):\n        logging.getLogger('many').error(n)"
    )
    result = kernel.run("""
        both = logging.StreamHandler(), logging.FileHandler("many.log")
        logging.getLogger("many").handlers.extend(both)
        remote(log)
        both[1].close()
    """)
    assert (result.stderr.count("\n"), [note["code"] for note in result.diagnostics]) == (10_000, ["NB408"])
    assert (kernel.folder / "many.log").read_text("utf-8").split() == [str(n) for n in range(10_010)]


def test_a_task_does_not_wait_for_the_kernel_to_read(kernel_with):
    kernel = kernel_with("spawn")
    kernel.portable(f"{WAIT}\ndef chatter():\n    print('y' * 500_000)\n    open('said', 'w').close()")
    result = kernel.run("""
        from nbsafe.tasks.mailbox import OUTPUT_LOCK
        with OUTPUT_LOCK:
            wait = start(chatter)
            wait_for("said")
        wait()
    """)
    assert result.stdout == "y" * 500_000 + "\n"


def test_what_a_task_printed_before_it_crashed_arrives(kernel_with):
    kernel = kernel_with("fork" if hasattr(os, "fork") else "spawn")
    kernel.portable("def crash():\n    print('about to')\n    os._exit(3)")
    result = kernel.attempt("remote(crash)")
    assert result.stdout == "about to\n"
    assert "exit code 3" in result.error


def test_a_progress_bar_is_shown_while_it_moves(kernel_with):
    kernel = kernel_with("spawn")
    kernel.portable(f"{WAIT}\ndef bar():\n    print('\\r50%', end='', flush=True)\n    wait_for('seen')")
    request = kernel.send("remote(bar)")
    assert outputs_until(kernel, "50%") == [(request, "50%")]
    (kernel.folder / "seen").touch()
    assert kernel.collect(request).stdout == "50%\n"


def test_flushed_dots_show_at_once_and_share_a_line(kernel_with):
    kernel = kernel_with("spawn")
    kernel.portable(f"{WAIT}\ndef dot(n):\n    print('.', end='', flush=True)\n    n or wait_for('seen')")
    request = kernel.send("remote(dot, 0), each(dot, range(1, 7));")
    assert outputs_until(kernel, ".") == [(request, ".")]
    (kernel.folder / "seen").touch()
    assert kernel.collect(request).stdout == "......"


@pytest.mark.parametrize("workers", ["fork", "spawn"])
def test_two_workers_notebook_bars_move_and_swallow_no_line(kernel_with, workers):
    pytest.importorskip("tqdm")
    kernel = kernel_with(workers)
    kernel.portable("""
        import logging
        from tqdm.notebook import tqdm
        def train(name):
            for step in tqdm(range(4), desc=name, mininterval=0):
                open(f"{name}{step}", "w").close()
                while not (os.path.exists(f"left{step}") and os.path.exists(f"right{step}")):
                    time.sleep(0.01)
                logging.getLogger("bars").error("%s step %s", name, step)
                time.sleep(0.3)
    """)
    result = kernel.run("[wait() for wait in [start(train, name) for name in ('left', 'right')]]")
    assert sorted(line.rpartition(":")[2] for line in result.stderr.splitlines()) == [
        f"{name} step {step}" for name in ("left", "right") for step in range(4)
    ]
    assert sorted(line.partition("%")[0] for line in result.stdout.splitlines()) == ["left: 100", "right: 100"]
    assert any("left:  50%" in each and "right:  50%" in each for each in result.statuses), result.statuses
    assert result.statuses[-1] == "" and not result.displays


def test_logging_is_extended_in_the_ways_that_it_documents(kernel):
    with_workers(kernel, "spawn")  # a shared worker may have a handler from another test
    kernel.portable("""
        import logging, sys
        class Tee(logging.StreamHandler):
            def emit(self, record):
                super().emit(record)
                self.seen = record.getMessage()
        def extended():
            log, tee = logging.getLogger("extended.own"), Tee()
            log.propagate, log.handlers = False, [tee]
            log.error("through its own emit")
            logging.getLogger("extended").log(35, "at a level of the notebook's")
            with sys.stdout as file:
                print("done", file=file)
            print("still open")
            return tee.seen
    """)
    result = kernel.run("""
        def factory(name, *args, make=logging.getLogRecordFactory(), **named):
            record = make(name, *args, **named)
            record.short = name[:3]
            return record
        handler, usual = logging.StreamHandler(), logging.getLogRecordFactory()
        handler.setFormatter(logging.Formatter("%(short)s %(levelname)s %(message)s"))
        logging.getLogger("extended").addHandler(handler)
        logging.addLevelName(35, "NOTICE")
        logging.setLogRecordFactory(factory)
        assert remote(extended) == "through its own emit"
        logging.setLogRecordFactory(usual)
    """)
    assert result.stderr == "through its own emit\next NOTICE at a level of the notebook's\n"
    assert result.stdout == "done\nstill open\n"


def test_dasks_own_forwarding_of_records_is_not_doubled(kernel_with):
    kernel = kernel_with("dask")
    kernel.portable("import logging\ndef complain(text):\n    logging.getLogger('forwarded').error(text)")
    kernel.run("""
        heard, handler = [], logging.Handler()
        handler.emit = lambda record: heard.append(record.getMessage())
        logging.getLogger("forwarded").addHandler(handler)
        client.forward_logging("forwarded")
        remote(complain, "once"), remote(complain, "last")
        while "last" not in heard:
            time.sleep(0.01)
        client.unforward_logging("forwarded")
    """)
    assert kernel.value("heard.count('once')") == 1


def test_the_setting_turns_output_off(anywhere):
    anywhere.portable("def say():\n    print('quiet', flush=True)")
    captured = """
        import contextlib, io
        with contextlib.redirect_stdout(io.StringIO()) as text:
            remote(say)
        time.sleep(0.1)
    """
    anywhere.run("%config NBSafe.worker_output = False")
    anywhere.run(captured)
    anywhere.run("%config NBSafe.worker_output = True")
    assert anywhere.value("text.getvalue()") == ""
    anywhere.run(captured)
    assert anywhere.value("text.getvalue()") == "quiet\n"


def test_the_channel_is_private_and_is_opened_only_for_a_portable_task(kernel):
    threads = "sum(thread.name == 'nbsafe-mailbox' for thread in __import__('threading').enumerate())"
    kernel.portable("import sys\ndef silent():\n    return 1\ndef loud():\n    print('loud')")
    with_workers(kernel, "spawn")
    assert kernel.value(threads) == 0
    kernel.run("""
        from nbsafe.tasks import mailbox
        remote(silent)
        folder = mailbox.open_folder()
    """)
    status = os.stat(kernel.value("folder"))
    assert kernel.value(threads) == 1
    assert os.name == "nt" or stat.S_IMODE(status.st_mode) == 0o700
    assert kernel.run("remote(loud)").stdout == "loud\n"
    if os.name != "nt":  # where a file that is in use cannot be removed
        kernel.run("__import__('shutil').rmtree(os.path.dirname(folder))")
        assert kernel.run("remote(loud)").stdout == "loud\n"
    kernel.run("%reload_ext nbsafe")
    assert kernel.run("pool = multiprocessing.get_context('spawn').Pool(1)\nremote(loud)").stdout == "loud\n"
    kernel.run("%unload_ext nbsafe")
    kernel.run(f"while {threads}: time.sleep(0.01)", timeout=60)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forking_while_workers_talk(kernel_with):
    kernel = kernel_with("fork")
    kernel.portable(
        "def chatter():\n    while not os.path.exists('enough'):\n        print(1)\n        time.sleep(1e-4)"
    )
    result = kernel.run("""
        wait = start(chatter)
        for _ in range(15):
            child = multiprocessing.get_context("fork").Process(target=print, args=["child"])
            child.start()
            child.join(60)
            assert child.exitcode == 0
        open("enough", "w").close()
        wait()
    """)
    assert "1\n" in result.stdout


OWN_LOGGING = {
    "it replaces the kernel's handler": (
        "log.addHandler(logging.StreamHandler(sys.stdout))",
        "log.handlers = [logging.StreamHandler(sys.stdout)]; log.error('x')",
        "x\n",
    ),
    "the kernel has only a file": (
        "log.addHandler(logging.FileHandler('own.log'))",
        "log.addHandler(logging.StreamHandler(sys.stdout)); log.error('x')",
        "x\n",
    ),
    "it has a queue beside the kernel's handler": (
        "log.addHandler(logging.StreamHandler(sys.stdout))",
        "log.addHandler(logging.handlers.QueueHandler(queue.Queue())); log.error('x')",
        "x\n",
    ),
    "it catches what goes to stderr": (
        "",
        "sys.stderr = io.StringIO(); log.error('x'); warnings.showwarning('y', Warning, 'f', 1); "
        "print(end=sys.stderr.getvalue())",
        "x\nf:1: Warning: y\n",
    ),
    "it wraps the buffer again": ("", "print('x', file=io.TextIOWrapper(sys.stdout.detach()), flush=True)", "x\n"),
}


@pytest.mark.skipif("fork" not in METHODS, reason="needs fork")
@pytest.mark.parametrize("case", OWN_LOGGING)
def test_a_task_that_arranges_its_own_output_loses_none(kernel_with, case):
    kernel, (in_kernel, in_task, shown) = kernel_with("spawn"), OWN_LOGGING[case]
    kernel.portable(f"""
        import io, logging, logging.handlers, queue, sys, warnings
        log = logging.getLogger({case!r})
        log.propagate = False
        {in_kernel}
        def talk():
            {in_task}
    """)
    result = kernel.run("with multiprocessing.get_context('fork').Pool(1) as fresh: fresh.apply(talk)")
    assert (result.stdout, result.stderr) == (shown, "")


def test_nested_and_placed_bars_leave_one_line_each(kernel_with):
    pytest.importorskip("tqdm")
    kernel = kernel_with("spawn")
    kernel.portable("""
        from tqdm import tqdm
        def train(position):
            for _ in tqdm(range(2), desc="outer", position=position, mininterval=0):
                for _ in tqdm(range(3), leave=False, mininterval=0): pass
    """)
    lines = kernel.run("each(train, [0, 1])").stderr.removesuffix("\n").split("\n")
    assert [line.rpartition("\r")[2][:10] for line in lines] == ["outer: 100"] * 2
