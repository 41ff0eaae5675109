"""`%portable add`: makes existing definitions portable, without running any of the notebook's code.

Nothing watched an unmarked cell run, so what a worker needs is worked out afterwards, from the objects and the log:

    timeline      the statements that have run, in order
    contents      what an object holds
    locating      which statement made an object
    changes       which statement may have changed a value
    hindsight     what a name meant when a statement ran
    expressions   the values of a statement's defaults, class attributes and decorators' arguments
    reads         the names that a statement and its decorators read
    alterations   what has been done to an object since
    plan          all that must be added, or else why it cannot be
    adding        carries a plan out
    request       the names that the user gave, planned and carried out
    pools         pools that no fix can bring back
    report        what the user is told
    fix           the same for a warning, as JupyterLab's button asks for it
"""
