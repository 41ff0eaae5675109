# nbsafe store format 1, sha256 6b1ee03c6d5444d99765697c35e361c7f0ee94f762927064c679986322c7ff01
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

import enum


class Kind(enum.Enum):
    NET = 1
