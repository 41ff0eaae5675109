"""The errors that the transport raises."""


class NotPortableError(RuntimeError):
    """Something from the notebook could not be made again in this process."""


class StoreError(OSError):
    """The store cannot be used, or a file in it is damaged."""
