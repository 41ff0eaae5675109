"""Imported as `nbsafe.transport` by a file that an earlier release saved."""

import nbsafe.saved.old_formats.names  # noqa: F401
