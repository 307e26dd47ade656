"""The errors that Partita raises beyond plain `ValueError`, of which each is a subclass."""


class ImpossibleError(ValueError):
    """A structure was asked of an item whose scores forbid every structure."""


class TooLargeError(ValueError):
    """The work would not fit in memory, and was refused."""


class FormatError(ValueError):
    """A file is malformed. The message names the file, the line and the cause."""


class CompileError(ValueError):
    """A knowledge compiler is missing, failed, or ran out of time."""
