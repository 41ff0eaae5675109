"""A definition, its parts, its module and its tag."""
