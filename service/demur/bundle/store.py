"""The stored form of a model: features.onnx, head.npz, manifest.json and a report."""

import hashlib
import io
import json
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from demur.bundle.folders import current, folders_in, replace_folder
from demur.bundle.manifest import FORMAT, Manifest
from demur.bundle.migrations import from_format_1
from demur.errors import BundleError

MANIFEST, GRAPH, HEAD, REPORT = "manifest.json", "features.onnx", "head.npz", "report.html"
DROPOUT, ADF = "dropout.pb", "adf.pb"
_OWN_FILES = frozenset({MANIFEST, GRAPH, HEAD, REPORT, DROPOUT, ADF, ".DS_Store"})
_OUTSIDE_VERSION = frozenset({"created", "version"})

Location = str | PathLike[str]
Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Origin:
    """Where a bundle was stored, and the version that was there."""

    paths: frozenset[Path]
    version: str


@dataclass(frozen=True)
class Bundle:
    name: str
    manifest: Manifest
    graph: bytes
    arrays: Arrays
    additions: dict[str, bytes] = field(default_factory=dict)
    """By file name. Each makes a larger graph when it is appended to `graph`."""
    origin: Origin | None = field(default=None, compare=False)
    """A bundle that is derived from this one must keep it, for `write_bundle` to check."""


def artifacts_folder() -> Path:
    """Where `digits` and its samples are: inside an installed package, or atop a checkout."""
    package = Path(__file__).parents[1]
    installed = package / "model_artifacts"
    return installed if installed.is_dir() else package.parents[1] / "model_artifacts"


def locate(path: Location | None) -> Path:
    """No path means the built-in model, and so does `digits` where no such folder exists."""
    if path is None or (str(path) == "digits" and not Path(path).exists()):
        return artifacts_folder() / "digits"
    return Path(path)


def bundle_name(folder: Path) -> str:
    """A link gives its own name, which then stays as it is pointed from version to version."""
    return folder.resolve().name if folder.name in ("", "..") else folder.name


def find_bundles(path: Location | None) -> list[Path]:
    """The bundles in a folder of bundles; anything else is taken to be one bundle."""
    folder = locate(path)
    if _looks_like_bundle(folder):
        return [folder]
    children = sorted(child for child in folders_in(folder) if _looks_like_bundle(current(child)))
    return children or [folder]


def read_bundle(path: Location | None = None) -> Bundle:
    name, folder = bundle_name(locate(path)), current(locate(path))
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise BundleError(f"{folder} {problem}. A bundle is a folder that `demur export` wrote.")
    paths = _paths_to(locate(path))
    text = _read(folder, MANIFEST)
    manifest = _parse_manifest(folder, text)
    added = [DROPOUT, ADF][: 1 + manifest.dropout.adf] if manifest.dropout else []
    files = {file: _read(folder, file) for file in (GRAPH, HEAD, *added)}
    for file, digest in _digests(files).items():
        if manifest.files.get(file) != digest:
            if _read(folder, MANIFEST) != text:
                return read_bundle(path)  # It was replaced while we read it.
            raise _damaged(folder, f"{file} does not match its checksum")
    try:
        with np.load(io.BytesIO(files[HEAD]), allow_pickle=False) as archive:
            arrays = dict(archive)
    except (ValueError, zipfile.BadZipFile) as error:
        raise _damaged(folder, f"{HEAD} does not hold plain arrays ({error})") from error
    if manifest.format == 1:
        manifest, arrays = from_format_1(manifest, arrays, files[GRAPH])
    additions = {file: files[file] for file in added}
    return Bundle(name, manifest, files[GRAPH], arrays, additions, Origin(paths, manifest.version))


def write_bundle(path: Location, bundle: Bundle, report: Callable[[Bundle], str]) -> Bundle:
    """Store a bundle. `report` is given it as it will be read, with its name and version.

    Raises:
        BundleError: `path` cannot be written, or `bundle` was read from there and has since been
            replaced.
    """
    folder = Path(path)
    check_destination(folder)
    head = io.BytesIO()
    np.savez(head, allow_pickle=False, **bundle.arrays)
    files = {GRAPH: bundle.graph, HEAD: head.getvalue(), **bundle.additions}
    fields = bundle.manifest.model_dump(mode="json") | {"files": _digests(files), "format": FORMAT}
    fields["created"] = datetime.now(UTC).isoformat(timespec="seconds")
    fields["version"] = _version(fields)
    files[MANIFEST] = json.dumps(fields, indent=2, ensure_ascii=False).encode() + b"\n"
    sealed = replace(bundle, name=bundle_name(folder), manifest=Manifest.model_validate(fields))
    files[REPORT] = report(sealed).encode()
    try:
        replace_folder(folder, files, partial(_check_replaceable, folder, bundle.origin))
    except OSError as error:
        raise BundleError(f"Cannot write the bundle {folder}: {error}.") from error
    return replace(sealed, origin=Origin(_paths_to(folder), sealed.manifest.version))


def read_report(folder: Path) -> bytes:
    return _read(current(folder), REPORT)


def check_destination(folder: Path) -> None:
    """Writing replaces the whole folder, so it must hold nothing but an older bundle."""
    if any(path.is_file() for path in (folder, *folder.parents)):
        raise BundleError(f"A file is in the way of the folder {folder}: choose another --out.")
    if folder.resolve() == Path.cwd():
        raise BundleError("A bundle cannot replace the working folder: name a folder with --out.")
    names = {child.name for child in folder.glob("*")}
    strays = sorted(names - (_OWN_FILES if HEAD in names else {".DS_Store"}))
    if strays:
        raise BundleError(
            f"{folder} holds {strays[0]}, which writing a bundle there would delete: "
            "move it, or choose another --out."
        )


def _check_replaceable(folder: Path, origin: Origin | None) -> None:
    """Work on a bundle takes minutes, and must not undo what was written there meanwhile."""
    check_destination(folder)
    if origin is None or origin.paths.isdisjoint(_paths_to(folder)):
        return
    stored = current(folder)
    try:
        version = _parse_manifest(stored, _read(stored, MANIFEST)).version
    except BundleError as error:
        raise BundleError(
            f"{folder} was removed or damaged after it was read, so nothing was written: "
            "restore it, and run this again."
        ) from error
    if version != origin.version:
        raise BundleError(
            f"{folder} changed from version {origin.version} to {version} after it was read, so "
            "nothing was written: run this again to start from the new version."
        )


def _paths_to(folder: Path) -> frozenset[Path]:
    """With and without links followed, since a link may be pointed elsewhere later."""
    return frozenset({folder.absolute(), folder.parent.resolve() / folder.name, folder.resolve()})


def _looks_like_bundle(folder: Path) -> bool:
    return any((folder / name).exists() for name in (MANIFEST, GRAPH, HEAD))


def _read(folder: Path, name: str) -> bytes:
    file = folder / name
    try:
        if file.is_symlink() and not file.resolve().is_relative_to(folder.resolve()):
            raise BundleError(f"{file} links outside its bundle: copy the file in its place.")
        if file.exists() and not file.is_file():  # Reading a pipe or a device may never end.
            raise _damaged(folder, f"{name} is not a plain file")
        return file.read_bytes()
    except (OSError, RuntimeError) as error:  # The second is a loop of links.
        raise BundleError(
            f"{folder} is not a whole bundle: cannot read {name} ({error})."
        ) from None


def _parse_manifest(folder: Path, text: bytes) -> Manifest:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _damaged(folder, f"{MANIFEST} is not valid JSON ({error})") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("format"), int):
        raise _damaged(folder, f"{MANIFEST} states no format")
    if fields["format"] > FORMAT:
        raise BundleError(
            f"The bundle {folder} has format {fields['format']}, and this version of demur reads "
            f"up to format {FORMAT}: upgrade demur."
        )
    try:
        manifest = Manifest.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        raise _damaged(folder, f"{MANIFEST} is wrong at {where} ({fault['msg']})") from None
    if manifest.version != _version(fields):
        raise _damaged(folder, f"{MANIFEST} was changed after it was written")
    return manifest


def _digests(files: dict[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def _version(fields: dict[str, Any]) -> str:
    deciding = {name: value for name, value in fields.items() if name not in _OUTSIDE_VERSION}
    return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()[:8]


def _damaged(folder: Path, cause: str) -> BundleError:
    return BundleError(f"The bundle {folder} is damaged: {cause}. Copy or export it again.")
