"""`demur predict` beside bare decoding and onnxruntime, and how soon commands start."""

import contextlib
import io
import statistics
import subprocess
import sys
from pathlib import Path
from time import perf_counter

import numpy as np

import demur
from benchmarks.datasets import BUILD, data_folder, flowers_bundle, mnist_test
from benchmarks.servers import serving
from demur.cli import sorting
from demur.images.streaming import decoded_batches
from tests.files import write_folder


def rates(bundle: Path | None, folder: Path) -> None:
    predictor, places = demur.load(bundle), sorting.find_files([folder], None)

    def bare() -> None:
        pixels = predictor.manifest.input.pixels
        for batch in decoded_batches(places, pixels, predictor.batch_size):
            predictor.runner.run(np.array([image for image, _ in batch]))

    def whole() -> None:
        inputs = sorting.in_frames(places, 1)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            sorting.report(inputs, predictor.predict_many(inputs), "csv", places, None)

    runs = [[len(places) / timed(way) for way in (bare, whole)] for _ in range(3)]
    without, with_demur = np.median(runs, 0)
    print(
        f"{predictor.name}: {with_demur:,.0f} images a second, {with_demur / without:.0%} of bare"
    )


def timed(work) -> float:
    start = perf_counter()
    work()
    return perf_counter() - start


def main() -> None:
    command = [Path(sys.executable).with_name("demur"), "--help"]
    helps = [timed(lambda: subprocess.run(command, capture_output=True)) for _ in range(5)]
    print(f"demur --help: {statistics.median(helps):.2f} s")
    for _ in range(2):
        start = perf_counter()
        with serving():
            print(f"demur serve: ready in {perf_counter() - start:.1f} s")
    write_folder(BUILD / "digit-files", mnist_test())
    rates(None, BUILD / "digit-files")
    rates(flowers_bundle(), data_folder() / "flowers")


if __name__ == "__main__":
    main()
