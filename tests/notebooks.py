"""Small notebooks written as one string, for tables of cases."""

import re
import textwrap


def play(kernel, notebook):
    """`# %%` starts a cell, `# %% portable` a portable one and `# %% setup` a set-up cell."""
    pieces = re.split(r"(?m)^# %% *(\w*)\n", textwrap.dedent(notebook))
    assert not pieces[0].strip()
    for mark, source in zip(pieces[1::2], pieces[2::2], strict=True):
        kernel.run({"": "", "portable": "%%portable\n", "setup": "%%portable --setup\n"}[mark] + source)
