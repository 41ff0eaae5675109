"""Text, HTML and JSON: what goes in stays text, and no value goes in at all."""

import json
import pickle
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest

from nbsafe.diagnostics import forms, issued, notices
from nbsafe.diagnostics.location import Location
from nbsafe.diagnostics.model import CellToMark, CellToRun, DefinedIn, Diagnostic, Fix, ParallelCallError
from nbsafe.diagnostics.output import Policy
from nbsafe.diagnostics.wording import code_block
from tests.kernel import run_script

MARKUP = '<script>alert(1)</script><img src=x onerror="a">&lt;\''
READER = Path(__file__).parents[2] / "labextension" / "src" / "diagnostic.ts"


def filled_with(text):
    return Diagnostic(
        "NB101",
        f"{text} `{text}`",
        text,
        text,
        (text,),
        Location("id", 4, 2, 0, 2, 3, text),
        (DefinedIn(text, "id", 2, 1),),
        Fix((CellToMark("id", 2, text),), CellToRun("id", 4), (text,)),
    )


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(dict(attributes))

    def handle_data(self, data):
        self.text += data


def test_markup_in_names_and_source_stays_text_in_html():
    page = Page(forms.as_html(filled_with(MARKUP)))
    assert page.tags <= {"div", "strong", "code", "pre", "u"}
    assert page.attributes == {"class", "style"}
    assert page.text.count(MARKUP) == 6


def test_a_block_of_code_in_the_help_keeps_its_lines_and_stays_text():
    diagnostic = Diagnostic("NB103", "m", "", f"begin with{code_block(['if a:', f'    {MARKUP}', chr(27)])}or `not`")
    page = Page(forms.as_html(diagnostic))
    assert page.tags == {"div", "strong", "code", "pre"} and f"if a:\n    {MARKUP}\n\ufffd" in page.text
    lines = [line.removeprefix(" " * 11) for line in str(diagnostic).splitlines()[1:]]
    assert lines == ["   = help: begin with", "    if a:", f"        {MARKUP}", "    \ufffd", "or `not`"]


def test_html_takes_its_text_colour_from_the_theme():
    assert set(re.findall(r"[\s\";]color: (\w+)", forms.as_html(filled_with("x")))) == {"inherit"}


def test_control_characters_cannot_drive_a_terminal():
    text = str(filled_with("a\x1b[2J\x07\r\nb\u202e\ud800"))
    assert all(character.isprintable() or character == "\n" for character in text)
    assert len(text.splitlines()) == 7


def test_the_caret_stands_under_wide_characters():
    diagnostic = Diagnostic("NB101", "m", "", "h", location=Location(None, 1, 1, 9, 1, 11, "    長さ = 関数(1)"))
    assert str(diagnostic).splitlines()[2:4] == ["   |  長さ = 関数(1)", "   |         ^^^^"]


def test_json_has_the_fields_that_the_extension_reads():
    def keys(value):
        children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        return set(value if isinstance(value, dict) else ()).union(*map(keys, children))

    source = READER.read_text(encoding="utf-8")
    data = json.loads(json.dumps(forms.as_json(filled_with(MARKUP))))
    assert keys(data) >= set(re.findall(r"(?:\bdata|record\(item\))\.(\w+)", source)) - {"data"}
    assert f"FORMAT = {data['format']};" in source
    assert f"'{forms.MIME_TYPE}'" in source


def test_only_a_diagnostic_that_was_shown_can_be_confirmed():
    shown, forged = filled_with("x"), filled_with("x")
    issued.remember(shown)
    assert issued.find(shown.id) is shown and issued.find(forged.id) is None


def test_the_error_carries_its_diagnostic_through_a_pickle():
    error = pickle.loads(pickle.dumps(ParallelCallError(filled_with("x"))))
    assert (error.diagnostic, str(error)) == (filled_with("x"), "[NB101] x `x`\nhelp: x")


def test_notices_go_to_stderr_when_there_is_no_shell(capsys):
    Policy.here().start_cell()
    notices.cluster_differs(versions={"numba": ("0.61", "0.60")})
    notices.store_unusable(OSError("the folder is read-only"))
    assert capsys.readouterr().err.splitlines() == [
        "warning[NB106]: a worker of this cluster has another version of numba",
        "   = note: the kernel has numba 0.61; a worker has 0.60",
        "   = help: install numba 0.61 on every machine of the cluster, then restart its workers",
        "note[NB404]: nbsafe cannot use its folder",
        "   = note: the folder is read-only",
        "   = note: workers do not need it; the compile cache does, "
        "and so do saved files that are opened without their cell",
        "   = help: set the environment variable `NBSAFE_DIR` to a folder that only you can write to, "
        "then restart the kernel",
    ]


def test_a_terminal_gets_the_text_form(tmp_path):
    printed = run_script(
        tmp_path,
        r"""
        from IPython.terminal.interactiveshell import TerminalInteractiveShell
        shell = TerminalInteractiveShell.instance(simple_prompt=True)
        shell.run_cell("%load_ext nbsafe\nimport multiprocessing\ndef f(x): pass", store_history=True)
        shell.run_cell("with multiprocessing.get_context('spawn').Pool(1) as p: p.map(f, [1])", store_history=True)
        """,
    )
    assert "error[NB101]: workers cannot load `f`\n  --> In [2], line 1\n" in printed


@pytest.mark.parametrize(
    "call",
    [
        "Parallel(2)([delayed(len)({SECRET: threading.Lock()})])",
        "Parallel(2)([delayed(len)({7355608123: threading.Lock()})])",
        "Parallel(2)([delayed(bool)(Refuses())])",
        "Parallel(2)([delayed(lambda: (SECRET, threading.Lock()))()])",
        "spawn.Pool(1).apply(dict.fromkeys, ([SECRET], memoryview(b'')))",
        "%portable check FailsToLoad()",
    ],
)
def test_no_value_is_shown(notebook, call):
    notebook.portable("""
        SECRET = "sk-" + "7355608" + "abc"

        class Refuses:
            def __repr__(self):
                return SECRET

            def __reduce__(self):
                raise TypeError(SECRET)

        class FailsToLoad:
            def __reduce__(self):
                return int, (SECRET,)
    """)
    notebook.run(f"def call():\n    {call}")
    [diagnostic] = notebook.attempt("call()").diagnostics
    assert "7355608" not in json.dumps([diagnostic[field] for field in ("message", "path", "notes", "help")])
