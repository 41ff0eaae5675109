"""The library options that change a result, and that a new worker does not get. docs/diagnostics.md lists them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from nbsafe.guard.workers.fingerprints import fingerprint
from nbsafe.hooks.faults import surviving


class Setter(NamedTuple):
    library: str
    pattern: str  # finds it in a line of source; the first group that matches is its name
    changes: Callable[[Any], dict[str, object]]  # from the library's module: the options that are not at their default


def _unlike(options: dict[str, Any], **defaults: object) -> dict[str, object]:
    return {name: options[name] for name, default in defaults.items() if options.get(name, default) != default}


def _sklearn(sklearn: Any) -> dict[str, object]:
    return _unlike(sklearn.get_config(), transform_output="default", enable_metadata_routing=False, assume_finite=False)


def pandas_changes(pandas: Any) -> dict[str, object]:
    # Private: pandas has no public way to read a default, and `get_option` warns about deprecated options.
    config = pandas._config.config
    changed = {}
    for name, option in config._registered_options.items():
        if name.startswith(("mode.", "future.")) and not name.endswith(("chained_assignment", "_warnings")):
            value = functools.reduce(dict.__getitem__, name.split("."), config._global_config)
            if value != option.defval:
                changed[name] = value
    return changed


def _numpy(numpy: Any) -> dict[str, object]:
    return {name: action for name, action in numpy.geterr().items() if action == "raise"}


def _torch(torch: Any) -> dict[str, object]:
    return _unlike({"dtype": str(torch.get_default_dtype())}, dtype="torch.float32")


def _decimal(decimal: Any) -> dict[str, object]:
    context = decimal.getcontext()
    return _unlike({"prec": context.prec, "rounding": context.rounding}, prec=28, rounding=decimal.ROUND_HALF_EVEN)


def _mpmath(mpmath: Any) -> dict[str, object]:
    return _unlike({"prec": mpmath.mp.prec}, prec=53)


def _xarray(xarray: Any) -> dict[str, object]:
    return _unlike(dict(xarray.get_options()), keep_attrs="default", arithmetic_join="inner")


SETTERS = [
    Setter("sklearn", r"\b(set_config)\(", _sklearn),
    Setter(
        "pandas", r"\b(set_option)\(\s*.(?!display|max_)|\b(options\.(?:mode|future)\.\w+)\s*=(?!=)", pandas_changes
    ),
    Setter("numpy", r"\b(seterr)\(", _numpy),
    Setter("torch", r"\b(set_default_dtype|set_default_tensor_type)\(", _torch),
    Setter("decimal", r"\b(getcontext\(\)\.\w+)\s*=(?!=)|\b(setcontext)\(|\.(prec|rounding)\s*=(?!=)", _decimal),
    Setter("mpmath", r"\b(\w+\.(?:dps|prec))\s*=(?!=)", _mpmath),
    Setter("xarray", r"\b(set_options)\(", _xarray),
]


def changed(setter: Setter) -> dict[str, object]:
    module = sys.modules.get(setter.library)
    with surviving(f"reading the options of {setter.library}"):
        return setter.changes(module) if module else {}
    return {}


def option_state() -> dict[object, int]:
    return {("options", setter.library): fingerprint(changed(setter)) for setter in SETTERS}
