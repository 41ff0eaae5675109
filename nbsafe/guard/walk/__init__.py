"""Finding the culprit: a walk through a call's objects, and through the code and globals that they lead to.

It runs in the kernel. The rules word their messages from what it finds.

    walker.py    the walk itself
    findings.py  what it records, in a `WalkFindings`
    parts.py     which objects one object leads to
    paths.py     one object on the walk, and the words for the path to it
"""
