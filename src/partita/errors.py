"""The errors that Partita raises beyond plain `ValueError`, of which each is a subclass."""


class ImpossibleError(ValueError):
    """A structure was asked of an item whose scores forbid every structure."""


class TooLargeError(ValueError):
    """The work would not fit in memory, and was refused."""
