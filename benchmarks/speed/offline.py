"""The library and the commands, each beside the least work that it could do."""

import io
import logging
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from unittest.mock import patch

import numpy as np
import torch

import demur
from benchmarks.datasets import data_folder, mnist_test, mnist_training_and_calibration
from benchmarks.files import write_folder
from benchmarks.servers import serving
from benchmarks.speed import images, networks, rivals
from benchmarks.speed.contenders import prepared
from benchmarks.speed.figures import in_turn, spread
from demur.cli import main as command
from demur.datasets.walking import image_files
from demur.export.backbone.feature_graph import FeatureGraph
from demur.images.streaming import batch_size, decoded_batches
from demur.predictor import Predictor
from demur.runtime.devices import CPU
from demur.runtime.session import Session
from demur.system.disk_cache import FOLDER_VARIABLE, SIZE_VARIABLE
from demur.system.text import table
from demur.uncertainty.laplace.curvature import Curvature
from examples import mnist

Ways = dict[str, Callable[[], object]]


def show_library(rounds: int) -> None:
    """On one thread. The peer has no server around it."""
    files, bundle = images.digits(), networks.bundle("MLP")
    predictor = Predictor(demur.read_bundle(bundle), "cpu", threads=1)
    threads = torch.get_num_threads()
    one, many = (rivals.Rival(rivals.BOTH, prepared("MLP"), b) for b in (False, True))
    ways = {
        "predict": lambda: [predictor.predict(file) for file in files[:2000]],
        rivals.BOTH: lambda: [one.answer([one.decode(file)]) for file in files[:2000]],
    }
    _compare("MLP, one at a time", ways, rounds, 2000)
    batches = [files[start : start + 32] for start in range(0, len(files), 32)]
    ways = {
        "predict_many": lambda: sum(1 for _ in predictor.predict_many(files)),
        rivals.BOTH: lambda: sum(len(many.answer(list(map(many.decode, b)))) for b in batches),
    }
    _compare("MLP, in batches", ways, rounds, len(files))
    torch.set_num_threads(threads)


@patch.dict(os.environ, {SIZE_VARIABLE: "0"})
def show_commands(rounds: int) -> None:
    """In this process, so without the start-up of Python and torch. The cache is off."""
    write_folder(digits := networks.FOLDER / "digits", mnist_test())
    for network, folder in {"MLP": digits, "ResNet-18": data_folder() / "imagenette/val"}.items():
        bundle, files = networks.bundle(network), image_files(folder)
        ways = {
            "bare decoding and onnxruntime": partial(_one_pass, bundle, folder),
            "demur predict": partial(_quietly, "predict", folder, "--bundle", bundle, "--csv"),
            "demur evaluate": partial(_quietly, "evaluate", bundle, "--data", folder),
        }
        _compare(f"{network}, {len(files):,} files", ways, rounds, len(files))
    exports = {
        f"demur export, {network}": partial(networks.export, network, networks.FOLDER / "again")
        for network in ("MLP", "ResNet-18")
    }
    launch = [Path(sys.executable).with_name("demur"), "--help"]
    starts = {"demur --help": partial(subprocess.check_output, launch)}
    for name, seconds in in_turn(exports | starts, rounds).items():
        print(f"{name}: {spread(seconds)} s")
    print(f"demur serve, until it answers: {spread([_start_up() for _ in range(rounds)])} s")


def show_sharing(rounds: int) -> None:
    """Whole commands, start-up included: one alone, and two at once."""
    write_folder(digits := networks.FOLDER / "digits", mnist_test())
    for network, folder in {"MLP": digits, "ResNet-18": data_folder() / "imagewoof/val"}.items():
        predict = ["predict", folder, "--bundle", networks.bundle(network), "--csv"]
        ways = {"alone": partial(_at_once, predict), "two at once": partial(_at_once, predict, 2)}
        for name, seconds in in_turn(ways, rounds).items():
            print(f"demur predict, {network}, {name}: {spread(seconds)} s")


def show_second_export() -> None:
    """The README's command, start-up included, from an empty cache and then with another rate."""
    export = ["export", "--data", data_folder() / "flowers", "--out", networks.FOLDER / "again"]
    runs = {"first": export, "second": [*export, "--false-alarm-rate", "2%"]}
    with TemporaryDirectory() as cache, patch.dict(os.environ, {FOLDER_VARIABLE: cache}):
        for name, arguments in runs.items():
            started = perf_counter()
            _at_once(arguments)
            print(f"demur export with no model, {name}: {perf_counter() - started:.0f} s")


def _at_once(arguments: list[object], copies: int = 1) -> None:
    command = [sys.executable, "-m", "demur", *map(str, arguments)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    processes = [subprocess.Popen(command, **quiet) for _ in range(copies)]
    assert [process.wait() for process in processes] == [0] * copies


def show_fit(rounds: int) -> None:
    """From images in memory, through the network, to a covariance that is ready for use."""
    examples, _ = mnist_training_and_calibration()
    bundle = demur.read_bundle(networks.bundle("MLP"))
    peer = partial(rivals.fit_laplace, networks.module("MLP"), *mnist.tensors(examples))

    def fit() -> None:
        curvature = Curvature(bundle.state.posterior.weights, bundle.manifest.fitting.covariance)
        for chunk in FeatureGraph.of(bundle).extractor(CPU).stream(examples, ""):
            curvature.add(chunk.output)
        curvature.posterior()

    ways = {f"laplace-torch, {form}": partial(peer, form) for form in ("kron", "diag", "full")}
    _compare("Fitting the MLP's covariance", {"demur": fit} | ways, rounds, len(examples))


def _compare(title: str, ways: Ways, rounds: int, count: int) -> None:
    runs = in_turn(ways, rounds)
    first, rows = median(next(iter(runs.values()))), [[title, "images/s", "of the first"]]
    for name, seconds in runs.items():
        rows.append([name, spread([count / s for s in seconds]), f"{first / median(seconds):.2f}"])
    print(table(rows))


def _one_pass(folder: Path, data: Path) -> None:
    bundle = demur.read_bundle(folder)
    runner, reading = Session(bundle.graph), bundle.manifest.input
    for batch in decoded_batches(image_files(data), reading.frame, batch_size(reading)):
        runner.run(np.array([pixels for pixels, _ in batch]))


def _quietly(*arguments: object) -> None:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        assert command(list(map(str, arguments))) == 0
    logging.getLogger("demur").setLevel(logging.WARNING)


def _start_up() -> float:
    start = perf_counter()
    with serving():
        return perf_counter() - start
