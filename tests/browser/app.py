"""Drives JupyterLab or Notebook. What is under test is clicked and read on the page; the rest goes through the app."""

import itertools
import json
import textwrap

LOAD = "%load_ext nbsafe"
SQUARE = "def square(x):\n    return x * x"
MARKED = f"%%portable\n{SQUARE}"
RESULT = "[1, 4, 9]"
CALL = """\
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
    print(list(pool.map(square, [1, 2, 3])))"""
BLOCK = "import time\nprint('busy', flush=True)\nfor _ in range(2000):\n    time.sleep(0.1)"

_numbers = itertools.count(1)


def expect(*arguments):
    """Playwright's, imported late so that these tests can be collected and skipped without it."""
    from playwright.sync_api import expect

    return expect(*arguments)


def code(source, **fields):
    return {
        "cell_type": "code",
        "source": textwrap.dedent(source),
        "metadata": {},
        "execution_count": None,
        "outputs": [],
        **fields,
    }


def warned(app, *cells, **file_options):
    """A notebook that has run up to a warning about `square`."""
    cells = cells or (LOAD, SQUARE, CALL)
    notebook = app.open(*cells, **file_options)
    notebook.run(*range(len(cells)))
    expect(notebook.cards).to_have_count(1)
    return notebook


class App:
    def __init__(self, browser, server, **page_options):
        self.server = server
        self.page = browser.new_page(**{"viewport": {"width": 1200, "height": 1200}, **page_options})
        self.page.set_default_timeout(90_000)
        self.errors = []
        self.page.on("pageerror", lambda error: self.errors.append(error.stack or error.message))

    def visit(self, path):
        self.page.goto(f"{self.server.url}/{path}?token={self.server.token}")
        self._wait_until_started()

    def reload(self):
        self.page.reload()
        self._wait_until_started()

    def _wait_until_started(self):
        self.page.wait_for_function("window.jupyterapp")
        self.page.evaluate("jupyterapp.restored.then(() => {})")
        self.keep_notifications()

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }", [name, arguments]
        )

    def write(self, cells, name=None, minor=5):
        """Cells are given as text or made by `code`. Their ids are cell-0, cell-1 and so on."""
        cells = [code(cell) if isinstance(cell, str) else cell for cell in cells]
        content = {
            "nbformat": 4,
            "nbformat_minor": minor,
            "metadata": {
                "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"},
                "language_info": {"name": "python", "codemirror_mode": {"name": "ipython", "version": 3}},
            },
            "cells": [{"id": f"cell-{index}", **cell} if minor >= 5 else cell for index, cell in enumerate(cells)],
        }
        name = name or f"notebook-{next(_numbers)}.ipynb"
        (self.server.root / name).write_text(json.dumps(content), encoding="utf-8")
        return name

    def open(self, *cells, kernel=True, **file_options):
        return self.open_file(self.write(cells, **file_options), kernel)

    def open_file(self, name, kernel=True, wait=True):
        """With `wait`, it returns once the kernel is idle."""
        preference = {} if kernel else {"kernelPreference": {"shouldStart": False, "canStart": False}}
        self.command("docmanager:open", path=name, factory="Notebook", **preference)
        return Notebook(self, name, wait=kernel and wait)

    def close_all(self):
        self.page.evaluate(
            """async () => {
                document.querySelector('.jp-Dialog .jp-mod-reject')?.click();
                for (const widget of [...jupyterapp.shell.widgets('main')]) {
                    if (widget.context) widget.context.model.dirty = false;
                    widget.dispose();
                }
                await jupyterapp.serviceManager.sessions.shutdownAll();
            }"""
        )
        self.dismiss_notifications()

    def choose_theme(self, theme):
        self.command("apputils:change-theme", theme=theme)
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", theme)
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def save_settings(self, **values):
        self.page.evaluate("text => jupyterapp.serviceManager.settings.save('nbsafe:plugin', text)", json.dumps(values))
        self.reload()

    def hover(self, anchor):
        """A tooltip closes when the focus moves or the page shifts, as it may just after a run, so this retries."""
        for attempts_left in reversed(range(5)):
            self.page.mouse.move(0, 0)
            expect(self.tooltip).to_have_count(0)
            anchor.hover()
            try:
                expect(self.tooltip.filter(has_not_text="Waiting for the kernel")).to_be_visible(timeout=15_000)
                return self.tooltip
            except AssertionError:
                if not attempts_left:
                    raise

    def notifications(self, kind=""):
        """The toasts on the page. `kind` is "success", "warning" or "info"."""
        return self.page.locator(f".Toastify__toast.jp-Notification-Toast-{kind}" if kind else ".Toastify__toast")

    def dismiss_notifications(self):
        """Waits until they have left the page: one that is still sliding out would be found beside the next."""
        self.page.wait_for_function(
            """() => {
                void jupyterapp.commands.execute('apputils:dismiss-notification', {});
                return !document.querySelector('.Toastify__toast');
            }""",
            polling=200,
        )

    def keep_notifications(self):
        """A toast's time runs out by an animation, which must not depend on how busy the machine is."""
        self.page.add_style_tag(content=".Toastify__progress-bar { animation-play-state: paused !important }")

    @property
    def tooltip(self):
        return self.page.locator(".nbsafe-tooltip")

    @property
    def dialog(self):
        return self.page.locator(".jp-Dialog")


class Notebook7(App):
    """Jupyter Notebook, which has a page for each notebook."""

    def open_file(self, name, kernel=True, wait=True):
        self.visit(f"notebooks/{name}")
        assert self.page.evaluate("jupyterapp.name") == "Jupyter Notebook"
        return Notebook(self, name, wait=kernel and wait)

    def close_all(self):
        self.page.evaluate(
            """async () => {
                jupyterapp.shell.currentWidget.context.model.dirty = false;
                await jupyterapp.serviceManager.sessions.shutdownAll();
            }"""
        )


class Notebook:
    def __init__(self, app, name, wait):
        self.app = app
        self.name = name
        self.panel = app.page.wait_for_function(
            "name => [...jupyterapp.shell.widgets('main')].find(w => w.context?.isReady && w.context.path === name)",
            arg=name,
        )
        self.node = app.page.locator(f"[id='{self.evaluate('panel.id')}']")
        self.cards = self.node.locator(".nbsafe-card")
        self.squiggles = self.node.locator(".nbsafe-squiggle")
        self.badges = self.node.get_by_role("button", name="Portable cell", exact=True)
        self.fix = self.node.get_by_role("button", name="Make portable and rerun")
        self.status = self.cards.get_by_role("status")
        if wait:
            self.wait_for_kernel()

    def evaluate(self, expression, argument=None):
        return self.panel.evaluate(f"async (panel, argument) => {expression}", argument)

    def wait_for(self, condition):
        self.app.page.wait_for_function(f"panel => {condition}", arg=self.panel, polling=50)

    def wait_for_kernel(self):
        self.wait_for("panel.sessionContext.kernelDisplayStatus === 'idle'")

    def cell(self, index):
        return self.node.locator(f".jp-Cell[data-windowed-list-index='{index}']")

    def select(self, index):
        self.evaluate(
            """{
                jupyterapp.shell.activateById(panel.id);
                panel.content.deselectAll();
                panel.content.activeCellIndex = argument;
                await panel.content.scrollToItem(argument).catch(() => {});
                await panel.content.activeCell.ready;
            }""",
            index,
        )
        self.wait_for("jupyterapp.shell.currentWidget === panel")

    def run(self, *indices):
        for index in indices:
            self.select(index)
            self.app.command("notebook:run-cell")

    def wait_for_counts(self, counts):
        """Waits until the cells have these execution counts, and have finished."""
        self.wait_for(
            f"panel.content.widgets.every((cell, i) => cell.model.executionCount === {json.dumps(counts)}[i])"
        )
        self.wait_for_kernel()

    def start(self, index):
        self.select(index)
        self.evaluate("void jupyterapp.commands.execute('notebook:run-cell')")

    def type_at_end(self, index, text):
        self.cell(index).locator(".cm-content").click()
        self.app.page.keyboard.press("ControlOrMeta+End")
        self.app.page.keyboard.type(text)

    def set_source(self, index, source):
        self.evaluate("panel.content.widgets[argument[0]].model.sharedModel.setSource(argument[1])", [index, source])

    def append(self, *sources):
        """Adds cells, and runs them."""
        for source in sources:
            self.evaluate("void panel.model.sharedModel.addCell({cell_type: 'code', source: argument})", source)
            self.run(len(self.sources) - 1)

    def split(self, index, line):
        """Above the line, which counts from 0."""
        self.select(index)
        self.evaluate("panel.content.activeCell.editor.setCursorPosition({line: argument, column: 0})", line)
        self.app.command("notebook:split-cell-at-cursor")

    def toggle(self, index):
        self.select(index)
        self.cell(index).locator("[data-command='nbsafe:toggle-portable']").click()

    def restart(self):
        self.evaluate("{ await panel.sessionContext.restartKernel() }")
        self.wait_for_kernel()

    def save(self):
        self.evaluate("panel.context.save()")

    def output(self, index):
        return self.cell(index).locator(".jp-OutputArea")

    @property
    def sources(self):
        return self.evaluate("panel.content.widgets.map(cell => cell.model.sharedModel.getSource())")

    @property
    def counts(self):
        return self.evaluate("panel.content.widgets.map(cell => cell.model.executionCount)")

    @property
    def active_index(self):
        return self.evaluate("panel.content.activeCellIndex")
