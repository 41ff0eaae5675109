# nbsafe store format 1, sha256 0f22c032abb7bb4c8cfa8c86e1abac3a264f61d9a6403cc73df80a4dacd912b0
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

import sys


def by_name(): return sys.modules[__name__].GAIN
