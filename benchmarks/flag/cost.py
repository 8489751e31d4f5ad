"""The time that the flag takes for one image, beside the score of format 1 and the backbone."""

import statistics
import time
from collections.abc import Callable

import torch

import demur
from benchmarks import datasets
from benchmarks.flag import photo_sets
from benchmarks.flag.exports import export
from benchmarks.flag.networks import Network, pretrained, shipped
from benchmarks.flag.plan import Plan
from benchmarks.flag.results import Results
from demur.bundle.contents import ClassifierBundle
from demur.datasets.example import Example
from demur.export.fitting.sets import Sets
from demur.runtime.backbone import Backbone, BackboneOutput
from demur.runtime.devices import CPU, to_device
from demur.runtime.engine import Engine
from demur.uncertainty.ood.detector import OODDetector
from demur.uncertainty.ood.gaussians import ClassGaussians, GaussianScore

_RUNS = 100
_FORMAT_1_RANK = 128
_FORMAT_1_STORED = 2048


def run(plan: Plan) -> None:
    """Print the medians for a new head on flowers, and for `digits`."""
    results = Results("Milliseconds for one image, on one thread", ".3f")
    given, unseen = photo_sets.split(photo_sets.photos("flowers"), 0)
    for name in plan.backbones[:2]:
        network = pretrained(name)
        bundle = export(network, Sets(given, None)).bundle
        # Format 1 stored half of a new head's images, and at most as many altered copies.
        _time(network, bundle, len(given), unseen[0], results)
    _time(shipped(), demur.read_bundle(), _FORMAT_1_STORED, datasets.mnist_test()[0], results)
    results.show()


@torch.inference_mode()
def _time(
    network: Network, bundle: ClassifierBundle, stored: int, example: Example, results: Results
) -> None:
    backbone = Backbone(bundle.graph, bundle.manifest.layout, Engine(threads=1))
    batch = bundle.manifest.input.pixels(example.source)[None].copy()
    output = backbone.run(batch)
    detector = to_device(bundle.state.detector, CPU)
    score = _format_1_score(output, len(bundle.manifest.labels), stored)
    earlier = OODDetector(score, detector.calibration_scores)

    # The backbone runs before each score, as in a server, where it empties the processor's caches.
    seconds = {"backbone": [], "flag": [], "format 1": []}
    for _ in range(_RUNS):
        for name, timed in (("flag", detector), ("format 1", earlier)):
            seconds["backbone"].append(_seconds(backbone.run, batch))
            seconds[name].append(_seconds(timed.test, output))
    for name, times in seconds.items():
        results.add(network.name, name, 1000 * statistics.median(times))


def _seconds(function: Callable[..., object], argument: object) -> float:
    started = time.perf_counter()
    function(argument)
    return time.perf_counter() - started


def _format_1_score(output: BackboneOutput, classes: int, stored: int) -> GaussianScore:
    """Return a score of the right shapes and random values, since nothing fits one any more."""
    widths = [2 * output.thumbnail[0].numel(), *output.tap_widths]
    values = sum(widths)
    signals = 2 * len(widths) + 2
    gaussians = ClassGaussians(
        widths=torch.tensor(widths),
        centre=torch.zeros(values),
        spread=torch.ones(values),
        projection=torch.rand(values, _FORMAT_1_RANK + classes),
        offsets=torch.rand(len(widths), 1, classes),
    )
    return GaussianScore(
        gaussians=gaussians,
        stored=torch.rand(widths[-1], stored),
        energy_head=torch.rand(classes, widths[-1] + 1),
        least_contrast=torch.tensor(0.0),
        mean=torch.zeros(signals),
        std=torch.ones(signals),
        weights=torch.ones(signals),
        far_out=torch.ones(len(widths)),
    )
