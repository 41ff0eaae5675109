"""With the debugger on, driven by the messages that JupyterLab sends."""

import itertools

import pytest

from tests.libraries.adapters.work import METHODS

pytest.importorskip("debugpy")

pytestmark = pytest.mark.slow

CELL = "%%portable\nx = [1]\ndef f(a=x):\n    return a\nclass A:\n    n = x\nf()\ndone = True"


class Debugger:
    """Switches a kernel's debugger on."""

    def __init__(self, kernel):
        self.kernel, self._numbers = kernel, itertools.count(1)
        self.request("initialize", clientID="test", adapterID="python", pathFormat="path", linesStartAt1=True)
        self.request("attach")
        self.request("configurationDone")

    def request(self, command, **arguments):
        client = self.kernel.client
        content = {"type": "request", "seq": next(self._numbers), "command": command, "arguments": arguments}
        client.control_channel.send(client.session.msg("debug_request", content))
        return client.get_control_msg(timeout=60)["content"].get("body")

    def set_breakpoint(self, source, line):
        path = self.request("dumpCell", code=source)["sourcePath"]
        self.request("setBreakpoints", breakpoints=[{"line": line}], source={"path": path}, sourceModified=False)
        return path


def test_stepping_stays_in_the_cell_and_check_passes_a_healthy_function(start_kernel):
    kernel = start_kernel(with_debugger=True)
    debugger = Debugger(kernel)
    path = debugger.set_breakpoint(CELL, 2)

    stops, running = [], kernel.send(CELL)
    while True:
        message = kernel.client.get_iopub_msg(timeout=60)
        if message["content"].get("event") == "stopped":
            thread = message["content"]["body"]["threadId"]
            frame = debugger.request("stackTrace", threadId=thread)["stackFrames"][0]
            stops.append((frame["source"]["path"], frame["line"]))
            debugger.request("stepIn" if stops[-1][0] == path and frame["line"] < 8 else "continue", threadId=thread)
        elif message["content"].get("execution_state") == "idle" and message["parent_header"]["msg_id"] == running:
            break
    assert {file for file, _ in stops} == {path}
    assert {line for _, line in stops} == {2, 3, 4, 5, 6, 7, 8}

    assert kernel.run("%portable check f").stdout.startswith("ok")


@pytest.mark.parametrize("is_loaded_first", [True, False], ids=["nbsafe first", "debugger first"])
def test_new_workers_do_not_wait_for_the_debugger(start_kernel, is_loaded_first):
    kernel = start_kernel(load=is_loaded_first, with_debugger=True)
    Debugger(kernel)
    kernel.run("%load_ext nbsafe")
    kernel.portable("def square(x): return x * x")
    for method in METHODS:
        # The pool replaces its first worker from a thread of its own.
        source = f"""
            import multiprocessing
            with multiprocessing.get_context({method!r}).Pool(1, maxtasksperchild=1) as pool:
                squares = pool.map_async(square, [2, 3], chunksize=1).get(60)
            squares
        """
        assert kernel.run(source).value == "[4, 9]", method


def test_a_breakpoint_under_a_marker_that_has_not_run_is_mentioned_once(start_kernel):
    kernel = start_kernel(with_debugger=True)
    source = "def late():\n    return 1"
    kernel.run(source)
    Debugger(kernel).set_breakpoint(f"%%portable\n{source}", 3)
    assert "Breakpoints in In [2] cannot stop until you run it again" in kernel.run("late()").stdout
    assert kernel.run("late()").stdout == ""
