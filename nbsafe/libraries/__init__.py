"""One adapter for each library that sends work to other processes.

An adapter knows where its library is about to send something. There it makes a `Call`, so that the guard looks and the
values are taken. Where the library would hang, the adapter also makes it fail. docs/architecture.md shows how
to add one.

    adapters.py      which adapter hooks which library
    hooks.py         how to wrap a library's function safely
    calls.py         what to do with a call and its tasks
    listener.py      what the guard is told; explaining.py, trials.py and pickles.py gather evidence for it

A pool's workers import this file, so it imports nothing.
"""
