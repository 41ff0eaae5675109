"""Opens what nbsafe 0.1 and 0.2 wrote, and does nothing else."""
