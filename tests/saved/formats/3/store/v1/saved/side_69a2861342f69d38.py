# nbsafe store format 1, sha256 69a2861342f69d38f521fab6450c8e975c841f16b47d37403591a7d94b05622a
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

import enum


class Side(enum.Enum):
    LEFT = 1
