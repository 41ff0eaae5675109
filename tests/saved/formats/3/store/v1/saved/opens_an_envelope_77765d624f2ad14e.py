# nbsafe store format 1, sha256 77765d624f2ad14e50389e583b175fb6655b59af8fb1cd78244b165811458131
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

from nbsafe.entry_points import left_out as _left_out


ENVELOPE = _left_out('ENVELOPE')


def opens_an_envelope(): return ENVELOPE.size
