"""Dask: a `Client` and its cluster, and the local "processes" scheduler."""
