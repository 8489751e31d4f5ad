"""What each command does with its arguments. Imports wait, so that `--help` is instant."""

import gc
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import demur
from demur.errors import DataError, DemurError
from demur.server.settings import environment_keys
from demur.text import printable, read_lines

_REGRESSED = 3


def serve(api_keys_file: Path | None = None, **options: Any) -> None:
    keys = environment_keys()
    if api_keys_file:
        if not (stored := read_lines(api_keys_file)):
            raise DemurError(f"{api_keys_file} holds no API keys.")
        keys += stored
    demur.serve(api_keys=keys, **options)


def export(**options: Any) -> None:
    export_bundle = demur.export_bundle
    gc.freeze()  # Listing a large set would otherwise keep the collector walking torch's objects.
    print(demur.describe(export_bundle(**options)))


def calibrate(**options: Any) -> None:
    print(demur.describe(demur.calibrate_bundle(**options)))


def update(**options: Any) -> None:
    print(demur.describe(demur.update_bundle(**options)))


def evaluate(as_json: bool, **options: Any) -> int:
    from demur.evaluation.text import describe_evaluation

    evaluation = demur.evaluate_bundle(**options)
    print(evaluation.model_dump_json() if as_json else describe_evaluation(evaluation))
    return _REGRESSED if getattr(evaluation, "regressed", False) else 0


def inspect(as_json: bool, bundle: str | None = None) -> None:
    found = demur.read_bundle(bundle)
    print(found.manifest.model_dump_json(indent=2) if as_json else demur.describe(found))


def predict(
    images: list[Path],
    as_json: bool,
    device: str,
    bundle: str | None = None,
    url: str | None = None,
    **options: Any,
) -> int:
    from demur.schema import failure

    files: list[Any] = list(_files(images))
    if url is None:
        predictor = demur.load(bundle, device)
        if predictor.manifest.input.frames == 2:
            files = _pairs(files)
        results = predictor.predict_many(files, **options)
    else:
        results = demur.predict_remotely(url, files, os.environ.get("DEMUR_API_KEY"), **options)
    failed = False
    for file, result in zip(files, results, strict=True):
        name = " + ".join(map(str, file)) if isinstance(file, tuple) else str(file)
        failed |= isinstance(result, DemurError)
        record = failure(result) if isinstance(result, DemurError) else result
        line = (
            json.dumps({"file": name, **record}, default=_listed)
            if as_json
            else f"{name}  {_words(record)}"
        )
        print(printable(line))
    return int(failed)


def _words(record: Any) -> str:
    if "error" in record:
        return f"error: {record['error']}"
    verdict = f"outlier ({', '.join(record['reasons'])})" if record["outlier"] else "ok"
    if "class" in record:
        return f"{record['class']}  {record['confidence']:.3f}  {verdict}"
    if hasattr(record["mean"][0], "__len__"):
        return f"a dense output, which --json prints  {verdict}"
    rows = zip(
        record["mean"], record["interval"]["lower"], record["interval"]["upper"], strict=True
    )
    return "  ".join([*("{:.4g} ({:.4g} to {:.4g})".format(*row) for row in rows), verdict])


def _listed(array: Any) -> Any:
    return array.tolist()


def _pairs(files: list[Path]) -> list[tuple[Path, Path]]:
    if len(files) % 2:
        raise DataError(f"This model takes frames in pairs, and there are {len(files):,} files.")
    return list(zip(files[::2], files[1::2], strict=True))


def _files(paths: list[Path]) -> Iterator[Path]:
    from demur.images.folders import image_files

    for path in paths:
        files = image_files(path) if path.is_dir() else [path]
        if not files:
            raise DataError(f"There are no images in {path}.")
        yield from files
