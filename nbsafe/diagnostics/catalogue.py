"""Every code. A code keeps its meaning for ever, since users put it in settings and comments."""

from __future__ import annotations

from typing import Literal, NamedTuple

Severity = Literal["error", "warning", "note"]


class Rule(NamedTuple):
    severity: Severity
    title: str
    explanation: str


CODES: dict[str, Rule] = {
    "NB101": Rule(
        "warning",
        "Workers cannot load a notebook definition",
        "A worker is a separate Python process that has not run your cells. It cannot find a function or class that "
        "exists only in the notebook. %portable add NAME makes it portable as it stands, and runs nothing again. "
        "To keep that after a restart, put %%portable on the first line of the cell that defines it.",
    ),
    "NB102": Rule(
        "warning",
        "A lambda or local definition cannot be sent",
        "This library sends a function or class by its name. A lambda, or something defined inside a function, has no "
        "name that a worker can look up. Give %portable add the variable that holds it, or define it at the top level "
        "of a portable cell.",
    ),
    "NB103": Rule(
        "warning",
        "An object cannot be sent",
        "Everything that a task uses is copied to the worker. Running generators, locks, open files and connections "
        "belong to one process and cannot be copied. Send what is needed to make one, such as a file name, and make "
        "it in the worker. That is not safe for a file that is being written, or for a database in memory.",
    ),
    "NB104": Rule(
        "warning",
        "An object comes from an older definition",
        "The function or class was defined again after this object was made. It is sent by name, and the name now "
        "means the new one. Run only the line that makes the object again. It loses any later change.",
    ),
    "NB105": Rule(
        "warning",
        "A worker cannot rebuild an object",
        "The object can be sent, but rebuilding it in another process fails: its module cannot be imported there, or "
        "its class cannot be made without calling it as you did. A worker starts from an empty object and fills it in, "
        "unless the class says otherwise with __reduce__ or __getnewargs__.",
    ),
    "NB106": Rule(
        "warning",
        "A cluster's workers differ from the kernel",
        "Workers need nbsafe to load portable definitions, and the same versions of Python and numba as the kernel to "
        "run them. Install the same packages on every machine of the cluster.",
    ),
    "NB201": Rule(
        "warning",
        "A result cannot come back",
        "What a task returns is copied back to the kernel. Generators, open files, connections and local functions "
        "cannot be copied. Return plain data, such as numbers, lists, arrays or tables.",
    ),
    "NB202": Rule(
        "warning",
        "An exception cannot come back",
        "A task raised an exception that cannot be copied back to the kernel, most often because its __init__ takes "
        "other arguments than it gives to Exception. Make it portable with %portable add, or give it a __reduce__.",
    ),
    "NB301": Rule(
        "warning",
        "A pool was started before an edit",
        "Forked workers hold a copy of the notebook from the moment when they started, and do not see later changes. "
        "Make the task portable with %portable add, or make a new pool.",
    ),
    "NB302": Rule(
        "warning",
        "Workers have another version of a module",
        "Reloading a module changes it in the kernel alone. Workers that imported it earlier keep the old code until "
        "they are replaced, so start new workers. If you edited its file and have not reloaded it, it is the kernel "
        "that has the old code: reload it.",
    ),
    "NB303": Rule(
        "warning",
        "A module's attribute was changed in the kernel alone",
        "Each worker imports modules for itself, so it does not see what the notebook assigned to one. Move only "
        "the assignment to a new cell that starts with %%portable --setup: every worker runs all of that cell. Workers "
        "also keep the environment variables that they started with; a portable task brings the "
        "kernel's along, but for limits on threads.",
    ),
    "NB304": Rule(
        "warning",
        "A global changed after numba compiled it in",
        "numba copies the value of a global into a function when it compiles it. The kernel goes on using the old "
        "value, while a worker may compile with the new one. Pass the value as an argument, or run only the "
        "function's definition again after changing the global.",
    ),
    "NB305": Rule(
        "warning",
        "Tasks will not see what the initializer set",
        "This library sends each function with its own copy of the globals that it reads, so the initializer and the "
        "tasks do not share them. Make both portable with %portable add, and make a new pool.",
    ),
    "NB306": Rule(
        "warning",
        "A library option was set in the kernel alone",
        "Each worker imports libraries for itself and starts with their default options. A portable task takes the "
        "common ones along. For any other, move only the line that sets it to a new cell that starts with "
        "%%portable --setup: every worker runs all of that cell.",
    ),
    "NB307": Rule(
        "warning",
        "A registration does not reach workers",
        "A portable cell handed a definition to a library, which kept it where nbsafe cannot see. Workers import the "
        "library afresh and do not have that entry. Move only the call to a new cell that starts with "
        "%%portable --setup: every worker runs all of that cell.",
    ),
    "NB308": Rule(
        "warning",
        "nbsafe failed, and a result may differ",
        "A fault inside nbsafe kept it from doing part of its work. The call went on, but workers may not have the "
        "kernel's code or values. Check the result against a serial call, and report the fault.",
    ),
    "NB309": Rule(
        "warning",
        "Tasks on one worker's threads need different settings or values",
        "Some settings, such as environment variables and pandas options, belong to a whole process, and so do the "
        "globals that a class reads. Tasks that overlap on one Dask worker all get those of the latest. Wait for the "
        "earlier tasks, or use one thread for each worker.",
    ),
    "NB310": Rule(
        "warning",
        "Workers repeat each other's random numbers",
        "Each worker has its own copy of the generator, and every copy gives the same numbers. Make one generator for "
        "each task with rng.spawn(n), and pass it as an argument. nbsafe never seeds a generator for you.",
    ),
    "NB311": Rule(
        "warning",
        "Workers were forked after a library started threads",
        "A forked worker has a copy of the library but none of its threads, so polars, JAX and GNU OpenMP may wait "
        'for them for ever. Start the workers from multiprocessing.get_context("spawn"), or use joblib.',
    ),
    "NB312": Rule(
        "warning",
        "A worker's copy of a global behaves differently",
        "A copy of an array shares memory with nothing, and a copy of a DataFrame or tensor lacks what its library "
        "does not pickle. The task depends on what the copy has lost. Make the view inside the task, or keep the "
        "missing value in a variable of its own.",
    ),
    "NB401": Rule(
        "note",
        "A task writes to a global",
        "A worker changes its own copy of a global, and the kernel never sees the change. Return the value from the "
        "task and collect the results in the kernel. A library's setting that a task changes stays in its worker too.",
    ),
    "NB402": Rule(
        "note",
        "A very large global goes with every task",
        "The task reads a large global, which is copied again for each task. Copying may take longer than the work. "
        "Give each task only the part that it needs, or let workers load the data once.",
    ),
    "NB403": Rule(
        "note",
        "Notebook values go into a saved file",
        "A saved object of a portable class carries the globals that the class reads, so that it works when loaded. "
        "If one of them is a password or a key, read it from the environment inside the function that needs it.",
    ),
    "NB404": Rule(
        "note",
        "The store cannot be used",
        "nbsafe keeps generated modules and compiled code in a folder of its own. Workers do not need it, but files "
        "saved with torch.save, and the compile cache, do. Set NBSAFE_DIR to a folder that only you can write to.",
    ),
    "NB405": Rule(
        "note",
        "A saved file holds an older class",
        "The class was edited after these objects were saved. They keep the class that they were saved with, so they "
        "are not instances of the notebook's class of that name. Make them again, or copy their fields into it.",
    ),
    "NB406": Rule(
        "note",
        "A saved file was made with other values",
        "The file's classes are the notebook's own, so its objects read the notebook's present globals. Some of those "
        "differ from what they were when it was saved. Set them as they were, or open the file in another process.",
    ),
    "NB407": Rule(
        "note",
        "Workers run the whole of a set-up cell",
        "Every worker runs every line of a set-up cell, once. Keep to lines that are safe to repeat, such as opening a "
        "connection, and move those that write, delete or take long to another cell.",
    ),
    "NB408": Rule(
        "note",
        "The tasks' output was cut",
        "This cell's tasks printed, logged or displayed more than a notebook can hold, so the rest is not shown. The "
        "tasks go on, and their results are whole. Show less, or have each task write to a file of its own.",
    ),
    "NB409": Rule(
        "warning",
        "A save changes what earlier files mean",
        "Below protocol 4, a pickle holds only the name of a portable class or function, and nbsafe keeps one set of "
        "values for that name. This save replaced them, so earlier files may now give other results. Save with "
        "protocol 4 or later, with joblib or with torch.save, where each file keeps its own.",
    ),
}
