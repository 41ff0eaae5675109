"""The temporary files in which large pickles go to workers on this machine."""
