"""Find bundles on disk, and say where one may be written."""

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


def looks_like_bundle(folder: Path) -> bool:
    """Return whether a folder has any of the files that every bundle has."""
    return any((folder / name).exists() for name in (MANIFEST, GRAPH, HEAD))


def find_bundles(path: Location | None) -> list[Path]:
    """Return the bundles in a folder of bundles. Anything else is taken to be one bundle."""
    folder = locate(path)
    if looks_like_bundle(folder):
        return [folder]
    children = [child for child in folders_in(folder) if looks_like_bundle(readable_folder(child))]
    return sorted(children) or [folder]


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
