"""The picklers, and the entry points that pickles name."""
