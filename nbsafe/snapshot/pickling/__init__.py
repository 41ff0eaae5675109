"""Reading and pickling the notebook's values.

To see what a value holds, and whether that has changed:

    layouts.py    where the objects of a type keep their state
    states.py     what an object holds when only its reducer can tell
    contents.py   the walk over a value, and the check that it is unchanged

To pickle one:

    values.py     one value's bytes, with links to the objects that travel elsewhere
    reducing.py   the pickler: cloudpickle's, with the exceptions in reducers.py, functions.py and arrays.py
    loading.py    the other end, in a worker
"""
