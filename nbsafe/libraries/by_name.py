"""Kept only until its last callers have gone."""


def flush(*arguments: object) -> None:
    pass


hook_subprocess = hook_shell_escape = hook_yaml = flush
