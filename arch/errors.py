"""The one error that this package raises."""


class ArchError(Exception):
    """The config or the tensors of a checkpoint cannot be expressed as GGUF."""
