"""Pickles that are not for workers, and so hold names."""
