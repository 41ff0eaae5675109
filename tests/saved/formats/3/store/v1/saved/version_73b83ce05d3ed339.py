# nbsafe store format 1, sha256 73b83ce05d3ed33975d627e95ef096071990470ab6a693f4138b017f1a8ce566
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

def version(): return 1


__target__ = version
