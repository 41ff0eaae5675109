"""The rules: one file for each code, in which a function takes a `CheckedCall` and yields `Problem`s.

To add one, write its file, list its function in `running.py`, and give its code an entry in
`nbsafe/diagnostics/catalogue.py` and a section in docs/diagnostics.md.

The files that are not named after a code are shared: `culprits.py` sorts the walk's obstacles into NB101 to NB104,
`kinds.py` knows the objects that cannot be sent, and `advice.py` and `reopening.py` word the help.
"""
