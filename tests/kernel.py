"""A real IPython kernel for tests to run cells in."""

import contextlib
import os
import queue
import re
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass, field
from importlib.metadata import version

import psutil
from jupyter_client import KernelManager

DIAGNOSTIC = "application/vnd.nbsafe.diagnostic+json"
FOLDERS = set()  # where any process of these tests may have logged a fault
# Importing the debugger takes a third of a kernel's start, and few tests need it.
WITHOUT_DEBUGGER = (
    "import runpy, sys; sys.modules['debugpy'] = None; "
    "runpy.run_module('ipykernel_launcher', run_name='__main__', alter_sys=True)"
)


@dataclass
class Result:
    stdout: str = ""
    stderr: str = ""
    value: str | None = None  # the text of the cell's last expression
    error: str | None = None  # "TypeError: message"
    traceback: str = ""
    displays: list[dict] = field(default_factory=list)  # MIME bundles
    statuses: list[str] = field(default_factory=list)  # each text of a progress line or a task's own bar

    @property
    def diagnostics(self):
        return [bundle[DIAGNOSTIC] for bundle in self.displays if DIAGNOSTIC in bundle]

    @property
    def warnings(self):
        return [diagnostic for diagnostic in self.diagnostics if diagnostic["severity"] != "note"]


def environment(folder, **extra):
    """Keeps everything that a kernel or script writes inside `folder`."""
    FOLDERS.add(folder)
    temporary = folder / "tmp"
    temporary.mkdir(exist_ok=True)
    variables = {
        **os.environ,
        "NBSAFE_DIR": str(folder / "store"),
        "IPYTHONDIR": str(folder / "ipython"),
        "NBSAFE_FAULT_LOG": str(folder / "faults.log"),
        "JOBLIB_TEMP_FOLDER": str(temporary),
        **extra,
    }
    variables.pop("PYTEST_CURRENT_TEST", None)  # ipykernel stops capturing output when it sees this
    return variables


def take_faults(folder):
    """What nbsafe has logged, in any process that was started for `folder`, since this was last asked."""
    log = folder / "faults.log"
    faults = log.read_text(encoding="utf-8") if log.exists() else ""
    log.unlink(missing_ok=True)
    return faults


def assert_no_faults(folder):
    """nbsafe survives its own faults in silence. The tests must not."""
    faults = take_faults(folder)
    assert not faults, faults


def run_script(folder, source, **extra):
    """What `source` prints in a plain interpreter that shares the store of the kernels in `folder`."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        cwd=folder,
        env=environment(folder, PYTHONIOENCODING="utf-8", **extra),
        capture_output=True,
        encoding="utf-8",
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


class Kernel:
    def __init__(self, folder, *, with_debugger=True, **extra_environment):
        self.folder = folder
        self._launcher = ["-m", "ipykernel_launcher"] if with_debugger else ["-c", WITHOUT_DEBUGGER]
        self.closed = False
        self.expects_faults = False  # a test that sets this must look at `take_faults` itself
        try:
            self._start(extra_environment)
        except RuntimeError:  # another process took one of its ports between their choice and its start
            self.client.stop_channels()
            self.manager.shutdown_kernel(now=True)
            self._start(extra_environment)
        if version("ipython").startswith("8.0."):  # it crashes on showing a worker's exception in any other mode
            self.client.execute_interactive("%xmode Plain", silent=True, output_hook=lambda message: None)

    def _start(self, extra_environment):
        self.manager = KernelManager(ip="127.0.0.1")
        self.manager.kernel_spec.argv = [sys.executable, *self._launcher, "-f", "{connection_file}"]
        self.manager.start_kernel(
            cwd=str(self.folder),
            env=environment(self.folder, **extra_environment),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self.process = psutil.Process(self.manager.provisioner.pid)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=120)

    def send(self, source, cell_id=None):
        """Starts a cell without waiting for it; `collect` gives its result."""
        content = {"code": textwrap.dedent(source).lstrip("\n"), "silent": False, "stop_on_error": False}
        request = self.client.session.msg("execute_request", content, metadata={"cellId": cell_id} if cell_id else {})
        self.client.shell_channel.send(request)
        return request["header"]["msg_id"]

    def collect(self, request, timeout=180):
        result = Result()
        deadline = time.monotonic() + timeout
        while True:
            try:
                message = self.client.get_iopub_msg(timeout=1)
            except queue.Empty:
                assert self.manager.is_alive(), f"the kernel died\n{result.stdout}{result.stderr}"
                message = None
            assert time.monotonic() < deadline, f"no answer in {timeout} s\n{result.stdout}{result.stderr}"
            if message is None:
                continue
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                setattr(result, content["name"], getattr(result, content["name"]) + content["text"])
            elif kind == "execute_result":
                result.value = content["data"]["text/plain"]
            elif str(content.get("transient", {}).get("display_id")).startswith("nbsafe-"):
                result.statuses.append(content["data"].get("text/plain", ""))
            elif kind == "display_data":
                result.displays.append(content["data"])
            elif kind == "error":
                result.error = f"{content['ename']}: {content['evalue']}"
                result.traceback = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))
            elif content.get("execution_state") == "idle" and message["parent_header"].get("msg_id") == request:
                if not self.expects_faults:
                    assert_no_faults(self.folder)
                return result

    def attempt(self, source, cell_id=None, timeout=180):
        """Runs a cell that may fail or warn."""
        return self.collect(self.send(source, cell_id), timeout)

    def run(self, source, cell_id=None, timeout=180):
        """Runs a cell that must neither fail nor warn."""
        result = self.attempt(source, cell_id, timeout)
        assert result.error is None, result.traceback or result.error
        assert "UsageError" not in result.stderr, result.stderr
        assert not result.warnings, result.warnings
        return result

    def portable(self, source, cell_id=None):
        return self.run("%%portable\n" + textwrap.dedent(source).lstrip("\n"), cell_id)

    def value(self, expression):
        """The value of an expression whose repr is a literal."""
        return eval(self.run(f"print(repr(({expression})))").stdout.splitlines()[-1], {})

    def close(self):
        """Kills the kernel and every process under it."""
        if self.closed:
            return
        self.closed = True
        self.client.stop_channels()
        family = [self.process]
        with contextlib.suppress(psutil.NoSuchProcess):
            family += self.process.children(recursive=True)
        for process in family:
            with contextlib.suppress(psutil.Error):
                if "resource_tracker" not in " ".join(process.cmdline()):  # it frees semaphores, then ends
                    process.kill()
        self.manager.shutdown_kernel(now=True)
        deadline = time.monotonic() + 20
        while (survivors := [process for process in family if is_running(process)]) and time.monotonic() < deadline:
            time.sleep(0.02)
        for process in survivors:
            process.kill()
        assert not survivors, f"processes outlived the kernel: {survivors}"
        if not self.expects_faults:
            assert_no_faults(self.folder)


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def kernels_in(folder):
    with contextlib.ExitStack() as stack:

        def start(load=True, with_debugger=False, **environment):
            kernel = Kernel(folder, with_debugger=with_debugger, **environment)
            stack.callback(kernel.close)
            if load:
                kernel.run("%load_ext nbsafe")
            return kernel

        yield start
