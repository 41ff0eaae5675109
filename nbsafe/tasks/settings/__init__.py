"""The settings that follow a task from the kernel to its worker. This module is the table of them.

    np.seterr(divide="raise")
    pool.map(ratio, items)      # must raise in the worker too

The table has one class for each group of settings that a library keeps together. The kernel reads a group, and a worker
writes it. `comparing.py` chooses what to send, and `applying.py` gives it to the worker. docs/tasks.md shows the table.
"""
# ruff: noqa: RUF012  (the class attributes are constants)

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

Values = dict[Any, Any]
UNSET: Any = ...  # the value of a setting that does not exist; it survives pickling


class Change(NamedTuple):
    """A setting that a worker may not have at the kernel's value."""

    value: Any
    is_later: bool  # the kernel changed it after the workers' initializer, or a set-up cell, had run
    inherited: tuple[Any, ...]  # what a worker may have begun with: any other value is its own. Empty if unknown.


class SettingsGroup:
    """Settings that one library keeps together. It is made from the library's module, once that has been imported."""

    name: str  # as messages give it
    module: str
    per_thread = False
    may_be_unset = False  # it has no fixed keys; in other groups, a key with no default has an unknown one
    set_by: tuple[str, ...] = ()  # words by which the guard finds the line that set one
    first: Values  # what a new process begins with

    def __init__(self, library: Any) -> None:
        self.library = library

    def read(self) -> Values:
        """Give the present value of each setting, as this thread has it."""
        raise NotImplementedError

    def defaults(self) -> Values:
        """Give what a new process begins with. A group overrides this if its library can add to those."""
        return self.first

    def write(self, key: Any, value: Any) -> None:
        """Set one setting, in a worker. In a group that `may_be_unset`, the value `UNSET` removes it."""
        raise NotImplementedError

    def glance(self) -> object:
        """Give something that stays equal while the settings do. Each call asks, so a slow `read` will not do."""
        return self.read()

    def waits_for(self, key: Any) -> str | None:
        """Name the module that must be imported before this setting can be written, if it has not been."""
        return None

    def changes_results(self, key: Any, value: Any) -> bool:
        """Whether the guard should warn when an unmarked task goes without this value."""
        return bool(self.set_by)


def is_same(one: Any, other: Any) -> bool:
    """Compare two values of a setting."""
    try:
        return one is other or bool(one == other)
    except Exception:  # an array, say
        return False


def name_of(category: type) -> tuple[str, str]:
    """Name a class in the same way in every process. A portable class's module may have an alias's suffix."""
    module = str(category.__module__)
    return module.partition("__")[0] or module, category.__qualname__


class WarningFilters(SettingsGroup):
    """Each filter is a key, in order. A worker does not write them one by one: see filters.py."""

    name, module, may_be_unset = "warning filters", "warnings", True

    @staticmethod
    def key(entry: tuple[Any, ...]) -> tuple[Any, ...]:
        """Give a filter as plain data. It only names the category, whose library a worker then need not import."""
        action, message, category, module, line = entry
        message, module = (
            (each.pattern, each.flags) if hasattr(each, "pattern") else each for each in (message, module)
        )
        categories = category if isinstance(category, tuple) else (category,)
        return action, message, tuple(map(name_of, categories)), module, line

    def holder(self) -> tuple[Any, str]:
        """Give the object and attribute that hold the filters in force.

        Private: with `-X context_aware_warnings`, the default in free-threaded Python, `catch_warnings` keeps its
        filters in a context variable.
        """
        variable = getattr(self.library, "_warnings_context", None)
        context = variable.get(None) if variable else None
        is_own = context is not None and "_filters" in vars(context)
        return (context, "_filters") if is_own else (self.library, "filters")

    def glance(self) -> list[Any]:
        return list(getattr(*self.holder()))

    def read(self) -> Values:
        return dict.fromkeys(map(self.key, self.glance()), True)

    def defaults(self) -> Values:
        """Python's own. False is no filter's value, so they always go, and keep their place among the others."""
        ignored = (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning)
        entries = [
            ("default", None, DeprecationWarning, "__main__", 0),
            *(("ignore", None, c, None, 0) for c in ignored),
        ]
        return dict.fromkeys(map(self.key, entries), False)


class OwnLogger(str):
    """The name of a logger whose class is a package's own. Astropy fails to import if its logger exists already."""

    package: str


class LogLevels(SettingsGroup):
    """By logger's name. Handlers stay in the kernel, where the records go."""

    name, module, may_be_unset = "log levels", "logging", True
    _DISABLE = ("disable",)
    first = {"": 30, _DISABLE: 0}  # the root logger is at WARNING

    def glance(self) -> object:
        root = self.library.root
        loggers = [root, *root.manager.loggerDict.values()]
        return root.manager.disable, [getattr(each, "level", 0) for each in loggers]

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

    def write(self, key: Any, value: Any) -> None:
        if key == self._DISABLE:
            self.library.disable(value)
        else:
            self.library.getLogger(key).setLevel(0 if value is UNSET else value)


class Environment(SettingsGroup):
    """`os.environ`, without the limits on threads. Its defaults are the variables at the time that it is made."""

    name, module, may_be_unset = "environment variables", "os", True

    def __init__(self, library: Any) -> None:
        super().__init__(library)
        self.first = self.read()

    @staticmethod
    def limits_threads(variable: str) -> bool:
        """joblib and Dask set these for each worker, so that the workers together do not swamp the machine."""
        return variable.endswith(("_NUM_THREADS", "_MAX_THREADS", "_MAXIMUM_THREADS", "_THREAD_LIMIT"))

    def read(self) -> Values:
        return {name: value for name, value in self.library.environ.copy().items() if not self.limits_threads(name)}

    def glance(self) -> object:
        """Private: the dict behind `os.environ`, which need not be decoded."""
        return dict(getattr(self.library.environ, "_data", self.library.environ))

    def write(self, key: Any, value: Any) -> None:
        if value is UNSET:
            self.library.environ.pop(key, None)
        else:
            self.library.environ[key] = value


class RecursionLimit(SettingsGroup):
    name, module = "recursion limit", "sys"
    first = {"limit": 1000}

    def read(self) -> Values:
        return {"limit": sys.getrecursionlimit()}

    def write(self, key: Any, value: Any) -> None:
        sys.setrecursionlimit(value)


class DecimalContext(SettingsGroup):
    name, module, per_thread = "decimal context", "decimal", True
    _FIELDS = {"prec": 28, "rounding": "ROUND_HALF_EVEN", "Emin": -999999, "Emax": 999999, "capitals": 1, "clamp": 0}
    first = {**_FIELDS, "traps": ["DivisionByZero", "InvalidOperation", "Overflow"]}
    set_by = ("getcontext", "setcontext", "prec", "rounding")

    def changes_results(self, key: Any, value: Any) -> bool:
        return key in ("prec", "rounding")

    def read(self) -> Values:
        context = self.library.getcontext()
        traps = sorted(signal.__name__ for signal, is_trapped in context.traps.items() if is_trapped)
        return {**{field: getattr(context, field) for field in self._FIELDS}, "traps": traps}

    def write(self, key: Any, value: Any) -> None:
        context = self.library.getcontext().copy()  # Dask's threads may all have been handed one object
        if key == "traps":
            value = {signal: signal.__name__ in value for signal in context.traps}
        setattr(context, key, value)
        self.library.setcontext(context)


class NumpyErrors(SettingsGroup):
    name, module, per_thread = "NumPy's error handling", "numpy", True
    set_by = ("seterr",)
    first = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn", "call": None}

    def changes_results(self, key: Any, value: Any) -> bool:
        return bool(value == "raise")

    def read(self) -> Values:
        return {**self.library.geterr(), "call": self.library.geterrcall()}

    def write(self, key: Any, value: Any) -> None:
        if key == "call":
            self.library.seterrcall(value)
        else:
            self.library.seterr(**{key: value})


class NumpyPrinting(SettingsGroup):
    name, module, per_thread = "NumPy's print options", "numpy", True
    first = {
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

    def read(self) -> Values:
        return dict(self.library.get_printoptions())

    def write(self, key: Any, value: Any) -> None:
        self.library.set_printoptions(**{**self.read(), key: value})  # it resets a formatter that is left out


class PandasOptions(SettingsGroup):
    """Private: pandas has no public way to read a default, and `get_option` warns about deprecated options."""

    name, module = "pandas options", "pandas"
    set_by = ("set_option", "options")

    def __init__(self, library: Any) -> None:
        super().__init__(library)
        self._known_sections = [section for _, section in self._sections()]

    def changes_results(self, key: Any, value: Any) -> bool:
        return bool(key.startswith(("mode.", "future.")) and not key.endswith(("chained_assignment", "_warnings")))

    def glance(self) -> object:
        return list(map(dict.copy, self._known_sections))

    def _sections(self, section: Any = None, prefix: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
        config = self.library._config.config
        section = config._global_config if section is None else section
        yield prefix, section
        for name, inner in section.items():
            if type(inner) is dict and prefix + name not in config._registered_options:
                yield from self._sections(inner, f"{prefix}{name}.")

    def read(self) -> Values:
        known = self.library._config.config._registered_options
        self._known_sections = [section for _, section in self._sections()]  # a package may have added one
        found = ((prefix + name, value) for prefix, section in self._sections() for name, value in section.items())
        return {name: value for name, value in found if name in known}

    def defaults(self) -> Values:
        options = self.library._config.config._registered_options.items()
        # That one's default depends on whether the process is a kernel.
        return {name: option.defval for name, option in options if name != "display.max_columns"}

    def write(self, key: Any, value: Any) -> None:
        if key not in self.library._config.config._deprecated_options:  # `catch_warnings` is not safe for threads
            self.library.set_option(key, value)
            return
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the kernel has already said so
            self.library.set_option(key, value)


class SklearnConfig(SettingsGroup):
    name, module, per_thread = "scikit-learn's config", "sklearn", True
    set_by = ("set_config",)

    def changes_results(self, key: Any, value: Any) -> bool:
        return key in ("transform_output", "enable_metadata_routing", "assume_finite")

    def read(self) -> Values:
        return dict(self.library.get_config())

    def defaults(self) -> Values:
        """Private: what each thread copies. Without it, every option goes."""
        return dict(getattr(sys.modules.get("sklearn._config"), "_global_config", {}))

    def write(self, key: Any, value: Any) -> None:
        self.library.set_config(**{key: value})


class RcParams(SettingsGroup):
    """Read as a plain dict, since its own methods choose a backend, and reset the warning filters' memory.

    The default colormap goes as an object. After `sns.set_theme()` its name is "rocket", which only a process that has
    imported seaborn knows.
    """

    name, module = "matplotlib's rcParams", "matplotlib"
    _OF_THE_PROCESS = ("backend", "backend_fallback", "interactive")

    def __init__(self, library: Any) -> None:
        super().__init__(library)
        # `rcParamsOrig` shares its lists with `rcParams`. After the import, they may have been changed in place.
        first, is_new = self._copy(library.rcParamsOrig), is_being_imported(library)
        self.first = {name: value for name, value in first.items() if is_new or type(value) is not list}

    def _copy(self, params: Any) -> Values:
        items = (item for item in dict.items(params) if item[0] not in self._OF_THE_PROCESS)
        values = {name: list(value) if type(value) is list else value for name, value in items}
        return {**values, "image.cmap": self._colormap(values["image.cmap"])}

    def _colormap(self, name: object) -> Any:
        """Give the colormap with this name, if there is one. Private: `colormaps[name]` makes a copy each time."""
        return self.library.colormaps._cmaps.get(name, name) if isinstance(name, str) else name

    def _name_for(self, colormap: Any) -> str:
        """Give a name for the kernel's colormap. If this worker lacks it, its own name stays free for its package."""
        if self._colormap(colormap.name) == colormap:
            return str(colormap.name)
        self.library.colormaps.unregister("from the kernel")
        self.library.colormaps.register(colormap, name="from the kernel")
        return "from the kernel"

    def glance(self) -> object:
        params = self.library.rcParams
        values = [value.copy() if type(value) is list else value for value in dict.values(params)]
        return self._colormap(params["image.cmap"]), values

    def read(self) -> Values:
        return self._copy(self.library.rcParams)

    def write(self, key: Any, value: Any) -> None:
        if isinstance(value, self.library.colors.Colormap):
            value = self._name_for(value)
        dict.__setitem__(self.library.rcParams, key, list(value) if type(value) is list else value)


class ColourCodes(SettingsGroup):
    """A seaborn theme changes what `"b"` or `"r"` means."""

    name, module = "matplotlib's colour codes", "matplotlib"

    def read(self) -> Values:
        colours = self.library.colors.get_named_colors_mapping()
        return {code: colours[code] for code in self.defaults()}

    def defaults(self) -> Values:
        return dict(self.library.colors.BASE_COLORS)

    def write(self, key: Any, value: Any) -> None:
        self.library.colors.get_named_colors_mapping()[key] = value


class TorchDtype(SettingsGroup):
    name, module = "torch's default dtype", "torch"
    set_by = ("set_default_dtype", "set_default_tensor_type")
    first = {"dtype": "float32"}

    def read(self) -> Values:
        return {"dtype": str(self.library.get_default_dtype()).removeprefix("torch.")}

    def write(self, key: Any, value: Any) -> None:
        self.library.set_default_dtype(getattr(self.library, value))


class JaxConfig(SettingsGroup):
    name, module = "JAX's config", "jax"

    def __init__(self, library: Any) -> None:
        super().__init__(library)
        # JAX keeps no defaults. If it was imported before anyone looked, they are unknown, and every option goes.
        self.first = self.read() if is_being_imported(library) else {}

    def read(self) -> Values:
        return dict(self.library.config.values)

    def write(self, key: Any, value: Any) -> None:
        if key in self.library.config.values:  # else the part of JAX that has the option is not in use here
            self.library.config.update(key, value)


class MpmathPrecision(SettingsGroup):
    name, module = "mpmath's precision", "mpmath"
    set_by = ("dps", "prec")
    first = {"prec": 53}

    def read(self) -> Values:
        return {"prec": self.library.mp.prec}

    def write(self, key: Any, value: Any) -> None:
        self.library.mp.prec = value


class XarrayOptions(SettingsGroup):
    """Those that change a result."""

    name, module = "xarray's options", "xarray"
    set_by = ("set_options",)
    first = {"keep_attrs": "default", "arithmetic_join": "inner"}

    def read(self) -> Values:
        options = self.library.get_options()
        return {key: options[key] for key in self.first}

    def write(self, key: Any, value: Any) -> None:
        self.library.set_options(**{key: value})


def is_being_imported(module: Any) -> bool:
    """True inside a `when_imported` hook, unless the module was there already."""
    return bool(getattr(module.__spec__, "_initializing", False))


GROUPS: dict[str, type[SettingsGroup]] = {group.name: group for group in SettingsGroup.__subclasses__()}
