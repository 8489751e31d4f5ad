"""Find the image files that a table names.

A path starts from the table's folder. Published tables often give less (a bare name, an id
without its suffix) or more (a path on their author's machine, a URL), so where the paths lead
nowhere the images are looked up by name, in and below that folder.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePosixPath, PureWindowsPath
from urllib.parse import unquote

from demur.datasets.label_text import cleaned
from demur.datasets.selection import Exclusions
from demur.datasets.split_names import role_of
from demur.datasets.walking import has_image_suffix, walk
from demur.errors import DataError
from demur.system.spelling import repeated_option

TABLES_FOLDER = re.compile(r"meta(data)?|annotations?|labels?|lists?|splits?|csvs?", re.IGNORECASE)
_URL = re.compile(r"\w\w+://|/data/(upload|local-files)/")
_LOCAL_FILES_URL = re.compile(r".*/data/local-files/\?d=")
# Label Studio puts these digits before the name of an uploaded file.
_UPLOAD = re.compile(r".*/upload/(\d+/)?[0-9a-f]{8}-(?P<name>[^/]+)")


class ImageFinder:
    """The images in and below a table's folder. They are listed only if that is needed.

    Args:
        table: The table's file.
        exclusions: They settle which of several images with one name is meant.
    """

    def __init__(self, table: Path, exclusions: Exclusions | None) -> None:
        self._table = table
        self._exclusions = exclusions

    def direct(self, name: str) -> Path:
        """Return the file that a path in the table leads to. It may be written as on Windows."""
        return self._table.parent / name.replace("\\", "/")

    def knows(self, name: str) -> bool:
        """Return whether there is an image that a cell could name."""
        return is_file(self.direct(name)) or len(self._matches(name)) > 0

    def find(self, names: Iterable[str]) -> dict[str, Path]:
        """Return the file for each cell of a column. A missing one is reported when it is read.

        Raises:
            DataError: A cell could name several images, or the images are all on a server.
        """
        files = {name: self._in_either_form(name) for name in names}
        if any(is_file(file) for file in files.values()):
            # The paths are sound, so a missing image must not be mistaken for a namesake.
            return files

        matches = self._within_own_split({name: self._matches(name) for name in files})
        first = next(iter(files), "")
        if not any(matches.values()) and _URL.match(first):
            raise DataError(
                f"{self._table} names images on a server, such as {first}, and nothing is "
                "downloaded: put the image files in the table's folder, or in a folder inside it."
            )
        for name, found in matches.items():
            if found:
                files[name] = self._only(name, found)
        return files

    def _in_either_form(self, name: str) -> Path:
        # macOS writes the accents in a file's name as characters of their own.
        if not name.isascii():
            for form in ("NFC", "NFD"):
                file = self.direct(unicodedata.normalize(form, name))
                if is_file(file):
                    return file
        return self.direct(name)

    @cached_property
    def _root(self) -> Path:
        folder = self._table.parent
        if TABLES_FOLDER.fullmatch(folder.absolute().name) and not walk(folder).visible:
            return folder.parent if folder.name else Path("..")
        return folder

    @cached_property
    def _by_ending(self) -> dict[tuple[str, ...], list[Path]]:
        """The images by their stems, and by their folders' names with their stems."""
        files: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for file in walk(self._root).visible:
            stem = _key(_stem(file.name))
            files[(stem,)].append(file)
            files[_key(file.parent.name), stem].append(file)
        return dict(files)

    def _namesakes(self, path: PurePosixPath) -> list[Path]:
        stem = _key(_stem(path.name))
        endings: list[tuple[str, ...]] = [(stem,)]
        if path.parent.name:  # Each of a thousand class folders may have its 1.jpg.
            endings.insert(0, (_key(path.parent.name), stem))
        upload = _UPLOAD.fullmatch(str(path))
        if upload:
            endings.append((_key(_stem(upload["name"])),))
        files = next((self._by_ending[key] for key in endings if key in self._by_ending), [])
        if not has_image_suffix(path.name):
            return files
        # The 1.png of a missing 1.jpg may be its mask.
        return [file for file in files if _format(file.suffix) == _format(path.suffix)]

    def _matches(self, name: str) -> list[Path]:
        """Return the images whose paths end most like a cell."""
        path = _as_path(name)
        from_elsewhere = _URL.match(name) or PureWindowsPath(name).anchor
        wanted = [_key(part) for part in path.parent.parts if part != ".."]
        ranks = {}
        for file in self._namesakes(path):
            folders = [_key(part) for part in file.parent.relative_to(self._root).parts]
            shared = _shared_ending(wanted, folders)
            # cat/1.png is never dog/1.png.
            if from_elsewhere or shared == min(len(wanted), len(folders)):
                ranks[file] = (shared, folders == wanted, path.name in (file.name, file.stem))
        best = max(ranks.values(), default=None)
        return [file for file, rank in ranks.items() if rank == best]

    def _within_own_split(self, matches: dict[str, list[Path]]) -> dict[str, list[Path]]:
        """Keep train.csv to train/, since test/ often numbers its images in the same way."""
        role = role_of(self._table.stem)
        folders = {file.parent for files in matches.values() for file in files}
        own = set()
        for folder in folders:
            if role and role in map(role_of, folder.relative_to(self._root).parts):
                own.add(folder)
        if not own:
            return matches
        return {
            name: [file for file in files if file.parent in own] for name, files in matches.items()
        }

    def _only(self, name: str, files: list[Path]) -> Path:
        if len(files) > 1 and self._exclusions is not None:
            files = [file for file in files if not self._exclusions.leaves_out(file)] or files[:1]
        if len(files) == 1:
            return files[0]
        first, second, *_ = sorted(files, key=lambda file: role_of(file.parent.name) == "test")
        differing = [part for part in second.parent.parts if part not in first.parts]
        glob = differing[0] if differing else f"*{second.suffix}"
        raise DataError(
            f"{name!r} in {self._table} could be {first} or {second}. Write whole paths in the "
            "table, or leave out the images that it does not mean, as with "
            f"{repeated_option('exclude', glob)}."
        )


def without_query(name: str) -> str:
    """Return a cell without the signature that may follow the file's name in a URL."""
    if _URL.match(name):
        return _LOCAL_FILES_URL.sub("/", name).partition("?")[0]
    return name


def is_file(path: Path) -> bool:
    """Return whether a path is a file's, though it may be made from any cell."""
    try:
        return path.is_file()
    except OSError:  # Such as a name that is too long.
        return False


def _as_path(name: str) -> PurePosixPath:
    if _URL.match(name):
        name = unquote(without_query(name))
    return PurePosixPath(name.replace("\\", "/"))


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if has_image_suffix(name) else name


def _format(suffix: str) -> str:
    return suffix.lower().replace("jpeg", "jpg").replace("tiff", "tif")


def _key(name: str) -> str:
    """Return a name without what spreadsheets, Windows, macOS and upload forms may change."""
    text = cleaned(name).casefold().replace(" ", "_")
    if text.isdecimal():
        return str(int(text))
    return re.sub(r"[^-\w.]", "", text)


def _shared_ending(first: list[str], second: list[str]) -> int:
    count = 0
    for one, other in zip(reversed(first), reversed(second), strict=False):
        if one != other:
            break
        count += 1
    return count
