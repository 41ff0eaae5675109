"""Finding the culprit: a walk through a call's objects, and through the code and globals that they lead to.

`walker.py` does the walk and fills in the `WalkFindings` of `findings.py`. The other files answer its questions.
"""
