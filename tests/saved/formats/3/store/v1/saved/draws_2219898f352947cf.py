# nbsafe store format 1, sha256 2219898f352947cf066744236fc33dc1b2e058ac83cd75ce571be6991eb8ca16
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

import random
from random import random as draw


def draws():
    random.seed(1)
    return draw()
