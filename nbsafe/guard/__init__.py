"""Would this parallel call fail, hang or go stale, and why."""
