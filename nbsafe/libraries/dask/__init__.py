"""The adapters for Dask.

client.py, actors.py, joblib_backend.py     the calls that send work to a cluster
tickets.py, running.py                      a task's surroundings, in the kernel and in the worker
large_values.py                             each large value goes to a cluster once
cluster.py, worker.py                       workers that cannot load a task
local_scheduler.py                          the "processes" scheduler, which needs no cluster
"""
