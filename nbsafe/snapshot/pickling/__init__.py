"""Reading and pickling the notebook's values.

To see what a value holds, and whether that has changed:

    layouts.py          where the objects of a type keep their state
    states.py           what an object holds when only its reducer can tell
    contents.py         the walk over a value, and the check that it is unchanged

To pickle one:

    values.py           one value's bytes, with links to the objects that travel elsewhere
    reducing.py         the pickler: cloudpickle's, with the exceptions in reducers.py, functions.py and arrays.py
    loading.py          the other end, in a worker

To take part in a library's own pickle:

    references.py       what a portable object brings along; entry_points.py has the calls that it pickles as
    messages.py         tells a message from a file
    by_value.py         lambdas and local classes, for multiprocessing's pickler
    shared_globals.py   one namespace for an unmarked task and its portable helpers, under cloudpickle
    class_tracking.py   one class for both copies of cloudpickle
    sentinels.py        keeps an `object()` one object
"""
