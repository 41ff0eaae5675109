"""The side of a task that runs in a worker. Every worker imports this, so it imports no library."""
