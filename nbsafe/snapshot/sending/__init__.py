"""Taking a snapshot, in the kernel: every definition and value that a task can reach, as they are at the call.

To take one:

    search.py             finds the portable code in a task and its arguments
    snapshots.py          the way in; it hands out the last snapshot again if nothing has changed
    changes.py            tells whether anything has, and what
    builder.py            makes a node of each definition and value that the task's code names
    reads.py              which globals and modules some code may use
    groups.py             divides the values' objects into groups, each pickled once

What the kernel remembers as cells run:

    origin.py             the notebook as a whole, with its set-up cells; and imported.py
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
