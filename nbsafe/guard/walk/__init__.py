"""Finding the culprit: a walk through a call's objects, and through the code and globals that they lead to."""
