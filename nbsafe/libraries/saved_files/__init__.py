"""Libraries that write objects to files."""
