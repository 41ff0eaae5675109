"""The compile cache: what one process has compiled, the others load. The same code runs in the kernel and in workers.

numba's own cache will not serve a notebook. It wants a source file, and it overlooks changed globals and callees. This
one is keyed by everything that compiling would read. Its rule is that loading a function must leave numba just as
compiling it would have, so that a notebook gives the same results with the cache empty, full or off. In any doubt,
numba compiles.

One compilation goes like this:

    hooks          numba is about to compile; an attempt takes the place of the function's own cache, and does the rest
    dependencies   find all that compiling would read, through `descriptions` and `extensions`
    frozen_values  check that none of it has changed since numba last froze it
    files          make a key of that and the surroundings; read its entry, or else hold its lock while numba compiles
    callees        on a hit, do to the function's callees what compiling would have done
    machine_code   load the code, or save what numba has made

`compilations` is the record that these consult. Four modules keep what belongs to one process out of machine code, or
out of numba's own cache: `class_tokens`, `symbols`, `tracebacks` and `numbas_cache`.

The modules share these words:

    entry            what is saved for one function and one signature: its machine code, and what it asked for
    flags            numba's `Flags`: the options in force for one compilation, such as `fastmath` and `error_model`
    freeze           to compile in the present value of a global, as numba does
    overload         an `@overload` or `@register_jitable`. (A dispatcher's `overloads` are its compiled signatures.)
    implementation   the function that an overload returns for some types, which numba compiles like any other
    doubt            a reason why something cannot be cached, worded for the debug log
"""
