"""The package's exception type."""


class HalluscopeError(Exception):
    """An invalid argument, file or state that the caller can correct. The message names the cause."""
