"""Within its limits, the guard warns exactly when a real worker fails to load an object."""

from pathlib import Path

import pytest

CELLS = Path(__file__).with_name("graphs.py").read_text(encoding="utf-8").split("# %%\n")[1:]


@pytest.mark.parametrize("pickler", ["pickle", "cloudpickle"])
@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param(range(700), marks=pytest.mark.core),
        pytest.param(range(700, 5000), marks=pytest.mark.exhaustive),
    ],
)
def test_the_guard_agrees_with_a_real_worker(notebook, pickler, seeds):
    for cell in CELLS:
        notebook.run(cell)
    verdicts = notebook.value(f"verdicts({pickler!r}, {seeds})")
    assert {seed: (warns, fails) for seed, (warns, fails) in verdicts.items() if warns != fails} == {}
    assert 0.15 < sum(fails for _, fails in verdicts.values()) / len(seeds) < 0.85
