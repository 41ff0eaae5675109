"""The adapters for the standard library's processes, and for its copies: multiprocess and loky.

processes.py                `Process`, through which every pool starts its workers
unloadable.py               ends the wait for a process that could not load its target
main_script.py              keeps spawned workers from running a notebook's own file
pools.py, pool_pipes.py     `Pool`, on the user's thread and on the pool's own
executors.py                `ProcessPoolExecutor`
messages.py, managers.py    queues, connections and managers
picklers.py                 which pickler each of them uses
in_workers.py               the workers' side of all these
"""
