"""The errors that reach users. Each message is one line that names the cause."""


class TreadleError(Exception):
    """Something that the user can mend, so it is shown without a traceback."""


class ModelError(TreadleError):
    """A model cannot be found, read or served."""


class InputError(TreadleError):
    """A request can never be served as it stands."""
