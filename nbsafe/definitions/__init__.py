"""A definition: the object that one run of a statement made. The kernel and workers share all of this.

registry     which objects are portable, and whose they are
parts        a definition's methods and nested classes, and the slots in them
statements   its statement, compiled
modules      the generated module through which pickle finds it
tag          its `__module__`, which makes any pickler carry it
source/      pure functions over source text and bytecode
"""
