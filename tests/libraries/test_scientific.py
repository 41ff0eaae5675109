"""Libraries that start workers on their user's behalf."""

import pytest

from tests.libraries.notebooks import needs


@pytest.fixture(scope="module")
def kernel(shared_kernel):
    shared_kernel.run("""
        import multiprocessing, os
        import numpy as np
        from joblib import Parallel, delayed

        multiprocessing.set_start_method("spawn", force=True)
        pool = multiprocessing.Pool(1)
    """)
    return shared_kernel


@pytest.mark.slow
@needs("sklearn")
def test_scikit_learn_follows_edits_in_warm_workers(kernel):
    kernel.run("""
        from sklearn.base import BaseEstimator, RegressorMixin
        from sklearn.model_selection import GridSearchCV, cross_validate
        X = np.arange(12.0)[:, None]
    """)
    for formula, best in [("self.slope * UNIT", 2), ("self.slope * UNIT * 2", 1)]:
        kernel.portable(f"""
            class Line(RegressorMixin, BaseEstimator):
                def __init__(self, slope=1):
                    self.slope = slope

                def fit(self, X, y):
                    self.pid_ = os.getpid()
                    return self

                def predict(self, X):
                    return X[:, 0] * {formula}
        """)
        kernel.run("UNIT = 3\nsearch = GridSearchCV(Line(), {'slope': [1, 2, 3]}, cv=2, n_jobs=2).fit(X, 6 * X[:, 0])")
        assert kernel.value("search.best_params_") == {"slope": best}
    kernel.run("fitted = cross_validate(Line(), X, X[:, 0], cv=2, n_jobs=2, return_estimator=True)['estimator'][0]")
    assert kernel.value("(type(fitted) is Line, fitted.pid_ != os.getpid())") == (True, True)


@needs("sklearn")
def test_a_warning_from_inside_scikit_learn_points_at_the_users_line(kernel):
    kernel.run("""
        import threading
        from sklearn.dummy import DummyRegressor
        from sklearn.model_selection import cross_val_score

        class Scorer:
            def __init__(self):
                self.lock = threading.Lock()

            def __call__(self, model, X, y):
                return 0.0
    """)
    line = "cross_val_score(DummyRegressor(), np.eye(4), np.ones(4), cv=2, n_jobs=2, scoring=Scorer())"
    (warning,) = kernel.attempt(line).warnings
    assert warning["path"].endswith(".lock")
    assert warning["location"]["source_line"] == line


@needs("scipy")
def test_scipy_differential_evolution(kernel):
    kernel.run("""
        from scipy.optimize import differential_evolution

        def minimize(objective, workers):
            options = dict(seed=0, maxiter=5, popsize=5, polish=False, updating="deferred")
            return differential_evolution(objective, [(-5, 5)], workers=workers, **options).x.tolist()
    """)
    source = "def distance(x):\n    return abs(x[0] - TARGET)\nTARGET = 2"
    kernel.run(source)
    result = kernel.attempt("minimize(distance, 2)")
    assert result.error and "distance" in result.warnings[0]["message"]
    kernel.portable(source)
    assert kernel.value("minimize(distance, 2)") == kernel.value("minimize(distance, 1)")


@needs("emcee")
def test_emcee(kernel):
    kernel.run("""
        import emcee

        def sample(log_probability, pool):
            sampler = emcee.EnsembleSampler(4, 1, log_probability, pool=pool)
            start = emcee.State(np.arange(4.0)[:, None], random_state=np.random.RandomState(0).get_state())
            sampler.run_mcmc(start, 10)
            return sampler.get_chain().tolist()
    """)
    source = "def log_probability(x):\n    return -((x[0] - CENTRE) ** 2)\nCENTRE = 1.5"
    kernel.run(source)
    result = kernel.attempt("sample(log_probability, pool)")
    assert result.error.startswith("ParallelCallError") and "log_probability" in result.warnings[0]["message"]
    kernel.portable(source)
    assert kernel.value("sample(log_probability, pool)") == kernel.value("sample(log_probability, None)")


@needs("pandas")
def test_pandas_accessors_and_subclasses(kernel):
    kernel.portable("""
        import pandas as pd

        @pd.api.extensions.register_series_accessor("metric")
        class Metric:
            def __init__(self, series):
                self.series = series

            def metres(self):
                return self.series * FOOT

        class Survey(pd.DataFrame):
            @property
            def _constructor(self):
                return Survey
    """)
    kernel.portable("def convert(frame):\n    return frame.assign(height=frame.height.metric.metres())")
    kernel.run("FOOT = 0.5\nconverted = pool.apply(convert, (Survey({'height': [2, 4]}),))")
    assert kernel.value("(type(converted) is Survey, converted.height.tolist())") == (True, [1, 2])


@needs("sympy")
def test_sympy_functions_and_lambdified_expressions(kernel):
    kernel.portable("""
        import sympy

        class double(sympy.Function):
            @classmethod
            def eval(cls, argument):
                if argument.is_Number:
                    return 2 * argument

        s = sympy.Symbol("s")
        slope = sympy.lambdify(s, sympy.diff(sympy.sin(s) + s**2, s), "numpy")

        def at(value):
            return (double(s) + 1).subs(s, value)
    """)
    assert kernel.value("[float(y) for y in pool.map(slope, [0.0])]") == [1]
    assert kernel.value("pool.map(at, [3, s]) == [7, double(s) + 1]")


@needs("tqdm")
def test_tqdm_process_map(kernel):
    kernel.run("from tqdm.contrib.concurrent import process_map")
    source = "def taxed(price):\n    return price + TAX\nTAX = 1"
    kernel.run(source)
    result = kernel.attempt("process_map(taxed, [1, 2], max_workers=1)")
    assert result.error and "taxed" in result.warnings[0]["message"]
    kernel.portable(source)
    assert kernel.value("process_map(taxed, [1, 2], max_workers=1, disable=True)") == [2, 3]


@needs("pathos")
def test_multiprocess_and_pathos(kernel):
    kernel.portable("""
        import multiprocess
        from pathos.pools import ProcessPool

        class Length:
            def __init__(self, value):
                self.value = value

        def stretch(length):
            return Length(length.value * STRETCH)

        def stretcher(extra):
            return lambda value: value * STRETCH + extra
    """)
    kernel.run("""
        multiprocess.set_start_method("spawn", force=True)
        workers, seen = ProcessPool(1), []
        for STRETCH in (2, 3):
            (length,) = workers.map(stretch, [Length(1)])
            seen.append((type(length) is Length, length.value, workers.pipe(stretcher(100), 1)))
    """)
    assert kernel.value("seen") == [(True, 2, 102), (True, 3, 103)]
    assert kernel.value("workers.map(lambda x: -x, [1])") == [-1]  # dill needs no marker for this

    result = kernel.attempt("workers.map(id, [{'rows': (n for n in [1])}])")
    assert result.error and "rows" in result.warnings[0]["path"]
    kernel.run("workers.close(); workers.join(); workers.clear()")


@needs("yaml")
def test_yaml_writes_a_modules_name_as_text(kernel):
    kernel.portable("def configured(): pass")
    kernel.run("import yaml\nname = configured.__module__")
    for dump in ("yaml.dump", "yaml.safe_dump"):
        assert kernel.value(f"{dump}([name, name]) == {dump}([str(name), str(name)])")


@pytest.mark.parametrize(
    "launch", ["subprocess.run([sys.executable, 'read.py'], check=True)", "!{sys.executable} read.py"]
)
def test_a_program_started_by_the_same_cell_can_read_an_old_protocol(kernel, launch):
    (kernel.folder / "read.py").write_text(
        "import pathlib, pickle\npathlib.Path('answer').write_text(pickle.load(open('old.pickle', 'rb'))())",
        encoding="utf-8",
    )
    kernel.portable(f"def motto():\n    return MOTTO  # {launch}")  # its own module, or this would change a saved file
    kernel.run(f"""
        import pathlib, pickle, subprocess, sys
        MOTTO = {launch[:4]!r}
        pathlib.Path("old.pickle").write_bytes(pickle.dumps(motto, protocol=2))
        {launch}
    """)
    assert (kernel.folder / "answer").read_text(encoding="utf-8") == launch[:4]
