"""What surrounds a portable task: the kernel's settings go with it, and its output and its failure come back.

    kernel/                                                worker/
    readings -> changes -+
    audiences -----------+-> dispatch == Orders ==> pools or dask -> settings
                                                           |
    delivery <- mailbox or dask <== Message == running <---+-- streams, logs, displays
       |
    failures, which `%portable debug` runs again

The files beside this one are shared by both sides. `kernel/` and `worker/` meet only in what a pickle names.
"""
