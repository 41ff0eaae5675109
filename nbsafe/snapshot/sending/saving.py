"""Kept only until its last callers have gone."""

from nbsafe.definitions.modules import write_files as flush

__all__ = ["flush"]


def mention_if_saved(data_names: list[str], definition: str) -> None:
    pass
