"""`%portable export`: the notebook's objects as a plain module that does not need nbsafe.

Code is written as source. A value is too if it is small and plain; any other goes into one pickle beside the module.

    command        the arguments, the files and the report
    needs          what the chosen names need, and in which order
    module         writes the statements
    proof          imports the result without nbsafe
    surroundings   what else the results depend on: libraries' options, and the user's own modules
    recorded       what the kernel recorded about a portable definition
    functions      the source of a lambda, a closure or an unmarked function
    expressions    the source of a small value
    slots          the source of a change to a definition
    source_text    edits that keep the user's comments and layout
    values         the pickle, which refers to the module's code by name
    numba_objects  the same for jitclass instances and typed containers
    copied         what the module takes along to read that pickle
"""

from nbsafe.notebook.magics.export.command import export

__all__ = ["export"]
