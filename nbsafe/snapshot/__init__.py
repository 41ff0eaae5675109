"""What a task reaches in the notebook, and how that gets to a worker."""
