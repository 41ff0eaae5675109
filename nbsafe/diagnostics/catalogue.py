"""Every code, with the general account of it that a card shows. docs/diagnostics.md has a section for each.

A code keeps its meaning for ever, since users put it in settings and comments. One that is no longer shown is retired,
and never used again.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

Severity = Literal["error", "warning", "note"]


class CatalogueEntry(NamedTuple):
    severity: Severity
    title: str
    explanation: str


CODES: dict[str, CatalogueEntry] = {
    "NB101": CatalogueEntry(
        "warning",
        "Workers cannot load a notebook definition",
        "A worker is a separate Python process that has not run your cells. It cannot find a function or class that "
        "exists only in the notebook. %portable add NAME makes it portable as it stands, and runs nothing again. "
        "To keep that after a restart, put %%portable on the first line of the cell that defines it.",
    ),
    "NB102": CatalogueEntry(
        "warning",
        "A lambda or local definition cannot be sent",
        "This library sends a function or class by its name. A lambda, or something defined inside a function, has no "
        "name that a worker can look up. Give %portable add the variable that holds it, or define it at the top level "
        "of a portable cell.",
    ),
    "NB103": CatalogueEntry(
        "warning",
        "An object cannot be sent",
        "Everything that a task uses is copied to the worker. Running generators, locks, open files and connections "
        "belong to one process and cannot be copied. Send what is needed to make one, such as a file name, and make "
        "it in the worker. That is not safe for a file that is being written, or for a database in memory.",
    ),
    "NB104": CatalogueEntry(
        "warning",
        "An object comes from an older definition",
        "The function or class was defined again after this object was made. It is sent by name, and the name now "
        "means the new one. Run only the line that makes the object again. It loses any later change.",
    ),
    "NB105": CatalogueEntry(
        "warning",
        "A worker cannot rebuild an object",
        "The object can be sent, but rebuilding it in another process fails: its module cannot be imported there, or "
        "its class cannot be made without calling it as you did. A worker starts from an empty object and fills it in, "
        "unless the class says otherwise with __reduce__ or __getnewargs__.",
    ),
    "NB106": CatalogueEntry(
        "warning",
        "A cluster's workers differ from the kernel",
        "Workers need nbsafe to load portable definitions, and the same versions of Python and numba as the kernel to "
        "run them. Install the same packages on every machine of the cluster.",
    ),
    "NB201": CatalogueEntry(
        "warning",
        "A result cannot come back",
        "What a task returns is copied back to the kernel. Generators, open files, connections and local functions "
        "cannot be copied. Return plain data, such as numbers, lists, arrays or tables.",
    ),
    "NB202": CatalogueEntry(
        "warning",
        "An exception cannot come back",
        "A task raised an exception that cannot be copied back to the kernel, most often because its __init__ takes "
        "other arguments than it gives to Exception. Make it portable with %portable add, or give it a __reduce__.",
    ),
    "NB301": CatalogueEntry(
        "warning",
        "A pool was started before an edit",
        "Forked workers hold a copy of the notebook from the moment when they started, and do not see later changes. "
        "Make the task portable with %portable add, or make a new pool.",
    ),
    "NB302": CatalogueEntry(
        "warning",
        "Workers have another version of a module",
        "Reloading a module changes it in the kernel alone. Workers that imported it earlier keep the old code until "
        "they are replaced, so start new workers. If you edited its file and have not reloaded it, it is the kernel "
        "that has the old code: reload it.",
    ),
    "NB303": CatalogueEntry(
        "warning",
        "A module's attribute was changed in the kernel alone",
        "Each worker imports modules for itself, so it does not see what the notebook assigned to one. Move only "
        "the assignment to a new cell that starts with %%portable --setup: every worker runs all of that cell. Workers "
        "also keep the environment variables that they started with; a portable task brings the "
        "kernel's along, but for limits on threads.",
    ),
    "NB304": CatalogueEntry(
        "warning",
        "A global changed after numba compiled it in",
        "numba copies the value of a global into a function when it compiles it. The kernel goes on using the old "
        "value, while a worker may compile with the new one. Pass the value as an argument, or run only the "
        "function's definition again after changing the global.",
    ),
    "NB305": CatalogueEntry(
        "warning",
        "Tasks will not see what the initializer set",
        "This library sends each function with its own copy of the globals that it reads, so the initializer and the "
        "tasks do not share them. Make both portable with %portable add, and make a new pool.",
    ),
    "NB306": CatalogueEntry(
        "warning",
        "A library option was set in the kernel alone",
        "Each worker imports libraries for itself and starts with their default options. A portable task takes the "
        "common ones along. For any other, move only the line that sets it to a new cell that starts with "
        "%%portable --setup: every worker runs all of that cell.",
    ),
    "NB307": CatalogueEntry(
        "warning",
        "A registration does not reach workers",
        "A portable cell handed a definition to a library, which kept it where nbsafe cannot see. Workers import the "
        "library afresh and do not have that entry. Move only the call to a new cell that starts with "
        "%%portable --setup: every worker runs all of that cell.",
    ),
    "NB308": CatalogueEntry(
        "warning",
        "nbsafe failed, and a result may differ",
        "A fault inside nbsafe kept it from doing part of its work. The call went on, but workers may not have the "
        "kernel's code or values. Check the result against a serial call, and report the fault.",
    ),
    "NB309": CatalogueEntry(
        "warning",
        "Tasks on one worker's threads need different settings or values",
        "Some settings, such as environment variables and pandas options, belong to a whole process, and so do the "
        "globals that a class reads. Tasks that overlap on one Dask worker all get those of the latest. Wait for the "
        "earlier tasks, or use one thread for each worker.",
    ),
    "NB310": CatalogueEntry(
        "warning",
        "Workers repeat each other's random numbers",
        "Each worker has its own copy of the generator, and every copy gives the same numbers. Pass each task a "
        "generator or a seed of its own as an argument. nbsafe never seeds a generator for you.",
    ),
    "NB311": CatalogueEntry(
        "warning",
        "Workers were forked after a library started threads",
        "A forked worker has a copy of the library but none of its threads, so polars, JAX and GNU OpenMP may wait "
        'for them for ever. Start the workers from multiprocessing.get_context("spawn"), or use joblib.',
    ),
    "NB312": CatalogueEntry(
        "warning",
        "A worker's copy of a global behaves differently",
        "A copy of an array shares memory with nothing, and a copy of a DataFrame or tensor lacks what its library "
        "does not pickle. The task depends on what the copy has lost. Make the view inside the task, or keep the "
        "missing value in a variable of its own.",
    ),
    "NB313": CatalogueEntry(
        "warning",
        "Forked workers share an open file or connection",
        "A forked worker uses the kernel's own open file or connection, and so do all the others. They read each "
        "other's records and answers, and what they write is lost. Open it inside the task, and return what is to be "
        "written.",
    ),
    "NB314": CatalogueEntry(
        "warning",
        "A set-up cell's object was changed in the kernel alone",
        "Each worker makes its own object by running the set-up cell, so it lacks what another cell assigned to the "
        "kernel's. Move those lines into the set-up cell.",
    ),
    "NB401": CatalogueEntry(
        "note",
        "A task writes to a global",
        "A worker changes its own copy of a global, and the kernel never sees the change. Return the value from the "
        "task and collect the results in the kernel. A library's setting that a task changes stays in its worker too.",
    ),
    "NB402": CatalogueEntry(
        "note",
        "A very large global goes with every task",
        "The task reads a large global, which is copied again for each task. Copying may take longer than the work. "
        "Give each task only the part that it needs, or let each worker make the data once.",
    ),
    "NB404": CatalogueEntry(
        "note",
        "The store cannot be used",
        "nbsafe keeps generated modules and compiled code in a folder of its own. Workers do not need it. The compile "
        "cache does, and so do saved files that are opened without their cell. Set NBSAFE_DIR to a folder that only "
        "you can write to.",
    ),
    "NB407": CatalogueEntry(
        "note",
        "Workers run the whole of a set-up cell",
        "Every worker runs every line of a set-up cell, once. Keep to lines that are safe to repeat, such as opening a "
        "connection, and move those that write, delete or take long to another cell.",
    ),
    "NB408": CatalogueEntry(
        "note",
        "The tasks' output was cut",
        "This cell's tasks printed, logged or displayed more than a notebook can hold, so the rest is not shown. The "
        "tasks go on, and their results are whole. Show less, or have each task write to a file of its own.",
    ),
}
# These were about the values that saved files once held. The `ignore` setting still accepts them.
RETIRED = frozenset({"NB403", "NB405", "NB406", "NB409"})
