"""A definition that is handed to a library: only listed registrars run again, and other entries go as data."""

import importlib.util

import pytest

from tests.notebooks import play

pytestmark = pytest.mark.core

LIBRARY = """
import threading
JOBS, PLUGINS, _HIDDEN = [], {}, threading.local()
def dispatch_job(function):
    JOBS.append(function)
    with open("jobs.txt", "a") as log:
        log.write(function.__name__ + " ")
    return function
def register(name, function): PLUGINS[name] = function
def plugin(function):
    PLUGINS[function.__name__] = function
    return function
def register_hidden(function): _HIDDEN.function = function
def register_on(holder, function): holder.hook = function
class Catalogue:
    def __init__(self): self.entries = {}
    def add(self, cls): self.entries[cls.__name__] = cls
catalogue = Catalogue()
"""


@pytest.fixture
def library(fresh):
    (fresh.folder / "works.py").write_text(LIBRARY, encoding="utf-8")
    fresh.run("import importlib; importlib.invalidate_caches()")
    return fresh


def test_a_call_with_an_effect_happens_once_and_kept_entries_arrive(library):
    notebook = """
        # %% portable
        import works
        def train(): return 1
        @works.dispatch_job
        def evaluate(): return 2
        def double(x): return 2 * x
        # %%
        assert remote(double, 2) == 4
        assert open("jobs.txt").read() == "evaluate "
        # %% portable
        class Cube: pass
        def cubed(x): return x**POWER
        works.register("cubed", cubed)
        works.catalogue.add(Cube)
        POWER = 3
        def look_up(name): return __import__("works").PLUGINS[name](2), list(__import__("works").catalogue.entries)
        # %%
        assert remote(look_up, "cubed") == (8, ["Cube"])
        # %% portable
        @works.plugin
        def halved(x): return x / 2
        def through_the_module(name): return works.PLUGINS[name](8)
        # %%
        assert remote(through_the_module, "halved") == 4
    """
    play(library, notebook)


def test_a_bare_call_is_never_made_again_and_one_whose_entry_cannot_be_seen_is_warned_of(library):
    library.portable(
        "import works\ndef train(): return 1\ndef jobs(): return len(works.JOBS)\nworks.dispatch_job(train)"
    )
    assert library.value("remote(jobs), open('jobs.txt').read()") == (1, "train ")
    [warning] = library.attempt("%%portable\nworks.register_hidden(train)").warnings
    assert (warning["code"], warning["path"]) == ("NB307", "works.register_hidden → train")
    library.portable("own = works.Catalogue()\nworks.register_on(own, train)\ndef hooked(): return own.hook is train")
    assert library.value("remote(hooked)")


@pytest.mark.skipif(importlib.util.find_spec("gymnasium") is None, reason="needs gymnasium")
def test_gymnasium_is_a_listed_registrar(fresh):
    notebook = """
        # %% portable
        import gymnasium
        class Corridor(gymnasium.Env):
            action_space = observation_space = gymnasium.spaces.Discrete(3)
        gymnasium.register(id="Corridor-v0", entry_point=Corridor)
        def make(name): return type(gymnasium.make(name).unwrapped).__name__
        # %%
        assert remote(make, "Corridor-v0") == "Corridor"
    """
    play(fresh, notebook)
