"""OpenVINO beside onnxruntime, for demur and for the peer."""

import asyncio
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np

import demur
from benchmarks.speed import cascades, networks
from benchmarks.speed.contenders import Tuning, demur_on, its_turn, peer
from benchmarks.speed.figures import spread
from benchmarks.speed.rivals import ON_OPENVINO, PLAIN
from benchmarks.traffic import raw
from demur.system.text import table

_IMAGES = {"ResNet-18": 200, "DINOv2": 100}


def show(rounds: int) -> None:
    """With new heads for flowers, on flowers that they never saw."""
    given, unseen = cascades.given_and_unseen("flowers")
    for network, count in _IMAGES.items():
        model = networks.PHOTOS[network]
        bundle = cascades.exported(f"flowers-{network}", model, given, new_head=True)
        print(network, demur.load(bundle, runtime="openvino").hardware)
        _compare(network, bundle, cascades.files_of(unseen[:count]), rounds)


def _compare(network: str, bundle: Path, files: list[bytes], rounds: int) -> None:
    loads = {"raw": raw(files)}
    contenders = [
        demur_on(bundle, loads),
        demur_on(bundle, loads, "demur, OpenVINO", "--runtime=openvino"),
        *(peer("mosec", kind, network, files, Tuning((8,))) for kind in (PLAIN, ON_OPENVINO)),
    ]
    rates = [[] for _ in contenders]
    replies = [[] for _ in contenders]
    with ExitStack() as stack:
        servers = [stack.enter_context(each.started(warm_seconds=1)) for each in contenders]
        for _ in range(rounds):
            for row, server in enumerate(servers):
                route = contenders[row].loads["raw"].route
                with its_turn(server):
                    rate, replies[row] = asyncio.run(cascades.answer_all(server.port, route, files))
                rates[row].append(rate)

    rows = [["", "images/s", "of demur's"]]
    for contender, runs in zip(contenders, rates, strict=True):
        rows.append([contender.name, spread(runs), f"{median(runs) / median(rates[0]):.2f}"])
    print(table(rows))
    same = [_verdict(first) == _verdict(second) for first, second in zip(*replies[:2], strict=True)]
    print(f"The same verdict on {np.mean(same):.1%} of {len(files)} images")


def _verdict(reply: dict) -> tuple[str | None, list[str]]:
    return reply["decision"], reply["reasons"]
