"""The guard: would this parallel call fail, hang or give another answer than the kernel, and why?

It warns, and stops a call that would hang. It has no say in which code and values are sent. One check goes like this:

    adapter ─► guard.py ─► walk/        follows the task as the library's pickler would, and keeps each object's path
                        ─► workers/     what the pool's running workers hold
                        ─► rules/       one file for each code; each turns findings into problems
                        ─► evidence.py  keeps only the failures that the real pickler, or a real process, bears out
                        ─► reporting.py finds the user's line, and shows the diagnostic

`upcoming_calls.py` makes the same check before a cell starts, and `check.py` makes it on request. `watch.py` follows
a call beyond its first task. All this runs in the kernel; `look.py` and `check_worker.py` run in other processes.

What is wrong takes three forms on its way to the user:

    Obstacle    an object that the walk expects not to reach the worker
    Problem     a rule's message, notes and help
    Diagnostic  a problem, with its line in the notebook and its fix
"""
