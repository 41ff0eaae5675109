"""Each subshell has its own running cell, in the one log of cells."""

from importlib.metadata import version

import pytest

pytestmark = pytest.mark.skipif(int(version("ipykernel").split(".")[0]) < 7, reason="subshells need ipykernel 7")

CONSOLE = """
import functools, multiprocessing
from ipykernel import get_connection_file
from jupyter_client import BlockingKernelClient
other = BlockingKernelClient(connection_file=get_connection_file())
other.load_connection_file()
other.session.session = "console"
other.start_channels(iopub=False, stdin=False, hb=False)
other.control_channel.send(other.session.msg("create_subshell_request", {}))
subshell = other.control_channel.get_msg(timeout=60)["content"]["subshell_id"]

def type_in_console(code, silent=False):
    message = other.session.msg("execute_request", dict(code=code, silent=silent))
    message["header"]["subshell_id"] = subshell
    other.shell_channel.send(message)
    assert other.shell_channel.get_msg(timeout=60)["content"]["status"] == "ok"
"""


def test_a_subshell_neither_ends_a_portable_cell_nor_joins_it(kernel):
    kernel.run(CONSOLE)
    kernel.portable(r"""
        type_in_console("def typed(x): pass")
        type_in_console("def unseen(x): pass", silent=True)
        type_in_console("%%portable\n@functools.cache\ndef marked(x): return x + 1")
        @functools.cache
        def after(x):
            return x + 2
    """)
    assert kernel.value("typed.__module__, unseen.__module__") == ("__main__", "__main__")
    kernel.run("pool = multiprocessing.get_context('spawn').Pool(1)")
    assert kernel.value("pool.map(marked, [1]), pool.map(after, [1])") == ([2], [3])

    [warning] = kernel.attempt("type_in_console('pass')\nfor task in [typed]: pool.map(task, [1])").diagnostics
    assert warning["location"]["source_line"].startswith("for task")
