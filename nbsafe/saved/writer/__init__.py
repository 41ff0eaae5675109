"""Writes some of the notebook's names, and all that they need, as the source of one module.

    needs         what a name or a definition needs, read from the notebook and its records
    module        puts the statements in order, and writes them
    expressions   the source of a small value
    functions     the source of a lambda, a closure or an unmarked function
    imports       the import statements
    source_text   edits that keep the user's comments and layout
    helpers       functions whose source is copied into a module that needs them

It runs wherever something is saved: in the kernel, or in a task.
"""
