"""The one table of the settings that follow a task. docs/tasks.md shows it.

The kernel reads a group, and a worker writes it. Each is made from its library's module, once that has been imported.
"""

from __future__ import annotations

import gc
import operator
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat, starmap
from typing import Any

from nbsafe.tasks import colormaps
from nbsafe.tasks.protocol import UNSET

Values = dict[Any, Any]
Containers = list[Any]


class Check:
    """Holds while `looks` gives something equal to `first`.

    An endless iterator in place of a function, so that C code alone can make all the checks at a `submit`.
    """

    def __init__(self, looks: Iterator[object], first: object) -> None:
        self.looks, self.first = looks, first
        self._parts: list[Check] | None = None

    @classmethod
    def of_all(cls, checks: list[Check]) -> Check:
        parts = [part for each in checks for part in ([each] if each._parts is None else each._parts)]
        looks = zip(*(each.looks for each in parts), strict=False) if parts else repeat(())
        whole = cls(looks, tuple(each.first for each in parts))
        whole._parts = parts
        return whole

    @classmethod
    def of_result(cls, function: Callable[..., object], *args: object) -> Check:
        return cls(results_of(function, *args), function(*args))

    def holds(self) -> bool:
        try:
            return bool(next(self.looks) == self.first)
        except Exception:  # a new value that cannot be compared
            return False


NEVER = Check(repeat(False), True)


def results_of(function: Callable[..., Any], *args: object) -> Iterator[Any]:
    return starmap(function, repeat(args))


class Group:
    """Settings that one library keeps together."""

    name: str  # as messages give it
    module: str
    per_thread = False
    may_be_unset = False  # else a setting that has no default has an unknown one
    is_plain = False  # its values are text and numbers, whose pickle cannot go out of date

    def __init__(self, library: Any) -> None:
        self.library = library

    def read(self) -> Values:
        raise NotImplementedError

    def defaults(self) -> Values:
        """What a new process begins with."""
        raise NotImplementedError

    def write(self, key: Any, value: Any) -> None:
        raise NotImplementedError

    def waits_for(self, key: Any) -> str | None:
        """The module that must be imported before this setting can be written, if it has not been."""
        return None

    def watch(self) -> Check:
        """A check that nothing has changed since now. It runs at every `submit`, so most groups have a quicker one."""
        return Check.of_result(self.read)

    def containers(self) -> Containers:
        """The dicts and lists that `watch` looks into, if it looks at nothing else. It can then be skipped."""
        return []


def is_same(one: Any, other: Any) -> bool:
    try:
        return one is other or bool(one == other)
    except Exception:  # an array, say
        return False


def name_of(category: type) -> tuple[str, str]:
    """The same in every process. A portable class's module may have an alias's suffix."""
    module = str(category.__module__)
    return module.partition("__")[0] or module, category.__qualname__


class WarningFilters(Group):
    """Each filter is a key, in order. A worker does not write them one by one: see worker/filters.py."""

    name, module, may_be_unset, is_plain = "warning filters", "warnings", True, True

    @staticmethod
    def key(entry: tuple[Any, ...]) -> tuple[Any, ...]:
        """Names the category, so that a worker need not import the library that defines it."""
        action, message, category, module, line = entry
        message, module = (
            (each.pattern, each.flags) if hasattr(each, "pattern") else each for each in (message, module)
        )
        categories = category if isinstance(category, tuple) else (category,)
        return action, message, tuple(map(name_of, categories)), module, line

    def _getter(self) -> Callable[[], Any]:
        # From Python 3.14 a context may have filters of its own.
        return getattr(self.library, "_get_filters", None) or partial(getattr, self.library, "filters")

    def read(self) -> Values:
        return dict.fromkeys(map(self.key, list(self._getter()())), True)

    def defaults(self) -> Values:
        """Python's own. False is no filter's value, so they always go, and keep their place among the others."""
        ignored = (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning)
        entries = [
            ("default", None, DeprecationWarning, "__main__", 0),
            *(("ignore", None, c, None, 0) for c in ignored),
        ]
        return dict.fromkeys(map(self.key, entries), False)

    def watch(self) -> Check:
        get = self._getter()
        return Check(results_of(get), list(get()))


class OwnLogger(str):
    """The name of a logger whose class is a package's own. Astropy fails to import if its logger exists already."""

    package: str


class LogLevels(Group):
    """By logger's name. Handlers stay in the kernel, where the records go."""

    name, module, may_be_unset, is_plain = "log levels", "logging", True, True
    _DISABLE = ("disable",)
    ALWAYS = ("", _DISABLE)  # the keys that every process has
    _PROBE, _MARK = -7919, -7927  # levels that nobody asks about

    def read(self) -> Values:
        root = self.library.root
        loggers = root.manager.loggerDict.copy().items()
        levels = {self._key(name, each): each.level for name, each in loggers if getattr(each, "level", 0)}
        return {**levels, "": root.level, self._DISABLE: root.manager.disable}

    @staticmethod
    def _key(name: str, logger: object) -> str:
        package = str(type(logger).__module__).partition(".")[0]
        if package in ("logging", "__main__", "nbsafe"):
            return name
        key = OwnLogger(name)
        key.package = package
        return key

    def waits_for(self, key: Any) -> str | None:
        exists = isinstance(self.library.root.manager.loggerDict.get(key), self.library.Logger)
        return key.package if type(key) is OwnLogger and not exists else None

    def defaults(self) -> Values:
        return {"": self.library.WARNING, self._DISABLE: 0}

    def write(self, key: Any, value: Any) -> None:
        if key == self._DISABLE:
            self.library.disable(value)
        else:
            self.library.getLogger(key).setLevel(0 if value is UNSET else value)

    def watch(self) -> Check:
        """Private: setting any logger's level empties the root's cache."""
        root = self.library.root
        root.isEnabledFor(self._PROBE)
        cache = getattr(root, "_cache", {})
        if self._PROBE not in cache:
            return super().watch()
        mark = cache.setdefault(self._MARK, object())  # new after each change, so an old check never holds again
        return Check(results_of(cache.get, self._MARK), mark)


class Environment(Group):
    name, module, may_be_unset, is_plain = "environment variables", "os", True, True

    def __init__(self, library: Any) -> None:
        super().__init__(library)
        self._first = self.read()

    @staticmethod
    def limits_threads(variable: str) -> bool:
        """joblib and Dask set these for each worker, so that the workers together do not swamp the machine."""
        return variable.endswith(("_NUM_THREADS", "_MAX_THREADS", "_MAXIMUM_THREADS", "_THREAD_LIMIT"))

    def read(self) -> Values:
        return {name: value for name, value in self.library.environ.copy().items() if not self.limits_threads(name)}

    def defaults(self) -> Values:
        return self._first

    def write(self, key: Any, value: Any) -> None:
        if value is UNSET:
            self.library.environ.pop(key, None)
        else:
            self.library.environ[key] = value

    def watch(self) -> Check:
        found = self.containers()
        return Check(repeat(found[0]), found[0].copy()) if found else super().watch()

    def containers(self) -> Containers:
        """Private: the dict behind `os.environ`, which need not be decoded."""
        data = getattr(self.library.environ, "_data", None)
        return [data] if type(data) is dict else []


class RecursionLimit(Group):
    name, module, is_plain = "recursion limit", "sys", True

    def read(self) -> Values:
        return {"limit": sys.getrecursionlimit()}

    def defaults(self) -> Values:
        return {"limit": 1000}

    def write(self, key: Any, value: Any) -> None:
        sys.setrecursionlimit(value)

    def watch(self) -> Check:
        return Check.of_result(sys.getrecursionlimit)


class DecimalContext(Group):
    name, module, per_thread = "decimal context", "decimal", True
    _FIELDS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")

    def read(self) -> Values:
        context = self.library.getcontext()
        traps = sorted(signal.__name__ for signal, is_trapped in context.traps.items() if is_trapped)
        return {**{field: getattr(context, field) for field in self._FIELDS}, "traps": traps}

    def defaults(self) -> Values:
        fields = zip(self._FIELDS, (28, "ROUND_HALF_EVEN", -999999, 999999, 1, 0), strict=True)
        return {**dict(fields), "traps": ["DivisionByZero", "InvalidOperation", "Overflow"]}

    def write(self, key: Any, value: Any) -> None:
        context = self.library.getcontext().copy()  # Dask's threads may all have been handed one object
        if key == "traps":
            value = {signal: signal.__name__ in value for signal in context.traps}
        setattr(context, key, value)
        self.library.setcontext(context)

    def watch(self) -> Check:
        get, fields = self.library.getcontext, operator.attrgetter(*self._FIELDS, "traps")
        copy = get().copy()  # its traps point into it, so the check must keep it
        return Check.of_all([Check(map(fields, results_of(get)), fields(copy)), Check(repeat(copy), copy)])


class _InContextVariable(Group):
    """Private: NumPy 2 keeps the whole group in one variable, and gives that a new object at each change."""

    module, per_thread = "numpy", True
    _variable: tuple[str, str]

    def watch(self) -> Check:
        variable = getattr(sys.modules.get(self._variable[0]), self._variable[1], None)
        return super().watch() if variable is None else Check.of_result(variable.get)


class NumpyErrors(_InContextVariable):
    name, _variable = "NumPy's error handling", ("numpy._core.umath", "_extobj_contextvar")

    def read(self) -> Values:
        return {**self.library.geterr(), "call": self.library.geterrcall()}

    def defaults(self) -> Values:
        return {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn", "call": None}

    def write(self, key: Any, value: Any) -> None:
        if key == "call":
            self.library.seterrcall(value)
        else:
            self.library.seterr(**{key: value})


class NumpyPrinting(_InContextVariable):
    name, _variable = "NumPy's print options", ("numpy._core.printoptions", "format_options")

    def read(self) -> Values:
        return dict(self.library.get_printoptions())

    def defaults(self) -> Values:
        return {
            "edgeitems": 3,
            "threshold": 1000,
            "floatmode": "maxprec",
            "precision": 8,
            "suppress": False,
            "linewidth": 75,
            "nanstr": "nan",
            "infstr": "inf",
            "sign": "-",
            "legacy": False,
            "formatter": None,
            "override_repr": None,
        }

    def write(self, key: Any, value: Any) -> None:
        self.library.set_printoptions(**{**self.read(), key: value})  # it resets a formatter that is left out


class PandasOptions(Group):
    """Private: pandas has no public way to read a default, and `get_option` warns about deprecated options."""

    name, module = "pandas options", "pandas"

    def _sections(self, section: Any = None, prefix: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
        config = self.library._config.config
        section = config._global_config if section is None else section
        yield prefix, section
        for name, inner in section.items():
            if type(inner) is dict and prefix + name not in config._registered_options:
                yield from self._sections(inner, f"{prefix}{name}.")

    def read(self) -> Values:
        known = self.library._config.config._registered_options
        found = ((prefix + name, value) for prefix, section in self._sections() for name, value in section.items())
        return {name: value for name, value in found if name in known}

    def defaults(self) -> Values:
        options = self.library._config.config._registered_options.items()
        # That one's default depends on whether the process is a kernel.
        return {name: option.defval for name, option in options if name != "display.max_columns"}

    def write(self, key: Any, value: Any) -> None:
        import warnings

        if key not in self.library._config.config._deprecated_options:
            self.library.set_option(key, value)
            return
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the kernel has already said so
            self.library.set_option(key, value)

    def watch(self) -> Check:
        # The values of all the sections, in one call.
        return Check.of_result(gc.get_referents, *self.containers())

    def containers(self) -> Containers:
        return [section for _, section in self._sections()]


class SklearnConfig(Group):
    name, module, per_thread = "scikit-learn's config", "sklearn", True

    def read(self) -> Values:
        return dict(self.library.get_config())

    def defaults(self) -> Values:
        """Private: what each thread copies. Without it, every option goes."""
        return dict(getattr(sys.modules.get("sklearn._config"), "_global_config", {}))

    def write(self, key: Any, value: Any) -> None:
        self.library.set_config(**{key: value})

    def watch(self) -> Check:
        return Check.of_result(self.library.get_config)


class RcParams(Group):
    """Read as a plain dict, since its own methods choose a backend, and reset the warning filters' memory."""

    name, module = "matplotlib's rcParams", "matplotlib"
    _OF_THE_PROCESS = ("backend", "backend_fallback", "interactive")

    def __init__(self, library: Any) -> None:
        super().__init__(library)
        # `rcParamsOrig` shares its lists with `rcParams`. After the import, they may have been changed in place.
        first, is_new = self._copy(library.rcParamsOrig), is_being_imported(library)
        self._first = {name: value for name, value in first.items() if is_new or type(value) is not list}

    def _copy(self, params: Any) -> Values:
        items = (item for item in dict.items(params) if item[0] not in self._OF_THE_PROCESS)
        return {name: list(value) if type(value) is list else value for name, value in items}

    def read(self) -> Values:
        values = self._copy(self.library.rcParams)
        return {**values, "image.cmap": colormaps.with_colormap(self.library, values["image.cmap"])}

    def defaults(self) -> Values:
        return self._first

    def write(self, key: Any, value: Any) -> None:
        value = colormaps.lend(self.library, value) if type(value) is colormaps.Named else value
        dict.__setitem__(self.library.rcParams, key, list(value) if type(value) is list else value)

    def watch(self) -> Check:
        params, table, *lists = self.containers()
        values = Check.of_result(list, dict.values(params))
        colormap = Check.of_result(table.get, str(dict.get(params, "image.cmap")))
        return Check.of_all([values, Check(repeat(lists), list(map(list, lists))), colormap])

    def containers(self) -> Containers:
        lists = (value for value in dict.values(self.library.rcParams) if type(value) is list)
        return [self.library.rcParams, colormaps.registered(self.library), *lists]


class ColourCodes(Group):
    """A seaborn theme changes what `"b"` or `"r"` means."""

    name, module = "matplotlib's colour codes", "matplotlib"

    def _table(self) -> Any:
        return self.library.colors.get_named_colors_mapping()

    def read(self) -> Values:
        return {code: self._table()[code] for code in self.defaults()}

    def defaults(self) -> Values:
        return dict(self.library.colors.BASE_COLORS)

    def write(self, key: Any, value: Any) -> None:
        self._table()[key] = value

    def watch(self) -> Check:
        return Check.of_result(operator.itemgetter(*self.defaults()), self._table())

    def containers(self) -> Containers:
        return [self._table()]


class TorchDtype(Group):
    name, module = "torch's default dtype", "torch"

    def read(self) -> Values:
        return {"dtype": str(self.library.get_default_dtype()).removeprefix("torch.")}

    def defaults(self) -> Values:
        return {"dtype": "float32"}

    def write(self, key: Any, value: Any) -> None:
        self.library.set_default_dtype(getattr(self.library, value))

    def watch(self) -> Check:
        return Check.of_result(self.library.get_default_dtype)


class JaxConfig(Group):
    name, module = "JAX's config", "jax"

    def __init__(self, library: Any) -> None:
        super().__init__(library)
        # JAX keeps no defaults. If it was imported before anyone looked, they are unknown, and every option goes.
        self._first = self.read() if is_being_imported(library) else {}

    def read(self) -> Values:
        return dict(self.library.config.values)

    def defaults(self) -> Values:
        return self._first

    def write(self, key: Any, value: Any) -> None:
        if key in self.library.config.values:  # else the part of JAX that has the option is not in use here
            self.library.config.update(key, value)

    def watch(self) -> Check:
        """Private: the options' holders, without the dict that `values` builds from them."""
        holders = getattr(self.library.config, "_value_holders", None)
        if holders is None:
            return super().watch()
        value = operator.attrgetter("value")
        return Check.of_result(lambda: list(map(value, holders.values())))


def is_being_imported(module: Any) -> bool:
    """True inside a `when_imported` hook, unless the module was there already."""
    return bool(getattr(module.__spec__, "_initializing", False))


GROUPS: dict[str, type[Group]] = {
    group.name: group
    for group in (
        WarningFilters,
        LogLevels,
        Environment,
        RecursionLimit,
        DecimalContext,
        NumpyErrors,
        NumpyPrinting,
        PandasOptions,
        SklearnConfig,
        RcParams,
        ColourCodes,
        TorchDtype,
        JaxConfig,
    )
}
