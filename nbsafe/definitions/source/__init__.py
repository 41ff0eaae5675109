"""Pure functions over source text and code objects."""
