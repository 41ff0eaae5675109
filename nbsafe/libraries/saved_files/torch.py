"""Kept only until its rows have gone from the table of adapters."""


def hook_save(hooks: object, module: object) -> None:
    pass


hook_safe_globals = hook_save
