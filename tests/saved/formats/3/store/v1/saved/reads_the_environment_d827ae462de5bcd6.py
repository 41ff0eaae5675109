# nbsafe store format 1, sha256 d827ae462de5bcd63ff6fe0db2edeba00622f3438667d68a088d6a8d2beebe9a
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

from os import environ


def reads_the_environment(): return environ["PINNED"]
