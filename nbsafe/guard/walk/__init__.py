"""Finding the culprit: a walk through a call's objects, and through the code and globals that they lead to.

It runs in the kernel, and words no message: the rules do that, from what it finds.

    walker.py    the walk itself
    findings.py  what it records, in a `WalkFindings`
    parts.py     which objects one object leads to
    picklers.py  what each library's pickler does with one object
    paths.py     the path to each object, and the words for it
"""
