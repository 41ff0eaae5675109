"""`%portable export`: some of the notebook's names as a plain module that does not need nbsafe. It runs in the kernel.

The writer is the one that a save uses. An export differs in being whole: it includes set-up cells, and any value that
is not written as source goes into one pickle beside the module. The command itself is `notebook/magics/export.py`.
"""
