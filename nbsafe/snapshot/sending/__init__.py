"""Taking a snapshot, in the kernel: every definition and value that a task can reach, as they are at the call.

To take one:

    search.py             finds the portable code in a task and its arguments
    snapshots.py          the way in; it hands out the last snapshot again if nothing has changed
    watch.py              tells whether anything has
    builder.py            follows the names in a task's code, and makes a node of each definition and value
    reads.py              which globals and modules some code may use
    definition_nodes.py   the nodes of one definition
    versions.py           tells one state of a value from the next, so that a worker loads only what it lacks
    groups.py             divides the values' objects into groups, each pickled once

What the kernel remembers as cells run:

    origin.py             the notebook as a whole, with its imported.py and setups.py
    record.py             one definition, with its inputs.py

To put one into a pickle:

    dispatch.py           for a task or a message
    copies.py             for cloudpickle or dill, when the reader is unknown

Special cases:

    forks.py              what a forked worker has inherited, and so need not be sent
    residents.py          objects that stay in a pool's workers
    shared_arguments.py   an argument that a global holds too
    inspection.py         what would be sent, for the guard and the magics
"""
