"""Keep apart images that are not independent: duplicates, and members of one group."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from demur.datasets.example import Example
from demur.runtime.features import Digests, digest


class Images(Protocol):
    @property
    def examples(self) -> Sequence[Example]: ...
    @property
    def digests(self) -> Digests: ...


def marks(images: Images) -> Digests:
    """What a bundle remembers of images that it has used: their digests, and their groups'."""
    return np.union1d(images.digests, _group_digests(images))


def overlaps(images: Images, used: Digests) -> NDArray[np.bool_]:
    """The images that were used, or that share a group with one that was."""
    groups = _group_digests(images)
    return np.isin(groups, groups[np.isin(images.digests, used) | np.isin(groups, used)])


def one_per_group(images: Images) -> NDArray[np.bool_]:
    """One image, as good as drawn at random, from each group and each set of duplicates."""
    order = np.argsort(images.digests, kind="stable")
    for keys in (images.digests, _group_digests(images)):
        order = order[np.sort(np.unique(keys[order], return_index=True)[1])]
    return np.isin(np.arange(len(images.digests)), order)


def _group_digests(images: Images) -> Digests:
    """An image without a group is a group of its own."""
    pairs = zip(images.examples, images.digests.tolist(), strict=True)
    return np.array([digest(e.group.encode()) if e.group else own for e, own in pairs], np.uint32)
