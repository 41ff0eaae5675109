"""What was pickled to a file opens later, and `%portable clean` does not spoil that."""

import shutil
import subprocess
import sys

import pytest

from tests.kernel import environment, run_script
from tests.notebooks import play
from tests.workers import with_workers

pytestmark = pytest.mark.core

SAVING = """
    # %%
    UNIT = "kg"
    def rounded(x): return round(x, 1)
    # %% portable
    import enum
    class Kind(enum.Enum):
        NET = 1
    class Mass:
        def __init__(self, amount): self.amount, self.kind = amount, Kind.NET
        def __str__(self): return f"{rounded(self.amount)} {UNIT} {self.kind.name}"
    # %%
    import joblib, pickle
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        with open(f"mass{protocol}.pkl", "wb") as file:
            pickle.dump(Mass(3.14), file, protocol)
    joblib.dump(Mass(3.14), "mass.joblib");
"""
LOADING = """
import joblib, pickle
masses = [pickle.load(open(f"mass{protocol}.pkl", "rb")) for protocol in range(6)] + [joblib.load("mass.joblib")]
"""
EXPECTED = ["3.1 kg NET"] * 7


@pytest.fixture
def saved(start_kernel, tmp_path):
    kernel = start_kernel()
    play(kernel, SAVING)
    kernel.close()
    return tmp_path


def test_it_opens_in_a_script_and_a_new_kernel_and_can_be_saved_and_sent_again(saved, start_kernel):
    again = "pickle.dump(masses, open('again.pkl', 'wb'), 2); joblib.dump(masses, 'again.joblib')"
    assert run_script(saved, f"{LOADING}print(list(map(str, masses))); {again}") == repr(EXPECTED)
    kernel = with_workers(start_kernel())
    kernel.run(LOADING + "UNIT = 'this notebook has its own'")
    assert kernel.value("[str(mass) for mass in masses]") == EXPECTED
    assert kernel.value("[remote(str, mass) for mass in masses]") == EXPECTED
    assert kernel.value("[str(mass) for mass in joblib.load('again.joblib')]") == EXPECTED
    assert kernel.value("[str(mass) for mass in pickle.load(open('again.pkl', 'rb'))]") == EXPECTED


def test_after_the_same_cell_has_run_it_is_an_instance_of_the_notebooks_class(saved, start_kernel):
    kernel = start_kernel()
    play(kernel, SAVING[: SAVING.rindex("    # %%")])
    kernel.run(LOADING)
    assert kernel.value("[type(mass) is Mass and mass.kind is Kind.NET for mass in masses]") == [True] * 7


def test_without_the_store_new_protocols_open_and_old_ones_say_what_is_missing(saved):
    shutil.rmtree(saved / "store")
    assert run_script(saved, "import pickle; print(pickle.load(open('mass4.pkl', 'rb')))") == EXPECTED[0]
    command = [sys.executable, "-c", "import pickle; pickle.load(open('mass2.pkl', 'rb'))"]
    error = subprocess.run(
        command, cwd=saved, env=environment(saved), capture_output=True, text=True, timeout=60
    ).stderr
    message = error.splitlines()[-1]
    assert "ModuleNotFoundError" in message and "nbsafe.cells.kind_" in message
    assert str(saved / "store") in message and "Run that cell again" in message and "NBSAFE_DIR" in message


def test_a_note_names_the_globals_that_go_into_a_file(kernel):
    kernel.portable("TOKEN = 'hunter2'\nclass Client:\n    def headers(self): return TOKEN")
    kernel.run("import joblib, pickle")
    for saving in ("joblib.dump(Client(), 'a')", "pickle.dump(Client(), open('b', 'wb'))", "pickle.dumps(Client(), 2)"):
        [note] = kernel.run(saving + ";").diagnostics
        assert (note["code"], note["severity"]) == ("NB403", "note")
        assert "TOKEN" in note["message"] and "hunter2" not in str(note)
        assert "needs nbsafe" in note["text"] and "%portable export" in note["text"]


def test_the_first_saved_file_says_that_it_needs_nbsafe(kernel):
    kernel.portable("import joblib\nclass Plain: pass")
    [note] = kernel.run("joblib.dump(Plain(), 'a');").diagnostics
    assert note["message"] == "opening the saved file needs nbsafe" and "%portable export" in note["help"]
    assert not kernel.run("joblib.dump(Plain(), 'b');").diagnostics


def test_a_save_that_changes_what_earlier_files_mean_warns(kernel):
    kernel.portable("import pickle\nGAIN = 2\ndef amplify(x): return GAIN * x")
    kernel.run("pickle.dumps(amplify, 2);")
    kernel.run("pickle.dumps(amplify, 2);")
    kernel.run("GAIN = 3\npickle.dumps(amplify, 4);")
    [warning] = kernel.attempt("pickle.dumps(amplify, 2);").warnings
    assert warning["code"] == "NB409" and "`amplify`" in warning["message"]


def test_joblib_saves_the_lambdas_and_closures_of_a_portable_cell(kernel):
    cell = """
        import joblib
        def shifter(by): return lambda x: x + by + POWER
        steps = [lambda x: x**POWER, shifter(10)]
    """
    kernel.portable(cell)
    kernel.run("for POWER in (2, 3): joblib.dump(steps, f'{POWER}.joblib')")
    script = "import joblib; print([[f(2) for f in steps] for steps in map(joblib.load, ['2.joblib', '3.joblib'])])"
    assert run_script(kernel.folder, script) == "[[4, 14], [8, 15]]"
    assert "PicklingError" in kernel.attempt("joblib.dump(lambda: 1, 'unmarked')").error


def test_values_reach_the_store_only_for_a_pickle_that_holds_a_name_alone(fresh):
    fresh.portable("TOKEN = 'hunter2'\nclass Client:\n    def headers(self): return TOKEN")
    source = """
        import cloudpickle, copy, inspect, joblib, pickle, typing
        remote(Client().headers), pickle.loads(pickle.dumps(Client())), cloudpickle.dumps(Client), joblib.hash(Client())
        copy.deepcopy(Client()), inspect.getsource(Client), inspect.getdoc(Client.headers), typing.get_type_hints(Client)
        joblib.Parallel(2)(joblib.delayed(Client.headers)(Client()) for _ in range(3));
    """
    assert not fresh.run(source).diagnostics
    stored = [path.read_bytes() for path in (fresh.folder / "store").rglob("*") if path.is_file()]
    assert stored and not any(b"hunter2" in content for content in stored)


def test_two_notebooks_with_the_same_cell_keep_their_own_values(start_kernel, tmp_path):
    for unit in ("kg", "lb"):
        kernel = start_kernel(JPY_SESSION_NAME=f"{unit}.ipynb")
        kernel.portable("class Mass:\n    def __str__(self): return UNIT")
        kernel.run(f"import pickle\nUNIT = {unit!r}\nwith open(UNIT, 'wb') as file: pickle.dump(Mass(), file, 2)")
    assert run_script(tmp_path, "import pickle; print(*[pickle.load(open(u, 'rb')) for u in ('kg', 'lb')])") == "kg lb"


def test_a_module_imports_by_name_with_the_cells_that_it_calls(kernel):
    kernel.portable("import math\ndef is_even(n): return n == 0 or is_odd(math.floor(n) - 1)")
    kernel.portable("def is_odd(n): return n != 0 and is_even(n - 1)")
    module = kernel.value("str(is_even.__module__)")
    assert run_script(kernel.folder, f"from {module} import is_even; print(is_even(4), is_even(3))") == "True False"


def test_clean_keeps_what_saved_files_need_unless_told_otherwise(saved, start_kernel):
    def modules():
        return sorted(path.name.rpartition("_")[0] for path in (saved / "store" / "v1" / "cells").iterdir())

    kernel = start_kernel()
    kernel.portable("def dropped(): pass")
    kernel.portable("def current(): pass\ndel dropped\nimport gc; gc.collect();")
    assert "Would free" in kernel.run("%portable clean --dry-run").stdout
    assert modules() == ["current", "dropped", "kind"]
    report = kernel.run("%portable clean").stdout
    assert str(saved / "store") in report and "values for saved files" in report
    assert modules() == ["current", "kind"]
    assert run_script(saved, f"{LOADING}print(list(map(str, masses)))") == repr(EXPECTED)
    kernel.run("%portable clean --all")
    assert modules() == ["current"] and not list((saved / "store" / "v1" / "values").iterdir())


def test_names_from_one_cell_open_when_another_name_has_brought_part_of_it(kernel):
    kernel.portable("def first(): return 1\ndef second(): return 2")
    kernel.portable("def third(): return first() + 2")
    data = kernel.value("__import__('pickle').dumps([third, second], 2)")
    assert run_script(kernel.folder, f"import pickle; print([each() for each in pickle.loads({data!r})])") == "[3, 2]"


@pytest.mark.parametrize("restart", [False, True])
def test_a_file_opens_as_the_present_class_unless_that_or_what_it_reads_has_changed(start_kernel, restart):
    cell = """
        import dataclasses, enum, pickle
        UNIT = "kg"
        class Kind(enum.Enum):
            NET = 1
        @dataclasses.dataclass
        class Mass:
            kind: Kind = Kind.NET
            def describe(self): return UNIT, self.kind is Kind.NET
    """
    kernel = start_kernel()
    kernel.portable(cell)
    data = kernel.value("pickle.dumps(Mass())")
    kind_first = kernel.value("pickle.dumps((Kind.NET, Mass()))")
    kernel.run("first = Mass")
    kernel = start_kernel() if restart else kernel
    for edited in (cell, cell + "    def neighbour(): pass"):
        kernel.portable(edited)
        assert kernel.value(f"pickle.loads({data!r}) == Mass()") is True
    kernel.portable(cell.replace("return UNIT", "return 2 * UNIT"))
    kernel.run("import gc; gc.collect()")  # after a restart, the first run's class goes
    assert kernel.value(f"pickle.loads({kind_first!r})[1].describe()") == ("kg", True)
    kernel.run("gc.collect()")
    result = kernel.run(f"old = pickle.loads({data!r})")
    assert "NB405" in [note["code"] for note in result.diagnostics]
    assert kernel.value("isinstance(old, Mass), old.describe()") == (False, ("kg", True))


def test_a_file_from_a_notebook_with_other_values_keeps_its_own(start_kernel):
    cell = "import pickle\nUNIT = {!r}\nclass Mass:\n    def unit(self): return UNIT"
    first, second = start_kernel(), start_kernel()
    first.portable(cell.format("kg"))
    second.portable(cell.format("lb"))
    assert second.value(f"pickle.loads({first.value('pickle.dumps(Mass())')!r}).unit()") == "kg"


def test_each_file_keeps_its_values_here_and_in_workers(start_kernel):
    kernel = start_kernel()
    kernel.portable("import pickle\nclass Model:\n    def gain(self): return GAIN")
    files = kernel.value("[pickle.dumps(Model()) for globals()['GAIN'] in (2, 5)]")
    kernel = with_workers(start_kernel())
    for index, gain in [(1, 5), (0, 2), (1, 5)]:
        kernel.run(f"import pickle\nmodel = pickle.loads({files[index]!r})")
        assert kernel.value("model.gain(), remote(model.gain)") == (gain, gain)
    kernel.run(f"models = [pickle.loads(file) for file in {files!r}]")
    kernel.portable("def gains(given): return [each.gain() for each in given + models]")
    assert kernel.value("gains(models), remote(gains, models)") == ([2, 5, 2, 5],) * 2
