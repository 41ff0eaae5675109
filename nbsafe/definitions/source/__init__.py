"""Pure functions over source text and code objects. None of them looks at a namespace, or runs anything."""
