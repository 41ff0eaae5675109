"""The side of a task that runs in the kernel."""
