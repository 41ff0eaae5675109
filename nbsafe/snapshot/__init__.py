"""What a task reaches in the notebook, and how that gets to a worker.

A *snapshot* holds the definitions and values that a task can reach, as they were when the user submitted it.

    call.py            one `submit` or `map` in the kernel: it takes the snapshots and makes the tasks
    route.py           what an adapter says about how its library sends a call
    task.py            what the library is handed in place of the user's function
    current.py         what the pickle that is being written is for
    records.py         the nodes of a snapshot; tables.py turns them into bytes
    placeholder.py     what a worker gets in place of a value that could not be sent
    swapping.py        replaces objects deep inside a task
    unused_setups.py   keeps set-up cells out of pickles that may be saved

    sending/           builds snapshots
    pickling/          reads, pickles and loads the values in them
    files/             carries the large pickles
    receiving/         applies a snapshot in a worker
"""
