"""Writes some of the notebook's names, and all that they need, as the source of one module.

A save (`../saving.py`) and an export (`../export.py`) both use it. They differ in what becomes of a value that cannot
be written as source: a save leaves it out, and an export pickles it.

    needs         what a name or a definition needs, read from the notebook and its records
    module        puts the statements in order, and writes them
    expressions   the source of a small value
    source_text   finds and edits the user's own text
    imports       the import statements
    helpers       functions whose source is copied into a module that needs them

It runs wherever something is saved: in the kernel, or in a task.
"""
