"""What workers hold, for the rules that compare that with what the kernel holds.

No worker is asked. The kernel notes its own state as each one starts, and reads cells and files for the rest.

    pools.py         what each pool's workers started with, and what its initializer does
    fingerprints.py  whether a value has changed since
    generators.py    whether a random generator has moved
    assignments.py   the statements by which cells have changed a module or a set-up cell's object
    files.py         what a new worker will find in the user's files
    threads.py       which libraries had started threads before a fork
"""
