"""Pickles what numba has made, in whichever process sends it. Nothing changes until some cell is portable.

    reducers           chooses how each function, instance, container and type goes, through `copyreg`
    box_classes        the same for `type(instance)`, which is not the jitclass itself
    by_value           what no statement defines, such as the function that a factory returns
    instances          what lives in numba's memory, linked in any way. It reads and writes that through
      struct_fields      for a jitclass instance or a structref, and
      typed_containers   for a typed List, Dict or Set
    added_signatures   what has been compiled for a function since its definition

The functions marked `@entry_point` are called by pickles, including those in saved files, so their arguments must keep
their meaning.
"""

# A saved file may name one of these modules in a process that has not imported numba yet. That import calls
# `compiled.install`, which needs the modules whole, so it must not happen halfway through one of them.
import numba  # noqa: F401
