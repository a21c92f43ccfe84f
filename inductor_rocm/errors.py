"""One named error per mistake. Each message gives the cause and the way out."""


class InductorRocmError(Exception):
    """Base class of every error that this package raises."""
