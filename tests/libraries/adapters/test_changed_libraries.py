"""A hook whose target has been renamed, or has other parameters, breaks no call, and gives NB308 at the first one."""

import importlib
import inspect
import types
from unittest import mock

import pytest

from nbsafe.hooks.patches import Patches
from nbsafe.libraries import adapters
from nbsafe.libraries import hooks as hooks_module
from nbsafe.libraries.hooks import Hooks
from tests.kernel import take_faults
from tests.libraries.adapters.conftest import Recorder

pytestmark = pytest.mark.core


@pytest.fixture
def told(monkeypatch):
    """The NB308s that have been shown, in a notebook that has a portable cell."""
    shown = []
    monkeypatch.setattr(hooks_module, "any_portable", lambda: True)
    monkeypatch.setattr(hooks_module.notices, "fault", lambda doing, risk, error: shown.append(doing))
    return shown


@pytest.fixture(scope="module")
def table():
    """Every use of `Hooks.around` by the adapters of the installed libraries, as (owner, name, function, handler)."""
    rows = []

    def around(hooks, owner, name, *args, **kwargs):
        return lambda handler: rows.append((owner, name, getattr(owner, name), handler))

    patches = Patches()
    with mock.patch.object(Hooks, "around", around):
        adapters.install(patches, Recorder)
        for library in [*adapters.ADAPTERS, "multiprocessing.managers", "multiprocessing.connection", "mpire"]:
            try:
                importlib.import_module(library)
            except ImportError:
                continue
    patches.undo()
    assert len(rows) > 10
    return rows


def stand_in(owner, name, parameters):
    """An owner of the same kind, whose only function has this name and these parameters, and returns its arguments."""
    namespace = {"__name__": "library"}
    exec(f"def {name}({', '.join(parameters)}): return [{', '.join(parameters)}]", namespace)
    made = type("Library", (), {}) if isinstance(owner, type) else types.ModuleType("library")
    setattr(made, name, namespace[name])
    return made


def positional_names(function):
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def warns_at_the_call(told, library, name, called, handler):
    told.clear()
    Hooks(Patches(), Recorder).around(library, name)(handler)
    assert not told
    arguments = positional_names(getattr(library, called))
    assert getattr(library, called)(*arguments) == arguments
    return len(told) == 1 and name in told[0]


def test_every_hook_fits_the_installed_libraries(table):
    for _, _, function, handler in table:
        hooks_module._check_parameters(handler, function)


def test_every_hook_with_its_target_renamed(table, told):
    for owner, name, function, handler in table:
        if not hasattr(type, name):  # such as `__init__`, which no class can be without
            library = stand_in(owner, "renamed", positional_names(function))
            assert warns_at_the_call(told, library, name, "renamed", handler), (owner, name)


def test_every_hook_with_a_new_parameter_before_the_others(table, told):
    unnoticed = []
    for owner, name, function, handler in table:
        parameters = positional_names(function)
        place = int(parameters[:1] == ["self"])
        if len(positional_names(handler)) <= 1 + place and "*" in str(inspect.signature(handler)):
            continue  # it passes every argument on unread
        library = stand_in(owner, name, [*parameters[:place], "new", *parameters[place:]])
        if not warns_at_the_call(told, library, name, name, handler):
            unnoticed.append(f"{handler.__module__}.{handler.__name__} for {name}({', '.join(parameters)})")
    assert not unnoticed, "give these handlers the library's names for their parameters:\n" + "\n".join(unnoticed)


def test_no_handler_takes_a_keyword_that_is_meant_for_the_task(table):
    """As in `executor.submit(f, self=1, fn=2)`."""

    def keywords(function):
        parameters = inspect.signature(function).parameters.values()
        return {each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}

    greedy = [
        f"{handler.__module__}.{handler.__name__}: {sorted(extra)}"
        for _, _, function, handler in table
        if "**" in str(inspect.signature(function)) and (extra := keywords(handler) - keywords(function))
    ]
    assert not greedy, "put a `/` after these parameters:\n" + "\n".join(greedy)


def test_an_adapter_that_fails_is_reported_when_its_library_is_used(told):
    library = types.ModuleType("library")
    exec("class Pool:\n    def map(self): return 'mapped'", vars(library))
    with mock.patch.dict("sys.modules", library=library):
        Hooks(Patches(), Recorder).when_imported("library", lambda hooks, module: module.Executor)
    assert not told
    assert (library.Pool().map(), len(told)) == ("mapped", 1)


def test_a_new_optional_parameter_matters_only_when_it_is_given(told):
    library = types.SimpleNamespace(scale=lambda x, factor=2: x * factor)
    Hooks(Patches(), Recorder).around(library, "scale")(lambda proceed, x: -proceed(x))
    assert (library.scale(1), told) == (-2, [])
    assert (library.scale(1, 3), len(told)) == (3, 1)


def test_the_callers_own_mistake_is_not_blamed_on_the_library(told, faults):
    library = types.SimpleNamespace(scale=lambda x: x)
    Hooks(Patches(), Recorder).around(library, "scale", risk="any")(lambda proceed, x: proceed(x))
    with pytest.raises(TypeError, match="missing 1 required"):
        library.scale()
    assert (told, faults()) == ([], [])


def test_a_later_joblib_in_a_kernel(kernel):
    kernel.expects_faults = True
    kernel.run("""
        import importlib.util, pathlib, re, shutil
        shutil.copytree(importlib.util.find_spec("joblib").submodule_search_locations[0], "joblib")
        file = pathlib.Path("joblib/parallel.py")
        file.write_text(re.sub(r"\\b_dispatch\\(", "_send(", file.read_text("utf-8")), "utf-8")
        importlib.invalidate_caches()
        from joblib import Parallel, delayed
        assert Parallel(1)([delayed(abs)(-1)]) == [1]
    """)
    kernel.portable("def double(x): return 2 * x")
    result = kernel.attempt("print(Parallel(2)(delayed(double)(n) for n in (1, 2)))")
    (warning,) = result.warnings
    assert (result.stdout, warning["code"]) == ("[2, 4]\n", "NB308")
    assert "Parallel._dispatch" in warning["message"]
    assert "has no attribute '_dispatch'" in take_faults(kernel.folder)
