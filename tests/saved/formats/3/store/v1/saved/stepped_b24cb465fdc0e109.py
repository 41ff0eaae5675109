# nbsafe store format 1, sha256 b24cb465fdc0e109d08a1643cdeb1be61b0a86e3884962c877d69004e834dd9c
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

def stepped(x): return step(x)


step = lambda x: x + 1
