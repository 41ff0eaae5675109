"""What earlier releases stored must go on opening.

`formats/N` holds a store and pickles of format N. They are never written again: a new format gets a new folder, from
`python tests/saved/write_formats.py N`.
"""

import shutil
import sys

import pytest

from nbsafe.snapshot.records import FORMAT
from tests.kernel import run_script
from tests.saved.write_formats import FORMATS

pytestmark = pytest.mark.core


@pytest.fixture(params=sorted(path.name for path in FORMATS.glob("*")))
def folder(request, tmp_path):
    shutil.copytree(FORMATS / request.param, tmp_path, dirs_exist_ok=True)
    for path in tmp_path.rglob("*"):
        path.chmod(0o700)
    return tmp_path


def test_the_present_format_has_its_fixture():
    assert (FORMATS / str(FORMAT) / "store").is_dir()


@pytest.mark.parametrize("name", ["protocol2.pickle", "protocol4.pickle", "protocol5.pickle", "saved.joblib"])
def test_saved_objects(folder, name):
    needs(folder, name)
    load = f"joblib.load({name!r})" if name.endswith("joblib") else f"pickle.load(open({name!r}, 'rb'))"
    script = f"import joblib, pickle; mass, error = {load}; print(mass.describe(), repr(error))"
    assert run_script(folder, script) == "3 kg NET True 17 70000 0.333 TooHeavy('5 > 3')"


@pytest.mark.slow
def test_saved_numba_objects(folder):
    script = "import pickle; doubled, sample = pickle.load(open('numba.pickle', 'rb')); print(doubled(sample.total()))"
    assert run_script(folder, script) == "8.0"


def test_a_stored_module(folder):
    module = (folder / "names.txt").read_text(encoding="utf-8").split()[0]
    assert run_script(folder, f"from {module} import halved; print(halved(3))") == "1.5"


def test_a_saved_lambda_opens_on_its_own_python_and_says_so_on_another(folder):
    python = (folder / "names.txt").read_text(encoding="utf-8").split()[1]
    script = """
        import nbsafe, pickle
        try:
            print(pickle.load(open("lambda.pickle", "rb"))(1))
        except nbsafe.NotPortableError as error:
            print(error)
    """
    answer = run_script(folder, script)
    assert answer == "2" if python == "{}.{}".format(*sys.version_info) else f"pickled by Python {python}" in answer


def needs_its_own_python(folder):
    python = (folder / "names.txt").read_text(encoding="utf-8").split()[1]
    if python != "{}.{}".format(*sys.version_info):
        pytest.skip(f"it holds bytecode of Python {python}")


def answers(folder, **expressions):
    """What each expression gives in a plain interpreter, where `f` is the content of the file of that name."""
    script = f"""
        import dataclasses, pickle, nbsafe, numpy as np
        for name, expression in {expressions!r}.items():
            with open(name + ".pickle", "rb") as file:
                f = pickle.load(file)
            try:
                print(eval(expression))
            except nbsafe.NotPortableError as error:
                print("refused:", str(error).splitlines()[0])
    """
    return dict(zip(expressions, run_script(folder, script, PINNED="here").splitlines(), strict=True))


def test_saved_values_that_belong_to_the_process_that_opens_them(folder):
    found = answers(
        folder,
        holds_the_gate="f()",
        has_the_marker="f(dataclasses.MISSING)",
        reads_the_environment="f()",
        parses="f('<pinned/>')",
        error_class="f() is nbsafe.NotPortableError",
        draws="f()",
        uses_a_shared_lock="f()",
        uses_a_default="f()",
    )
    assert found.pop("uses_a_shared_lock").startswith("refused: a multiprocessing Lock from the notebook")
    assert found.pop("uses_a_default").startswith("refused: `uses_a_default.__defaults__[0]` could not be sent")
    assert list(found.values()) == ["True", "True", "here", "pinned", "True", "0.13436424411240122"]


def test_a_file_that_a_worker_saved(folder):
    assert answers(folder, from_a_worker="f()") == {"from_a_worker": "6.0"}


def test_saved_closures_and_methods(folder):
    needs_its_own_python(folder)
    found = answers(folder, closure="f(1)", local_function="f(1)", method="f(2)")
    assert found == {"closure": "13", "local_function": "16", "method": "6"}


@pytest.mark.slow
def test_saved_boxes_and_loops(folder):
    found = answers(folder, numba_named="type(f[1]) is f[0], f[1].n, f[2](np.arange(2)).tolist()")
    assert found["numba_named"] == "(True, 7, [1.0, 2.0])"


@pytest.mark.slow
def test_a_saved_structref(folder):
    needs_its_own_python(folder)
    assert answers(folder, numba_structref="f[1](f[0])") == {"numba_structref": "5.0"}


@pytest.mark.slow
def test_saved_numba_objects_from_a_factory(folder):
    needs_its_own_python(folder)
    scalars = "[float(f[kind](2.0)) for kind in ('function', 'cfunc', 'ufunc', 'parallel')]"
    arrays = "[f[kind](np.arange(3.0)).tolist() for kind in ('stencil', 'gufunc')]"
    found = answers(folder, numba_made=f"{scalars}, {arrays}, f['links'].next.scaled()")
    assert found["numba_made"] == "([6.0, 6.0, 6.0, 6.0], [[0.0, 2.0, 0.0], 9.0], 6)"


def test_an_exception_in_machine_code(folder):
    found = answers(folder, raised_in_machine_code="f[0](*f[1]), f[2][2]")
    assert found["raised_in_machine_code"] in ("(ValueError('no'), 8)", "(ValueError('no'), 5)")  # its line in the cell


def needs(folder, name):
    if not (folder / name).exists():
        pytest.skip(f"this format has no {name}")


def test_values_that_share_objects_or_hold_pickles(folder):
    needs(folder, "shares_a_row.pickle")
    found = answers(folder, shares_a_row="f()", takes_a_default="f()", was_decorated="f()", opens_an_envelope="f()")
    assert list(found.values()) == ["(True, 'b')", "(5, True)", "(5, True)", "4"]


def test_a_message_with_mapped_arrays(folder):
    needs(folder, "mapped_arrays.pickle")
    assert answers(folder, mapped_arrays="f()") == {"mapped_arrays": "(6.0, 4.0)"}


@pytest.mark.parametrize(("worker", "gain"), [("spawn", 1), ("fork", 2), ("dask3", 3), ("dask4", 4)])
def test_models_that_tasks_saved(folder, worker, gain):
    needs(folder, "model_from_fork.pickle")
    files = [f"model_from_{worker}.{suffix}" for suffix in ("pickle", "joblib")]
    files = [file for file in files if (folder / file).exists()]
    script = f"import joblib; print([joblib.load(file).predict() for file in {files}])"
    assert run_script(folder, script) == repr([(gain, 70_000)] * len(files))


def test_functions_that_a_dask_task_saved(folder):
    needs(folder, "functions_from_dask.pickle")
    assert answers(folder, functions_from_dask="[each() for each in f]") == {"functions_from_dask": "[10, 4]"}


@pytest.mark.slow
def test_torch_checkpoints_keep_their_values(folder):
    needs(folder, "net2.pt")
    pytest.importorskip("torch")
    script = "import torch; print([torch.load(f'net{k}.pt', weights_only=False)(1) for k in (2, 3)])"
    assert run_script(folder, script) == "[2, 3]"


def test_files_that_hold_names(folder):
    needs(folder, "by_name5.pickle")
    found = answers(folder, by_name2="f.gain()", by_name5="f.password()")
    assert found.pop("by_name5").startswith("refused: `PASSWORD` was not saved")
    assert found == {"by_name2": "(2, True)"}
    needs_its_own_python(folder)
    assert answers(folder, joblibs_lambda="f[0](4)") == {"joblibs_lambda": "8"}
    shutil.rmtree(folder / "store")
    assert answers(folder, opened_and_copied="f().gain()") == {"opened_and_copied": "(2, True)"}


def test_no_unrelated_set_up_cell_runs(folder):
    needs(folder, "shares_a_row.pickle")
    assert answers(folder, shares_a_row="f()") == {"shares_a_row": "(True, 'b')"}
    assert not (folder / "unrelated_setup_ran.txt").exists()


@pytest.mark.parametrize("folder", ["2"], indirect=True)
def test_a_notebook_gets_its_own_class_only_where_the_file_has_the_same_values(folder, start_kernel):
    needs(folder, "model_from_fork.pickle")
    kernel = start_kernel()
    kernel.portable("""
        import joblib
        PADDING, GAIN = bytes(70_000), 2

        class Model:
            def predict(self): return GAIN, len(PADDING)

        models = [joblib.load(f"model_from_{worker}.pickle") for worker in ("spawn", "fork", "dask3", "dask4")]
    """)
    assert kernel.value("[model.predict()[0] for model in models]") == [1, 2, 3, 4]
    assert kernel.value("[type(model) is Model for model in models]") == [False, True, False, False]


def test_a_newer_format_is_refused_by_name():
    from nbsafe import NotPortableError
    from nbsafe.snapshot.pickling.entry_points import restore_object

    with pytest.raises(NotPortableError, match="pickled by a newer nbsafe"):
        restore_object(FORMAT + 1, (), None)
