"""Files: what they hold, and how they open.

Values go to workers, never to files. A pickle that is not for workers holds what it would hold if no cell were
portable, and the name of one module:

    pickle.dump(model)   the file says: `Model` from `__main__` if the opener has one, or else from
                         `nbsafe.cells.model_0123abcd`. That *saved module* is written to the store, with the class's
                         source, its imports and its constants.
    pickle.load(file)    a notebook or script that has `Model` needs nothing of nbsafe. Any other process on this
                         machine imports the saved module.

    saving        what the file says, and which definitions share a saved module
    constants     which values may be written to the store
    opening       imports a saved module
    writer/       writes definitions as a module's source, for a save and for an export
    export        `%portable export`, which adds set-up cells and a pickle of all other values
    old_formats/  opens what nbsafe 0.1 and 0.2 wrote

cloudpickle and dill copy code and values in any case. Their pickles hold a snapshot: see `snapshot/sending/copies.py`.
"""
