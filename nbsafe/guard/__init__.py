"""The guard: would this parallel call fail, hang or give another answer than the kernel, and why?

It runs in the kernel, but for `look.py`. One check goes like this:

    adapter ─► guard.py ─► walk/        follows the task as the library's pickler would, and keeps each object's path
                        ─► workers/     what the pool's running workers hold
                        ─► rules/       one file for each code; each turns findings into problems
                        ─► evidence.py  keeps only what the real pickler, or a real process, bears out
                        ─► reporting.py finds the user's line, and shows the diagnostic

`upcoming_calls.py` makes the same check before a cell starts, and `check.py` makes it on request.
"""
