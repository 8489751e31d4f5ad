"""Keep the models in service up to date with the bundles on disk, and with the other workers."""

import contextvars
import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from demur.bundle.locations import Listing, bundle_name, find_bundles, locate
from demur.bundle.store import parse_bundle, read_files
from demur.errors import BundleError
from demur.server.inference.repository import ModelRepository
from demur.server.inference.resources import Resources
from demur.server.inference.snapshots import Snapshot, SnapshotChannel
from demur.system.text import printable

_BUNDLE_SUFFIXES = (".json", ".onnx", ".npz", ".pb")
_POLLS_BETWEEN_RETRIES = 30

log = logging.getLogger("demur")


@dataclass(frozen=True)
class Peers:
    """A worker's link to the others, through their supervisor."""

    channel: SnapshotChannel
    are_serving: bool
    """Whether the service has started already, so that this worker replaces another."""


class BundleLoader:
    """Fills a repository, and then reloads what changes.

    Args:
        repository: Where the models go.
        resources: The worker's settings and metrics.
        peers: The other workers, if there is a supervisor.

    Raises:
        DemurError: The service is starting, and a bundle or a setting is unusable.
    """

    def __init__(
        self, repository: ModelRepository, resources: Resources, peers: Peers | None
    ) -> None:
        self._repository = repository
        self._settings = resources.settings
        self._metrics = resources.metrics
        self._peers = peers
        self._stamps: dict[Path, list[_FileStamp]] = {}
        # For each folder in service, when it was last known to hold the version that is served.
        self._read_at: dict[Path, float] = {}
        self._faults: dict[Path, str] = {}
        self._search_fault: str | None = None

        if peers and peers.are_serving:
            for snapshot in peers.channel.receive():
                self._restore(snapshot)
        else:
            self._load_all()
            repository.open()

    def watch(self, on_change: Callable[[Iterable[str]], None]) -> None:
        """Start a thread that loads new bundles, and calls `on_change` when the names change."""
        # The context holds the spelling of options, for the errors that the thread logs.
        context = contextvars.copy_context()
        thread = threading.Thread(
            target=context.run, args=(self._poll_forever, on_change), name="reload", daemon=True
        )
        thread.start()

    def _load_all(self) -> None:
        listing = find_bundles(self._settings.path)
        if listing.unreadable and not listing.bundles:
            raise BundleError(" ".join(listing.unreadable.values()))
        # Where there is no bundle, reading the path as one says what is wrong with it.
        for folder in listing.bundles or [locate(self._settings.path)]:
            self._stamps[folder] = _stamp(folder)
            self._load(folder)

    def _poll_forever(self, on_change: Callable[[Iterable[str]], None]) -> None:
        for poll in itertools.count(1):
            known = self._repository.models
            try:
                self._poll_disk()
                self._poll_peers()
            except Exception:  # This thread must outlive any fault, or no reload would follow.
                log.exception("Looking for new bundles failed.")
            added = self._repository.models.keys() - known.keys()
            if added:
                on_change(self._repository.models)
                log.info("Now also serving %s.", ", ".join(sorted(added)))

            if poll % _POLLS_BETWEEN_RETRIES == 0:
                # The cause may have been a lack of memory or of descriptors, and not in the files.
                for folder in self._faults:
                    self._stamps.pop(folder, None)
            time.sleep(self._settings.reload_seconds)

    def _poll_disk(self) -> None:
        listing = self._search()
        folders = {*listing.bundles, *listing.unreadable, *self._read_at, *self._faults}
        for folder in sorted(folders):
            if folder in listing.unreadable:
                self._stamps.pop(folder, None)
                self._reject(folder, listing.unreadable[folder])
            elif folder in listing.bundles or folder in self._read_at:
                self._reload_if_changed(folder)
            else:  # It was never served, and has gone.
                self._stamps.pop(folder, None)
                self._clear_fault(folder)

    def _search(self) -> Listing:
        try:
            listing = find_bundles(self._settings.path)
        except BundleError as error:  # A network's file system may be away for a while.
            if str(error) != self._search_fault:
                log.error("Not finding new bundles. %s", error)
            self._search_fault = str(error)
            return Listing([], {})
        self._search_fault = None
        return listing

    def _reload_if_changed(self, folder: Path) -> None:
        stamp = _stamp(folder)
        if stamp == self._stamps.get(folder):
            return
        self._stamps[folder] = stamp
        try:
            self._load(folder)
        except Exception as error:  # Whatever is wrong with it, the old version carries on.
            self._reject(folder, str(error) or repr(error))
        else:
            self._clear_fault(folder)

    def _poll_peers(self) -> None:
        """Catch up with a version that another worker read, and that was gone before this one."""
        if self._peers is None:
            return
        for snapshot in self._peers.channel.receive():
            try:
                self._restore(snapshot)
            except Exception as error:
                self._reject(snapshot.folder, str(error) or repr(error))

    def _load(self, folder: Path) -> None:
        read_at = time.monotonic()
        files = read_files(folder)
        bundle = parse_bundle(folder, files)
        _check_name(bundle.name)
        version = bundle.manifest.version
        if self._repository.serves(bundle.name, version):
            self._read_at[folder] = read_at
            return

        if self._peers is None:
            self._repository.serve(bundle, folder)
        else:
            # The copy comes first, so that nothing is served that a replacement could not serve.
            with closing(Snapshot.take(folder, version, read_at, files)) as snapshot:
                self._repository.serve(bundle, folder)
                self._peers.channel.send(snapshot)
        self._read_at[folder] = read_at

    def _restore(self, snapshot: Snapshot) -> None:
        folder = snapshot.folder
        with closing(snapshot):
            if snapshot.read_at <= self._read_at.get(folder, -math.inf):
                return
            if not self._repository.serves(bundle_name(folder), snapshot.version):
                self._repository.serve(parse_bundle(folder, snapshot.files()), folder)
                self._stamps.pop(folder, None)  # The disk may have been rolled back since.
            self._read_at[folder] = snapshot.read_at

    def _reject(self, folder: Path, cause: str) -> None:
        if self._faults.get(folder) == cause:
            return
        log.error("Not serving what is now in %s. %s", folder, cause)
        self._metrics.bundle_loads.labels(_label(folder), "rejected").inc()
        self._faults[folder] = cause
        self._repository.rejected |= {_label(folder)}

    def _clear_fault(self, folder: Path) -> None:
        self._faults.pop(folder, None)
        self._repository.rejected -= {_label(folder)}


@dataclass(frozen=True)
class _FileStamp:
    name: str
    inode: int
    size: int
    changed_ns: int


def _stamp(folder: Path) -> list[_FileStamp]:
    """Return a value that changes when any of a bundle's files does."""
    stamps = []
    files = []
    with suppress(OSError):
        files = sorted(folder.iterdir())
    for file in files:
        if file.suffix in _BUNDLE_SUFFIXES:
            with suppress(OSError):
                status = file.stat()
                stamp = _FileStamp(file.name, status.st_ino, status.st_size, status.st_ctime_ns)
                stamps.append(stamp)
    return stamps


def _label(folder: Path) -> str:
    """Return a bundle's name for the metrics, which cannot carry bytes that are not UTF-8."""
    return bundle_name(folder).encode(errors="replace").decode()


def _check_name(name: str) -> None:
    try:
        name.encode()
    except UnicodeEncodeError as error:
        raise BundleError(f"The name {printable(name)} is not UTF-8: rename the folder.") from error
