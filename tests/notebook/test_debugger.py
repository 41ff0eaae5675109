"""With the debugger on, driven by the messages that JupyterLab sends."""

import itertools

import pytest

pytest.importorskip("debugpy")

pytestmark = pytest.mark.slow

CELL = "%%portable\nx = [1]\ndef f(a=x):\n    return a\nclass A:\n    n = x\nf()\ndone = True"


def test_stepping_stays_in_the_cell_and_check_passes_a_healthy_function(start_kernel):
    kernel, numbers = start_kernel(with_debugger=True), itertools.count(1)

    def request(command, **arguments):
        content = {"type": "request", "seq": next(numbers), "command": command, "arguments": arguments}
        kernel.client.control_channel.send(kernel.client.session.msg("debug_request", content))
        return kernel.client.control_channel.get_msg(timeout=60)["content"].get("body")

    request("initialize", clientID="test", adapterID="python", pathFormat="path", linesStartAt1=True)
    request("attach")
    path = request("dumpCell", code=CELL)["sourcePath"]
    request("setBreakpoints", breakpoints=[{"line": 2}], source={"path": path}, sourceModified=False)
    request("configurationDone")

    stops, running = [], kernel.send(CELL)
    while True:
        message = kernel.client.get_iopub_msg(timeout=60)
        if message["content"].get("event") == "stopped":
            thread = message["content"]["body"]["threadId"]
            frame = request("stackTrace", threadId=thread)["stackFrames"][0]
            stops.append((frame["source"]["path"], frame["line"]))
            request("stepIn" if stops[-1][0] == path and frame["line"] < 8 else "continue", threadId=thread)
        elif message["content"].get("execution_state") == "idle" and message["parent_header"]["msg_id"] == running:
            break
    assert {file for file, _ in stops} == {path}
    assert {line for _, line in stops} == {2, 3, 4, 5, 6, 7, 8}

    assert kernel.run("%portable check f").stdout.startswith("ok")
