"""Find bundles on disk, and say where one may be written."""

from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from demur.bundle.folders import folders_in, readable_folder
from demur.errors import BundleError
from demur.system.spelling import option

MANIFEST = "manifest.json"
GRAPH = "features.onnx"
HEAD = "head.npz"
DROPOUT = "dropout.pb"
ADF = "adf.pb"
FIRST_STAGE = "first-stage.onnx"
REPORT = "report.html"
_LOST_AND_FOUND = "lost+found"
"""The folder at the top of a volume, which only root may read."""
_DISPOSABLE = frozenset({".DS_Store"})
_OWN_FILES = frozenset({MANIFEST, GRAPH, HEAD, DROPOUT, ADF, FIRST_STAGE, REPORT})

Location = str | PathLike[str]


def artifacts_folder() -> Path:
    """Return where `digits` and its samples are: in an installed package, or atop a checkout."""
    package = Path(__file__).parents[1]
    installed = package / "model_artifacts"
    if installed.is_dir():
        return installed
    return package.parents[1] / "model_artifacts"


def locate(path: Location | None) -> Path:
    """Return a bundle's folder.

    No path means the built-in model, and so does `digits` where no such folder exists.
    """
    if path is None or (str(path) == "digits" and not Path(path).exists()):
        return artifacts_folder() / "digits"
    return Path(path)


def bundle_name(folder: Path) -> str:
    """Return a bundle's name. A link gives its own, which stays wherever the link is pointed."""
    if folder.name in ("", ".."):
        return folder.resolve().name
    return folder.name


@dataclass(frozen=True)
class Listing:
    """What a search for bundles found."""

    bundles: list[Path]
    unreadable: dict[Path, str]
    """The folders and links that may or may not be bundles, each with what kept the search out."""


def find_bundles(path: Location | None) -> Listing:
    """Return the bundle at `path`, or else the bundles in that folder, of which there may be none.

    Raises:
        BundleError: `path` itself cannot be read.
    """
    folder = locate(path)
    try:
        if _looks_like_bundle(folder):
            return Listing([folder], {})
        children = folders_in(folder)
    except (FileNotFoundError, NotADirectoryError):
        children = set()
    except OSError as error:
        raise BundleError(_cannot_read(folder, error)) from error

    bundles = []
    unreadable = {}
    for child in sorted(children):
        if child.name == _LOST_AND_FOUND:
            continue
        try:
            if _looks_like_bundle(child):
                bundles.append(child)
        except OSError as error:
            unreadable[child] = _cannot_read(child, error)
    return Listing(bundles, unreadable)


def _looks_like_bundle(folder: Path) -> bool:
    """Return whether a folder has any of the files that every bundle has, or raise OSError."""
    readable = readable_folder(folder)
    for name in (MANIFEST, GRAPH, HEAD):
        with suppress(FileNotFoundError, NotADirectoryError):
            (readable / name).stat()
            return True
    return False


def _cannot_read(folder: Path, error: OSError) -> str:
    return f"Cannot read {folder}: {error.strerror}."


def check_destination(folder: Path) -> None:
    """Make sure that a folder holds nothing but an older bundle, since writing replaces it whole.

    Raises:
        BundleError: Writing there would fail, or would delete something else.
    """
    out = option("out")
    if any(path.is_file() for path in (folder, *folder.parents)):
        raise BundleError(f"A file is in the way of the folder {folder}: choose another {out}.")
    if folder.resolve() == Path.cwd():
        raise BundleError(f"A bundle cannot replace the working folder: name a folder with {out}.")
    names = {child.name for child in folder.glob("*")} - _DISPOSABLE
    if HEAD in names:
        names -= _OWN_FILES
    if names:
        raise BundleError(
            f"{folder} holds {min(names)}, which writing a bundle there would delete: "
            f"move it, or choose another {out}."
        )
