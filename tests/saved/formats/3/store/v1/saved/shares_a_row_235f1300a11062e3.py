# nbsafe store format 1, sha256 235f1300a11062e3883001e424ce88891e3d88f7c7b3e54e2901b098a474cc63
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

import os


ROW = [1, 2]
GRID = {'row': [1, 2]}


def shares_a_row(): return GRID["row"] is ROW, os.path.basename("a/b")
