# nbsafe store format 1, sha256 51f05522f99b069fcded38150d4badbc600f9221125b28e0e20f6d38569872f9
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

RATES = {'a': 10}


def rate(): return RATES["a"]
