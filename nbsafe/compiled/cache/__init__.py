"""The compile cache: what one process has compiled, the others load."""
