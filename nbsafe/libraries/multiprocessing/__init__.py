"""The adapters for the standard library's processes, and for its copies: multiprocess and loky.

processes.py, unloadable.py, main_script.py     `Process`, through which every pool starts its workers
pools.py, pool_pipes.py                         `Pool`
executors.py                                    `ProcessPoolExecutor`
messages.py, managers.py                        queues, connections and managers
picklers.py                                     which pickler each of them uses
in_workers.py                                   the workers' side of all these
"""
