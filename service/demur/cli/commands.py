"""What each command does with its arguments. Imports wait, so that `--help` is instant."""

import gc
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import demur

_FAILED_CHECK = 3


def serve(**options: Any) -> None:
    demur.serve(**options)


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
    broken = any(promise.verdict == "broken" for promise in evaluation.promises)
    return _FAILED_CHECK if broken or getattr(evaluation, "regressed", False) else 0


def inspect(as_json: bool, bundle: str | None = None) -> None:
    found = demur.read_bundle(bundle)
    print(found.manifest.model_dump_json(indent=2) if as_json else demur.describe(found))


def predict(
    images: list[Path],
    form: str,
    device: str,
    bundle: str | None = None,
    url: str | None = None,
    copy_outliers: Path | None = None,
    **options: Any,
) -> int:
    from demur.cli import sorting

    files = sorting.find_files(images, copy_outliers)
    with ExitStack() as stack:
        if url is None:
            predictor = demur.load(bundle, device)
            gc.freeze()
            inputs = sorting.in_frames(files, predictor.manifest.input.frames)
            results = predictor.predict_many(inputs, **options)
        else:
            client = stack.enter_context(demur.Client(url, api_key=os.environ.get("DEMUR_API_KEY")))
            inputs = sorting.in_frames(files, 1)
            results = client.predict_many(inputs, **options)
        return int(bool(sorting.report(inputs, results, form, files, copy_outliers)))
