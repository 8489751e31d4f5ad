"""OpenVINO beside onnxruntime, for demur and for the peer."""

import numpy as np

import demur
from benchmarks.speed import cascades, networks, races
from benchmarks.speed.contenders import Tuning, demur_on, peer
from benchmarks.speed.rivals import ON_OPENVINO, PLAIN
from benchmarks.traffic import raw

_IMAGES = {"ResNet-18": 200, "DINOv2": 100}


def show(rounds: int) -> None:
    """With new heads for flowers, on flowers that they never saw."""
    given, unseen = cascades.given_and_unseen("flowers")
    for network, count in _IMAGES.items():
        model = networks.PHOTOS[network]
        bundle = cascades.exported(f"flowers-{network}", model, given, new_head=True)
        print(network, demur.load(bundle, runtime="openvino").hardware)

        files = cascades.files_of(unseen[:count])
        loads = {"raw": raw(files)}
        contenders = [
            demur_on(bundle, loads),
            demur_on(bundle, loads, "demur, OpenVINO", "--runtime=openvino"),
            *(peer("mosec", kind, network, files, Tuning(())) for kind in (PLAIN, ON_OPENVINO)),
        ]
        results = races.race(contenders, rounds)
        races.show(results)
        pairs = zip(results[0].replies, results[1].replies, strict=True)
        same = [_verdict(first) == _verdict(second) for first, second in pairs]
        print(f"The same verdict on {np.mean(same):.1%} of {len(files)} images")


def _verdict(reply: dict) -> tuple[str | None, list[str]]:
    return reply["decision"], reply["reasons"]
