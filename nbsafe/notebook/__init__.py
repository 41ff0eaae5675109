"""The IPython side of nbsafe. All of it runs in the kernel, and no worker imports it.

extension    connects every part of nbsafe to the shell; start here
history      the log of cells
cells        takes each cell's marker out, and rewrites the cell before it runs
resets       sees the statements that reset a global
recording/   sees each definition being made
adding       `%portable add`
fix          the same for JupyterLab's button, whose questions `frontend` answers
magics/      `%%portable` and `%portable`
variables    tells the user's variables from IPython's
settings     `%config NBSafe`
guarding     connects the guard to the shell
tasks        connects tasks' output, progress and tracebacks to the shell
debugger     keeps the notebook's debugger and workers out of each other's way
"""
