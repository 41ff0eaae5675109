"""The records that travel, how they travel, and the format's version."""
