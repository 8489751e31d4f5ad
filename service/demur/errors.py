"""Failures that a user can mend. Each names its cause and carries its HTTP status."""

from typing import Self


class DemurError(Exception):
    """The base of every error that demur raises on purpose.

    Args:
        message: What went wrong, and what to do about it.
        code: A stable name for the failure, for programs to match.
    """

    status = 400

    def __init__(self, message: str, code: str = "invalid") -> None:
        super().__init__(message)
        self.code = code

    def detached(self) -> Self:
        """Drop this error's traceback and its causes, and return it.

        An error that is kept as a result would otherwise keep whole images alive through them.
        """
        self.__cause__ = None
        self.__context__ = None
        return self.with_traceback(None)


class UnauthorisedError(DemurError):
    """The request has no valid API key."""

    status = 401


class NotFoundError(DemurError):
    """A model or a file does not exist, or cannot be read."""

    status = 404


class TooSlowError(DemurError):
    """The request's body did not arrive in time."""

    status = 408


class TooLargeError(DemurError):
    """A request or an image is over one of the limits."""

    status = 413


class UnsupportedImageError(DemurError):
    """The bytes are not an image in a supported format."""

    status = 415


class UnprocessableError(DemurError):
    """The request was understood, but an image or an option in it cannot be used."""

    status = 422


class HeadersTooLargeError(DemurError):
    """The request's headers are over the limit."""

    status = 431


class UnavailableError(DemurError):
    """The service cannot answer now, though it may later."""

    status = 503


class OverloadedError(UnavailableError):
    """The service has more work waiting than it can finish in time."""

    def __init__(
        self,
        message: str = "The service is overloaded: try again shortly.",
        code: str = "overloaded",
    ) -> None:
        super().__init__(message, code)


class DeviceError(UnavailableError):
    """The GPU failed. Neither the bundle nor the image is at fault."""

    def __init__(self, message: str, code: str = "device_failed") -> None:
        super().__init__(message, code)


class BundleError(DemurError):
    """A bundle is missing, damaged, or cannot be written where it was asked for."""


class DataError(DemurError):
    """A set of images cannot be read, or cannot support what was asked of it."""


class ModelError(DemurError):
    """A network cannot be loaded, taken apart or run."""

    status = 500


_CLASS_BY_CODE: dict[str, type[DemurError]] = {
    "unauthorized": UnauthorisedError,
    "not_found": NotFoundError,
    "unknown_model": NotFoundError,
    "unreadable_file": NotFoundError,
    "body_too_slow": TooSlowError,
    "body_too_large": TooLargeError,
    "too_many_files": TooLargeError,
    "too_many_pixels": TooLargeError,
    "not_an_image": UnsupportedImageError,
    "unsupported_encoding": UnsupportedImageError,
    "ambiguous_levels": UnprocessableError,
    "bad_base64": UnprocessableError,
    "bad_inference_request": UnprocessableError,
    "damaged_image": UnprocessableError,
    "invalid_option": UnprocessableError,
    "missing_file": UnprocessableError,
    "not_finite": UnprocessableError,
    "several_files": UnprocessableError,
    "wrong_field": UnprocessableError,
    "wrong_frames": UnprocessableError,
    "headers_too_large": HeadersTooLargeError,
    "network_failed": ModelError,
    "internal": DemurError,  # It shares its status with ModelError, but is no fault of a network.
    "draining": UnavailableError,
    "overloaded": OverloadedError,
    "device_failed": DeviceError,
}
_CLASS_BY_STATUS: dict[int | None, type[DemurError]] = {
    error_class.status: error_class
    for error_class in (
        UnauthorisedError,
        NotFoundError,
        TooSlowError,
        TooLargeError,
        UnsupportedImageError,
        UnprocessableError,
        HeadersTooLargeError,
        ModelError,
        UnavailableError,
    )
}


def error_for(status: int | None, code: str, message: str) -> DemurError:
    """Rebuild from an HTTP reply the error that the server raised.

    The code decides the class. The status decides it only where the code is not known here, as
    one from a newer server may not be.

    Args:
        status: The reply's status, or None for an item of a batch, which has none of its own.
        code: The `code` field of the reply or the item.
        message: Its `error` field.
    """
    if code in _CLASS_BY_CODE:
        error_class = _CLASS_BY_CODE[code]
    else:
        error_class = _CLASS_BY_STATUS.get(status, DemurError)
    error = error_class(message, code)
    if status is not None:
        error.status = status
    return error
