"""NB310 comes exactly when the draws really do repeat."""

import multiprocessing

import pytest

pytestmark = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")

HELPERS = """
import collections, operator, random
import numpy.random
rng, legacy, plain = np.random.default_rng(), np.random.RandomState(), random.Random()
streams, root = rng.spawn(2), np.random.SeedSequence()

class Walker:
    def __init__(self):
        self.rng = np.random.default_rng()
    def step(self, _=None):
        return self.rng.random()

walker = Walker()
hidden = collections.UserList([collections.UserDict(deep=random.Random())])

def draw_with(generator):
    return generator.random()

def draw_for(_, rng):
    return rng.random()

def unpacking(item):
    _, generator = item
    return generator.random()

def made_with(generator):
    return lambda: generator.random()

def in_a_library(name, *args):
    return operator.attrgetter(name)(np.random)(*args)

def own_generator():
    global rng
    rng = np.random.default_rng()

def fixed_generator():
    global rng
    rng = np.random.default_rng(0)

def in_new_workers(task, initializer=None, items=range(2)):
    with fork.Pool(2, initializer, maxtasksperchild=1) as pool:
        return pool.map(task, items, chunksize=1)

def in_joblib(tasks):
    return Parallel(2, batch_size=1)(tasks)
"""

TASKS = {
    "return rng.normal()": True,
    "return legacy.rand()": True,
    "return plain.random()": True,
    "return np.random.random()": True,
    "return draw_with(rng)": True,
    "return walker.step()": True,
    "return walker.rng.random()": True,
    "return hidden.data[0].data['deep'].random()": True,
    "return np.random.default_rng(i).random() + len([rng, hidden])": False,
    "return in_a_library('random')": True,
    "return in_a_library('random', 1000 * (i + 1))[0]": True,
    "return in_a_library('random', 1_000_000)[0]": True,
    "in_a_library('seed', i); return in_a_library('random')": False,
    "return rng.spawn(1)[0].random()": True,
    "return rng.spawn(2)[i].random()": False,
    "return np.random.default_rng([i, root.entropy]).random()": False,
    "return random.random()": False,
    "np.random.seed(i); return np.random.random()": False,
    "plain.seed(i); return plain.random()": False,
    "np.random.seed(0); return np.random.random() + i": False,
    "return np.random.default_rng().random()": False,
    "rng = np.random.default_rng(i); return rng.random()": False,
    "return streams[i].random()": False,
    "return Walker().step()": False,
    "own_generator(); return rng.random()": False,
    "chosen = np.random.default_rng(i) or rng; return chosen.random()": False,
}

CALLS = {
    "in_new_workers(task, own_generator)": False,
    "in_new_workers(walker.step)": True,
    "in_new_workers(numpy_task, np.random.seed)": False,
    "in_joblib(delayed(task)(i) for i in range(2))": True,
    "in_joblib(delayed(lambda: rand())() for i in range(2))": True,
    "in_joblib(delayed(numpy_task)(i) for i in range(2))": False,
    "in_joblib(delayed(Walker().step)() for i in range(2))": False,
    "in_joblib(delayed(lambda own=Walker(): own.step())() for i in range(2))": False,
    "in_joblib(delayed(draw_with)(each) for each in rng.spawn(2))": False,
    "in_joblib(delayed(draw_with)(np.random.default_rng(i)) for i in range(2))": False,
    "in_joblib(delayed(draw_with)(rng) for i in range(2))": True,
    "in_joblib(delayed(lambda i, rng: rng.spawn(2)[i].random())(i, rng) for i in range(2))": False,
    "in_joblib(delayed(draw_for)(i, rng=rng) for i in range(2))": True,
    "in_joblib(delayed(walker.step)() for i in range(2))": True,
    "in_joblib(delayed(made_with(rng))() for i in range(2))": True,
    "in_joblib(delayed(made_with(each))() for each in streams)": False,
    "in_joblib([delayed(task)(0)])": False,
    "in_new_workers(task, items=[0])": False,
    "in_new_workers(task, fixed_generator)": True,
    "in_new_workers(numpy_task, functools.partial(np.random.seed, 0))": True,
    "in_new_workers(functools.partial(draw_for, rng=rng))": True,
    "in_new_workers(unpacking, items=[(0, rng), (1, rng)])": True,
    "in_new_workers(unpacking, items=enumerate(streams))": False,
    "in_one_worker()": False,
    "in_processes(1)": False,
    "in_processes(2)": True,
}

MORE_HELPERS = """
from numpy.random import rand

def task(_):
    return rng.random()

def numpy_task(_):
    return np.random.random()

def in_one_worker():
    with fork.Pool(1) as pool:
        return pool.map(task, range(2), chunksize=1)

def in_processes(count):
    answers = fork.SimpleQueue()
    for _ in range(count):
        process = fork.Process(target=lambda: answers.put(task(0)))
        process.start()
        process.join()
    return [answers.get() for _ in range(count)]
"""


def repeats_and_codes(notebook, call):
    result = notebook.attempt(f"draws = {call}\nlen(set(draws)) < len(draws)")
    assert result.error is None, result.traceback
    return result.value == "True", [warning["code"] for warning in result.warnings]


@pytest.mark.parametrize("marker", ["", "%%portable\n"], ids=["unmarked", "portable"])
def test_each_kind_of_task(notebook, marker):
    notebook.run(marker + HELPERS)
    for body, repeats in TASKS.items():
        notebook.run(f"{marker}def task(i): {body}")
        assert repeats_and_codes(notebook, "in_new_workers(task)") == (repeats, ["NB310"] * repeats), body


def test_each_kind_of_call(notebook):
    notebook.run(HELPERS + MORE_HELPERS)
    for call, repeats in CALLS.items():
        assert repeats_and_codes(notebook, call) == (repeats, ["NB310"] * repeats), call


@pytest.mark.slow
@pytest.mark.parametrize("seed", ["", "0"])
@pytest.mark.parametrize("library", ["joblib", "distributed"])
def test_a_generator_from_a_setup_cell_repeats_only_with_a_fixed_seed(new_notebook, library, seed):
    call = "Parallel(2)(delayed(task)(i) for i in range(2))"
    if library == "distributed":
        pytest.importorskip(library)
        new_notebook.run("""
            from distributed import Client
            client = Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
        """)
        call = "client.gather(client.map(task, range(2)))"
    new_notebook.run(f"%%portable --setup\nimport numpy as np\nrng = np.random.default_rng({seed})")
    new_notebook.portable("""
        import os, time
        def task(i):
            Path(f"{os.getppid()}-{i}").touch()
            while not Path(f"{os.getppid()}-{1 - i}").exists():
                time.sleep(0.01)
            return rng.random()
    """)
    assert repeats_and_codes(new_notebook, call) == (bool(seed), ["NB310"] * bool(seed))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "draw"),
    [
        ("torch", "torch.rand(1).item()"),
        ("pandas", "tuple(pandas.Series(range(999)).sample(5))"),
        ("scipy.stats", "scipy.stats.norm.rvs()"),
    ],
)
def test_a_draw_inside_a_library(new_notebook, library, draw):
    if new_notebook.attempt(f"import {library}").error:
        pytest.skip(f"needs {library}")
    new_notebook.run(f"{HELPERS}\ndef task(_): return {draw}")
    assert repeats_and_codes(new_notebook, "in_new_workers(task)") == (True, ["NB310"])


@pytest.mark.slow
def test_the_seed_that_an_svm_never_uses(new_notebook):
    if new_notebook.attempt("from sklearn.svm import SVC").error:
        pytest.skip("needs scikit-learn")
    new_notebook.run(HELPERS + "def task(i): return SVC().fit([[0], [1]], [0, 1]).predict([[i]])[0]")
    assert repeats_and_codes(new_notebook, "in_new_workers(task)") == (False, [])


@pytest.mark.slow
def test_the_sampler_of_an_optuna_study(new_notebook):
    pytest.importorskip("optuna")
    new_notebook.portable("""
        import optuna
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=1))
        def task(_):
            return study.ask().suggest_float("x", 0, 1)
    """)
    call = "Parallel(2, batch_size=1)(delayed(task)(i) for i in range(4))"
    assert repeats_and_codes(new_notebook, call) == (True, ["NB310"])


def test_a_sweep_that_begins_with_its_control_case(notebook):
    notebook.portable("rng = np.random.default_rng()\ndef trial(noise): return rng.normal(0, noise) if noise else 0")
    call = "Parallel(2, batch_size=1)(delayed(trial)(noise) for noise in [0] * 6 + [1] * 2)[6:]"
    assert repeats_and_codes(notebook, call) == (True, ["NB310"])
