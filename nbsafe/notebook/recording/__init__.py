"""Records each definition as its statement runs in the kernel.

    candidates   before a cell runs: finds the statements that may be definitions, and rewrites them to report
    recorder     what the rewritten statements call
    makers       which calls make a definition
    registrars   which calls hand one to a library
    names        what a statement's names mean, and which globals it reads through the functions that it calls

In a portable cell, the definition is published at once:

    witness      keeps the values that the statement saw, pickled
    publishing   makes the definition, and gives it a module

In an unmarked cell, it is only remembered, in case `%portable add` publishes it later:

    unmarked     the recording of one statement
    mementos     a value, kept without keeping it alive or running its code
"""
