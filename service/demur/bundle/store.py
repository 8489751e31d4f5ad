"""Read and write a bundle's folder."""

import hashlib
import io
import json
import zipfile
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import TypeAdapter, ValidationError

from demur.bundle.contents import STATE_READERS, AnyBundle, AnyManifest, Bundle, Origin
from demur.bundle.folders import readable_folder, real_path, replace_folder
from demur.bundle.locations import (
    ADF,
    DROPOUT,
    FIRST_STAGE,
    GRAPH,
    HEAD,
    MANIFEST,
    REPORT,
    Location,
    bundle_name,
    check_destination,
    locate,
)
from demur.bundle.manifest import FORMAT, Manifest
from demur.bundle.migrations import Fields, from_format_1
from demur.bundle.serialisation import Arrays, MalformedError
from demur.errors import BundleError
from demur.runtime.mc_dropout import DropoutGraphs

_OUTSIDE_VERSION = frozenset({"created", "version"})
_MANIFEST_PARSER: TypeAdapter[Manifest] = TypeAdapter(AnyManifest)

Files = dict[str, bytes]
SomeBundle = TypeVar("SomeBundle", bound=AnyBundle)


def read_bundle(path: Location | None = None) -> Bundle[Any, Any]:
    """Read a bundle of any format that has been released.

    Args:
        path: The bundle's folder. The default is the built-in `digits`.

    Raises:
        BundleError: The bundle is missing or damaged, or comes from a newer demur.
    """
    location = locate(path)
    paths = _paths_to(location)
    bundle = parse_bundle(location, read_files(location))
    return replace(bundle, origin=Origin(paths, bundle.manifest.version))


def read_files(location: Path) -> Files:
    """Return a bundle's manifest and the files that it lists, all of one version.

    Raises:
        BundleError: The bundle is missing or damaged, or comes from a newer demur.
    """
    folder = readable_folder(location)
    try:
        is_folder = folder.is_dir()
    except OSError as error:
        raise BundleError(f"Cannot read {folder}: {error.strerror}.") from error
    if not is_folder:
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise BundleError(f"{folder} {problem}. A bundle is a folder that `demur export` wrote.")
    text = _read_file(folder, MANIFEST)
    try:
        files = _read_listed_files(folder, _parse_fields(folder, text))
    except MalformedError as error:
        if _read_file(folder, MANIFEST) != text:
            return read_files(location)  # It was replaced while we read it.
        raise _damaged(folder, error) from error
    return files | {MANIFEST: text}


def parse_bundle(location: Path, files: Files) -> Bundle[Any, Any]:
    """Return the bundle that `read_files` found at `location`, which need not be there still.

    Raises:
        BundleError: The files do not hold a bundle.
    """
    try:
        fields = _parse_fields(location, files[MANIFEST])
        bundle = _assemble(fields, files)
    except MalformedError as error:
        raise _damaged(location, error) from error
    return replace(bundle, name=bundle_name(location))


def write_bundle(
    path: Location, bundle: SomeBundle, report: Callable[[SomeBundle], str]
) -> SomeBundle:
    """Store a bundle, and return it with its name and version.

    Args:
        path: The folder to write or replace.
        bundle: What to store.
        report: Makes the HTML report of the bundle as it will be read.

    Raises:
        BundleError: `path` cannot be written, or `bundle` was read from there and has since been
            replaced.
    """
    folder = Path(path)
    check_destination(folder)
    files = _deciding_files(bundle)
    fields = bundle.manifest.model_dump(mode="json")
    fields["format"] = FORMAT
    fields["files"] = {name: _checksum(content) for name, content in files.items()}
    fields["created"] = datetime.now(UTC).isoformat(timespec="seconds")
    fields["version"] = _version(fields)
    sealed = replace(bundle, name=bundle_name(folder), manifest=_validate(fields))

    files[MANIFEST] = json.dumps(fields, indent=2, ensure_ascii=False).encode() + b"\n"
    files[REPORT] = report(sealed).encode()
    try:
        replace_folder(folder, files, partial(_check_replaceable, folder, bundle.origin))
    except OSError as error:
        raise BundleError(f"Cannot write the bundle {folder}: {error}.") from error
    return replace(sealed, origin=Origin(_paths_to(folder), fields["version"]))


def read_report(folder: Path) -> bytes:
    """Return a bundle's HTML report."""
    return _read_file(readable_folder(folder), REPORT)


def _read_file(folder: Path, name: str) -> bytes:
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
        ) from error


def _parse_fields(folder: Path, text: bytes) -> Fields:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise MalformedError(f"{MANIFEST} is not valid JSON ({error})") from error
    if not isinstance(fields, dict) or not isinstance(fields.get("format"), int):
        raise MalformedError(f"{MANIFEST} states no format")
    if fields["format"] > FORMAT:
        raise BundleError(
            f"The bundle {folder} has format {fields['format']}, and this version of demur reads "
            f"up to format {FORMAT}: upgrade demur."
        )
    if fields.get("version") != _version(fields):
        raise MalformedError(f"{MANIFEST} was changed after it was written")
    if not isinstance(fields.get("files"), dict):
        raise MalformedError(f"{MANIFEST} lists no files")
    # A manifest that is intact, and yet names what this version lacks, is from a later one.
    if fields.get("task") not in list(STATE_READERS):
        raise BundleError(
            f"The bundle {folder} is for the task {fields.get('task')!r}, which this version of "
            "demur does not have: upgrade demur."
        )
    return fields


def _read_listed_files(folder: Path, fields: Fields) -> Files:
    checksums = fields["files"]
    optional = [name for name in (DROPOUT, ADF, FIRST_STAGE) if name in checksums]
    files = {name: _read_file(folder, name) for name in (GRAPH, HEAD, *optional)}
    for name, content in files.items():
        if checksums.get(name) != _checksum(content):
            raise MalformedError(f"{name} does not match its checksum")
    return files


def _assemble(fields: Fields, files: Files) -> AnyBundle:
    arrays = _parse_arrays(files[HEAD])
    if fields["format"] == 1:
        try:
            fields, arrays = from_format_1(fields, arrays, files[GRAPH])
        except (KeyError, TypeError, ValueError) as error:
            raise MalformedError(f"it does not hold what format 1 does ({error!r})") from error
    manifest = _validate(fields)
    state = STATE_READERS[manifest.task](manifest, arrays)

    dropout_graphs = None
    if manifest.dropout is not None:
        if DROPOUT not in files or manifest.dropout.adf != (ADF in files):
            raise MalformedError(f"{MANIFEST} does not list the graphs for its dropout")
        dropout_graphs = DropoutGraphs(files[DROPOUT], files.get(ADF))
    if bool(fields.get("first_stage")) != (FIRST_STAGE in files):
        raise MalformedError(f"{MANIFEST} does not list the graph of its first stage")
    return Bundle(manifest, state, files[GRAPH], dropout_graphs, files.get(FIRST_STAGE))


def _parse_arrays(content: bytes) -> Arrays:
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as archive:
            return dict(archive)
    except (ValueError, zipfile.BadZipFile) as error:
        raise MalformedError(f"{HEAD} does not hold plain arrays ({error})") from error


def _validate(fields: Fields) -> Manifest:
    try:
        return _MANIFEST_PARSER.validate_python(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        _task, *place = fault["loc"]
        where = ".".join(map(str, place))
        raise MalformedError(f"{MANIFEST} is wrong at {where} ({fault['msg']})") from error


def _deciding_files(bundle: AnyBundle) -> Files:
    head = io.BytesIO()
    np.savez_compressed(head, allow_pickle=False, **bundle.state.arrays())
    files = {GRAPH: bundle.graph, HEAD: head.getvalue()}
    if bundle.first_stage_graph is not None:
        files[FIRST_STAGE] = bundle.first_stage_graph
    additions = bundle.dropout_graphs
    if additions is not None:
        files[DROPOUT] = additions.dropout
        if additions.adf is not None:
            files[ADF] = additions.adf
    return files


def _check_replaceable(folder: Path, origin: Origin | None) -> None:
    """Work on a bundle takes minutes, and must not undo what was written there meanwhile."""
    check_destination(folder)
    if origin is None or origin.paths.isdisjoint(_paths_to(folder)):
        return
    stored = readable_folder(folder)
    try:
        version = _parse_fields(stored, _read_file(stored, MANIFEST))["version"]
    except (BundleError, MalformedError) as error:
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
    """Return the path with and without links followed, since a link may be pointed elsewhere."""
    in_real_parent = real_path(folder.parent) / folder.name
    return frozenset({folder.absolute(), in_real_parent, real_path(folder)})


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _version(fields: Fields) -> str:
    deciding = {name: value for name, value in fields.items() if name not in _OUTSIDE_VERSION}
    return _checksum(json.dumps(deciding, sort_keys=True).encode())[:8]


def _damaged(folder: Path, cause: object) -> BundleError:
    return BundleError(f"The bundle {folder} is damaged: {cause}. Copy or export it again.")
