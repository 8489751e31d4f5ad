"""Requests from wrk, which shares the cores. Contenders take turns, round after round."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple

import numpy as np

import demur
from benchmarks.speed import images, networks, races
from benchmarks.speed.contenders import (
    WORKERS,
    Contender,
    Tuning,
    ask,
    demur_on,
    its_turn,
    peer,
    textbook,
)
from benchmarks.speed.figures import spread
from benchmarks.speed.rivals import BOTH, DRAFTED, LAPLACE, PLAIN
from benchmarks.traffic import forms, inferences, raw, wrk
from demur.images.streaming import batch_size
from demur.runtime.session import Session
from demur.system.text import table

# The best of a search over batch sizes, waits and workers.
_FOR_DIGITS = {
    "mosec": [Tuning((64,), batch=32, wait_ms=2), Tuning((1,), workers=1)],
    "LitServe": [Tuning((64,), batch=32, wait_ms=10), Tuning((1,), workers=1)],
}
_BATCHED = [Tuning((64,), batch=8), Tuning((1,))]
_UNBATCHED = [Tuning((64, 1))]
_BARE = "bare decoding and onnxruntime"


class Case(NamedTuple):
    contenders: list[Contender]
    seconds: int
    bare: tuple[Path, list[bytes]] | None = None


def digit_case(network: str) -> Case:
    files, bundle = images.digits(), networks.bundle(network)
    peers = [
        peer(server, kind, network, files, tuning)
        for server, tunings in _FOR_DIGITS.items()
        for kind in (BOTH, DRAFTED, LAPLACE)
        for tuning in tunings
    ]
    return Case([_every_route(bundle, files, 32), *peers, textbook(bundle, files)], seconds=2)


def photo_case(network: str, files: list[bytes], seconds: int, routes: bool = False) -> Case:
    bundle, loads = networks.bundle(network), {"raw": raw(files)}
    exact = _every_route(bundle, files, 4) if routes else demur_on(bundle, loads)
    int8 = demur_on(networks.bundle(network, "int8"), loads, "demur, int8")
    tunings = _BATCHED if network == "ResNet-18" else _UNBATCHED  # A ViT gains nothing by batches.
    peers = [peer("mosec", PLAIN, network, files, tuning) for tuning in tunings]
    peers += [peer("LitServe", PLAIN, network, files, tuning) for tuning in _UNBATCHED]
    return Case([exact, int8, *peers], seconds, (bundle, files))


def show_camera_photos(rounds: int) -> None:
    """12-megapixel JPEGs for ResNet-18. The peer decodes them in full, and at an eighth."""
    files = images.camera_photos() * 4
    loads = {"raw": raw(files)}
    contenders = [
        demur_on(networks.bundle("ResNet-18"), loads),
        demur_on(networks.bundle("ResNet-18", "int8"), loads, "demur, int8"),
        peer("mosec", PLAIN, "ResNet-18", files[:48], Tuning((), batch=8)),
        peer("mosec", DRAFTED, "ResNet-18", files, Tuning((), batch=8)),
        peer("mosec", DRAFTED, "ResNet-18", files, Tuning(())),
    ]
    races.show(races.race(contenders, rounds))


def _every_route(bundle: Path, files: list[bytes], batch: int) -> Contender:
    loads = {
        "raw": raw(files),
        "multipart": forms(files),
        f"batch of {batch}": forms(files, "/v1/predict/batch", batch),
        "/v2": inferences(files, bundle.name),
    }
    return demur_on(bundle, loads)


def show(case: Case, rounds: int) -> None:
    figures: dict[tuple[str, str], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for name, body, connections, figure in _runs(case, rounds):
        figures[name, body][connections].append(figure)
    ours = figures["demur", "raw"]
    rows = [["", "body", "images/s, 64 connections", "of demur's", "p50 ms, one", "of demur's"]]
    for (name, body), runs in figures.items():
        rows.append([name, body])
        for connections in (64, 1):
            found = runs[connections]
            rows[-1] += (
                [spread(found), f"{median(found) / median(ours[connections]):.2f}"]
                if found
                else ["", ""]
            )
    print(table(rows))


def _runs(case: Case, rounds: int) -> Iterator[tuple[str, str, int, float]]:
    with ExitStack() as stack:
        servers = [stack.enter_context(contender.started()) for contender in case.contenders]
        pool = stack.enter_context(ProcessPoolExecutor(WORKERS, get_context("spawn")))
        for _ in range(rounds):
            for contender, server in zip(case.contenders, servers, strict=True):
                with its_turn(server):
                    yield from _turn(contender, server.url, case.seconds)
            if case.bare:
                jobs = [pool.submit(_bare_rate, *case.bare, case.seconds) for _ in range(WORKERS)]
                yield _BARE, "", 64, sum(job.result() for job in jobs)


def _turn(contender: Contender, url: str, seconds: int) -> Iterator[tuple[str, str, int, float]]:
    for body, load in contender.loads.items():
        for connections in contender.connections:
            run = wrk(url, load, connections, seconds if connections > 1 else -(-seconds // 4))
            assert run["failures"] == run["refused"], run  # Refusals do not count as answers.
            while not ask(url, load).is_success:  # This waits for what wrk left behind.
                pass
            yield (
                contender.name,
                body,
                connections,
                run["rate"] * load.images if connections > 1 else run["p50"],
            )


def _bare_rate(folder: Path, files: list[bytes], seconds: int) -> float:
    bundle = demur.read_bundle(folder)
    runner, reading, supply = Session(bundle.graph, threads=1), bundle.manifest.input, cycle(files)

    def run() -> int:
        batch = np.array([reading.frame(file) for file in islice(supply, batch_size(reading))])
        runner.run(batch)
        return len(batch)

    run()
    done, start = 0, perf_counter()
    while perf_counter() - start < seconds:
        done += run()
    return done / (perf_counter() - start)
