"""Pickling what numba has made: functions, types, jitclass instances and typed containers."""
