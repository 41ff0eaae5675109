"""Every code, with the sentence that a card shows about it. docs/diagnostics.md has a section for each.

    NB1xx  workers cannot load the task         NB3xx  workers would give another answer than the kernel
    NB2xx  its answer cannot come back          NB4xx  notes: the call works, but perhaps not as meant

A code keeps its meaning for ever, since users put it in settings and comments. One that is no longer shown is retired,
and never used again.
"""

CODES = {
    "NB101": "A worker is a separate Python process that has not run your cells, so it lacks what they define.",
    "NB102": "This library sends a function by its name, and a lambda or a local definition has none.",
    "NB103": "All that a task uses is copied to the worker, and some objects belong to one process.",
    "NB104": "The class or function was defined again after this object was made, and its name means the new one.",
    "NB105": "The object can be sent, but making it again in another process fails.",
    "NB106": "Workers need nbsafe, and the kernel's versions of Python and numba.",
    "NB201": "What a task returns is copied back to the kernel, and some objects cannot be.",
    "NB202": "An exception is copied back to the kernel, which makes it again by calling its class.",
    "NB301": "Forked workers are copies of the kernel from when they started, and do not see later changes.",
    "NB302": "Each process imports a module once, so an edit or a reload does not reach them all.",
    "NB303": "Each worker imports modules for itself, so it does not see what the notebook assigned to one.",
    "NB304": "numba copies the value of a global into a function when it compiles it.",
    "NB305": "This library gives each unmarked function its own copy of the globals that it reads.",
    "NB306": "Each worker imports libraries for itself, and starts with their default options.",
    "NB307": "A library has kept one of your definitions where nbsafe cannot see, so workers lack that entry.",
    "NB308": "A fault inside nbsafe kept it from doing part of its work, and the call went on without that part.",
    "NB309": "The threads of one Dask worker share its settings and classes, so overlapping tasks get the latest.",
    "NB310": "Each worker has its own copy of the random generator, and every copy gives the same numbers.",
    "NB311": "A forked worker has a copy of a library but none of its threads, and may wait for them for ever.",
    "NB312": "A copy of an array shares memory with nothing, and a copy of a table lacks what is not pickled.",
    "NB313": "Forked workers all use the kernel's own open file or connection, and get in each other's way.",
    "NB314": "Each worker makes its own object by running the set-up cell, so it lacks what other cells assigned.",
    "NB401": "A worker changes its own copy of a global or a setting, and the kernel never sees the change.",
    "NB402": "Copying a large global, or checking it for changes, may take longer than the work.",
    "NB404": "nbsafe keeps generated modules and compiled code in a folder that only you may write to.",
    "NB407": "Every worker runs every line of a set-up cell, once, so each line must be safe to repeat.",
    "NB408": "This cell's tasks showed more than a notebook can hold. They go on, and their results are whole.",
}
# These were about the values in saved files. The `ignore` setting still accepts them.
RETIRED = frozenset({"NB403", "NB405", "NB406", "NB409"})


def is_note(code: str) -> bool:
    """Whether the code is only a note. A note does not stop a call, even when warnings are to be errors."""
    return code.startswith("NB4")
