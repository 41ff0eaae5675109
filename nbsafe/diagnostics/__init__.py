"""What nbsafe tells the user. Any layer may show a diagnostic, in the kernel or in another process.

    model.py      the one type, `Diagnostic`, and its text form; `location.py` has its place in the notebook
    catalogue.py  the codes
    forms.py      writes a diagnostic as HTML and JSON
    output.py     decides whether to show one, and shows it; `issued.py` remembers those that were shown
    wording.py    pieces of English that messages share

The guard and `nbsafe.tasks` word their own diagnostics. Most others are worded in `notices.py`.
"""
