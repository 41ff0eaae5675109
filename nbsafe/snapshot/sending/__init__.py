"""Taking a snapshot, in the kernel: every definition and value that a task can reach, as they are at the call.

snapshots.py   the way in; it hands out the last snapshot again if nothing has changed
watch.py       tells whether anything has
builder.py     follows the names in a task's code, and makes a node of each definition and value
versions.py    tells one state of a value from the next, so that a worker loads only what it lacks
groups.py      divides the values' objects into groups, each pickled once
forks.py       what a forked worker has inherited, and so need not be sent
"""
