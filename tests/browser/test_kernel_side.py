"""nbsafe/notebook/frontend.py in a real kernel. These need no browser."""

import re
import uuid

import pytest

from tests.browser.app import CALL, SQUARE
from tests.kernel import run_script

pytestmark = pytest.mark.core

MISSING = "without its JupyterLab extension"


def ask(kernel, question):
    """Asks as the extension does. Returns the answers that came."""
    comm_id = uuid.uuid4().hex
    opening = kernel.client.session.msg("comm_open", {"comm_id": comm_id, "target_name": "nbsafe", "data": question})
    kernel.client.shell_channel.send(opening)
    answers = []
    while True:
        message = kernel.client.get_iopub_msg(timeout=60)
        if message["parent_header"].get("msg_id") != opening["header"]["msg_id"]:
            continue
        if message["msg_type"] == "comm_msg":
            answers.append(message["content"]["data"]["answer"])
            kernel.client.shell_channel.send(kernel.client.session.msg("comm_close", {"comm_id": comm_id, "data": {}}))
        elif message["content"].get("execution_state") == "idle":
            return answers


def tooltip(kernel, cell_id, source):
    [answer] = ask(kernel, {"about": "cell", "id": cell_id, "source": source})
    return answer


def test_it_confirms_only_its_own_diagnostics(shared_kernel):
    shared_kernel.run(SQUARE, cell_id="defines")
    [issued] = shared_kernel.attempt(CALL, cell_id="calls").warnings
    assert ask(shared_kernel, {"about": "diagnostic", "id": issued["id"]}) == [True]
    assert ask(shared_kernel, {"about": "diagnostic", "id": "0" * 32}) == [False]
    assert shared_kernel.value("len(get_ipython().kernel.comm_manager.comms)") == 0


def test_the_tooltip_describes_a_cell_while_it_is_portable(shared_kernel):
    code = "def scaled(x):\n    return x * FACTOR"
    source = f"%%portable\n{code}"
    shared_kernel.run("FACTOR = 3")
    assert "has not run" in tooltip(shared_kernel, "scales", source)["status"]
    shared_kernel.run(source, cell_id="scales")
    summary = tooltip(shared_kernel, "scales", source)
    assert "works in worker processes" in summary["status"]
    assert summary["module"] == shared_kernel.value("str.__str__(scaled.__module__)")
    assert (summary["definitions"], summary["remarks"]) == (["scaled"], [])
    assert [item["name"] for item in summary["globals"]] == ["FACTOR"]
    assert "Edited since it ran" in tooltip(shared_kernel, "scales", f"{source} + 1")["remarks"][0]

    shared_kernel.run(code, cell_id="scales")
    summary = tooltip(shared_kernel, "scales", source)
    assert "has not run as a portable cell" in summary["status"] and not summary["definitions"]


def test_the_tooltip_says_what_workers_run_and_not_what_the_marker_says(shared_kernel):
    plain, setup = "%%portable\nlimit = 3", "%%portable --setup\nlimit = 3"

    def status(source):
        return tooltip(shared_kernel, "limits", source)["status"]

    shared_kernel.run(plain, cell_id="limits")
    assert "workers do not run it" in status(setup)
    shared_kernel.run(setup, cell_id="limits")
    [number] = re.fullmatch(r"Each worker process runs all of In \[(\d+)\], once.", status(setup)).groups()
    assert "still runs all of it" in status(plain)
    shared_kernel.run(f"%portable withdraw {number}")
    assert "It was withdrawn" in status(setup)
    shared_kernel.attempt(f"{setup}\n1 / 0", cell_id="limits")
    assert status(f"{setup}\n1 / 0") == "Workers do not run it."


@pytest.mark.parametrize("cell_id", ["whole", "new"], ids=["the half keeps the id", "the half gets a new id"])
def test_the_tooltip_of_half_a_cell_has_only_that_half_s_names(shared_kernel, cell_id):
    upper = "%%portable\ndef upper(): return UP"
    shared_kernel.run("UP, DOWN = 1, 2")
    shared_kernel.run(f"{upper}\n\ndef lower(): return DOWN", cell_id="whole")
    summary = tooltip(shared_kernel, cell_id, upper)
    assert "works in worker processes" in summary["status"]
    assert (summary["definitions"], [item["name"] for item in summary["globals"]]) == (["upper"], ["UP"])
    assert "only a part of what ran" in summary["remarks"][0]


@pytest.mark.parametrize(
    "question",
    [
        {},
        [],
        {"about": "weather"},
        {"about": "cell"},
        {"about": "diagnostic", "id": []},
        {"about": "fix", "ids": []},
        {"about": "adding", "ids": ["unknown", {}]},
        {"about": "marker", "id": "unknown", "source": ""},
    ],
)
def test_a_bad_question_gets_an_empty_answer(shared_kernel, question):
    assert ask(shared_kernel, question) == [None]


def test_it_stops_answering_when_unloaded(kernel):
    kernel.run("%unload_ext nbsafe")
    assert ask(kernel, {"about": "diagnostic", "id": "any"}) == []


@pytest.fixture
def pretend(tmp_path):
    """Code that decides whether JupyterLab and the extension seem installed, whatever this environment has."""
    (tmp_path / "jupyterlab.py").touch()
    extension = tmp_path / "share" / "labextensions" / "nbsafe"
    extension.mkdir(parents=True)
    (extension / "package.json").touch()

    def source(*, jupyterlab, extension):
        return (
            "import os, sys, jupyter_core.paths as paths\n"
            f"sys.path.insert(0, {str(tmp_path)!r})\n"
            f"paths.jupyter_path = lambda *parts: [os.path.join('share', *parts)] if {extension} else []\n"
            f"if not {jupyterlab}: sys.modules['jupyterlab'] = None\n"
        )

    return source


def test_a_missing_extension_is_mentioned_once_and_only_to_users_of_jupyterlab(start_kernel, pretend):
    def load(kernel, **installed):
        kernel.run("import sys; sys.modules.pop('jupyterlab', None)\n" + pretend(**installed))
        result = kernel.run("%reload_ext nbsafe")
        assert (result.stderr, result.displays) == ("", [])
        return result.stdout

    kernel = start_kernel(load=False)
    assert load(kernel, jupyterlab=False, extension=False) == ""
    assert load(kernel, jupyterlab=True, extension=True) == ""
    assert MISSING in load(kernel, jupyterlab=True, extension=False)
    assert load(start_kernel(load=False), jupyterlab=True, extension=False) == ""


def test_the_mention_waits_for_a_cell_when_nbsafe_loads_at_start_up(start_kernel, pretend, tmp_path):
    profile = tmp_path / "ipython" / "profile_default"
    profile.mkdir(parents=True)
    configuration = pretend(jupyterlab=True, extension=False) + "c.InteractiveShellApp.extensions = ['nbsafe']\n"
    (profile / "ipython_config.py").write_text(configuration, encoding="utf-8")
    kernel = start_kernel(load=False)
    assert MISSING in kernel.run("1").stdout
    assert kernel.run("2").stdout == ""


def test_terminal_ipython_hears_nothing(pretend, tmp_path):
    script = pretend(jupyterlab=True, extension=False) + (
        "from IPython.terminal.interactiveshell import TerminalInteractiveShell\n"
        "shell = TerminalInteractiveShell.instance(simple_prompt=True, term_title=False)\n"
        "shell.run_cell('%load_ext nbsafe').raise_error()\n"
        "print(sorted(shell.extension_manager.loaded))"
    )
    assert run_script(tmp_path, script) == "['nbsafe']"
