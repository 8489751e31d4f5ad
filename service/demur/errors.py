"""Failures that a user can mend. Each names its cause and carries its HTTP status."""


class DemurError(Exception):
    """The message says what went wrong and what to do; `code` is a stable slug for programs."""

    status = 400

    def __init__(self, message: str, code: str = "invalid") -> None:
        super().__init__(message)
        self.code = code


class NotFoundError(DemurError):
    status = 404


class TooLargeError(DemurError):
    status = 413


class UnsupportedImageError(DemurError):
    status = 415


class UnprocessableError(DemurError):
    status = 422


class UnavailableError(DemurError):
    status = 503


class BundleError(DemurError):
    """A bundle is missing, damaged, or cannot be written where it was asked for."""


class DataError(DemurError):
    """A set of images cannot be read, or cannot support what was asked of it."""


class ModelError(DemurError):
    """A network cannot be loaded, taken apart or run."""

    status = 500
