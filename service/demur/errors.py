"""Failures that a user can mend. Each names its cause and carries its HTTP status."""

from typing import Self


class DemurError(Exception):
    """The message says what went wrong and what to do; `code` is a stable slug for programs."""

    status = 400

    def __init__(self, message: str, code: str = "invalid") -> None:
        super().__init__(message)
        self.code = code

    def detached(self) -> Self:
        """For an error that is kept as a result: its traceback would keep whole images alive."""
        self.__context__ = None
        return self.with_traceback(None)


class UnauthorisedError(DemurError):
    status = 401


class NotFoundError(DemurError):
    status = 404


class TooSlowError(DemurError):
    status = 408


class TooLargeError(DemurError):
    status = 413


class UnsupportedImageError(DemurError):
    status = 415


class UnprocessableError(DemurError):
    status = 422


class HeadTooLargeError(DemurError):
    status = 431


class UnavailableError(DemurError):
    status = 503


class OverloadedError(UnavailableError):
    def __init__(self) -> None:
        super().__init__("The service is overloaded: try again shortly.", "overloaded")


class BundleError(DemurError):
    """A bundle is missing, damaged, or cannot be written where it was asked for."""


class DataError(DemurError):
    """A set of images cannot be read, or cannot support what was asked of it."""


class ModelError(DemurError):
    """A network cannot be loaded, taken apart or run."""

    status = 500
