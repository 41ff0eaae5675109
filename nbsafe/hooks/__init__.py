"""What every other folder needs from its process: its state, hooks into libraries, and the net for faults."""
