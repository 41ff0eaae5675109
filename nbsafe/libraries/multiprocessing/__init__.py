"""The adapters for the standard library's processes, and for its copies: multiprocess and loky.

    processes.py, process_loading.py, process_worker.py     `Process`, through which every pool starts its workers
    pools.py, pool_pipes.py, pool_ending.py, pool_worker.py `Pool`
    executors.py, executor_worker.py                        `ProcessPoolExecutor`
    messages.py, channels.py, managers.py                   queues, pipes and managers

The files that end in `_worker` run in the workers, and are apart so that those import little.
"""
