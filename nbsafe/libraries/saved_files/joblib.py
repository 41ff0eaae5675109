"""Kept only until its rows have gone from the table of adapters."""


def hook_dump(hooks: object, module: object) -> None:
    pass
