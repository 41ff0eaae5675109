import logging
import sys
from types import SimpleNamespace

import pytest

from nbsafe.hooks.patches import Patches
from nbsafe.libraries import adapters


class Recorder:
    """A listener that writes down what it hears, and answers with `refusal` if that is set."""

    def __init__(self):
        self.departures, self.failures, self.lost, self.started = [], [], [], []
        self.refusal = None
        self.patches = Patches()

    def departing(self, route, objects):
        self.departures.append(SimpleNamespace(**route._asdict(), objects=objects))

    def cannot_pickle(self, route, objects, error):
        self.failures.append((SimpleNamespace(**route._asdict(), objects=objects), error))

    def cannot_load(self, route, objects, raised):
        self.cannot_pickle(route, objects, raised)
        return self.refusal

    def sending_names(self, route, named):
        return self.cannot_load(route, named, None)

    def cannot_return(self, route, error, kind, culprit=None):
        self.lost.append((kind, culprit, route.hangs))
        return self.refusal

    def workers_started(self, pool, start_method, has_ended=None):
        self.started.append((pool, start_method))

    def retires_workers(self, pool):
        return False

    def only_departure(self):
        (departure,) = self.departures
        return departure


@pytest.fixture
def faults(caplog):
    """What adapters have logged instead of raising. This is how a library's moved private name shows."""
    caplog.set_level(logging.DEBUG, logger="nbsafe")
    return lambda: [
        logging.Formatter().format(record)
        for stage in ("setup", "call")
        for record in caplog.get_records(stage)
        if record.name == "nbsafe"
    ]


@pytest.fixture
def heard(faults):
    """The adapters, installed in this process with a `Recorder`."""
    recorder = Recorder()
    adapters.install(recorder.patches, lambda: recorder)
    yield recorder
    recorder.patches.undo()
    if (loky := sys.modules.get("joblib.externals.loky.reusable_executor")) and loky._executor is not None:
        loky._executor.shutdown(kill_workers=True)
    assert not faults()


@pytest.fixture
def stranded(monkeypatch):
    """A function that pickles by name here, but that a spawned worker cannot find: as one from a notebook."""

    def stranded(value=None):
        return value

    stranded.__module__, stranded.__qualname__ = "__main__", "stranded"
    monkeypatch.setattr(sys.modules["__main__"], "stranded", stranded, raising=False)
    return stranded
