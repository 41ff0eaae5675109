"""Turns the statements of a portable cell into definitions as they run."""
