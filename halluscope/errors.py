"""The package's exception types."""


class HalluscopeError(Exception):
    """An invalid argument, file or state that the caller can correct. The message names the cause."""


class InputError(HalluscopeError):
    """An argument, example or data file is invalid."""


class ModelMismatchError(HalluscopeError):
    """The language model differs from the one that a detector or dictionary was fitted on."""


class CheckpointError(HalluscopeError):
    """A saved detector or dictionary is missing, damaged or in an unsupported format."""
