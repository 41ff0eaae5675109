"""Senders that keep only a definition's name, so that whoever reads it looks in the store for the rest."""

from __future__ import annotations

from typing import Any

from nbsafe.definitions.registry import any_portable
from nbsafe.libraries.hooks import Hooks, Proceed

UNSAVED_VALUES = "another process that opens what was just saved may not get the notebook's values"


def flush() -> None:
    """Stores the values for names that old pickle protocols have looked up, without waiting for the cell to end."""
    if any_portable():
        from nbsafe.snapshot.sending import saving

        saving.flush()


def _flush_first(proceed: Proceed, /, *args: Any, **named: Any) -> Any:
    flush()
    return proceed(*args, **named)


def hook_subprocess(hooks: Hooks, module: Any) -> None:
    hooks.around(module.Popen, "_execute_child", risk=UNSAVED_VALUES)(_flush_first)


def hook_shell_escape(hooks: Hooks, module: Any) -> None:
    """IPython runs `!command` through pexpect, except on Windows."""
    hooks.around(module.spawn, "_spawn", risk=UNSAVED_VALUES)(_flush_first)


def hook_yaml(hooks: Hooks, module: Any) -> None:
    """PyYAML looks a string's exact type up, and would refuse a portable object's `__module__`, or dump its insides."""
    from nbsafe.definitions.tag import ModuleTag

    def represent(dumper: Any, tag: str) -> Any:
        return dumper.represent_data(str(tag))

    dumpers = [module.representer.SafeRepresenter]
    for dumper in dumpers:
        dumpers += dumper.__subclasses__()
        if "yaml_representers" in vars(dumper):
            hooks.patches.set_item(dumper.yaml_representers, ModuleTag, represent)
