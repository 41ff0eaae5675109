"""Sends what a portable task gives to `display` and `plt.show()` to the kernel."""

from __future__ import annotations

import builtins
import functools
import sys
from functools import partial
from typing import Any

from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import ProcessState
from nbsafe.tasks import protocol
from nbsafe.tasks.protocol import Orders
from nbsafe.tasks.worker.inheritance import Inheritance, open_figures
from nbsafe.tasks.worker.running import Stage

_DISPLAY_MODULES = ("IPython.core.display_functions", "IPython.core.display")
_WIDGET = "application/vnd.jupyter.widget-view+json"  # its model is in this process, where no front end can reach it


def install(patches: Patches) -> None:
    if not hasattr(builtins, "display"):
        patches.set_attribute(builtins, "display", display)
    patches.when_imported("IPython.core.interactiveshell", partial(_hook_shell, patches))
    patches.when_imported("matplotlib.pyplot", partial(_hook_pyplot, patches))


def display(*objects: object, **options: Any) -> Any:
    """IPython's `display`, which a notebook has without importing it."""
    from IPython.display import display

    return display(*objects, **options)


def _hook_shell(patches: Patches, module: Any) -> None:
    """Only IPython's display functions are shown a shell. Libraries that ask `get_ipython` get the true answer.

    The functions themselves cannot be replaced, as the user's modules may have imported them already.
    """
    shell_class = module.InteractiveShell
    initialized, instance = shell_class.initialized.__func__, shell_class.instance.__func__

    def is_for_a_task() -> bool:
        return sys._getframe(2).f_globals.get("__name__") in _DISPLAY_MODULES and Stage.here().speaker() is not None

    def is_initialized(cls: type) -> Any:
        return is_for_a_task() or initialized(cls)

    def get_instance(cls: type, *args: Any, **named: Any) -> Any:
        if is_for_a_task():
            return _Shell.here().prepared(instance(cls) if initialized(cls) else None)
        return instance(cls, *args, **named)

    patches.set_attribute(shell_class, "initialized", classmethod(is_initialized))
    patches.set_attribute(shell_class, "instance", classmethod(get_instance))


class _Shell(ProcessState):
    """As much of a shell, and of its display publisher, as `display` uses."""

    def __init__(self) -> None:
        self.display_pub = self
        self.display_formatter: Any = None
        self._figures: object = None

    def prepared(self, inherited_shell: Any) -> _Shell:
        from IPython.core.formatters import DisplayFormatter

        if self.display_formatter is None:
            self.display_formatter = inherited_shell.display_formatter if inherited_shell else DisplayFormatter()
        task = Stage.here().speaker()
        figures = task and task.orders.figures
        if figures and figures != self._figures and "matplotlib.figure" in sys.modules:
            from IPython.core.pylabtools import select_figure_formats

            select_figure_formats(self, **figures)
            self._figures = figures
        return self

    def publish(self, data: dict[str, Any], metadata: Any = None, **options: Any) -> None:
        data = {mime: value for mime, value in data.items() if mime != _WIDGET}
        self._say(protocol.DISPLAY, {"data": data, "metadata": metadata, **options})

    def clear_output(self, wait: bool = False) -> None:
        self._say(protocol.CLEAR, {"wait": wait})

    def _say(self, kind: str, details: dict[str, Any]) -> None:
        if (task := Stage.here().speaker()) is not None:
            task.voice.say(kind, details)


def _hook_pyplot(patches: Patches, pyplot: Any) -> None:
    """A worker's backend is not the kernel's if it is on another machine, or if the kernel has changed its own."""
    original = pyplot.show

    @functools.wraps(original)
    def show(*args: Any, **named: Any) -> Any:
        task = Stage.here().speaker()
        if task is None or task.orders.figures is None:
            return original(*args, **named)
        for figure in open_figures() if task.orders.figures else ():
            display(figure)
            pyplot.close(figure)
        return None

    patches.set_attribute(pyplot, "show", show)


class _Figures(ProcessState):
    def __init__(self) -> None:
        self.cell: int | None = None
        self.was_inline = False  # the kernel's backend, in that cell
        self.workers_own: list[object] = []  # open before its first portable task, and not inherited


def begin_cell(orders: Orders) -> None:
    """Closes the figures that earlier cells' tasks left open, as the kernel does when an inline cell ends."""
    state = _Figures.here()
    if state.cell is None:
        state.workers_own = [figure for figure in open_figures() if figure not in Inheritance.here()]
    if state.cell != orders.cell and (state.was_inline or orders.figures):
        for figure in open_figures():
            if figure not in state.workers_own:
                sys.modules["matplotlib.pyplot"].close(figure)
    state.cell, state.was_inline = orders.cell, bool(orders.figures)
