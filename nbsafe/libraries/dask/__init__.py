"""The adapters for Dask.

In the kernel:

    client.py                       `submit`, `map`, `compute` and the client's other calls
    actors.py, joblib_backend.py    two more ways to send work to a cluster
    local_scheduler.py              the "processes" scheduler, which needs no cluster
    tokens.py                       makes a task's name cover what its code reads
    tickets.py                      sends a call's surroundings with its graph
    large_values.py                 gives each large value to a cluster once
    cluster.py                      follows one client's cluster: can its machines load portable code?

In the workers:

    running.py                      runs each task inside its surroundings
    worker.py                       makes a task that cannot be loaded fail, rather than hang

How tasks on one worker's threads each get their own globals is in `snapshot/receiving/threads.py`.
"""
