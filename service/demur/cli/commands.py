"""What each command does with its arguments. Each returns its exit status.

Whatever loads torch is imported on first use, so that `--help` is instant.
"""

import gc
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import demur
from demur.errors import DemurError
from demur.schema import RuntimeName

_SUCCEEDED = 0
_SOME_UNREADABLE = 1
_FAILED_CHECK = 3


def serve(**options: Any) -> int:
    """Serve until a signal says to stop."""
    if sys.platform == "win32":
        raise DemurError("The service does not run on Windows: use WSL or the Docker image.")
    demur.serve(**options)
    return _SUCCEEDED


def export(model: str | None = None, **options: Any) -> int:
    """Make a bundle, and describe it."""
    export_bundle = demur.export_bundle
    # Now that torch is loaded: listing a large set would keep the collector walking its objects.
    gc.freeze()
    print(demur.describe(export_bundle(model, **options)))
    return _SUCCEEDED


def calibrate(**options: Any) -> int:
    """Calibrate a bundle again, and describe the result."""
    print(demur.describe(demur.calibrate_bundle(**options)))
    return _SUCCEEDED


def update(**options: Any) -> int:
    """Add training images to a bundle, and describe the result."""
    print(demur.describe(demur.update_bundle(**options)))
    return _SUCCEEDED


def evaluate(as_json: bool, **options: Any) -> int:
    """Print a bundle's figures. It fails if a promise is broken or an older bundle is better."""
    evaluation = demur.evaluate_bundle(**options)
    print(evaluation.model_dump_json() if as_json else evaluation.figures().as_text())
    return _FAILED_CHECK if evaluation.failed else _SUCCEEDED


def inspect(as_json: bool, bundle: str | None = None) -> int:
    """Describe a bundle, or print its manifest."""
    opened = demur.read_bundle(bundle)
    print(opened.manifest.model_dump_json(indent=2) if as_json else demur.describe(opened))
    return _SUCCEEDED


def predict(
    images: list[Path],
    output_format: str,
    device: str,
    runtime: RuntimeName,
    bundle: str | None = None,
    url: str | None = None,
    copy_outliers: Path | None = None,
    **options: Any,
) -> int:
    """Answer for image files, here or by a service. It fails if any could not be answered."""
    from demur.cli.files import find_files, in_frames
    from demur.cli.predicting import report_results

    files = find_files(images, copy_outliers)
    with ExitStack() as stack:
        if url is None:
            predictor = demur.load(bundle, device, runtime)
            gc.freeze()
            inputs = in_frames(list(files), predictor.manifest.input.frames)
            results = predictor.predict_many(inputs, **options)
        else:
            api_key = os.environ.get("DEMUR_API_KEY")
            client = stack.enter_context(demur.Client(url, api_key=api_key))
            inputs = in_frames(list(files), 1)
            results = client.predict_many(inputs, **options)
        counts = report_results(inputs, results, output_format, files, copy_outliers)
    return _SOME_UNREADABLE if counts["unreadable"] else _SUCCEEDED
