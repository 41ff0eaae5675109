"""Definitions, capturing a task, restoring it, and the store. Workers import this, so it stays light."""
