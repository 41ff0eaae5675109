"""Sends what a portable task gives to `display` and `plt.show()` to the kernel.

The worker formats each object, as IPython would, and the kernel publishes the result under the calling cell.
"""

from __future__ import annotations

import builtins
import functools
import os
import sys
from functools import partial
from typing import Any

from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import ProcessState
from nbsafe.tasks import calling_cell
from nbsafe.tasks.calling_cell import DISPLAYS
from nbsafe.tasks.output import running
from nbsafe.tasks.output.running import KernelsOutput, open_figures

_DISPLAY_MODULES = ("IPython.core.display_functions", "IPython.core.display")
_INLINE_BACKENDS = ("inline", "ipympl", "widget", "nbagg", "notebook")
_FILE_BACKENDS = ("agg", "cairo", "pdf", "pgf", "ps", "svg", "template")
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
    """Show a shell to IPython's display functions alone. Libraries that ask `get_ipython` get the true answer.

    The functions themselves cannot be replaced, as the user's modules may have imported them already.
    """
    shell_class = module.InteractiveShell
    initialized, instance = shell_class.initialized.__func__, shell_class.instance.__func__

    def is_for_a_task() -> bool:
        """Whether one of IPython's display functions is asking, on behalf of a portable task."""
        return sys._getframe(2).f_globals.get("__name__") in _DISPLAY_MODULES and running.current() is not None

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
        """Give the shell, ready to format the running task's objects and figures."""
        from IPython.core.formatters import DisplayFormatter

        if self.display_formatter is None:
            self.display_formatter = inherited_shell.display_formatter if inherited_shell else DisplayFormatter()
        task = running.current()
        figures = task and task.figures
        if figures and figures != self._figures and "matplotlib.figure" in sys.modules:
            from IPython.core.pylabtools import select_figure_formats

            select_figure_formats(self, **figures)
            self._figures = figures
        return self

    def publish(self, data: dict[str, Any], metadata: Any = None, **options: Any) -> None:
        data = {mime: value for mime, value in data.items() if mime != _WIDGET}
        self._send("publish", {"data": data, "metadata": metadata, **options})

    def clear_output(self, wait: bool = False) -> None:
        self._send("clear_output", {"wait": wait})

    def _send(self, method: str, arguments: dict[str, Any]) -> None:
        if (task := running.current()) is not None and task.limits.send(DISPLAYS):
            task.tell(_publish, method, arguments)


def _publish(method: str, arguments: dict[str, Any]) -> None:
    """Runs in the kernel."""
    cell = calling_cell.current()
    if cell.limits.show(DISPLAYS):
        cell.publish(method, arguments)


def figure_options() -> dict[str, Any] | None:
    """Say how `plt.show()` draws in the kernel: empty if it draws nothing, and None if it opens a window.

    Asking matplotlib itself would make it choose a backend.
    """
    params = getattr(sys.modules.get("matplotlib"), "rcParams", None)
    backend = str(os.environ.get("MPLBACKEND") if params is None else dict.get(params, "backend")).lower()
    if not any(word in backend for word in _INLINE_BACKENDS):
        return {} if backend in _FILE_BACKENDS else None
    inline = getattr(sys.modules.get("matplotlib_inline.config"), "InlineBackend", None)
    if inline is None or not inline.initialized():
        return {"formats": {"png"}, "bbox_inches": "tight"}
    return {"formats": set(inline.instance().figure_formats), **inline.instance().print_figure_kwargs}


def _hook_pyplot(patches: Patches, pyplot: Any) -> None:
    """Make `plt.show()` in a task do as it does in the kernel: display the figures, do nothing, or open a window.

    A worker's backend is not the kernel's if it is on another machine, or if the kernel has changed its own.
    """
    original = pyplot.show

    @functools.wraps(original)
    def show(*args: Any, **named: Any) -> Any:
        task = running.current()
        if task is None or task.figures is None:
            return original(*args, **named)
        for figure in open_figures() if task.figures else ():
            display(figure)
            pyplot.close(figure)
        return None

    patches.set_attribute(pyplot, "show", show)


class _Figures(ProcessState):
    def __init__(self) -> None:
        self.was_inline = False  # the kernel's backend, in the last cell
        self.workers_own: list[object] | None = None  # open before its first portable task, and not inherited


def close_old_figures(*, is_inline: bool) -> None:
    """Close the figures that earlier cells' tasks left open, as the kernel does when an inline cell ends."""
    state = _Figures.here()
    if state.workers_own is None:
        state.workers_own = [figure for figure in open_figures() if figure not in KernelsOutput.here()]
    for figure in open_figures() if state.was_inline or is_inline else ():
        if figure not in state.workers_own:
            sys.modules["matplotlib.pyplot"].close(figure)
    state.was_inline = is_inline
