"""Recognise model files whose download went wrong."""

import zipfile
from pathlib import Path

import safetensors

from demur.errors import ModelError

_WEIGHT_SUFFIXES = frozenset({".safetensors", ".bin", ".pth", ".pt"})
_BYTES_READ = 1024
_CHARACTERS_SHOWN = 80


def check_whole(path: Path) -> None:
    """Raise ModelError if a file is a placeholder for its contents, or is plainly cut off."""
    if path.is_symlink() and not path.exists():
        raise ModelError(
            f"{path} is a link to {path.readlink()}, which does not exist. Download the file again."
        )
    if not path.is_file():
        return
    try:
        with path.open("rb") as file:
            start = file.read(_BYTES_READ)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error

    if start.startswith(b"version https://git-lfs"):
        raise ModelError(
            f"{path} is only a Git LFS pointer. Fetch the file itself with `git lfs pull`."
        )
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise ModelError(
            f"{path} is a web page, saved in place of the file. Download the raw file."
        )
    if not start:
        raise ModelError(f"{path} is empty. Download or save it again.")
    is_cut_zip = start.startswith(b"PK\x03\x04") and not zipfile.is_zipfile(path)
    if is_cut_zip or _is_cut_safetensors(path):
        raise cut_off_error(path)


def check_weights(path: Path) -> None:
    """Raise ModelError as `check_whole` does, or if weights are only a short text or zeros."""
    check_whole(path)
    if not path.is_file():
        return
    with path.open("rb") as file:
        start = file.read(_BYTES_READ)
    if not any(start):  # A download may reserve its room first.
        raise cut_off_error(path)
    text = " ".join(start.decode("latin-1").split())
    if text.isascii() and text.isprintable():
        raise ModelError(
            f"{path} holds text in place of weights: {text[:_CHARACTERS_SHOWN]!r}. Download the "
            "file itself."
        )


def check_weights_in(folder: Path) -> None:
    """Raise ModelError if the download of any weights in a model's folder went wrong."""
    for path in sorted(folder.glob("*")):
        if path.suffix.lower() in _WEIGHT_SUFFIXES:
            check_weights(path)


def cut_off_error(path: Path) -> ModelError:
    """Return the error for a file that ends too soon."""
    return ModelError(
        f"{path} is cut off or damaged: it has {path.stat().st_size:,} bytes. Download or save it "
        "again."
    )


def _is_cut_safetensors(path: Path) -> bool:
    if path.suffix.lower() != ".safetensors":
        return False
    try:
        with safetensors.safe_open(path, "numpy"):  # It holds the header against the file's size.
            return False
    except safetensors.SafetensorError:
        return True
