"""In a worker, or on opening a file: the namespace, replaying definitions and applying values."""
