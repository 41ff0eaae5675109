"""One small adapter for each library: it takes values at submit, and tells the guard what is about to go where."""

# A pool's workers import this file, so it imports nothing.
