"""Records each definition as its statement runs in the kernel.

A worker makes a definition by running its statement again, and must see what the kernel saw then. By the time of the
parallel call that may be gone:

    @times(FACTOR)
    def scaled(x): ...
    FACTOR = 3              # a worker must still decorate with the earlier value

candidates     before a cell runs: finds the statements that may be definitions, and what each will read
makers         which calls make a definition, and which hand one to a library
recorder       rewrites those statements to report to it, and hands each to one of the next two
publishing     in a portable cell: keeps what the statement saw, and makes the definition at once
unmarked       in any other cell: only remembers, in case `%portable add` publishes it later
kept_entries   finds where an unlisted library keeps a definition
module_files   the file of a cell's generated module
"""
