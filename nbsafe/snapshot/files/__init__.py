"""How large pickles reach workers: in a temporary file on this machine, and by name on a Dask cluster."""
