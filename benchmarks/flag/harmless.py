"""False alarms on familiar images after changes that a person would hardly notice."""

from collections.abc import Iterator
from functools import partial

from PIL import Image, ImageOps

import demur
from benchmarks import datasets
from benchmarks.flag import photo_sets
from benchmarks.flag.exports import Served, export
from benchmarks.flag.networks import Network, pretrained, shipped
from benchmarks.flag.plan import Plan
from benchmarks.flag.results import Results
from demur.datasets.example import Example
from demur.export.fitting.sets import Sets
from demur.images.augmentation import adjust_levels, as_jpeg

_DIGITS = 2000


def _smaller(picture: Image.Image) -> Image.Image:
    if max(picture.size) <= 256:
        return picture
    return ImageOps.contain(picture, (256, 256), Image.Resampling.LANCZOS)


CHANGES = {
    "JPEG 75": partial(as_jpeg, quality=75),
    "256 pixels": _smaller,
    "brighter": partial(adjust_levels, gain=1.1),
    "darker": partial(adjust_levels, gain=0.9),
    "black raised": partial(adjust_levels, gain=0.9, black=25.5),
    "black lowered": partial(adjust_levels, black=-25.5),
}


def run(plan: Plan) -> None:
    """Print the share of unseen images that is flagged, before and after each change."""
    results = Results(f"Harmless changes, on {plan.backbones[0]} and digits: called unfamiliar")
    for name, network, served, unseen in _bundles(plan):
        results.add(name, "unchanged", served.flagged(unseen))
        for title, change in CHANGES.items():
            changed = network.extractor.extract_changed(
                unseen, title, lambda _, picture, change=change: change(picture)
            )
            results.add(name, title, served.flagged_features(changed))
    results.show()


def _bundles(plan: Plan) -> Iterator[tuple[str, Network, Served, list[Example]]]:
    """Yield each set's first split only, since every change runs the network again."""
    for name in plan.sets(photo_sets.FAMILIAR):
        network = pretrained(plan.backbones[0])
        given, unseen = photo_sets.split(photo_sets.photos(name), 0)
        yield name, network, export(network, Sets(given, None)), unseen
    for name in plan.sets(["digits"]):
        served = Served(demur.read_bundle(), shipped())
        yield name, shipped(), served, datasets.mnist_test()[:_DIGITS]
