# nbsafe store format 1, sha256 8b3acd07dc0ac79caebefc67e0dd9dc73f892c60e781c927cfbf61614d5bc1ff
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

from dataclasses import MISSING


def has_the_marker(marker): return MARKERS[0] is marker and MISSING is marker


MARKERS = [MISSING]
