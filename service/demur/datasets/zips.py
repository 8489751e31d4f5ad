"""Let a path lead into a zip file, as photos.zip/train does.

A zip is unpacked once, into a temporary folder that is removed when the program ends. Only
plain files are written, so a link in a zip leads nowhere.
"""

import atexit
import logging
import lzma
import os
import shutil
import signal
import sys
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PureWindowsPath

from demur.errors import DataError
from demur.system.spelling import on_command_line

MOST_FILES = 2_000_000
MOST_EXPANSION = 100
"""How many times its own size a zip may unpack to. Images hardly compress at all."""
_BYTES_ALWAYS_ALLOWED = 100 * 10**6
_SHARE_OF_FREE_SPACE = 0.9
_ENCRYPTED = 0x1
_SIGNALLED = 128
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError)
_UNPACK_IT = "unpack it yourself, and give the folder"

log = logging.getLogger("demur")


@dataclass(frozen=True)
class Place:
    """Where a set is on disk."""

    path: Path
    unpacked: tuple[Path, Path] | None = None
    """If the set is in a zip: the temporary folder, and what the user calls the zip."""

    def as_given(self, text: str) -> str:
        """Return a message or a path with the zip's name in place of the temporary folder's."""
        if self.unpacked is None:
            return text
        folder, archive = self.unpacked
        return text.replace(str(folder), str(archive))

    def refuse_outside(self, files: Iterable[Path]) -> None:
        """Raise a DataError if a table in a zip leads to a file that is not in the zip."""
        if self.unpacked is None:
            return
        folder, archive = self.unpacked
        for file in files:
            if not Path(os.path.normpath(file)).is_relative_to(folder) and os.access(file, os.F_OK):
                raise DataError(
                    f"{archive} names a file outside itself, {file}. If you trust it, {_UNPACK_IT}."
                )


def locate(given: Path) -> Place:
    """Return where a path leads, after unpacking any zip on its way.

    Raises:
        DataError: A zip is damaged, is beyond the limits, or names a file outside itself.
    """
    path = Path()
    unpacked = None
    for depth, part in enumerate(given.parts, start=1):
        path /= part
        if _is_zip(path):
            status = path.stat()
            path = _unpacked(path.absolute(), status.st_size, status.st_mtime_ns)
            unpacked = (path, Path(*given.parts[:depth]))
    return Place(path, unpacked)


def _is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


@cache
def _unpacked(archive: Path, size: int, modified: int) -> Path:
    """Return the folder that stands for a zip. One that has been modified is unpacked anew."""
    temporary = Path(tempfile.mkdtemp(prefix="demur-"))
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    _exit_in_order_when_terminated()
    folder = temporary / archive.name
    try:
        folder.mkdir()
        _unpack(archive, folder)
    except BaseException:
        shutil.rmtree(temporary)
        raise
    return folder


def _exit_in_order_when_terminated() -> None:
    """Let the command clean up after SIGTERM. A program that imports demur keeps its signals."""
    is_main = threading.current_thread() is threading.main_thread()
    if on_command_line() and is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(_SIGNALLED + number))


def _unpack(archive: Path, folder: Path) -> None:
    try:
        with _open(archive) as opened:
            members = [member for member in opened.infolist() if not member.is_dir()]
            _check_limits(archive, members, folder)
            log.info("Unpacking the %d files of %s.", len(members), archive.name)
            for member in members:
                # Some programs on Windows part the folders with backslashes.
                member.filename = member.filename.replace("\\", "/")
                opened.extract(member, folder)
    except _DAMAGE as error:
        raise DataError(
            f"{archive} is not a whole zip file ({error}): download or make it again."
        ) from error
    except (OSError, NotImplementedError) as error:
        raise DataError(f"Cannot unpack {archive} ({error}): {_UNPACK_IT}.") from error


def _open(archive: Path) -> zipfile.ZipFile:
    # macOS writes names in UTF-8 without saying so.
    try:
        return zipfile.ZipFile(archive, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return zipfile.ZipFile(archive)


def _check_limits(archive: Path, members: list[zipfile.ZipInfo], folder: Path) -> None:
    if len(members) > MOST_FILES:
        raise DataError(f"{archive} holds more than {MOST_FILES:,} files: {_UNPACK_IT}.")
    for member in members:
        name = PureWindowsPath(member.filename)
        if name.anchor or ".." in name.parts:
            raise DataError(
                f"{archive} names a file outside itself, {member.filename!r}: make it again "
                "from within the set's folder."
            )
        if member.flag_bits & _ENCRYPTED:
            raise DataError(f"{archive} needs a password: {_UNPACK_IT}.")

    # zipfile never writes more of a file than the size that is stated for it.
    size = sum(member.file_size for member in members)
    if size > max(MOST_EXPANSION * archive.stat().st_size, _BYTES_ALWAYS_ALLOWED):
        raise DataError(
            f"{archive} would unpack to {size / 1e6:,.0f} MB, over {MOST_EXPANSION} times its "
            f"size. If you trust it, {_UNPACK_IT}."
        )
    if size > _SHARE_OF_FREE_SPACE * shutil.disk_usage(folder).free:
        raise DataError(
            f"There is no room in {tempfile.gettempdir()} for the {size / 1e6:,.0f} MB in "
            f"{archive}: set TMPDIR to a folder on a larger disk, or {_UNPACK_IT}."
        )
