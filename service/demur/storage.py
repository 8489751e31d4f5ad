"""Replace a folder so that a reader, or a crash, sees the whole old one or the whole new one."""

import ctypes
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def replace_folder(folder: Path, files: dict[str, bytes]) -> None:
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as scratch:
        new = Path(scratch, "new")
        new.mkdir()
        for name, content in files.items():
            with (new / name).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        _flush(new)
        if not (folder.exists() and _exchange(new, folder)):
            if folder.exists():
                shutil.rmtree(_set_aside(folder), ignore_errors=True)
                folder.rename(_set_aside(folder))
            new.rename(folder)
        _flush(folder.parent)
        if _set_aside(folder).exists():
            _set_aside(folder).rename(Path(scratch, "old"))


def current(folder: Path) -> Path:
    """Where a swap takes two steps and has stopped between them, the folder that it set aside."""
    aside = None if folder.exists() else _set_aside(folder.resolve())
    return aside if aside and aside.exists() else folder


def folders_in(parent: Path) -> set[Path]:
    """Without hidden ones, but with those that only `current` finds."""
    set_aside = (parent / child.stem[1:] for child in parent.glob(".?*.old"))
    return {*parent.glob("[!.]*"), *set_aside}


def _set_aside(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.old")


def _flush(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # Not every file system can.
        os.fsync(descriptor)
    os.close(descriptor)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, where the system and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = _AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE
    return rename is not None and rename(*arguments) == 0
