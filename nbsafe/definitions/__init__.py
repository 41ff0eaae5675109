"""A definition: the object that one run of a statement made. The kernel and workers share all of this.

The statement is a `def`, a `class`, or a listed call such as `fast = njit(slow)`. Its *recipe* (`snapshot/records.py`)
holds its source, and is what travels. Running a cell twice makes two definitions, and both can be sent.

registry       which objects are portable, and whose they are
parts          a definition's methods and nested classes, and the slots in them
statements     its statement, compiled
modules        the generated module through which pickle finds it
module_names   how those modules are named
tag            its `__module__`, which makes any pickler carry it
exceptions     lets an instance of a portable exception class be unpickled
store          the per-user folder that outlasts a kernel
source/        pure functions over source text and bytecode
"""
