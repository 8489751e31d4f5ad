"""Turn a caller's images into files to upload, and split long runs into requests."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from os import PathLike

from demur.errors import DemurError, TooLargeError, UnprocessableError
from demur.images.decoding import damaged
from demur.images.sources import Frames, ImageLike, check_several, frames_of, read_file, stored
from demur.schema import MAX_BODY_BYTES, Answer

_FILES_PER_REQUEST = 64
_BYTES_PER_REQUEST = 4 * 2**20
_FORM_OVERHEAD_BYTES = 16 * 1024
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
# The metadata that decides how a picture looks.
_KEPT_METADATA = ("exif", "icc_profile")


@dataclass
class Batch:
    """Consecutive images that go in one request, and those among them that could not be read."""

    files: list[bytes] = field(default_factory=list)
    faults: list[DemurError | None] = field(default_factory=list)
    """An entry for each image, which is None if the image is among the files."""

    def has_room_for(self, frames: list[bytes]) -> bool:
        """Return whether an image with these files can join the request."""
        if not self.files:
            return True
        # The service sees only files, so each image in a request must have as many.
        if len(frames) * self.faults.count(None) != len(self.files):
            return False
        size = sum(len(file) for file in self.files + frames)
        return len(self.files) < _FILES_PER_REQUEST and size <= _BYTES_PER_REQUEST

    def merge(self, results: list[Answer | DemurError]) -> list[Answer | DemurError]:
        """Return a result for each image, given the service's results for the files.

        Raises:
            UnprocessableError: The service grouped the files differently.
        """
        if len(results) != self.faults.count(None):
            raise UnprocessableError(
                "That model takes another number of frames for each answer.", "wrong_frames"
            )
        remaining = iter(results)
        return [next(remaining) if fault is None else fault for fault in self.faults]


def batches(images: Iterable[Frames]) -> Iterator[Batch]:
    """Yield the images in order, a request's worth at a time.

    Raises:
        DemurError: `images` is a single image.
    """
    check_several(images)
    batch = Batch()
    for image in images:
        try:
            frames = uploads_of(image)
        except DemurError as error:
            batch.faults.append(error.detached())
            continue
        if not batch.has_room_for(frames):
            yield batch
            batch = Batch()
        batch.files += frames
        batch.faults.append(None)
    yield batch


def uploads_of(image: Frames) -> list[bytes]:
    """Return a file for each frame of an image.

    Raises:
        DemurError: There is no frame, one cannot be read, or they are too large for a request.
    """
    files = [_as_file(frame) for frame in frames_of(image)]
    if not files:
        raise DemurError("No image was given.", "empty_body")
    if sum(len(file) for file in files) > MAX_BODY_BYTES - _FORM_OVERHEAD_BYTES:
        raise TooLargeError(f"It is over {MAX_BODY_BYTES // 2**20} MiB.", "body_too_large")
    return files


def uploads_of_views(views: Sequence[ImageLike]) -> list[bytes]:
    """Return a file for each view of an object.

    Raises:
        DemurError: `views` is a single image, or `uploads_of` refuses them.
    """
    check_several(views)
    return uploads_of(list(views))


def _as_file(source: ImageLike) -> bytes:
    if isinstance(source, bytes):
        return source
    if isinstance(source, str | PathLike):
        return read_file(source)
    try:
        return _encode_losslessly(source)
    except (OSError, ValueError) as error:
        raise damaged(error) from error


def _encode_losslessly(source: ImageLike) -> bytes:
    image = stored(source)
    file_format = "PNG" if image.mode in _PNG_MODES else "TIFF"
    metadata = {name: image.info[name] for name in _KEPT_METADATA if image.info.get(name)}
    file = io.BytesIO()
    image.save(file, file_format, compress_level=1, **metadata)
    return file.getvalue()
