"""An export that would give another answer than the kernel says why."""

from tests.saved.test_export import Export

DIFFERS = "its results may differ"


def test_a_library_option_is_named_until_a_setup_cell_sets_it(start_kernel):
    kernel = start_kernel()
    kernel.run("import decimal\ndecimal.getcontext().prec = 3")
    kernel.portable("def third(): return str(decimal.Decimal(1) / 3)\ndef plain(): return 1")
    assert "decimal.getcontext().prec" in Export(kernel, "third").report
    assert DIFFERS not in Export(kernel, "plain").report
    kernel.run("%%portable --setup\nimport decimal\ndecimal.getcontext().prec = 3")
    export = Export(kernel, "third")
    assert DIFFERS not in export.report and export.gives("third()") == "'0.333'"


def test_own_modules_their_changes_and_the_environment_are_named(start_kernel):
    kernel = start_kernel()
    (kernel.folder / "taxes.py").write_text("RATE = 1\ndef tax(x): return x * RATE\n")
    kernel.run("import os, taxes")
    kernel.portable("def price(x): return taxes.tax(x) + len(os.environ.get('FEE', ''))")
    report = Export(kernel, "price").report
    assert "must go with it: taxes." in report and DIFFERS not in report
    kernel.run("taxes.RATE = 5\nos.environ['FEE'] = os.environ['UNREAD'] = 'secret'")
    report = Export(kernel, "price").report
    assert "\n  taxes.RATE\n  os.environ['FEE']\nSet them" in report and "secret" not in report


def test_a_lambda_from_another_kernels_file_is_refused(start_kernel):
    first = start_kernel()
    first.portable("import joblib\ndef make(): return [lambda x: x + 1]\njoblib.dump(make(), 'steps.joblib')")
    second = start_kernel()
    second.run(f"import joblib\nsteps = joblib.load({str(first.folder / 'steps.joblib')!r})")
    assert "<lambda>`, which no cell defines" in second.attempt("%portable export steps_module.py steps").stderr


def test_generated_code_is_exported_from_a_setup_cell(start_kernel):
    kernel = start_kernel()
    cell = "double = eval('lambda x: 2 * x', {})"
    kernel.portable(f"{cell}\ndef f(x): return double(x) + 1")
    assert "double: `<lambda>` is generated code; make it in a `%%portable --setup`" in Export(kernel, "f").report
    kernel.run(f"%%portable --setup\n{cell}")
    assert Export(kernel, "f").gives("f(2)") == "5"


def test_the_packages_of_a_setup_cell_are_named(start_kernel):
    kernel = start_kernel()
    kernel.run("%%portable --setup\nimport psutil\nme = psutil.Process()")
    assert "It needs psutil." in Export(kernel, "me").report
