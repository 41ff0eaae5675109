"""The receiving side of a snapshot. It runs in workers, and in any process that loads a pickle with one in it.

A *snapshot* is a graph with a node for each definition and value that a task reaches; see `snapshot/records.py`. A
*replica* is one notebook as this process has it: a dict of globals, and the nodes from which those were made. A task
passes through these files, in this order:

    task_values     around each task: undo the writes that would not have lasted unmarked (`writes`, `threads`)
    resolving       a pickle names a definition: choose the replica, and hand it the snapshot
    replica         compare the snapshot's nodes with those that are here, and drop what is stale
    restoration     make what is missing: `replay` runs statements, and values are loaded from their pickles

The others serve those four:

    holdings        what a replica keeps from one snapshot to the next
    process         the state of this process, and the lock under which its replicas change
    setup_cells     runs a set-up cell
    imported        repeats the notebook's changes to a module's own dict, list or set
    main_module     makes `sys.modules["__main__"]` show the notebook's globals
    shared_objects  loads the arguments that are globals too
    spares          on Dask, chooses the replica in which a task runs
    opening         loads what cloudpickle or dill wrote outside any call to a pool

A process may have several replicas of one notebook:

    the main replica    has the classes, and a pool's tasks run in it
    the branch          has functions that may be called much later, each with the values that it came with
    a spare             on Dask, is lent to one running task at a time
    an opened replica   has what came in cloudpickle's or dill's bytes
"""
