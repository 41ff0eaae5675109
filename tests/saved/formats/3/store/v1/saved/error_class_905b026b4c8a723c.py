# nbsafe store format 1, sha256 905b026b4c8a723c2ccbf2464256c8a56bc94e34b97b64ed0a7c6522022b0768
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

from nbsafe.errors import NotPortableError


def error_class(): return NotPortableError
