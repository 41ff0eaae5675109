# nbsafe store format 1, sha256 02dc597d3b287065b9f808042da787555e9121fc83f1c53e18eadf0b4061cef9
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

import functools


ROW = [1, 2]


def wrapping(most, row): return lambda function: functools.wraps(function)(lambda: (most, row is ROW))


LIMITS = {'row': [1, 2], 'most': 5}


@wrapping(**LIMITS)
def was_decorated(): pass


was_decorated.__closure__[0].cell_contents = 5
