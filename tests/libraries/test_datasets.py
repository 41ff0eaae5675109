"""Hugging Face's `datasets` finds its cache by a hash of the function's pickle."""

import pytest

from tests.libraries.notebooks import needs

pytestmark = [needs("datasets"), pytest.mark.slow, pytest.mark.differential]

CELL = """
WIDTH = 2
SKIPPED = {"pecan", "cashew", "hazel"}

class Clipper:
    def __call__(self, word):
        return "" if word in SKIPPED else word[:WIDTH]

clipper = Clipper()

def clip(row):
    return {"short": clipper(row["word"])}
"""
MAP = """
import datasets, os
datasets.disable_progress_bars()
if not os.path.exists("nuts"):
    datasets.Dataset.from_dict({"word": ["walnut", "pecan"]}).save_to_disk("nuts")

def clipped():
    short = list(datasets.load_from_disk("nuts").map(clip)["short"])
    return short, sum(name.startswith("cache-") for name in os.listdir("nuts"))
"""


def test_the_cache_is_found_after_a_restart_and_missed_after_a_change(start_kernel, tmp_path):
    def start(seed):
        offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        kernel = start_kernel(HF_HOME=str(tmp_path / "hf"), PYTHONHASHSEED=seed, **offline)
        kernel.run(MAP)
        return kernel

    first = start("1")
    first.portable(CELL)
    assert first.value("clipped(), clipped()") == ((["wa", ""], 1), (["wa", ""], 1))
    first.close()

    second = start("2")
    second.portable("def unrelated(): pass")
    for _ in range(2):
        second.portable(CELL)
        assert second.value("clipped()") == (["wa", ""], 1)
    second.run("WIDTH = 3")
    assert second.value("clipped()") == (["wal", ""], 2)
    second.run("SKIPPED.remove('pecan')")
    assert second.value("clipped()") == (["wal", "pec"], 3)
    second.portable(CELL.replace("word[:WIDTH]", "word[-WIDTH:]"))
    assert second.value("clipped()") == (["ut", ""], 4)
