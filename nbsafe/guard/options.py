"""Library options that were set in the kernel alone (NB306). docs/diagnostics.md lists them."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from nbsafe.guard.fingerprints import fingerprint
from nbsafe.guard.marking import advice_for_new_pool, advice_for_setup
from nbsafe.guard.problem import Case, Problem, line_name
from nbsafe.guard.sources import Cell, Place
from nbsafe.runtime.faults import log_fault
from nbsafe.sending import inspection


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


def _changes(setter: Setter) -> dict[str, object]:
    module = sys.modules.get(setter.library)
    try:
        return setter.changes(module) if module else {}
    except Exception:
        log_fault(f"reading the options of {setter.library}")
        return {}


def option_state() -> dict[object, int]:
    return {("options", setter.library): fingerprint(_changes(setter)) for setter in SETTERS}


@functools.lru_cache(maxsize=10_000)
def _uses(cell: Cell, pattern: str) -> list[tuple[str, Place]]:
    if not re.search(pattern, cell.raw):
        return []
    matches = ((re.search(pattern, line.partition("#")[0]), number) for number, line in enumerate(cell.lines, 1))
    return [(next(filter(None, match.groups())), Place(cell, number)) for match, number in matches if match]


def set_in_kernel_alone(case: Case) -> Iterator[Problem]:
    libraries = {name.partition(".")[0]: trail for name, trail in reversed(case.survey.modules.items())}
    for setter in SETTERS:
        if setter.library not in libraries or not _workers_differ(case, setter):
            continue
        uses = [use for cell in list(case.log.cells) for use in _uses(cell, setter.pattern) if case.has_run(use[1])]
        if not uses or _workers_set(case, setter, uses[-1][0]):
            continue
        name, place = uses[-1]
        forked = case.route.start_method == "fork"
        why = (
            "after these workers had started"
            if forked
            else f"but each worker starts with the defaults of `{setter.library}`"
        )
        yield Problem(
            "NB306",
            (setter.library,),
            f"workers will not have the `{setter.library}` option that `{name}` set",
            [*case.namer.parts(libraries[setter.library]), name],
            (f"it was set in {line_name(place)}, {why}",),
            advice_for_new_pool(case) if forked else advice_for_setup(case),
            {name: place},
        )


def _workers_differ(case: Case, setter: Setter) -> bool:
    if case.route.start_method != "fork":
        return bool(_changes(setter))
    workers = case.pool.oldest()
    inherited = workers and workers.inherited and workers.inherited["options", setter.library]
    return bool(inherited) and inherited != fingerprint(_changes(setter))


def _workers_set(case: Case, setter: Setter, name: str) -> bool:
    """Whether a set-up cell, the initializer, the task or the library itself sets it in the workers."""
    mentioned = case.survey.names | case.pool.initializer_mentions
    if re.findall(r"\w+", name)[-1] in mentioned:
        return True
    if setter.library == "sklearn" and "sklearn.utils.parallel" in case.survey.modules:
        return True  # scikit-learn's own `Parallel` hands its configuration to each task
    setups = inspection.setup_sources() if case.survey.has_portable else []
    return any(re.search(setter.pattern, source) for source in setups)
