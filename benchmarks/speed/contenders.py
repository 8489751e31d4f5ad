"""The servers that take turns."""

import json
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import httpx

from benchmarks.datasets import mnist_training_and_calibration
from benchmarks.servers import Running, running
from benchmarks.speed import networks, rivals
from benchmarks.traffic import Load, forms, raw, wrk
from examples import mnist

WORKERS = 2
_MODULES = {
    "mosec": ["benchmarks.speed.on_mosec", "--address=127.0.0.1", "--timeout=60000"],
    "LitServe": ["benchmarks.speed.on_litserve"],
}


class Tuning(NamedTuple):
    connections: tuple[int, ...]
    batch: int = 1
    wait_ms: int = 1
    workers: int = WORKERS


@dataclass(frozen=True)
class Contender:
    name: str
    arguments: list[str]
    environment: dict[str, str]
    loads: dict[str, Load]
    connections: tuple[int, ...] = (64, 1)

    @contextmanager
    def started(self, warm_seconds: int = 3) -> Iterator[Running]:
        """Warm, and then paused: some servers poll while idle, which would slow the others."""
        load = next(iter(self.loads.values()))
        with running(self.arguments, self.environment) as server:
            for _ in range(120):
                if (reply := ask(server.url, load)).is_success:
                    break
                time.sleep(0.5)
            reply.raise_for_status()
            wrk(server.url, load, 8, seconds=warm_seconds)
            ask(server.url, load)
            _signal(server, signal.SIGSTOP)
            try:
                yield server
            finally:
                _signal(server, signal.SIGCONT)


@contextmanager
def its_turn(server: Running) -> Iterator[None]:
    _signal(server, signal.SIGCONT)
    yield
    _signal(server, signal.SIGSTOP)


def ask(url: str, load: Load) -> httpx.Response:
    request = {"content": load.bodies[0], "headers": load.headers}
    return httpx.post(url + load.route, timeout=120, trust_env=False, **request)


def demur_on(bundle: Path, loads: dict[str, Load], name: str = "demur", *more: str) -> Contender:
    options = [f"--workers={WORKERS}", "--drain-seconds=0", *more]
    return Contender(name, ["demur", "serve", str(bundle), *options], {}, loads)


def textbook(bundle: Path, files: list[bytes]) -> Contender:
    arguments = [
        "uvicorn",
        "benchmarks.speed.textbook:app",
        "--no-access-log",
        f"--workers={WORKERS}",
    ]
    loads = {"multipart": forms(files, "/predict")}
    return Contender("textbook FastAPI", arguments, {"BUNDLE": str(bundle)}, loads)


def peer(server: str, kind: str, network: str, files: list[bytes], tuning: Tuning) -> Contender:
    settings = tuning._asdict() | {"kind": kind}
    settings["folder"] = str(prepared(network))
    environment = {"PEER": json.dumps(settings), "OMP_NUM_THREADS": "1", "MOSEC_LOG_LEVEL": "error"}
    loads = {"raw": raw(files, "/predict")}
    return Contender(f"{server}, {kind}", _MODULES[server], environment, loads, tuning.connections)


def _signal(server: Running, number: int) -> None:
    for process in server.processes:
        process.send_signal(number)


@cache
def prepared(network: str) -> Path:
    folder = networks.FOLDER / f"{network}-peer"
    if not (folder / "plain.onnx").exists():
        folder.mkdir(parents=True, exist_ok=True)
        module = networks.module(network)
        if network in networks.DIGITS:
            rivals.save_uncertain(
                module, *mnist.tensors(mnist_training_and_calibration()[0]), folder
            )
        rivals.save_plain(module, networks.preprocessing(network), folder)
    return folder
