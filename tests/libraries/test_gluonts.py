import re

import pytest

from tests.kernel import run_script
from tests.libraries.notebooks import Executed, needs

pytestmark = needs("gluonts")

CODE = """
class Repeat(RepresentablePredictor):
    @validated()
    def __init__(self, prediction_length: int) -> None:
        super().__init__(prediction_length=prediction_length)

    def predict_item(self, item):
        return SampleForecast(np.full((1, self.prediction_length), item["target"][-1] + DRIFT), forecast_start(item))

def shortfall(target, forecast):
    return PRICE * float(np.sum(target - forecast))
"""
PREDICT = (
    "[f.mean.tolist() for f in ParallelizedPredictor(Repeat(prediction_length=2), num_workers=2).predict(history)]"
)
EVALUATE = """Evaluator([0.5], num_workers=1, custom_eval_fn={"shortfall": [shortfall, "sum", "mean"]})(
    actual, list(Repeat(prediction_length=2).predict(history))
)[0]["shortfall"].item()"""


@pytest.fixture(scope="module")
def kernel(shared_kernel):
    shared_kernel.run("""
        import multiprocessing
        from pathlib import Path
        import numpy as np, pandas as pd
        from gluonts.core.component import validated
        from gluonts.dataset.util import forecast_start
        from gluonts.evaluation import Evaluator
        from gluonts.model.forecast import SampleForecast
        from gluonts.model.predictor import ParallelizedPredictor, RepresentablePredictor

        multiprocessing.set_start_method("spawn", force=True)
        days = pd.period_range("2020-01-01", periods=6, freq="D")
        actual = [pd.Series(np.arange(6.0) + shop, days) for shop in range(2)]
        history = [{"start": days[0], "target": series.values[:4]} for series in actual]
        DRIFT, PRICE = 0, 10
    """)
    return shared_kernel


@pytest.mark.parametrize(("call", "name"), [(PREDICT, "Repeat"), (EVALUATE, "shortfall")], ids=["predict", "evaluate"])
def test_unmarked_code_is_an_error_not_a_hang(kernel, call, name):
    kernel.run(CODE)
    result = kernel.attempt(call, timeout=60)
    assert result.error.startswith("ParallelCallError")
    assert name in result.warnings[0]["message"]


def test_the_parallelized_predictor_follows_the_notebook(kernel):
    kernel.portable(CODE)
    for drift in (100, 0):
        kernel.run(f"DRIFT = {drift}")
        assert kernel.value(PREDICT) == [[3 + drift] * 2, [4 + drift] * 2]


def test_its_workers_get_values_that_no_file_would_hold(kernel):
    kernel.portable(CODE.replace("+ DRIFT", "+ LEVELS[700]"))
    kernel.run("LEVELS = np.arange(1000)")
    assert kernel.value(PREDICT) == [[703] * 2, [704] * 2]


def test_what_a_predictor_is_given_goes_with_it(kernel):
    kernel.portable("""
        from gluonts.core import serde

        @serde.dataclass
        class Margin:
            share: float

            def of(self, level):
                return level * self.share + DRIFT

        def last(target):
            return target[-1] * PRICE

        def as_samples(level):
            return np.full((1, 1), level)
    """)
    kernel.portable("""
        class Ruled(RepresentablePredictor):
            @validated()
            def __init__(self, rule, margin) -> None:
                super().__init__(prediction_length=1)
                self.rule, self.margin = rule, margin

            def predict_item(self, item):
                return SampleForecast(as_samples(self.margin.of(self.rule(item["target"]))), forecast_start(item))
    """)
    kernel.run("DRIFT = 1\nforecasts = ParallelizedPredictor(Ruled(last, Margin(share=2)), 1).predict(history)")
    assert kernel.value("[forecast.mean.item() for forecast in forecasts]") == [61, 81]


def test_a_worker_that_dies_is_an_error_not_a_hang(kernel):
    kernel.portable(CODE.replace("return SampleForecast", "__import__('os')._exit(3); return SampleForecast"))
    assert "exit code 3" in kernel.attempt(PREDICT, timeout=60).error


def test_the_evaluator(kernel):
    kernel.portable(CODE)
    kernel.run("DRIFT = 0")
    assert kernel.value(EVALUATE) == 60


def test_a_serialized_predictor_opens_in_a_script(kernel):
    kernel.portable(CODE)
    kernel.run("DRIFT = 5\nPath('saved').mkdir()\nRepeat(prediction_length=1).serialize(Path('saved'))")
    kernel.run("DRIFT = 9\nPath('later').mkdir()\nRepeat(prediction_length=1).serialize(Path('later'))")
    printed = run_script(
        kernel.folder,
        """
        from pathlib import Path
        import numpy as np, pandas as pd
        from gluonts.model.predictor import Predictor

        item = {"start": pd.Period("2020-01-01"), "target": np.ones(3)}
        print(Predictor.deserialize(Path("saved")).predict_item(item).mean.item())
        """,
    )
    assert printed == "6.0"


def test_example(tmp_path):
    example = Executed("gluonts_forecasting", tmp_path)
    median, generous = map(float, re.findall(r"costs (\S+) a day", example.printed))
    assert generous < median
    assert (example.warnings, example.plots) == ([], 1)
