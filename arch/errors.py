"""The one error that this package raises."""


class ArchError(Exception):
    """The config or the tensors of a checkpoint cannot be expressed as GGUF."""

    def about(self, file_name: str) -> "ArchError":
        """The same error, for settings that came from another file than config.json."""
        return ArchError(str(self).replace("config.json", file_name))
