"""The failures that users are expected to meet."""


class RewriteError(Exception):
    """An expected failure. The message names the cause and, where there is one, a remedy."""


class AxisError(RewriteError):
    """Axes, sizes or datatypes that do not fit together."""


class FormatError(RewriteError):
    """A file that cannot be read as what it should be."""
