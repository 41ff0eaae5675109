"""The store, temporary files and file locks."""
