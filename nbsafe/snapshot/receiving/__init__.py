"""The receiving side of a snapshot. It runs in workers, and in any process that loads a pickle with one in it.

    resolving    a pickle names a definition: choose the replica, and hand it the snapshot
    replica      compare the snapshot's nodes with those that are here, and drop what is stale
    restoration  make what is missing: `replay` runs statements, and values are loaded from their pickles
    task_values  around each task: undo the writes that would not have lasted unmarked (`writes`, `threads`)

`shared_objects` loads the arguments that are globals too. `holdings` is what a replica keeps from one
snapshot to the next.
"""
